"""Getting a model ready for a job, on this machine: converted, checked, and with its labels."""

import hashlib
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import NamedTuple, Self

import msgspec
from msgspec.structs import replace

from shoal.actors.inference.formats import InferenceConfig, ModelBundle, Variant
from shoal.actors.inference.messages import PrepareModel
from shoal.bus import Bulk
from shoal.client.errors import ShoalError, UsageError, usage_errors
from shoal.client.options import Model, Options, model_text
from shoal.client.progress import ProgressReporter
from shoal.client.results.types import Progress
from shoal.vision.engines import ENGINES
from shoal.vision.functions import gathering
from shoal.vision.hardware import visible_gpus
from shoal.vision.kinds import kind_named
from shoal.vision.kinds.classify import Classify
from shoal.vision.kinds.function import Function
from shoal.vision.labels import encode_labels
from shoal.vision.loaders import LOADERS
from shoal.vision.records import (
    CalibrationReport,
    DecodeConfig,
    ModelReady,
    ModelRequest,
    ModelSource,
    Overrides,
    PreparedModel,
)

from . import combining
from .class_names import ClassNames
from .converting import HeldModels
from .request import kind_for, parse_source, request_for

# Yields int8's sample with the paths of temporary copies, of the images that are not plain files.
FetchSample = Callable[[], AbstractContextManager[bytes | None]]


class StoredWeights(NamedTuple):
    """The file of an added model. It is fetched only if the model must be converted again."""

    digest: str
    # Saves it in the folder, and returns its path.
    fetch: Callable[[Path], Path]


class ModelPreparation:
    """Prepares one model. Until it is closed, what it has prepared stays readable."""

    def __init__(
        self,
        name: str,
        request: ModelRequest,
        options: Options,
        reporter: ProgressReporter,
        added_labels: Sequence[str] = (),
        stored: StoredWeights | None = None,
    ) -> None:
        """`added_labels` are those that the model was added with. `--labels` replaces them."""
        self.name, self.request, self.options, self._reporter = name, request, options, reporter
        self.kind, self.stored = kind_named(request.kind), stored
        self.held = HeldModels(reporter)
        # Whether a row may depend on its input's path. Only a function's source can rule that out.
        self.may_use_path = self.kind is Function
        # The classifier of `--then`; see `attach`.
        self.then: ModelPreparation | None = None
        self._then_ready: ModelReady | None = None
        self._names = ClassNames(options, added_labels, self.kind is Classify)
        self._prompts = self._zero_shot_prompts()
        for option in ("weights", "labels"):
            if getattr(options, option) == "":
                reporter.note(f"--{option} is empty, so the model's own are used.")

    @classmethod
    def of(
        cls,
        model: Model,
        options: Options,
        reporter: ProgressReporter,
        is_one_of_several: bool = False,
    ) -> Self:
        """Begin with a MODEL that has not been added to a cluster, and with that of `--then`."""
        preparation = cls.without_then(model, options, reporter, is_one_of_several)
        if then := preparation.options.then:
            preparation.attach(cls.without_then(then, preparation.then_options(), reporter))
        preparation.require_then()
        return preparation

    @classmethod
    def without_then(
        cls,
        model: Model,
        options: Options,
        reporter: ProgressReporter,
        is_one_of_several: bool = False,
    ) -> Self:
        """Begin with MODEL alone. With `is_one_of_several`, options of other kinds are ignored."""
        name, function = model_text(model), None
        if name.lower().startswith(gathering.PREFIX):
            function = (
                gathering.gather_callable(model)
                if callable(model)
                else gathering.gather_named(name)
            )
            source = ModelSource("python", name, revision=function.digest)
        else:
            source = parse_source(name, options)
        if is_one_of_several:
            options = options.for_one_of_several(source)
        preparation = cls(
            name, request_for(source, options, kind_for(source, options)), options, reporter
        )
        if function:
            path = preparation.held.new_folder() / "function"
            path.write_bytes(function.content)
            preparation._use_file(path)
            preparation.may_use_path = function.may_use_path
        return preparation

    def then_options(self) -> Options:
        """Return the options for the model of `--then`."""
        options, shared = self.options, ("precision", "device", "classes", "prompt")
        given = {name: value for name, value in options.given.items() if name in shared}
        return Options(weights=options.then_weights, labels=options.then_labels, **given)

    def attach(self, then: "ModelPreparation") -> None:
        """Classify this detector's boxes with another model, which is closed with this one."""
        if then.kind is not Classify:
            then.close()
            raise UsageError(
                f"--then takes a classifier, and {then.name} is {then.kind.model_noun}"
            )
        self.then, then._names.flag = then, "--then-labels"

    def require_then(self) -> None:
        """Refuse the options that are for the model of `--then`, if there is none."""
        if "then" in self.kind.own_options and not self.then:
            for name in self.options.changed.keys() & {*self.kind.own_options}:
                raise UsageError(f"with a detector, --{name.replace('_', '-')} needs --then MODEL")

    def close(self) -> None:
        self.held.close()
        if self.then:
            self.then.close()

    @property
    def may_use_gpu(self) -> bool:
        """Whether it can be prepared for a GPU. A function uses one by itself."""
        uses_torch = LOADERS[self.request.source.library].uses_torch
        return uses_torch and (self.then is None or self.then.may_use_gpu)

    def additions_digest(self) -> str:
        """Return what stands for the zero-shot classes and the model of `--then`, if any."""
        facts: list[object] = [self._prompts] if self._prompts else []
        if then := self.then:
            request = replace(then.request, source=replace(then.request.source, file=None))
            # Published weights are identified by the model's name. A local file that is not stored
            # gets a random value, so that it never matches an earlier conversion.
            weights = (
                then.stored.digest if then.stored else then.request.source.file and os.urandom(16)
            )
            facts += [request, weights, then.additions_digest(), then.options.given.get("scores")]
        return hashlib.sha256(msgspec.msgpack.encode(facts)).hexdigest() if facts else ""

    def fetch_weights(self) -> None:
        """Put an added model's file on this machine."""
        if self.stored and not self.request.source.file:
            self._use_file(self.stored.fetch(self.held.new_folder()))

    def use_stored_file(self, path: Path, digest: str) -> None:
        """Go on with the file that is about to be stored for this model, as its later uses will."""
        self._use_file(path)
        self.stored = StoredWeights(digest, lambda folder: path)

    def ready(
        self,
        request: ModelRequest,
        total: int = 0,
        fetch_sample: FetchSample = nullcontext,
    ) -> ModelReady:
        """Return the prepared model, converting what the cache lacks."""
        if self.kind is Function:
            self.fetch_weights()
            model = combining.as_function_model(self.request, self.held.new_folder())
            if self.stored:
                model = combining.with_present_data(model)
            return ModelReady(model, Bulk(b"[]"), visible_gpus())
        if request.device == "auto" and not self.may_use_gpu:
            request = replace(request, device="cpu")
        if self._prompts:
            ready = self._with_classes(request, total, fetch_sample)
        else:
            ready = self._part(request, total, fetch_sample)
        if then := self.then:
            same_way = replace(request, source=then.request.source, kind=then.request.kind)
            self._then_ready = then.ready(same_way, total, fetch_sample)
            classifier = self._then_ready.model
            if (scores := then.options.given.get("scores", "auto")) != "auto":  # as it was added
                classifier = replace(classifier, published_activation=scores)
            ready = replace(ready, model=combining.with_then(ready.model, classifier))
        return ready

    def local_bundle(self, ready: ModelReady, pictures: str = "") -> ModelBundle:
        """Bundle a model for an embedded node, which reads it from the cache and never waits."""
        if self.kind is Function and ready.model.device == "cuda" and not ready.gpus:
            raise ShoalError("this machine has no GPU; leave out --device cuda")
        return ModelBundle(self.settings(ready.model, False, pictures), (Variant(ready.model, ()),))

    def settings(self, model: PreparedModel, waits: bool, pictures: str) -> InferenceConfig:
        """Check the options against the prepared model, and tell the user how it will run."""
        options = self.options
        params = options.params_for(self.kind)
        with usage_errors():
            kind_notes = self.kind(params, model).check()
        own_notes = list(_notes(model))
        then_notes = (
            f"For --then: {note}"
            for note in (_notes(model.then) if model.then else ())
            if not (note.startswith("Engine") and note in own_notes)
        )
        for note in (*own_notes, *then_notes, *kind_notes):
            self._reporter.note(note)
        return InferenceConfig(
            model=model,
            params=msgspec.msgpack.encode(params),
            decoding=DecodeConfig(
                options.precision == "fp32", self.options.max_pixels, options.bits
            ),
            pictures=os.fsencode(pictures),
            image_timeout_s=options.image_timeout_s,
            batch_size=options.batch_size,
            waits=waits,
        )

    def labels(self, ready: ModelReady) -> list[str]:
        """Return the names of the model's classes, followed by those of the model of `--then`."""
        own = self._names.of(ready, self.name, self._reporter) if self.kind.has_labels else []
        if not (self.then and ready.model.then):
            return own
        published = self._then_ready.labels if self._then_ready else Bulk(b"[]")
        return own + self.then.labels(ModelReady(ready.model.then, published))

    def _use_file(self, path: Path) -> None:
        source = replace(self.request.source, file=os.fsencode(path))
        self.request = replace(self.request, source=source)

    def _zero_shot_prompts(self) -> list[str]:
        source, options = self.request.source, self.options
        if self.kind is not Classify:
            return []
        if source.task != "zero-shot":
            for name in options.changed.keys() & {"classes", "prompt"}:
                raise UsageError(
                    f"--{name} is for a model with a text tower, such as CLIP or SigLIP from "
                    f"transformers, and {self.name} has none"
                )
            return []
        if not (self._names.given or source.embeddings):
            raise UsageError(
                f'{self.name} has no classes of its own; name some: --classes "cat,dog"'
            )
        return self._names.prompts()

    def _with_classes(
        self,
        request: ModelRequest,
        total: int,
        fetch_sample: FetchSample,
    ) -> ModelReady:
        """Prepare a zero-shot model. Its image tower is the same as for `--kind embed`."""
        source = replace(request.source, embeddings=True)
        tower = self._part(replace(request, source=source, kind="embed"), total, fetch_sample)
        digest = hashlib.sha256(encode_labels(self._prompts)).hexdigest()
        texts = ModelRequest(
            replace(source, overrides=Overrides()), "fp32", "cpu", prompts_digest=digest
        )
        vectors = self._part(texts, total, nullcontext)
        return replace(tower, model=combining.with_classes(tower.model, vectors.model))

    def _part(
        self,
        request: ModelRequest,
        total: int,
        fetch_sample: FetchSample,
    ) -> ModelReady:
        """Return one entry of the cache, which is made if it is not there."""

        def with_file() -> ModelRequest:
            return replace(request, source=replace(request.source, file=self.request.source.file))

        if found := self.held.cached(with_file(), self.stored.digest if self.stored else None):
            return found
        self.fetch_weights()
        if request.prompts_digest:
            self._reporter.note(f"Embedding {len(self._prompts):,} classes with {self.name}.")
        else:
            self._reporter.note(f"Preparing {self.name}. The first time, this can take a minute.")
        self._reporter.progress(Progress("preparing", total))
        with fetch_sample() if request.sample else nullcontext() as sample:
            message = PrepareModel(
                with_file(),
                image_timeout_s=self.options.image_timeout_s,
                max_pixels=self.options.max_pixels,
                fetched_sample=Bulk(sample) if sample else None,
                prompts=Bulk(encode_labels(self._prompts)) if request.prompts_digest else None,
            )
            return self.held.convert(message)


def _notes(model: PreparedModel) -> Iterator[str]:
    if model.precision != "none":
        engine = ENGINES[model.engine].title
        yield f"Engine: {engine} in {model.precision} on {model.device.upper()} ({model.reason})."
    yield from model.notes
    if model.calibration:
        yield " ".join(_calibration_in_words(model.calibration))


def _calibration_in_words(trial: CalibrationReport) -> Iterator[str]:
    yield f"int8 was calibrated on {trial.images} of the images."
    if trial.tested:
        agreement = trial.agreed / trial.tested
        yield f"Top-1 agreement with the default precision on {trial.tested} more: {agreement:.1%}."
    if trial.recomputed_share is not None:
        yield (
            f"Close calls are recomputed in that precision, and were {trial.recomputed_share:.0%} "
            f"of the sample. In the rest, the top score was off by {trial.mean_score_error:.3f} on "
            f"average, and by {trial.max_score_error:.3f} at most."
        )
    if trial.cosine is not None:
        yield f"The embeddings' mean cosine to those of the default precision: {trial.cosine:.3f}."

"""The steps of one job on an embedded node, which `run` and `check_model` both take."""

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import msgspec
from msgspec.structs import replace

from ..actors.coordinator.messages import (
    COORDINATOR,
    AwaitJob,
    JobSpec,
    JobStatus,
    RetryJob,
    SubmitJob,
)
from ..actors.inference.messages import (
    JOB_KIND,
    LIBRARY,
    Classification,
    FindModel,
    ModelReady,
    PreparedModel,
    PrepareModel,
)
from ..actors.inference.resources import free_memory_bytes, plan_workers, usable_cores
from ..bus import pack
from .embedded import EmbeddedNode
from .errors import ShoalError, UsageError
from .folders import as_path
from .listing import Listing
from .manifest import draw_sample, store_pages
from .options import Options, PathLike, model_order
from .results import Progress, Row
from .resuming import inherit_rows, job_id
from .rows import read_rows
from .textfiles import read_labels

Inputs = PathLike | Iterable[PathLike]

PROGRESS_INTERVAL_S = 0.25
# A GPU's steps are large, and each batch should hold several.
GPU_INPUTS_PER_BATCH = 1000


@dataclass(frozen=True)
class Observer:
    on_progress: Callable[[Progress], None] | None
    on_note: Callable[[str], None] | None

    def progress(self, progress: Progress) -> None:
        if self.on_progress:
            self.on_progress(progress)

    def note(self, text: str) -> None:
        if self.on_note:
            self.on_note(text)


class LocalJob:
    def __init__(
        self,
        model: PathLike,
        inputs: Inputs,
        options: Options,
        observer: Observer,
        own_files: set[str],
    ) -> None:
        """Checks all that can be checked without a node."""
        arguments = [inputs] if isinstance(inputs, str | os.PathLike) else inputs
        self.listing = Listing(map(os.fsdecode, arguments), own_files)
        if not self.listing.arguments:
            raise UsageError("name at least one input")
        self._name = os.fspath(model)
        self._order = model_order(model, options)
        self._options = options
        self._observer = observer
        self._max_pixels = round(options.max_megapixels * 1e6)
        self._own_labels = read_labels(as_path(options.labels)) if options.labels else []

    def list_inputs(self, node: EmbeddedNode, max_rows: int | None = None) -> None:
        def on_count(total: int) -> None:
            if max_rows is not None and total > max_rows:
                raise UsageError(
                    f"over {max_rows:,} inputs are too many to print. "
                    "Write them to a file with -o FILE.csv, or pass --limit."
                )
            self._observer.progress(Progress("listing", total))

        self._node = node
        self.pages = store_pages(node, islice(self.listing, self._options.limit), on_count)
        self.total = sum(page.count for page in self.pages)
        if not self.total:
            skipped = ", ".join(f"{n:,} {reason}" for reason, n in self.listing.skipped.items())
            where = ", ".join(self.listing.arguments[:3])
            raise ShoalError(
                f"there are no images in {where}" + (skipped and f" (skipped: {skipped})")
            )

    def prepare_model(self) -> None:
        ready = self._ready_model()
        model, options = ready.model, self._options
        self.settings = Classification(
            model=model,
            top_k=min(options.top_k, model.classes),
            exact=options.precision == "fp32",
            max_pixels=self._max_pixels,
            image_timeout_s=options.image_timeout_s,
            batch_size=options.batch_size,
        )
        cores, free_bytes = usable_cores(), free_memory_bytes()
        self.plan = plan_workers(model, ready.gpus, options.workers, cores, free_bytes)
        for note in _notes(model):
            self._observer.note(note)
        self.labels = self._labels(ready)

    def submit(self, scratch: Path) -> int:
        """Returns how many rows an earlier run has left for it."""
        id = job_id(self.settings, self.labels, self.pages)
        on_gpu = self.settings.model.device == "cuda"
        batch_size = self._options.batch_size or (GPU_INPUTS_PER_BATCH if on_gpu else None)
        self._spec = JobSpec(id, JOB_KIND, pack(self.settings), self.pages, batch_size)
        if (job := self._node.ask(COORDINATOR, SubmitJob(self._spec))).failed:
            # The cause may have passed, as when a drive is mounted again.
            self._node.ask(COORDINATOR, RetryJob(id, job.attempt + 1))
        earlier = inherit_rows(self._node, self._spec, scratch)
        resumed = self._node.ask(COORDINATOR, AwaitJob(id, 0)).done
        if resumed:
            self._observer.note(f"Resuming: {resumed:,} of {self.total:,} rows are kept.")
        elif earlier:
            self._observer.note(
                "Starting afresh: the files, the model or the options have changed."
            )
        return resumed

    def compute(self) -> JobStatus:
        self._node.start_computing(self.plan)
        while True:
            job = self._node.ask(COORDINATOR, AwaitJob(self._spec.id, PROGRESS_INTERVAL_S))
            eta_s = (job.total - job.done) / job.rate if job.rate else None
            progress = Progress("running", job.total, job.done, job.failed, job.rate, eta_s)
            self._observer.progress(progress)
            if job.state == "done":
                return job
            if job.state != "running":
                raise ShoalError(job.error or "the job was cancelled")

    def rows(self) -> Iterator[Row]:
        return read_rows(self._node, self._spec, self.labels)

    def _ready_model(self) -> ModelReady:
        order = self._order
        if order.precision == "int8":
            order = replace(order, sample=draw_sample(self._node, self.pages))
        if found := self._node.ask(LIBRARY, FindModel(order)).found:
            return found
        self._observer.note(f"Preparing {self._name}. The first time, this can take a minute.")
        self._observer.progress(Progress("preparing", self.total))
        request = PrepareModel(
            order, image_timeout_s=self._options.image_timeout_s, max_pixels=self._max_pixels
        )
        return self._node.ask(LIBRARY, request)

    def _labels(self, ready: ModelReady) -> list[str]:
        classes = ready.model.classes
        if self._own_labels:
            if len(self._own_labels) != classes:
                raise ShoalError(
                    f"the label file {self._options.labels} has {len(self._own_labels):,} names, "
                    f"but {self._name} has {classes:,} classes"
                )
            return self._own_labels
        published = msgspec.json.decode(ready.labels.data, type=list[str])
        if len(published) != classes:
            self._observer.note("The model's classes have no names; --labels FILE gives them some.")
            return [f"class_{index}" for index in range(classes)]
        if published and self._options.weights:
            self._observer.note(
                f"The weights have the published {classes:,} classes, so they get the published "
                "names; if the classes are your own, pass --labels."
            )
        return published


def _notes(model: PreparedModel) -> Iterator[str]:
    engine = {"openvino": "OpenVINO", "torch": "PyTorch"}[model.engine]
    yield f"Engine: {engine} in {model.precision} on {model.device.upper()} ({model.reason})."
    yield from model.notes
    if (trial := model.calibration) and trial.tested:
        yield (
            f"int8 was calibrated on {trial.images} of the images. Top-1 agreement with plain "
            f"PyTorch on {trial.tested} more: {trial.agreed / trial.tested:.1%}."
        )
    elif trial:
        yield f"int8 was calibrated on {trial.images} of the images; no agreement was measured."

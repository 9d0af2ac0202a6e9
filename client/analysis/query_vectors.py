"""Embedding a query, of words or an image, with the model that made the results."""

import os
import threading
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from itertools import islice
from typing import Any

import numpy as np

from shoal.actors.inference.api.text_encoder import text_encoder_spec
from shoal.actors.inference.formats import ModelVersion
from shoal.actors.inference.messages import EmbedText, TextEmbedding
from shoal.bus import ChildDied
from shoal.client.errors import ShoalError, UsageError, public_errors
from shoal.client.models.added import find_registered, prepare_for_cluster
from shoal.client.models.prepare import ModelPreparation
from shoal.client.models.request import parse_source
from shoal.client.options import Model, Options
from shoal.client.progress import ProgressReporter
from shoal.client.query.columns import IDENTITY, StoredRow
from shoal.client.query.embeddings import unit
from shoal.client.query.result_set import ResultSet
from shoal.client.results.types import Row
from shoal.client.run.run import run
from shoal.client.scratch import scratch_folder
from shoal.client.transport.embedded import embedded_node
from shoal.vision.hardware import usable_cores
from shoal.vision.images.inputs import BadImage
from shoal.vision.loaders.repository import HUB_NAME
from shoal.vision.records import ModelSource

MAX_QUERY_CHARS = 1000
# These rows are embedded again with a query image, to show that the model has not been replaced.
CHECKED_ROWS = 3
LEAST_CHECK_COSINE = 0.9
_PROGRAM_LIBRARIES = "export", "torchscript"
_PATH_OPTIONS = "weights", "labels"
_MODEL_OPTIONS = (
    *("kind", "embeddings", "classes", "prompt", "scores", "threshold", *_PATH_OPTIONS),
    *("input_size", "fit", "crop", "interpolation", "mean", "std", "bits", "max_megapixels"),
)

# Runs an added model on its cluster, as `Cluster.predict` does.
Predict = Callable[..., list[Any]]


class TextQueries:
    """Keeps a text tower loaded in a child process, from the first query until it is closed."""

    def __init__(self, results: ResultSet, model: Model | None = None) -> None:
        self._results, self._model = results, model
        self._held, self._lock = ExitStack(), threading.Lock()
        self._ask: Callable[[EmbedText], TextEmbedding] | None = None

    def close(self) -> None:
        self._held.close()
        self._ask = None

    def vector(self, text: str) -> np.ndarray:
        if not 0 < len(text.strip()) <= MAX_QUERY_CHARS:
            raise UsageError(f"give some words to search for, up to {MAX_QUERY_CHARS:,} characters")
        request = EmbedText(" ".join(text.encode(errors="replace").decode().split()))
        with self._lock, public_errors():
            try:
                self._ask = self._ask or self._start()
                return unit(np.frombuffer(self._ask(request).values, "<f4"))
            except ChildDied as death:
                self.close()
                raise ShoalError(f"the process that embeds the words ended: {death}") from death

    def _start(self) -> Callable[[EmbedText], TextEmbedding]:
        source = self._source()
        if source.task != "zero-shot":
            raise _without_text_tower(self._model or self._results.record.model)
        node = self._held.enter_context(embedded_node(self._held.enter_context(scratch_folder())))
        return node.start_child(text_encoder_spec(source, usable_cores()))

    def _source(self) -> ModelSource:
        results, record = self._results, self._results.record
        if self._model:
            return parse_source(str(self._model), Options())
        _require_known_model(results)
        if not record.has_text_tower:
            raise _without_text_tower(record.model)
        if not record.is_added:
            # Unlike a repository's commit, a folder may have been given other weights.
            if os.path.isdir(model := _recorded_model(results)):
                _embed_again(results, [], None, None)
            return parse_source(model, Options())
        connection, silent = results.connection(), ProgressReporter(None, None)
        added = _added_model(results)
        preparation = prepare_for_cluster(connection, record.model, Options(), silent, added)
        self._held.enter_context(closing(preparation)).fetch_weights()
        return preparation.request.source


def image_vector(
    results: ResultSet, image: Any, model: Model | None, predict: Predict
) -> np.ndarray:
    """Return the embedding of an image. If the results have that image, no model is run."""
    if isinstance(image, str | os.PathLike) and (own := _row_of(results, os.fsdecode(image))):
        return unit(own.row.embedding)
    return _embed_again(results, [image], model, predict)[0]


def _embed_again(
    results: ResultSet, images: list[Any], model: Model | None, predict: Predict | None
) -> list[np.ndarray]:
    """Embed images, and with them some of the results', to check that the model is the same."""
    if not model:
        _require_known_model(results)
    record, known = results.record, _readable_rows(results)
    options = _recorded_options(results) if record.model else {"kind": "embed"}
    if not (inputs := [*images, *(content for _, content in known)]):
        return []
    if predict and record.is_added and not model:
        _added_model(results)
        rows = predict(record.model, inputs, **options)
    else:
        rows = run(model or _safe_model(results, options), inputs, **options).rows or []
    if len(rows) != len(inputs):
        raise UsageError("--like takes one image")
    if images and rows[0].error:
        raise ShoalError(f"cannot use {rows[0].path or 'the image'}: {rows[0].error}")
    checks = zip(known, rows[len(images) :], strict=True)
    pairs = [(unit(old.embedding), _vector_of(new)) for (old, _), new in checks if not new.error]
    if pairs and not any(a.shape == b.shape and a @ b > LEAST_CHECK_COSINE for a, b in pairs):
        raise ShoalError(
            f"{model or record.model} does not give the embeddings that {results.name} has.\n"
            "If the model has changed, run it over the images again."
        )
    return [_vector_of(row) for row in rows[: len(images)]]


def _vector_of(row: Row) -> np.ndarray:
    from_function = row.value.get("embedding") if isinstance(row.value, dict) else None
    return unit(row.embedding or from_function or [])


def _row_of(results: ResultSet, path: str) -> StoredRow | None:
    import pyarrow.compute as pc

    full = path if "://" in path else os.path.abspath(os.path.expanduser(path))
    with suppress(OSError, ValueError):
        if results.path and os.path.getmtime(full) > os.path.getmtime(results.path):
            return None  # the photo has been changed since its row was written
    name = os.path.basename(path).encode(errors="replace").decode()
    for start, table in results.groups.scan(["path"]):
        if "path" in table.schema.names:
            named = pc.indices_nonzero(pc.ends_with(table["path"], name)).to_numpy() + start
            for stored in results.groups.take(named, [*IDENTITY, "embedding"]):
                is_same = results.images.full_path(stored) == full or (
                    stored.row.path == path and not os.path.exists(path)
                )
                if is_same and stored.row.embedding and stored.row.frame is None:
                    return stored
    return None


def _readable_rows(results: ResultSet) -> list[tuple[Row, bytes]]:
    found = []
    rows = (one for one in results.groups.all_rows([*IDENTITY, "embedding"]) if one.row.embedding)
    for stored in islice(rows, CHECKED_ROWS):
        try:
            with results.images.open(stored) as file:
                found.append((stored.row, file.read()))
        except BadImage:
            continue
    return found


def _added_model(results: ResultSet) -> ModelVersion:
    """Look up the recorded model on the cluster. Any other name could be a program to run."""
    if added := find_registered(results.connection(), results.record.model):
        return added
    raise ShoalError(
        f"{results.name} was made by {results.record.model}, which the cluster does not have.\n"
        "Name the model with --model."
    )


def _safe_model(results: ResultSet, options: dict[str, Any]) -> str:
    """Return the recorded model, unless it is a program that the user may never have run.

    The results may be someone else's. A model file that is in the cache has been run here before.
    """
    model, checked = _recorded_model(results), Options(**options)
    if not model.lower().startswith("py:"):
        if parse_source(model, checked).library not in _PROGRAM_LIBRARIES:
            return model
        with closing(ModelPreparation.of(model, checked, ProgressReporter(None, None))) as found:
            if found.held.cached(found.request, None):
                return model
    raise ShoalError(
        f"{results.name} was made by {results.record.model}, which is a program.\n"
        "If you trust it, name it with --model."
    )


def _recorded_model(results: ResultSet) -> str:
    """Return the MODEL that names the recorded one from any folder, and at the same revision."""
    record = results.record
    if os.path.exists(path := _from_working_folder(results, record.model)):
        return path
    repository = record.model.removeprefix("hf:").partition("@")[0]
    if record.revision and HUB_NAME.fullmatch(repository):
        return f"hf:{repository}@{record.revision}"
    return record.model


def _recorded_options(results: ResultSet) -> dict[str, Any]:
    options = results.record.options_among(*_MODEL_OPTIONS, "precision", "device")
    # int8 would need the run's calibration images, and cuda its GPU, so both are left out.
    options = {
        n: v
        for n, v in options.items()
        if (n, v) not in [("precision", "int8"), ("device", "cuda")]
    }
    for name in options.keys() & {*_PATH_OPTIONS}:
        if os.path.exists(path := _from_working_folder(results, options[name])):
            options[name] = path
    return options


def _from_working_folder(results: ResultSet, name: str) -> str:
    """The folder in which the run began may have moved, together with the images."""
    folders = results.record.working_folder, os.fsdecode(results.images.base)
    paths = [os.path.join(folder, os.path.expanduser(name)) for folder in folders]
    return next(filter(os.path.exists, paths), paths[0])


def _require_known_model(results: ResultSet) -> None:
    if not results.record.model:
        raise ShoalError(
            f"nothing records which model made {results.name}.\nName it with --model MODEL."
        )


def _without_text_tower(model: object) -> ShoalError:
    return ShoalError(
        f"{model} has no text tower, so its embeddings cannot be searched by words.\n"
        "Search with --like IMAGE, or run a model such as google/siglip-base-patch16-224."
    )

"""Building one prepared model from parts that are prepared, and cached, each by itself.

So other `--classes`, or another model for `--then`, do not convert the main model again.
"""

import hashlib
import os
from pathlib import Path

from msgspec.structs import replace

from shoal.vision.engines import ENGINES
from shoal.vision.functions.code import FunctionCode
from shoal.vision.functions.dependencies import readable_file_digests
from shoal.vision.prepare.cache import LABELS_FILE
from shoal.vision.records import (
    NO_PREPROCESSING,
    THEN_PREFIX,
    ModelRequest,
    PreparedModel,
)


def with_classes(tower: PreparedModel, vectors: PreparedModel) -> PreparedModel:
    """Make a classifier of an image tower and the embeddings of its classes."""
    return replace(
        _joined(tower, vectors, prefix=""),
        kind=vectors.kind,
        classes=vectors.classes,
        published_activation=vectors.published_activation,
        is_zero_shot=True,
    )


def with_then(detector: PreparedModel, classifier: PreparedModel) -> PreparedModel:
    """Give a detector the classifier for its boxes."""
    then = replace(classifier, folder=b"", file_prefix=THEN_PREFIX)
    return replace(_joined(detector, classifier, THEN_PREFIX), then=then)


def as_function_model(request: ModelRequest, folder: Path) -> PreparedModel:
    """Link a function's code into an empty folder. It needs no conversion, and so no cache."""
    code = request.source.file
    assert code
    (folder / ENGINES["python"].weights_file).symlink_to(os.fsdecode(code))
    return PreparedModel(
        folder=os.fsencode(folder),
        source=request.source,
        fingerprint=request.source.revision,
        engine="python",
        reason="",
        device="cuda" if request.device == "cuda" else "cpu",
        precision="none",
        preprocess_config=NO_PREPROCESSING,
        classes=0,
        gives_probabilities=False,
        size_bytes=os.path.getsize(code),
        fixed_batch=None,
        tuned=False,
        notes=(),
        kind=request.kind,
    )


def with_present_data(function: PreparedModel) -> PreparedModel:
    """Put the present content of an added function's data files into its fingerprint."""
    code = FunctionCode.load(function.path(ENGINES["python"].weights_file))
    facts = repr([function.fingerprint, readable_file_digests(code.hashed_files)])
    return replace(function, fingerprint=hashlib.sha256(facts.encode()).hexdigest())


def _joined(main: PreparedModel, part: PreparedModel, prefix: str) -> PreparedModel:
    """Link the part's files into the main model's folder, which is a held model's own."""
    for name in set(os.listdir(os.fsdecode(part.folder))) - {LABELS_FILE}:
        os.symlink(part.path(name), main.path(prefix + name))
    facts = f"{main.fingerprint} {part.fingerprint} {part.published_activation}"
    fingerprint = hashlib.sha256(facts.encode()).hexdigest()
    return replace(main, fingerprint=fingerprint, size_bytes=main.size_bytes + part.size_bytes)

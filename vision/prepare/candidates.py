"""Building another form of a model in a folder of its own, to compare it with the first."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import mkdtemp

from msgspec.structs import replace

from shoal.bus import Refused
from shoal.vision.loaders.network import raise_if_short_of_resources
from shoal.vision.records import PreparedModel


def folder_of(model: PreparedModel) -> Path:
    return Path(os.fsdecode(model.folder))


@contextmanager
def candidate_for(model: PreparedModel, **changes: object) -> Iterator[PreparedModel]:
    """Yield a changed copy of the model, with an empty folder that is removed afterwards."""
    folder = mkdtemp(dir=folder_of(model))
    try:
        yield replace(model, folder=os.fsencode(folder), **changes)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def adopt(
    candidate: PreparedModel, instead_of: PreparedModel, keep_with_prefix: str | None = None
) -> PreparedModel:
    """Move a candidate's files into the other model's folder, whose own are removed or renamed."""
    folder = folder_of(instead_of)
    for file in [path for path in folder.iterdir() if path.is_file()]:
        if keep_with_prefix:
            file.rename(file.with_name(keep_with_prefix + file.name))
        else:
            file.unlink()
    for file in list(folder_of(candidate).iterdir()):
        file.rename(folder / file.name)
    return replace(candidate, folder=instead_of.folder)


def raise_unless_models_fault(error: Exception) -> None:
    """Fail on a full disk or a passing lack of memory, threads or files.

    That would otherwise cache a slower engine for good.
    """
    if isinstance(error, Refused | OSError | MemoryError):
        raise error
    raise_if_short_of_resources(error)

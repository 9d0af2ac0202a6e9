"""Where Shoal keeps things unless it is told otherwise."""

import os
from pathlib import Path

import platformdirs


def as_path(name: str | os.PathLike[str]) -> Path:
    # Unlike Path's own, this leaves an unknown ~name alone.
    return Path(os.path.expanduser(name))


def cluster_folder() -> Path:
    return _named_by("SHOAL_CLUSTER") or platformdirs.user_data_path("shoal") / "cluster"


def cache_folder() -> Path:
    return _named_by("SHOAL_CACHE") or platformdirs.user_cache_path("shoal")


def _named_by(variable: str) -> Path | None:
    value = os.environ.get(variable)
    return as_path(value).absolute() if value else None

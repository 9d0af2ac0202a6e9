"""The entry point for Python programs."""

from pathlib import Path

from .checking import check_model
from .folders import cluster_folder
from .options import PathLike
from .running import run


class Cluster:
    """Every operation of the `shoal` command. Making one starts nothing and writes nothing."""

    def __init__(self, folder: PathLike | None = None) -> None:
        self.folder: Path = Path(folder) if folder else cluster_folder()

    # These start a node of their own, so they work whether or not the cluster is up.
    run = staticmethod(run)
    check_model = staticmethod(check_model)

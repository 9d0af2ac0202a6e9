"""What the store gives back. Later releases may add fields, so read them by name."""

from dataclasses import dataclass, field
from typing import Literal

Stage = Literal["hashing", "putting", "getting", "checking", "repairing", "moving"]


@dataclass(frozen=True, slots=True)
class StoredFile:
    name: str
    version: int
    size: int  # bytes, as all sizes are
    sha256: str


@dataclass(frozen=True, slots=True)
class FileLocation(StoredFile):
    nodes: list[str]
    # Nodes that hold it too, but are down.
    absent: list[str]


@dataclass(frozen=True, slots=True)
class FileFailure:
    # For a put, the local path; for a get, the name in the store.
    name: str
    error: str


@dataclass(frozen=True)
class PutResult:
    name: str
    # None for a folder.
    version: int | None
    sha256: str | None
    # Of the local files that this put stored, unchanged files included.
    files: int
    size: int
    unchanged: int
    # Over all replicas.
    sent: int
    # The fewest that any file has. Repair makes up the rest.
    replicas: int
    wanted_replicas: int
    failures: list[FileFailure]
    seconds: float = 0.0
    # Bytes a second, of the files that were new or changed.
    rate: float = 0.0


@dataclass(frozen=True)
class GetResult:
    name: str
    # None for a glob or a folder.
    version: int | None
    sha256: str | None
    path: str
    files: int
    size: int
    failures: list[FileFailure]
    # Of the whole call, and its bytes a second.
    seconds: float = 0.0
    rate: float = 0.0


@dataclass(frozen=True)
class Removal:
    # Those that lost any version.
    files: int
    versions: int
    size: int
    first_names: list[str]


@dataclass(frozen=True)
class StoreCheck:
    """The result of `Store.check`. A file counts as damaged if any of its versions is."""

    files: int
    under_replicated: int
    # Files with a replica that was found missing or wrong.
    corrupt: int
    lost: int
    first_lost: list[str]
    # From a deep check: how the voters' states differ, and what to do.
    log_problems: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class StoreSummary:
    files: int
    versions: int
    # Of the distinct content; and of all its replicas.
    size: int
    stored: int
    # These count distinct contents, not files.
    under_replicated: int
    lost: int
    # What repair has yet to copy, and what it has copied since it was last idle.
    pending_copies: int
    pending_size: int
    repaired_size: int
    # The size that each node holds.
    nodes: dict[str, int]
    # What holds repair up.
    problem: str | None
    # The size that each node has in quarantine: data that the catalog does not know, which is kept
    # for a day in case the catalog is wrong. Nodes with none are left out.
    quarantined: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Transfer:
    stage: Stage
    # The totals grow while files are still being found.
    files: int
    size: int
    files_done: int
    size_done: int

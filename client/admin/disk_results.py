"""What `disk` and `clean` give back. Sizes are bytes. Later releases may add fields."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class CachedModel:
    name: str
    # Empty for an entry that this release cannot read.
    precision: str
    engine: str
    size: int
    # As `time.time()` gives it.
    used_at: float
    # By a command that is running, so that it is not removed.
    in_use: bool
    path: str


@dataclass(frozen=True)
class StoreItem:
    """A top-level file or folder, an added or a served model, or a job with its nested jobs."""

    name: str
    # Of one replica of all that it needs.
    size: int
    # The part of that which nothing else needs, and which removing it therefore frees.
    unshared: int
    # Of a job or a training.
    id: str | None = None
    state: str | None = None


@dataclass(frozen=True)
class Removable:
    """Something in the store that only the user can decide to remove."""

    what: str
    size: int
    command: str


@dataclass(frozen=True)
class StoreUsage:
    # Why the store could not be asked, as when no cluster is up. Its sizes are then None.
    problem: str | None = None
    # Of the distinct content; and with its replicas.
    size: int | None = None
    stored: int | None = None
    # Of the content that several items need, which is freed only when all of them are removed.
    shared: int = 0
    # By node: data that the catalog does not know, which the node keeps for a day.
    quarantined: dict[str, int] = field(default_factory=dict)
    # For each of the lists below, by its name: the size of its distinct content.
    totals: dict[str, int] = field(default_factory=dict)
    # Each has the largest item first.
    files: list[StoreItem] = field(default_factory=list)
    models: list[StoreItem] = field(default_factory=list)
    jobs: list[StoreItem] = field(default_factory=list)
    trainings: list[StoreItem] = field(default_factory=list)
    served: list[StoreItem] = field(default_factory=list)
    removable: list[Removable] = field(default_factory=list)


@dataclass(frozen=True)
class DiskUsage:
    # The most recently used first.
    cache: list[CachedModel]
    store: StoreUsage
    cache_folder: str
    cache_limit: int
    # Of what killed commands and earlier releases have left on this machine.
    leftovers: int
    # Of the thumbnails of `view` and `report`, which count towards the cache's limit.
    thumbnails: int = 0


@dataclass(frozen=True)
class Cleaning:
    dry_run: bool
    # The size of all that was removed, or with `dry_run` would be.
    freed: int
    removed: list[CachedModel]
    leftovers: int
    # Those that were old enough, but that a command is using.
    in_use: list[CachedModel]
    # What else the user could remove. It is empty if the store could not be asked.
    removable: list[Removable]
    thumbnails: int = 0

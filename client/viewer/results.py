"""What `view` and `report` give back. Later releases may add fields."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

# A thumbnail takes about 10 kB, so a report with this many can still be sent by mail.
REPORT_PHOTOS = 1000


@dataclass(frozen=True)
class Viewer:
    """A page that is being served."""

    # With the token that every request needs.
    url: str
    port: int
    # Blocks for as long as it is served, which is until a `KeyboardInterrupt`.
    wait: Callable[[], None] = field(repr=False)


@dataclass(frozen=True)
class ReportFile:
    """A report that was written."""

    path: Path
    rows: int
    failed: int
    # How many rows its grid shows.
    photos: int

"""What `export` gives back. Later releases may add fields."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

ExportFormat = Literal["folders", "coco", "yolo", "megadetector", "xmp"]
SidecarNames = Literal["auto", "lightroom", "digikam"]


@dataclass(frozen=True)
class ExportResult:
    """The summary of an export. After a dry run, it says what would have been done."""

    to: ExportFormat
    # None for sidecars that lie beside their photos.
    output: Path | None
    dry_run: bool
    # The rows that the export has.
    rows: int
    # The files that were made or changed, and those that were already as they should be.
    written: int
    unchanged: int
    # By reason: the rows that it leaves out.
    skipped: dict[str, int]
    # The rows that could not be exported, and the first few of them with their causes.
    failed: int
    first_errors: list[str]
    # Some of the files that were made or changed.
    first_files: list[Path]

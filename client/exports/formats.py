"""The formats of `shoal export`."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from shoal.client.query.result_set import ResultSet

from .coco import export_coco
from .export import ResultsExport
from .image_files import safe_name
from .label_folders import export_folders
from .megadetector import export_megadetector
from .results import ExportFormat, ExportResult
from .xmp import export_xmp
from .yolo import export_yolo


class Exporter(NamedTuple):
    write: Callable[[ResultsExport], None]
    # Without -o, the output is named after the results, with this ending.
    ending: str | None


EXPORTERS: dict[ExportFormat, Exporter] = {
    "folders": Exporter(export_folders, "-folders"),
    "coco": Exporter(export_coco, "-coco.json"),
    "yolo": Exporter(export_yolo, "-yolo"),
    "megadetector": Exporter(export_megadetector, "-megadetector.json"),
    "xmp": Exporter(export_xmp, None),
}


def run_export(to: ExportFormat, export: ResultsExport) -> ExportResult:
    write, ending = EXPORTERS[to]
    export.place = export.place or _default_place(export.results, ending)
    write(export)
    return ExportResult(
        to=to,
        output=export.place,
        dry_run=export.dry_run,
        rows=export.rows,
        written=export.written,
        unchanged=export.unchanged,
        skipped=dict(export.skipped),
        failed=export.failed,
        first_errors=export.first_errors,
        first_files=export.first_files,
    )


def _default_place(results: ResultSet, ending: str | None) -> Path | None:
    if ending is None:
        return None
    if results.path:
        return results.path.with_name(results.path.stem + ending)
    return Path(safe_name(results.job.name if results.job else "results") + ending)

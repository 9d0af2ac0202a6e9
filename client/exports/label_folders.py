"""`--to folders`: a folder for each label, with its images."""

import hashlib
from functools import cache

from .export import ResultsExport
from .image_files import ImageFiles, safe_name


def export_folders(export: ResultsExport) -> None:
    files, taken = ImageFiles(export), set[str]()

    @cache
    def folder_name(label: str) -> str:
        """Two labels may give one name, or names that a drive cannot tell apart."""
        name = safe_name(label)
        if name.casefold() in taken:
            name += "-" + hashlib.sha256(label.encode()).hexdigest()[:6]
        taken.add(name.casefold())
        return name

    # So that a label has the same folder whichever rows there are.
    for label in export.results.record.labels + export.results.record.then_labels:
        folder_name(label)
    for stored, labels in export.labelled_rows():
        with export.counting(stored):
            for label in labels:
                files.put(stored, files.folder(folder_name(label)))

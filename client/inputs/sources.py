"""The folders and servers that inputs come from, and noticing in the client that one has gone.

Workers make the same checks for a file that they cannot read; see `actors/inference/api/`.
"""

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import compress

from shoal.actors.inference.api.source_check import (
    SourceGone,
    local_path,
    only_files,
    require_folder_of,
)
from shoal.actors.inference.formats import MISSING, InputFile, InputPage
from shoal.client.errors import ShoalError
from shoal.vision.images.inputs import container_of, is_url, locate

# A file, with the folder or prefix that was searched for it, if any.
Rooted = tuple[bytes | None, InputFile]

# A folder or a server with a smaller share of a page's files is not worth waiting for.
SOURCE_SHARE = 1 / 8


class FolderGone(ShoalError):
    """A folder or a server that the work needs has gone. `cause` says which, and why."""

    def __init__(self, cause: str, kept: str = "") -> None:
        advice = "Run the same command once it is back, or add --skip-missing to go on without it."
        super().__init__(f"{cause}\n{kept} {advice}" if kept else f"{cause}\n{advice}")
        self.cause = cause


@contextmanager
def as_folder_gone() -> Iterator[None]:
    """Turn the `SourceGone` of a check into the client's error."""
    try:
        yield
    except SourceGone as error:
        raise FolderGone(str(error)) from None


def require_folders_in(
    page: InputPage,
    is_chosen: Sequence[bool] | None = None,
    is_wanted: Callable[[bytes], bool] = lambda folder: True,
    has_missing_files: Callable[[bytes], bool] = lambda folder: False,
) -> None:
    """Raise `FolderGone` if a folder that held the chosen files of an earlier listing has gone.

    Listing again would leave those files out without a word. One file speaks for its folder, unless
    that `has_missing_files`, which may be links to another drive. The callbacks get a full path.
    """
    by_folder: defaultdict[bytes, list[bytes]] = defaultdict(list)
    for file in compress(page.files, is_chosen) if is_chosen else page.files:
        if file.path and file.version_tag != MISSING and not file.error:
            by_folder[file.path.rpartition(b"/")[0]].append(file.path)
    alone = only_files(page.files)
    for paths in by_folder.values():
        first = local_path(locate(page.base, paths[0]))
        if first is None or not is_wanted(folder := os.path.dirname(os.path.abspath(first))):
            continue
        for path in paths if has_missing_files(folder) else paths[:1]:
            local = os.path.join(folder, os.path.basename(path))
            if not os.path.exists(local):
                with as_folder_gone():
                    require_folder_of(local, is_only_file=path in alone)


def sources_of(paths: Iterable[bytes], page_size: int) -> set[bytes]:
    """Find the deepest folders that many of these individually named files share."""
    counts: Counter[bytes] = Counter()
    containers = map(container_of, paths)
    for folder, files in Counter(path[: path.rfind(b"/") + 1] for path in containers).items():
        # A URL's first is its server; a relative path's is the working folder.
        start = folder.index(b"://") + 3 if is_url(folder) else 0
        ends = [
            index + 1 for index in range(start, len(folder)) if folder[index : index + 1] == b"/"
        ]
        for end in ends if start or folder.startswith(b"/") else [0, *ends]:
            counts[folder[:end]] += files
    least = max(min(2, page_size), page_size * SOURCE_SHARE)
    large = {folder: files for folder, files in counts.items() if files >= least}
    return {
        folder
        for folder, files in large.items()
        if not any(
            n == files and item != folder and item.startswith(folder) for item, n in large.items()
        )
    }

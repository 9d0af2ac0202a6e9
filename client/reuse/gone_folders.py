"""Stopping a run that would drop the rows of a drive that is only unplugged."""

import os
from collections.abc import Callable
from typing import TYPE_CHECKING

from shoal.actors.inference.api.source_check import is_empty
from shoal.client.inputs.listing import Listing
from shoal.client.inputs.sources import FolderGone, require_folders_in

if TYPE_CHECKING:
    from .earlier import EarlierRows


def require_earlier_folders(
    earlier: "EarlierRows", listing: Listing, skip_missing: bool, on_note: Callable[[str], None]
) -> None:
    """Raise `FolderGone` if a folder that earlier rows came from seems to be unplugged.

    Call this once all of the listing has been looked up in `earlier`.

    People delete folders between finished runs. So after a finished run, a folder counts only if it
    is empty or fails, as a mount point without its drive does, or if a list still names its files.
    """

    def may_be_unplugged(folder: bytes) -> bool:
        is_named = listing.has_missing_files(folder)
        return listing.covers(folder) and (is_named or not _was_deleted(folder))

    try:
        for page, is_gone, is_finished in earlier.gone_pages():
            is_wanted = may_be_unplugged if is_finished else listing.covers
            require_folders_in(page, is_gone, is_wanted, listing.has_missing_files)
    except FolderGone as error:
        if not skip_missing:
            raise
        on_note(f"Going on without the inputs that have gone: {error.cause}")


def _was_deleted(folder: bytes) -> bool:
    """Whether the folder is missing, and the nearest one above it that exists is not empty."""
    above = folder
    while not os.path.lexists(above):
        above = os.path.dirname(above)
    try:
        return above != folder and not is_empty(above)
    except OSError:
        return False

"""A cluster's store as a source of inputs."""

from collections.abc import Iterator
from typing import BinaryIO

from shoal.actors.inference.formats import InputFile
from shoal.actors.replication.messages import BlobRef, Listed
from shoal.client.inputs.filters import InputFilter
from shoal.client.store.blob_file import open_blob
from shoal.client.store.select import SCHEME, Selection, checked_name, select
from shoal.client.store.session import StoreSession
from shoal.vision.images.inputs import DIGEST_BYTES


def stored_input(name: str, blob: BlobRef) -> InputFile:
    version_tag = blob.digest[:DIGEST_BYTES]
    return InputFile(f"{SCHEME}{name}".encode(), version_tag, blob, size_bytes=blob.size_bytes)


def files_in(session: StoreSession, selection: Selection) -> Iterator[tuple[Listed, ...]]:
    """Yield the selected files, a page at a time."""
    return (page.files for page in session.iterate(selection.pages(session.catalog_client)))


class StoredInputs:
    allows_empty = False

    def __init__(self, session: StoreSession) -> None:
        self._session = session

    def open(self, blob: BlobRef) -> BinaryIO:
        return open_blob(self._session, blob)

    def list(self, argument: str, input_filter: InputFilter) -> Iterator[InputFile]:
        session = self._session
        name = argument.removeprefix(SCHEME) and checked_name(argument, may_be_folder=True)
        selection = session.run(select(session.catalog_client, name)) if name else Selection("")
        if not selection:
            return
        pattern = name if selection.pattern else ""
        for file in (file for page in files_in(session, selection) for file in page):
            if selection.is_one:
                is_wanted = not input_filter.excludes(f"{SCHEME}{file.name}")
            else:
                is_hidden = input_filter.hides(f"/{file.name}", f"/{selection.prefix}")
                is_wanted = not is_hidden and input_filter.accepts(file.name, pattern)
            if is_wanted:
                yield stored_input(file.name, file.blob)

"""Refusing a job whose pictures would replace files that it did not write, before it starts."""

import tempfile
from collections.abc import Callable, Iterable, Iterator
from itertools import chain

import msgspec

from shoal.actors.inference.formats import InputFile
from shoal.actors.replication.api.bundles import bundles
from shoal.actors.replication.messages import Listed
from shoal.client.errors import ShoalError
from shoal.client.inputs.content import without_rereadable_content
from shoal.client.inputs.sources import Rooted
from shoal.client.outputs.pictures import PictureDestination
from shoal.client.progress import ProgressReporter
from shoal.client.results.types import Progress
from shoal.client.run.manifest import in_parts
from shoal.client.store import blobs
from shoal.client.store.select import SCHEME, Selection
from shoal.client.store.session import StoreSession
from shoal.vision.images.picture_files import has_mark, name_taken

from .stored_inputs import files_in

# The most bytes of earlier pictures that are fetched together, to read their marks.
FETCHED_AT_ONCE_BYTES = 32 << 20


def checked_inputs(
    inputs: Iterator[Rooted],
    destination: PictureDestination,
    session: StoreSession,
    reporter: ProgressReporter,
    to_compute: Callable[[list[InputFile]], list[InputFile]] = list,
) -> Iterator[Rooted]:
    """Return the inputs, which have their pictures' names, once no other file has one of those.

    If the destination is empty, nothing is listed ahead, and the job starts as soon as it can.
    `to_compute` leaves out the inputs that keep an earlier job's picture.
    """
    stored = Selection(destination.prefix.removeprefix(SCHEME))
    if destination.is_store:
        if destination.overwrite or not session.run(stored.first_page(session.catalog_client)):
            return inputs
    elif not destination.has_files():
        return inputs
    keys: dict[str, bytes | None] = {}

    def checked_pages() -> Iterator[list[Rooted]]:
        total = 0
        for page in in_parts(inputs):
            reporter.progress(Progress("listing", total := total + len(page)))
            files = to_compute([file for _, file in page if file.target])
            if destination.is_store:
                keys.update((f"{stored.prefix}{file.target}", file.picture_key) for file in files)
            else:
                destination.require_free(files)
            yield [(root, without_rereadable_content(file)) for root, file in page]
        if destination.is_store:
            _require_own_in_store(session, stored, keys)

    return _through_a_file(checked_pages())


def _through_a_file(pages: Iterable[list[Rooted]]) -> Iterator[Rooted]:
    """Take all the pages now. They may not fit in memory, and a list from a pipe is read once."""

    def write_and_read_back() -> Iterator[list[Rooted]]:
        with tempfile.TemporaryFile() as file:
            sizes_bytes = [file.write(msgspec.msgpack.encode(page)) for page in pages]
            file.seek(0)
            for size_bytes in sizes_bytes:
                yield msgspec.msgpack.decode(file.read(size_bytes), type=list[Rooted])

    read_back = write_and_read_back()
    try:
        first_page = next(read_back, [])
    except OSError as error:
        raise ShoalError(f"cannot write in {tempfile.gettempdir()}: {error.strerror}") from error
    return chain(first_page, chain.from_iterable(read_back))


def _require_own_in_store(
    session: StoreSession, stored: Selection, keys: dict[str, bytes | None]
) -> None:
    for page in files_in(session, stored):
        _require_marks(session, [file for file in page if file.name in keys], keys)


def _require_marks(
    session: StoreSession, files: list[Listed], keys: dict[str, bytes | None]
) -> None:
    holders = {file.blob: file.holders for file in files}
    for bundle in bundles(holders, FETCHED_AT_ONCE_BYTES):
        reading = blobs.read(
            session.catalog_client, {blob: holders[blob] for blob in bundle}, "the pictures"
        )
        contents = session.run(reading)
        for file in files:
            content = contents.get(file.blob.digest)
            if content is not None and not has_mark(content, keys[file.name]):
                raise ShoalError(name_taken(f"{SCHEME}{file.name}"))

"""What tasks keep in the store, which the coordinator never reads: steps, outputs and folders."""

from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable
from typing import Self

import msgspec

from shoal.actors.replication.messages import MAX_BATCH_FILES, BlobRef
from shoal.bus import Record
from shoal.bus.atomic_files import require_format

FORMAT = 1
# `Step.function` of an inference step. It is stored, so it does not name a module, which may move.
INFERENCE_STEP = "@inference"


class Versioned(Record, frozen=True, array_like=True):
    """The base of task records that are stored as msgpack arrays, with the format first."""

    format: int = FORMAT

    def encode(self) -> bytes:
        return msgspec.msgpack.encode(self)

    @classmethod
    def decode(cls, content: bytes) -> Self:
        format = msgspec.msgpack.decode(content, type=Versioned).format
        require_format(format, FORMAT, "a task's record")
        return msgspec.msgpack.decode(content, type=cls)


class FolderPage(Versioned, frozen=True, array_like=True):
    """Up to 500 of a folder's files, by their whole names. Its first page lists the others."""

    files: tuple[tuple[str, BlobRef], ...] = ()
    more: tuple[BlobRef, ...] = ()


async def write_folder(
    files: AsyncIterable[tuple[str, BlobRef]], store: Callable[[FolderPage], Awaitable[BlobRef]]
) -> tuple[BlobRef, int]:
    """Store the pages that list these files. Return the first page, and the files' total size."""
    first, later = list[tuple[str, BlobRef]](), list[tuple[str, BlobRef]]()
    more, size_bytes = list[BlobRef](), 0
    async for name, blob in files:
        (first if len(first) < MAX_BATCH_FILES else later).append((name, blob))
        size_bytes += blob.size_bytes
        if len(later) == MAX_BATCH_FILES:
            more.append(await store(FolderPage(files=tuple(later))))
            later.clear()
    if later:
        more.append(await store(FolderPage(files=tuple(later))))
    return await store(FolderPage(files=tuple(first), more=tuple(more))), size_bytes


async def read_folder(
    first: BlobRef, fetch: Callable[[BlobRef], Awaitable[bytes]]
) -> AsyncIterator[FolderPage]:
    """Yield the pages of a folder, in the order in which its files were written."""
    pages = [first]
    while pages:
        page = FolderPage.decode(await fetch(pages.pop()))
        pages += reversed(page.more)
        yield page


class Step(Versioned, frozen=True, array_like=True):
    """What a task does: a command, or a function."""

    command: tuple[bytes, ...] = ()
    # "module:name", with msgpack of its arguments and its keywords.
    function: str = ""
    arguments: bytes = b""
    environment: tuple[tuple[bytes, bytes], ...] = ()
    # Where modules are looked for: the folder of the graph's file, or of whoever submitted it.
    home: bytes = b""
    # Where it runs, if not in its scratch folder; and whether it may do without.
    folder: bytes = b""
    is_folder_optional: bool = False
    time_limit_s: float = 0.0
    # Of each of these folders, only the names or globs that come with it are needed.
    parts: tuple[tuple[str, str], ...] = ()
    # If not, the function's first argument is its packed inputs, which it reads from the store.
    is_staged: bool = True
    # Names in the store for all that it prints. Both may be the same.
    stdout: str = ""
    stderr: str = ""

    def __post_init__(self) -> None:
        if self.function == "shoal.client.tasks.inferring:run":  # as release 0.1.0 stored it
            msgspec.structs.force_setattr(self, "function", INFERENCE_STEP)


def stream_names(stdout: str | None, stderr: str | None, rank: int) -> dict[str, list[int]]:
    """Map the store's names for what one rank of a task prints to their file descriptors.

    Descriptor 1 is stdout and 2 is stderr, and both may have one name. Ranks after 0 add ".RANK".
    In a task's `writes`, these names come last, in the order of the ranks.
    """
    names: dict[str, list[int]] = {}
    for descriptor, name in enumerate([stdout, stderr], 1):
        if name:
            names.setdefault(f"{name}.{rank}" if rank else name, []).append(descriptor)
    return names


class TaskArtifacts(
    Versioned, frozen=True, array_like=True, rename={"output_buffer": "transcript"}
):
    """What a task printed, and what its function returned."""

    # See `output_buffer.py`.
    output_buffer: bytes = b""
    # msgpack of what a function returned.
    value: bytes = b""

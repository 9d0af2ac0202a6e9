"""A runner's scratch folder: inputs come into it from the store, and outputs leave it for there.

Files have their names in the store as their paths within it. Methods raise `Refused` with the
reason for which the task fails.
"""

import os
import shutil
import tempfile
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from shoal.actors.coordinator.messages.jobs import input_owner
from shoal.actors.replication.api.names import fault_of
from shoal.actors.replication.messages import (
    MAX_BATCH_FILES,
    STORE,
    BlobRef,
    GetBlob,
    KeepFiles,
    PutBlob,
    PutFiles,
    ReadSerial,
    SetAsideOutputs,
    StageBlobs,
)
from shoal.bus import Address, Bulk, Context, Refused, Request, Unavailable
from shoal.bus.message import ReplyT

from .cache import TaskFileCache
from .file_filter import FileFilter
from .formats import read_folder, write_folder
from .leftovers import FileSignature, ScratchFiles, leftovers_folder, scan_files, storable
from .messages import FileRef, NamedFile, TaskOrder, set_aside_folder
from .runner_pool import CACHE, scratch_of

# Files are stored this many at a time, so that their names and paths fit in one message.
FILES_AT_ONCE = 200
RETRY_S = 1.0
# In the node's data folder: the scratch folders whose files could not all be stored.
UNSTORED = "unstored"

File = tuple[str, BlobRef]


class Leftovers(NamedTuple):
    """What became of the files that a task without `writes` left in its scratch folder."""

    stored: int = 0
    folder: str = ""
    # The files of an earlier run of the task that were moved out of that folder.
    set_aside: int = 0
    # Why some are not stored.
    problem: str | None = None


class Workspace:
    def __init__(self, ctx: Context, node: str) -> None:
        self._ctx, self._node = ctx, node
        self.fetched_bytes = 0
        self._kept: list[tuple[Path, BlobRef]] = []

    async def open(self) -> None:
        staged = await self._ask(StageBlobs(scratch_of(self._ctx.address.peer), ()))
        self._root = await self._ctx.offload(Path(os.fsdecode(staged.path)).resolve)
        # For the runner's own files, which the task's scratch folder must not have.
        self.private = self._root
        # The same for each task, so that a module that was imported from it stays valid.
        self.path = self._root / "files"
        self._cache = TaskFileCache(self._root.with_name(CACHE))
        self.path.mkdir()

    async def prepare(
        self, inputs: Sequence[NamedFile], parts: Sequence[tuple[str, str]], writes: Sequence[str]
    ) -> None:
        self.fetched_bytes, files = 0, list[File]()
        for name, content in inputs:
            async for file in self._files_of(name, content, parts):
                files.append(file)
                if len(files) == MAX_BATCH_FILES:
                    await self._bring(files)
        await self._bring(files)
        for name in [*(name for name, _ in inputs if name.endswith("/")), *writes]:
            (self.path / name.rpartition("/")[0]).mkdir(parents=True, exist_ok=True)

    async def collect(self, order: TaskOrder, has_own_folder: bool) -> tuple[FileRef, ...]:
        """Store the task's outputs as blobs.

        They get their names only when the run is committed.
        """
        if missing := [name for name in order.writes if not self._was_written(name)]:
            more = f", or {len(missing) - 1:,} more" if len(missing) > 1 else ""
            advice = "; outputs go in its scratch folder, $SHOAL_SCRATCH" if has_own_folder else ""
            if self._was_written(f"{missing[0]}/"):
                advice = f"; that is a folder, whose name is written {missing[0]}/"
            raise Refused(f"it did not write {missing[0]}{more}{advice}")
        self._kept = []
        owner, outputs = input_owner(order.run.job, 0), dict[str, FileRef]()
        plain = [name for name in order.writes if not name.endswith("/")]
        async for name, blob, holders in self._keep(iter(plain), owner):
            outputs[name] = FileRef(
                blob, blob.size_bytes, False, tuple(sorted({self._node, *holders}))
            )
        for name in (name for name in order.writes if name.endswith("/")):
            outputs[name] = await self._keep_folder(name, owner)
        # Only now, since one output may be a link to another.
        await self._ctx.offload(self._cache.take_in, self._kept)
        return tuple(outputs[name] for name in order.writes)

    async def scan(self) -> ScratchFiles:
        with suppress(OSError):  # most are empty, and a thread would cost more than a short task
            if not os.listdir(self.path):
                return ScratchFiles({})
        return await self._ctx.offload(scan_files, self.path)

    async def store_leftovers(
        self, order: TaskOrder, inputs: dict[str, FileSignature], was_stopped: bool
    ) -> Leftovers:
        """Store each file whose signature is not among those of its inputs.

        If the order has `writes`, only the files that those name are stored.
        """
        signatures, problem = await self.scan()
        paths = sorted(
            path for path, signature in signatures.items() if inputs.get(path) != signature
        )
        if order.writes:
            folders = tuple(name for name in order.writes if name.endswith("/"))
            paths = [path for path in paths if path in order.writes or path.startswith(folders)]
        if not (paths or order.run.tries):
            return Leftovers(problem=problem)
        folder, files = leftovers_folder(order, was_stopped), []
        for path in paths:
            if fault := fault_of(name := folder + storable(path)):
                problem = f"the name of {path[:80]!r} cannot be stored: {fault}"
            else:
                files.append((name, os.fsencode(self.path / path)))
        before = await self._ask(ReadSerial())
        for start in range(0, len(files), FILES_AT_ONCE):
            await self._ask(PutFiles(tuple(files[start : start + FILES_AT_ONCE]), are_outputs=True))
        request = SetAsideOutputs(folder, before.serial, set_aside_folder(order.run.job))
        return Leftovers(len(files), folder, (await self._ask(request)).files, problem)

    async def keep_file(self, name: str, path: Path, owner: str) -> FileRef:
        """Store a file of the runner's own as a blob, and delete it."""
        try:
            request = KeepFiles(((os.fsencode(name), os.fsencode(path)),), owner)
            ((blob, holders),) = (await self._ask(request)).blobs
        finally:
            await self._ctx.offload(path.unlink, missing_ok=True)
        return FileRef(blob, blob.size_bytes, False, holders)

    def keep_on_disk(self, job: str) -> Path:
        """Move the scratch folder out of staging, which is emptied. Returns its new path."""
        unstored = self._root.parents[1] / UNSTORED
        unstored.mkdir(exist_ok=True)
        kept = self.path.rename(tempfile.mkdtemp(prefix=f"{job}-", dir=unstored))
        self.path.mkdir()
        return kept

    async def put(self, content: bytes, owner: str) -> BlobRef:
        return BlobRef((await self._ask(PutBlob(Bulk(content), (owner,)))).digest, len(content))

    async def clear(self) -> None:
        with suppress(OSError):
            if not os.listdir(self.path):
                return
        await self._ctx.offload(self._empty)

    def _empty(self) -> None:
        for folder, inner, _ in os.walk(self._root):
            for path in (Path(folder, name) for name in inner):
                with suppress(OSError):
                    if not path.is_symlink():
                        path.chmod(0o700)
        shutil.rmtree(self._root, ignore_errors=True)
        if self.path.exists():  # with another user's files, say from a container
            self.path.rename(tempfile.mkdtemp(dir=self._root))
        self.path.mkdir(parents=True)

    async def _files_of(
        self, name: str, content: FileRef, parts: Sequence[tuple[str, str]]
    ) -> AsyncIterator[File]:
        if not content.is_folder:
            yield name, content.blob
            return
        wanted = FileFilter(name, parts)
        async for page in read_folder(content.blob, self._fetch):
            for file in (file for file in page.files if wanted.wants(file[0])):
                yield file
        wanted.require_all()

    async def _fetch(self, blob: BlobRef) -> bytes:
        return (await self._ask(GetBlob(blob.digest))).content.data

    async def _bring(self, files: list[File]) -> None:
        """Fetch these files into the scratch folder, and empty the list."""
        while files:
            names = tuple((blob.digest.hex(), blob) for _, blob in files)
            staged = await self._ask(StageBlobs(CACHE, names))
            self.fetched_bytes += staged.fetched_bytes
            for digest, why in staged.lost:
                name = next(name for name, blob in files if blob.digest == digest)
                raise Refused(f"cannot read {name}: {why}")
            paths = [(self.path / name, blob) for name, blob in files]
            if await self._ctx.offload(self._cache.copy_out, paths):
                files.clear()

    def _was_written(self, name: str) -> bool:
        return (os.path.isdir if name.endswith("/") else os.path.isfile)(self.path / name)

    async def _keep(
        self, names: Iterator[str], owner: str
    ) -> AsyncIterator[tuple[str, BlobRef, tuple[str, ...]]]:
        while some := await self._ctx.offload(lambda: list(islice(names, FILES_AT_ONCE))):
            files = tuple((os.fsencode(name), os.fsencode(self.path / name)) for name in some)
            kept = list(zip(some, (await self._ask(KeepFiles(files, owner))).blobs, strict=True))
            for name, (blob, holders) in kept:
                self._kept.append((self.path / name, blob))
                yield name, blob, holders

    async def _keep_folder(self, name: str, owner: str) -> FileRef:
        names = await self._ctx.offload(self._names_under, name)
        files = ((file, blob) async for file, blob, _ in self._keep(iter(names), owner))
        listing, size_bytes = await write_folder(files, lambda page: self.put(page.encode(), owner))
        return FileRef(listing, size_bytes, True, (self._node,))

    def _names_under(self, name: str) -> list[str]:
        def fail(error: OSError) -> None:
            raise error

        names = []
        for folder, inner, files in os.walk(self.path / name, onerror=fail):
            links = (item for item in inner if os.path.islink(os.path.join(folder, item)))
            for path in (Path(folder, item) for item in (*files, *links)):
                names.append(str(path.relative_to(self.path)))
                if not path.is_file():
                    raise Refused(f"its output {names[-1]} is not a regular file")
        return sorted(names)

    async def _ask(self, request: Request[ReplyT]) -> ReplyT:
        while True:
            with suppress(Unavailable):  # the nodes may yet return, and it is not the task's fault
                return await self._ctx.ask(Address(self._node, STORE), request)
            await self._ctx.sleep(RETRY_S)

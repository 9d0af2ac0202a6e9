"""`Cluster.store`: every `shoal store` command."""

import os
import time
from collections.abc import Callable, Coroutine
from dataclasses import replace
from typing import Any, SupportsIndex, TypeVar

from shoal.actors.replication.messages import DescribeStore, Listed, holder_of, name_of
from shoal.client.admin.log_check import check_logs
from shoal.client.admin.nodes import find_member
from shoal.client.errors import ShoalError, UsageError
from shoal.client.options import PathLike
from shoal.client.transport.connection import Connect

from . import get, health
from .put import Put
from .remove import remove
from .results import (
    FileLocation,
    GetResult,
    PutResult,
    Removal,
    StoreCheck,
    StoredFile,
    StoreSummary,
)
from .select import SCHEME, Selection, checked_name, missing, pick_version, select, versions_of
from .session import OnProgress, StoreSession

T = TypeVar("T")
TransferT = TypeVar("TransferT", PutResult, GetResult)


class Store:
    """The cluster's files. A NAME may begin with `store://`."""

    def __init__(
        self,
        connect: Connect,
        on_note: Callable[[str], None],
    ) -> None:
        self._connect, self._on_note = connect, on_note

    def put(
        self, local: PathLike, name: str, *, on_progress: OnProgress | None = None
    ) -> PutResult:
        """Store a file as a new version, or a folder's new and changed files under NAME/."""
        put, began = Put(_path(local), name), time.monotonic()
        with self._connect() as connection:
            done = put.run(StoreSession(connection, on_progress), self._on_note)
        return _timed(done, put.changed_bytes, began)

    def get(
        self,
        name: str,
        local: PathLike,
        *,
        version: int | None = None,
        on_progress: OnProgress | None = None,
    ) -> GetResult:
        """Fetch a file, or all the files of a folder or a glob into the folder `local`."""
        name, path = checked_name(name, may_be_folder=True), _path(local)
        version = version and _whole(version, "--version")
        began = time.monotonic()
        done = self._run(lambda session: get.get(session, name, path, version), on_progress)
        return _timed(done, done.size, began)

    def get_versions(
        self, name: str, count: int, folder: PathLike, *, on_progress: OnProgress | None = None
    ) -> list[GetResult]:
        """Fetch up to `count` versions of a file, newest first, as FOLDER/BASENAME.vV."""
        if _whole(count, "COUNT") < 1:
            raise UsageError("COUNT must be at least 1")
        name, path, began = checked_name(name), _path(folder), time.monotonic()
        done = self._run(lambda s: get.get_versions(s, name, count, path), on_progress)
        size_bytes = sum(one.size for one in done)
        return [_timed(one, size_bytes, began) for one in done]

    def ls(
        self, glob: str | None = None, *, node: str | None = None, all_versions: bool = False
    ) -> list[StoredFile]:
        """List files in the order of their names. With `node`, list only what that node holds."""
        name = _optional_name(glob)

        async def listing(session: StoreSession) -> list[StoredFile]:
            if not (
                selection := await select(session.catalog_client, name) if name else Selection("")
            ):
                return []
            files = selection.files(session.catalog_client, all_versions)
            return [
                StoredFile(*_facts(file))
                async for file in files
                if not holder or holder in file.holders
            ]

        with self._connect() as connection:
            member = find_member(connection, connection.survey(), node) if node else None
            holder = member and holder_of(member.name, member.id)
            session = StoreSession(connection)
            return session.run(listing(session))

    def where(self, name: str, *, version: int | None = None) -> FileLocation:
        name, version = checked_name(name), version and _whole(version, "--version")

        async def locate(session: StoreSession) -> FileLocation:
            file = pick_version(await versions_of(session.catalog_client, name), version)
            placement = await session.catalog_client.placement()
            nodes = [name_of(holder) for holder in file.holders if holder in placement.present]
            absent = [
                name_of(holder)
                for holder in file.holders
                if holder not in placement.present and not placement.is_gone(holder)
            ]
            return FileLocation(*_facts(file), nodes, absent)

        return self._run(locate)

    def rm(self, name: str) -> Removal:
        """Delete every version of a file, of a glob's matches, or of a folder written as NAME/."""
        name = checked_name(name, may_be_folder=True)

        async def remove_all(session: StoreSession) -> Removal:
            selection = await select(session.catalog_client, name)
            if selection and not (selection.is_one or selection.pattern or name.endswith("/")):
                raise ShoalError(f"{name} is a folder.\nTo remove all that is in it, name {name}/")
            if (
                not selection
                or not (removal := await remove(session.catalog_client, selection, 0)).files
            ):
                raise await missing(session.catalog_client, name)
            return removal

        return self._run(remove_all)

    def prune(self, keep: int, glob: str | None = None) -> Removal:
        """Delete all but the newest `keep` versions of each file."""
        if not 1 <= _whole(keep, "--keep") < 1 << 62:
            raise UsageError("--keep must be at least 1; `shoal store rm` removes whole files")
        name = _optional_name(glob)

        async def prune_all(session: StoreSession) -> Removal:
            if not (
                selection := await select(session.catalog_client, name) if name else Selection("")
            ):
                raise await missing(session.catalog_client, name)
            return await remove(session.catalog_client, selection, keep)

        return self._run(prune_all)

    def check(self, *, deep: bool = False, on_progress: OnProgress | None = None) -> StoreCheck:
        """Ask each node for its replicas, and count the files with problems.

        `deep` has them read, and waits for their repair. It also checks the voters' logs, and
        compares their states.
        """
        log_problems = self._check_logs() if deep else []
        found = self._run(lambda session: health.check(session, deep, self._on_note), on_progress)
        return replace(found, log_problems=log_problems)

    def status(self) -> StoreSummary:
        """Summarise the store from the leader's catalog alone, which is quick."""
        return health.summary(
            self._run(lambda session: session.catalog_client.ask(DescribeStore()))
        )

    def _check_logs(self) -> list[str]:
        with self._connect() as connection:
            logs = check_logs(connection)
        for warning in logs.warnings:
            self._on_note(f"Warning: {warning}.")
        return logs.problems

    def _run(
        self,
        work: Callable[[StoreSession], Coroutine[Any, Any, T]],
        on_progress: OnProgress | None = None,
    ) -> T:
        with self._connect() as connection:
            session = StoreSession(connection, on_progress)
            return session.run(work(session))


def _path(local: PathLike) -> str:
    path = os.path.expanduser(local)
    if not path or "\0" in path:
        raise UsageError(f"{path!r} is not a path")
    return path


def _whole(number: int, what: str) -> int:
    if not isinstance(number, SupportsIndex):
        raise UsageError(f"{what} must be a whole number, not {number!r}")
    return int(number)


def _optional_name(glob: str | None) -> str:
    return "" if glob in (None, "", SCHEME) else checked_name(glob or "", may_be_folder=True)


def _facts(file: Listed) -> tuple[str, int, int, str]:
    return file.name, file.version, file.blob.size_bytes, file.blob.digest.hex()


def _timed(result: TransferT, size_bytes: int, began: float) -> TransferT:
    seconds = time.monotonic() - began
    return replace(result, seconds=round(seconds, 3), rate=round(size_bytes / seconds, 1))

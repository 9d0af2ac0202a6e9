"""The connection to the catalog for one store operation, and the operation's progress."""

from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from dataclasses import asdict, dataclass
from typing import Any, TypeVar

from shoal.actors.replication.api.catalog_client import CatalogClient
from shoal.actors.replication.messages import CATALOG
from shoal.bus import Request
from shoal.bus.message import ReplyT
from shoal.client.transport.connection import Connection

from .results import Stage, Transfer

OnProgress = Callable[[Transfer], None]

T = TypeVar("T")


@dataclass
class TransferProgress:
    stage: Stage = "checking"
    files: int = 0
    size: int = 0
    files_done: int = 0
    size_done: int = 0

    def restart(self, stage: Stage) -> None:
        self.stage, self.files, self.size, self.files_done, self.size_done = stage, 0, 0, 0, 0


class BatchTransferProgress:
    """Counts one batch's bytes as they move, but no further than its size, whatever is repeated."""

    def __init__(self, progress_counter: TransferProgress, size_bytes: int) -> None:
        self._progress_counter, self._left_bytes = progress_counter, size_bytes

    def spend(self, size_bytes: int) -> None:
        size_bytes = min(size_bytes, self._left_bytes)
        self._left_bytes -= size_bytes
        self._progress_counter.size_done += size_bytes

    def close(self, files: int) -> None:
        self.spend(self._left_bytes)
        self._progress_counter.files_done += files


class StoreSession:
    def __init__(self, connection: Connection, on_progress: OnProgress | None = None) -> None:
        connection.reach()
        self._connection, self._on_progress = connection, on_progress
        self.catalog_client = CatalogClient(
            connection.ctx, self._ask, connection.timeout_s, gossips=False
        )
        self.progress_counter = TransferProgress()
        # The local folders from which this operation has removed abandoned drafts.
        self.swept_folders: set[str] = set()

    @property
    def is_watched(self) -> bool:
        return self._on_progress is not None

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        result = self._connection.run(work, self._report)
        self._report()
        return result

    def iterate(self, pages: AsyncIterator[T]) -> Iterator[T]:
        """Run an asynchronous iterator, one item at a time."""

        async def next_page() -> T | None:
            return await anext(pages, None)

        while (page := self.run(next_page())) is not None:
            yield page

    def _report(self) -> None:
        if self._on_progress:
            self._on_progress(Transfer(**asdict(self.progress_counter)))

    async def _ask(self, request: Request[ReplyT]) -> ReplyT:
        connection = self._connection
        return await connection.leader_client.ask_leader(CATALOG, request, connection.timeout_s)

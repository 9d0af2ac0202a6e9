"""Finding a model in the cache or having it converted, and keeping its files readable."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from msgspec.structs import replace

from shoal.actors.deployment.folders import cache_folder
from shoal.actors.inference.messages import MODEL_PREPARER, PrepareModel
from shoal.client.errors import ShoalError
from shoal.client.folders import cache_limit_bytes
from shoal.client.progress import ProgressReporter
from shoal.client.run.run_folder import run_folder
from shoal.client.scratch import scratch_folder
from shoal.client.transport.embedded import EmbeddedNode, embedded_node
from shoal.vision.prepare.cache import KEEPS_VANISHING, PREPARE_ATTEMPTS, holding, look_up
from shoal.vision.prepare.eviction import trim
from shoal.vision.records import ModelReady, ModelRequest


class HeldModels:
    """Until this is closed, the models that it has returned stay readable and are not evicted.

    Each has a folder of its own, with links to its files, to which more links may be added.
    """

    def __init__(self, reporter: ProgressReporter) -> None:
        self._reporter = reporter
        self._cache, self._limit_bytes = cache_folder(), cache_limit_bytes()
        self._held = ExitStack()
        # By a held model's folder: where its files lie in the cache.
        self._cache_folders: dict[bytes, bytes] = {}

    def close(self) -> None:
        self._held.close()
        trim(self._cache, self._limit_bytes)

    def new_folder(self) -> Path:
        """Make a temporary folder, which lasts until this is closed."""
        return self._held.enter_context(scratch_folder())

    def folder_in_cache(self, folder: bytes) -> bytes:
        """Unlike a held model's own folder, the one in the cache is the same for every command."""
        return self._cache_folders.get(folder, b"")

    def cached(self, request: ModelRequest, file_digest: str | None) -> ModelReady | None:
        found = look_up(request, self._cache, file_digest)
        return self._hold(found) if found else None

    def convert(self, request: PrepareModel) -> ModelReady:
        with _converting_node() as node:
            ready = self._convert_on(node, request)
        trim(self._cache, self._limit_bytes)
        if ready.model.size_bytes > self._limit_bytes:
            self._reporter.note(
                "The converted model is larger than the cache's limit, so it is not kept for the "
                "next time; SHOAL_CACHE_LIMIT raises the limit."
            )
        return ready

    def _convert_on(self, node: EmbeddedNode, request: PrepareModel) -> ModelReady:
        for _ in range(PREPARE_ATTEMPTS):
            if ready := self._hold(node.ask(MODEL_PREPARER, request)):
                return ready
        raise ShoalError(KEEPS_VANISHING)

    def _hold(self, ready: ModelReady) -> ModelReady | None:
        """Keep a cached model's files open. Returns None if it was removed since it was found."""
        try:
            model = self._held.enter_context(holding(ready.model, self.new_folder()))
        except FileNotFoundError:
            return None
        self._cache_folders[model.folder] = ready.model.folder
        return replace(ready, model=model)


@contextmanager
def _converting_node() -> Iterator[EmbeddedNode]:
    """A conversion runs in a node's child process."""
    with run_folder(None) as folder, embedded_node(folder.node_data) as node:
        yield node

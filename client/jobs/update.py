"""`job submit --update JOB`: taking an earlier job's rows for the inputs that have not changed."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing

from shoal.actors.inference.formats import InputFile, encode_page
from shoal.client.inputs.listing import Listing
from shoal.client.inputs.sources import Rooted
from shoal.client.outputs.pictures import PictureDestination
from shoal.client.progress import ProgressReporter
from shoal.client.results.reuse_counts import reuse_in_words
from shoal.client.reuse.earlier import EarlierRows, RowContext
from shoal.client.reuse.gone_folders import require_earlier_folders
from shoal.client.reuse.planner import ReusePlanner, RowCheck, settings_key, unchanged_files_check
from shoal.client.reuse.row_file import RowFile, RowFileWriter
from shoal.client.run.manifest import in_parts
from shoal.client.scratch import scratch_folder
from shoal.client.store.select import SCHEME, Selection
from shoal.client.store.session import StoreSession
from shoal.client.transport.connection import Connection
from shoal.vision.images.inputs import DIGEST_BYTES
from shoal.vision.kinds.function import Function

from .details import Job, status_of
from .pages import Planned
from .reader import JobReader
from .stats import all_jobs
from .stored_inputs import files_in


class JobUpdate:
    def __init__(self, connection: Connection, job: Job, reporter: ProgressReporter) -> None:
        status = status_of(connection, job)
        if status.unfed_s is not None and job != status.id:
            # It may be this very update, under the same name, whose submit was cut short.
            others = [
                j for j in all_jobs(connection) if j.name == status.name and j.unfed_s is None
            ]
            status = others[-1] if others else status
        self._name, self._reporter = status.name, reporter
        self._reader, self._session = JobReader(connection, status.id), StoreSession(connection)
        self.bundle, self._held = self._reader.bundle, ExitStack()

    def close(self) -> None:
        self._held.close()

    def load(
        self,
        key: str,
        context: RowContext | None,
        listing: Listing,
        destination: PictureDestination | None,
    ) -> None:
        """Fetch and index the earlier job's rows. `key` is that of the new job's settings."""
        path = self._held.enter_context(scratch_folder()) / "earlier.rows"
        own_key = settings_key(self.bundle.settings, self._reader.kind.labels)
        with closing(RowFileWriter(path, own_key, is_finished=True)) as writer:
            for page, results in self._reader.pages_with_results():
                writer.add(encode_page(page), results)
        rows = EarlierRows([self._held.enter_context(closing(RowFile(path)))], key, context)
        if own_key != key:
            self._reporter.note(
                f"No row of {self._name} is reused: the model or the options have changed."
            )
        self._rows, self._listing = rows, listing
        self._check = self._picture_check(destination) if destination else None
        if isinstance(self._reader.kind, Function):
            self._check = unchanged_files_check(self._reporter.note)

    def to_compute(self, files: list[InputFile]) -> list[InputFile]:
        """Return those of the inputs that will not get an earlier row."""
        _, unknown = ReusePlanner(self._rows, self._listing.reader, self._check).plan(files)
        return [files[place] for place, _ in unknown]

    def planned(
        self, inputs: Iterable[Rooted], skip_missing: bool, has_all: bool
    ) -> Iterator[Planned]:
        """Pair each input with its earlier row. Raises `FolderGone` at the end.

        `has_all` is false for a resumed submit, which cannot tell which inputs have gone.
        """
        planner = ReusePlanner(self._rows, self._listing.reader, self._check)
        for part in in_parts(inputs):
            rows, to_compute = planner.plan([file for _, file in part])
            start = 0
            for place, file in to_compute:
                yield from self._reused(part[start:place], rows[start:place])
                yield part[place][0], file, None
                start = place + 1
            yield from self._reused(part[start:], rows[start:])
        require_earlier_folders(self._rows, self._listing, skip_missing, self._reporter.note)
        dropped = self._rows.count_dropped() if has_all else 0
        counts = reuse_in_words(**planner.counts, dropped=dropped)
        self._reporter.note(f"Compared with {self._name}: {counts}.")

    def _reused(self, inputs: list[Rooted], rows: list[int]) -> Iterator[Planned]:
        results = self._rows.results(rows) if rows else []
        return ((*rooted, result) for rooted, result in zip(inputs, results, strict=True))

    def _picture_check(self, destination: PictureDestination) -> RowCheck:
        if not destination.is_store:
            return destination.has_picture
        prefix = destination.prefix.removeprefix(SCHEME)
        stored = {
            hash((file.name, file.blob.digest[:DIGEST_BYTES]))
            for page in files_in(self._session, Selection(prefix))
            for file in page
        }
        return lambda file, result: hash((f"{prefix}{file.target}", result.picture_id)) in stored

"""`job results` and `job report`. Each checks its file before the cluster is asked anything."""

from collections.abc import Callable, Iterator

from shoal.actors.coordinator.messages.jobs import JobStatus
from shoal.client.errors import UsageError
from shoal.client.folders import as_path
from shoal.client.options import PathLike
from shoal.client.outputs.files import Output, WholeFile
from shoal.client.progress import ProgressReporter
from shoal.client.results import report
from shoal.client.results.report_summary import ReportSummary, thumbnails
from shoal.client.results.rows import RowBlock, RowCounts, assumed_bits_in_words
from shoal.client.results.types import Progress
from shoal.client.run.manifest import PAGE_SIZE
from shoal.client.store.session import StoreSession
from shoal.client.transport.connection import Connection

from .reader import JobReader, LocatedRow
from .results import JobDetails, Written


def _counted(
    rows: Iterator[LocatedRow], counts: RowCounts, total: int, reporter: ProgressReporter
) -> Iterator[LocatedRow]:
    for found in rows:
        if not counts.rows % PAGE_SIZE:
            reporter.progress(Progress("writing", total, counts.rows, counts.failed))
        counts.add(found.row)
        yield found
    if counts.assumed_bits:
        reporter.note(assumed_bits_in_words(counts.assumed_bits))


def results_to(output: PathLike) -> Callable[[Connection, JobStatus, ProgressReporter], Written]:
    file = Output(as_path(output))

    def write(connection: Connection, job: JobStatus, reporter: ProgressReporter) -> Written:
        reader, count = JobReader(connection, job.id), RowCounts()
        rows = reader.rows()

        def reporting() -> Iterator[RowBlock]:
            for block in rows.blocks:
                reporter.progress(Progress("writing", job.done, count.rows, count.failed))
                yield block

        file.write_blocks(rows._replace(blocks=reporting()), count, record=reader.record)
        if count.assumed_bits:
            reporter.note(assumed_bits_in_words(count.assumed_bits))
        return Written(job.id, file.path, count.rows, count.failed, max(job.total, count.rows))

    return write


def report_to(output: PathLike) -> Callable[[Connection, JobDetails, ProgressReporter], Written]:
    if as_path(output).suffix.lower() not in (".html", ".htm"):
        raise UsageError(f"the report {output} must end in .html")
    file = WholeFile(as_path(output))

    def write(connection: Connection, job: JobDetails, reporter: ProgressReporter) -> Written:
        reader = JobReader(connection, job.id)
        digest = ReportSummary(_counted(reader.in_order(), RowCounts(), job.done, reporter))
        shown = [*digest.doubts, *(found for some in digest.examples.values() for found in some)]
        max_pixels = reader.bundle.settings.decoding.max_pixels
        pictures = thumbnails(StoreSession(connection), shown, max_pixels)
        text = "\n".join(report.page(job, digest, pictures)) + "\n"
        file.make(lambda draft: draft.write_text(text, encoding="utf-8"))
        return Written(job.id, file.path, digest.rows, digest.failed, max(job.total, digest.rows))

    return write

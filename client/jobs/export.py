"""`job results` and `job report`. Each checks its file before the cluster is asked anything."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext

from shoal.actors.coordinator.messages.jobs import JobStatus
from shoal.client.folders import as_path
from shoal.client.options import PathLike
from shoal.client.outputs.files import Output
from shoal.client.progress import ProgressReporter
from shoal.client.results.rows import (
    RowBlock,
    RowCounts,
    assumed_bits_in_words,
    recomputed_in_words,
)
from shoal.client.results.types import Progress
from shoal.client.transport.connection import Connection
from shoal.client.viewer.results import REPORT_PHOTOS

from .reader import JobReader
from .results import Written, job_info

Write = Callable[[Connection, JobStatus, ProgressReporter], Written]


def results_to(output: PathLike) -> Write:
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
        if count.recomputed:
            reporter.note(recomputed_in_words(count.recomputed, count.rows))
        return Written(job.id, file.path, count.rows, count.failed, max(job.total, count.rows))

    return write


def report_to(output: PathLike) -> Write:
    # These import DuckDB, Arrow and NumPy.
    from shoal.client.query.result_set import open_results
    from shoal.client.viewer.indexed_results import indexed
    from shoal.client.viewer.report import report_file, write_report

    file = report_file(as_path(output))

    def write(connection: Connection, job: JobStatus, reporter: ProgressReporter) -> Written:
        with (
            open_results(job_info(job), lambda: nullcontext(connection)) as results,
            indexed(results, None, None) as opened,
        ):
            made = write_report(opened, file, REPORT_PHOTOS, reporter)
        return Written(job.id, made.path, made.rows, made.failed, max(job.total, made.rows))

    return write

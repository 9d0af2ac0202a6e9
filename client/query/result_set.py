"""Opening RESULTS: a file that Shoal wrote, a job, or what `run` has returned."""

import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import pyarrow as pa

from shoal.actors.coordinator.messages.jobs import ENDED, JobStatus
from shoal.client.errors import ShoalError, UsageError, public_errors
from shoal.client.folders import as_path
from shoal.client.jobs.details import status_of
from shoal.client.jobs.reader import JobReader
from shoal.client.jobs.results import JobInfo
from shoal.client.outputs.files import SUFFIXES
from shoal.client.progress import ProgressReporter
from shoal.client.results.run_record import PARQUET_KEY, RunRecord, read_record
from shoal.client.results.types import Progress, RunResult
from shoal.client.run.run_folder import RECORD_FILE, state_path
from shoal.client.transport.connection import Connect, Connection

from .columns import EXTRA, column
from .csv_results import csv_tables, not_results
from .job_results import job_tables
from .json_results import json_tables
from .row_groups import RowGroups
from .row_images import RowImages

JOB_PREFIX = "job:"
# Without a record, the first of these columns that the rows have shows their kind.
_KINDS_BY_COLUMN = {"detections": "detect", "label": "classify", "embedding": "embed"}


class ResultSet:
    """Rows are read by `load_more`, so a viewer can show the first while the rest still come."""

    def __init__(self, name: str, connect: Connect, held: ExitStack) -> None:
        self.name, self._connect, self._held = name, connect, held
        self.groups = held.enter_context(closing(RowGroups(name)))
        self.record = RunRecord()
        self.path: Path | None = None
        self.job: JobStatus | None = None
        self._tables: Iterator[Any] = iter(())
        self._connection: Connection | None = None
        self._lock = threading.Lock()

    @property
    def title(self) -> str:
        return self.path.name if self.path else self.job.name if self.job else self.name

    @property
    def kind(self) -> str:
        columns = self.groups.columns
        if self.record.kind:
            return self.record.kind
        if "output" in columns:
            return "segment" if self._has_labels else "image"
        return next((k for name, k in _KINDS_BY_COLUMN.items() if name in columns), "function")

    @property
    def is_running(self) -> bool:
        return bool(self.job and self.job.state not in ENDED)

    @property
    def has_several_labels(self) -> bool:
        """Whether every class in a row counts as its label, and not only the best."""
        return self.kind in ("detect", "segment") or "threshold" in self.record.options

    @property
    def extra_names(self) -> list[str]:
        """The names of a function's columns, and of those from `--keep`."""
        return [name[1:] for name in self.groups.columns if name.startswith(EXTRA)]

    @property
    def small_columns(self) -> set[str]:
        return self.groups.columns.keys() - {"embedding"}

    @cached_property
    def images(self) -> RowImages:
        images = RowImages(self.groups, self.record, self.path, self.connection)
        return self._held.enter_context(closing(images))

    def connection(self) -> Connection:
        """Connect to the cluster at the first need. A file of local photos never has one."""
        with self._lock:
            if not self._connection:
                self._connection = self._held.enter_context(self._connect())
            return self._connection

    def load_more(self) -> bool:
        """Read some more rows, and return False if there are no more."""
        with public_errors(), self._naming_faults():
            found = next(self._tables, None)
            if isinstance(found, JobStatus):
                self.job = found
            elif found is not None:
                self.groups.add_table(found)
            return found is not None

    def load_all(self, reporter: ProgressReporter) -> None:
        while self.load_more():
            reporter.progress(Progress("reading", self.groups.rows))
        if self.job and self.job.state != "done":
            reporter.note(
                f"Job {self.job.name} is {self.job.state}, so this covers "
                f"{self.groups.rows:,} of its {self.job.total:,} inputs."
            )

    def open_file(self, path: Path) -> None:
        self.path, suffix = path, path.suffix.lower()
        if suffix not in SUFFIXES:
            raise UsageError(
                f"the results {path} must end in {', '.join(SUFFIXES)}.\n"
                f"For a job, write {JOB_PREFIX}NAME."
            )
        if state_path(path).is_dir() and not path.exists():
            raise ShoalError(f"the run that writes {path} has not finished")
        with self._naming_faults():
            if suffix == ".parquet":
                self._open_parquet(path)
            else:
                path.open("rb").close()
                tables = (csv_tables if suffix == ".csv" else json_tables)(path)
                self._tables = self._held.enter_context(closing(tables))
        if not self.record.model:
            with suppress(OSError):
                file = state_path(Path(os.path.realpath(path))) / RECORD_FILE
                self.record = read_record(file.read_bytes(), file)

    def open_job(self, job: str | JobInfo, follows: bool) -> None:
        self.job = status_of(self.connection(), job)
        reader = JobReader(self.connection(), self.job.id)
        self.record = reader.described()
        self._tables = job_tables(reader, self.job, follows)

    def _open_parquet(self, path: Path) -> None:
        from pyarrow.parquet import ParquetFile

        path.open("rb").close()  # for the system's own words, if it cannot be opened
        # It stays open, so a run that replaces the file does not disturb a reader.
        parquet = ParquetFile(pa.OSFile(os.fsencode(path)))
        self.groups.add_parquet(parquet)
        if not {"path", "status"} <= self.groups.columns.keys():
            raise not_results(path)
        if stored := (parquet.schema_arrow.metadata or {}).get(PARQUET_KEY):
            self.record = read_record(stored, path)

    @cached_property
    def _has_labels(self) -> bool:
        """The rows of an image-to-image model have a column of labels too, with only nulls."""
        labels = (column(table, "label") for _, table in self.groups.scan(["label"]))
        return any(some.null_count < len(some) for some in labels)

    @contextmanager
    def _naming_faults(self) -> Iterator[None]:
        try:
            yield
        except (OSError, pa.ArrowException) as error:
            why = getattr(error, "strerror", None) or " ".join(str(error).split())[:200]
            raise ShoalError(f"cannot read {self.name}: {why}") from error


@contextmanager
def open_results(results: Any, connect: Connect, follows: bool = False) -> Iterator[ResultSet]:
    """With `follows`, a running job's rows keep coming until it ends."""
    if isinstance(results, RunResult) and results.output:
        results = results.output
    with public_errors(), ExitStack() as held:
        if isinstance(results, RunResult):
            opened = ResultSet("the results", connect, held)
            opened.record = read_record(results._record, "the run")
            opened.groups.add_table(results.to_arrow())
        elif isinstance(results, JobInfo):
            opened = ResultSet(JOB_PREFIX + results.name, connect, held)
            opened.open_job(results, follows)
        else:
            opened = ResultSet(text := os.fsdecode(results), connect, held)
            if text.lower().startswith(JOB_PREFIX) and not os.path.exists(text):
                opened.open_job(text[len(JOB_PREFIX) :], follows)
            else:
                opened.open_file(as_path(text))
        yield opened

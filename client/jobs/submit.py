"""`job submit`. The job is created first, and runs while its inputs are still being added."""

import hashlib
import os
import secrets
import socket
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice
from typing import TYPE_CHECKING

import msgspec
from msgspec.structs import replace

from shoal.actors.coordinator.messages.jobs import (
    COORDINATOR,
    MAX_INPUTS,
    AwaitJob,
    ChangeJobs,
    JobChanged,
    JobSpec,
    JobStatus,
    StopJob,
    SubmitJob,
)
from shoal.actors.deployment.config import HostPort
from shoal.actors.inference.formats import InputFile, ModelBundle
from shoal.bus import Refused, Unavailable
from shoal.client.errors import ShoalError, UsageError
from shoal.client.inputs.arguments import Arguments
from shoal.client.inputs.filters import skipped_in_words
from shoal.client.inputs.listing import Listing
from shoal.client.inputs.sources import FolderGone, Rooted, require_folders_in
from shoal.client.models.added import find_registered
from shoal.client.models.packaging import ModelPackager, PackagedModel
from shoal.client.models.samples import SampleFiles
from shoal.client.options import Model, Options
from shoal.client.outputs.pictures import PictureDestination, destination_for
from shoal.client.pilots.results import statuses
from shoal.client.progress import ProgressReporter
from shoal.client.reuse.planner import row_context, settings_key
from shoal.client.store.session import StoreSession
from shoal.client.tasks.task_context import lineage
from shoal.client.transport.connection import Connection

from .capacity import StoreCapacity, StoreFull
from .details import Job
from .input_uploader import HEARTBEAT_S, InputUploader
from .pages import PageBuilder, PendingPage, all_new, repeated
from .picture_check import checked_inputs
from .reader import JobReader
from .spec import inference_job
from .stats import all_jobs, capabilities_of, list_workers
from .stored_inputs import StoredInputs
from .validation import check_job_settings, check_name

if TYPE_CHECKING:
    from .update import JobUpdate

# A client that has been silent for this long has gone, and its job can be taken over.
ABANDONED_S = 4 * HEARTBEAT_S


@dataclass(frozen=True)
class SubmitRequest:
    model: Model
    arguments: Arguments
    options: Options
    name: str | None
    weight: float
    priority: int
    count: int | None
    in_place: bool | None
    update: Job | None = None

    def __post_init__(self) -> None:
        check_job_settings(self.weight, self.priority, None)
        if self.name is not None:
            check_name(self.name, "a job")
        if self.count is not None and not (
            isinstance(self.count, int) and 1 <= self.count <= MAX_INPUTS
        ):
            raise UsageError(f"--count must be a whole number from 1 to {MAX_INPUTS:,}")
        if self.options.workers:
            raise UsageError("a cluster's nodes set the workers; see `shoal up --workers`")


class Submission:
    def __init__(
        self, connection: Connection, order: SubmitRequest, reporter: ProgressReporter
    ) -> None:
        self._connection, self._order, self._reporter = connection, order, reporter
        self._session = StoreSession(connection)
        self._destination: PictureDestination | None = None
        self._held = ExitStack()

    def run(self) -> str:
        """Submit the job, or resume its submission. Returns the job's id."""
        connection, order = self._connection, self._order
        registered = find_registered(connection, order.model)
        packager = ModelPackager(connection, order.model, order.options, self._reporter, registered)
        with closing(packager), self._held:
            return self._submit(packager)

    def _submit(self, packager: ModelPackager) -> str:
        connection, order, preparation = self._connection, self._order, packager.preparation
        destination = destination_for(order.model, preparation.kind, order.options, has_store=True)
        self._destination, update = destination, self._open_update()
        if destination:
            self._require_reachable(destination)
        if order.count or order.options.precision == "int8":
            order.arguments.make_repeatable()
        listing = self._listing()
        first, inputs = self._inputs(listing)
        in_place = self._is_one_host if order.in_place is None else order.in_place
        nodes = [node for node in list_workers(connection) if node.slots]
        pictures = destination.prefix if destination else ""
        earlier = update.bundle if update else None
        capabilities = capabilities_of(connection, nodes)
        packaged = packager.pack(capabilities, self._sample(), pictures, self._is_one_host, earlier)
        spec = self._spec(replace(packaged.bundle, in_place=in_place), packager.label, first)
        context = row_context(preparation.kind.makes_pictures, preparation.may_use_path)
        if update:
            key = settings_key(packaged.bundle.settings, packaged.labels)
            update.load(key, context, listing, destination)
        if destination:
            inputs = self._with_targets(inputs, destination, update)
        pages = 0
        if job := None if spec.lineage else self._abandoned_job(spec.origin):
            self._reporter.note(f"Resuming job {job.name}, which has {job.total:,} inputs so far.")
            pages, inputs = self._without_those_added(job.id, inputs)
        skip_missing = order.options.skip_missing
        builder = PageBuilder(
            listing.reader,
            uploads=not in_place,
            skip_missing=skip_missing,
            finds_duplicates=not (context or order.count),
            kept_columns=lambda: listing.kept_columns,
        )
        planned = update.planned(inputs, skip_missing, not job) if update else all_new(inputs)
        remaining = builder.pages(planned, job.total if job else 0)
        slots = {node.node: node.slots for node in nodes}
        id = self._start(spec, job, pages, remaining, packaged, slots)
        if skipped := skipped_in_words(listing.skipped):
            self._reporter.note(f"Skipped: {skipped}")
        return id

    def _open_update(self) -> "JobUpdate | None":
        if self._order.update is None:
            return None
        from .update import JobUpdate  # it imports NumPy

        update = JobUpdate(self._connection, self._order.update, self._reporter)
        return self._held.enter_context(closing(update))

    def _start(
        self,
        spec: JobSpec,
        job: JobStatus | None,
        pages: int,
        remaining: Iterator[PendingPage],
        packaged: PackagedModel,
        slots: dict[str, int],
    ) -> str:
        """Create the job, or resume `job`, which has `pages` pages; then add those `remaining`."""
        connection, room = self._connection, StoreCapacity(self._connection)
        if not job:
            draft = next(remaining)
            remaining = chain([draft], remaining)
            if not room.has(draft.size_bytes):
                raise room.refusal(draft.size_bytes)
            job = connection.ask_leader(COORDINATOR, SubmitJob(spec))
            if job.id != spec.id:  # an earlier run of this task submitted it
                return job.id
        if self._order.options.skip_missing:
            change = JobChanged(job.id, secrets.randbits(63), skips_missing=True)
            connection.ask_leader(COORDINATOR, ChangeJobs(change))
        can_resume = self._order.arguments.has_only_texts
        with self._stopping_on_errors(job) if can_resume else self._stopping_on_anything(job):
            feeder = InputUploader(connection, job, pages, slots, self._reporter)
            feeder.feed(packaged.bundle, packaged.upload_items, packaged.stored, remaining, room)
        return job.id

    @contextmanager
    def _stopping_on_errors(self, job: JobStatus) -> Iterator[None]:
        """Stop the job if adding its inputs fails, unless the same command could add the rest."""
        try:
            yield
        except FolderGone as error:
            raise FolderGone(error.cause, f"Job {job.name} waits for its other inputs.") from None
        except ShoalError as error:
            # A mistake in the inputs would only be met again.
            with suppress(Refused):
                if not isinstance(error, StoreFull):
                    self._connection.ask_leader(COORDINATOR, StopJob(job.id, str(error)[:500]))
            raise
        except Unavailable as error:
            cause = str(error).partition("\n")[0]
            raise Unavailable(f"{cause}\nJob {job.name} waits; the same command resumes.") from None

    @contextmanager
    def _stopping_on_anything(self, job: JobStatus) -> Iterator[None]:
        """No later command can add the rest of inputs that were in memory."""
        try:
            yield
        except BaseException as error:
            why = f"its submit ended early: {str(error) or type(error).__name__}"
            with suppress(Refused):
                if not isinstance(error, Unavailable):
                    self._connection.ask_leader(COORDINATOR, StopJob(job.id, why[:500]))
            raise

    def _inputs(self, listing: Listing) -> tuple[InputFile, Iterator[Rooted]]:
        """Return the first input, and all of them."""
        inputs = listing.rooted()
        if not (first := next(inputs, None)):
            raise listing.emptiness()
        inputs = chain([first], inputs)
        if count := self._order.count:
            inputs = islice(repeated(inputs, lambda: self._listing().rooted()), count)
        return first[1], inputs

    def _listing(self) -> Listing:
        own_files = self._destination.own_files if self._destination else set()
        order = self._order
        listing = Listing(order.arguments, own_files, order.options, StoredInputs(self._session))
        self._held.callback(listing.reader.close)
        return listing

    def _require_reachable(self, destination: PictureDestination) -> None:
        if not (destination.is_store or self._order.in_place or self._is_one_host):
            raise UsageError(
                f"the nodes are on other machines, which may not have {destination.prefix}.\n"
                "Use --pictures store://PREFIX; or --in-place, if they all mount that folder."
            )

    def _with_targets(
        self, inputs: Iterator[Rooted], destination: PictureDestination, update: "JobUpdate | None"
    ) -> Iterator[Rooted]:
        named = destination.name(inputs, self._order.arguments.texts)
        to_compute = update.to_compute if update else list
        named = checked_inputs(named, destination, self._session, self._reporter, to_compute)
        first = next(named)
        destination.make()
        return chain([first], named)

    @cached_property
    def _is_one_host(self) -> bool:
        connection = self._connection
        here = connection.folder.data_folders(connection.config)
        own = [
            member
            for member in connection.survey().members
            if member.is_present and not member.is_pilot
        ]
        networked = [member for member in own if not HostPort(member.host, 0).is_loopback]
        # A networked cluster with no worker slots is waiting for nodes on other machines.
        if networked and not any(member.slots for member in own):
            return False
        is_here = all(member.name in here and here[member.name].is_held() for member in networked)
        return is_here and all(
            status.pilot.spec.backend == "local" for status in statuses(connection)
        )

    def _sample(self) -> SampleFiles | None:
        if self._order.options.precision != "int8":
            return None
        listing = self._listing()
        return SampleFiles(islice(listing, self._order.count), listing.reader)

    def _spec(self, bundle: ModelBundle, label: str, first: InputFile) -> JobSpec:
        order, spec = self._order, inference_job(bundle, label)
        arguments = [*map(os.fsencode, order.arguments.texts)]
        if any(text.startswith(b"@/dev/") for text in arguments):  # @/dev/stdin may be any list
            arguments.append(first.row_path)
        if not order.arguments.has_only_texts:  # inputs in memory cannot be recognised to resume
            arguments.append(secrets.token_bytes(16))
        # The settings name the run's record, which has the options.
        command = arguments, order.name, order.count, spec.settings
        origin = msgspec.msgpack.encode([socket.gethostname(), os.getcwdb(), command])
        return replace(
            spec,
            name=order.name or "",
            weight=float(order.weight),
            priority=int(order.priority),
            origin=hashlib.sha256(origin).hexdigest(),
            lineage=lineage(self._connection),
        )

    def _abandoned_job(self, origin: str) -> JobStatus | None:
        """Find the job that this very command submitted before, if that command was cut short."""
        for job in (job for job in all_jobs(self._connection, True) if job.origin == origin):
            silent_s = 0.0
            while job.unfed_s is not None and job.unfed_s >= silent_s:
                silent_s = job.unfed_s
                if silent_s >= ABANDONED_S:
                    return job
                time.sleep(HEARTBEAT_S / 2)
                job = self._connection.ask_leader(COORDINATOR, AwaitJob(job.id, 0))
        return None

    def _without_those_added(
        self, job: str, inputs: Iterator[Rooted]
    ) -> tuple[int, Iterator[Rooted]]:
        """Return the job's number of pages, and the inputs whose paths it does not have yet."""
        reader = JobReader(self._connection, job)
        if not self._order.options.skip_missing:
            for page in reader.pages():
                require_folders_in(page)
        added = Counter(_identity(file) for page in reader.pages() for file in page.files)
        count = self._order.count or self._order.options.limit or self._order.options.sample
        left = count and max(0, count - added.total())

        def rest() -> Iterator[Rooted]:
            for item in inputs:
                key = _identity(item[1])
                if added.get(key):
                    added[key] -= 1
                else:
                    yield item

        return reader.page_count, islice(rest(), left)


def _identity(file: InputFile) -> int:
    return hash((file.row_path, file.frame and file.frame.number))

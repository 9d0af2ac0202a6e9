"""A graph's task that is an inference job.

The model is converted and stored when the graph is submitted, so a node needs neither its file nor
the internet. The task itself only submits the job, waits without a slot, and writes the rows.
"""

import os
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from typing import Any

import msgpack
import msgspec
from msgspec.structs import replace

from shoal.actors.coordinator.messages.jobs import COORDINATOR, AwaitJob, SubmitJob
from shoal.actors.deployment.folders import ClusterFolder, cluster_folder
from shoal.actors.election.api.leader_client import FOR_EVER_S
from shoal.actors.inference.formats import InputFile, read_bundle
from shoal.actors.replication.api.references import claim
from shoal.actors.replication.messages import BlobRef
from shoal.actors.tasks.api import FileFilter, TaskError
from shoal.actors.tasks.formats import INFERENCE_STEP, Step, Versioned, read_folder
from shoal.actors.tasks.messages import NamedFile
from shoal.bus import pack
from shoal.client.errors import ShoalError, UsageError
from shoal.client.folders import as_path
from shoal.client.inputs.filters import InputFilter
from shoal.client.inputs.listing import Listing
from shoal.client.inputs.sources import Rooted
from shoal.client.jobs import export
from shoal.client.jobs.capacity import StoreCapacity
from shoal.client.jobs.input_uploader import InputUploader
from shoal.client.jobs.pages import PageBuilder, all_new
from shoal.client.jobs.picture_check import checked_inputs
from shoal.client.jobs.reader import require_done
from shoal.client.jobs.spec import inference_job
from shoal.client.jobs.stats import capabilities_of, list_workers
from shoal.client.jobs.stored_inputs import StoredInputs, stored_input
from shoal.client.jobs.wait import wait_for_end
from shoal.client.models.added import find_registered
from shoal.client.models.label_files import is_imagenet
from shoal.client.models.packaging import ModelPackager, PackagedModel
from shoal.client.options import Model, Options
from shoal.client.outputs.files import require_known_suffix
from shoal.client.outputs.pictures import PictureDestination, destination_for, model_key_of
from shoal.client.progress import ProgressReporter
from shoal.client.store import blobs
from shoal.client.store.select import SCHEME
from shoal.client.store.session import StoreSession
from shoal.client.transport.connection import Connection, connect
from shoal.vision.kinds import all_options
from shoal.vision.loaders.repository import CONFIG_FILE

from . import task_context
from .task import Task

# The step has fields of its own for these two.
_INPUT_OPTIONS = {n for n, one in all_options().items() if one.option.group == "inputs"} - {
    "exclude",
    "limit",
}


class InferenceStep(Versioned, frozen=True, array_like=True, rename={"bundle": "shipment"}):
    kind: str = ""
    model: str = ""
    bundle: bytes = b""
    blobs: tuple[BlobRef, ...] = ()
    batch_size: int | None = None
    limit: int | None = None
    output: str = ""
    parts: tuple[tuple[str, str], ...] = ()
    # For a model that makes pictures; see `PictureDestination`.
    model_key: bytes = b""
    overwrite: bool = False
    exclude: tuple[str, ...] = ()
    # The other options that choose the inputs.
    input_options: dict[str, Any] = msgspec.field(default_factory=dict)
    # Whether identical inputs get the same row.
    finds_duplicates: bool = False


class StepPackager:
    """Prepares each model once for a graph, and keeps it readable until it is closed."""

    def __init__(self, connection: Connection, reporter: ProgressReporter, home: Path) -> None:
        self._connection, self._reporter, self._home = connection, reporter, home
        self._made: dict[str, tuple[ModelPackager, PackagedModel]] = {}
        self._held = ExitStack()

    def close(self) -> None:
        self._held.close()

    def complete(self, task: Task, step: Step) -> Step:
        writes, options = tuple(task.writes), self._options(task)
        if len(writes) != 1 or writes[0].endswith("/") or not task.reads:
            raise UsageError("a model reads images, and writes one file of rows")
        require_known_suffix(Path(writes[0]))
        model = (
            task.model
            if callable(task.model)
            else self._model_near_home(os.fspath(task.model or ""))
        )
        key = repr((id(model) if callable(model) else model, options))
        if key not in self._made:
            self._made[key] = self._prepare(model, options)
        packager, packaged = self._made[key]
        preparation = packager.preparation
        needed = (*packaged.stored, *(upload_item.blob for upload_item in packaged.upload_items))
        order = InferenceStep(
            kind=preparation.kind.name,
            model=packager.label,
            bundle=pack(packaged.bundle),
            blobs=tuple(dict.fromkeys(needed)),
            batch_size=options.batch_size,
            limit=options.limit,
            output=writes[0],
            parts=step.parts,
            model_key=model_key_of(model),
            overwrite=bool(options.overwrite),
            exclude=tuple(options.exclude),
            input_options={k: v for k, v in options.changed.items() if k in _INPUT_OPTIONS},
            finds_duplicates=not (preparation.kind.makes_pictures or preparation.may_use_path),
        )
        arguments = msgpack.packb([[order.encode()], {}])
        return replace(
            step, function=INFERENCE_STEP, arguments=arguments, is_staged=False, home=b""
        )

    async def ship(self, session: StoreSession, job: str) -> None:
        for packager, packaged in self._made.values():
            if packaged.stored and await claim(
                session.catalog_client, [(job, blob) for blob in packaged.stored]
            ):
                raise ShoalError(f"the model {packager.label} has just been removed")
            await blobs.keep(session.catalog_client, packaged.upload_items, job)

    def _options(self, task: Task) -> Options:
        given = dict(task.options)
        known = [key for key, declared in all_options().items() if declared.option.group != "local"]
        if unknown := given.keys() - known:
            raise UsageError(f"unknown key options.{min(unknown)}; the keys are {', '.join(known)}")
        try:
            for key in given.keys() & {"weights", "labels", "then_weights", "then_labels"}:
                given[key] = self._near_home(os.fspath(given[key]), key.endswith("labels"))
            if given.get("then"):
                given["then"] = self._model_near_home(os.fspath(given["then"]))
            return Options(**given)
        except TypeError as error:
            raise UsageError(f"one of its options has the wrong type: {error}") from None

    def _model_near_home(self, text: str) -> str:
        place, _, name = text.removeprefix("py:").rpartition(":")
        if text.startswith("py:") and place:
            return f"py:{self._near_home(place)}:{name}"
        return self._near_home(text, (self._home / as_path(text) / CONFIG_FILE).is_file())

    def _near_home(self, text: str, may_be_folder: bool = False) -> str:
        path = self._home / as_path(text)
        is_class_folder = may_be_folder and path.is_dir() and not is_imagenet(text)
        return str(path) if path.is_file() or is_class_folder else text

    def _prepare(self, model: Model, options: Options) -> tuple[ModelPackager, PackagedModel]:
        connection = self._connection
        if options.precision == "int8":
            raise UsageError(
                "int8 is calibrated on its inputs, which a graph has yet to make; "
                "submit that job from a function or a command"
            )
        registered = find_registered(connection, model)
        packager = ModelPackager(connection, model, options, self._reporter, registered)
        self._held.callback(packager.close)
        destination = destination_for(model, packager.preparation.kind, options, has_store=True)
        if destination and not destination.is_store:
            raise UsageError("in a graph, pictures go to store://PREFIX")
        capabilities = capabilities_of(connection, list_workers(connection))
        return packager, packager.pack(
            capabilities, pictures=destination.prefix if destination else ""
        )


def run(inputs: bytes, order: bytes) -> None:
    """Run an inference step, in a task's process on a node."""
    named = msgspec.msgpack.decode(inputs, type=list[NamedFile])
    try:
        with connect(ClusterFolder(cluster_folder()), FOR_EVER_S) as connection:
            _run(connection, named, InferenceStep.decode(order))
    except ShoalError as error:
        raise TaskError(str(error)) from error


def _run(connection: Connection, inputs: list[NamedFile], step: InferenceStep) -> None:
    lineage, reporter = task_context.lineage(connection), ProgressReporter(None, None)
    bundle = read_bundle(step.bundle)
    assert lineage
    options = Options(**step.input_options, exclude=step.exclude, limit=step.limit)
    reads = StepReads(StoreSession(connection), inputs, step)
    listing = Listing([SCHEME + name for name, _ in inputs], set(), options, reads)
    images = listing.rooted()
    if not (first := next(images, None)):
        raise ShoalError(f"there are no images in {', '.join(name for name, _ in inputs[:3])}")
    files: Iterator[Rooted] = chain([first], images)
    if prefix := os.fsdecode(bundle.settings.pictures):
        destination = PictureDestination(prefix, True, step.model_key, step.overwrite)
        files = destination.name(files, [SCHEME + name for name, _ in inputs])
        files = checked_inputs(files, destination, StoreSession(connection), reporter)
    graph = connection.ask_leader(COORDINATOR, AwaitJob(lineage.job, 0))
    spec = replace(
        inference_job(bundle, step.model),
        weight=graph.weight,
        priority=graph.priority,
        origin="step",
        lineage=lineage,
    )
    with task_context.without_slots(connection):
        job = connection.ask_leader(COORDINATOR, SubmitJob(spec))
        if job.id == spec.id:
            slots = {node.node: node.slots for node in list_workers(connection) if node.slots}
            feeder = InputUploader(connection, job, 0, slots, reporter)
            builder = PageBuilder(
                listing.reader,
                finds_duplicates=step.finds_duplicates,
                kept_columns=lambda: listing.kept_columns,
            )
            pages = builder.pages(all_new(files))
            feeder.feed(bundle, [], list(step.blobs), pages, StoreCapacity(connection))
        job = wait_for_end(connection, job)
        require_done(job)
    path = Path(os.environ["SHOAL_SCRATCH"], step.output)
    written = export.results_to(path)(connection, job, reporter)
    print(f"Job {job.name} gave {written.rows:,} rows; {written.failed:,} failed.")
    if written.failed == written.rows:
        raise ShoalError(f"every input failed; see `shoal job results {job.id} -o FILE.csv`")


class StepReads(StoredInputs):
    """The files that a step reads, as they were when its task became ready."""

    # A folder that is read may have no images, as long as another has.
    allows_empty = True

    def __init__(self, session: StoreSession, inputs: list[NamedFile], step: InferenceStep) -> None:
        super().__init__(session)
        self._contents, self._parts = dict(inputs), step.parts

    def list(self, argument: str, input_filter: InputFilter) -> Iterator[InputFile]:
        session, name = self._session, argument.removeprefix(SCHEME)
        content = self._contents[name]
        if not content.is_folder:
            if not input_filter.excludes(argument):
                yield stored_input(name, content.blob)
            return

        async def fetch(page: BlobRef) -> bytes:
            return (await blobs.read_all(session.catalog_client, [page.digest], name))[0]

        wanted = FileFilter(name, self._parts)
        for page in session.iterate(read_folder(content.blob, fetch)):
            for file, blob in page.files:
                is_visible = wanted.wants(file) and not input_filter.hides(f"/{file}", f"/{name}")
                if is_visible and input_filter.accepts(file):
                    yield stored_input(file, blob)
        wanted.require_all()

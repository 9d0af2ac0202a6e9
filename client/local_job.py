"""The steps of one job on an embedded node, which `run` and `check_model` both take."""

import os
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from msgspec.structs import replace

from ..actors.coordinator.messages import (
    COORDINATOR,
    ENDED,
    AwaitJob,
    JobSpec,
    JobStatus,
    RetryJob,
    SubmitJob,
)
from ..actors.inference.messages import ModelOrder
from ..actors.inference.resources import free_memory_bytes, plan_workers, usable_cores
from ..bus import pack
from .destinations import destination_for
from .embedded import EmbeddedNode
from .errors import ShoalError, UsageError
from .listing import Inputs, Listing, as_arguments
from .manifest import draw_sample, encode_sample, read_pages, store_pages
from .options import Options, PathLike, model_order
from .preparing import Observer, Preparation
from .results import Progress, Row
from .resuming import inherit_rows, job_id
from .rows import read_rows

PROGRESS_INTERVAL_S = 0.25
# A GPU's steps are large, and each batch should hold several.
GPU_INPUTS_PER_BATCH = 1000


class LocalJob:
    def __init__(
        self,
        model: PathLike,
        inputs: Inputs,
        options: Options,
        observer: Observer,
        own_files: set[str],
        added: tuple[ModelOrder, Preparation] | None = None,
    ) -> None:
        """Checks all that can be checked without a node. `added` is a model from a cluster."""
        if not (arguments := as_arguments(inputs)):
            raise UsageError("name at least one input")
        self._order, self._preparation = added or (
            model_order(model, options),
            Preparation(os.fspath(model), options, observer),
        )
        self.destination = place = destination_for(self._order.kind, options, has_store=False)
        self.listing = Listing(arguments, own_files | (place.own_files if place else set()))
        self._options = options
        self._observer = observer

    def list_inputs(self, node: EmbeddedNode, max_rows: int | None = None) -> None:
        def on_count(total: int) -> None:
            if max_rows is not None and total > max_rows:
                raise UsageError(
                    f"over {max_rows:,} inputs are too many to print. "
                    "Write them to a file with -o FILE.csv, or pass --limit."
                )
            self._observer.progress(Progress("listing", total))

        self._node = node
        inputs = islice(self.listing.rooted(), self._options.limit)
        named = self.destination.name(inputs) if self.destination else inputs
        self.pages = store_pages(node, (file for _, file in named), on_count)
        self.total = sum(page.count for page in self.pages)
        if not self.total:
            raise self.listing.emptiness()

    def prepare_model(self) -> None:
        order = self._order
        if order.precision == "int8":
            files = (file for page in read_pages(self._node, self.pages) for file in page.files)
            order = replace(order, sample=encode_sample(draw_sample(files)))
        ready = self._preparation.ready(order, self.total, self._node)
        if self.destination:
            self.destination.make()
        pictures = self.destination.prefix if self.destination else ""
        self.settings = self._preparation.settings(ready.model, waits=False, pictures=pictures)
        cores, free_bytes = usable_cores(), free_memory_bytes()
        self.plan = plan_workers(ready.model, ready.gpus, self._options.workers, cores, free_bytes)
        self.labels = self._preparation.labels(ready)

    def submit(self, scratch: Path) -> int:
        """Returns how many rows an earlier run has left for it."""
        id = job_id(self.settings, self.labels, self.pages)
        on_gpu = self.settings.model.device == "cuda" and not self.destination
        batch_size = self._options.batch_size or (GPU_INPUTS_PER_BATCH if on_gpu else None)
        self._spec = JobSpec(
            id, self._order.kind, pack(self.settings), self.pages, batch_size, model="run"
        )
        if (job := self._node.ask(COORDINATOR, SubmitJob(self._spec))).failed:
            # The cause may have passed, as when a drive is mounted again.
            self._node.ask(COORDINATOR, RetryJob(id, job.attempt + 1))
        earlier = inherit_rows(self._node, self._spec, scratch)
        resumed = self._node.ask(COORDINATOR, AwaitJob(id, 0)).done
        if resumed:
            self._observer.note(f"Resuming: {resumed:,} of {self.total:,} rows are kept.")
        elif earlier:
            self._observer.note(
                "Starting afresh: the files, the model or the options have changed."
            )
        return resumed

    def compute(self) -> JobStatus:
        self._node.start_computing(self.plan)
        while True:
            job = self._node.ask(COORDINATOR, AwaitJob(self._spec.id, PROGRESS_INTERVAL_S))
            eta_s = (job.total - job.done) / job.rate if job.rate else None
            progress = Progress("running", job.total, job.done, job.failed, job.rate, eta_s)
            self._observer.progress(progress)
            if job.state == "done":
                return job
            if job.state in ENDED:
                raise ShoalError(job.error or "the job was cancelled")

    def rows(self) -> Iterator[Row]:
        return read_rows(self._node, self._spec, self.labels, self.settings.pictures)

"""The steps of one run on this machine. `run` and `check_model` both take them."""

import os
import secrets
import time
from array import array
from collections.abc import Iterator
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec.structs import replace

from shoal.actors.coordinator.messages.jobs import JobStatus
from shoal.actors.inference.api.source_check import require_folder_of
from shoal.actors.inference.api.worker_plan import may_have_streams, plan_workers
from shoal.actors.inference.formats import InferenceConfig, InputFile, InputPage
from shoal.client.errors import UsageError
from shoal.client.inputs.arguments import Inputs
from shoal.client.inputs.listing import Listing
from shoal.client.inputs.member_cache import MemberCache
from shoal.client.inputs.sources import as_folder_gone
from shoal.client.jobs.spec import inference_job
from shoal.client.models.prepare import ModelPreparation
from shoal.client.options import Model, Options
from shoal.client.outputs.pictures import destination_for
from shoal.client.progress import ProgressReporter
from shoal.client.results.rows import RowBlock, RowBlocks
from shoal.client.results.types import Progress
from shoal.client.reuse.duplicates import DuplicateFinder
from shoal.client.reuse.gone_folders import require_earlier_folders
from shoal.client.reuse.planner import (
    ReusePlanner,
    RowCheck,
    row_context,
    settings_key,
    unchanged_files_check,
)
from shoal.client.reuse.row_file import RowFile, RowFileWriter
from shoal.client.transport.embedded import EmbeddedNode, embedded_node
from shoal.vision.hardware import free_memory_bytes, usable_cores
from shoal.vision.kinds.base import BatchedKind, Kind
from shoal.vision.kinds.function import Function
from shoal.vision.records import Result

from .calibration import calibrated, int8_advice
from .embedded_job import PROGRESS_INTERVAL_S, EmbeddedJob
from .manifest import InputManifest
from .run_folder import RunFolder

if TYPE_CHECKING:
    from shoal.client.reuse.earlier import EarlierRows

# A GPU's steps are large, and each batch should hold several.
GPU_INPUTS_PER_BATCH = 1000
# In place of the number of an earlier row: the listing itself has given the input an error.
_LISTED_ERROR = -2


class LocalJob:
    def __init__(
        self,
        model: Model,
        inputs: Inputs,
        options: Options,
        reporter: ProgressReporter,
        own_files: set[str],
        preparation: ModelPreparation,
    ) -> None:
        """Check all that can be checked without reading anything."""
        self._preparation, self._options, self._reporter = preparation, options, reporter
        place = destination_for(model, preparation.kind, options, has_store=False)
        self.destination = place
        self.listing = Listing(inputs, own_files | (place.own_files if place else set()), options)
        self._context = row_context(preparation.kind.makes_pictures, preparation.may_use_path)
        self._held = ExitStack()
        self._held.callback(self.listing.reader.close)
        self._earlier: EarlierRows | None = None
        self._job: EmbeddedJob | None = None
        self._node: EmbeddedNode | None = None
        # For each input: the number of its earlier row, `TO_COMPUTE` or `_LISTED_ERROR`.
        self._sources = array("i")
        self._listed_errors, self._is_computing, self._reported_at = 0, False, 0.0
        self._has_lost_pictures = self._has_advised_int8 = False

    def close(self) -> None:
        self._held.close()

    def list_inputs(self, folder: RunFolder, max_rows: int | None = None) -> None:
        """List the inputs, until the content that is held for them reaches `AHEAD_BYTES`."""

        def on_count(total: int) -> None:
            if max_rows is not None and total > max_rows:
                raise UsageError(
                    f"over {max_rows:,} inputs are too many to print. "
                    "Write them to a file with -o FILE.csv, or pass --limit."
                )
            if not self._is_computing:
                self._reporter.progress(Progress("listing", total))

        self._folder, listing = folder, self.listing
        if not folder.is_temporary:
            listing.expander.cache = MemberCache(folder.member_cache)
            self._held.callback(listing.expander.cache.close)
        inputs = self.destination.name(listing.rooted()) if self.destination else listing.rooted()
        self.manifest = InputManifest(inputs, folder.path, lambda: listing.kept_columns, on_count)
        self._held.callback(self.manifest.close)
        self.manifest.list_ahead()

    def check_inputs(self, fresh: bool = False) -> None:
        """Refuse what can be refused before the model is prepared."""
        if not self.manifest.total:
            if earlier := self._open_earlier(""):
                self._require_earlier_folders(earlier)
            raise self.listing.emptiness()
        self._may_overwrite = bool(self.destination and self.destination.has_files())
        if self._may_overwrite and (fresh or not self._folder.row_files()):
            for page in self.manifest.listed():
                self._require_free(page)

    def prepare_model(self, fresh: bool = False) -> None:
        preparation = self._preparation
        if preparation.request.precision == "int8":
            ready = calibrated(preparation, self.manifest, self.listing.reader, self._folder, fresh)
        else:
            ready = preparation.ready(preparation.request, self.total)
        pictures = self.destination.prefix if self.destination else ""
        bundle = preparation.local_bundle(ready, pictures)
        settings = replace(bundle.settings, has_streams=may_have_streams(ready.model))
        self._bundle = replace(bundle, settings=settings)
        cores, free_bytes = usable_cores(), free_memory_bytes()
        self.plan = plan_workers(
            ready.model, ready.gpus, self._options.workers, cores, free_bytes, settings.has_streams
        )
        self.labels = preparation.labels(ready)

    @property
    def total(self) -> int:
        return self.manifest.total

    @property
    def settings(self) -> InferenceConfig:
        return self._bundle.settings

    @property
    def kind(self) -> Kind[Any, Any]:
        return self.settings.open_kind(self.labels)

    @property
    def node(self) -> EmbeddedNode:
        """The node starts when it is first needed. With nothing to compute, that is never."""
        if not self._node:
            self._node = self._held.enter_context(embedded_node(self._folder.node_data))
        return self._node

    @property
    def status(self) -> JobStatus | None:
        """The status of the job that computes the run's inputs, or None if none needs computing."""
        return self._job.status if self._job else None

    def change_params(self, **changes: Any) -> None:
        """Change some of the kind's parameters, before a job that will not be resumed begins."""
        params = msgspec.msgpack.encode(replace(self.kind.params, **changes))
        self._bundle = replace(self._bundle, settings=replace(self.settings, params=params))

    def find_earlier_rows(self) -> None:
        """Index the earlier rows, and refuse if a picture would replace a file that it may not."""
        self._key = settings_key(self.settings, self.labels)
        self._earlier = self._open_earlier(self._key)
        if self._earlier and self._earlier.has_other_settings:
            self._reporter.note("Starting afresh: the model or the options have changed.")
        self.planner = self._new_planner()
        for page in self.manifest.listed() if self.destination and self._earlier else ():
            self._require_free(page)

    def compute(self, finds_duplicates: bool = True) -> None:
        """Get a row for every input, reporting progress."""
        self._is_computing, self._finds_duplicates = True, finds_duplicates and not self._context
        if self.destination:
            self.destination.make()
        for page in self.manifest.take_listed():
            self._add(page)
        for page in self.manifest.rest():
            self._require_free(page)
            self._add(page)
        if self._earlier:
            self._require_earlier_folders(self._earlier)
        if resumed := self.planner.counts["resumed"]:
            self._reporter.note(f"Resuming: {resumed:,} of {self.total:,} rows are kept.")
        if self._job:
            self._job.finish()

    def count_failed(self) -> int:
        return self._listed_errors + (self.status.failed if self.status else 0)

    def count_dropped(self) -> int:
        return self._earlier.count_dropped() if self._earlier else 0

    def rows(self) -> RowBlocks:
        """Return the rows in order. Unless the run is temporary, reading them drafts a row file."""
        kind = self.kind
        columns = self.manifest.columns.with_those_of(kind)
        return RowBlocks(self._blocks(), kind, columns, self.settings.pictures)

    def _blocks(self) -> Iterator[RowBlock]:
        computed, start = self._job.results() if self._job else iter(()), 0
        with ExitStack() as held:
            writer = None
            if not self._folder.is_temporary:
                writer = RowFileWriter(self._folder.rows_draft, self._key, is_finished=True)
                held.callback(writer.close)
            for page, encoded in self.manifest.stored():
                indexes = range(start, start := start + len(page.files))
                results = self._results(page, self._sources[indexes.start : start], computed)
                if writer:
                    writer.add(encoded, results)
                yield RowBlock(indexes, page.files, results)

    def _results(
        self, page: InputPage, sources: "array[int]", computed: Iterator[Result]
    ) -> list[Result]:
        rows = sources if min(sources) >= 0 else [row for row in sources if row >= 0]
        reused = self._earlier.results(rows) if self._earlier and rows else []
        if len(reused) == len(sources):
            return reused
        earlier = iter(reused)
        return [
            Result(file.error) if row == _LISTED_ERROR else next(earlier if row >= 0 else computed)
            for file, row in zip(page.files, sources, strict=True)
        ]

    def _add(self, page: InputPage) -> None:
        rows, to_compute = self.planner.plan(page.files)
        errors = []
        for place, file in to_compute:
            if page.files[place].error:
                errors.append(place)
            else:
                (self._job or self._start_job()).add(file, page.roots)
        for place in errors:
            rows[place] = _LISTED_ERROR
        self._sources.fromlist(rows)
        self._listed_errors += len(errors)
        if self._job:
            self._job.keep_going()
        elif time.monotonic() > self._reported_at + PROGRESS_INTERVAL_S:
            self._report(None)

    def _start_job(self) -> EmbeddedJob:
        is_batched = isinstance(self.kind, BatchedKind) and not self.settings.model.detector
        on_gpu = self.settings.model.device == "cuda" and is_batched
        spec = replace(
            inference_job(self._bundle, "run"),
            id=f"{self._key}-{secrets.token_hex(6)}",
            batch_size=self._options.batch_size or (GPU_INPUTS_PER_BATCH if on_gpu else None),
            claims_inputs=False,
        )
        finder = None
        if self._finds_duplicates:
            finder = self._held.enter_context(closing(DuplicateFinder(self.listing.reader)))
        self._job = EmbeddedJob(self.node, spec, self.plan, finder, self._report)
        self._held.callback(self._job.close)
        if self._options.skip_missing:
            self._job.skip_missing()
        return self._job

    def _report(self, job: JobStatus | None) -> None:
        self._reported_at = time.monotonic()
        done = self.planner.counts["resumed"] + self._listed_errors + (job.done if job else 0)
        failed, rate = self.count_failed(), job.rate if job else 0.0
        eta_s = (self.total - done) / rate if rate else None
        self._reporter.progress(Progress("running", self.total, done, failed, rate, eta_s))
        if job and self._options.precision == "auto" and not self._has_advised_int8:
            cores = self.plan.workers * self.plan.threads
            if advice := int8_advice(self.settings.model, job.done, rate, eta_s, cores):
                self._has_advised_int8 = True
                self._reporter.note(advice)

    def _open_earlier(self, key: str) -> "EarlierRows | None":
        if not (paths := self._folder.row_files()):
            return None
        from shoal.client.reuse.earlier import EarlierRows  # it imports NumPy

        files = [self._held.enter_context(closing(RowFile(path))) for path in paths]
        earlier = EarlierRows(files, key, self._context)
        for path in (file.path for file in files if file.is_damaged):
            self._reporter.note(f"{path} is damaged, so some rows are computed again.")
        return earlier

    def _require_earlier_folders(self, earlier: "EarlierRows") -> None:
        skip_missing = self._options.skip_missing
        require_earlier_folders(earlier, self.listing, skip_missing, self._reporter.note)

    def _new_planner(self) -> ReusePlanner:
        check: RowCheck | None = self._has_picture if self.destination else None
        if self._preparation.kind is Function:
            check = unchanged_files_check(self._reporter.note)
        return ReusePlanner(self._earlier, self.listing.reader, check)

    def _has_picture(self, file: InputFile, result: Result) -> bool:
        assert self.destination and self._earlier
        if self.destination.has_picture(file, result):
            return True
        if not self._has_lost_pictures:
            self._has_lost_pictures, prefix = True, self.destination.prefix
            if self._earlier.has_unfinished_run and not self._options.skip_missing:
                with as_folder_gone():
                    require_folder_of(os.fsencode(prefix.removesuffix("/")))
            self._reporter.note(f"Pictures that have gone from {prefix} are made again.")
        return False

    def _require_free(self, page: InputPage) -> None:
        """An input with an earlier row keeps its picture, even if the user has edited that."""
        if self.destination and self._earlier:
            _, to_compute = self._new_planner().plan(page.files)
            self.destination.require_free(file for _, file in to_compute)
        elif self.destination and self._may_overwrite:
            self.destination.require_free(page.files)

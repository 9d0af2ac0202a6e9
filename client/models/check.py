"""`shoal model check`: the same images through Shoal and through the model's own library."""

import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from shoal.actors.inference.formats import InputPage, decode_results, encode_page
from shoal.actors.inference.messages import MODEL_PREPARER, RunReference
from shoal.bus import Bulk
from shoal.client.errors import ShoalError, UsageError, public_errors
from shoal.client.inputs.arguments import Inputs, as_arguments
from shoal.client.inputs.listing import Listing
from shoal.client.options import Model, Options, model_text, preprocessing_of
from shoal.client.progress import ProgressReporter
from shoal.client.results.rows import FIRST_ERRORS, to_row
from shoal.client.results.types import Disagreement, ModelCheck, Progress, Row
from shoal.client.run.local_job import LocalJob
from shoal.client.run.manifest import PAGE_SIZE
from shoal.client.run.run_folder import run_folder
from shoal.client.scratch import scratch_folder
from shoal.vision.kinds.base import Kind
from shoal.vision.kinds.classify import Classify
from shoal.vision.kinds.detect import Detect, DetectParams
from shoal.vision.kinds.function import Function
from shoal.vision.loaders import LOADERS

from .comparisons import RowComparison
from .prepare import ModelPreparation

DEFAULT_LIMIT = 100
# Enough ranks that PyTorch's choice is among ours even when we disagree.
RANKS = 10
# A box near the threshold may fall on either side, so both sides go this much lower.
BOX_SCORE_MARGIN = 0.1


def check_model(
    model: Model,
    inputs: Inputs,
    *,
    on_progress: Callable[[Progress], None] | None = None,
    on_note: Callable[[str], None] | None = None,
    **options: Any,
) -> ModelCheck:
    """Compare answers and speed on the first `limit` inputs: 100, or at most 1,000."""
    checked, reporter = checking_options(options), ProgressReporter(on_progress, on_note)
    with public_errors(), closing(ModelPreparation.of(model, checked, reporter)) as preparation:
        return compare(model, inputs, checked, reporter, preparation)


def checking_options(options: dict[str, Any]) -> Options:
    limit = options.get("limit")
    limit = options.get("sample") or DEFAULT_LIMIT if limit is None else limit
    checked = Options(**{**options, "limit": limit})
    if checked.limit and checked.limit > PAGE_SIZE:
        raise UsageError(f"--limit must be at most {PAGE_SIZE:,} for a check")
    return checked


def compare(
    model: Model,
    inputs: Inputs,
    options: Options,
    reporter: ProgressReporter,
    preparation: ModelPreparation,
) -> ModelCheck:
    with public_errors(), ExitStack() as held:
        folder = held.enter_context(scratch_folder())
        if preparation.kind.makes_pictures:
            options = Options(**{**options.given, "pictures": folder / "ours"})

        arguments = as_arguments(inputs)
        arguments.make_repeatable()

        def compute(reporter: ProgressReporter) -> tuple[LocalJob, list[Row], float]:
            state = held.enter_context(run_folder(None))
            job = LocalJob(model, arguments, options, reporter, set(), preparation)
            held.callback(job.close)
            job.list_inputs(state)
            job.check_inputs()
            job.prepare_model()
            job.change_params(**_revealing_params(job.kind))
            job.find_earlier_rows()
            job.compute(finds_duplicates=False)  # they would inflate the rate
            return job, list(job.rows().rows()), job.status.rate if job.status else 0.0

        job, ours, rate = compute(reporter)
        total, failed = len(ours), sum(bool(row.error) for row in ours)
        if failed == total:
            raise ShoalError(f"no input could be read; {ours[0].place}: {ours[0].error}")
        reporter.progress(Progress("comparing", total, total, failed))
        # An image that crashed a worker would crash the reference too.
        good = [row for row in ours if not row.error]
        if preparation.kind is Function:  # only a worker ever loads one
            _, again, reference_rate = compute(ProgressReporter(None, None))
            theirs = [row for row in again if not ours[row.index].error]
            reference = "a second run"
        else:
            theirs, reference_rate = _reference_rows(job, options, good, folder)
            uses_torch = LOADERS[preparation.request.source.library].uses_torch
            reference = "plain PyTorch" if uses_torch else "ONNX Runtime"
        params = preparation.options.params_for(preparation.kind)
        comparison = RowComparison(params.threshold if isinstance(params, DetectParams) else 0)
        for pair in zip(good, theirs, strict=True):
            comparison.add(*pair)
    prepared = job.settings.model
    return ModelCheck(
        model=model_text(model),
        engine=prepared.engine,
        reason=prepared.reason,
        precision=prepared.precision,
        device=prepared.device,
        classes=prepared.classes,
        preprocessing=preprocessing_of(prepared.preprocess_config, job.settings.decoding.exact),
        total=total,
        failed=failed,
        agreement=comparison.all.share,
        clear_agreement=comparison.clear.share,
        max_score_difference=max(comparison.score_differences, default=None),
        disagreements=[
            Disagreement(our.place, our.top[0], their.top[0])
            for our, their in zip(good, theirs, strict=True)
            if our.top and their.top and our.class_index != their.class_index
        ],
        rate=rate * len(good) / total,
        pytorch_rate=reference_rate,
        first_errors=[row for row in ours if row.error][:FIRST_ERRORS],
        kind=prepared.kind,
        reference=reference,
        compared=comparison.compared,
        min_cosine=min(comparison.cosines, default=None),
        differing=comparison.differing,
    )


def _revealing_params(kind: Kind[Any, Any]) -> dict[str, Any]:
    """Return the parameters with which no threshold hides where the two sides differ."""
    if isinstance(kind, Classify):
        return {"top_k": RANKS, "threshold": None}
    if isinstance(kind, Detect):
        threshold = kind.params.threshold
        return {"threshold": max(threshold - BOX_SCORE_MARGIN, threshold / 2)}
    return {}


def _reference_rows(
    job: LocalJob, options: Options, rows: Sequence[Row], folder: Path
) -> tuple[list[Row], float]:
    """Compute the inputs of these rows with the model's own library. Also returns its rate."""
    listing, wanted = Listing(job.listing.arguments, set(), options), {row.index for row in rows}
    files = (
        replace(file, target=f"{index}.png" if job.destination else None)
        for index, file in enumerate(listing)
        if index in wanted
    )
    with closing(listing.reader):
        page = InputPage(os.getcwdb(), tuple(listing.reader.as_plain_files(files, folder)))
    (pictures := folder / "theirs").mkdir()
    settings = replace(job.settings, pictures=os.path.join(os.fsencode(pictures), b""))
    reference = job.node.ask(MODEL_PREPARER, RunReference(settings, Bulk(encode_page(page))))
    pairs = zip(page.files, decode_results(reference.results.data), strict=True)
    theirs = [to_row(0, file, result, job.kind, settings.pictures) for file, result in pairs]
    return theirs, reference.rate

"""Checks of what one tier is sent by another, which may be at a site that is not trusted.

They do no I/O. Without them, one malformed answer could crash the cloud, and with it the leader.
"""

from collections.abc import Iterable

import msgspec
from msgspec.structs import replace

from shoal.actors.replication.messages import BlobRef
from shoal.bus import Refused
from shoal.vision.records import ModelSource

from .formats.plan import MAX_CLASSES, MAX_CLIENTS, TrainingPlan
from .formats.rounds import Checkpoint, EdgeRound, EvalCounts
from .wire import DatasetSummary, ParticipantId, RoundResult, RoundTask

# Counts of images and pixels stay below this, so that their sums fit in 64 bits.
MAX_COUNT = 1 << 46
MAX_NAME_CHARS = 1000
# With these limits, a round task that lists the classes and clients fits in one message.
MAX_CLASSES_BYTES, MAX_CLIENT_CHARS = 2 << 20, 64
MAX_ERROR_CHARS = 3000
MAX_SIDE = 1 << 16
# For the header of a safetensors file.
HEADER_BYTES = 64 << 10


def fits_as_update(blob: BlobRef, task: RoundTask) -> bool:
    """Whether an upload of this size could be the update that this round task asks for."""
    if task.kind != "train":
        return False
    return 0 <= blob.size_bytes <= 2 * task.weights[0].size_bytes + HEADER_BYTES


def read_result(content: bytes, participant: ParticipantId, task: RoundTask | None) -> RoundResult:
    """A malformed result becomes an error. Without the round task, only its types are checked."""
    try:
        result = msgspec.msgpack.decode(content, type=RoundResult)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return RoundResult("its answer cannot be read")
    if task and not _is_valid(result, participant, task):
        return RoundResult("its answer does not fit what it was asked")
    return replace(result, error=result.error and result.error[:MAX_ERROR_CHARS])


def require_planned_model(plan: TrainingPlan, task: RoundTask) -> None:
    """An edge passes on the model that the cloud has settled, and may not name another."""
    if (
        task.definition
        and replace(task.definition.source, overrides=plan.source.overrides) != plan.source
    ):
        raise Refused("its edge has asked for another model than the training's")


def require_installed_model(source: ModelSource) -> None:
    """A site builds only architectures that are part of the libraries which it has installed."""
    name = source.name.partition(":")[2] if source.library == "segmenter" else source.name
    is_trainable = source.library in ("built-in", "segmenter", "timm", "torchvision")
    # With a colon, timm would read the architecture from a folder or a repository.
    if source.file or not is_trainable or ":" in name:
        raise Refused(
            f"a site takes no model from a file, a folder or a repository, as {source.name} is.\n"
            "Name its architecture in [model], and give its weights as model.weights."
        )


def _is_valid(result: RoundResult, participant: ParticipantId, task: RoundTask) -> bool:
    classes = len(task.definition.classes) if task.definition else 0
    if not (
        _are_counts([result.samples, result.skipped])
        and _are_names(result.absent)
        and all(_is_valid_round(edge_round, classes) for edge_round in result.rounds)
        and not (result.best and participant.client)
        and all(
            _is_valid_best(best, task.best.get(split), task) for split, best in result.best.items()
        )
    ):
        return False
    if result.error or task.kind == "train":
        return True
    if task.kind == "survey":
        summaries = result.summaries
        if not (summaries and all(map(_is_valid_summary, summaries))):
            return False
        return not participant.client or [[*found.counts] for found in summaries] == [
            [participant.client]
        ]
    counts_by_split = [
        counts for by_split in result.counts_by_split for counts in by_split.values()
    ]
    # A client may have had no image that it could use. An edge leaves such counts out.
    least_images = 0 if participant.client else 1
    return len(result.counts_by_split) == len(task.weights) and all(
        _is_valid_counts(counts, classes, least_images) for counts in counts_by_split
    )


def _is_valid_best(best: Checkpoint, earlier: Checkpoint | None, task: RoundTask) -> bool:
    """An edge's best weights are those that it was sent as such, or are from this round."""
    is_earlier = earlier and (best.weights, best.round) == (earlier.weights, earlier.round)
    return bool(
        (is_earlier or (best.round == task.round and best.weights != task.backbone))
        and best.best_score
        and len(best.best_score.hits_by_client) <= MAX_CLIENTS
        and all(len(name) <= MAX_CLIENT_CHARS for name in best.best_score.hits_by_client)
    )


def _is_valid_summary(summary: DatasetSummary) -> bool:
    counts = summary.counts
    return (
        0 < len(summary.classes) <= MAX_CLASSES
        and len(msgspec.msgpack.encode(summary.classes)) <= MAX_CLASSES_BYTES
        and _are_names([*summary.classes, *counts])
        and bool(counts)
        and all("train" in own and _are_counts(own.values()) for own in counts.values())
        and all(0 < side <= MAX_SIDE for side in summary.size or ())
    )


def _is_valid_round(edge_round: EdgeRound, classes: int) -> bool:
    clients = edge_round.clients
    return (
        _are_names([*clients.counted, *clients.absent, *clients.refused, *edge_round.skipped])
        and _are_counts([*clients.counted.values(), *edge_round.skipped.values()])
        and (edge_round.loss is None or any(clients.counted.values()))
        and all(
            _is_valid_counts(counts, classes, 1) for counts in edge_round.counts_by_split.values()
        )
    )


def _is_valid_counts(eval_counts: EvalCounts, classes: int, least_images: int) -> bool:
    per_class = eval_counts.hits, eval_counts.predicted, eval_counts.actual
    return (
        eval_counts.images >= least_images
        and _are_counts(
            [eval_counts.clients, eval_counts.images, eval_counts.skipped, eval_counts.cohort.size]
        )
        and eval_counts.cohort.key >= 0
        and _are_names(eval_counts.hits_by_client)
        and _are_counts(filter(None, eval_counts.hits_by_client.values()))
        and all(len(counts) == classes and _are_counts(counts) for counts in per_class)
    )


def _are_counts(numbers: Iterable[int]) -> bool:
    return all(0 <= number < MAX_COUNT for number in numbers)


def _are_names(names: Iterable[str]) -> bool:
    return all(len(name) <= MAX_NAME_CHARS for name in names)

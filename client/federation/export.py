"""Writing a training's history, best metrics, TensorBoard events and weights to a folder."""

import csv
import filecmp
import json
import os
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

from msgspec import to_builtins

from shoal.actors.federation.api import PER_CLASS, file_of
from shoal.actors.federation.api.files import read, write
from shoal.actors.federation.formats.rounds import GLOBAL, Checkpoint, TrainingState
from shoal.bus.atomic_files import publish
from shoal.client.errors import ShoalError
from shoal.client.outputs.csv_files import inert
from shoal.client.outputs.drafts import draft_folder_in
from shoal.client.store import blobs

from .reader import TrainingReader
from .results import Exported, Metrics, TrainingInfo

FORMAT = 1
HISTORY_FILE, LABELS_FILE = "history.json", "labels.txt"
# TensorBoard reads any file whose name has "tfevents". With one name, a new export replaces it.
EVENTS_FILE = "tensorboard/events.out.tfevents.shoal"
# With more, a curve for each class would bury the rest.
MOST_CLASS_CURVES = 100


def export(reader: TrainingReader, folder: Path, overwrite: bool = False) -> Exported:
    info = reader.info()
    if not (info.rounds and reader.state):
        raise ShoalError(f"job {info.name} has not finished a round; its state is {info.state}")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with draft_folder_in(folder) as temporary:
            draft = Path(temporary, "draft")
            draft.mkdir()
            history = {
                "format": FORMAT,
                **asdict(info),
                "preprocessing": to_builtins(reader.state.preprocess_config),
            }
            (draft / HISTORY_FILE).write_text(json.dumps(history, indent=1) + "\n")
            (draft / LABELS_FILE).write_text("".join(f"{item}\n" for item in info.classes), "utf-8")
            _write_best(draft / "best.csv", info)
            _write_events(draft / EVENTS_FILE, info, reader.plan.hyperparameters.edge_rounds)
            _write_weights(draft, temporary, reader, reader.state)
            files = sorted(
                str(item.relative_to(draft)) for item in draft.rglob("*") if item.is_file()
            )
            if not overwrite:
                _require_own(folder, draft, files, info.id)
            # The history goes first, since it tells the next export whose the other files are.
            for name in sorted(files, key=lambda name: name != HISTORY_FILE):
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                publish(draft / name, folder / name)
    except OSError as error:
        raise ShoalError(f"cannot write in {folder}: {error.strerror}") from error
    return Exported(info.id, folder, len(info.rounds), files)


def _require_own(folder: Path, draft: Path, files: list[str], job: str) -> None:
    """Refuse to replace a file unless an earlier export of this job wrote it."""
    try:
        is_earlier_export = json.loads((folder / HISTORY_FILE).read_bytes())["id"] == job
    except (OSError, ValueError, LookupError, TypeError):
        is_earlier_export = False
    for name in files:
        if not os.path.lexists(folder / name):
            continue
        # A job's labels never change, so other ones are the user's own.
        is_edited = name == LABELS_FILE and not filecmp.cmp(folder / name, draft / name, False)
        if is_edited or not is_earlier_export:
            raise ShoalError(
                f"{folder / name} is in the way: no export of this training wrote it as it is.\n"
                "Choose another folder, or add --overwrite to replace it."
            )


def _write_best(path: Path, info: TrainingInfo) -> None:
    """Write the best evaluations as CSV: a row for all classes together, and one for each."""
    names = PER_CLASS[info.task == "segment"]
    place = "weights", "edge", "split", "round", "edge_round"
    totals = "images", "loss", "accuracy"
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow([*place, "class", *totals, *names])
        for best in info.best:
            where = [getattr(best, key) for key in place]
            writer.writerow([*where, "", *(getattr(best, key) for key in (*totals, *names))])
            for label, *values in zip(info.classes, *best.per_class.values(), strict=True):
                writer.writerow([*where, inert(label, "'"), *[""] * len(totals), *values])


def _write_events(path: Path, info: TrainingInfo, edge_rounds: int) -> None:
    """Write TensorBoard events. A step is a cloud round, or in an edge's curves an edge round."""
    from tensorboardX.proto.event_pb2 import Event
    from tensorboardX.proto.summary_pb2 import Summary
    from tensorboardX.record_writer import RecordWriter

    path.parent.mkdir()
    writer = RecordWriter(str(path))
    writer.write(
        Event(wall_time=info.submitted_at, file_version="brain.Event:2").SerializeToString()
    )
    for round_info in info.rounds:
        before = (round_info.number - 1) * edge_rounds
        points = [("cloud/training_loss", round_info.number, round_info.loss)]
        points += (
            (f"edge/{e.edge}/training_loss", before + e.number, e.loss)
            for e in round_info.edge_rounds
        )
        for found in round_info.evaluations:
            step = before + found.edge_round if found.edge_round else round_info.number
            points += ((tag, step, value) for tag, value in _scalars(found, info.classes))
        for tag, step, value in (point for point in points if point[2] is not None):
            summary = Summary(value=[Summary.Value(tag=tag, simple_value=value)])
            writer.write(
                Event(
                    wall_time=round_info.finished_at, step=step, summary=summary
                ).SerializeToString()
            )
    writer.close()


def _scalars(found: Metrics, classes: list[str]) -> Iterator[tuple[str, float | None]]:
    prefix = "/".join(filter(None, [found.weights, found.edge, found.split]))
    for name in ("loss", "accuracy", *found.per_class):
        yield f"{prefix}/{name}", getattr(found, name)
    for name, values in found.per_class.items() if len(classes) <= MOST_CLASS_CURVES else ():
        pairs = zip(classes, values, strict=True)
        yield from ((f"by_class/{prefix}/{name}/{label}", value) for label, value in pairs)


def _write_weights(
    draft: Path, scratch: Path, reader: TrainingReader, state: TrainingState
) -> None:
    files: dict[str, Checkpoint] = {"best": state.winner[1]}
    for whose, latest in state.latest.items():
        prefix = "" if whose == GLOBAL else f"personal/{whose}/"
        files[f"{prefix}last"] = latest
        files |= {
            f"{prefix}best-{split}": checkpoint
            for split, checkpoint in state.best.get(whose, {}).items()
        }
    backbone = [reader.plan.backbone] if reader.plan.backbone else []
    wanted = {
        file_of(scratch, blob): blob for blob in [*backbone, *(m.weights for m in files.values())]
    }
    for why in reader.session.run(blobs.save(reader.session.catalog_client, wanted)).values():
        raise ShoalError(f"cannot fetch the weights: {why}.\nIf the job is running, try again.")
    for name, milestone in files.items():
        path = draft / f"{name}.safetensors"
        path.parent.mkdir(parents=True, exist_ok=True)
        parts = (read(file_of(scratch, blob)) for blob in (*backbone, milestone.weights))
        write(dict(pair for part in parts for pair in part), path, milestone.round)

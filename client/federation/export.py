"""Writing a training's history, best metrics, TensorBoard events and weights to a folder."""

import csv
import filecmp
import json
import os
from collections.abc import Mapping
from contextlib import closing
from dataclasses import asdict
from pathlib import Path

from msgspec import to_builtins

from shoal.actors.federation.api import PER_CLASS, file_of
from shoal.actors.federation.api.files import read, write
from shoal.actors.federation.formats.plan import Split
from shoal.actors.federation.formats.rounds import GLOBAL, Checkpoint, TrainingState
from shoal.bus.atomic_files import publish
from shoal.client.errors import ShoalError
from shoal.client.outputs.csv_files import inert
from shoal.client.outputs.drafts import draft_folder_in
from shoal.client.store import blobs

from .reader import TrainingReader
from .results import Exported, TrainingInfo
from .tensorboard import EventFile, writing_in

FORMAT = 1
HISTORY_FILE, LABELS_FILE = "history.json", "labels.txt"
# TensorBoard reads any file whose name has "tfevents". With one name, a new export replaces it.
EVENTS_FILE = "tensorboard/events.out.tfevents.shoal"
PERSONAL_FOLDER, EDGES_FOLDER = "personal", "edges"


def export(reader: TrainingReader, folder: Path, overwrite: bool = False) -> Exported:
    info = reader.info()
    if not (info.rounds and reader.state):
        raise ShoalError(f"job {info.name} has not finished a round; its state is {info.state}")
    with writing_in(folder):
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
            _write_best(draft / "best.csv", info)
            with closing(EventFile(draft / EVENTS_FILE, info.submitted_at)) as events:
                for round_info in info.rounds:
                    events.add(round_info, reader.plan, reader.state)
            _write_weights(draft, temporary, reader, reader.state)
            _write_labels(draft, info)
            files = sorted(
                str(item.relative_to(draft)) for item in draft.rglob("*") if item.is_file()
            )
            if not overwrite:
                _require_own(folder, draft, files, info.id)
            # The history goes first, since it tells the next export whose the other files are.
            for name in sorted(files, key=lambda name: name != HISTORY_FILE):
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                publish(draft / name, folder / name)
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
        is_edited = name.endswith(LABELS_FILE) and not filecmp.cmp(
            folder / name, draft / name, False
        )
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
            for label, *values in zip(
                info.classes_of(best.edge), *best.per_class.values(), strict=True
            ):
                writer.writerow([*where, inert(label, "'"), *[""] * len(totals), *values])


def _write_labels(draft: Path, info: TrainingInfo) -> None:
    lists = {Path(): info.classes} if info.classes else {}
    for edge, classes in info.edge_classes.items():
        lists |= {Path(folder, edge): classes for folder in (PERSONAL_FOLDER, EDGES_FOLDER)}
    for folder, classes in lists.items():
        if (draft / folder).is_dir():
            (draft / folder / LABELS_FILE).write_text("".join(f"{c}\n" for c in classes), "utf-8")


def _weight_files(state: TrainingState, has_head_per_edge: bool) -> dict[Path, Checkpoint]:
    """The weights to export, by their files' paths without a suffix."""
    files = {}
    for whose, latest in state.latest.items():
        if whose == GLOBAL and has_head_per_edge:
            files[Path("backbone")] = latest
        else:
            folder = Path() if whose == GLOBAL else Path(PERSONAL_FOLDER, whose)
            files |= _files_of_one(state, folder, state.best.get(whose, {}), latest)
    for edge in state.edge_best.keys() | state.edge_last.keys():
        best, last = state.edge_best.get(edge, {}), state.edge_last.get(edge)
        files |= _files_of_one(state, Path(EDGES_FOLDER, edge), best, last)
    return files


def _files_of_one(
    state: TrainingState, folder: Path, best: Mapping[Split, Checkpoint], last: Checkpoint | None
) -> dict[Path, Checkpoint]:
    chosen = state.choose(best)
    named = {"best": chosen[1] if chosen else last, "last": last}
    named |= {f"best-{split}": checkpoint for split, checkpoint in best.items()}
    return {folder / name: checkpoint for name, checkpoint in named.items() if checkpoint}


def _write_weights(
    draft: Path, scratch: Path, reader: TrainingReader, state: TrainingState
) -> None:
    files = _weight_files(state, reader.plan.has_head_per_edge)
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

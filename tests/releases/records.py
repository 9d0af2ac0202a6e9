"""Lists the shape of every stored record: python -m tests.releases.records.

Run it once for each release, and keep the file that it writes. `tests/unit/test_stored_records.py`
requires each line of that file of every later release. A line names a field by the way to it from
a stored tag, so the class names of nested records are free to change.
"""

from importlib import metadata
from pathlib import Path

from msgspec import NODEFAULT, inspect, to_builtins

import shoal.actors.node  # noqa: F401 (it imports every message)
from shoal.actors.election.messages import Snapshot, Voter
from shoal.actors.election.rows import HardState
from shoal.actors.federation.formats.fine_tuning import FineTuningPlan
from shoal.actors.federation.formats.plan import TrainingPlan
from shoal.actors.federation.formats.rounds import EdgeProgress, RoundRecord
from shoal.actors.inference.formats import InputPage
from shoal.actors.pilots.bootstrap import JoinConfig
from shoal.actors.pilots.submissions import SubmissionRecord
from shoal.actors.tasks.formats import FolderPage, Step, TaskArtifacts
from shoal.bus.message import MESSAGE_TYPES
from shoal.client.results.run_record import RunRecord
from shoal.client.reuse.row_file import BlockHeader
from shoal.client.tasks.inference_step import InferenceStep
from shoal.vision.functions.code import FunctionCode
from shoal.vision.kinds.base import PictureSize
from shoal.vision.kinds.classify import Ranking
from shoal.vision.kinds.detect import FoundBoxes
from shoal.vision.kinds.embed import Embedding
from shoal.vision.kinds.function import ReturnedValue
from shoal.vision.loaders.trained_folder import TrainedConfig
from shoal.vision.migrations import ReleasedResult
from shoal.vision.prepare.cache import Manifest
from shoal.vision.records import Result

FOLDER = Path(__file__).parent

# Messages that are stored under their tag: in the log, in snapshots, or inside other records.
STORED_TAGS = """
    BlobsReleased BlobsSaved BlockCommitted ClaimsSaved Converted CopiesCondemned CopiesLost
    CountersSaved FilesRemoved FilesSaved InputsBound InputsFreed JobChanged JobForgotten JobRemoved
    JobRetried JobSaved JobStopped JobSubmitted ModelAdded ModelBundle ModelRemoved ModelSaved
    ModelTokensSaved ModelTuned NodeLeft NodeRejoined Order OrderDone OutputsSaved OutputsSetAside
    OwnedVersionsSaved PagesAdded PartSaved PilotAdded PilotChanged PilotRemoved PilotSaved
    PilotsSaved PlanSet RoundCommitted RowsSaved SettingChanged ShortcutsSaved SiteInvited
    SiteRevoked TableSaved TaskPublished TasksAdded TasksEnded TasksSaved TokensSaved
    TrainingFinished Upload UploadBegun UploadEnded UploadsExpired
""".split()  # noqa: SIM905

# Only earlier releases wrote these.
EARLIER_TAGS = "Classification", "Shipment"

# Records that are stored without a tag. The keys are only for the file, and never change.
UNTAGGED = {
    "log-facts": HardState,
    "log-snapshot": Snapshot,
    "log-voter": Voter,
    "input-page": InputPage,
    "row": ReleasedResult,
    "result": Result,
    "ranking": Ranking,
    "embedding": Embedding,
    "picture-size": PictureSize,
    "folder-page": FolderPage,
    "task-step": Step,
    "task-remains": TaskArtifacts,
    "inference-step": InferenceStep,
    "training-plan": TrainingPlan,
    "training-round": RoundRecord,
    "edge-progress": EdgeProgress,
    "allocation-docket": SubmissionRecord,
    "allocation-ticket": JoinConfig,
    "cache-manifest": Manifest,
    "boxes": FoundBoxes,
    "returned-value": ReturnedValue,
    "function-code": FunctionCode,
    "row-file-block": BlockHeader,
    "run-record": RunRecord,
    "trained-config": TrainedConfig,
    "fine-tuning-plan": FineTuningPlan,
}


def stored_types(earlier_tags=EARLIER_TAGS):
    return {tag: MESSAGE_TYPES[tag] for tag in (*STORED_TAGS, *earlier_tags)} | UNTAGGED


def lines_of(types):
    return [line for name, kind in types.items() for line in _lines(name, inspect.type_info(kind))]


def _lines(path, kind):
    match kind:
        case inspect.StructType():
            yield from _struct_lines(path, kind)
        case inspect.UnionType():
            for member in kind.types:
                yield from _lines(path, member)
        case inspect.TupleType():
            for index, item_type in enumerate(kind.item_types):
                yield from _lines(f"{path}[{index}]", item_type)
        case inspect.CollectionType():
            yield from _lines(f"{path}[]", kind.item_type)
        case inspect.DictType():
            yield from _lines(f"{path}<key>", kind.key_type)
            yield from _lines(f"{path}<value>", kind.value_type)
        case inspect.LiteralType():
            yield from (f"{path} may be {value!r}" for value in kind.values)
        case inspect.EnumType():
            yield from (f"{path} may be {member.value!r}" for member in kind.cls)
        case _:
            yield f"{path} may be any {type(kind).__name__.removesuffix('Type').lower()}"


def _struct_lines(path, struct):
    yield f"{path} is {'an array' if struct.array_like else 'a map'}"
    if path.count(".then") > 1:  # a model may hold another of its own type
        return
    for index, field in enumerate(struct.fields):
        place = f"[{index}]" if struct.array_like else ""
        inner = f"{path}.{field.encode_name}{place}"
        yield f"{inner} {_default(field, path)}"
        yield from _lines(inner, field.type)


def _default(field, owner):
    """A record may leave out a field that has its default, so a plain default is stored data."""
    if field.required:
        return f"is required in {owner}"
    is_plain = field.default is not NODEFAULT and not hasattr(field.default, "__struct_fields__")
    if is_plain and field.encode_name != "format":
        return f"defaults to {to_builtins(field.default, builtin_types=(bytes,))!r}"
    return "has a default"


def main():
    path = FOLDER / f"{metadata.version('shoal')}-records.txt"
    path.write_text("".join(f"{line}\n" for line in lines_of(stored_types(()))))
    print(f"Wrote {path}")


if __name__ == "__main__":
    main()

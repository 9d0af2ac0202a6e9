"""What made some rows: the model, its options, and the folder that relative paths start from.

It is JSON, in a run's `FILE.shoal/run.json`, with a job, and in a Parquet output's metadata.
"""

import json
import os
from collections.abc import Sequence
from typing import Any

import msgspec

from shoal.bus.atomic_files import require_format
from shoal.client.errors import ShoalError
from shoal.client.options import Options
from shoal.vision.records import PreparedModel

FORMAT = 1
PARQUET_KEY = b"shoal"
# These say how a run proceeds, and have no effect on what its rows mean.
_UNRECORDED = "workers", "batch_size", "image_timeout_s", "skip_missing", "overwrite"


class RunRecord(msgspec.Struct, frozen=True):
    """Its fields are empty for rows whose origin is unknown."""

    format: int = FORMAT
    model: str = ""
    revision: str | None = None
    kind: str = ""
    precision: str = ""
    options: dict[str, Any] = {}
    working_folder: str = ""
    # Whether the model can embed words in the space of its images.
    has_text_tower: bool = False
    # Whether `model` is a name from `shoal model add`.
    is_added: bool = False
    # The names of the model's classes, and of those of the model of `--then`.
    labels: list[str] = []
    then_labels: list[str] = []

    def options_among(self, *names: str) -> dict[str, Any]:
        return {name: value for name, value in self.options.items() if name in names}


def run_record(
    model: str,
    options: Options,
    prepared: PreparedModel,
    labels: Sequence[str],
    is_added: bool = False,
) -> bytes:
    own_count = len(labels) - (prepared.then.classes if prepared.then else 0)
    record = RunRecord(
        model=model,
        revision=prepared.source.revision or None,
        kind=prepared.kind,
        precision=prepared.precision,
        options={k: v for k, v in sorted(options.changed.items()) if k not in _UNRECORDED},
        working_folder=os.getcwd(),
        has_text_tower=prepared.source.task == "zero-shot",
        is_added=is_added,
        labels=list(labels[:own_count]),
        then_labels=list(labels[own_count:]),
    )
    # Unlike msgspec, json can write a path that is not UTF-8.
    return json.dumps(msgspec.structs.asdict(record), indent=1).encode()


def read_record(stored: bytes, where: object) -> RunRecord:
    try:
        fields = json.loads(stored)
        require_format(fields["format"], FORMAT, where)
        return msgspec.convert(fields, RunRecord)
    except (ValueError, KeyError, TypeError) as error:
        raise ShoalError(f"the record of the run in {where} is damaged: {error}") from None

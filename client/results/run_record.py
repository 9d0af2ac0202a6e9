"""What made some rows: the model, its options, and the folder that relative paths start from.

It is JSON, in a run's `FILE.shoal/run.json`, with a job, and in a Parquet output's metadata.
"""

import json
import os

from shoal.client.options import Options
from shoal.vision.records import PreparedModel

FORMAT = 1
PARQUET_KEY = b"shoal"
# These say how a run proceeds, and have no effect on what its rows mean.
_UNRECORDED = "workers", "batch_size", "image_timeout_s", "skip_missing", "overwrite"


def run_record(model: str, options: Options, prepared: PreparedModel) -> bytes:
    record = {
        "format": FORMAT,
        "model": model,
        "revision": prepared.source.revision or None,
        "kind": prepared.kind,
        "precision": prepared.precision,
        "options": {k: v for k, v in sorted(options.changed.items()) if k not in _UNRECORDED},
        "working_folder": os.getcwd(),
    }
    return json.dumps(record, indent=1).encode()

"""Describing an inference job to the coordinator, for `run`, `job submit` and a graph's step."""

import secrets
import time

from shoal.actors.coordinator.messages.jobs import JobSpec
from shoal.actors.inference.formats import ModelBundle
from shoal.bus import pack


def inference_job(bundle: ModelBundle, label: str) -> JobSpec:
    """Build the spec of a job that stays open, for an `InputUploader` to add its inputs.

    `label` is what statistics call the model. The caller replaces the name, weight and so on.
    """
    return JobSpec(
        id=secrets.token_hex(5),
        kind=bundle.settings.model.kind,
        settings=pack(bundle),
        pages=(),
        batch_size=bundle.settings.batch_size,
        model=label,
        is_open=True,
        claims_inputs=True,
        submitted_at=time.time(),
    )

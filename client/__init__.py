"""Shoal's Python API. The names exported here are public and stable; all else is internal.

>>> from shoal.client import Cluster
>>> result = Cluster().run("resnet50", "photos", "labels.csv")  # doctest: +SKIP
"""

import logging

from .checking import check_model
from .cluster import Cluster
from .errors import ShoalError, UsageError
from .options import Options
from .results import (
    Calibration,
    Disagreement,
    ModelCheck,
    Prediction,
    Preprocessing,
    Progress,
    Row,
    RunResult,
)
from .running import run

__all__ = [
    "Calibration",
    "Cluster",
    "Disagreement",
    "ModelCheck",
    "Options",
    "Prediction",
    "Preprocessing",
    "Progress",
    "Row",
    "RunResult",
    "ShoalError",
    "UsageError",
    "check_model",
    "run",
]

logging.getLogger("shoal").addHandler(logging.NullHandler())

"""Durations as people write them."""

import math
import re
from contextlib import suppress
from numbers import Real

from .errors import UsageError

_UNIT_S = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86_400}


def parse_duration(text: str) -> float:
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?|\.\d+) ?(ms|[smhd]?)", text.strip().lower())):
        raise ValueError(f"{text[:80]!r} is not a duration, such as 90s, 10m or 2h")
    return float(match[1]) * _UNIT_S[match[2] or "s"]


def age_s(older_than: str | float | None) -> float | None:
    """The seconds that `older_than` stands for: a number of them, or a duration with its unit."""
    if older_than is None:
        return None
    if isinstance(older_than, Real) and 0 <= float(older_than) < math.inf:
        return float(older_than)
    # Whoever types a bare 30 may well mean days, and seconds would remove far more.
    if isinstance(older_than, str) and older_than.strip()[-1:].isalpha():
        with suppress(ValueError):
            return parse_duration(older_than)
    raise UsageError("--older-than must be a duration with its unit, such as 30d, 12h or 90m")

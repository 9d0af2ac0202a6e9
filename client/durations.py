"""Durations as people write them."""

import re

_UNIT_S = {"s": 1, "m": 60, "h": 3600}


def parse_duration(text: str) -> float:
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?) ?([smh]?)", text.strip().lower())):
        raise ValueError(f"{text[:80]!r} is not a duration, such as 90s, 10m or 2h")
    return float(match[1]) * _UNIT_S[match[2] or "s"]

"""Paths as users give them, and the limit of the model cache."""

import os
import re
from pathlib import Path

from .errors import UsageError

DEFAULT_CACHE_LIMIT_BYTES = 5 * 10**9
_SIZE = re.compile(r"(\d{1,15}(?:\.\d+)?) ?(?:([kmgt])(i?))?b?")


def as_path(name: str | os.PathLike[str]) -> Path:
    # Unlike Path's own, this leaves an unknown ~name alone.
    return Path(os.path.expanduser(name))


def cache_limit_bytes() -> int:
    text = os.environ.get("SHOAL_CACHE_LIMIT")
    if not text:
        return DEFAULT_CACHE_LIMIT_BYTES
    match = _SIZE.fullmatch(text.strip().lower())
    if not match:
        raise UsageError(
            f"SHOAL_CACHE_LIMIT is {text[:80]!r}.\nGive a size, such as 500MB or 20GB."
        )
    number, prefix, is_binary = match.groups()
    power = "kmgt".index(prefix) + 1 if prefix else 0
    return int(float(number) * (1024 if is_binary else 1000) ** power)

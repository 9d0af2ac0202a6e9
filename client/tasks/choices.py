"""Matching what a user typed with the names of policies and schedulers."""

import re
from collections.abc import Iterable


def matching_name(names: Iterable[str], given: str) -> str | None:
    """Letter case, spaces, dashes and underscores do not count."""
    letters = re.sub(r"[\s_-]", "", given).lower()
    return next((name for name in names if name.replace("-", "") == letters), None)

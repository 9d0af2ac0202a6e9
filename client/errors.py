"""What the client raises. The text is for a user: what is wrong, where, and what to do."""

from collections.abc import Iterator
from contextlib import contextmanager

from ..bus import Fatal, Refused


class ShoalError(Exception):
    """The operation failed."""


class UsageError(ShoalError, ValueError):
    """The arguments make no sense, whatever the state of the machine."""


@contextmanager
def public_errors() -> Iterator[None]:
    try:
        yield
    except (Refused, Fatal) as error:
        raise ShoalError(str(error)) from error

"""The two kinds of blob that a classification job stores: pages of inputs, and their answers."""

from collections.abc import Iterable
from typing import TypeVar

import msgspec

from ...bus import Record
from ..durable import require_format

FORMAT = 1
# A blob travels as one message, so answers are cut off once they fill this much.
ANSWER_BYTES = 4 << 20

T = TypeVar("T")


class InputFile(Record, frozen=True, array_like=True):
    path: bytes  # as the user gave it, or a URL
    # Changes when the content may have.
    stamp: bytes


class InputPage(Record, frozen=True):
    base: bytes  # the folder that relative paths start from
    files: tuple[InputFile, ...]

    def part(self, offset: int, count: int) -> "InputPage":
        return InputPage(self.base, self.files[offset : offset + count])


class Answer(Record, frozen=True, array_like=True):
    """A row, less its input's name and its classes' names."""

    error: str | None = None
    classes: tuple[int, ...] = ()
    scores: tuple[float, ...] = ()
    embedding: bytes | None = None  # little-endian float32

    @property
    def size_bytes(self) -> int:
        """No less than what it takes when encoded."""
        return 32 + 4 * len(self.error or "") + 14 * len(self.classes) + len(self.embedding or b"")


def encode_page(page: InputPage) -> bytes:
    return msgspec.msgpack.encode([FORMAT, page])


def decode_page(blob: bytes) -> InputPage:
    return _decode(blob, InputPage, "a page of inputs")


def encode_answers(answers: Iterable[Answer]) -> bytes:
    return msgspec.msgpack.encode([FORMAT, list(answers)])


def decode_answers(blob: bytes) -> list[Answer]:
    return _decode(blob, list[Answer], "a block of rows")


def failures(answers: Iterable[Answer]) -> tuple[int, ...]:
    return tuple(index for index, answer in enumerate(answers) if answer.error)


def _decode(blob: bytes, shape: type[T], what: str) -> T:
    version, content = msgspec.msgpack.decode(blob, type=tuple[int, msgspec.Raw])
    require_format(version, FORMAT, what)
    return msgspec.msgpack.decode(content, type=shape)

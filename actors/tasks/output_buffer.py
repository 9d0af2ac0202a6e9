"""What a task printed, on both streams, in order.

The buffer is frames: the stream's number, a length, and that many bytes. It only grows, so a
reader can follow it by its offset. Past a limit, only the end is kept, and added when it closes.
"""

import struct
from collections import deque
from collections.abc import Callable, Iterator

STDOUT, STDERR = 1, 2
HEAD_BYTES = 4 << 20
TAIL_BYTES = 1 << 20

_HEADER = struct.Struct("<BI")


class OutputBuffer:
    def __init__(self) -> None:
        # By stream: a function that gets all of that stream's data, whatever the limits.
        self.copy_to: dict[int, Callable[[bytes], None]] = {}
        self.content = bytearray()
        self._tail: deque[bytes] = deque()
        self._tail_bytes = self._dropped_bytes = 0

    def add(self, stream: int, data: bytes) -> None:
        if stream in self.copy_to:
            self.copy_to[stream](data)
        frame = _frame(stream, data)
        if len(self.content) < HEAD_BYTES:
            self.content += frame
            return
        self._tail.append(frame)
        self._tail_bytes += len(frame)
        while self._tail_bytes - len(self._tail[0]) >= TAIL_BYTES:
            oldest = self._tail.popleft()
            self._tail_bytes -= len(oldest)
            self._dropped_bytes += len(oldest) - _HEADER.size

    def closed(self) -> bytes:
        gap = f"\n[shoal: {self._dropped_bytes:,} bytes of output are left out here]\n".encode()
        return b"".join(
            [self.content, _frame(STDERR, gap) if self._dropped_bytes else b"", *self._tail]
        )


def frames(content: bytes) -> Iterator[tuple[int, bytes]]:
    offset = 0
    while offset < len(content):
        stream, size_bytes = _HEADER.unpack_from(content, offset)
        offset += _HEADER.size + size_bytes
        yield stream, content[offset - size_bytes : offset]


def _frame(stream: int, data: bytes) -> bytes:
    return _HEADER.pack(stream, len(data)) + data

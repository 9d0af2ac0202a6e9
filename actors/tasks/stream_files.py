"""Files that get all of a task's stdout or stderr, to be stored when it ends."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from .output_buffer import OutputBuffer


class StreamFile:
    def __init__(self, path: Path) -> None:
        self.path, self._file = path, path.open("wb")
        # Why the file is incomplete. Raising it would only stop the reading of the task's pipe.
        self.error: OSError | None = None

    def write(self, data: bytes) -> None:
        try:
            if not (self.error or self._file.closed):
                self._file.write(data)
        except OSError as error:
            self.error = error

    def close(self) -> None:
        try:
            self._file.close()
        except OSError as error:
            self.error = error


def open_stream_files(
    names: Mapping[str, Sequence[int]], folder: Path, output_buffer: OutputBuffer
) -> dict[str, StreamFile]:
    """Open a file for each name, and have the buffer copy that name's streams to it."""
    files = {}
    for name, streams in names.items():
        files[name] = StreamFile(folder / f"stream-{streams[0]}")
        output_buffer.copy_to |= dict.fromkeys(streams, files[name].write)
    return files

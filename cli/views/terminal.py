"""Where output goes: results to stdout, all else to stderr, and users' text as plain text."""

import io
import json
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.console import Console, RenderableType
    from rich.text import Text

EXIT_FAILURE = 1
EXIT_USAGE = 2
EXIT_SOME_FAILED = 3
EXIT_INTERRUPTED = 130

# Control codes, overrides of the writing direction, and bytes that were not UTF-8.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
# The control codes to escape in a task's output: all but colours, tabs and the ends of lines.
_COMMANDS = re.compile(rb"\x1b(?!\[[0-9;]*m)|[\x00-\x08\x0b\x0c\x0e-\x1a\x1c-\x1f]|\xc2[\x80-\x9f]")
# Output that goes to a program is not wrapped.
_PIPE_WIDTH = 100_000


def plain(text: str, style: str = "") -> "Text":
    """Text that is shown as it is: no markup, and nothing for the terminal to act on."""
    from rich.text import Text

    return Text(_printable(text), style)


SPOOL_IN_MEMORY_BYTES = 16 << 20


class Terminal:
    def __init__(self, as_json: bool) -> None:
        self.as_json = as_json
        # Added to the word "interrupted".
        self.after_interrupt = ""
        self._is_mid_line = False

    @cached_property
    def out(self) -> "Console":
        return _console(stderr=False)

    @cached_property
    def err(self) -> "Console":
        return _console(stderr=True)

    def result(self, value: object, view: "RenderableType | None") -> None:
        """Print a command's result on stdout: `value` with --json, and otherwise `view`."""
        with _writing():
            if self.as_json:
                print(json.dumps(value), flush=True)
            elif view is not None and self.out.is_terminal:
                self.out.print(view)
            elif view is not None:
                with self.out.capture() as shown:
                    self.out.print(view)
                print(
                    *(line.rstrip(" ") for line in shown.get().split("\n")[:-1]),
                    sep="\n",
                    flush=True,
                )

    def document(self, value: object, text: str) -> None:
        """Print text that the user may save as a file, so it is neither wrapped nor styled."""
        if not self.as_json:
            self.out.file.write(
                "".join(f"{plain(line)}\n" for line in text.expandtabs().splitlines())
            )
        self.result(value, None)

    def listing(self, values: Iterable[object], lines: Iterable[str]) -> None:
        """Print a result as it is produced, for a list that is too long to hold twice."""
        with _writing():
            if self.as_json:
                # If the listing fails, the error must be the only JSON that is printed.
                with tempfile.SpooledTemporaryFile(SPOOL_IN_MEMORY_BYTES, "w+") as spool:
                    for index, value in enumerate(values):
                        spool.write((", " if index else "") + json.dumps(value))
                    spool.seek(0)
                    sys.stdout.write("[")
                    shutil.copyfileobj(spool, sys.stdout)
                print("]", flush=True)
            else:
                self.out.file.writelines(f"{_printable(line)}\n" for line in lines)
                self.out.file.flush()

    def relay(self, data: bytes, to_stderr: bool, on_new_line: bool = False) -> None:
        """Pass on what a task printed. Control codes are escaped only if it goes to a terminal."""
        stream = sys.stderr if to_stderr else sys.stdout
        data = (b"\n" if on_new_line and self._is_mid_line else b"") + data
        if stream.isatty():
            data = _COMMANDS.sub(lambda match: b"\\x%02x" % match[0][-1], data)
        self._is_mid_line = self._is_mid_line if to_stderr else not data.endswith(b"\n")
        with _writing():
            stream.buffer.write(data)
            stream.buffer.flush()

    def note(self, text: str) -> None:
        self.err.print(plain(text, "dim"))

    def error(self, text: str, **details: object) -> None:
        with suppress(OSError):
            self.result({"error": text, **details}, None)
        first, _, advice = text.rpartition("\n") if "\n" in text else (text, "", "")
        self.err.print(plain("Error:", "bold red"), plain(first), soft_wrap=True)
        if advice:
            self.err.print(plain(advice), soft_wrap=True)


@contextmanager
def _writing() -> Iterator[None]:
    try:
        yield
    except OSError:
        # Discard further output, or the error report and Python's exit would fail on stdout too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise


def _printable(text: str) -> str:
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1].replace("udc", "x"), text)


def _console(stderr: bool) -> "Console":
    from rich.console import Console

    stream = sys.stderr if stderr else sys.stdout
    if isinstance(stream, io.TextIOWrapper):
        stream.reconfigure(errors="backslashreplace")
    is_terminal = bool(stream and stream.isatty())
    width = None if is_terminal else _PIPE_WIDTH
    return Console(stderr=stderr, force_terminal=is_terminal, width=width, highlight=False)

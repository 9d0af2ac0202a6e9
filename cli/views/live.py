"""A full-screen view that is redrawn as its values come, until q or Ctrl-C."""

import os
import select
import signal
import sys
import termios
import threading
import tty
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

from rich.console import RenderableType
from rich.layout import Layout
from rich.live import Live

from .terminal import Terminal, plain

KEY_POLL_S = 0.1

T = TypeVar("T")


def show_live(
    terminal: Terminal, values: Iterator[T], draw: Callable[[T, int, int], RenderableType]
) -> None:
    console = terminal.out

    def screen(value: T) -> Layout:
        width, height = console.size
        layout = Layout()
        layout.split(
            Layout(draw(value, width, height - 1)), Layout(plain("q quits", "dim"), size=1)
        )
        return layout

    # Before the screen is taken, so that an error stays in sight.
    first = screen(next(values))
    with (
        suppress(KeyboardInterrupt),
        _quitting_on_q(),
        Live(first, console=console, screen=True, auto_refresh=False) as live,
    ):
        for value in values:
            live.update(screen(value), refresh=True)


@contextmanager
def _quitting_on_q() -> Iterator[None]:
    """Make q do what Ctrl-C does, even while the next value is awaited."""
    if not (sys.stdin and sys.stdin.isatty()):
        yield
        return
    keys, has_ended = sys.stdin.fileno(), threading.Event()

    def read_keys() -> None:
        while not has_ended.is_set():
            if select.select([keys], [], [], KEY_POLL_S)[0]:
                typed = os.read(keys, 64)
                if not typed or b"q" in typed.lower():
                    return signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
        return None

    settings = termios.tcgetattr(keys)
    try:
        tty.setcbreak(keys, termios.TCSANOW)
        threading.Thread(target=read_keys, name="keys", daemon=True).start()
        yield
    finally:
        has_ended.set()
        termios.tcsetattr(keys, termios.TCSAFLUSH, settings)

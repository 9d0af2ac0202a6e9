"""Finding duplicates on a thread, for a page that asks until they are ready."""

import threading
import time
from typing import Any

import numpy as np

from shoal.client.errors import ShoalError
from shoal.client.progress import ProgressReporter
from shoal.client.query.result_set import ResultSet
from shoal.client.results.types import Progress

# While rows keep coming, a search waits this many times as long as the last one took.
PAUSE_FACTOR = 5


class DuplicateSearch:
    def __init__(self, results: ResultSet) -> None:
        self._results, self._lock = results, threading.Lock()
        self._thread: threading.Thread | None = None
        self._groups: list[np.ndarray] | None = None
        self._fault: str | None = None
        self._searched_rows, self._next_at, self._is_closed = -1, 0.0, False
        self.progress = Progress("reading", 0)
        self.note: str | None = None

    def close(self) -> None:
        self._is_closed = True
        if self._thread:
            self._thread.join()

    def groups(self) -> list[np.ndarray] | None:
        """Return the latest groups, or None before the first search has ended."""
        with self._lock:
            is_stale = self._searched_rows != self._results.groups.rows
            is_idle = not (self._thread and self._thread.is_alive())
            may_begin = time.monotonic() >= self._next_at or not self._results.is_running
            if is_stale and is_idle and may_begin:
                self._searched_rows, self._groups, self._fault = (
                    self._results.groups.rows,
                    None,
                    None,
                )
                self._thread = threading.Thread(target=self._search, name="duplicates", daemon=True)
                self._thread.start()
        if self._fault:
            raise ShoalError(self._fault)
        return self._groups

    def _search(self) -> None:
        from shoal.client.analysis.duplicates import duplicate_positions  # it imports SciPy

        began = time.monotonic()
        try:
            reporter = ProgressReporter(self._on_progress, self._on_note)
            groups: Any = duplicate_positions(self._results, None, reporter)
        except Exception as error:
            groups, self._fault = None, str(error) or type(error).__name__
        self._next_at = time.monotonic() + max(1, PAUSE_FACTOR * (time.monotonic() - began))
        self._groups = groups

    def _on_progress(self, progress: Progress) -> None:
        if self._is_closed:
            raise ShoalError("the viewer has closed")
        self.progress = progress

    def _on_note(self, text: str) -> None:
        self.note = text

"""How fast a job is going, not counting the start of its workers."""

import math


class Pace:
    def __init__(self) -> None:
        self._count = 0
        self._began = math.inf
        self._latest = -math.inf

    def add(self, count: int, seconds: float, now: float) -> None:
        self._count += count
        self._began = min(self._began, now - seconds)
        self._latest = now

    @property
    def rate(self) -> float:
        return self._count / (self._latest - self._began) if self._latest > self._began else 0.0

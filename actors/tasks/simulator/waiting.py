"""Tracks which tasks are waiting for which objects."""

from collections.abc import Collection


class Waiting:
    def __init__(self) -> None:
        self._by_object: dict[int, list[int]] = {}
        self._lacks: dict[int, int] = {}

    def __len__(self) -> int:
        return len(self._lacks)

    def add(self, task: int, keys: Collection[int]) -> None:
        self._lacks[task] = len(keys)
        for key in keys:
            self._by_object.setdefault(key, []).append(task)

    def release(self, key: int) -> list[int]:
        """Return the tasks that lacked only this object, in the order that they began to wait."""
        ready = []
        for task in self._by_object.pop(key, ()):
            self._lacks[task] -= 1
            if not self._lacks[task]:
                del self._lacks[task]
                ready.append(task)
        return ready

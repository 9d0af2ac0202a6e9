"""What every class of job has in the log: a name, a weight, and a count of its units of work."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import ClassVar

from shoal.bus import Message

from .batches.ranges import RangeSet
from .entries import JobSaved, JobStopped
from .messages.jobs import ENDED, JobSpec, JobState


class BaseJob(ABC):
    # What `total` counts, in the plural.
    units: ClassVar[str]

    @classmethod
    def refusal(cls, spec: JobSpec) -> str | None:
        """Say why a job with this spec cannot be submitted, if it cannot."""
        return None

    def __init__(self, spec: JobSpec, name: str) -> None:
        self.spec, self.id, self.name = spec, spec.id, name
        self.weight, self.priority, self.batch_size = spec.weight, spec.priority, spec.batch_size
        self.is_open, self.is_paused, self.skips_missing = spec.is_open, False, False
        self.stopped: JobStopped | None = None
        self.attempt = 0
        # Counts the changes that should take effect at once. It is not saved.
        self.revision = 0
        self.remarks: dict[str, str] = {}
        # How far its inputs have been freed; None once all have been.
        self.freed: int | None = 0
        # The rows that were taken from an earlier job, and from identical inputs.
        self.resumed = self.shared = 0

    @property
    @abstractmethod
    def total(self) -> int: ...

    @property
    @abstractmethod
    def done(self) -> int:
        """The number of units that have ended, including those that failed."""

    @property
    @abstractmethod
    def failed(self) -> int: ...

    @abstractmethod
    def unneeded(self) -> tuple[int | None, RangeSet] | None:
        """Return the inputs whose claims can be released now, with the value that `freed` will then
        have.
        """

    @property
    def error(self) -> str | None:
        return self.stopped.error if self.stopped else None

    @property
    def state(self) -> JobState:
        if self.stopped:
            return "failed" if self.stopped.error else "cancelled"
        if self.done == self.total and not self.is_open:
            return "failed" if self.error else "done"
        return "paused" if self.is_paused else "running"

    @property
    def has_ended(self) -> bool:
        return self.state in ENDED

    def retry(self) -> None:
        self.stopped, self.attempt = None, self.attempt + 1

    def save(self) -> Iterator[Message]:
        yield JobSaved(
            self.spec,
            self.attempt,
            self.stopped,
            self.name,
            self.is_paused,
            (self.weight, self.priority, self.batch_size),
            self.remarks,
            self.freed,
            self.skips_missing,
        )

    def restore(self, saved: JobSaved) -> None:
        self.attempt, self.stopped, self.is_paused = saved.attempt, saved.stopped, saved.is_paused
        self.remarks, self.freed = dict(saved.remarks), saved.freed
        self.skips_missing = saved.skips_missing
        if saved.settings:
            self.weight, self.priority, self.batch_size = saved.settings

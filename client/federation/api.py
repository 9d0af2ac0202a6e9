"""`Cluster.fed`: every `shoal fed` command. `Cluster.jobs` waits, pauses, cancels and retries.

What needs NumPy is imported late, since most commands do without it.
"""

from collections.abc import Callable
from contextlib import closing
from tempfile import TemporaryFile

from shoal.actors.coordinator.messages.jobs import JobStatus
from shoal.client.folders import as_path
from shoal.client.jobs.details import Job, details_of, status_of
from shoal.client.jobs.results import JobDetails, JobInfo, job_info
from shoal.client.jobs.wait import wait_for_end
from shoal.client.options import PathLike
from shoal.client.progress import ProgressReporter
from shoal.client.transport.connection import Connect

from .reader import TrainingReader
from .results import ClientShare, Exported, TrainingInfo
from .tensorboard import EventFile, live_events_path, writing_in


class Federation:
    """A training is a job. A `job` is its id, its name, or what `train` returned."""

    def __init__(
        self,
        connect: Connect,
        on_note: Callable[[str], None],
    ) -> None:
        self._connect, self._on_note = connect, on_note

    @staticmethod
    def split(
        dataset: PathLike,
        folder: PathLike,
        *,
        clients: int,
        alpha: float | None = None,
        seed: int = 0,
    ) -> list[ClientShare]:
        """Divide a data set among clients, evenly or by Dirichlet(`alpha`). It needs no cluster."""
        from .split import split

        return split(as_path(dataset), as_path(folder), clients, alpha, seed)

    def train(
        self,
        config: PathLike,
        *,
        name: str | None = None,
        weight: float = 1,
        priority: int = 0,
        device: str | None = None,
        tensorboard: PathLike | None = None,
        on_progress: Callable[[JobInfo], None] | None = None,
    ) -> JobDetails:
        """Submit a training. A fault in a client's data fails the job soon after this returns.

        With `tensorboard`, it goes on as `watch` does, and so returns when the training has ended.
        """
        from .submit import TrainingSubmission

        submission = TrainingSubmission(as_path(config), name, weight, priority, device)
        if tensorboard is not None:
            with writing_in(folder := as_path(tensorboard)):
                folder.mkdir(parents=True, exist_ok=True)
                TemporaryFile(dir=folder).close()
        with self._connect() as connection:
            job = details_of(
                connection, submission.run(connection, ProgressReporter(None, self._on_note))
            )
        if tensorboard is None:
            return job
        self._on_note(f"Submitted {job.name} (id {job.id}). Its curves go to {folder}.")
        return self.watch(job, tensorboard=folder, on_progress=on_progress)

    def watch(
        self,
        job: Job,
        *,
        tensorboard: PathLike,
        on_progress: Callable[[JobInfo], None] | None = None,
    ) -> JobDetails:
        """Write each round's TensorBoard events to a folder as it ends, until the training has."""
        folder = as_path(tensorboard)
        with self._connect() as connection:
            status = status_of(connection, job)
            reader, written = TrainingReader(connection, status), 0
            with (
                writing_in(folder),
                closing(EventFile(live_events_path(folder, status), status.submitted_at)) as events,
            ):

                def catch_up(status: JobStatus) -> None:
                    nonlocal written
                    for round_info in reader.new_rounds() if status.done > written else ():
                        assert reader.state
                        events.add(round_info, reader.plan, reader.state)
                        written = round_info.number
                    if on_progress:
                        on_progress(job_info(status))

                catch_up(wait_for_end(connection, status, catch_up))
            return details_of(connection, status.id)

    def add_edges(self, job: Job, config: PathLike) -> list[str]:
        """Add the file's edges that the job lacks, from its next round. Return their names."""
        from .submit import add_edges

        with self._connect() as connection:
            return add_edges(connection, status_of(connection, job), as_path(config))

    def show(self, job: Job) -> TrainingInfo:
        with self._connect() as connection:
            return TrainingReader(connection, status_of(connection, job)).info()

    def export(self, job: Job, folder: PathLike, *, overwrite: bool = False) -> Exported:
        """Write a training's results to a folder, at any time after its first round.

        Without `overwrite`, it replaces only the files of an earlier export of that training.
        """
        from .export import export

        with self._connect() as connection:
            reader = TrainingReader(connection, status_of(connection, job))
            return export(reader, as_path(folder), overwrite)

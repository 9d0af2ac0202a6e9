"""What the client does differently within a task.

A job that it submits belongs to that task. While the task waits for a job, its slots are freed,
since tasks that wait for each other could otherwise fill the cluster.
"""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import msgspec

from shoal.actors.coordinator.messages.jobs import COORDINATOR, ParentTask
from shoal.actors.election.api.leader_client import FOR_EVER_S
from shoal.actors.tasks.api import IMPORTING
from shoal.actors.tasks.messages import MAX_DEPTH, TaskContext, TaskWaits
from shoal.bus import Refused
from shoal.client.errors import ShoalError
from shoal.client.transport.connection import Connection

REPEAT_S = 1.0


def current_task(connection: Connection) -> TaskContext | None:
    """The context of the task that this process runs, or None if it is no task of this cluster."""
    if not (text := os.environ.get("SHOAL_TASK")):
        return None
    found = msgspec.json.decode(text, type=TaskContext)
    ours = os.path.realpath(os.fsencode(connection.folder.path))
    return found if os.path.realpath(found.cluster_folder) == ours else None


def lineage(connection: Connection) -> ParentTask | None:
    if name := os.environ.get(IMPORTING):
        raise ShoalError(
            f"importing {name} submits a job.\n"
            'Put what the script does under `if __name__ == "__main__":`.'
        )
    if not (here := current_task(connection)):
        return None
    if here.depth >= MAX_DEPTH:
        raise ShoalError(f"tasks may submit tasks only {MAX_DEPTH} deep")
    run = here.run
    return ParentTask(run.job, run.task, run.tries, run.number, here.depth + 1, rank=run.rank)


@contextmanager
def without_slots(connection: Connection) -> Iterator[None]:
    if not (here := current_task(connection)):
        yield
        return
    request = TaskWaits(here.node, here.run.number, secrets.randbits(62))

    async def keep_waiting() -> None:
        while True:
            with suppress(Refused):
                await connection.leader_client.ask_leader(COORDINATOR, request, FOR_EVER_S)
            await connection.ctx.sleep(REPEAT_S)

    waiting = connection.start(keep_waiting())
    try:
        yield
    finally:
        waiting.cancel()
    # After an error, the wait lapses instead.
    connection.ask_leader(COORDINATOR, msgspec.structs.replace(request, is_over=True), FOR_EVER_S)

"""A node's runner processes: started for tasks, kept for the next ones, and ended when idle."""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from shoal.actors.replication.messages import STORE, PruneStaged, Unstage
from shoal.bus import Actor, ChildSpec, Context, PooledProcess, ProcessPool, Refused

from .messages import RunnerSettings

TICK_S = 5.0
IDLE_S = 60.0
# The tasks' file cache is removed this long after the last runner has exited.
CACHE_LIFE_S = 600.0
# How often the cache drops the files that have been removed from the store.
PRUNE_S = 15.0
# The name of the tasks' file cache, in the node's staging folder.
CACHE = "task-cache"


def scratch_of(runner: str) -> str:
    return f"task-{runner.rpartition('.')[2]}"


@dataclass(frozen=True)
class RunnerConfig:
    slots: int
    threads: int  # for each slot
    cluster_folder: Path
    model_cache: Path
    # True on a pilot's node, which takes no task until it has been told its wall time.
    has_walltime: bool = False
    # Says whether the node has a folder. It may block.
    has_folder: Callable[[bytes], bool] = os.path.isdir
    # See `RunnerSettings`.
    hosts: tuple[str, ...] = ()


@dataclass(eq=False)
class RunnerHandle(PooledProcess):
    # The family of its last task, whose modules it has loaded.
    family: str = ""


def make_runner(ctx: Context, settings: RunnerSettings) -> Actor:
    from .runner import TaskRunner

    return TaskRunner(ctx, settings)


class RunnerPool:
    def __init__(self, ctx: Context, config: RunnerConfig) -> None:
        self._ctx, self._slots = ctx, config.slots
        node = ctx.address.peer
        settings = RunnerSettings(
            node, os.fsencode(config.cluster_folder), config.threads, config.hosts
        )
        environment = {
            "SHOAL_CLUSTER": str(config.cluster_folder),
            "SHOAL_CACHE": str(config.model_cache),
        }
        spec = ChildSpec("runner", make_runner, settings, environment, has_descendants=True)
        self._pool = ProcessPool(
            ctx,
            RunnerHandle,
            lambda slot: spec,
            idle_timeout_s=IDLE_S,
            on_exit=self._remove_scratch,
        )
        self._has_cache = False

    def take(self, family: str) -> RunnerHandle:
        """Acquire a runner, preferably one that last ran this family. Raises `OutOfResources`."""
        idle = sorted(self._pool.idle(), key=lambda runner: runner.family == family)
        runner = self._pool.acquire(idle[-1] if idle else None)
        runner.family = family
        if not self._has_cache:
            self._has_cache = True
            self._ctx.start_task(self._maintain_cache())
        return runner

    def give_back(self, runner: RunnerHandle) -> None:
        self._pool.release(runner)
        for surplus in self._pool.idle()[: -(self._slots + 1)]:
            surplus.kill("was not needed")

    async def _remove_scratch(self, runner: RunnerHandle) -> None:
        await self._ctx.ask(self._ctx.local(STORE), Unstage(scratch_of(runner.child.address.peer)))

    async def _maintain_cache(self) -> None:
        """Prune the tasks' file cache while there are runners, and remove it long after."""
        unused_s, pruning = 0.0, self._ctx.start_task(self._keep_pruning())
        while unused_s < CACHE_LIFE_S:
            await self._ctx.sleep(TICK_S)
            unused_s = 0 if self._pool.processes else unused_s + TICK_S
        self._has_cache = False
        pruning.cancel()
        await self._ctx.ask(self._ctx.local(STORE), Unstage(CACHE))

    async def _keep_pruning(self) -> None:
        while True:
            await self._ctx.sleep(PRUNE_S)
            with suppress(Refused):
                await self._ctx.ask(self._ctx.local(STORE), PruneStaged(CACHE))

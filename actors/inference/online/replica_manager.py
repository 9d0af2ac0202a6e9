"""A worker manager's online side: it has some of its workers load the models that gateways want.

They are the processes that run batches too. `autoscaler.py` says how many a model should have.
Slots that tasks hold are not for serving. If tasks hold them all, one worker still answers, at a
higher priority than they have.
"""

import asyncio
import signal
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count

from msgspec.structs import replace

from shoal.actors.inference.api.worker_plan import WorkerPlan
from shoal.actors.inference.manager.job_context import JobContext
from shoal.actors.inference.manager.prefetcher import Prefetcher
from shoal.actors.inference.manager.work_queue import WorkQueue
from shoal.actors.inference.manager.worker_pool import WorkerHandle, WorkerPool
from shoal.actors.monitoring.messages import emit_event
from shoal.actors.serving.messages import (
    LONG_POLL_S,
    UNRESPONSIVE_AFTER_S,
    ModelDemand,
    NodeServingReport,
    ReadyWorker,
    ScaleModel,
    ServedPool,
    ServedPools,
    ServingStatus,
    SetDemand,
    SetServedModels,
)
from shoal.bus import Context, Refused
from shoal.bus.errors import OutOfResources
from shoal.bus.limits import shortage_behind

from .autoscaler import GatewayDemand, Replica, ReplicaAutoscaler

TICK_S = 0.1
# A new worker hears nothing until it has dialled.
RESEND_S = 0.05
MAX_SERVED_MODELS = 64
REMEMBERED_CRASHES = 32
REMEMBERED_GATEWAYS = 1000


@dataclass
class Deployment:
    """One served model on this node."""

    demand: ModelDemand
    pool: ReplicaAutoscaler
    job_context: JobContext
    fetching: asyncio.Task[None] | None = None


@dataclass
class WorkerChannel:
    """The state of the exchange with a worker that has been given a model to serve."""

    latest: ServingStatus = field(default_factory=ServingStatus)
    served_models: dict[str, bytes] = field(default_factory=dict)
    silent_s: float = 0.0
    task: asyncio.Task[None] | None = None


class ReplicaManager:
    def __init__(
        self,
        ctx: Context,
        plan: WorkerPlan,
        workers: WorkerPool,
        work_queue: WorkQueue,
        prefetcher: Prefetcher,
        on_change: Callable[[], None],
    ) -> None:
        self._ctx, self._plan, self._workers, self._work_queue = ctx, plan, workers, work_queue
        self._prefetcher, self._on_change = prefetcher, on_change
        self._deployments: dict[str, Deployment] = {}
        self._channels: dict[str, WorkerChannel] = {}
        # The sequence number of each gateway's latest request, and those of our own requests.
        self._sequences: dict[str, int] = {}
        self._instructions = count()
        self._crashes: dict[str, str] = {}
        self._report = NodeServingReport(revision=ctx.random.getrandbits(48))
        self._changed, self._is_ticking = asyncio.Event(), False
        # The slots that tasks do not hold.
        self._free_slots = plan.workers

    @property
    def job_contexts(self) -> list[JobContext]:
        return [deployment.job_context for deployment in self._deployments.values()]

    def reserve_slots(self, slots: int) -> None:
        """Record that tasks and trainers hold this many of the node's slots."""
        self._free_slots = self._plan.workers - slots
        self._adjust()

    async def keep_workers(self, request: SetDemand) -> NodeServingReport:
        if request.sequence > self._sequences.get(request.gateway, -1):
            self._take(request)
        if request.known_revision == self._report.revision:
            await self._ctx.wait(self._changed, LONG_POLL_S)
        return self._report

    def scale(self, request: ScaleModel) -> ServedPools:
        pools = {}
        for deployment in self._deployments.values():
            pool, name = deployment.pool, deployment.demand.model
            if pool.has_server:
                if name.lower() == request.model.lower():
                    pool.rescale(request.rescaling)
                pools[name] = ServedPool(pool.scaling.min_workers, pool.rescaling)
        self._adjust()
        return ServedPools(pools)

    def handle_exit(self, worker: str, process: WorkerHandle, cause: str) -> bool:
        """Handle a worker's exit.

        Returns whether it was loading a served model, which may have killed it.
        """
        if not (channel := self._channels.pop(worker, None)):
            return False
        if channel.task:
            channel.task.cancel()
        ending = process.child.exited.result()
        has_outside_cause = ending.code == -signal.SIGKILL or shortage_behind(ending)
        is_own_fault = process.kill_reason or not has_outside_cause
        was_loading = False
        for deployment in (
            deployment
            for deployment in self._deployments.values()
            if worker in deployment.pool.replicas
        ):
            name, is_ready = deployment.demand.model, deployment.pool.replicas[worker].is_ready
            was_loading |= not is_ready
            if is_ready or not is_own_fault:
                emit_event(self._ctx, f"a worker of {name} {cause}", is_warning=True)
                deployment.pool.lose(worker, f"a worker {cause}", self._ctx.now())
            else:
                self._fail_load(deployment, worker, channel, f"its worker {cause}")
            if is_ready and is_own_fault:
                self._crashes[worker] = cause
        self._crashes = dict([*self._crashes.items()][-REMEMBERED_CRASHES:])
        self._adjust()
        return was_loading

    def _take(self, request: SetDemand) -> None:
        name, lapses_at = request.gateway, self._ctx.now() + request.lease_s
        if (
            len(self._deployments.keys() | {demand.key for demand in request.demands})
            > MAX_SERVED_MODELS
        ):
            raise Refused(f"a node serves at most {MAX_SERVED_MODELS} models at once")
        self._sequences.pop(name, None)
        self._sequences[name] = request.sequence
        if len(self._sequences) > REMEMBERED_GATEWAYS:
            del self._sequences[next(iter(self._sequences))]
        for deployment in self._deployments.values():
            deployment.pool.gateway_demands.pop(name, None)
        for demand in request.demands:
            if demand.key not in self._deployments:
                deployment = Deployment(
                    demand, ReplicaAutoscaler(self._plan.workers), JobContext(demand.key, 0)
                )
                deployment.job_context.load_bundle(
                    demand.bundle, demand.model, self._plan.capabilities
                )
                self._deployments[demand.key] = deployment
            gateway_demand = GatewayDemand(demand.scaling, demand.queued, lapses_at)
            self._deployments[demand.key].pool.gateway_demands[name] = gateway_demand
            self._deployments[demand.key].pool.rescale(demand.rescaling)
        self._adjust()
        if not self._is_ticking:
            self._is_ticking = True
            self._ctx.start_task(self._tick())

    async def _tick(self) -> None:
        while self._deployments or any(channel.task for channel in self._channels.values()):
            await self._ctx.sleep(TICK_S)
            for channel in self._channels.values():
                if channel.task:
                    channel.silent_s += TICK_S
            self._adjust()
        self._is_ticking = False

    @property
    def _slots(self) -> int:
        return max(1, self._free_slots)

    def _surplus_workers(self) -> set[str]:
        """The serving workers for which there is no slot: those with the fewest models ready."""
        ready_models: Counter[str] = Counter()
        for deployment in self._deployments.values():
            for worker, replica in deployment.pool.replicas.items():
                ready_models[worker] += int(replica.is_ready)
        ranked = sorted(ready_models, key=lambda worker: (-ready_models[worker], worker))
        return set(ranked[self._slots :])

    def _adjust(self) -> None:
        leaving = self._surplus_workers()
        for key, deployment in list(self._deployments.items()):
            deployment.pool.forget_lapsed(self._ctx.now())
            if deployment.pool.gateway_demands:
                self._scale(deployment, leaving)
            elif fetching := self._deployments.pop(key).fetching:
                fetching.cancel()
        for worker in [worker for worker in self._channels if worker in self._workers.processes]:
            self._instruct(worker)
        statuses = {key: deployment.pool.status for key, deployment in self._deployments.items()}
        workers = tuple(filter(None, map(self._ready_worker, self._channels)))
        report = NodeServingReport(workers, statuses, dict(self._crashes), self._report.revision)
        if report != self._report:
            self._report = replace(report, revision=report.revision + 1)
            self._changed.set()
            self._changed = asyncio.Event()

    def _scale(self, deployment: Deployment, leaving: set[str]) -> None:
        pool, now = deployment.pool, self._ctx.now()
        needs_gpu = deployment.job_context.needs_gpu
        is_limited = needs_gpu and self._plan.has_worker_per_gpu
        pool.slots = min(self._slots, self._plan.gpus) if is_limited else self._slots
        pool.drop(leaving)
        for worker in pool.surplus(now):
            del pool.replicas[worker]
        for worker in pool.overdue(now) if deployment.job_context.packed else ():
            self._workers.kill(worker, f"did not start in {pool.scaling.start_timeout_s:g} s")
        try:
            for _ in range(pool.shortfall(now, leaving)):
                taken = leaving.union(pool.replicas)
                if chosen := self._workers.choose_worker(taken, self._slots, needs_gpu):
                    pool.replicas[chosen] = Replica(now, now)
                    self._channels.setdefault(chosen, WorkerChannel())
                    self._workers.processes[chosen].served_models.append(deployment.demand.model)
                    self._work_queue.worker_states[chosen].is_serving = True
        except OutOfResources as error:
            pool.report_shortage(str(error))
        if pool.replicas and not (deployment.job_context.packed or deployment.fetching):
            deployment.fetching = self._ctx.start_task(self._fetch(deployment))

    async def _fetch(self, deployment: Deployment) -> None:
        try:
            await self._prefetcher.fetch_model(deployment.job_context)
        except Refused as error:
            # The variant is kept: it is not to blame, and the next would be slower for good.
            emit_event(
                self._ctx, f"cannot serve {deployment.demand.model}: {error}", is_warning=True
            )
            for number, worker in enumerate(list(deployment.pool.replicas)):
                deployment.pool.lose(worker, str(error), self._ctx.now(), ends_round=number == 0)
        for replica in (
            replica for replica in deployment.pool.replicas.values() if not replica.is_ready
        ):
            replica.since = self._ctx.now()  # the download does not count towards the start timeout
        deployment.fetching = None
        self._adjust()

    def _fail_load(
        self, deployment: Deployment, worker: str, channel: WorkerChannel, reason: str
    ) -> None:
        job_context, demand = deployment.job_context, deployment.demand
        # Another worker may have failed with the same variant, and the next is yet to be tried.
        if channel.served_models.get(demand.key) in (job_context.packed, None):
            job_context.variants, job_context.packed = job_context.variants[1:], None
        emit_event(self._ctx, f"cannot serve {demand.model}: {reason}", is_warning=True)
        deployment.pool.lose(worker, reason, self._ctx.now(), ends_round=not job_context.variants)
        if not job_context.variants:
            job_context.load_bundle(demand.bundle, demand.model, self._plan.capabilities)

    def _instruct(self, worker: str) -> None:
        channel, process = self._channels[worker], self._workers.processes[worker]
        own = {
            key: deployment
            for key, deployment in self._deployments.items()
            if worker in deployment.pool.replicas
        }
        self._work_queue.worker_states[worker].is_serving = bool(own)
        loaded = [
            deployment.job_context.settings
            for key, deployment in own.items()
            if key in channel.latest.served
        ]
        limit_s = max((config.image_timeout_s for config in loaded if config), default=0)
        if channel.latest.overdue_s or (0 < limit_s < channel.silent_s - UNRESPONSIVE_AFTER_S):
            self._workers.kill(worker, f"hung for {channel.latest.overdue_s or limit_s:.0f} s")
        shown = (
            [deployment.demand.model for deployment in own.values()],
            bool(loaded),
            bool(channel.latest.busy),
            channel.latest.port if loaded else 0,
        )
        if shown != (process.served_models, process.is_open, process.is_answering, process.port):
            process.served_models, process.is_open, process.is_answering, process.port = shown
            self._on_change()
        # A worker keeps the variant that it has loaded, whichever the next is given.
        served_models = {
            key: channel.served_models.get(key) or deployment.job_context.packed
            for key, deployment in own.items()
        }
        packed = {key: served_model for key, served_model in served_models.items() if served_model}
        if packed != channel.served_models:
            channel.served_models = packed
            if channel.task:
                channel.task.cancel()
            channel.task = self._ctx.start_task(self._poll_worker(worker, channel, process))
        elif not (own or channel.task):
            del self._channels[worker]
            self._workers.release(worker)

    async def _poll_worker(
        self, worker: str, channel: WorkerChannel, process: WorkerHandle
    ) -> None:
        """Exchange status with a worker until it serves no model and has no request left."""
        while True:
            pools = (
                deployment.pool
                for key, deployment in self._deployments.items()
                if key in channel.served_models
            )
            request = SetServedModels(
                sequence=next(self._instructions),
                served_models=channel.served_models,
                batch_share=max((pool.scaling.batch_share for pool in pools), default=0),
                host=self._plan.bind,
                port=self._plan.port(process.slot),
                known=(*channel.latest.served, *channel.latest.failures),
            )
            try:
                reply = await self._ctx.ask(process.child.address, request, resend_s=RESEND_S)
            except Refused as error:  # it cannot listen
                reply = ServingStatus(failures=dict.fromkeys(channel.served_models, str(error)))
            self._on_status(worker, channel, process, reply)
            if is_over := not (channel.served_models or reply.busy):
                channel.task = None
            self._adjust()
            if is_over:
                return

    def _on_status(
        self, worker: str, channel: WorkerChannel, process: WorkerHandle, reply: ServingStatus
    ) -> None:
        for key, deployment in self._deployments.items():
            replica = deployment.pool.replicas.get(worker)
            if replica and key in reply.served:
                served, now = reply.served[key], self._ctx.now()
                if newly := max(0, served - replica.served) if replica.is_ready else 0:
                    process.served += newly
                    self._on_change()
                deployment.pool.on_status(
                    worker, served, key in reply.busy, key in reply.crowded, now
                )
            elif replica and key in reply.failures:
                self._fail_load(
                    deployment, worker, channel, f"it cannot be loaded: {reply.failures[key]}"
                )
                channel.served_models = {
                    other: served_model
                    for other, served_model in channel.served_models.items()
                    if other != key
                }
        channel.latest, channel.silent_s = reply, 0.0
        if reply.is_yielding:
            process.silent_s = 0

    def _ready_worker(self, worker: str) -> ReadyWorker | None:
        channel, process = self._channels[worker], self._workers.processes.get(worker)
        keys = tuple(key for key in channel.latest.served if key in channel.served_models)
        if not (keys and process) or process.kill_reason or channel.silent_s > UNRESPONSIVE_AFTER_S:
            return None
        worker_state = self._work_queue.worker_states[worker]
        if not worker_state.allow_requests():
            return None
        has_other_work = bool(worker_state.slices) or self._free_slots < 1
        return ReadyWorker(worker, channel.latest.port, keys, has_other_work)

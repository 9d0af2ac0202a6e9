"""Which requests go to which worker, and what to ask of each node.

A worker gets one batch at a time, and an idle one gets a request at once. So requests are batched
only by having waited together. Each stays with the version of the model that it arrived under.
"""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from shoal.bus import Address, Endpoints
from shoal.vision.kinds.base import Kind

from .messages import (
    SCALE_UP_WAIT_S,
    ModelDemand,
    NodeServingReport,
    Rescaling,
    ScalingConfig,
    TimedResult,
)

# A batch is answered whole, so a longer one would add more waiting than it saves.
BATCH_S = 0.05
# With a backlog, a batch may last this share of the oldest request's wait, up to the limit, since
# fewer round trips clear the backlog sooner.
BACKLOG_SHARE, LONGEST_BATCH_S = 0.75, 0.25
MAX_BATCH_IMAGES, MAX_BATCH_BYTES = 64, 4 << 20
# The weight of the latest batch in the estimate of an image's cost.
COST_WEIGHT = 0.2


@dataclass(frozen=True)
class ServedModelInfo:
    """One version of a served model."""

    name: str
    version: int | None
    key: str
    bundle: bytes
    # With the parameters that a request gets unless its URL gives others.
    kind: Kind[Any, Any]
    image_timeout_s: float


@dataclass(eq=False)
class PendingRequest:
    """One image that is waiting for its result."""

    image: bytes
    queued_at: float
    # Called once, with the result and the worker; or with the reason why there is none.
    on_end: Callable[[TimedResult | str, str], None]
    params: bytes = b""
    is_over: bool = False
    attempts: int = 0
    # The workers that were lost while they had it, and no other image of ours.
    lost_alone: list[str] = field(default_factory=list)

    def end(self, result: TimedResult | str, worker: str = "") -> None:
        if not self.is_over:
            self.is_over, self.image = True, b""
            self.on_end(result, worker)


@dataclass(eq=False)
class ModelQueue:
    """The images that wait for one version of a served model."""

    model_info: ServedModelInfo
    # A dict, so that one whose client has gone can leave from the middle.
    queue: dict[PendingRequest, None] = field(default_factory=dict)
    cost_s: float | None = None
    # When a worker last took from the queue.
    moved_at: float = 0.0

    @property
    def oldest_at(self) -> float:
        return next(iter(self.queue)).queued_at if self.queue else math.inf

    def put_back(self, requests: Sequence[PendingRequest]) -> None:
        self.queue = (
            dict.fromkeys(request for request in requests if not request.is_over) | self.queue
        )

    def measure(self, seconds_each: float) -> None:
        known_s = seconds_each if self.cost_s is None else self.cost_s
        self.cost_s = known_s + COST_WEIGHT * (seconds_each - known_s)


@dataclass(eq=False)
class WorkerEndpoint:
    """A worker, as a gateway knows it."""

    node: str
    address: Address
    endpoints: Endpoints
    # Empty once its node no longer offers it.
    keys: tuple[str, ...] = ()
    has_batch: bool = False
    # Whether it has answered a ping since anything last went wrong on its node.
    is_confirmed: bool = False
    # What it is working on for us.
    model_queue: ModelQueue | None = None
    # The idle worker with the highest value is chosen, so the others stay idle and are retired.
    preference: float = 0.0

    def serves(self, model_queue: ModelQueue) -> bool:
        return self.is_confirmed and model_queue.model_info.key in self.keys


class RequestRouter:
    def __init__(self, scaling: ScalingConfig) -> None:
        self._scaling = scaling
        # By key. Besides the current ones: those that are loading, and those that have requests.
        self.model_queues: dict[str, ModelQueue] = {}
        # These and the rescalings are by name, in lower case.
        self.current: dict[str, ModelQueue] = {}
        self._coming: dict[str, ModelQueue] = {}
        self.workers: dict[tuple[str, int], WorkerEndpoint] = {}
        self.nodes: dict[str, NodeServingReport] = {}
        self._rescalings = defaultdict[str, Rescaling](Rescaling)
        self._crashes: deque[tuple[str, str]] = deque(maxlen=256)

    def offer(self, model_info: ServedModelInfo) -> None:
        """Add a model. A later version of a name takes over once a worker can answer for it."""
        name = model_info.name.lower()
        model_queue = self.model_queues.setdefault(model_info.key, ModelQueue(model_info))
        self._coming.pop(name, None)
        if self.current.setdefault(name, model_queue) is not model_queue:
            self._coming[name] = model_queue

    def switch(self) -> Iterator[tuple[ServedModelInfo, str | None]]:
        """The versions that have taken over; and those that are given up, with the reason."""
        for name, model_queue in list(self._coming.items()):
            if self.is_ready(model_queue):
                self.current[name] = self._coming.pop(name)
                yield model_queue.model_info, None
            elif reason := self.permanent_failure(model_queue):
                del self._coming[name]
                yield model_queue.model_info, reason
        kept = {*self.current.values(), *self._coming.values()}
        kept.update(worker.model_queue for worker in self.workers.values() if worker.model_queue)
        self.model_queues = {
            key: model_queue
            for key, model_queue in self.model_queues.items()
            if model_queue in kept or model_queue.queue
        }

    def on_report(
        self, node: str, host: str, report: NodeServingReport | None
    ) -> list[WorkerEndpoint]:
        """Take in a node's report, or None if the node is silent or gone.

        Returns the workers that are new.
        """
        known = self.nodes.pop(node, NodeServingReport()).crashes
        if report:
            self.nodes[node] = report
            self._crashes.extend(crash for crash in report.crashes.items() if crash[0] not in known)
        listed = {
            (worker.worker, worker.port): worker for worker in (report.workers if report else ())
        }
        new = {
            (worker, port): WorkerEndpoint(
                node, Address(worker, "main"), Endpoints(f"tcp://{host}:{port}", "")
            )
            for worker, port in listed
            if (worker, port) not in self.workers
        }
        self.workers |= new
        for id, endpoint in [worker for worker in self.workers.items() if worker[1].node == node]:
            endpoint.keys = listed[id].keys if id in listed else ()
            endpoint.has_batch = id in listed and listed[id].has_batch
            if not (endpoint.keys or endpoint.model_queue):
                del self.workers[id]
        return list(new.values())

    def free(self, worker: WorkerEndpoint) -> None:
        worker.model_queue = None
        if not worker.keys:  # its node may never be heard again
            self.workers = {
                id: endpoint for id, endpoint in self.workers.items() if endpoint is not worker
            }

    def is_ready(self, model_queue: ModelQueue) -> bool:
        return any(worker.serves(model_queue) for worker in self.workers.values())

    def problem(self, model_queue: ModelQueue) -> str | None:
        statuses = (
            (n, node.statuses.get(model_queue.model_info.key)) for n, node in self.nodes.items()
        )
        return next(
            (f"on {n}, {status.problem}" for n, status in statuses if status and status.problem),
            None,
        )

    def permanent_failure(self, model_queue: ModelQueue) -> str | None:
        """Return why no node can load a model, or None if one may yet."""
        statuses = [node.statuses.get(model_queue.model_info.key) for node in self.nodes.values()]
        return (
            self.problem(model_queue)
            if all(status and status.has_failed for status in statuses)
            else None
        )

    def crashes(self, request: PendingRequest) -> list[str]:
        """List how the workers ended that crashed or hung on this image."""
        causes = dict(self._crashes) if request.lost_alone else {}
        return [causes[worker] for worker in request.lost_alone if worker in causes]

    def schedule(
        self, now: float
    ) -> Iterator[tuple[WorkerEndpoint, ModelQueue, list[PendingRequest]]]:
        """Give batches to idle workers. The model whose request has waited longest goes first."""
        waiting = [model_queue for model_queue in self.model_queues.values() if model_queue.queue]
        while waiting:
            model_queue = min(waiting, key=lambda model_queue: model_queue.oldest_at)
            able = [worker for worker in self.workers.values() if worker.serves(model_queue)]
            if model_queue.queue and (
                idle := [worker for worker in able if not worker.model_queue]
            ):
                worker = max(idle, key=lambda worker: (not worker.has_batch, worker.preference))
                worker.model_queue, model_queue.moved_at = model_queue, now
                yield (
                    worker,
                    model_queue,
                    _batch(model_queue, math.ceil(len(model_queue.queue) / len(able)), now),
                )
            else:
                waiting.remove(model_queue)

    def demands(self, now: float) -> dict[str, tuple[ModelDemand, ...]]:
        """Return what to ask of each node. The key "" is for a node that has not answered yet."""
        self._adopt_rescalings()
        shares = {
            key: self._shares(model_queue, now) for key, model_queue in self.model_queues.items()
        }
        return {
            node: tuple(
                ModelDemand(
                    key,
                    served.name,
                    served.bundle,
                    self._scaling,
                    shares[key].get(node, 0),
                    self._rescalings[served.name.lower()],
                )
                for key, model_queue in self.model_queues.items()
                if (served := model_queue.model_info)
            )
            for node in ["", *self.nodes]
        }

    def _adopt_rescalings(self) -> None:
        for key, model_queue in self.model_queues.items() if not self._scaling.is_default else ():
            name = model_queue.model_info.name.lower()
            found = (
                node.statuses[key].rescaling for node in self.nodes.values() if key in node.statuses
            )
            self._rescalings[name] = max([self._rescalings[name], *found])

    def _shares(self, model_queue: ModelQueue, now: float) -> dict[str, int]:
        """Spread a queue over the nodes with room, so that each does not start workers for all of
        it.
        """
        key = model_queue.model_info.key
        workers = [worker for worker in self.workers.values() if key in worker.keys]
        left = (
            len(model_queue.queue)
            if not workers or now > model_queue.oldest_at + SCALE_UP_WAIT_S
            else 0
        )
        rescaling = self._rescalings[model_queue.model_info.name.lower()]
        least = rescaling.min_workers if rescaling.version else self._scaling.min_workers
        left = max(left, model_queue in self._coming.values() and not least)
        left -= sum(not (worker.is_confirmed and worker.model_queue) for worker in workers)
        statuses = {n: node.statuses[key] for n, node in self.nodes.items() if key in node.statuses}
        shares = dict.fromkeys(statuses, 0)
        while left > 0 and (
            able := [n for n, status in statuses.items() if shares[n] < status.spare_workers]
        ):
            node = max(able, key=lambda n: (statuses[n].spare_workers - shares[n], n))
            shares[node] += 1
            # A node in trouble keeps trying, but is not counted on.
            if not statuses[node].problem:
                left -= 1
        return shares


def _batch(model_queue: ModelQueue, fair_share: int, now: float) -> list[PendingRequest]:
    """Take a batch from a queue.

    An image whose worker was lost goes alone, in case it was the cause.
    """
    batch_s = max(BATCH_S, min(LONGEST_BATCH_S, BACKLOG_SHARE * (now - model_queue.oldest_at)))
    # Until an image has been timed, a batch has only one.
    fitting = 0 if model_queue.cost_s is None else batch_s / max(model_queue.cost_s, 1e-6)
    most = min(fair_share, MAX_BATCH_IMAGES, fitting)
    batch, size_bytes = list[PendingRequest](), 0
    for request in model_queue.queue:
        size_bytes += len(request.image)
        is_full = len(batch) + 1 > most or size_bytes > MAX_BATCH_BYTES
        if batch and (is_full or request.attempts or batch[0].attempts):
            break
        batch.append(request)
    for request in batch:
        del model_queue.queue[request]
    return batch

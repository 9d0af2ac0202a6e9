"""Giving free slots to tasks and trainers.

`slot_share.py` says whose turn it is, and that graph's policy says which task goes where. A graph
and the jobs that its tasks have submitted are one family, in which the deepest go first, since the
others may be waiting for them. A training's nodes ask to reserve slots one by one. Batches have
every slot that neither has.

A task across several nodes gets all its slots in one step, or none. The nodes that are kept free
for it are chosen anew in each round, in the order of turns, so two such tasks cannot deadlock.
"""

import heapq
from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Protocol

from shoal.actors.coordinator.table import JobTable

from .leases import TaskLeases
from .nodes import LivePlacementView, TaskNode, can_run
from .ready_queue import ReadyQueue, ResourceRequest
from .slot_share import SlotDemand, SlotFairShare

# The inference jobs' account. No job has this id.
BATCHES = ""
# A task that waits for others keeps its processes. With this many of a job's for each slot, a node
# takes no more of that job. No task can wait for its own job, so this holds up nothing for good.
MOST_WAITING = 4
# A wide task has one more node kept free for it after each such wait, since one may have a task
# that will not end for hours.
RESERVE_S = 3.0
# The most jobs with nothing running that one round considers. The rest wait behind them.
MOST_CONTENDERS = 100


class BatchDemand(Protocol):
    """What the task scheduler needs of the batch scheduler, with which it shares the slots."""

    def claim(self) -> SlotDemand | None: ...

    def busy(self, node: str) -> int:
        """Return how many of a node's slots have batches."""

    def reserve_slots(self, reserved_slots: Mapping[str, int], now: float) -> None: ...


class TaskScheduler:
    def __init__(self, table: JobTable, task_leases: TaskLeases, rival: BatchDemand) -> None:
        self._table, self._task_leases, self._rival = table, task_leases, rival
        self._share = SlotFairShare()
        self._claims: dict[str, SlotDemand] = {}
        # Nodes that are being emptied for a wide task.
        self._reserved: set[str] = set()
        # By node: the slots that tasks do not hold.
        self._free: dict[str, int] = {}
        # The ready queues by priority and then depth, as of this revision of the table.
        self._queue: list[ReadyQueue] = []
        self._revision = -1
        self._contenders: list[ReadyQueue] = []

    def schedule(self, now: float) -> None:
        nodes = self._task_leases.nodes.values()
        self._task_leases.folders.set_nodes({node.name: node.slots for node in nodes if node.slots})
        families = self._families(now)
        self._reserved = set()
        self._free = {
            name: node.slots - node.used for name, node in self._task_leases.nodes.items()
        }
        self._serve(families, now, goes_by_share=BATCHES in self._claims)
        self._reserve_slots(now)
        if BATCHES in self._claims:
            # What the batches have left idle is anyone's.
            self._serve(families, now, goes_by_share=False)
            self._reserve_slots(now)
        self._count_batches()

    def wakes_at(self) -> Iterator[float]:
        return (moment for queue in self._contenders for moment in queue.wakes_at())

    def _families(self, now: float) -> dict[str, list[ReadyQueue]]:
        """Return the families that want slots, and bring every account's demand up to date."""
        claims, families = dict[str, SlotDemand](), defaultdict[str, list[ReadyQueue]](list)
        nodes, self._contenders = self._task_leases.nodes.values(), []
        held = self._task_leases.slots_by_queue()
        at_work = held.keys()
        room = MOST_CONTENDERS if any(node.slots for node in nodes) else 0
        for queue in chain(at_work, (queue for queue in self._in_order() if queue not in at_work)):
            if not (room or queue in at_work):
                break
            root = self._table.root_of(queue.graph)
            claim = claims.setdefault(root.id, SlotDemand(root.weight, root.priority, 0, False))
            claim.slots += held[queue]
            shapes = () if queue.graph.is_paused else queue.shapes(now)
            if any(can_run(shape, nodes, now) for shape in shapes):
                claim.wants_more = True
                room = room if queue in at_work else room - 1
                families[root.id].append(queue)
                self._contenders.append(queue)
        for node in nodes:
            for number, id in (node.reservations | node.pending_reservations).items():
                if job := self._table.jobs.get(id):
                    claim = claims.setdefault(id, SlotDemand(job.weight, job.priority, 0, False))
                    if number in node.reservations:
                        claim.slots += 1
                    if number in node.pending_reservations and node.slots:
                        claim.wants_more, families[id] = True, []
        if claims and (batches := self._rival.claim()):
            claims[BATCHES] = batches
        self._claims = claims
        self._share.sync(claims, now)
        return {
            id: sorted(queues, key=lambda queue: -_depth(queue)) for id, queues in families.items()
        }

    def _in_order(self) -> list[ReadyQueue]:
        if self._revision != self._table.revision:
            self._revision, queues = self._table.revision, self._task_leases.queues.values()
            self._queue = sorted(queues, key=lambda queue: (-queue.graph.priority, -_depth(queue)))
        return self._queue

    def _serve(
        self, families: dict[str, list[ReadyQueue]], now: float, goes_by_share: bool
    ) -> None:
        turns = sorted((self._share.rank(id), index, id) for index, id in enumerate(families))
        while turns and any(n > 0 and node not in self._reserved for node, n in self._free.items()):
            _, position, id = heapq.heappop(turns)
            waiting = ((queue, shape) for queue in families[id] for shape in queue.shapes(now))
            if families[id]:
                has_started = any(self._start(id, *task, now, goes_by_share) for task in waiting)
            else:
                has_started = self._grant(id, goes_by_share)
            if has_started:
                heapq.heappush(turns, (self._share.rank(id), position, id))

    def _start(
        self, id: str, queue: ReadyQueue, shape: ResourceRequest, now: float, goes_by_share: bool
    ) -> bool:
        """Start one of the tasks with this resource request. Returns whether it could."""
        task_leases, width = self._task_leases, shape.cores
        nodes = (
            node
            for node in task_leases.nodes.values()
            if node.fits(shape, now) and self._admits(node, queue)
        )
        free = {node.name: self._free[node.name] for node in nodes}
        offers = self._offers(id, free, width * shape.parts, goes_by_share)
        for cores in offers:
            roomy = [task_leases.nodes[name] for name, slots in cores.items() if slots >= width]
            if len(roomy) >= shape.parts:
                break
        else:
            is_wide = width * shape.parts > 1
            if is_wide and len(free) >= shape.parts and (len(offers) > 1 or not goes_by_share):
                more = int((now - queue.reserved_at.setdefault(shape, now)) / RESERVE_S)
                self._reserved.update(
                    heapq.nlargest(shape.parts + more, free, key=free.__getitem__)
                )
            return False

        def nodes_with(first: str) -> list[TaskNode]:
            """The policy chooses rank 0's node. The others are those with the most time left."""
            others = (node for node in roomy if node.name != first)
            longest = heapq.nlargest(shape.parts - 1, others, key=lambda node: node.ends_at)
            return [task_leases.nodes[first], *longest]

        view = LivePlacementView(queue, width, task_leases.nodes, cores)
        found = queue.take(shape, view, lambda at: min(n.times_s(now) for n in nodes_with(at)), now)
        if found:
            task_leases.begin(queue, found[0], chosen := nodes_with(found[1]), now)
            queue.reserved_at.pop(shape, None)
            self._claims[id].slots += width * shape.parts
            for node in chosen:
                self._free[node.name] -= width
        return bool(found)

    def _grant(self, id: str, goes_by_share: bool) -> bool:
        task_nodes = self._task_leases.nodes
        nodes = (
            name
            for name, task_node in task_nodes.items()
            if id in task_node.pending_reservations.values()
        )
        free = {node: self._free[node] for node in nodes if node not in self._reserved}
        offers = self._offers(id, free, 1, goes_by_share)
        if node := next(
            (node for offer in offers for node, slots in offer.items() if slots > 0), None
        ):
            task_node = task_nodes[node]
            number = next(
                number for number, job in task_node.pending_reservations.items() if job == id
            )
            task_node.reservations[number] = task_node.pending_reservations.pop(number)
            self._claims[id].slots += 1
            self._free[node] -= 1
        return bool(node)

    def _offers(
        self, id: str, free: dict[str, int], width: int, goes_by_share: bool
    ) -> list[dict[str, int]]:
        """List the slots that an account may take on each node.

        Those without batches come first.
        """
        offers = [{node: slots - self._rival.busy(node) for node, slots in free.items()}]
        if goes_by_share:
            # The inference jobs count as holding every slot that tasks do not hold.
            self._claims[BATCHES].slots = sum(max(0, slots) for slots in self._free.values())
            if not self._share.may_take(id, BATCHES, width, has_tenure=True):
                return []
            if self._share.may_take(id, BATCHES, width, has_tenure=False):
                offers.append(free)
        return offers

    def _admits(self, node: TaskNode, queue: ReadyQueue) -> bool:
        is_crowded = node.waiting(queue) >= MOST_WAITING * node.slots
        return node.name not in self._reserved and not (is_crowded or node.report.shortage)

    def _reserve_slots(self, now: float) -> None:
        nodes = self._task_leases.nodes
        for node in nodes.values():
            node.reserved_slots = min(node.slots - self._free[node.name], node.report.slots)
        self._rival.reserve_slots(
            {name: node.reserved_slots for name, node in nodes.items() if node.reserved_slots}, now
        )

    def _count_batches(self) -> None:
        if BATCHES in self._claims:
            self._claims[BATCHES].slots = sum(map(self._rival.busy, self._task_leases.nodes))


def _depth(queue: ReadyQueue) -> int:
    lineage = queue.graph.spec.lineage
    return lineage.depth if lineage else 0

"""Which node has which batch. This is not in the log: a new leader learns it from the nodes.

Each index of a running job that has no row is either in its backlog or leased to a node. A lease
ends when the node's report leaves its batch out, or the node falls silent; whatever of it still has
no row goes back. To preempt is to leave a batch out of the assignment and wait for that report, so
nothing that the node has finished is computed again.
"""

import heapq
import math
from collections.abc import Collection, Iterator, Mapping
from itertools import count

from msgspec.structs import replace

from shoal.actors.coordinator.graphs.slot_share import SlotDemand
from shoal.actors.coordinator.messages.batches import AssignmentVersion, Batch, BatchReport
from shoal.actors.coordinator.table import JobTable

from .backlog import Backlog
from .fair_queue import FairQueue
from .job import InferenceJob
from .nodes import BatchLease, BatchNode

# Work that each slot has in hand: enough to last through an election.
QUEUE_S = 2.0
LEAST_QUEUED, MOST_QUEUED = 2, 24
# The most batches for a slot, including those whose rows are being committed.
MOST_HELD = 64
# Long enough to hide the cost of a commit; short enough that an interruption loses little.
BATCH_S = 1.0
# Shorter when jobs compete, since large batches would make their rates uneven.
SHARED_BATCH_S = 0.4
LAST_BATCH_S = 0.1
FIRST_BATCH_SIZE = 4
# How long a preempted worker has to stop and commit its rows.
REVOKE_S = 3.0
# A batch is late once it has taken this long beyond twice what it would on an idle node.
LATE_S = 1.5


class BatchScheduler:
    def __init__(self, table: JobTable, version: AssignmentVersion, first_number: int) -> None:
        self.nodes: dict[str, BatchNode] = {}
        # The backlog of each running job.
        self.backlogs: dict[str, Backlog] = {}
        self.share = FairQueue()
        # Until the nodes have said what they hold, nothing is assigned.
        self.is_scheduling = False
        # The latest size for each model, short of a job's end.
        self.batch_sizes: dict[str, int] = {}
        self._table, self._version, self._numbers = table, version, count(first_number)
        self._changed: dict[str, None] = {}
        self._reserved_slots: Mapping[str, int] = {}
        self._revision = -1
        # The revision of each job for which room has been made.
        self._admitted = {id: (job.attempt, job.revision) for id, job in table.jobs.items()}

    def take_changed(self) -> list[BatchNode]:
        """Return the nodes whose assignments have changed since the last call."""
        changed, self._changed = self._changed, {}
        return [self.nodes[name] for name in changed if name in self.nodes]

    def sync_jobs(self, now: float) -> list[tuple[Backlog, int]]:
        """Catch up with the job table.

        Returns the jobs for which batches were preempted, with the count.
        """
        if self._revision == self._table.revision:
            return []
        self._revision, old = self._table.revision, self.backlogs
        self.backlogs = {
            job.id: old[job.id]
            if job.id in old and old[job.id].attempt == job.attempt
            else Backlog(job)
            for job in self._table.unfinished()
            if isinstance(job, InferenceJob) and job.state == "running"
        }
        for id in old.keys() - self.backlogs.keys():
            self.share.forget(id)
            self._admitted.pop(id, None)
        for node in self.nodes.values():
            self._revoke_unwanted(node, now)
        for backlog in self.backlogs.values():
            backlog.sync()
        preempted = [(backlog, self._admit(backlog, now)) for backlog in self.backlogs.values()]
        self._schedule(self.nodes.values(), now)
        return [(backlog, batches) for backlog, batches in preempted if batches]

    def on_report(self, report: BatchReport, now: float) -> BatchNode:
        """Take in a node's report, end the leases that it leaves out, and assign it more."""
        if report.version > self._version and report.version.term == self._version.term:
            # After a restart within a term, new versions must exceed those from before the restart.
            self._version = report.version
        node = self.nodes.get(report.node) or self._adopt(report, now)
        node.report, node.heard_at = report, now
        held = {progress.batch.number: progress.computed for progress in report.held}
        has_given_back = False
        for number, lease in list(node.leases.items()):
            if number in held:
                lease.computed = max(lease.computed, held[number])
            elif report.version >= lease.version:
                has_given_back |= not lease.backlog.size and lease.is_revoked
                self._end_lease(node, lease)
        self._revoke_unwanted(node, now)
        # What was revoked for an idle node must not return to this one.
        self._schedule(self.nodes.values() if has_given_back else [node], now)
        return node

    def tick(self, now: float, draining: Collection[str], absent: Collection[str]) -> list[str]:
        """Expire leases and assign batches.

        Returns the nodes that have fallen silent while they had work.
        """
        lost = []
        for node in list(self.nodes.values()):
            node.is_draining = node.name in draining
            is_silent = node.is_silent(now, node.name in absent)
            if is_silent:
                del self.nodes[node.name]
                if node.leases:
                    lost.append(node.name)
            for lease in list(node.leases.values()):
                is_overdue = lease.revoked_at is not None and now > lease.revoked_at + REVOKE_S
                if is_silent or is_overdue:
                    self._end_lease(node, lease)
                elif not node.slots:
                    self._revoke(node, lease, now)
        self._schedule(self.nodes.values(), now)
        self._use_idle_slots(now)
        return lost

    def claim(self) -> SlotDemand | None:
        """Return the demand for slots of all the inference jobs together, which competes with
        tasks.
        """
        nodes = [node for node in self.nodes.values() if node.offered]
        able = [
            backlog
            for backlog in self.backlogs.values()
            if backlog.job.missing.size and not all(node.blocker(backlog) for node in nodes)
        ]
        if not able:
            return None
        top = max(backlog.job.priority for backlog in able)
        weight = sum(backlog.job.weight for backlog in able if backlog.job.priority == top)
        return SlotDemand(weight, top, 0, all(len(node.due) >= node.slots for node in nodes))

    def busy(self, node: str) -> int:
        batch_node = self.nodes.get(node)
        return min(len(batch_node.due), batch_node.slots) if batch_node else 0

    def reserve_slots(self, reserved_slots: Mapping[str, int], now: float) -> None:
        """Record how many slots tasks have on each node.

        A node stops its surplus workers itself.
        """
        names = [
            n
            for n in {**self._reserved_slots, **reserved_slots}
            if self._reserved_slots.get(n) != reserved_slots.get(n)
        ]
        changed = [self.nodes[n] for n in names if n in self.nodes]
        self._reserved_slots = reserved_slots
        for node in changed:
            node.reserved_slots = reserved_slots.get(node.name, 0)
            for lease in () if node.slots else node.due:
                self._revoke(node, lease, now)
        if changed:
            self._schedule(changed, now)

    def _adopt(self, report: BatchReport, now: float) -> BatchNode:
        """Add a node, and keep what an earlier leader assigned to it, so that nothing is computed
        twice.
        """
        reserved_slots = self._reserved_slots.get(report.node, 0)
        node = self.nodes[report.node] = BatchNode(
            report, heard_at=now, reserved_slots=reserved_slots
        )
        self._mark_changed(node)
        for batch in (held.batch for held in report.held):
            backlog = self.backlogs.get(batch.job)
            if backlog and backlog.attempt == batch.attempt and backlog.remove(batch.span):
                node.add(BatchLease(batch, backlog, report.version))
        return node

    def _admit(self, backlog: Backlog, now: float) -> int:
        """Preempt batches for a job that is new or has changed, on as many nodes as it can fill."""
        job, revoked = backlog.job, 0
        version = job.attempt, job.revision
        if self._admitted.get(job.id) == version or not job.missing.size:
            return 0
        self._admitted[job.id] = version
        wanted = math.inf if job.is_open else job.missing.size / FIRST_BATCH_SIZE
        wanted -= sum(max(0, node.slots - len(node.due)) for node in self.nodes.values())
        for node in self.nodes.values():
            due = node.due
            if wanted > 0 and len(due) >= node.slots and not node.blocker(backlog):
                wanted -= node.slots
                for lease in (lease for lease in due if lease.backlog.job.priority <= job.priority):
                    self._revoke(node, lease, now)
                    if lease.backlog is not backlog:
                        revoked += 1
        self.share.forget(job.id)
        return revoked

    def _schedule(self, nodes: Collection[BatchNode], now: float) -> None:
        """Assign batches to the emptiest node first, so that a small job is spread out."""
        if not self.is_scheduling:
            return
        slots = sum(node.slots for node in self.nodes.values())
        turns = [
            (0.0, index, self._fill(node, slots, now))
            for index, node in enumerate(nodes)
            if node.slots
        ]
        while turns:
            _, position, filling = heapq.heappop(turns)
            if (level := next(filling, None)) is not None:
                heapq.heappush(turns, (level, position, filling))

    def _fill(self, node: BatchNode, all_slots: int, now: float) -> Iterator[float]:
        """Assign batches to a node until it has enough.

        Before each, yield how many it has per slot.
        """
        due, slots = node.due, node.slots
        queued, queued_s = len(due), sum(_seconds(lease, node) for lease in due)
        while len(node.leases) < MOST_HELD * slots and (
            queued < LEAST_QUEUED * slots
            or (queued < MOST_QUEUED * slots and queued_s < QUEUE_S * slots)
        ):
            yield queued / slots
            if not (ready := [b for b in self.backlogs.values() if b.size and node.may_take(b)]):
                break
            backlog, turn = self.share.choose(ready, all_slots, node)
            size = self._batch_size(backlog, node, turn, all_slots)
            if batch := backlog.take(node.name, size, next(self._numbers)):
                lease = self._lease(node, backlog, batch, now)
                lease.price = self.share.price(backlog, node.name)
                self.share.charge(backlog, lease.price * batch.count, node)
                queued, queued_s = queued + 1, queued_s + _seconds(lease, node)
        for lease in node.due[:slots]:
            if lease.started_at is None:
                lease.started_at = now

    def _batch_size(self, backlog: Backlog, to: BatchNode, turn: float | None, slots: int) -> int:
        job, cost = backlog.job, backlog.cost
        seconds = SHARED_BATCH_S if turn else BATCH_S
        # Among other jobs, a batch of unknown cost could hold them up for seconds.
        first = 1 if turn else FIRST_BATCH_SIZE
        natural = seconds / cost.on(to.name) if cost.is_known else first
        size = self._table.batch_size(job) or max(1, round(min(natural, turn or natural)))
        self.batch_sizes[job.spec.model] = min(size, job.pages[0].count)
        # Batches shrink towards the end, so that the workers finish together.
        least = LAST_BATCH_S / cost.on(to.name) if cost.is_known else 1
        return size if job.is_open else min(size, math.ceil(max(backlog.size / 3 / slots, least)))

    def _use_idle_slots(self, now: float) -> None:
        """With nothing left to assign, give an idle slot a queued batch or a late one's copy."""
        idle = [s for s in self.nodes.values() for _ in range(s.slots - len(s.due))]
        for node in self.nodes.values() if idle and self.is_scheduling else ():
            late = (lease for lease in node.leases.values() if lease.running_s(now) > LATE_S)
            queued = node.due[node.slots :][::-1]
            for lease in [
                *(lease for lease in late if not (lease.speculative_copy or lease.is_revoked)),
                *queued,
            ]:
                helpers = (
                    batch_node
                    for batch_node in idle
                    if batch_node is not node and not batch_node.blocker(lease.backlog)
                )
                if not (helper := next(helpers, None)):
                    continue
                usual_s = lease.batch.count * lease.backlog.cost.on(helper.name)
                if lease.started_at is None:
                    self._revoke(node, lease, now)
                elif not lease.speculative_copy and lease.running_s(now) > LATE_S + 2 * usual_s:
                    batch = replace(lease.batch, number=next(self._numbers))
                    lease.speculative_copy = self._lease(helper, lease.backlog, batch, now)
                    lease.speculative_copy.speculative_copy = lease
                else:
                    continue
                idle.remove(helper)

    def _lease(self, node: BatchNode, backlog: Backlog, batch: Batch, now: float) -> BatchLease:
        node.expect_reports(now)
        self._mark_changed(node)
        lease = BatchLease(batch, backlog, node.version)
        node.add(lease)
        return lease

    def _revoke_unwanted(self, node: BatchNode, now: float) -> None:
        for lease in node.due:
            is_running = self.backlogs.get(lease.batch.job) is lease.backlog
            if not (is_running and lease.backlog.job.missing.within(lease.batch.span)):
                self._revoke(node, lease, now)

    def _revoke(self, node: BatchNode, lease: BatchLease, now: float) -> None:
        if lease.left:
            self._refund(node, lease, lease.left)
            lease.revoked_at = now
            self._mark_changed(node)

    def _end_lease(self, node: BatchNode, lease: BatchLease) -> None:
        del node.leases[lease.batch.number]
        if lease.speculative_copy:
            lease.speculative_copy.speculative_copy = None
        else:
            self._refund(node, lease, lease.backlog.give_back(lease.batch.span))

    def _refund(self, node: BatchNode, lease: BatchLease, inputs: int) -> None:
        if inputs and lease.price and self.backlogs.get(lease.batch.job) is lease.backlog:
            self.share.charge(lease.backlog, -inputs * lease.price, node)
        lease.price = 0

    def _mark_changed(self, node: BatchNode) -> None:
        node.version = self._version = replace(self._version, sequence=self._version.sequence + 1)
        self._changed[node.name] = None


def _seconds(lease: BatchLease, node: BatchNode) -> float:
    cost = lease.backlog.cost
    return lease.left * cost.on(node.name) if cost.is_known else QUEUE_S / 4

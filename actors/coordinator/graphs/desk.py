"""The coordinator's requests that are about tasks."""

from contextlib import suppress

from ....bus import Address, Done, NoReply, Refused, handles
from ...tasks.messages import (
    MAX_GRAPH_BYTES,
    MAX_TASKS,
    TASKMASTER,
    AddTasks,
    BindInputs,
    CommitTasks,
    GraphInputs,
    ListGraphInputs,
    ListTasks,
    PeekTask,
    Printed,
    TaskOrders,
    TaskReport,
    TaskStatuses,
    TaskWaits,
)
from ..actor import Coordinator
from ..base import BaseJob
from ..messages import JobStatus, lacks
from .graph import INPUTS_PER_ENTRY, Graph
from .status import list_tasks

RELAY_S = 2.0


class TaskCoordinator(Coordinator):
    @handles(BindInputs)
    async def _bind(self, request: BindInputs) -> Done:
        graph = _with_tasks(await self._known_job(request.entry.job))
        self._board.fed_at[graph.id] = self.ctx.now()
        await self._replica.record(request.entry)
        return Done()

    @handles(AddTasks)
    async def _add_tasks(self, request: AddTasks) -> JobStatus:
        graph, page = _with_tasks(await self._known_job(request.entry.job)), request.entry
        self._board.fed_at[graph.id] = self.ctx.now()
        await self._replica.record(page)
        if graph.total < page.after + len(page.tasks):
            raise Refused(
                f"a graph has up to {MAX_TASKS:,} tasks in {MAX_GRAPH_BYTES >> 20} MiB, "
                "and each needs only those before it"
            )
        return self._status(graph)

    @handles(TaskReport)
    def _on_task_report(self, report: TaskReport) -> TaskOrders:
        self._require_lead()
        now = self.ctx.now()
        if bench := self._overseer.roster.benches.get(report.node):
            for job in bench.loans.values():
                self._board.measure_loan(job, now - bench.heard_at, now)
        return self._overseer.hear(report)

    @handles(CommitTasks)
    async def _commit_tasks(self, request: CommitTasks) -> Done:
        # Before they are recorded, so that what follows them is placed by these estimates.
        roster = self._overseer.roster
        ends = [(it, roster.stints.get(it.run.number)) for it in request.entry.ends]
        for end, stint in ends:
            if stint and not end.ending.error:
                roster.estimates.add(stint.task.spec, end.ending.seconds)
        await self._replica.record(request.entry)
        for end, stint in ends:
            if stint:
                self._board.measure_task(
                    end.run.job, stint.task.spec.cores, end.ending, self.ctx.now()
                )
        return Done()

    @handles(ListTasks)
    async def _list_tasks(self, request: ListTasks) -> TaskStatuses:
        graph = _with_tasks(await self._current_job(request.job))
        return list_tasks(graph, self._overseer.roster, request)

    @handles(ListGraphInputs)
    async def _list_inputs(self, request: ListGraphInputs) -> GraphInputs:
        graph, start = _with_tasks(await self._current_job(request.job)), request.start
        return GraphInputs(tuple(graph.inputs[start : start + INPUTS_PER_ENTRY]))

    @handles(PeekTask)
    async def _peek(self, request: PeekTask) -> Printed:
        with suppress(NoReply):
            return await self.ctx.ask(Address(request.node, TASKMASTER), request, RELAY_S)
        return Printed(None)

    @handles(TaskWaits)
    async def _relay_wait(self, request: TaskWaits) -> Done:
        self._require_lead()
        while True:
            with suppress(NoReply):
                return await self.ctx.ask(Address(request.node, TASKMASTER), request, RELAY_S)
            self._require_lead()
            if request.node not in self._overseer.roster.benches:
                return Done()


def _with_tasks(job: BaseJob) -> Graph:
    if not isinstance(job, Graph):
        raise Refused(lacks(job.spec.kind, job.name, job.id, "tasks"))
    return job

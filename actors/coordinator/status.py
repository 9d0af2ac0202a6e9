"""How jobs are doing, and what they wait on: the log's facts with one reign's measurements."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import islice

from .backlog import Backlog
from .foreman import Foreman
from .jobs import Job
from .messages import Figures, JobRows, JobStatus, ModelFigures
from .pace import WINDOW_S, History, Pace
from .table import JobTable

# A client that adds pages speaks several times in this long.
UNFED_S = 2.5
# Of each, so that an answer fits a message.
SHOWN_NODES = 10
SHOWN_JOBS = 50
SHOWN_MODELS = 100


class Scoreboard:
    def __init__(self, table: JobTable, foreman: Foreman, now: float) -> None:
        self._table, self._foreman, self._began = table, foreman, now
        self._dispatch = foreman.dispatch
        self._jobs: defaultdict[str, Pace] = defaultdict(Pace)
        self._models: defaultdict[str, Pace] = defaultdict(Pace)
        self._all, self._history = Pace(), History()
        self.fed_at: dict[str, float] = {}

    def measure(self, node: str, job: Job, rows: JobRows, new: int, now: float) -> None:
        timing = rows.timing
        count, seconds = timing.count + timing.failed, timing.sum_s + timing.failed_s
        if not count:
            return
        if backlog := self._dispatch.backlogs.get(job.id):
            backlog.cost.add(node, count, seconds)
        for pace in (self._jobs[job.id], self._models[job.spec.model], self._all):
            pace.add(new, seconds, now)
        self._history.add(new, now)

    def forget(self, job: str) -> None:
        self._jobs.pop(job, None)
        self.fed_at.pop(job, None)

    def status(self, job: Job, now: float) -> JobStatus:
        pace, backlog = self._jobs.get(job.id) or Pace(), self._dispatch.backlogs.get(job.id)
        unfed_s = now - self.fed_at.get(job.id, self._began) if job.is_open else None
        obstacles, is_at_work = self._at_the_nodes(backlog) if backlog else ({}, False)
        waiting_on = "`shoal job resume`" if job.state == "paused" else None
        if backlog and unfed_s and unfed_s > UNFED_S:
            waiting_on = "the rest of its inputs: the submit was cut short, so run it again"
        elif backlog and not is_at_work:
            waiting_on = self._cause(backlog, obstacles)
        return JobStatus(
            id=job.id,
            name=job.name,
            kind=job.spec.kind,
            model=job.spec.model,
            state="queued" if backlog and not (is_at_work or job.done) else job.state,
            total=job.total,
            done=job.done,
            failed=job.failures.size,
            rate=pace.rate,
            recent_rate=pace.recent_rate(now),
            share=pace.recent_seconds(now) / (self._all.recent_seconds(now) or 1),
            error=job.stopped.error if job.stopped else None,
            attempt=job.attempt,
            weight=job.weight,
            priority=job.priority,
            batch_size=self._table.batch_size(job),
            submitted_at=job.spec.submitted_at,
            waiting_on=waiting_on,
            obstacles=dict(islice(obstacles.items(), SHOWN_NODES)),
            remarks=dict(islice(job.remarks.items(), SHOWN_NODES)),
            origin=job.spec.origin,
            unfed_s=unfed_s,
        )

    def figures(self, now: float) -> Figures:
        models = (
            ModelFigures(
                model=model,
                count=tally.count,
                recent_rate=self._models[model].recent_count(now) / self._window_s(now),
                batch_size=tally.batch_size or self._dispatch.batch_sizes.get(model),
                is_tuned=bool(tally.batch_size),
                timing=tally.timing,
            )
            for model, tally in list(self._table.models.items())[-SHOWN_MODELS:]
        )
        unfinished = (self.status(j, now) for j in self._table.jobs.values() if not j.has_ended)
        history = self._history.whole_seconds(now)
        return Figures(tuple(models), history, tuple(islice(unfinished, SHOWN_JOBS)))

    def _window_s(self, now: float) -> float:
        return min(WINDOW_S, max(1.0, now - self._began))

    def _at_the_nodes(self, backlog: Backlog) -> tuple[dict[str, str], bool]:
        obstacles, is_at_work = {}, False
        for name, station in self._dispatch.stations.items():
            if obstacle := station.obstacle(backlog):
                obstacles[name] = obstacle.reason
            elif not is_at_work:
                is_at_work = any(lease.backlog is backlog for lease in station.leases.values())
        return obstacles, is_at_work

    def _cause(self, backlog: Backlog, obstacles: dict[str, str]) -> str | None:
        job, dispatch = backlog.job, self._dispatch
        at_work = {name for name, station in dispatch.stations.items() if station.slots}
        if not dispatch.is_dealing:
            return None
        if not at_work:
            if names := _listed(member.name for member in self._foreman.members):
                return f"a node with workers: {names} are down or draining"
            return "a node with workers: every node has 0; see `shoal node start --workers`"
        if not job.missing.size:
            return "its inputs, which are being listed or uploaded"
        if at_work <= obstacles.keys():
            reason = next(iter(obstacles.values()))
            names = _listed(name for name, other in obstacles.items() if other == reason)
            return f"a node that can run it; {names}: {reason}"
        ahead = (b.job for b in dispatch.backlogs.values() if b.job.priority > job.priority)
        if names := _listed(other.name for other in ahead if other.missing.size):
            return f"jobs of higher priority: {names}"
        return "its turn"


def _listed(names: Iterable[str]) -> str:
    shown = list(islice(names, 4))
    return ", ".join(shown[:3]) + ", ..." * (len(shown) > 3)

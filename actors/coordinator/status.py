"""How jobs are doing: the facts in the log, together with what this leader has measured."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import islice

from .job import BaseJob
from .liveness import NodeSync
from .messages.jobs import JobStatus
from .messages.stats import ModelCounters, Stats
from .table import JobTable
from .throughput import WINDOW_S, RateHistory, RateMeter

# A client that is adding pages sends several messages in this long.
UNFED_S = 2.5
# The most that are listed, so that a reply fits a message.
SHOWN_NODES = 10
SHOWN_JOBS = 50
SHOWN_MODELS = 100


@dataclass(frozen=True)
class Activity:
    """The part of a job's status that only its own scheduler knows."""

    is_at_work: bool = False
    waiting_on: str | None = None
    # By node: why it takes none of the job.
    blockers: Mapping[str, str] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    # Replaces the measured rate.
    rate: float | None = None
    # Whether running the same command again completes a submit that was cut short.
    can_resume_submit: bool = False


class JobMeters:
    """The throughput of jobs and models during one leader term."""

    def __init__(self, table: JobTable, now: float) -> None:
        self._table, self._began = table, now
        self.jobs: defaultdict[str, RateMeter] = defaultdict(RateMeter)
        self._models: defaultdict[str, RateMeter] = defaultdict(RateMeter)
        self._all, self._history = RateMeter(), RateHistory()
        # By job: when its client last added to it.
        self.fed_at: dict[str, float] = {}

    def add_rows(self, job: BaseJob, count: int, seconds: float, now: float) -> None:
        self.add_work(job.id, count, seconds, now)
        self._models[job.spec.model].add(count, seconds, now)
        self._history.add(count, now)

    def add_work(self, job: str, count: int, seconds: float, now: float) -> None:
        """Record that a job finished `count` units of work, and used `seconds` of slot time."""
        self.jobs[job].add(count, seconds, now)
        self._all.add(0, seconds, now)

    def forget_removed_jobs(self) -> None:
        for by_job in (self.jobs, self.fed_at):
            for job in [job for job in by_job if job not in self._table.jobs]:
                del by_job[job]

    def status(self, job: BaseJob, activity: Activity, now: float) -> JobStatus:
        meter, waiting_on = self.jobs.get(job.id) or RateMeter(), activity.waiting_on
        unfed_s = now - self.fed_at.get(job.id, self._began) if job.is_open else None
        if job.state == "paused":
            waiting_on = "`shoal job resume`"
        elif job.state == "running" and unfed_s and unfed_s > UNFED_S:
            advice = "run it again" if activity.can_resume_submit else "cancel the job"
            waiting_on = f"the rest of its inputs: the submit was cut short, so {advice}"
        is_queued = job.state == "running" and not (activity.is_at_work or job.done)
        return JobStatus(
            id=job.id,
            name=job.name,
            kind=job.spec.kind,
            model=job.spec.model,
            state="queued" if is_queued else job.state,
            total=job.total,
            done=job.done,
            failed=job.failed,
            rate=meter.rate if activity.rate is None else activity.rate,
            recent_rate=meter.recent_rate(now) if activity.rate is None else activity.rate,
            share=meter.recent_seconds(now) / (self._all.recent_seconds(now) or 1),
            error=job.error,
            attempt=job.attempt,
            weight=job.weight,
            priority=job.priority,
            batch_size=self._table.batch_size(job),
            submitted_at=job.spec.submitted_at,
            waiting_on=waiting_on,
            blockers=dict(islice(activity.blockers.items(), SHOWN_NODES)),
            remarks=_some_of_each(job.remarks),
            origin=job.spec.origin,
            unfed_s=unfed_s,
            parent=job.spec.lineage.job if job.spec.lineage else None,
            notes=activity.notes,
            resumed=job.resumed,
            duplicates=job.shared,
        )

    def stats(
        self, unfinished: Iterable[JobStatus], batch_sizes: Mapping[str, int], now: float
    ) -> Stats:
        """`batch_sizes` has the size of each model's latest batch."""
        window_s = min(WINDOW_S, max(1.0, now - self._began))
        models = (
            ModelCounters(
                model=model,
                count=totals.count,
                recent_rate=self._models[model].recent_count(now) / window_s,
                batch_size=totals.batch_size or batch_sizes.get(model),
                is_tuned=bool(totals.batch_size),
                timing=totals.timing,
            )
            for model, totals in list(self._table.models.items())[-SHOWN_MODELS:]
        )
        history = self._history.whole_seconds(now)
        return Stats(tuple(models), history, tuple(islice(unfinished, SHOWN_JOBS)))


def lack_of_nodes(node_sync: NodeSync) -> str:
    if names := few_names(member.name for member in node_sync.members if not member.is_pilot):
        return f"a node with workers: {names} are down or draining"
    return "a node with workers: every node has 0; see `shoal node start` or `shoal pilot add`"


def few_names(names: Iterable[str]) -> str:
    shown = list(islice(names, 4))
    return ", ".join(shown[:3]) + (", ..." if len(shown) > 3 else "")


def _some_of_each(remarks: Mapping[str, str]) -> dict[str, str]:
    """Choose the nodes to show so that a rare remark is not crowded out by a common one."""
    seen: Counter[str] = Counter()
    rank = {}
    for node, remark in remarks.items():
        seen[remark] += 1
        rank[node] = seen[remark]
    return {node: remarks[node] for node in sorted(rank, key=rank.__getitem__)[:SHOWN_NODES]}

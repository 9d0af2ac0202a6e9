"""How many slots the jobs could use, for whoever can get more. Pure."""

import math
from collections import Counter
from collections.abc import Iterable
from itertools import islice

from .backlog import Backlog
from .graphs.agenda import Shape
from .graphs.roster import TaskRoster
from .messages import Need

# A slot is worth getting for this much of an inference job's work.
WORTH_S = 20.0
MOST_NEEDS, MOST_JOBS = 1000, 2000


def needs_of(backlogs: Iterable[Backlog], roster: TaskRoster, now: float) -> tuple[Need, ...]:
    """With what is running."""
    work_s = sum(backlog.job.missing.size * backlog.cost.on() for backlog in backlogs)
    counts = Counter({Shape(1): math.ceil(work_s / WORTH_S)})
    counts.update(Shape(stint.cores) for stint in roster.stints.values() if stint.cores)
    for agenda in islice(
        (it for it in roster.agendas.values() if not it.graph.is_paused), MOST_JOBS
    ):
        counts.update({shape: agenda.count(shape) for shape in agenda.shapes(now)})
    return tuple(Need(*shape, count) for shape, count in (+counts).most_common(MOST_NEEDS))

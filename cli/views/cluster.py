"""Nodes and clusters, formatted for the terminal. All of it fits 80 columns."""

import textwrap
import time
from collections import Counter
from itertools import groupby

from rich.console import Group, OverflowMethod, RenderableType
from rich.constrain import Constrain
from rich.table import Column, Table
from rich.text import Text

from shoal.client import Diagnosis, NodeInfo, NodeReport, Overview, Recovery

from .fed import curve_lines
from .job import work_lines
from .pilot import pilot_lines
from .results import counted, fact_table, plain_table
from .store import store_lines
from .terminal import plain

SHOWN_EVENTS = 10
LEAST_EVENTS = 4
# Lines that the jobs leave for the nodes and events.
LEAST_REST = 11
LOAD_BAR_CELLS = 8

_STYLES = {
    "alive": "green",
    "suspect": "yellow",
    "draining": "cyan",
    "dead": "red",
    "left": "dim",
    "leader": "bold",
    "voter": "",
    "member": "dim",
    "guest": "dim",
    "site": "dim",
    "ok": "green",
    "warning": "yellow",
    "failure": "bold red",
}


def node_table(nodes: list[NodeInfo], width: int | None = None) -> Table:
    """Make a table of nodes.

    With a `width`, long names are cut so that each node takes one line.
    """
    is_brief, spare = width is not None, max(0, (width or 0) - 80) // 2
    overflow: OverflowMethod = "ellipsis" if is_brief else "fold"
    table = plain_table(
        Column(
            "node", overflow=overflow, no_wrap=is_brief, max_width=14 + spare if is_brief else None
        ),
        Column(
            "address",
            overflow=overflow,
            no_wrap=is_brief,
            max_width=21 + spare if is_brief else None,
        ),
        Column("state", no_wrap=True),
        Column("role", no_wrap=True),
        Column("slots", justify="right", no_wrap=True),
        Column("load", no_wrap=True) if is_brief else Column("pid", justify="right", no_wrap=True),
    )
    for node in nodes:
        last = _load(node.load) if is_brief else plain(str(node.pid or ""))
        where = plain(node.address or "")
        role = _word("site" if node.is_site else node.role)
        table.add_row(plain(node.name), where, _word(node.state), role, str(node.slots), last)
    return table


def dashboard(overview: Overview, width: int, height: int | None = None) -> RenderableType:
    states = ", ".join(
        f"{n} {state}" for state, n in Counter(n.state for n in overview.nodes).items()
    )
    lines = [_line(f"Shoal: {counted(len(overview.nodes), 'node')} ({states})", "bold")]
    if overview.problem:
        cause = overview.problem.partition("\n")[0]
        lines += (
            _line(part, "red") for part in textwrap.wrap(cause[:1].upper() + cause[1:], width)
        )
    else:
        safety = f"The cluster keeps working if any {counted(overview.tolerance, 'node')} fail"
        safety += "s" if overview.tolerance == 1 else ""
        if not overview.tolerance:
            safety = "One more failure could stop the cluster"
        style = "green" if overview.tolerance else "yellow"
        lines.append(_line(f"{overview.leader} is the leader. {safety}.", style))
    if overview.store:
        lines += (_line(*line) for line in store_lines(overview.store))
    lines += (_line(*line) for line in pilot_lines(overview.pilots))
    curves = {training.job: [*curve_lines(training, width)] for training in overview.trainings}
    if work := work_lines(overview, width, height and height - len(lines) - LEAST_REST, curves):
        lines += (_line(""), *work)
    nodes, shown_events = overview.nodes, SHOWN_EVENTS
    more: list[Text] = []
    if height:
        # Two blank lines, the table's head and the events' heading.
        room = height - len(lines) - 5
        least_events = 2 if work else LEAST_EVENTS
        if len(nodes) > room - least_events:
            nodes = sorted(nodes, key=_display_order)[: max(1, room - least_events - 1)]
            more = [_line(f"and {len(overview.nodes) - len(nodes)} more", "dim")]
        shown_events = max(1, room - len(nodes) - len(more))
    events = [
        _line(f"{time.strftime('%H:%M:%S', time.localtime(event.time))}  {event.text}")
        for event in overview.events[-shown_events:]
    ]
    heading = _line(f"Recent events on {overview.via}", "bold")
    return Constrain(
        Group(*lines, "", node_table(nodes, width), *more, "", heading, *events), width
    )


def node_report(node: NodeReport) -> RenderableType:
    dropped = ", ".join(f"{count:,} {reason}" for reason, count in node.dropped.items())
    rate = f"{node.false_positive_rate:.2%} of probes ({node.false_suspicions:,})"
    facts = {
        "Node": f"{node.name}, {node.state}, {'site' if node.is_site else node.role}",
        "Id": node.id or "",
        "Address": node.address or "none: a guest only dials out",
        "Process": f"pid {node.pid}, Shoal {node.version}, up {node.uptime_s:,.0f} s, "
        f"{node.memory_bytes / 1e6:,.0f} MB",
        "Data": f"{node.data_dir}, {node.disk_free_bytes / 1e9:,.1f} GB free",
        "Slots": f"{node.slots}; the machine's load is {node.load or 0:.2f} a core",
    }
    if node.role != "guest":
        facts |= {
            "Log": f"epoch {node.epoch}, term {node.term}, {node.committed:,} committed, "
            f"snapshot at {node.snapshot:,}",
            "Gossip": f"{node.gossip_bytes_per_s:,.0f} bytes/s sent, "
            f"and {node.sync_bytes_per_s:,.0f} in full syncs",
            "Probes": f"{node.probes_sent:,} sent, {node.probes_missed:,} missed",
            "False positives": f"{rate}; {counted(node.false_deaths, 'false death')}",
        }
    return fact_table(facts | {"Dropped": dropped or "nothing"})


def recovery_warning(plan: Recovery) -> RenderableType:
    lines = [
        f"The cluster will carry on from the log of {plan.survivor}, "
        f"which reaches entry {plan.entries:,}."
        if plan.entries
        else f"No node that answers has a log, so {plan.survivor} will start an empty one.",
        "Whatever was committed without it is lost, even if it was acknowledged.",
    ]
    if plan.is_damaged and plan.is_snapshot_whole and not plan.lost_entries:
        lines.append("That log is damaged, but all that it held can be restored.")
    elif plan.is_damaged:
        lines.append(f"That log is damaged. Later entries that are lost: {plan.lost_entries:,}.")
    if not plan.is_snapshot_whole:
        lines.append("Part of its snapshot is lost, so older files, jobs or settings may be gone.")
    if plan.followers:
        lines.append(f"These drop their logs and follow it: {', '.join(plan.followers)}.")
    if plan.missing:
        lines.append(
            f"These are refused if they return with their logs: {', '.join(plan.missing)}."
        )
        lines.append("Make sure that they are stopped: cut off together, they would carry on too.")
    return Group(*(plain(line, "yellow") for line in lines))


def diagnosis_report(diagnosis: Diagnosis) -> RenderableType:
    table = Table.grid(
        Column(no_wrap=True), Column(no_wrap=True), Column(overflow="fold"), padding=(0, 2)
    )
    for check in diagnosis.checks:
        table.add_row(_word(check.status), check.topic, plain(check.detail.replace("\n", " ")))
    parts: list[RenderableType] = [table]
    if diagnosis.ports:
        ports = {f"  {host}": _spans(numbers) for host, numbers in diagnosis.ports.items()}
        parts += "", "TCP ports that the nodes and their clients must reach:", fact_table(ports)
    if diagnosis.tolerance is not None:
        parts += (
            "",
            plain(f"The cluster can take {counted(diagnosis.tolerance, 'failure')} now.", "bold"),
        )
    return Group(*parts)


def _line(text: str, style: str = "") -> Text:
    line = plain(text, style)
    line.no_wrap, line.overflow = True, "ellipsis"
    return line


def _word(word: str) -> Text:
    return plain(word, _STYLES[word])


def _load(load: float | None) -> Text:
    if load is None:
        return Text()
    filled = round(min(load, 1) * LOAD_BAR_CELLS)
    bar = (
        ("█" * filled, "yellow" if load > 1 else "green"),
        ("·" * (LOAD_BAR_CELLS - filled), "dim"),
    )
    return Text.assemble(*bar, f" {load:4.0%}")


def _display_order(node: NodeInfo) -> tuple[bool, bool, bool]:
    return node.role != "leader", node.state in ("alive", "left"), node.role != "voter"


def _spans(numbers: list[int]) -> str:
    runs = ([n for _, n in run] for _, run in groupby(enumerate(numbers), lambda at: at[1] - at[0]))
    return ", ".join(f"{run[0]}-{run[-1]}" for run in runs)

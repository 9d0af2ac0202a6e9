"""`Cluster.pilots`: every `shoal pilot` command."""

import secrets
import time
from collections.abc import Callable
from dataclasses import replace as changed
from typing import Any

from msgspec.structs import replace

from shoal.actors.deployment.config import HostPort
from shoal.actors.deployment.folders import ClusterFolder, DataFolder
from shoal.actors.membership.messages import Member
from shoal.actors.pilots.messages import (
    PILOT_AUTOSCALER,
    SUBMIT_AGENT,
    AddPilot,
    CheckBackend,
    PilotSpec,
    PilotStatus,
    ReadAllocationLog,
    ReadPilot,
    SetPilotState,
    number_of,
)
from shoal.bus import NoReply, Refused
from shoal.client.admin.nodes import find_member
from shoal.client.errors import ShoalError, UsageError, public_errors
from shoal.client.transport.connection import Connect, Connection

from .options import PilotOptions, spec_of
from .results import PilotInfo, pilot_info, statuses

POLL_S = 0.2
# For `add` to hear whether its first allocation was taken.
FIRST_SUBMIT_S = 10.0
MOST_ASKED = 16

# An id, or what another method returned.
Pilot = str | PilotInfo


class Pilots:
    def __init__(
        self,
        connect: Connect,
        folder: Callable[[], ClusterFolder],
        on_note: Callable[[str], None],
    ) -> None:
        self._connect, self._folder, self._on_note = connect, folder, on_note

    def add(self, backend: str, *, via: str | None = None, **options: Any) -> PilotInfo:
        """Add a pilot. `PilotOptions` lists the other keyword arguments."""
        spec = spec_of(backend, PilotOptions(**options))
        with self._connect() as connection:
            view = connection.survey()
            members = [find_member(connection, view, via)] if via else list(view.members)
            spec = replace(spec, via=_submitters(connection, spec, members))
            own = (member for member in view.members if not member.is_guest)
            if spec.backend != "local" and all(
                HostPort(member.host, 0).is_loopback for member in own
            ):
                self._on_note(
                    "The cluster listens only on loopback, which no other machine can reach."
                )
            id = connection.ask_leader(PILOT_AUTOSCALER, AddPilot(secrets.randbits(63), spec)).id
            status, deadline = _status(connection, id), time.monotonic() + FIRST_SUBMIT_S
            while (
                not (spec.follows_backlog or _is_answered(status)) and time.monotonic() < deadline
            ):
                time.sleep(POLL_S)
                status = _status(connection, id)
            return pilot_info(status)

    def script(self, backend: str, **options: Any) -> str:
        """Return what `add` would submit. This needs neither a cluster nor the scheduler."""
        from shoal.actors.pilots.api import (
            SCRIPT,
            SubmissionRecord,
            backend_for,
            run_folder,
            script_for,
        )

        spec, tag = spec_of(backend, PilotOptions(**options)), "shoal-ALLOCATION"
        folder = run_folder(spec, DataFolder(self._folder().path / "data" / "NODE").pilots, tag)
        with public_errors():
            outer = backend_for(spec).describe(
                SubmissionRecord(tag, "", spec, "".join(spec.hosts[:1]), folder, 0)
            )
        return f"{outer}\n# {SCRIPT}, which each node runs:\n{script_for(spec)}"

    def ls(self) -> list[PilotInfo]:
        """List the pilots, oldest first."""
        with self._connect() as connection:
            return [*map(pilot_info, statuses(connection))]

    def show(self, pilot: Pilot) -> PilotInfo:
        with self._connect() as connection:
            return pilot_info(_status(connection, pilot))

    def rm(self, pilot: Pilot, *, now: bool = False, wait: bool = True) -> PilotInfo:
        """Remove a pilot, after its running work unless `now`.

        With `wait`, return once it has gone.
        """
        with self._connect() as connection:
            status = _status(connection, pilot)
            id = status.pilot.id
            connection.ask_leader(PILOT_AUTOSCALER, SetPilotState(id, "quit" if now else "drain"))
            told, began = set[str](), time.monotonic()
            while later := _status_if_any(connection, id):
                if not wait:
                    return pilot_info(later)
                is_busy = any(report.usage.is_holding for report in later.reports)
                delay = later.problem or ("its running work; --now would not" if is_busy else "")
                if delay and delay not in told and time.monotonic() > began + 2:
                    told.add(delay)
                    self._on_note(f"Removing {id} waits on: {delay}")
                time.sleep(POLL_S)
        gone = changed(pilot_info(status), state="removed", allocations=[], time_left_s=None)
        return changed(gone, free_cores=0, total_cores=0)

    def resume(self, pilot: Pilot) -> PilotInfo:
        """Make a paused pilot try again."""
        with self._connect() as connection:
            id = _status(connection, pilot).pilot.id
            connection.ask_leader(PILOT_AUTOSCALER, SetPilotState(id, "stay"))
            return pilot_info(_status(connection, id))

    def logs(self, pilot: Pilot) -> dict[str, str]:
        """Return the end of each allocation's output, by name.

        `pilot` may also name one allocation.
        """
        with self._connect() as connection:
            id, _, number = _text(pilot).partition("-")
            allocations = _status(connection, id).pilot.allocations
            if number:
                allocations = tuple(
                    allocation for allocation in allocations if allocation.name == f"{id}-{number}"
                )
                if not allocations:
                    raise ShoalError(
                        f"{id} has no allocation {id}-{number[:20]}.\nSee `shoal pilot ls`."
                    )
            connection.survey()
            return {
                allocation.name: _log(connection, allocation.via, allocation.tag)
                for allocation in allocations
            }


def _submitters(connection: Connection, spec: PilotSpec, members: list[Member]) -> tuple[str, ...]:
    """Find a node that can submit the pilot, preferably here, and the other nodes on its host."""
    here = {
        n for n, data in connection.folder.data_folders(connection.config).items() if data.is_held()
    }
    eligible = [member for member in members if member.state == "alive" and not member.is_guest]
    eligible.sort(key=lambda member: (member.name not in here, member.name))
    if (
        (spec.backend in ("local", "ssh") or spec.login)
        and len(eligible) > 1
        and eligible[0].name in here
    ):
        eligible = [member for member in eligible if member.name in here]
    refusals = []
    for host in list(dict.fromkeys(member.host for member in eligible))[:MOST_ASKED]:
        names = tuple(member.name for member in eligible if member.host == host)
        try:
            connection.ask(names[0], SUBMIT_AGENT, CheckBackend(spec), connection.timeout_s)
        except (Refused, NoReply) as error:
            refusals.append((" on its PATH" in str(error), f"{names[0]}: {error}"))
        else:
            return names[:MOST_ASKED]
    if not refusals:
        raise ShoalError("a pilot is submitted by a running node that is not a guest")
    is_lacking, refusal = min(refusals, key=lambda item: item[0])
    advice = (
        "\nStart a node where the scheduler's commands work, or see --dry-run."
        if is_lacking
        else ""
    )
    raise ShoalError(f"cannot submit to {spec.backend} from {refusal}{advice}")


def _is_answered(status: PilotStatus) -> bool:
    return bool(status.problem) or any(
        allocation.phase != "requested" for allocation in status.pilot.allocations
    )


def _text(pilot: Pilot) -> str:
    text = pilot.id if isinstance(pilot, PilotInfo) else str(pilot).strip().lower()
    return f"p{text}" if text[:1].isdecimal() else text


def _status_if_any(connection: Connection, id: str) -> PilotStatus | None:
    status = connection.ask_leader(PILOT_AUTOSCALER, ReadPilot(number_of(id))).status
    return status if status and status.pilot.id == id else None


def _status(connection: Connection, pilot: Pilot) -> PilotStatus:
    id = _text(pilot)
    if not (id[:1] == "p" and id[1:].isdecimal() and len(id) < 12):
        raise UsageError(f"{id[:80]!r} is not a pilot's id, such as p1")
    if status := _status_if_any(connection, id):
        return status
    ids = [status.pilot.id for status in statuses(connection)]
    raise ShoalError(
        f"there is no pilot {id}" + (f"; there is {', '.join(ids[:10])}" if ids else "")
    )


def _log(connection: Connection, node: str, tag: str) -> str:
    try:
        return connection.ask(node, SUBMIT_AGENT, ReadAllocationLog(tag), connection.timeout_s).text
    except (Refused, NoReply) as error:
        return f"[shoal: this log cannot be read: {error}]\n"

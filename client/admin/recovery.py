"""Rebuilding a cluster that has lost its quorum for good, from one survivor's log.

That may be a damaged log, as far as it can be read, if no node has an intact one that is as new.
"""

import secrets
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass
from random import SystemRandom
from typing import NamedTuple

from shoal.actors.deployment.folders import DataFolder
from shoal.actors.election.api.log_files import DamagedLog, PersistedState, Salvage, SqliteLog
from shoal.actors.election.messages import (
    LOG,
    Bootstrap,
    ClusterView,
    ExpectEpoch,
    InspectSalvage,
    LogId,
    SalvageReport,
    Voter,
    next_epoch,
    quorum,
    successor_id,
)
from shoal.actors.membership.messages import MEMBERSHIP, RemoveMember
from shoal.actors.settings.messages import COLLECT, SettingChanged
from shoal.bus import pack
from shoal.client.errors import ShoalError
from shoal.client.transport.connection import Connection

from . import processes
from .launch import wait_for_nodes
from .nodes import members_of, running_node


@dataclass(frozen=True)
class Recovery:
    survivor: str
    # In the survivor's log. What was committed after them, on the missing nodes, is lost.
    entries: int
    # The other nodes that answer. They drop their logs and follow the survivor.
    followers: list[str]
    # The voters that do not answer. They are refused if they return.
    missing: list[str]
    epoch: int
    # The survivor's log is damaged, and `entries` is how far it can be read.
    is_damaged: bool = False
    # How many entries it had after those, and whether the state from before them is all there.
    lost_entries: int = 0
    is_snapshot_whole: bool = True


class RecoveryCandidate(NamedTuple):
    """A log that a recovery could start from. Of two, the one that sorts higher is better."""

    epoch: int
    last: LogId
    is_sound: bool
    is_snapshot_whole: bool = True


def plan_recovery(connection: Connection, name: str) -> Recovery:
    name = connection.config.find(name) or name
    data = _stopped_here(connection, name)
    local_salvage = _salvage_if_damaged(data, name) if data else None
    name = name if local_salvage else running_node(connection, name)
    views = connection.survey_all()
    if not local_salvage and name not in views:
        raise ShoalError(f"{name} is a guest, and has no log")
    answers = connection.ask_each(views, LOG, InspectSalvage(), connection.timeout_s)
    reports = {node: answer.report for node, answer in answers.items() if answer.report}
    if local_salvage:
        reports[name] = local_salvage.report
    logs = _best_logs(views, reports)
    voters = _voters_without_quorum(views) or (local_salvage.voters if local_salvage else ())
    usable = [node for node in logs if node == name or logs[node].is_snapshot_whole]
    newest = max(usable, key=lambda node: (logs[node], node == name))
    if newest != name:
        better = "a newer log than" if logs[newest][:2] > logs[name][:2] else "a sounder log than"
        raise ShoalError(f"{newest} has {better} {name}.\nRun `shoal node recover {newest}`.")
    report = None if logs[name].is_sound else reports[name]
    return Recovery(
        survivor=name,
        entries=(report or logs[name]).last.index,
        followers=[other for other in views if other != name],
        missing=[voter.name for voter in voters if voter.name not in (name, *views)],
        epoch=next_epoch(max(log.epoch for log in logs.values()), SystemRandom()),
        is_damaged=report is not None,
        lost_entries=report.lost_entries if report else 0,
        is_snapshot_whole=logs[name].is_snapshot_whole,
    )


def recover(connection: Connection, plan: Recovery) -> None:
    # The user may have taken a while to decide.
    now = plan_recovery(connection, plan.survivor)
    # This changes nothing until they hear from the new epoch, so a failure up to there is harmless.
    followers = connection.ask_each(now.followers, LOG, ExpectEpoch(plan.epoch))
    hold = pack(SettingChanged(COLLECT, "false", secrets.randbits(63)))
    found = Bootstrap(plan.epoch, hold, from_salvage=now.is_damaged)
    if data := _stopped_here(connection, plan.survivor):
        _found_while_stopped(connection, data, plan.survivor, found)
        processes.start_detached(connection.folder, [plan.survivor])
    else:
        connection.ask(plan.survivor, LOG, found, connection.timeout_s)
    survivors = [plan.survivor, *followers]
    wait_for_nodes(connection, survivors)
    # The others can only come back as new members, so the store must not count on them.
    for member in members_of(connection, connection.survey()):
        if member.name not in survivors and not member.is_guest:
            connection.ask_leader(MEMBERSHIP, RemoveMember(member))


def _best_logs(
    views: Mapping[str, ClusterView], reports: Mapping[str, SalvageReport]
) -> dict[str, RecoveryCandidate]:
    """Return each node's best log: its present one, or what can be read of a damaged one."""
    logs = {
        name: RecoveryCandidate(view.log.epoch, view.log.last, True) for name, view in views.items()
    }
    for name, report in reports.items():
        # With part of its snapshot gone, any intact log that reaches that snapshot is better.
        last = report.last if report.is_snapshot_whole else report.snapshot
        epoch = report.epoch or max((log.epoch for log in logs.values()), default=0)
        salvaged = RecoveryCandidate(epoch, last, False, report.is_snapshot_whole)
        logs[name] = max(salvaged, logs.get(name, salvaged))
    return logs


def _voters_without_quorum(views: Mapping[str, ClusterView]) -> tuple[Voter, ...]:
    """Return the voters of the newest log. Refuse if they can still elect a leader."""
    if not views:
        return ()
    newest = max(views.values(), key=lambda view: (view.log.epoch, view.log.last))
    voters = newest.leadership.voters
    present = [v.name for v in voters if v.name in views and views[v.name].log.id == v.id]
    if any(view.log.is_leading for view in views.values()) or len(present) >= quorum(len(voters)):
        raise ShoalError(
            f"the cluster has a quorum, with {', '.join(present)}, and needs no recovery.\n"
            "It replaces dead voters by itself; `shoal node leave` does so at once."
        )
    return voters


def _stopped_here(connection: Connection, name: str) -> DataFolder | None:
    data = connection.folder.data_folders(connection.config).get(name)
    return data if data and data.has_log() and not data.is_held() else None


def _salvage_if_damaged(data: DataFolder, name: str) -> Salvage | None:
    # Reading a log of an older format needs every stored message class to have been imported.
    from shoal.actors import node  # noqa: F401

    with data.held_by(name), closing(SqliteLog(data.log_database)) as log:
        try:
            log.load()
        except DamagedLog:
            return log.salvage() or Salvage(PersistedState())
    return None


def _found_while_stopped(
    connection: Connection, data: DataFolder, name: str, request: Bootstrap
) -> None:
    if (salvage := _salvage_if_damaged(data, name)) is None:
        raise ShoalError(f"{name} has stopped.\nStart it with `shoal node start {name}`.")
    new_id = secrets.token_hex(8)
    id = successor_id(salvage.saved.hard_state.id or new_id, new_id)
    me = Voter(id, name, connection.config.nodes[name].place.host)
    with data.held_by(name), closing(SqliteLog(data.log_database)) as log:
        log.set_aside("it was replaced by a recovery")
        log.rewrite(salvage.founding(me, request.epoch, request.command), salvage.chunks)

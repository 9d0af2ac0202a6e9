"""Rebuilding a cluster that has lost its quorum for good, from one survivor's log."""

import secrets
from dataclasses import dataclass
from random import SystemRandom

from ..actors.election.messages import LOG, ExpectEpoch, Found, Surveyed, next_epoch, quorum
from ..actors.membership.messages import MEMBERSHIP, Dismiss
from ..actors.settings.messages import COLLECT, SettingChanged
from ..bus import pack
from .connection import Connection
from .errors import ShoalError
from .launching import wait_for_nodes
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


def plan_recovery(line: Connection, name: str) -> Recovery:
    name = running_node(line, name)
    views = line.survey_all()
    if name not in views:
        raise ShoalError(f"{name} is a guest, and has no log")
    newest = max(views, key=lambda other: (_age(views[other]), other == name))
    voters = views[newest].leadership.voters
    present = [v.name for v in voters if v.name in views and views[v.name].log.id == v.id]
    if any(view.log.is_leading for view in views.values()) or len(present) >= quorum(len(voters)):
        raise ShoalError(
            f"the cluster has a quorum, with {', '.join(present)}, and needs no recovery.\n"
            "It replaces dead voters by itself; `shoal node leave` does so at once."
        )
    if newest != name:
        raise ShoalError(
            f"{newest} has a newer log than {name}.\nRun `shoal node recover {newest}`."
        )
    return Recovery(
        survivor=name,
        entries=views[name].log.last.position,
        followers=[other for other in views if other != name],
        missing=[voter.name for voter in voters if voter.name not in views],
        epoch=next_epoch(max(view.log.epoch for view in views.values()), SystemRandom()),
    )


def recover(line: Connection, plan: Recovery) -> None:
    # The user may have taken a while to decide.
    now = plan_recovery(line, plan.survivor)
    # This changes nothing until they hear from the new epoch, so a failure up to there is harmless.
    followers = line.ask_each(now.followers, LOG, ExpectEpoch(plan.epoch))
    hold = pack(SettingChanged(COLLECT, "false", secrets.randbits(63)))
    line.ask(plan.survivor, LOG, Found(plan.epoch, hold), line.timeout_s)
    wait_for_nodes(line, survivors := [plan.survivor, *followers])
    # The others can only come back as new members, so the store must not count on them.
    for member in members_of(line, line.survey()):
        if member.name not in survivors and not member.is_guest:
            line.ask_leader(MEMBERSHIP, Dismiss(member))


def _age(view: Surveyed) -> tuple[int, int, int]:
    return view.log.epoch, view.log.last.term, view.log.last.position

"""Starts and stops nodes, for `shoal up`, `down`, `node start` and `node stop`."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from shoal.actors.deployment.config import ClusterConfig
from shoal.actors.deployment.folders import ClusterFolder, DataFolder, cache_folder
from shoal.actors.election.messages import VOTER_MANAGER, ClusterView, GetClusterView
from shoal.actors.membership.messages import MEMBERSHIP, InspectGossip, SetIntent
from shoal.actors.settings.messages import SETTINGS, ListSites
from shoal.bus import Fatal, NoReply, Refused, Unavailable, host_and_port
from shoal.client.errors import ShoalError, UsageError, public_errors
from shoal.client.transport.connection import QUICK_TIMEOUT_S, Connection, connect

from . import config_writer, processes
from .nodes import NodeInfo, describe, find_member, listing

OnNote = Callable[[str], None]

# Longer than a scheduler usually waits between SIGTERM and SIGKILL.
CANCEL_S = 45.0


def up(
    folder: ClusterFolder,
    nodes: int | None,
    workers: int | None,
    config_file: Path | None,
    timeout_s: float,
    on_note: OnNote,
) -> list[NodeInfo]:
    with public_errors():
        added = config_writer.prepare_local(folder, nodes, workers, config_file, on_note)
    with connect(folder, timeout_s) as connection:
        here = {
            name: data
            for name, entry in connection.config.nodes.items()
            if config_writer.is_local(entry)
            and not (data := folder.data(name, connection.config)).retired_mark.exists()
        }
        stopped = [name for name in here if not _pid(name, here[name])]
        processes.start_detached(folder, stopped, joining=added)
        return listing(connection, wait_for_nodes(connection, list(here), here))


def down(folder: ClusterFolder, wipe: bool, on_note: OnNote) -> list[str]:
    if not folder.config_file.exists() and not (folder.path / "data").exists():
        on_note(f"There is no cluster in {folder.path}.")
        return []
    try:
        config = folder.config()
    except (Refused, Fatal) as error:
        # A mistake in the config must not keep nodes from being stopped.
        found = folder.data_folders(ClusterConfig())
        stopped = processes.stop(found, on_note)
        _cancel_allocations(found.values(), on_note)
        done = f"Stopped {', '.join(stopped) or 'nothing'}{'; erased nothing' if wipe else ''}."
        raise ShoalError(f"{error}\n{done}") from error
    data = folder.data_folders(config)
    stopped = processes.stop(data, on_note)
    _cancel_allocations(data.values(), on_note)
    elsewhere = [name for name, entry in config.nodes.items() if not config_writer.is_local(entry)]
    if elsewhere:
        on_note(
            "Nodes on other machines are left as they are. Run this on each; "
            "or, from a checkout, `./run_cluster.sh stop HOSTS_FILE`."
        )
    if wipe:
        for node in data.values():
            if not node.is_held():
                node.erase()
        if kept := [f"{name}, in {node.path}" for name, node in data.items() if node.owner()]:
            raise ShoalError(f"could not erase the data of {'; '.join(kept)}")
        with suppress(OSError):
            (folder.path / "data").rmdir()
        if not elsewhere:
            folder.remove_cluster_files()
            on_note(f"The config and key are gone from {folder.path} too.")
    return stopped


def _cancel_allocations(nodes: Iterable[DataFolder], on_note: OnNote) -> None:
    """Cancel the nodes' allocations. The nodes must have stopped, or they would submit more."""
    stuck = []
    for data in (data for data in nodes if data.pilots.exists() and not data.is_held()):
        from shoal.actors.pilots.api import cancel_all  # most clusters have no pilots

        with public_errors():
            count, left = cancel_all(data.pilots, CANCEL_S)
        if count:
            on_note(f"Allocations cancelled: {count}. Their pilots go on after `shoal up`.")
        for submission, why in left:
            if submission.spec.ends_by_itself:
                on_note(f"A node on {submission.host or 'Ray'} is left to exit by itself: {why}")
            else:
                stuck.append(
                    f"{submission.spec.backend} job {submission.native_id or submission.tag}: {why}"
                )
    if stuck:
        more = f" (and {len(stuck) - 1} more)" if len(stuck) > 1 else ""
        raise ShoalError(
            f"the nodes have stopped, but not {stuck[0]}{more}\n"
            "Run `shoal down` again once the scheduler answers."
        )


def stop_node(folder: ClusterFolder, name: str, on_note: OnNote) -> bool:
    with public_errors():
        config = folder.config()
    name = config.find(name) or name
    if not (data := folder.data_folders(config).get(name)):
        raise ShoalError(f"no node {name} has run on this machine; run this on its machine")
    return bool(processes.stop({name: data}, on_note))


def prepare_node(
    folder: ClusterFolder,
    name: str,
    address: str | None,
    workers: int | None,
    is_guest: bool,
    rejoin: bool,
    timeout_s: float,
    on_note: OnNote,
) -> tuple[str, str | None]:
    """Write a node's config. Return its name, and that of another running node if there is one."""
    config_writer.check_name(name)
    config_writer.check_workers(workers)
    if is_guest and address:
        raise UsageError("a guest has no --address: it only dials out")
    with connect(folder, timeout_s) as connection:
        name = connection.config.find(name) or name
        data, entry = folder.data(name, connection.config), connection.config.nodes.get(name)
        if pid := _pid(name, data):
            if rejoin or address or workers is not None:
                raise ShoalError(
                    f"{name} is running, as pid {pid}.\nFirst `shoal node stop {name}`."
                )
            return name, name
        if entry and not (
            address or entry.bind or connection.config.bind or config_writer.is_local(entry)
        ):
            raise ShoalError(
                f"{name} is at {entry.place.host}, which is not an address of this machine.\n"
                f"Run this there; or if that address leads here, "
                f'put bind = "0.0.0.0" in {folder.config_file}.'
            )
        contact = _contact(connection, name)
        if contact and not entry:
            _refuse_name_of_site(connection, name)
        if rejoin and data.has_log():
            _require_leader(connection, name)
    with public_errors():
        name = config_writer.add_or_update_node(folder, name, address, workers, is_guest)
    if entry is None:
        on_note(f"{name} is a new node; `shoal node leave {name}` takes it out again.")
    if rejoin and data.has_log():
        with public_errors(), data.held_by(name):
            on_note(f"The old log of {name} is in {data.set_log_aside()}.")
    if contact is None and len(connection.config.places) > 1:
        on_note(f"No other node answers; {name} will go on looking for them.")
    return name, contact


def run_in_foreground(folder: ClusterFolder, name: str, is_joining: bool, on_note: OnNote) -> None:
    """Run a node in this process. One that has left the cluster stays out unless `is_joining`."""
    from shoal.actors.daemon import node_config, run_node  # slow, and most commands run no node

    with public_errors():
        config = node_config(folder, name, cache_folder(), is_joining)
        if is_joining or not config.data.retired_mark.exists():
            run_node(config, lambda: None, log_to_stderr=True)
    if config.data.retired_mark.exists():
        on_note(f"{name} has left the cluster. `shoal node start {name}` adds it again.")


def start_in_background(
    folder: ClusterFolder, name: str, contact: str | None, timeout_s: float, on_note: OnNote
) -> NodeInfo:
    with connect(folder, timeout_s) as connection:
        data, is_guest = folder.data(name, connection.config), connection.config.nodes[name].guest
        if _pid(name, data):
            if not connection.ask_each([name], MEMBERSHIP, SetIntent(""), timeout_s):
                raise ShoalError(
                    f"{name} is running, but does not answer.\nFirst `shoal node stop {name}`."
                )
            on_note(f"{name} was running already, and is at work.")
        else:
            processes.start_detached(folder, [name], joining=[name])
            if contact:
                view = _wait_until_seen(connection, name, data, None if is_guest else contact)
                if view.leadership.leader:
                    _wait_until_readmitted(connection, name)
        me = connection.ask(name, MEMBERSHIP, InspectGossip(), timeout_s).member
        return describe(me, None if is_guest else connection.survey(name))


def wait_for_nodes(
    connection: Connection, names: Sequence[str], started: dict[str, DataFolder] | None = None
) -> ClusterView:
    """Wait until there is a leader, the voters are settled, and these nodes know each other."""
    lack = ""
    for _ in connection.polls():
        for name, data in (started or {}).items():
            # A node that was down when it left hears of that only now, and stops.
            if not data.holder() and data.retired_mark.exists():
                names = [other for other in names if other != name]
            else:
                processes.check_running(name, data)
        try:
            view = connection.survey(timeout_s=min(QUICK_TIMEOUT_S, connection.timeout_s))
        except Unavailable as error:
            lack = str(error)
            continue
        if not (
            lack := _lack(
                connection, view, [find_member(connection, view, name).name for name in names]
            )
        ):
            connection.folder.spend_charter()
            return view
    raise Unavailable(lack)


def _lack(connection: Connection, view: ClusterView, names: list[str]) -> str:
    alive = _alive(view)
    advice = "\n`shoal doctor` checks whether the nodes can reach each other."
    if absent := [name for name in names if name not in alive]:
        return f"{', '.join(absent)} did not join the cluster.{advice}"
    if not view.is_settled:
        return f"the voters are still being changed.{advice}"
    full = {m.name: m.pid for m in view.members if m.name in names and not m.is_guest}
    views = connection.ask_each(full, VOTER_MANAGER, GetClusterView())
    for name in full:
        if name not in views or not full.items() <= _alive(views[name]).items():
            return f"{name} does not see all the others.{advice}"
        if views[name].leadership.roles != view.leadership.roles:
            return f"{name} does not know the leader.{advice}"
    return ""


def _alive(view: ClusterView) -> dict[str, int]:
    return {member.name: member.pid for member in view.members if member.state == "alive"}


def _pid(name: str, data: DataFolder) -> int | None:
    return data.holder() if data.owner() == name else None


def _contact(connection: Connection, name: str) -> str | None:
    """Return a node that answers, or None. Raise if the cluster would not let this node in."""
    try:
        contact = connection.reach(QUICK_TIMEOUT_S)
        view = connection.survey(contact, QUICK_TIMEOUT_S)
    except (Unavailable, NoReply):
        if refusal := connection.refusal():
            raise ShoalError(refusal) from None
        return None
    for member in view.members:
        is_namesake = member.name.lower() == name.lower() and member.is_present
        is_ours = member.data_dir == str(
            connection.folder.data(name, connection.config).path
        ) and connection.config.find(name)
        if (
            is_namesake
            and not is_ours
            and connection.ask_each([member.name], MEMBERSHIP, InspectGossip())
        ):
            where = host_and_port(member.endpoints.messages)
            raise ShoalError(
                f"a node named {member.name} is running, at {where}; choose another name"
            )
    return contact


def _refuse_name_of_site(connection: Connection, name: str) -> None:
    with suppress(Unavailable):
        for site in connection.ask_leader(SETTINGS, ListSites(), QUICK_TIMEOUT_S).public_keys:
            if site.lower() == name.lower():
                raise ShoalError(f"the cluster has a site named {site}; choose another name")


def _require_leader(connection: Connection, name: str) -> None:
    try:
        connection.survey(timeout_s=min(2 * QUICK_TIMEOUT_S, connection.timeout_s))
    except Unavailable as error:
        raise ShoalError(
            f"no leader answers, so {name} keeps its log: it may be the last.\n"
            "Start it without --rejoin."
        ) from error


def _wait_until_readmitted(connection: Connection, name: str) -> None:
    """Wait until the log records that a node which had left is back, so that a restart works."""
    with suppress(Unavailable):
        for _ in connection.polls():
            if name not in connection.survey(timeout_s=QUICK_TIMEOUT_S).departed:
                return


def _wait_until_seen(
    connection: Connection, name: str, data: DataFolder, contact: str | None
) -> ClusterView:
    for _ in connection.polls():
        processes.check_running(name, data)
        try:
            view = connection.survey(contact, QUICK_TIMEOUT_S)
            if (name, data.holder()) in _alive(view).items():
                return view
        except (Unavailable, NoReply):
            # Never the node itself, which takes itself for a member until it is refused.
            others = (peer for peer in connection.peers() if peer != name)
            contact = contact and next(
                iter(connection.ask_each(others, VOTER_MANAGER, GetClusterView())), contact
            )
    raise ShoalError(
        f"{name} is running, but the cluster has not heard from it.\n"
        f"See `shoal node logs {name}` and `shoal doctor`."
    )

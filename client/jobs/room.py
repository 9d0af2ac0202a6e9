"""How much more the nodes' disks can take of a job's uploads."""

from collections import Counter
from collections.abc import Iterable

from ...actors.oversight.messages import CARETAKER, TakeVitals
from ...actors.settings.messages import REPLICAS, SETTINGS, ReadSettings
from ..connection import Connection

# Left free, or the rows that would free the uploads could not be stored. On a small disk, less.
MARGIN_BYTES = 1 << 30
MARGIN_SHARE = 0.25


def measure_room(connection: Connection) -> tuple[int, str]:
    """The bytes of content, before replication; and the node that has the least."""
    members = connection.survey().members
    hosts = {m.name: m.host for m in members if m.is_present and not (m.is_guest or m.intent)}
    # Nodes on one host are taken to share a disk.
    crowds, usable = Counter(hosts.values()), {}
    for name, disk in connection.ask_each(hosts, CARETAKER, TakeVitals()).items():
        margin_bytes = min(MARGIN_BYTES, int(MARGIN_SHARE * disk.disk_bytes))
        usable[name] = max(0, disk.disk_free_bytes - margin_bytes) // crowds[hosts[name]]
    if not usable:
        return 0, "any node"
    replicas = int(connection.ask_leader(SETTINGS, ReadSettings()).values[REPLICAS])
    return room_for(replicas, usable.values()), min(usable, key=usable.__getitem__)


def room_for(replicas: int, usable_bytes: Iterable[int]) -> int:
    # A file's replicas are on different nodes, so one large disk does not make up for the others.
    ranked = sorted(usable_bytes, reverse=True)
    copies = min(replicas, len(ranked))
    return min(sum(ranked[at:]) // (copies - at) for at in range(copies))

"""How much more the nodes' disks can take of a job's uploads."""

import time
from collections import Counter
from collections.abc import Iterable
from concurrent.futures import Future

from shoal.actors.monitoring.messages import NODE_ADMIN, GetNodeStats
from shoal.actors.settings.messages import REPLICAS, SETTINGS, ReadSettings
from shoal.client.errors import ShoalError
from shoal.client.transport.connection import Connection

# Room that uploads leave free on each disk, since an upload is freed only once its row is stored.
# The margin is the smaller of these bytes and this share of the disk.
MARGIN_BYTES = 1 << 30
MARGIN_SHARE = 0.25
# Other users of the disks may have taken the room meanwhile.
ROOM_LIFE_S = 10.0


class StoreFull(ShoalError):
    pass


class StoreCapacity:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._left_bytes, self._measured_at, self._fullest = 0, 0.0, ""
        self._uploads: dict[Future[None], int] = {}

    def has(self, size_bytes: int) -> bool:
        is_stale = time.monotonic() > self._measured_at + ROOM_LIFE_S
        if size_bytes and (size_bytes > self._left_bytes or is_stale):
            # The disks do not show uploads that are under way. They are summed before measuring,
            # or an upload that ends in between would be counted in neither figure.
            coming_bytes = sum(size for upload, size in self._uploads.items() if not upload.done())
            free_bytes, self._fullest = measure_room(self._connection)
            self._left_bytes = max(0, free_bytes - coming_bytes)
            self._measured_at = time.monotonic()
        return size_bytes <= self._left_bytes

    def spend(self, size_bytes: int, upload: Future[None]) -> None:
        self._left_bytes -= size_bytes
        self._uploads = {
            upload: size for upload, size in self._uploads.items() if not upload.done()
        }
        self._uploads[upload] = size_bytes

    def refusal(self, size_bytes: int) -> StoreFull:
        return StoreFull(
            f"the store has room for {self._left_bytes / 1e6:,.0f} MB, and the next files take "
            f"{size_bytes / 1e6:,.1f} MB; the fullest disk is on {self._fullest}.\n"
            "Make room (see `shoal disk`) and submit again, or use --in-place on a path that the "
            "nodes mount."
        )


def measure_room(connection: Connection) -> tuple[int, str]:
    """Return how many bytes the store can take, before replication, and the fullest node."""
    members = connection.survey().members
    hosts = {m.name: m.host for m in members if m.is_present and not (m.is_guest or m.intent)}
    # Nodes on one host are taken to share a disk.
    crowds, usable = Counter(hosts.values()), {}
    for name, disk in connection.ask_each(hosts, NODE_ADMIN, GetNodeStats()).items():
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
    return min(sum(ranked[index:]) // (copies - index) for index in range(copies))

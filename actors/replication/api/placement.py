"""Chooses the nodes that should hold a blob, without I/O. The leader and every client choose alike.

It uses rendezvous hashing, so a node that comes or goes moves only its own share. Nodes are ranked
for each of 1,024 buckets, not for each blob, so the leader can plan for a million blobs quickly.
"""

from collections import Counter
from collections.abc import Collection, Container
from hashlib import blake2b

from shoal.actors.replication.messages import Holder, StorageNode, StorageNodes, name_of

BUCKETS = 1024


def bucket_of(digest: bytes) -> int:
    return digest[0] << 2 | digest[1] >> 6


def bucket_range(bucket: int) -> tuple[bytes, bytes]:
    """Return two byte strings between which all the bucket's digests lie, exclusive."""
    return (bucket << 6).to_bytes(2), (bucket << 6 | 0x3F).to_bytes(2) + b"\xff" * 31


class ReplicaPlacement:
    def __init__(self, node_list: StorageNodes) -> None:
        self.node_list = node_list
        self.storage_nodes = {
            storage_node.holder: storage_node for storage_node in node_list.storage_nodes
        }
        self.present = {
            storage_node.holder
            for storage_node in node_list.storage_nodes
            if storage_node.is_present
        }
        self.alive = {
            storage_node.holder
            for storage_node in node_list.storage_nodes
            if storage_node.state == "alive"
        }
        # Those that take new copies.
        self.open = {
            b.holder for b in node_list.storage_nodes if b.is_present and not b.is_draining
        }
        self._named = {
            name_of(storage_node.holder): storage_node for storage_node in node_list.storage_nodes
        }
        self._rankings: dict[int, list[StorageNode]] = {}

    def choose(
        self, bucket: int, excluded: Container[Holder] = (), preferred: Collection[Holder] = ()
    ) -> list[Holder]:
        ranking = self._ranking(bucket)
        if preferred:
            ranking = sorted(ranking, key=lambda storage_node: storage_node.holder not in preferred)
        # A host's second node comes after every host's first.
        crowds: Counter[str] = Counter()
        turns: list[tuple[int, int, Holder]] = []
        for storage_node in ranking:
            if storage_node.holder not in excluded:
                turns.append((crowds[storage_node.host], len(turns), storage_node.holder))
                crowds[storage_node.host] += 1
                if len(crowds) == self.node_list.replicas:
                    break
        return [holder for *_, holder in sorted(turns)[: self.node_list.replicas]]

    def is_gone(self, holder: Holder) -> bool:
        """Whether the holder's node has left permanently, or has come back with another disk."""
        storage_node = self._named.get(name_of(holder))
        return storage_node is not None and (
            storage_node.state == "gone" or storage_node.holder != holder
        )

    def _ranking(self, bucket: int) -> list[StorageNode]:
        # By name, so that a node with a new disk takes back the share that it had.
        def score(holder: Holder) -> bytes:
            return blake2b(f"{bucket} {name_of(holder)}".encode(), digest_size=8).digest()

        if bucket not in self._rankings:
            self._rankings[bucket] = [self.storage_nodes[h] for h in sorted(self.open, key=score)]
        return self._rankings[bucket]

"""Works out which copies to make and which to drop, so that each blob is where it should be."""

from collections import Counter, defaultdict
from collections.abc import Collection
from typing import NamedTuple

from shoal.actors.replication.api.placement import ReplicaPlacement
from shoal.actors.replication.catalog.blob_index import BlobTotals, PlacementGroup, ReplicaSet
from shoal.actors.replication.messages import Holder, NodeUsage, StorageNodes, name_of

# No copy of a needed blob is dropped for the sake of a single other, which may have become corrupt.
LEAST_REPLACEMENTS = 2


def replacements_needed(node_list: StorageNodes) -> int:
    """How many other copies must exist before one is dropped. It is 1 only if `replicas` is 1."""
    return max(min(LEAST_REPLACEMENTS, node_list.replicas), node_list.wanted, node_list.least)


class FetchFailure(NamedTuple):
    """Why a node failed to fetch. Blobs that it would fail on again go to the next node in rank."""

    room_bytes: int | None = None
    unreachable: frozenset[Holder] = frozenset()

    def bars(self, sources: ReplicaSet, size_bytes: int) -> bool:
        is_too_big = self.room_bytes is not None and size_bytes > self.room_bytes
        return is_too_big or self.unreachable.issuperset(sources)


class RepairPlan:
    def __init__(
        self,
        placement: ReplicaPlacement,
        obstacles: Collection[tuple[Holder, FetchFailure]],
        is_collecting: bool,
    ) -> None:
        self.placement, self.obstacles, self.is_collecting = placement, obstacles, is_collecting
        # By the node that should fetch them; each with its number of copies on `alive` nodes.
        self.wanting: defaultdict[Holder, list[tuple[int, PlacementGroup]]] = defaultdict(list)
        # By the node that should drop them; each with its replacements.
        self.surplus: defaultdict[Holder, list[tuple[ReplicaSet, PlacementGroup]]] = defaultdict(
            list
        )
        self.size_bytes = self.stored_bytes = self.under_replicated = self.lost = 0
        self.pending_copies = self.pending_bytes = 0
        self._holdings: defaultdict[Holder, Counter[str]] = defaultdict(Counter)

    def add(self, group: PlacementGroup, totals: BlobTotals) -> None:
        if not group.is_needed:
            self._add_unneeded(group)
            return
        live = tuple(holder for holder in group.holders if holder in self.placement.present)
        self.size_bytes += totals.size_bytes
        self.stored_bytes += totals.size_bytes * len(live)
        if not live:
            self.lost += totals.blobs
            return
        if len(live) < self.placement.node_list.wanted:
            self.under_replicated += totals.blobs
        chosen = self._choose(group.bucket, live, totals.size_bytes)
        for holder in chosen:
            if holder not in live:
                self.wanting[holder].append((len(self.placement.alive.intersection(live)), group))
                self.pending_copies += totals.blobs
                self.pending_bytes += totals.size_bytes
        for holder in group.holders:
            if holder in live:
                self._holdings[holder]["blobs"] += totals.blobs
                self._holdings[holder]["size_bytes"] += totals.size_bytes
            if holder not in chosen:
                self._add_spare(holder, group, totals, live)

    def replacements(self, bucket: int, holders: ReplicaSet, size_bytes: int) -> ReplicaSet:
        """The nodes that should hold the blob, if they all do: other copies may then be dropped."""
        placement, chosen = self.placement, self._choose(bucket, holders, size_bytes)
        is_placed = all(holder in holders and holder in placement.alive for holder in chosen)
        is_enough = len(chosen) >= replacements_needed(placement.node_list)
        return tuple(chosen) if is_placed and is_enough else ()

    def holdings(self) -> dict[str, NodeUsage]:
        return {name_of(holder): NodeUsage(**counts) for holder, counts in self._holdings.items()}

    def _add_unneeded(self, group: PlacementGroup) -> None:
        if not self.is_collecting:
            return
        for holder in group.holders:
            # An absent node stays listed, so that its copy is deleted when it returns. Were it
            # removed from the catalog, the copy would be unknown by then, and be quarantined.
            if holder in self.placement.present or self.placement.is_gone(holder):
                self.surplus[holder].append(((), group))

    def _add_spare(
        self, holder: Holder, group: PlacementGroup, totals: BlobTotals, live: ReplicaSet
    ) -> None:
        placement = self.placement
        if holder not in live:
            # An absent node stays in the catalog, so that its copies count again when it returns.
            if placement.is_gone(holder):
                self.surplus[holder].append((live, group))
            return
        if (
            replacements := self.replacements(group.bucket, live, totals.size_bytes)
            if self.is_collecting
            else ()
        ):
            self.surplus[holder].append((replacements, group))
        attainable = min(placement.node_list.replicas, len(placement.open))
        is_safe = len(placement.open.intersection(live)) >= attainable
        if holder not in placement.open and (replacements or not is_safe):
            self._holdings[holder]["unmoved_blobs"] += totals.blobs
            self._holdings[holder]["unmoved_bytes"] += totals.size_bytes

    def _choose(self, bucket: int, live: ReplicaSet, size_bytes: int) -> list[Holder]:
        barred = {
            h for h, obstacle in self.obstacles if h not in live and obstacle.bars(live, size_bytes)
        }
        return self.placement.choose(bucket, barred)

"""The catalog's state machine. It does no I/O, and the same entries always give the same catalog.

Three rules keep collection from deleting what is needed, however late or often a message comes:

1. An upload pins its blobs, in the log, before it sends a byte. No pinned copy is marked for
   deletion.
2. A copy that was marked for deletion earlier may still be deleted after the upload has written it
   again. So an upload that began while the order was open cannot commit that copy.
3. An order is closed only once its holder has put its number on disk, and passes over any repeat.

A copy of a blob that the catalog does not know is only quarantined, since the catalog may be wrong.

Repair makes its copies under an upload too. Every entry may be applied twice.
"""

import sqlite3
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from shoal.actors.replication.messages import (
    NAME_TAKEN,
    BlobRef,
    CommitResult,
    FilesRemoved,
    Holder,
    UploadBegun,
    UploadEnded,
    name_of,
)
from shoal.bus import Message
from shoal.bus.batched import batched

from .blob_index import BlobIndex, BlobState
from .entries import (
    BlobsReleased,
    BlobsSaved,
    ClaimsSaved,
    CopiesLost,
    CopiesMarkedForDeletion,
    CountersSaved,
    DeleteOrder,
    DeleteOrderDone,
    FilesSaved,
    OutputsSaved,
    OutputsSetAside,
    OwnedVersionsSaved,
    Upload,
    UploadsExpired,
)
from .namespace import Namespace
from .task_outputs import TaskOutputIndex

SAVED_PER_ENTRY = 500


class Catalog:
    def __init__(self) -> None:
        db = sqlite3.connect(":memory:", isolation_level=None, check_same_thread=False)
        weakref.finalize(self, db.close)
        db.executescript("PRAGMA journal_mode = OFF; PRAGMA temp_store = MEMORY")
        self.blob_index = BlobIndex(db)
        self.namespace = Namespace(db, self.blob_index)
        self.outputs = TaskOutputIndex(db, self.namespace)
        db.execute("BEGIN")  # for ever: nothing is rolled back, and commits would cost time
        # One counter numbers the upload tickets, the delete orders and the commits.
        self.serial = 0
        # By token. One that has ended stays until it expires, for a client that missed the answer.
        self.uploads: dict[int, Upload] = {}
        self.orders: dict[Holder, DeleteOrder] = {}
        self.pins: Counter[bytes] = Counter()

    def apply(self, entry: Message) -> None:
        """Entries that belong to other actors are ignored."""
        if handler := _HANDLERS.get(type(entry)):
            handler(self, entry)

    def save(self) -> Iterator[Message]:
        yield CountersSaved(self.serial)
        yield from self.orders.values()
        yield from self.uploads.values()
        for blobs in batched(self.blob_index.rows(), SAVED_PER_ENTRY):
            replica_sets = {
                replica_set: index
                for index, replica_set in enumerate(dict.fromkeys(row[3] for row in blobs))
            }
            yield BlobsSaved(
                tuple(replica_sets), tuple((*row[:3], replica_sets[row[3]]) for row in blobs)
            )
        yield from map(FilesSaved, batched(self.namespace.rows(), SAVED_PER_ENTRY))
        yield from map(ClaimsSaved, batched(self.namespace.claims(), SAVED_PER_ENTRY))
        owned = sorted((*claim, *version) for claim, version in self.namespace.owned.items())
        yield from map(OwnedVersionsSaved, batched(owned, SAVED_PER_ENTRY))
        yield from map(OutputsSaved, batched(self.outputs.rows(), SAVED_PER_ENTRY))

    def _begin(self, entry: UploadBegun) -> None:
        if entry.token not in self.uploads:
            digests = {blob.digest for blob in entry.blobs}
            marked = tuple(
                (order.holder, digest)
                for order in self.orders.values()
                for digest in order.digests
                if digest in digests
            )
            self._open(Upload(entry.token, self._next_serial(), entry.blobs, marked))

    def _open(self, upload: Upload) -> None:
        self.uploads[upload.token] = upload
        self.pins.update(blob.digest for blob in upload.blobs)

    def _end(self, entry: UploadEnded) -> None:
        upload = self.uploads.get(entry.token)
        # An expired upload that a late repeat has opened again has another ticket.
        if upload and upload.ticket == entry.ticket and not upload.outcome:
            self._unpin(upload)
            outcome = self._commit(upload, entry)
            if outcome.refusal or not (entry.files or entry.claims):
                self._note_abandoned(upload.blobs)
            self.uploads[upload.token] = Upload(upload.token, upload.ticket, (), (), outcome)

    def _commit(self, upload: Upload, entry: UploadEnded) -> CommitResult:
        gained = _new_holders(upload, entry)
        if refusal := self._refusal(upload, entry, gained):
            return CommitResult(refusal)
        serial, versions = self._next_serial(), []
        needs = [0] * len(upload.blobs)
        for index, (name, place) in enumerate(entry.files):
            digest = upload.blobs[place].digest
            newest, newest_digest = self.namespace.newest(name)
            if entry.file_owner:
                is_repeat = (entry.file_owner, digest) in self.namespace.owned
            else:
                is_repeat = entry.skips_unchanged and newest_digest == digest
            if is_repeat:
                versions.append(0)
            elif newest and entry.replaces.get(index, newest_digest) != newest_digest:
                versions.append(NAME_TAKEN)
            else:
                self.namespace.add(name, newest + 1, digest, serial, is_first=not newest)
                versions.append(newest + 1)
                needs[place] += 1
                if entry.file_owner:
                    needs[place] += self.namespace.claim(entry.file_owner, digest)
                    self.namespace.owned[entry.file_owner, digest] = name, newest + 1, serial
        if entry.are_outputs:
            self.outputs.mark((name for name, _ in entry.files), serial)
        for owner, place in entry.claims:
            needs[place] += self.namespace.claim(owner, upload.blobs[place].digest)
        for blob, need, holders in zip(upload.blobs, needs, gained, strict=True):
            self.blob_index.change(blob.digest, blob.size_bytes, need, holders)
        return CommitResult(versions=tuple(versions))

    def _refusal(
        self, upload: Upload, entry: UploadEnded, gained: list[list[Holder]]
    ) -> str | None:
        places = {blob.digest: place for place, blob in enumerate(upload.blobs)}
        for holder, digest in upload.marked:
            if holder in gained[places[digest]]:
                return f"{name_of(holder)} is deleting an earlier copy"
        for _, place in (*entry.files, *entry.claims):
            if gained[place] and len(set(gained[place])) >= entry.least_copies:
                continue
            blob_state = self.blob_index.get(upload.blobs[place].digest) or BlobState(0, 0, ())
            copies = len({*blob_state.holders, *gained[place]})
            if not copies:
                return "the copies that were there have been lost"
            # Adding a name or an owner to a stored blob does not need `least_copies` copies.
            is_stored_already = blob_state.needs and not gained[place]
            if copies < entry.least_copies and not is_stored_already:
                return f"a put takes {entry.least_copies} copies, and this one has {copies}"
        return None

    def _expire(self, entry: UploadsExpired) -> None:
        tickets = set(entry.tickets)
        for upload in [upload for upload in self.uploads.values() if upload.ticket in tickets]:
            self._unpin(self.uploads.pop(upload.token))
            self._note_abandoned(upload.blobs)

    def _note_abandoned(self, blobs: Iterable[BlobRef]) -> None:
        for blob in blobs:
            if not self.blob_index.get(blob.digest):
                self.blob_index.note_release(blob.digest)

    def _unpin(self, upload: Upload) -> None:
        for blob in upload.blobs:
            self.pins[blob.digest] -= 1
            if not self.pins[blob.digest]:
                del self.pins[blob.digest]

    def _remove(self, entry: FilesRemoved) -> None:
        for name in entry.names:
            self.namespace.remove(name, entry.serial, entry.keep)
            self.outputs.forget_if_removed(name)

    def _set_aside(self, entry: OutputsSetAside) -> None:
        new_serial = self._next_serial()
        for name in entry.names:
            self.outputs.set_aside(name, entry.serial, entry.target, new_serial)

    def _release(self, entry: BlobsReleased) -> None:
        self.namespace.release(entry.owners, entry.limit)

    def _lose(self, entry: CopiesLost) -> None:
        for digest in entry.digests:
            self.blob_index.change(digest, lost=entry.holder)

    def _mark_for_deletion(self, entry: CopiesMarkedForDeletion) -> None:
        if entry.holder in self.orders and not entry.is_absent:
            return
        removed = tuple(
            digest
            for replacements, digests in entry.groups
            for digest in digests
            if entry.holder not in replacements and self._may_delete(digest, set(replacements))
        )
        self._lose(CopiesLost(entry.holder, removed))
        if removed and not entry.is_absent:
            self._order(DeleteOrder(entry.holder, self._next_serial(), removed, entry.quarantines))

    def _may_delete(self, digest: bytes, replacements: set[Holder]) -> bool:
        if digest in self.pins:
            return False
        blob_state = self.blob_index.get(digest)
        return not (blob_state and blob_state.needs) or set() < replacements <= set(
            blob_state.holders
        )

    def _order(self, order: DeleteOrder) -> None:
        self.orders[order.holder] = order

    def _close_order(self, entry: DeleteOrderDone) -> None:
        order = self.orders.get(entry.holder)
        if order and order.number == entry.number:
            del self.orders[entry.holder]

    def _next_serial(self) -> int:
        self.serial += 1
        return self.serial

    def _restore_counters(self, entry: CountersSaved) -> None:
        self.serial = entry.serial

    def _restore_blobs(self, entry: BlobsSaved) -> None:
        for digest, size_bytes, needs, replica_set in entry.rows:
            self.blob_index.put(
                digest, BlobState(size_bytes, needs, entry.replica_sets[replica_set])
            )

    def _restore_files(self, entry: FilesSaved) -> None:
        for encoded, version, digest, serial in entry.rows:
            name = encoded.decode()
            is_first = not self.namespace.newest(name)[0]
            self.namespace.add(name, version, digest, serial, is_first)

    def _restore_outputs(self, entry: OutputsSaved) -> None:
        self.outputs.restore(entry.rows)

    def _restore_claims(self, entry: ClaimsSaved) -> None:
        for owner, digest in entry.rows:
            self.namespace.claim(owner, digest)

    def _restore_owned(self, entry: OwnedVersionsSaved) -> None:
        for owner, digest, name, version, serial in entry.rows:
            self.namespace.owned[owner, digest] = name, version, serial


_HANDLERS: dict[type[Message], Callable[[Catalog, Any], None]] = {
    UploadBegun: Catalog._begin,
    UploadEnded: Catalog._end,
    UploadsExpired: Catalog._expire,
    FilesRemoved: Catalog._remove,
    OutputsSetAside: Catalog._set_aside,
    BlobsReleased: Catalog._release,
    CopiesLost: Catalog._lose,
    CopiesMarkedForDeletion: Catalog._mark_for_deletion,
    DeleteOrderDone: Catalog._close_order,
    CountersSaved: Catalog._restore_counters,
    DeleteOrder: Catalog._order,
    Upload: Catalog._open,
    BlobsSaved: Catalog._restore_blobs,
    FilesSaved: Catalog._restore_files,
    OutputsSaved: Catalog._restore_outputs,
    ClaimsSaved: Catalog._restore_claims,
    OwnedVersionsSaved: Catalog._restore_owned,
}


def _new_holders(upload: Upload, entry: UploadEnded) -> list[list[Holder]]:
    """Return, for each blob of the upload, the holders that have made a copy."""
    gained: list[list[Holder]] = [[] for _ in upload.blobs]
    for holder, places in entry.copies.items():
        for place in places:
            gained[place].append(holder)
    return gained

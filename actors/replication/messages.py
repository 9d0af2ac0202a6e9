"""The messages with which other actors and clients use the store."""

from typing import Annotated, Literal

import msgspec

from shoal.actors.election.messages import MAX_VOTERS, disk_of
from shoal.actors.settings.messages import DEFAULT_REPLICAS
from shoal.bus import Bulk, Done, Endpoints, Message, Record, Request

# On every node, for its own actors and their children.
STORE = "store"
# It answers only on the leader. Snapshots are stored under this name, so it never changes.
CATALOG = "registrar"

# For each upload and each removal, which are one log entry.
MAX_BATCH_FILES = 500
# An upload that is not renewed for this long no longer keeps its blobs from being collected.
UPLOAD_LEASE_S = 60.0
# In place of a version, for a file that was not put because its name has other content.
NAME_TAKEN = -1

Digest = Annotated[bytes, msgspec.Meta(min_length=32, max_length=32)]
Count = Annotated[int, msgspec.Meta(ge=0, lt=1 << 62)]
# NAME:ID. Copies belong to a disk: a node that has lost its own is a new holder.
Holder = str
# Whatever needs blobs that are not files, such as a job.
Owner = Annotated[str, msgspec.Meta(min_length=1, max_length=255)]
# Ranges of owner names. Each includes its first name, and excludes its second.
OwnerSpans = Annotated[tuple[tuple[str, str], ...], msgspec.Meta(max_length=MAX_BATCH_FILES)]
# `gone` is a node that has left for good.
StorageNodeState = Literal["alive", "suspect", "absent", "gone"]


def holder_of(name: str, id: str) -> Holder:
    return f"{name}:{disk_of(id)}"


def name_of(holder: Holder) -> str:
    return holder.partition(":")[0]


def owners_under(owner: str) -> tuple[str, str]:
    """The span of owner names that covers `owner` and every name that begins with `owner/`.

    It also covers names that go on with a character before the slash, such as `owner-2`.
    """
    return owner, f"{owner}0"


class BlobRef(Record, frozen=True, array_like=True, gc=False):
    """A blob's SHA-256 and size."""

    digest: Digest
    size_bytes: Count


class BlobStored(Message, frozen=True):
    digest: Digest


class PutBlob(Request[BlobStored], frozen=True):
    """Store a blob until its owners release it. The reply comes once it has enough copies."""

    content: Bulk
    owners: tuple[Owner, ...]


class Blob(Message, frozen=True):
    content: Bulk


class GetBlob(Request[Blob], frozen=True):
    """Fetch a blob that fits in one message. The content is checked against its digest."""

    digest: Digest


class Staged(Message, frozen=True):
    path: bytes
    # Blobs that will never be had, with the reason.
    lost: tuple[tuple[Digest, str], ...]
    # The total size of the blobs that had to be downloaded.
    fetched_bytes: int = 0


class StageBlobs(Request[Staged], frozen=True):
    """Put these, under their names, in a folder on this node. Refused if some are out of reach."""

    folder: str
    files: tuple[tuple[str, BlobRef], ...]
    # A folder on this machine that may have them under those names, even if the store does not.
    nearby: bytes = b""


class PutFiles(Request[Done], frozen=True):
    """Give each name the content of a file on this node, unless it has that already."""

    files: tuple[tuple[str, bytes], ...]
    # See `UploadEnded.are_outputs`.
    are_outputs: bool = False


class TakenNames(Message, frozen=True):
    # The path of each file that was not put, and the content that its name has.
    files: tuple[tuple[bytes, BlobRef], ...]


class PutFilesUnlessTaken(Request[TakenNames], frozen=True):
    """As `PutFiles`, but a name that has other content than the expected one is left as it is."""

    # Each name, its path, and the digest that it may replace: empty for none, and None for any.
    files: tuple[tuple[str, bytes, bytes | None], ...]


class Kept(Message, frozen=True):
    # For each file: its blob, and the nodes that hold it.
    blobs: tuple[tuple[BlobRef, tuple[str, ...]], ...]


class KeepFiles(Request[Kept], frozen=True):
    """Store files on this node as blobs of `owner`. Their names must be valid for later use."""

    # Each name, and the path.
    files: tuple[tuple[bytes, bytes], ...]
    owner: Owner


class NameBlobs(Request[Done], frozen=True):
    """Give these names to blobs that are in the store, all at once, as `PutFiles` would."""

    files: Annotated[tuple[tuple[str, BlobRef], ...], msgspec.Meta(max_length=MAX_BATCH_FILES)]
    # See `UploadEnded.file_owner`.
    owner: Owner | None = None
    # See `UploadEnded.are_outputs`.
    are_outputs: bool = False


class Serial(Message, frozen=True):
    serial: Count


class ReadSerial(Request[Serial], frozen=True):
    """Ask for the catalog's serial. Every commit that begins later has a greater one."""


class SetAside(Message, frozen=True):
    # How many of the folder's files are below the target now.
    files: int


class SetAsideOutputs(Request[SetAside], frozen=True):
    """Move the folder's outputs that no task has written since `serial` below `target`.

    Both folders end in a slash.
    """

    folder: str
    serial: Count
    target: str


class Unstage(Request[Done], frozen=True):
    """Delete a staged folder on this node."""

    # It may be a glob.
    folder: str


class PruneStaged(Request[Done], frozen=True):
    """From a folder of files that are named by digest, remove those that the store has released."""

    folder: str


class StorePing(Request[Done], frozen=True):
    """A ping, which tells a node that is slow to move bytes from one that is down."""


class StorageNode(Record, frozen=True, array_like=True):
    """A node, as a place for blobs."""

    holder: Holder
    host: str
    endpoints: Endpoints
    pid: int
    state: StorageNodeState
    is_draining: bool

    @property
    def is_present(self) -> bool:
        return self.state in ("alive", "suspect")


class StorageNodes(Message, frozen=True):
    storage_nodes: tuple[StorageNode, ...]
    # The nodes that should be holding blobs, absent ones included.
    nodes: int
    # The names of those that gossip has not heard of since the cluster started.
    unheard: tuple[str, ...] = ()
    # The setting, which may be more than there are nodes.
    replicas: int = DEFAULT_REPLICAS
    # How many nodes vote, absent ones included.
    voters: int = 1

    @property
    def wanted(self) -> int:
        return max(1, min(self.replicas, self.nodes))

    @property
    def least(self) -> int:
        """The copies that a put needs: enough to survive as many failures as the quorum does."""
        # Nodes that have just joined or returned are about to vote.
        working = sum(
            storage_node.is_present and not storage_node.is_draining
            for storage_node in self.storage_nodes
        )
        # Draining nodes count, or a cluster of three would accept a single copy while one drains.
        draining = sum(
            storage_node.is_draining and storage_node.state != "gone"
            for storage_node in self.storage_nodes
        )
        voters = min(MAX_VOTERS, max(self.voters, working, min(3, self.nodes + draining)))
        survived_failures = (voters - 1) // 2
        return min(self.replicas, survived_failures + 1)


class ListStorageNodes(Request[StorageNodes], frozen=True):
    pass


class UploadBegun(Message, frozen=True):
    """The log entry that begins an upload."""

    # Random. A repeat finds its upload by it.
    token: int
    blobs: Annotated[tuple[BlobRef, ...], msgspec.Meta(max_length=MAX_BATCH_FILES)]


class UploadGrant(Message, frozen=True):
    number: int
    # For each blob of the upload.
    holders: tuple[tuple[Holder, ...], ...]
    # Those that are under an order to delete one of the blobs.
    deleting: tuple[Holder, ...] = ()
    # The places of the blobs that nothing needs, but of which some copies are still listed.
    released: tuple[int, ...] = ()


class BeginUpload(Request[UploadGrant], frozen=True):
    """Pin some blobs: until the upload ends, none of their copies is marked for deletion."""

    entry: UploadBegun


class RenewUpload(Request[Done], frozen=True):
    ticket: int


class UploadEnded(Message, frozen=True):
    """The log entry that commits an upload. It refers to blobs by their index in `UploadBegun`."""

    token: int
    ticket: int
    # What each holder has synced to its disk since the upload began.
    copies: dict[Holder, tuple[Count, ...]]
    files: Annotated[tuple[tuple[str, Count], ...], msgspec.Meta(max_length=MAX_BATCH_FILES)] = ()
    # A file whose newest version has the same content gets no new one.
    skips_unchanged: bool = False
    claims: tuple[tuple[Owner, Count], ...] = ()
    # Set by the leader. The commit is refused if a blob that it stores would have fewer copies.
    least_copies: Count = 0
    # This owner claims the files' blobs. When such a claim ends, the version made here is removed.
    # A blob for which the owner has made a version already gets no other.
    file_owner: Owner | None = None
    # The files are a task's outputs, which a later run may set aside.
    are_outputs: bool = False
    # By place in `files`: a name that exists gets a new version only if its newest has this digest.
    replaces: dict[Count, bytes] = msgspec.field(default_factory=dict)


class CommitResult(Message, frozen=True):
    # Nothing was changed: begin again, and send the bytes again.
    refusal: str | None = None
    # For each file; 0 if it was skipped, and `NAME_TAKEN` if `replaces` forbade it.
    versions: tuple[int, ...] = ()


class EndUpload(Request[CommitResult], frozen=True):
    entry: UploadEnded


class FilesRemoved(Message, frozen=True):
    """The log entry that removes versions of files."""

    names: Annotated[tuple[str, ...], msgspec.Meta(max_length=MAX_BATCH_FILES)]
    # Later versions are spared, so that a repeat that comes late does no harm.
    serial: Count
    # This many of the newest remaining versions are spared too.
    keep: Count = 0


class RemoveFiles(Request[Done], frozen=True):
    entry: FilesRemoved


class ReleaseBlobs(Request[Done], frozen=True):
    """End all the claims of these owners. Their names must not be used again."""

    owners: OwnerSpans


class OwnerPage(Message, frozen=True):
    names: tuple[str, ...]
    # The `start` for the next page; None if this is the last.
    next_start: str | None


class ListOwners(Request[OwnerPage], frozen=True):
    """List the owners that have claims and begin with `prefix`, each up to its next slash."""

    prefix: str
    start: str = ""


class ClaimPage(Message, frozen=True):
    claims: tuple[tuple[str, BlobRef], ...]


class ListClaims(Request[ClaimPage], frozen=True):
    """List one page of the claims after this one, by owner and digest.

    An empty page is the last.
    """

    after_owner: str = ""
    after_digest: bytes = b""


class Listed(Record, frozen=True, array_like=True, gc=False):
    name: str
    version: int
    blob: BlobRef
    holders: tuple[Holder, ...]


class FilePage(Message, frozen=True):
    files: tuple[Listed, ...]
    is_last: bool
    # The catalog's serial when the page was listed.
    serial: int


class ListFiles(Request[FilePage], frozen=True):
    """List one page of the names from `start` up to `stop`, in the order of their UTF-8 bytes."""

    start: bytes
    stop: bytes
    # None lists the newest versions. Otherwise all are listed, but of `start` only the later ones.
    after_version: Count | None = None


class BlobLocations(Message, frozen=True):
    # For each blob that a file or an owner needs.
    blobs: tuple[tuple[BlobRef, tuple[Holder, ...]], ...]


class LocateBlobs(Request[BlobLocations], frozen=True):
    digests: tuple[Digest, ...]


class ReportDamage(Request[Done], frozen=True):
    """Report copies as missing or corrupt. If that is a mistake, repair finds them again."""

    holder: Holder
    digests: tuple[Digest, ...]


class NodeUsage(Record, frozen=True):
    blobs: int = 0
    size_bytes: int = 0
    # What a draining node has yet to be rid of.
    unmoved_blobs: int = 0
    unmoved_bytes: int = 0


class StoreStatus(Message, frozen=True):
    files: int
    versions: int
    # Of the distinct content that files and jobs need; and of all the copies that are in reach.
    size_bytes: int
    stored_bytes: int
    # Counts of blobs.
    under_replicated: int
    lost: int
    # Copies that repair has yet to make; and what it has made since it last had nothing to do.
    pending_copies: int
    pending_bytes: int
    repaired_bytes: int
    holdings: dict[str, NodeUsage]
    # What holds repair up, if anything does.
    problem: str | None = None
    # By node name: the size of the blobs that it has in quarantine. Nodes with none are left out.
    quarantined_bytes: dict[str, int] = msgspec.field(default_factory=dict)


class DescribeStore(Request[StoreStatus], frozen=True):
    pass

"""What inference stores: pages of inputs, blocks of results, a job's model, and added models."""

from collections.abc import Iterable, Sequence
from hashlib import sha256
from typing import Any

import msgspec
from msgspec.structs import replace

from shoal.actors.replication.messages import BlobRef
from shoal.bus import Message, Record, unpack
from shoal.bus.atomic_files import require_format, split_version
from shoal.vision.containers.members import Member, VideoFrame
from shoal.vision.kinds import kind_named
from shoal.vision.kinds.base import Kind
from shoal.vision.migrations import ReleasedConfig, ReleasedResult
from shoal.vision.records import (
    DEFAULT_IMAGE_TIMEOUT_S,
    PARITY_FILE,
    DecodeConfig,
    ModelRequest,
    ModelSource,
    PreparedModel,
    PreprocessConfig,
    Result,
)

PAGE_FORMAT = 2
BLOCK_FORMAT = 2
BUNDLE_FORMAT = 2
# A model that was converted in an earlier format is converted again when it is used.
CONVERTED_FORMAT = 2
# A blob travels as one message, so results are cut off once they fill this much.
RESULT_BYTES = 4 << 20

# The version tag of a file that was not there when it was listed.
MISSING = b"missing"
# How long a folder or a server may take to answer before it counts as gone.
SOURCE_TIMEOUT_S = 2.5


class HeldBytes(Record, frozen=True, array_like=True, gc=False):
    """Where the process of `shoal run` keeps an input's bytes in memory, for its workers."""

    path: bytes
    offset: int
    size_bytes: int


class KeptColumn(Record, frozen=True, array_like=True):
    """A column of the user's table that the rows carry."""

    name: str
    # A serialized Arrow schema with this one field, if the table declares types.
    arrow_schema: bytes | None = None


class InputFile(
    Record,
    frozen=True,
    array_like=True,
    omit_defaults=True,
    gc=False,
    rename={"version_tag": "stamp"},
):
    """One input of a job."""

    # A path as the user gave it, or a URL. It is empty for an image that was given in memory.
    path: bytes
    # A version tag, which changes whenever the content may have.
    version_tag: bytes
    # Its content, if that is in the store. `error` says why it has none.
    blob: BlobRef | None = None
    error: str | None = None
    # Where in the page the user's order has it, if the page is sorted by where its blobs are.
    place: int | None = None
    # The name of the picture that is made from it, within the job's folder or prefix.
    target: str | None = None
    # What marks that picture as this work's own; see `picture_files.py`.
    picture_key: bytes | None = None
    # Whether the picture may also replace a file that lacks that mark.
    overwrites: bool = False
    # The path that its row has, if that is not `path`.
    listed_path: bytes | None = None
    # The image's size, if the listing has shown it.
    size_bytes: int | None = None
    # Where the image lies in the file, or in `blob`, if that holds many.
    member: Member | None = None
    # Stands for the image's content, if the client has had to read that; see `content_digest`.
    digest: bytes = b""
    # What its server says of its content, such as an ETag. It is equal for most equal files.
    checksum: bytes = b""
    # The values of the page's `kept_columns` by name, packed with msgpack.
    kept: bytes = b""
    # Whether `blob` is only the member, which the client has read and uploaded.
    is_extracted: bool = False
    held: HeldBytes | None = None
    # Never stored. The image's bytes, while the client has them.
    content: bytes | None = None

    @property
    def row_path(self) -> bytes:
        return self.path if self.listed_path is None else self.listed_path

    @property
    def frame(self) -> VideoFrame | None:
        return self.member if isinstance(self.member, VideoFrame) else None


class InputPage(Record, frozen=True, omit_defaults=True, rename={"probe_paths": "witnesses"}):
    """Up to a thousand consecutive inputs of a job."""

    base: bytes  # the folder that relative paths start from
    files: tuple[InputFile, ...]
    # The folders and prefixes that the files came from. While one is gone, its files wait.
    roots: tuple[bytes, ...] = ()
    kept_columns: tuple[KeptColumn, ...] = ()
    # Never stored. A node that sees none of these files does not have the job's folder.
    probe_paths: tuple[bytes, ...] = ()
    # Never stored. The folder in which pictures wait to be put in the store.
    outbox: bytes = b""
    # Never stored. Files whose folder has gone get error rows.
    skips_missing: bool = False
    # Never stored. The paths whose folder holds no other file of the whole page.
    only_files: frozenset[bytes] = frozenset()
    # Never stored.
    source_timeout_s: float = SOURCE_TIMEOUT_S

    def part(self, offset: int, count: int) -> "InputPage":
        return replace(self, files=self.files[offset : offset + count])

    def in_outbox(self, target: str) -> bytes:
        """Return the path at which an output image waits to be put in the store."""
        return b"%s/out-%s" % (self.outbox, sha256(target.encode()).hexdigest().encode())


def encode_page(page: InputPage) -> bytes:
    return msgspec.msgpack.encode([PAGE_FORMAT, page])


def decode_page(blob: bytes) -> InputPage:
    _, content = split_version(blob, PAGE_FORMAT, "a page of inputs")
    return msgspec.msgpack.decode(content, type=InputPage)


def encode_results(results: Iterable[Result]) -> bytes:
    return msgspec.msgpack.encode([BLOCK_FORMAT, list(results)])


def decode_results(blob: bytes) -> list[Result]:
    version, content = split_version(blob, BLOCK_FORMAT, "a block of rows")
    if version == 1:
        return [
            old.migrated() for old in msgspec.msgpack.decode(content, type=list[ReleasedResult])
        ]
    return msgspec.msgpack.decode(content, type=list[Result])


def join_results(blobs: Iterable[bytes]) -> bytes:
    """Concatenate blocks that `encode_results` has just made, without decoding their rows."""
    blocks = (msgspec.msgpack.decode(blob, type=tuple[int, list[msgspec.Raw]]) for blob in blobs)
    return msgspec.msgpack.encode([BLOCK_FORMAT, [row for _, rows in blocks for row in rows]])


def failures(results: Iterable[Result]) -> tuple[int, ...]:
    """Return the positions of the results that are errors."""
    return tuple(index for index, result in enumerate(results) if result.error)


class InferenceConfig(Message, frozen=True):
    """How a worker runs a model. The fields down to `pictures` decide the rows; see `reuse_key`."""

    model: PreparedModel
    # The `Params` of the model's kind, packed with msgpack.
    params: bytes
    decoding: DecodeConfig = DecodeConfig()
    # Where output images go: a folder or a store:// prefix, with its slash.
    pictures: bytes = b""
    image_timeout_s: float = DEFAULT_IMAGE_TIMEOUT_S
    batch_size: int | None = None
    # Whether to wait when a source of inputs has gone or the store is full, instead of failing.
    waits: bool = False
    # Whether a worker checks its engine against the expected outputs before it computes.
    checks_parity: bool = False
    # See `EngineResources`.
    has_streams: bool = False

    def open_kind(self, labels: Sequence[str] = ()) -> Kind[Any, Any]:
        return kind_named(self.model.kind).from_packed(self.params, self.model, labels)

    def reuse_key(self) -> tuple[object, ...]:
        """Return what must be equal for a row that was computed earlier to be used again."""
        return self.model.fingerprint, self.model.kind, self.params, self.decoding, self.pictures

    @property
    def store_prefix(self) -> str | None:
        """Where in the store the output images go, or None if they do not go there."""
        scheme, _, prefix = self.pictures.partition(b"://")
        return prefix.decode() if scheme == b"store" else None


class Variant(Record, frozen=True):
    """One way to run a model: an engine, a device and a precision."""

    model: PreparedModel
    # Its files in the store, by name. With none, they are in `model.folder` on this machine.
    files: tuple[tuple[str, BlobRef], ...]
    # The capabilities that a node must have, such as "cuda".
    needs: tuple[str, ...] = ()
    # Where its files are in the client's cache, if the nodes are on that machine.
    nearby: bytes = b""

    @property
    def has_expected_outputs(self) -> bool:
        return any(name == PARITY_FILE for name, _ in self.files)


class ModelBundle(Message, frozen=True):
    """The one form in which a model reaches a node: for `run`, a job, a graph's step or `serve`."""

    settings: InferenceConfig
    # A node takes the first that it can run, and that passes its check there.
    variants: tuple[Variant, ...]
    labels: BlobRef | None = None
    # The version of a model from `model add`.
    version: int | None = None
    # Whether local files are read where they are, or were uploaded.
    in_place: bool = True
    format: int = BUNDLE_FORMAT
    # JSON that names the model and its options, for the metadata of Parquet outputs.
    record: BlobRef | None = None


class ReleasedBundle(Message, frozen=True):
    """A bundle as release 0.1.0 stored it."""

    TAG = "Shipment"

    settings: ReleasedConfig
    variants: tuple[Variant, ...]
    labels: BlobRef | None
    version: int | None = None
    in_place: bool = True


def read_bundle(packed: bytes) -> ModelBundle:
    """Unpack a job's model, and migrate it if release 0.1.0 stored it."""
    stored = unpack(packed)
    if isinstance(stored, ModelBundle):
        require_format(stored.format, BUNDLE_FORMAT, "a job's model")
        return stored
    if isinstance(stored, ReleasedConfig):  # from `shoal run`
        stored = ReleasedBundle(stored, (Variant(stored.model, ()),), None)
    assert isinstance(stored, ReleasedBundle)
    old = stored.settings
    settings = InferenceConfig(
        model=old.model,
        params=old.packed_params(),
        decoding=DecodeConfig(old.exact, old.max_pixels),
        pictures=old.pictures,
        image_timeout_s=old.image_timeout_s,
        batch_size=old.batch_size,
        waits=old.waits,
    )
    return ModelBundle(settings, stored.variants, stored.labels, stored.version, stored.in_place)


class ConvertedModel(Message, frozen=True, rename={"model_request": "order"}):
    """The variants that `model add` made, which later jobs use if they ask for the same."""

    TAG = "Converted"

    model_request: ModelRequest
    has_gpu: bool
    variants: tuple[Variant, ...]
    format: int = CONVERTED_FORMAT
    # Stands for the zero-shot classes and the model of `--then`, if the variants have either.
    additions_digest: str = ""


class ModelVersion(Record, frozen=True, rename={"preprocess_config": "recipe"}):
    """One version of a model from `model add`."""

    name: str
    # A random number, so that a repeated request adds no second version.
    token: int
    # MODEL as the user wrote it.
    given_as: str
    source: ModelSource
    weights: BlobRef | None
    labels: BlobRef | None
    classes: int
    preprocess_config: PreprocessConfig
    added_at: float
    kind: str = "classify"
    version: int = 0
    # A packed `ConvertedModel`.
    converted: BlobRef | None = None
    # Options that it was added with, which its jobs use unless they give their own.
    defaults: dict[str, Any] = msgspec.field(default_factory=dict)
    # The classifier that a detector was added with.
    then: "ModelVersion | None" = None

    def __post_init__(self) -> None:
        if self.source.library == "segmenter":  # release 0.1.0 stored these as "image"
            msgspec.structs.force_setattr(self, "kind", "segment")

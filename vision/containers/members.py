"""Where an image lies within its container, and the limits on containers.

Listing a container gives an `Entry` for each image. Its member is all that a process on any machine
needs to read that image later. Members are stored with jobs, so their fields keep their order.
"""

from collections.abc import Callable
from typing import Literal

from shoal.bus import Record

ContainerType = Literal["zip", "tar", "parquet", "video"]
# Reads up to a number of bytes from an offset. Raises `Unreadable`.
ReadRange = Callable[[int, int], bytes]

_SUFFIXES: dict[ContainerType, tuple[str, ...]] = {
    "zip": (".zip", ".cbz"),
    "tar": (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tbz2", ".tar.xz", ".txz", ".tar.zst"),
    "parquet": (".parquet",),
    "video": (
        *(".mp4", ".m4v", ".mov", ".3gp", ".mkv", ".webm", ".avi", ".wmv", ".asf", ".flv"),
        *(".mpg", ".mpeg", ".vob", ".ts", ".mts", ".m2ts", ".ogv", ".mxf"),
    ),
}
CONTAINER_SUFFIXES = tuple(suffix for suffixes in _SUFFIXES.values() for suffix in suffixes)

MAX_MEMBERS = 5_000_000
MAX_MEMBER_BYTES = 256 << 20
MAX_NAME_BYTES = 4096
# An archive may expand to this many times its size, and always to this many bytes.
MAX_EXPANSION = 200
ALWAYS_ALLOWED_BYTES = 300 << 20

TOO_MANY_MEMBERS = f"the archive has over {MAX_MEMBERS:,} members; split it"
MEMBER_TOO_LARGE = f"it is over {MAX_MEMBER_BYTES >> 20} MiB, the limit for an archive's member"
EXPANDS_TOO_MUCH = (
    f"the archive expands to over {MAX_EXPANSION} times its size; unpack it, if you trust it"
)
HAS_CHANGED = "the file has changed since it was listed"


class ZipMember(Record, frozen=True, array_like=True, tag="z", gc=False):
    # The position of the member's local header in the archive.
    offset: int
    stored_bytes: int
    size_bytes: int
    method: int
    crc: int


class TarMember(Record, frozen=True, array_like=True, tag="t", gc=False):
    # The position of the member's header in the uncompressed archive.
    offset: int
    size_bytes: int
    # Shows whether the archive still has this member at that offset.
    header_crc: int
    is_compressed: bool


class ParquetRow(Record, frozen=True, array_like=True, tag="p", gc=False):
    column: str
    number: int


class VideoFrame(Record, frozen=True, array_like=True, tag="v", gc=False):
    # Its position among all the video's frames, and when it is shown.
    number: int
    time_s: float
    # In the stream's time base: its own timestamp, and those of the keyframe to decode it from.
    pts: int
    key_pts: int
    key_dts: int
    # Shows whether the video has been replaced.
    file_bytes: int


Member = ZipMember | TarMember | ParquetRow | VideoFrame


class Entry(Record, frozen=True, array_like=True, omit_defaults=True, gc=False):
    """An image in a container, or an error. An error without a name is the container's own."""

    name: bytes
    member: Member | None = None
    error: str | None = None
    # A hash that identifies the content, if listing had to read the content.
    digest: bytes = b""
    # Its bytes, if reading them later would take another pass over the container.
    content: bytes | None = None


def container_type(name: str) -> ContainerType | None:
    name = name.lower()
    if not name.endswith(CONTAINER_SUFFIXES):
        return None
    return next(found for found, suffixes in _SUFFIXES.items() if name.endswith(suffixes))


def expands_too_much(expanded_bytes: int, archive_bytes: int) -> bool:
    return expanded_bytes > max(ALWAYS_ALLOWED_BYTES, MAX_EXPANSION * archive_bytes)


def is_read_in_sequence(member: Member | None) -> bool:
    """Whether reaching the member means decompressing what comes before it."""
    return isinstance(member, ParquetRow) or (
        isinstance(member, TarMember) and member.is_compressed
    )

"""Reading where a HEIF file keeps its pictures, as ISO/IEC 23008-12 lays that out.

A file is a tree of boxes. Its `meta` box lists items, such as a coded tile, a grid of tiles or a
preview, with their properties, the references between them, and the places of their bytes.
"""

import struct
from collections import defaultdict
from dataclasses import dataclass, field

from .iso_boxes import boxes_in

MAX_EXTENTS = 16
# How `iloc` says that an item's offsets count from the start of the file, or of the `idat` box.
_IN_FILE, _IN_IDAT = 0, 1


@dataclass
class HeifItem:
    type: bytes = b""
    # By the type of their box, in the order in which they apply.
    properties: list[tuple[bytes, bytes]] = field(default_factory=list)
    # By the type of the reference: the numbers of the items that this one refers to.
    references: dict[bytes, list[int]] = field(default_factory=dict)
    extents: list[memoryview] = field(default_factory=list)

    def property(self, box_type: bytes, prefix: bytes = b"") -> bytes | None:
        found = (body for name, body in self.properties if name == box_type)
        return next((body for body in found if body.startswith(prefix)), None)

    def content(self) -> bytes:
        return b"".join(self.extents)

    def size(self) -> tuple[int, int]:
        """Return its width and height as it is stored, before any rotation."""
        width, height = struct.unpack_from(">II", self.property(b"ispe") or b"", 4)
        return width, height


class _Fields:
    """Reads the big-endian numbers of a box that begins with a version and flags."""

    def __init__(self, body: memoryview) -> None:
        self._body, self.offset = body, 0
        self.version, self.flags = self.take(1), self.take(3)

    def take(self, size_bytes: int) -> int:
        start, self.offset = self.offset, self.offset + size_bytes
        if self.offset > len(self._body):
            raise ValueError("a box is cut short")
        return int.from_bytes(self._body[start : self.offset])

    def rest(self) -> memoryview:
        return self._body[self.offset :]


def read_items(content: bytes) -> tuple[int, dict[int, HeifItem]]:
    """Return the number of the primary item, and all items by their numbers.

    Raises `ValueError`, `LookupError` or `struct.error` if the file is not laid out as expected.
    """
    whole = memoryview(content)
    meta = dict(boxes_in(_Fields(dict(boxes_in(whole))[b"meta"]).rest()))
    items: defaultdict[int, HeifItem] = defaultdict(HeifItem)
    _read_types(_Fields(meta[b"iinf"]), items)
    _read_properties(meta[b"iprp"], items)
    if b"iref" in meta:
        _read_references(_Fields(meta[b"iref"]), items)
    places = {_IN_FILE: whole, _IN_IDAT: meta.get(b"idat", whole[:0])}
    _read_extents(_Fields(meta[b"iloc"]), places, items)
    primary = _Fields(meta[b"pitm"])
    return primary.take(4 if primary.version else 2), dict(items)


def _read_types(fields: _Fields, items: defaultdict[int, HeifItem]) -> None:
    fields.take(4 if fields.version else 2)
    for _, body in boxes_in(fields.rest()):
        entry = _Fields(body)
        item = items[entry.take(4 if entry.version > 2 else 2)]
        is_protected = entry.take(2)
        item.type = b"" if is_protected else bytes(entry.rest()[:4])


def _read_properties(body: memoryview, items: defaultdict[int, HeifItem]) -> None:
    boxes = list(boxes_in(body))
    properties = [(name, bytes(content)) for name, content in boxes_in(dict(boxes)[b"ipco"])]
    for fields in (_Fields(content) for name, content in boxes if name == b"ipma"):
        # The highest bit of an index says whether the property is essential.
        index_bytes, mask = (2, 0x7FFF) if fields.flags & 1 else (1, 0x7F)
        for _ in range(fields.take(4)):
            item = items[fields.take(4 if fields.version else 2)]
            indexes = [fields.take(index_bytes) & mask for _ in range(fields.take(1))]
            item.properties += (properties[index - 1] for index in indexes if index)


def _read_references(fields: _Fields, items: defaultdict[int, HeifItem]) -> None:
    number = "I" if fields.version else "H"
    for name, body in boxes_in(fields.rest()):
        source, count = struct.unpack_from(f">{number}H", body)
        targets = struct.unpack_from(f">{count}{number}", body, struct.calcsize(f">{number}H"))
        items[source].references[name] = list(targets)


def _read_extents(
    fields: _Fields, places: dict[int, memoryview], items: defaultdict[int, HeifItem]
) -> None:
    offset_bytes, length_bytes = divmod(fields.take(1), 16)
    base_bytes, index_bytes = divmod(fields.take(1), 16)
    number_bytes = 4 if fields.version > 1 else 2
    for _ in range(fields.take(number_bytes)):
        item = items[fields.take(number_bytes)]
        place = places[fields.take(2) & 0xF if fields.version else _IN_FILE]
        is_in_other_file, base, count = fields.take(2), fields.take(base_bytes), fields.take(2)
        if is_in_other_file or count > MAX_EXTENTS:
            raise ValueError("an item is stored in an unusual way")
        for _ in range(count):
            fields.take(index_bytes if fields.version else 0)
            start, length = base + fields.take(offset_bytes), fields.take(length_bytes)
            if start + length > len(place):
                raise ValueError("the file is truncated")
            item.extents.append(place[start : start + length])

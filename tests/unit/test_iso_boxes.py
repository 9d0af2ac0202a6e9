"""The boxes of HEIF and JPEG XL files."""

import random
import struct
from io import BytesIO

import pytest

from shoal.vision.images.iso_boxes import MAX_BOXES, boxes_in, truncated_box


def short(box_type, body):
    return struct.pack(">I4s", 8 + len(body), box_type) + body


def long(box_type, body):
    return struct.pack(">I4sQ", 1, box_type, 16 + len(body)) + body


def bodies(content):
    return [(box_type, bytes(body)) for box_type, body in boxes_in(memoryview(content))]


@pytest.mark.parametrize("seed", range(20))
def test_boxes_are_read_with_each_form_of_size(seed):
    rng = random.Random(seed)
    boxes = [(rng.randbytes(4), rng.randbytes(rng.randrange(30))) for _ in range(rng.randrange(8))]
    content = b"".join(rng.choice([short, long])(*box) for box in boxes)
    assert bodies(content) == boxes
    assert bodies(content + b"\0\0\0\0mdatrest") == [*boxes, (b"mdat", b"rest")]
    assert truncated_box(BytesIO(content)) is None


@pytest.mark.parametrize("box", [short, long])
def test_the_box_that_a_file_ends_within_is_named(box):
    start, last = short(b"ftyp", b"heic"), box(b"mdat", bytes(20))
    found = [truncated_box(BytesIO(start + last[:size])) for size in range(8, len(last) + 1)]
    assert found == [b"mdat"] * (len(last) - 8) + [None]


def test_a_size_smaller_than_its_header_still_moves_on():
    content = struct.pack(">I4s", 2, b"aaaa") + struct.pack(">I4sQ", 1, b"bbbb", 0)
    assert bodies(content + short(b"cccc", b"c")) == [
        (b"aaaa", b""),
        (b"bbbb", b""),
        (b"cccc", b"c"),
    ]


def test_too_many_boxes_are_refused():
    assert len(bodies(short(b"free", b"") * (MAX_BOXES - 1))) == MAX_BOXES - 1
    with pytest.raises(ValueError, match="10,000 boxes"):
        bodies(short(b"free", b"") * MAX_BOXES)

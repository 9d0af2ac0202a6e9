"""JPEG XL, which libjxl decodes. The size is read here, so that a huge picture is refused first."""

from typing import BinaryIO

import numpy as np
from PIL import Image

from . import depth
from .inputs import BadImage
from .iso_boxes import boxes_in

_CODESTREAM, _CONTAINER = b"\xff\x0a", b"\0\0\0\x0cJXL "
# libjxl works in floating point.
PIXEL_BYTES = 32
# Width to height, by the header's `ratio` from 1 on.
_RATIOS = (1, 1), (12, 10), (4, 3), (3, 2), (16, 9), (5, 4), (2, 1)
_SIDE_BITS = 9, 13, 18, 30


def is_jpeg_xl(start: bytes) -> bool:
    return start.startswith((_CODESTREAM, _CONTAINER))


class JpegXlImage:
    """A JPEG XL file whose header has been read."""

    def __init__(self, file: BinaryIO, bits: int | None) -> None:
        file.seek(0)
        self._content, self._bits = file.read(), bits
        self.size = _declared_size(_codestream_start(self._content))
        self.assumed_bits: int | None = None

    def peak_bytes(self) -> int:
        return self.size[0] * self.size[1] * PIXEL_BYTES

    def decode(self) -> Image.Image:
        """Return the first frame, which libjxl turns upright."""
        from imagecodecs import jpegxl_decode

        pixels = np.atleast_3d(jpegxl_decode(self._content, 0, numthreads=1))
        picture, self.assumed_bits = depth.from_array(pixels[..., :4], self._bits)
        self.size = picture.size
        return picture


def _codestream_start(content: bytes) -> bytes:
    if content.startswith(_CODESTREAM):
        return content[:16]
    for box_type, body in boxes_in(memoryview(content)):
        start = 4 if box_type == b"jxlp" else 0  # the number of the part
        if box_type in (b"jxlc", b"jxlp") and len(body) > start:
            return bytes(body[start : start + 16])
    raise BadImage("cannot decode the image: the file is truncated")


def _declared_size(start: bytes) -> tuple[int, int]:
    """Read the codestream's SizeHeader, whose fields begin at the lowest bit."""
    bits = int.from_bytes(start[len(_CODESTREAM) :], "little")

    def take(count: int) -> int:
        nonlocal bits
        bits, value = divmod(bits, 1 << count)
        return value

    is_small = take(1)

    def side() -> int:
        return 8 * (take(5) + 1) if is_small else take(_SIDE_BITS[take(2)]) + 1

    height, ratio = side(), take(3)
    return (height * _RATIOS[ratio - 1][0] // _RATIOS[ratio - 1][1] if ratio else side()), height

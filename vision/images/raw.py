"""Camera RAW files. Many are TIFFs whose first picture is only a thumbnail.

Developing the sensor's data takes many times as long as decoding the JPEG preview that most cameras
put beside it, so the preview is used wherever it is large enough.
"""

from collections.abc import Mapping
from contextlib import suppress
from io import BytesIO
from typing import Any, BinaryIO

from PIL import ExifTags, Image, TiffImagePlugin

from . import jpeg
from .inputs import BadImage

# A preview counts as full size from this share of the sensor's shorter side.
FULL_SIZE_SHARE = 0.9
# With an aspect ratio further than this from the sensor's, a preview is cropped or has bars.
ASPECT_TOLERANCE = 0.03
# The peak memory for each pixel of the sensor, while it is developed.
DEVELOPING_PIXEL_BYTES = 20
# By LibRaw's `flip`, in which this bit swaps the sides.
_SIDEWAYS = 4
_UPRIGHT = {
    1: Image.Transpose.FLIP_LEFT_RIGHT,
    2: Image.Transpose.FLIP_TOP_BOTTOM,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.TRANSPOSE,
    5: Image.Transpose.ROTATE_90,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
}

# By their offset: Canon's CRW, CR2 and CR3, and Fujifilm's, Olympus's, Panasonic's and Minolta's.
_SIGNATURES = {
    0: (b"FUJIFILMCCD-RAW", b"IIRO", b"IIRS", b"MMOR", b"IIU\0", b"\0MRM"),
    6: (b"HEAPCCDR",),
    8: (b"CR\x02\0", b"crx "),
}
# Photometric interpretations: a colour filter array, and linear sensor data.
_SENSOR_DATA = 32803, 34892


class RawPhoto:
    """A RAW file whose header has been read. It raises what rawpy does."""

    assumed_bits = None

    def __init__(self, file: BinaryIO, least_px: int | None, enough_px: int | None) -> None:
        """The picture will have no side under `least_px`; without that, it is of full size.

        It may be decoded smaller, with no side under `enough_px`.
        """
        import rawpy

        self._least_px, self._enough_px = least_px, enough_px
        self._raw = rawpy.RawPy()
        file.seek(0)
        self._raw.open_buffer(file)
        sizes = self._raw.sizes
        self._sensor, self._flip = (sizes.width, sizes.height), sizes.flip
        self.size = (sizes.height, sizes.width) if self._flip & _SIDEWAYS else self._sensor

    def peak_bytes(self) -> int:
        return self.size[0] * self.size[1] * DEVELOPING_PIXEL_BYTES

    def decode(self) -> Image.Image:
        """Return the upright picture."""
        with self._raw:
            if preview := self._preview():
                return preview
            is_half_enough = bool(self._enough_px and min(self.size) >= 2 * self._enough_px)
            pixels = self._raw.postprocess(use_camera_wb=True, half_size=is_half_enough)
        picture = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
        if not is_half_enough:
            self.size = picture.size  # some sensors' pixels are not square
        return picture

    def _preview(self) -> Image.Image | None:
        """Return the upright preview, unless it is missing, damaged, too small or cropped."""
        import rawpy

        with suppress(rawpy.LibRawError, OSError, BadImage, Image.DecompressionBombError):
            found = self._raw.extract_thumb()
            if not isinstance(found.data, bytes):
                return self._if_fit(Image.fromarray(found.data))
            jpeg.require_no_hole(content := BytesIO(found.data))
            return self._if_fit(Image.open(content, formats=["JPEG"]))
        return None

    def _if_fit(self, preview: Image.Image) -> Image.Image | None:
        full_px = FULL_SIZE_SHARE * min(self._sensor)
        is_as_sensor = _has_aspect(preview.size, self._sensor)
        if min(preview.size) < min(self._least_px or full_px, full_px):
            return None
        # Some cameras store the preview upright already.
        if not (is_as_sensor or _has_aspect(preview.size, self.size)):
            return None
        if self._enough_px:
            preview.draft(None, (self._enough_px, self._enough_px))
        picture = preview.convert("RGB")
        picture.info.clear()  # its own orientation must not turn it again
        turn = _UPRIGHT.get(self._flip) if is_as_sensor else None
        return picture if turn is None else picture.transpose(turn)


def _has_aspect(size: tuple[int, int], other: tuple[int, int]) -> bool:
    return abs(size[0] * other[1] / max(1, size[1] * other[0]) - 1) <= ASPECT_TOLERANCE


def is_thumbnail(tags: Mapping[int, Any]) -> bool:
    """Whether a TIFF's page says that it is a reduced copy of another picture."""
    subfile_type = tags.get(ExifTags.Base.NewSubfileType)
    return isinstance(subfile_type, int) and bool(subfile_type & 1)


def is_raw(file: BinaryIO) -> bool:
    file.seek(0)
    start = file.read(16)
    if any(start.startswith(signatures, offset) for offset, signatures in _SIGNATURES.items()):
        return True
    with suppress(SyntaxError, ValueError, OverflowError, OSError):  # no TIFF, or a damaged one
        is_big_tiff = b"+" in start[2:4]
        tags = TiffImagePlugin.ImageFileDirectory_v2(start if is_big_tiff else start[:8])
        file.seek(tags.next)
        tags.load(file)
        return (
            ExifTags.Base.DNGVersion in tags
            or tags.get(ExifTags.Base.PhotometricInterpretation) in _SENSOR_DATA
            or (is_thumbnail(tags) and ExifTags.Base.SubIFDs in tags)
        )
    return False

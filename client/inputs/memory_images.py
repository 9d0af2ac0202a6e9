"""Turning an image in the caller's memory into the bytes of a file, without loss."""

import io
import sys
from contextlib import suppress
from typing import Any

from shoal.client.errors import UsageError
from shoal.vision.containers.members import MAX_MEMBER_BYTES
from shoal.vision.images.inputs import BadImage

_CHANNELS = 1, 3, 4
# Others are converted to RGB, or with transparency to RGBA.
_TIFF_MODES = "1", "L", "RGB", "CMYK", "LAB", "I", "I;16", "I;16B", "F"
# An online request takes no larger file, so a larger picture is compressed.
MAX_UNCOMPRESSED_BYTES = 31 << 20


def is_picture(value: Any) -> bool:
    pillow = sys.modules.get("PIL.Image")
    return bool(pillow and isinstance(value, pillow.Image))


def is_array(value: Any) -> bool:
    """Whether it is an array or a tensor of numbers. One of paths or objects is just iterable."""
    if not (hasattr(value, "__array__") and hasattr(value, "dtype") and hasattr(value, "shape")):
        return False
    return getattr(value.dtype, "kind", "f") in "buif" and not hasattr(value, "iloc")


class MemoryImage:
    """A PIL image, an array, the bytes of a file, or an open file."""

    def __init__(self, value: Any) -> None:
        """Raises `UsageError` for an array that is no image."""
        self._value = value
        self._has_channels_first = is_array(value) and _has_channels_first(tuple(value.shape))
        name = getattr(value, "name", None) if hasattr(value, "read") else None
        # What its row has as its path.
        self.name = name if isinstance(name, str) else ""

    def content(self) -> bytes:
        """Raises `BadImage`, or `UsageError` for an array's values."""
        value = self._value
        try:
            if isinstance(value, bytes | bytearray | memoryview):
                content = bytes(value)
            elif is_picture(value):
                content = _encoded(value)
            elif is_array(value):
                content = _encoded(_as_picture(value, self._has_channels_first))
            else:
                content = self._read()
        except UsageError:
            raise
        except (OSError, ValueError, SyntaxError) as error:  # closed, or lazily read and damaged
            raise BadImage(f"cannot read the image: {error}") from None
        if len(content) > MAX_MEMBER_BYTES:
            raise BadImage(f"an image in memory may take at most {MAX_MEMBER_BYTES >> 20} MiB")
        return content

    def frozen(self) -> "MemoryImage":
        """Take the content now, whatever later happens to the caller's object."""
        with suppress(BadImage):  # it fails in the same way when it is listed
            self._value = self.content()
        return self

    def _read(self) -> bytes:
        # A buffer that has just been written to stands at its end.
        if getattr(self._value, "seekable", bool)():
            self._value.seek(0)
        content = self._value.read(MAX_MEMBER_BYTES + 1)
        if not isinstance(content, bytes):
            raise UsageError('open the file in binary mode, with "rb"')
        return content


def _has_channels_first(shape: tuple[int, ...]) -> bool:
    if all(shape) and (len(shape) == 2 or (len(shape) == 3 and shape[2] in _CHANNELS)):
        return False
    if all(shape) and len(shape) == 3 and shape[0] in _CHANNELS:
        return True
    raise UsageError(
        f"an array of shape {shape} is no image: give (height, width), or 1, 3 or 4 channels "
        "before or after those. For several images, give a list or a fourth dimension"
    )


def _as_picture(value: Any, has_channels_first: bool) -> Any:
    import numpy as np

    from shoal.vision.images import depth

    if hasattr(value, "detach"):  # PyTorch's
        value = value.detach().cpu()
        value = value.float() if value.is_floating_point() else value
    pixels = np.moveaxis(np.asarray(value), 0, 2) if has_channels_first else np.atleast_3d(value)
    if pixels.dtype.kind != "b" and pixels.dtype != np.uint8:
        low, high, is_float = pixels.min(), pixels.max(), pixels.dtype.kind == "f"
        # Resizing in floating point overshoots a little.
        margin = depth.OVERSHOOT if is_float else 0
        white = 1 if is_float and high <= 1 + margin else 255
        if not (low >= -margin * white and high <= (255 * (1 + margin) if is_float else 65535)):
            raise UsageError(
                f"an array's values run from {low:g} to {high:g}; give pixels from 0 to 1 or "
                "from 0 to 255, before any normalising"
            )
        if white == 255 and (is_float or (high <= 255 and pixels.dtype != np.uint16)):
            pixels = np.clip(np.round(pixels), 0, 255).astype(np.uint8)
    return depth.from_array(pixels).image


def _encoded(picture: Any) -> bytes:
    """Write a TIFF of the picture, upright as its EXIF orientation says."""
    from shoal.vision.images.decode import upright_turn

    picture.load()
    turn = upright_turn(picture)
    if picture.has_transparency_data:
        picture = picture.convert("RGBA")
    elif picture.mode not in _TIFF_MODES:
        picture = picture.convert("RGB")
    # A copy has none of the tags of a TIFF that the picture came from.
    picture = picture.copy() if turn is None else picture.transpose(turn)
    picture.info = {}
    is_large = picture.width * picture.height * len(picture.getbands()) > MAX_UNCOMPRESSED_BYTES
    file = io.BytesIO()
    picture.save(file, "TIFF", compression="tiff_adobe_deflate" if is_large else "raw")
    return file.getvalue()

"""From a file to the picture that a viewer would show: upright, 8-bit RGB, on white."""

import errno
import os
import struct
import warnings
from typing import BinaryIO

import numpy as np
import pillow_heif
from PIL import ExifTags, Image, UnidentifiedImageError

from .sources import BadImage, Unreadable

# Pillow knows others, and for some, such as EPS, would start another program. JPEG covers MPO.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "TIFF", "BMP", "AVIF", "HEIF")
MAX_HEIF_BOXES = 1000

_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

pillow_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)
warnings.filterwarnings("ignore", module="PIL")  # one for each odd EXIF block would fill the log


def decode(
    file: BinaryIO, max_pixels: int, enough_px: int | None = None, as_stored: bool = False
) -> Image.Image:
    """The first frame. A JPEG may come out smaller, but with no side under `enough_px`.

    `as_stored` keeps the file's own values, such as a palette's indexes.
    """
    if not file.read(1):
        raise BadImage("the file is empty")
    over_the_limit = f"over the limit of {max_pixels / 1e6:g} MP; --max-megapixels raises it"
    # Pillow raises only at twice this, but does so before opening a GIF takes the memory.
    Image.MAX_IMAGE_PIXELS = max(1, max_pixels)
    try:
        image = Image.open(file, formats=FORMATS)
        if image.width * image.height > max_pixels:
            raise BadImage(f"{image.width} x {image.height} pixels is {over_the_limit}")
        if enough_px and image.format in ("JPEG", "MPO"):
            image.draft(None, (enough_px, enough_px))
        image.load()
        if image.format == "HEIF" and _is_cut_short(file):
            raise BadImage("cannot decode the image: the file is truncated")
        turn = _turn(image)
        rgb = image if as_stored else _to_rgb(image)
        return rgb if turn is None else rgb.transpose(turn)
    except BadImage:
        raise
    except Image.DecompressionBombError:
        raise BadImage(f"the picture is far {over_the_limit}") from None
    except UnidentifiedImageError:
        raise BadImage("not an image in a supported format, or its header is damaged") from None
    except Exception as error:  # decoders raise nearly anything on damaged data
        # A damaged file can make a decoder seek to nowhere; any other number is the disk's.
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
            raise Unreadable(f"cannot read the file: {error.strerror}") from None
        reason = str(error).strip() or type(error).__name__
        raise BadImage(f"cannot decode the image: {reason}") from None


def _is_cut_short(file: BinaryIO) -> bool:
    """The HEIF decoder leaves missing tiles blank, and says nothing. The boxes give their sizes."""
    end, at = file.seek(0, os.SEEK_END), 0
    for _ in range(MAX_HEIF_BOXES):
        file.seek(min(at, end))
        size, kind, long_size = struct.unpack(">I4sQ", file.read(16).ljust(16, b"\0"))
        at += long_size if size == 1 else size
        if size == 0 or at > end:
            return bool(at > end and kind == b"mdat")
    return False


def _turn(image: Image.Image) -> Image.Transpose | None:
    # ImageOps.exif_transpose also rewrites the EXIF block, which fails on many cameras' files.
    try:
        return _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # damaged metadata does not spoil the pixels
        return None


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "F" or image.mode.startswith("I"):
        image = _to_8_bits(image)
    if image.has_transparency_data:
        # Dropping alpha would show the model whatever happens to lie under it.
        rgba = image.convert("RGBA")
        image = Image.new("RGB", image.size, "white")
        image.paste(rgba, mask=rgba)
    return image if image.mode == "RGB" else image.convert("RGB")


def _to_8_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips deep grey to white."""
    values = np.asarray(image)
    if image.mode.startswith("I;16"):
        grey = (values >> 8).astype(np.uint8)
    else:
        grey = _scale_by_range(values, is_float=image.mode == "F")
    if (transparent := image.info.get("transparency")) is not None:
        grey[values == transparent] = 255
    return Image.fromarray(grey)


def _scale_by_range(values: np.ndarray, is_float: bool) -> np.ndarray:
    """32-bit files do not say what white is. Take the usual scale that the values fit."""
    levels = np.nan_to_num(values.astype(np.float32), copy=False, posinf=0, neginf=0)
    low, high = float(levels.min()), float(levels.max())
    for white in (1, 255, 65535) if is_float else (255, 65535):
        # Resampling and sharpening overshoot a little.
        if low >= -0.25 * high and high <= 1.25 * white:
            low, high = 0, white
            break
    scale = 255 / ((high - low) or 1)
    levels *= scale
    levels -= low * scale
    grey: np.ndarray = levels.round().clip(0, 255).astype(np.uint8)
    return grey

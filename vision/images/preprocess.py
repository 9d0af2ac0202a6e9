"""From an input to the pixels that an engine takes. The engine itself normalises them.

The exact mode gives the very pixels that the model's own library gives, down to how
they round. The fast mode scales only the part that is kept, with SIMD instructions, which rounds
some pixels otherwise. It first reduces a much larger picture cheaply.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

import numpy as np
from PIL import Image

from shoal.vision.records import DecodeConfig, PreprocessConfig

from .decode import EncodedImage
from .decode_budget import process_budget
from .inputs import open_input
from .placement import Size, place
from .resizers import TORCHVISION_FILTERS, resize_as_opencv, resize_as_torchvision
from .simd_resize import resize_quickly

# The cheap reductions stop this many times above the final size, and leave the rest to the filter.
JPEG_MARGIN = 2
# How far beyond a crop the widest filter reads, in pixels of the result, and one for rounding.
FILTER_REACH_PX = 4
# A sliver such as 1 x 50,000 would fill the memory if all of it were scaled up.
MAX_SCALED_PIXELS = 16_000_000


# A path or a URL; or an open file, which is closed after use.
Input = bytes | BinaryIO


@contextmanager
def open_image(
    source: Input,
    max_pixels: int,
    enough_px: int | None = None,
    bits: int | None = None,
    least_px: int | None = None,
) -> Iterator[EncodedImage]:
    """Open an image without decoding it. Raises `BadImage`.

    Reserve its memory from the `DecodeBudget` before decoding it.
    """
    with open_input(source) if isinstance(source, bytes) else source as file:
        yield EncodedImage(file, max_pixels, enough_px, bits, least_px)


def load_picture(
    source: Input,
    max_pixels: int,
    enough_px: int | None = None,
    bits: int | None = None,
    least_px: int | None = None,
) -> Image.Image:
    """Decode a whole image as RGB. Raises `BadImage`."""
    with (
        open_image(source, max_pixels, enough_px, bits, least_px) as image,
        process_budget().reserve(image.peak_bytes()),
    ):
        return image.decode()


@contextmanager
def open_for_model(
    source: Input, preprocess_config: PreprocessConfig, decoding: DecodeConfig
) -> Iterator[EncodedImage]:
    """Open an image that will be scaled for a model, and reserve the memory to decode it."""
    needed_px = preprocess_config.needed_px
    enough_px = None if decoding.exact else JPEG_MARGIN * needed_px
    with (
        open_image(source, decoding.max_pixels, enough_px, decoding.bits, needed_px) as image,
        process_budget().reserve(image.peak_bytes(keeps_grey=True)),
    ):
        yield image


def load_pixels(
    source: Input, preprocess_config: PreprocessConfig, decoding: DecodeConfig
) -> np.ndarray:
    """Decode an image, and scale and crop it for a model. Raises `BadImage`."""
    with open_for_model(source, preprocess_config, decoding) as image:
        return decode_and_fit(image, preprocess_config, decoding.exact)


def decode_and_fit(image: EncodedImage, config: PreprocessConfig, exact: bool) -> np.ndarray:
    """Decode as much of an image as the model will see, and scale and crop it."""
    shares = 1.0, 1.0
    if size := image.heic_size:
        scaled, kept, _ = place(size, config)
        across, down = (
            (part + 2 * FILTER_REACH_PX) / whole for part, whole in zip(kept, scaled, strict=True)
        )
        shares = across, down
    picture = image.decode(keeps_grey=True, shares=shares)
    return fit(picture, config, exact, image.full_size)


def fitted_preview(image: EncodedImage, config: PreprocessConfig) -> np.ndarray | None:
    """Scale and crop a HEIC's preview, if it has one that shows the photo and is large enough."""
    photo = image.heic_photo()
    preview = photo.preview(config.needed_px) if photo else None
    return fit(preview, config, False, image.heic_size) if preview else None


def fit(
    picture: Image.Image, config: PreprocessConfig, exact: bool, full_size: Size | None = None
) -> np.ndarray:
    """Scale and crop a picture that is in RGB or mode L, and may be reduced from `full_size`."""
    mode = "L" if len(config.mean) == 1 else "RGB"
    if mode == "L" and picture.mode != "L":
        picture = picture.convert("L")
    scaled_size, (width, height), (left, top) = place(full_size or picture.size, config)
    is_sliver = scaled_size[0] * scaled_size[1] > MAX_SCALED_PIXELS and scaled_size != picture.size
    takes_shortcut = not exact and config.convention != "opencv"
    if (is_sliver or takes_shortcut) and min(left, top) >= 0:
        x, y = picture.width / scaled_size[0], picture.height / scaled_size[1]
        right = min((left + width) * x, picture.width)
        bottom = min((top + height) * y, picture.height)
        box = left * x, top * y, right, bottom
        if not exact:
            pixels = resize_quickly(picture, (width, height), config.interpolation, box)
            return pixels if picture.mode == mode else pixels.repeat(3, axis=2)
        result = picture.resize((width, height), _filter_of(config), box)
    else:
        result = Image.new(mode, (width, height), _border_colour(config))
        result.paste(_resized(picture, scaled_size, config, exact), (-left, -top))
    if result.mode != mode:
        result = result.convert(mode)
    return np.asarray(result).reshape(height, width, -1)


def _resized(
    picture: Image.Image, size: Size, config: PreprocessConfig, exact: bool
) -> Image.Image:
    interpolation = config.interpolation
    if config.convention == "opencv" and interpolation == "bilinear":
        pixels = resize_as_opencv(np.atleast_3d(np.asarray(picture)), *size)
    elif config.convention == "transformers" and exact and interpolation in TORCHVISION_FILTERS:
        pixels = resize_as_torchvision(np.atleast_3d(np.asarray(picture)), *size, interpolation)
    elif exact:
        return picture.resize(size, _filter_of(config))
    else:
        pixels = resize_quickly(picture, size, interpolation, (0, 0, *picture.size))
    return Image.fromarray(pixels[..., 0] if picture.mode == "L" else pixels)


def _filter_of(config: PreprocessConfig) -> Image.Resampling:
    return Image.Resampling[config.interpolation.upper()]


def _border_colour(config: PreprocessConfig) -> tuple[int, ...]:
    if config.fit == "border" and config.border_level is None:
        return tuple(round(255 * level) for level in config.mean)
    return (config.border_level or 0,) * len(config.mean)

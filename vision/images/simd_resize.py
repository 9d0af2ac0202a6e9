"""Resizing with Pillow's filters in SIMD instructions, which is several times faster."""

import numpy as np
from PIL import Image

from .placement import Size

try:
    import cykooz_resizer as simd
except ImportError:  # it is built only for x86-64
    simd = None

# The cheap reduction stops this many times above the final size, and leaves the rest to the filter.
REDUCE_MARGIN = 3.0
# A larger picture, or a tall sliver, is left to Pillow, which makes no copy of all its rows.
MAX_COPIED_PIXELS = 2_000_000
_FILTERS = {"bilinear": "bilinear", "bicubic": "catmull_rom", "lanczos": "lanczos3"}


def resize_quickly(
    picture: Image.Image, size: Size, interpolation: str, box: tuple[float, float, float, float]
) -> np.ndarray:
    """Scale the box of an RGB or L picture. Returns height x width x channels."""
    (width, height), (left, top, right, bottom) = size, box
    is_small = max(width, picture.width) * picture.height <= MAX_COPIED_PIXELS
    if not (simd and is_small and interpolation in _FILTERS):
        resized = picture.resize(size, Image.Resampling[interpolation.upper()], box, REDUCE_MARGIN)
        return np.asarray(resized).reshape(height, width, -1)
    pixel_type = simd.PixelType.U8 if picture.mode == "L" else simd.PixelType.U8x3
    # Through bytes, since the library's way with Pillow's images depends on Pillow's internals.
    pixels = simd.ImageData(*picture.size, pixel_type, picture.tobytes())
    # Rounding must not take the box beyond the picture, which the library would refuse.
    across = simd.CropBox(left, 0, right - left - 1e-9, picture.height)
    down = simd.CropBox(0, top, width, bottom - top - 1e-9)
    algorithm = simd.ResizeAlg.convolution(simd.FilterType[_FILTERS[interpolation]])
    # Pillow rounds to bytes after scaling across. Left alone, the library would scale down first.
    for crop, rows in ((across, picture.height), (down, height)):
        scaled = simd.ImageData(width, rows, pixel_type)
        simd.Resizer().resize(pixels, scaled, simd.ResizeOptions(algorithm, crop_box=crop))
        pixels = scaled
    return np.frombuffer(pixels.get_buffer(), np.uint8).reshape(height, width, -1)

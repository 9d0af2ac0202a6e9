"""From a file to the picture that a viewer would show: upright, 8-bit RGB, on white."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import BytesIO
from typing import TYPE_CHECKING, BinaryIO

import pillow_heif
from PIL import ExifTags, Image, ImageFile, TiffImagePlugin, UnidentifiedImageError

from . import depth, jpeg, png, raw
from .inputs import (
    BadImage,
    Unreadable,
    is_read_error,
    over_pixel_limit,
    require_within_pixel_limit,
)
from .iso_boxes import truncated_box
from .jpeg_xl import JpegXlImage, is_jpeg_xl

if TYPE_CHECKING:
    from .heic import HeicPhoto

# Pillow knows others, and for some, such as EPS, would start another program. JPEG covers MPO.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "TIFF", "BMP", "AVIF", "HEIF", "JPEG2000", "PPM")
_JPEG_FORMATS = "JPEG", "MPO"
_NEVER_RAW = b"\xff\xd8", png.SIGNATURE
# A HEIC's tiles cost the same at any size, so it is kept this much larger than a JPEG.
HEIC_MARGIN = 1.5
STRIP_PIXELS = 1 << 20
# The peak memory for each pixel: two copies of the picture, as it is converted or turned upright.
GREY_PIXEL_BYTES = 2
COLOUR_PIXEL_BYTES = 8
DEEP_PIXEL_BYTES = 18
DEEP_COLOUR_PIXEL_BYTES = 28
# What these formats' libraries take besides, for each pixel.
_DECODER_PIXEL_BYTES = {"WEBP": 12, "AVIF": 10, "HEIF": 6, "TIFF": 4, "JPEG2000": 16}
# For each row or column, which counts in a picture that is a few pixels wide or high.
LINE_BYTES = 32

_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SIDEWAYS = {_UPRIGHT[orientation] for orientation in (5, 6, 7, 8)}

pillow_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)
warnings.filterwarnings("ignore", module="PIL")  # one for each odd EXIF block would fill the log


class EncodedImage:
    """An image of which only the header has been read. Raises `BadImage`, as its methods do."""

    def __init__(
        self,
        file: BinaryIO,
        max_pixels: int,
        enough_px: int | None = None,
        bits: int | None = None,
        least_px: int | None = None,
    ) -> None:
        """Read the header. A JPEG or HEIC may be decoded smaller, with no side under `enough_px`.

        A RAW file's preview is used if it has no side under `least_px`.
        """
        self._file, self._max_pixels = file, max_pixels
        self._enough_px, self._bits = enough_px, bits
        # Set by `decode` if it takes a depth of under 16 bits from the values.
        self.assumed_bits: int | None = None
        # Set by `decode`: the upright image's width and height, even if it is decoded smaller.
        self.full_size = 0, 0
        # Pillow raises only at twice this, but does so before opening a GIF takes the memory.
        Image.MAX_IMAGE_PIXELS = max(1, max_pixels)
        with _as_bad_image(max_pixels):
            start = file.read(len(png.SIGNATURE))
            if not start:
                raise BadImage("the file is empty")
            self._other = self._in_other_library(start, least_px or enough_px)
            if self._other:
                self._require_size(*self._other.size)
                self.pixels = self._other.size[0] * self._other.size[1]
                return
            try:
                self._image = self._open()
            except (UnidentifiedImageError, ValueError):
                if start != png.SIGNATURE:
                    raise
                self._file = BytesIO(png.without_side_chunks(file))
                self._image = self._open()
        self._has_deep_colour = depth.has_deep_colour(self._image)
        self.pixels = self._image.width * self._image.height

    def peak_bytes(self, keeps_grey: bool = False) -> int:
        """About the most memory that `decode` will take."""
        if self._other:
            return self._other.peak_bytes()
        image = self._image
        if self._has_deep_colour:
            pixel_bytes = DEEP_COLOUR_PIXEL_BYTES
        elif depth.is_deep_grey(image):
            pixel_bytes = DEEP_PIXEL_BYTES
        elif keeps_grey and image.mode in ("1", "L"):
            pixel_bytes = GREY_PIXEL_BYTES
        else:
            pixel_bytes = COLOUR_PIXEL_BYTES
        decoder_bytes = _DECODER_PIXEL_BYTES.get(image.format or "", 0)
        if image.info.get("progressive"):
            # libjpeg keeps every coefficient, however small the picture is to come out.
            decoder_bytes = 2 * len(image.getbands())
        return (
            self.pixels * pixel_bytes
            + self._stored_pixels * decoder_bytes
            + max(image.size) * LINE_BYTES
        )

    def decode(
        self,
        keeps_grey: bool = False,
        as_stored: bool = False,
        shares: tuple[float, float] = (1, 1),
    ) -> Image.Image:
        """Decode the first frame, upright and in RGB. This can be called only once.

        Outside these shares of its width and height, around its middle, it may be left black.
        """
        with _as_bad_image(self._max_pixels):
            heic = self._enough_px and self.heic_photo()
            if heic and (reduced := heic.decode(HEIC_MARGIN * (self._enough_px or 0), shares)):
                self.full_size = self._image.size
                return reduced
            if self._other:
                picture = self._other.decode()
                self.full_size, self.assumed_bits = self._other.size, self._other.assumed_bits
                return _as_shown(picture, keeps_grey)
            # No other reference is kept, so that each step frees the pixels of the step before.
            image = self._load()
            turn = upright_turn(image)
            if not as_stored:
                if depth.is_deep_grey(image):
                    image, self.assumed_bits = depth.scale_grey(image, self._file, self._bits)
                elif self._has_deep_colour:
                    image, self.assumed_bits = depth.scale_colour(
                        image, self._file, self._bits, self._open
                    )
                image = _as_shown(image, keeps_grey)
            width, height = self._undrafted_size or image.size
            self.full_size = (height, width) if turn in _SIDEWAYS else (width, height)
            return image if turn is None else image.transpose(turn)

    @property
    def heic_size(self) -> tuple[int, int] | None:
        """The upright width and height, if this is a HEIF file."""
        return None if self._other or self._image.format != "HEIF" else self._image.size

    def heic_photo(self) -> "HeicPhoto | None":
        """Return the photo as tiles, if it is an ordinary HEIC without transparency."""
        if not (size := self.heic_size) or self._image.mode != "RGB":
            return None
        from .heic import HeicPhoto  # FFmpeg is slow to import

        with _as_bad_image(self._max_pixels):
            self._file.seek(0)
            return HeicPhoto.read(self._file.read(), size)

    def _in_other_library(
        self, start: bytes, least_px: int | None
    ) -> raw.RawPhoto | JpegXlImage | None:
        """Open the file if its format is one that Pillow does not read."""
        if is_jpeg_xl(start):
            return JpegXlImage(self._file, self._bits)
        if not start.startswith(_NEVER_RAW) and raw.is_raw(self._file):
            return raw.RawPhoto(self._file, least_px, self._enough_px)
        return None

    def _require_size(self, width: int, height: int) -> None:
        require_within_pixel_limit(width, height, self._max_pixels)

    def _open(self) -> ImageFile.ImageFile:
        image = Image.open(self._file, formats=FORMATS)
        if isinstance(image, TiffImagePlugin.TiffImageFile):
            if raw.is_thumbnail(image.tag_v2) and image.is_animated:
                image.seek(1)
            depth.mend_planes(image)
        elif image.format == "PPM" and image.mode == "I" and image.tile[0].codec_name == "ppm":
            image.info[depth.IS_RESCALED] = True
        self._stored_pixels = image.width * image.height
        self._require_size(*image.size)
        self._undrafted_size: tuple[int, int] | None = None
        if self._enough_px and image.format in _JPEG_FORMATS:
            self._undrafted_size = image.size
            image.draft(None, (self._enough_px, self._enough_px))
        return image

    def _load(self) -> Image.Image:
        """Decode the pixels. If a JPEG or a PNG has a harmless fault, a mended copy is decoded."""
        image, format = self._image, self._image.format
        del self._image
        try:
            image.load()
        except (OSError, ValueError, SyntaxError) as error:
            if format not in (*_JPEG_FORMATS, "PNG") or is_read_error(error):
                raise
        else:
            # The decoder would leave the missing tiles blank.
            if format == "HEIF" and truncated_box(self._file) == b"mdat":
                raise BadImage("cannot decode the image: the file is truncated")
            if format not in _JPEG_FORMATS:
                return image
            jpeg.require_no_hole(self._file)
            if not jpeg.may_be_cut(image, self._file):
                return image
        del image
        self._file.seek(0)
        if format == "PNG":
            self._file = BytesIO(png.without_side_chunks(self._file))
        else:
            self._file = BytesIO(jpeg.whole_jpeg(self._file.read()))
        image = self._open()
        image.load()
        return image


def forget_orientation(image: Image.Image) -> None:
    """Remove the orientation from a decoded image's metadata, so that nobody turns it again."""
    if upright_turn(image) is not None:
        exif = image.getexif()
        del exif[ExifTags.Base.Orientation]
        for key in ("exif", "xmp", "XML:com.adobe.xmp"):
            image.info.pop(key, None)
        with suppress(Exception):  # many cameras write tags that Pillow cannot write back
            image.info["exif"] = exif.tobytes()


@contextmanager
def _as_bad_image(max_pixels: int) -> Iterator[None]:
    try:
        yield
    except BadImage:
        raise
    except Image.DecompressionBombError:
        raise BadImage(f"the picture is far {over_pixel_limit(max_pixels)}") from None
    except UnidentifiedImageError:
        raise BadImage("not an image in a supported format, or its header is damaged") from None
    except Exception as error:  # decoders raise nearly anything on damaged data
        if isinstance(error, OSError) and is_read_error(error):
            raise Unreadable(f"cannot read the file: {error.strerror}") from None
        cause = error.args[0] if error.args else ""  # rawpy's is bytes
        text = cause.decode(errors="replace") if isinstance(cause, bytes) else str(error)
        reason = text.strip() or type(error).__name__
        raise BadImage(f"cannot decode the image: {reason}") from None


def upright_turn(image: Image.Image) -> Image.Transpose | None:
    # ImageOps.exif_transpose also rewrites the EXIF block, which fails on many cameras' files.
    try:
        return _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # damaged metadata does not spoil the pixels
        return None


def _as_shown(image: Image.Image, keeps_grey: bool) -> Image.Image:
    mode = "L" if keeps_grey and image.mode in ("1", "L", "LA") else "RGB"
    if image.has_transparency_data:
        return _on_white(image, mode)
    return image if image.mode == mode else image.convert(mode)


def _on_white(image: Image.Image, mode: str) -> Image.Image:
    """Composite onto white. Dropping alpha would show the model whatever lies under it."""
    shown = Image.new(mode, image.size, "white")
    rows = max(1, STRIP_PIXELS // image.width)
    for top in range(0, image.height, rows):
        strip = image.crop((0, top, image.width, min(top + rows, image.height)))
        rgba = strip if strip.mode == "RGBA" else strip.convert("RGBA")
        shown.paste(rgba, (0, top), mask=rgba)
    return shown

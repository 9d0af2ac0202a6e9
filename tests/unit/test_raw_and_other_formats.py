"""Camera RAW, JPEG XL, JPEG 2000 and PNM."""

import io

import imagecodecs
import numpy as np
import pytest
import rawpy
from PIL import Image, ImageOps

from shoal.vision.images.decode import EncodedImage
from shoal.vision.images.inputs import BadImage
from shoal.vision.records import DEFAULT_MAX_PIXELS
from tests.support.containers import dng, listed
from tests.support.pictures import cat, distance, levels_apart


def opened(content, max_pixels=DEFAULT_MAX_PIXELS, **options):
    return EncodedImage(io.BytesIO(content), max_pixels, **options)


def corner_marked(size, colour):
    picture = Image.new("RGB", size, colour)
    picture.paste("white", (0, 0, size[0] // 2, size[1] // 2))
    return picture


SENSOR = corner_marked((600, 400), "red")


def source_of(picture):
    """The sensor's data is red, and a preview is blue."""
    red, _, blue = np.asarray(picture, float).mean((0, 1))
    return "sensor" if red > blue else "preview"


@pytest.mark.parametrize(
    "preview_size, least_px, expected",
    [
        ((360, 240), 224, "preview"),
        ((180, 120), 224, "sensor"),
        ((360, 240), None, "sensor"),
        ((600, 400), None, "preview"),
        ((600, 400), 800, "preview"),
        ((426, 240), 224, "sensor"),
    ],
)
def test_the_preview_is_used_when_it_is_large_enough(preview_size, least_px, expected):
    image = opened(dng(SENSOR, corner_marked(preview_size, "blue")), least_px=least_px)
    assert source_of(image.decode()) == expected and image.full_size == (600, 400)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("has_preview", [True, False])
def test_a_raw_file_is_upright_either_way(orientation, has_preview):
    preview = corner_marked((360, 240), "blue") if has_preview else None
    image = opened(dng(SENSOR, preview, orientation), least_px=224)
    picture, expected = image.decode(), (preview or SENSOR).copy()
    expected.getexif()[0x112] = orientation
    expected = ImageOps.exif_transpose(expected)
    assert picture.size == expected.size
    assert np.mean((np.asarray(picture).min(2) > 128) == (np.asarray(expected).min(2) > 128)) > 0.97
    assert image.full_size == ((400, 600) if orientation > 4 else (600, 400))


def test_a_cameras_file_is_developed_as_rawpy_does_it(public_data):
    path = public_data / "raw/colorchart.dng"
    with rawpy.imread(str(path)) as raw:
        expected = Image.fromarray(raw.postprocess(use_camera_wb=True))
    content = path.read_bytes()
    assert levels_apart(opened(content).decode(), expected) == 0
    half = (image := opened(content, enough_px=448)).decode()
    assert image.full_size == expected.size and distance(half, expected.resize(half.size)) < 6
    assert len(listed(path.parent)) == 1
    with pytest.raises(BadImage, match="cannot decode"):
        opened(content[: len(content) // 2]).decode()
    with pytest.raises(BadImage, match="over the limit"):
        opened(content, max_pixels=1_000_000)


@pytest.mark.parametrize("format", ["JPEG2000", "PPM"])
@pytest.mark.parametrize("mode", ["RGB", "L", "I;16"])
def test_jpeg_2000_and_pnm_are_read(format, mode):
    picture = cat().convert("RGB" if mode == "RGB" else "L")
    stored = Image.fromarray(np.asarray(picture, np.uint16) * 257) if mode == "I;16" else picture
    stored.save(file := io.BytesIO(), format)
    assert levels_apart(opened(file.getvalue()).decode(), picture.convert("RGB")) == 0
    with pytest.raises(BadImage):
        opened(file.getvalue()[:-3000]).decode()


def test_a_dark_pgm_keeps_the_depth_that_it_declares():
    content = b"P5 2 1 4095\n" + np.array([0, 257], ">u2").tobytes()
    assert opened(content).decode().getpixel((1, 0)) == (16, 16, 16)


@pytest.mark.parametrize("in_container", [True, False])
@pytest.mark.parametrize("size", [(64, 64), (451, 300), (160, 90), (8, 600)])
def test_jpeg_xl_is_read_and_its_size_is_known_first(size, in_container):
    picture = cat().resize(size)
    content = imagecodecs.jpegxl_encode(
        np.asarray(picture), lossless=True, effort=1, usecontainer=in_container
    )
    assert opened(content).pixels == size[0] * size[1]
    assert levels_apart(opened(content).decode(), picture) == 0
    with pytest.raises(BadImage, match="over the limit"):
        opened(content, max_pixels=size[0] * size[1] - 1)
    with pytest.raises(BadImage):
        opened(content[: len(content) // 2]).decode()


def test_jpeg_xl_may_be_deep_transparent_or_turned():
    small = cat().resize((60, 40))
    deep = imagecodecs.jpegxl_encode(np.asarray(small, np.uint16) * 257, lossless=True)
    assert levels_apart(opened(deep).decode(), small) == 0
    clear = imagecodecs.jpegxl_encode(np.zeros((8, 8, 4), np.uint8), lossless=True)
    assert opened(clear).decode().getpixel((0, 0)) == (255, 255, 255)
    (exif := Image.Exif())[0x112] = 6
    small.transpose(Image.Transpose.ROTATE_90).save(jpeg := io.BytesIO(), "JPEG", exif=exif)
    assert distance(opened(imagecodecs.jpegxl_encode_jpeg(jpeg.getvalue())).decode(), small) < 8

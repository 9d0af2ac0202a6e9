"""HEIC photos that FFmpeg decodes by tiles, against libheif."""

import struct
from io import BytesIO
from random import Random

import numpy as np
import pytest
from msgspec.structs import replace
from PIL import Image, ImageOps

from shoal.vision.images import heic
from shoal.vision.images.heic import HeicPhoto
from shoal.vision.images.heif_items import read_items
from shoal.vision.images.inputs import BadImage
from shoal.vision.images.preprocess import fitted_preview, load_pixels, open_for_model
from shoal.vision.records import DecodeConfig
from tests.support.pictures import as_heic, cat
from tests.support.records import PREPROCESS_CONFIG

CONFIG = replace(PREPROCESS_CONFIG, size=(32, 32), resize=(36, 36))
PHOTO = cat().resize((640, 400))


@pytest.fixture
def decoded_tiles(monkeypatch):
    numbers, planes = [], heic._TileDecoder.planes

    def counting(self, number):
        found = planes(self, number)
        numbers.append(number)
        return found

    monkeypatch.setattr(heic._TileDecoder, "planes", counting)
    return numbers


def pixels_of(content, exact=False, config=CONFIG):
    return load_pixels(BytesIO(content), config, DecodeConfig(exact)).astype(float)


def assert_as_libheif(content, config=CONFIG):
    difference = pixels_of(content, False, config) - pixels_of(content, True, config)
    assert np.abs(difference).max() <= 6 and np.abs(difference.mean(axis=(0, 1))).max() < 1


def preview_of(content, config=CONFIG):
    with open_for_model(BytesIO(content), config, DecodeConfig()) as image:
        return fitted_preview(image, config)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_only_the_tiles_under_the_crop_are_decoded_whichever_way_up(orientation, decoded_tiles):
    (exif := Image.Exif())[0x112] = orientation
    assert_as_libheif(content := as_heic(PHOTO, exif=exif.tobytes()))
    assert {number % 10 for number in decoded_tiles} == set(range(1, 9))
    assert np.abs(preview_of(content) - pixels_of(content)).mean() < 4


@pytest.mark.parametrize("fit", ["squash", "border", "aspect"])
@pytest.mark.parametrize("size", [(640, 400), (402, 646)])
def test_a_model_that_sees_the_whole_photo_gets_every_tile(fit, size, decoded_tiles):
    assert_as_libheif(
        as_heic(PHOTO.resize(size)),
        replace(CONFIG, fit=fit, resize=(32, 32 + 40 * (fit == "aspect"))),
    )
    assert len(decoded_tiles) == -(-size[0] // 64) * -(-size[1] // 64)


@pytest.mark.parametrize("matrix", [1, 6, 9])
@pytest.mark.parametrize("is_full_range", [0, 1])
def test_colours_follow_what_the_file_declares(matrix, is_full_range, decoded_tiles):
    assert_as_libheif(as_heic(PHOTO, matrix_coefficients=matrix, full_range_flag=is_full_range))
    assert decoded_tiles


@pytest.mark.parametrize("mode, options", [("RGBA", {}), ("L", {}), ("RGB", {"chroma": 444})])
def test_an_unusual_file_is_left_to_libheif(mode, options, decoded_tiles):
    assert_as_libheif(as_heic(PHOTO.convert(mode), **options))
    assert not decoded_tiles


def test_a_real_iphone_photo(public_data, decoded_tiles):
    content = (public_data / "formats/camera/IMG_5195.HEIC").read_bytes()
    assert_as_libheif(content, PREPROCESS_CONFIG)
    assert decoded_tiles and preview_of(content) is None


def test_a_cut_file_is_an_error_and_its_preview_is_not_used():
    content = as_heic(PHOTO)[:-200]
    with pytest.raises(BadImage):
        pixels_of(content)
    assert preview_of(content) is None


def test_a_preview_that_is_too_small_or_cannot_be_checked_cheaply_is_not_used():
    assert preview_of(as_heic(PHOTO), replace(CONFIG, resize=(201, 201))) is None
    assert preview_of(as_heic(PHOTO, tile_size=0)) is None


@pytest.mark.parametrize(
    "edit", [ImageOps.mirror, lambda photo: ImageOps.grayscale(photo).convert("RGB")]
)
def test_the_preview_of_the_photo_before_an_edit_is_not_used(edit):
    def grid_and_preview(photo):
        primary, items = read_items(as_heic(photo))
        (small,) = (item for item in items.values() if b"thmb" in item.references)
        return heic._Grid.of(items[primary], items), heic._Grid.of(small, items)

    (grid, own), (_, stale) = grid_and_preview(edit(PHOTO)), grid_and_preview(PHOTO)
    assert HeicPhoto(grid, [own]).preview(36) and not HeicPhoto(grid, [stale]).preview(36)


def test_no_damage_to_the_boxes_raises_anything():
    content, random = as_heic(PHOTO.resize((256, 192)), thumbnails=[128]), Random(0)
    for _ in range(300):
        damaged = bytearray(content)
        for _ in range(random.randint(1, 3)):
            damaged[random.randrange(content.index(b"mdat"))] = random.choice([0, 1, 2, 127, 255])
        if photo := HeicPhoto.read(bytes(damaged), (256, 192)):
            picture = photo.decode(90, (1, 1))
            assert picture is None or picture.size in ((128, 96), (256, 192))
            photo.preview(36)


def test_tiles_that_claim_to_be_huge_are_not_believed():
    content = as_heic(PHOTO.resize((256, 128)), tile_size=128, thumbnails=[])
    own, claimed = (b"ispe" + struct.pack(">III", 0, 128, side) for side in (128, 8_000_000))
    assert HeicPhoto.read(content, (256, 128)) and own in content
    assert not HeicPhoto.read(content.replace(own, claimed), (256, 128))

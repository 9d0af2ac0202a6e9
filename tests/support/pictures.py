"""Pictures to test with."""

import io
import struct
import zlib
from pathlib import Path
from random import Random

import numpy as np
import skimage.data
from PIL import Image

SAMPLE_NAMES = ["chelsea.png", "coffee.png", "motorcycle_left.png", "rocket.jpg"]


def sample_photos():
    return [Path(skimage.data.data_dir, name) for name in SAMPLE_NAMES]


def cat():
    return Image.open(sample_photos()[0]).convert("RGB")


def write_crops(folder, count):
    """That many different photos, cut from the samples."""
    folder.mkdir(exist_ok=True)
    random, photos = Random(0), [Image.open(path).convert("RGB") for path in sample_photos()]
    for number in range(count):
        photo = photos[number % len(photos)]
        left, top = random.randrange(photo.width // 6), random.randrange(photo.height // 6)
        photo.crop((left, top, photo.width, photo.height)).save(folder / f"{number:04}.jpg")
    return folder


def distance(a, b):
    """The mean difference of two pictures, in grey levels."""
    return np.abs(np.asarray(a, float) - np.asarray(b, float)).mean()


def levels_apart(one, other):
    assert one.size == other.size
    return np.abs(np.asarray(one, int) - np.asarray(other, int)).max()


def as_png(picture):
    picture.save(png := io.BytesIO(), "PNG", compress_level=1)
    return png.getvalue()


def as_heic(picture, **options):
    """In tiles and with a preview, as a phone stores a photo."""
    import pillow_heif

    options = {"tile_size": 64, "thumbnails": [320], "quality": 70} | options
    file = io.BytesIO()
    pillow_heif.from_pillow(picture).save(file, enc_params={"preset": "ultrafast"}, **options)
    return file.getvalue()


def write_swatches(folder, count):
    """Tiny pictures, each of another colour."""
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(count):
        Image.new("RGB", (40, 30), tuple(Random(number).randbytes(3))).save(
            folder / f"{number:04}.png"
        )
    return folder


def png_chunk(kind, content):
    return len(content).to_bytes(4) + kind + content + zlib.crc32(kind + content).to_bytes(4)


def png_of_16_bits(values, side_chunks=b""):
    """Pillow writes only grey at this depth."""
    values = np.atleast_3d(values)
    height, width, channels = values.shape
    colour_type = {1: 0, 2: 4, 3: 2, 4: 6}[channels]
    header = struct.pack(">IIBBBBB", width, height, 16, colour_type, 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    data = png_chunk(b"IDAT", zlib.compress(rows, 1)) + png_chunk(b"IEND", b"")
    return b"\x89PNG\r\n\x1a\n" + png_chunk(b"IHDR", header) + side_chunks + data


def write_scene(path, orientation=1):
    """1280 x 640 when upright, with a red and a blue square that each fill a test YOLO's cell."""
    scene = Image.new("RGB", (1280, 640), "black")
    scene.paste("red", (160, 160, 320, 320))
    scene.paste("blue", (960, 320, 1120, 480))
    turns = {6: Image.Transpose.ROTATE_90, 8: Image.Transpose.ROTATE_270}
    exif = Image.Exif()
    exif[0x112] = orientation
    (scene.transpose(turns[orientation]) if orientation in turns else scene).save(path, exif=exif)
    return path

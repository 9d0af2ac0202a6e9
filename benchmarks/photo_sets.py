"""The photos to measure on, made the same way every time from a folder of originals."""

import os
import sys
from itertools import cycle
from pathlib import Path
from random import Random

import numpy as np
from PIL import Image, ImageFilter

CROPS_EACH = 5
SMALLEST_CROP = 0.85
LARGE_SIZE = 4000, 3000


def from_environment() -> Path:
    if not os.environ.get("PHOTOS"):
        sys.exit("PHOTOS must name a folder of JPEGs")
    return Path(os.environ["PHOTOS"])


def originals(folder: Path) -> list[Path]:
    return sorted(p for p in folder.iterdir() if p.suffix.lower() in (".jpg", ".jpeg"))


def _random_crop(photo: Image.Image, random: Random, least: float, most: float) -> Image.Image:
    """Keep between these shares of each side."""
    width, height = (round(side * random.uniform(least, most)) for side in photo.size)
    left = random.randint(0, photo.width - width)
    top = random.randint(0, photo.height - height)
    return photo.crop((left, top, left + width, top + height))


def make_crops(source: Path, folder: Path) -> Path:
    folder.mkdir()
    random = Random(0)
    for path in originals(source):
        photo = Image.open(path).convert("RGB")
        for number in range(CROPS_EACH):
            crop = _random_crop(photo, random, SMALLEST_CROP, 1)
            crop.save(folder / f"{path.stem}_{number}.jpg", quality=90)
    return folder


def make_large(source: Path, folder: Path) -> Path:
    """Each original at 12 MP, with grain, so that it costs as much to decode as a camera's."""
    folder.mkdir()
    noise = np.random.default_rng(0).normal(128, 36, LARGE_SIZE[::-1]).clip(0, 255)
    grain = Image.fromarray(noise.astype(np.uint8)).convert("RGB")
    for path in originals(source):
        photo = Image.open(path).convert("RGB").resize(LARGE_SIZE, Image.Resampling.BILINEAR)
        Image.blend(photo, grain, 0.1).save(folder / f"{path.stem}.jpg", quality=90)
    return folder


def write_distinct(photo: Path, copy: Path, number: int) -> None:
    """Copy a JPEG with a comment in it, since Shoal would compute identical files only once."""
    content, comment = photo.read_bytes(), b"%d" % number * (1 + number % 97)
    copy.write_bytes(b"\xff\xd8\xff\xfe" + (len(comment) + 2).to_bytes(2) + comment + content[2:])


def make_repeated(source: Path, folder: Path, times: int) -> Path:
    for number in range(times):
        (folder / str(number)).mkdir(parents=True)
        for path in source.iterdir():
            write_distinct(path, folder / str(number) / path.name, number)
    return folder


def make_counted(source: Path, folder: Path, count: int) -> Path:
    """Exactly so many, going round the source again if it has fewer."""
    folder.mkdir()
    for number, path in zip(range(count), cycle(sorted(source.iterdir()))):
        write_distinct(path, folder / f"{number:06}{path.suffix}", number)
    return folder


def make_hard(source: Path, folder: Path) -> Path:
    """Small, blurred parts of each original, on which a model is often unsure."""
    folder.mkdir()
    random = Random(1)
    for path in originals(source):
        photo = Image.open(path).convert("RGB")
        for number in range(CROPS_EACH):
            crop = _random_crop(photo, random, 0.35, 0.9)
            crop = crop.filter(ImageFilter.GaussianBlur(random.uniform(0, 2)))
            crop.thumbnail((longest := random.randint(96, 400), longest))
            crop.save(folder / f"{path.stem}_{number}.jpg", quality=random.randint(50, 90))
    return folder


def make_heic(large: Path, folder: Path, count: int) -> Path:
    """Store 12 MP photos as an iPhone does: in tiles of 512 pixels, with a 320 x 240 preview."""
    import pillow_heif

    folder.mkdir()
    paths = sorted(large.iterdir())
    for path in paths[:: max(1, len(paths) // count)][:count]:
        photo = pillow_heif.from_pillow(Image.open(path).resize((4032, 3024)))
        settings = {"tile_size": 512, "thumbnails": [320], "enc_params": {"preset": "superfast"}}
        photo.save(folder / f"{path.stem}.heic", quality=55, **settings)
    return folder

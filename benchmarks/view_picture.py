"""Draws docs/view.webp from a real run on scikit-image's photos: python -m benchmarks.view_picture.

The photos are in the public domain or under CC0; scikit-image's `data` module has their credits.
"""

import io
import os
import tempfile
from pathlib import Path
from random import Random

import skimage.data
from PIL import Image

from shoal import client
from tests.support.browser import chromium, viewing

TARGET = Path(__file__).parents[1] / "docs/view.webp"
FOLDERS = {
    "home": ["chelsea.png", "coffee.png"],
    "space": ["rocket.jpg", "astronaut.png", "hubble_deep_field.jpg"],
    "outdoors": ["grass.png", "brick.png"],
}
CROPS_EACH = 12

with tempfile.TemporaryDirectory() as temporary, chromium() as browser:
    os.chdir(temporary)
    random = Random(0)
    for folder, names in FOLDERS.items():
        os.makedirs(f"photos/{folder}")
        for name in names * CROPS_EACH:
            photo = Image.open(Path(skimage.data.data_dir, name)).convert("RGB")
            share = random.uniform(0.45, 0.95)
            width, height = (side * share for side in photo.size)
            x, y = random.uniform(0, photo.width - width), random.uniform(0, photo.height - height)
            crop = photo.crop((x, y, x + width, y + height))
            crop.save(f"photos/{folder}/IMG_{random.randrange(1000, 9999)}.jpg")
    client.run("resnet50", "photos", "labels.csv", embeddings=True)
    with viewing("labels.csv") as (url, _):
        page = browser.new_page(viewport={"width": 1280, "height": 700})
        page.goto(f"{url}&min=0.5&sort=score")
        page.wait_for_load_state("networkidle")
        Image.open(io.BytesIO(page.screenshot())).save(TARGET, quality=85)

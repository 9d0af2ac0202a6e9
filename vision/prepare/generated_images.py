"""Images for checking an engine, generated so that no user's photo travels with a model.

They follow the "dead leaves" model: shapes of all sizes that cover one another, which gives the
edges and the spectrum of a photo. A network's rounding error on them is close to that on photos,
whereas on smooth noise it is several times larger, and varies from model to model.
"""

import numpy as np
from PIL import Image, ImageDraw

COUNT = 8
SCENE_PX = 448
COLOURS = 6
MAX_RADIUS_PX = 300


def generate_images(size: tuple[int, int], channels: int, count: int = COUNT) -> list[np.ndarray]:
    """Return uint8 images of height x width x channels, the same ones at every call.

    `size` is (height, width).
    """
    random, (height, width) = np.random.default_rng(0), size
    images = []
    for number in range(count):
        scene = _dead_leaves(random, coarseness=1 + number % 4, shape=number % 3)
        scaled = np.asarray(scene.resize((width, height), Image.Resampling.BICUBIC))
        grain = random.normal(0, 4, (height, width, 1))
        images.append((scaled + grain).clip(0, 255).astype(np.uint8)[..., :channels])
    return images


def _dead_leaves(random: np.random.Generator, coarseness: int, shape: int) -> Image.Image:
    background = random.uniform(40, 215, 3)
    palette = background + random.normal(0, 55, (COLOURS, 1)) + random.normal(0, 30, (COLOURS, 3))
    scene = Image.new("RGB", (SCENE_PX, SCENE_PX), _colour(background))
    draw = ImageDraw.Draw(scene)
    # With this law, shapes of each size cover about the same area.
    radii = 3 * coarseness / np.sqrt(random.random(3000 // coarseness**2))
    for radius in np.sort(radii.clip(max=MAX_RADIUS_PX))[::-1]:
        x, y = random.uniform(0, SCENE_PX, 2)
        short = radius * random.uniform(0.3, 1)
        colour = _colour(palette[random.integers(COLOURS)] + random.normal(0, 15))
        if shape == 0:
            draw.ellipse((x - radius, y - short, x + radius, y + short), colour)
        elif shape == 1:
            draw.rectangle((x - short, y - radius, x + short, y + radius), colour)
        else:
            draw.polygon(random.normal((x, y), radius, (3, 2)).ravel().tolist(), colour)
    return scene


def _colour(levels: np.ndarray) -> tuple[int, ...]:
    return tuple(levels.clip(0, 255).astype(int).tolist())

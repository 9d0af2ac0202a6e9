"""How alike each embedding model finds copies of a photo, and other photos.

`shoal duplicates` takes its default thresholds from this: for each model, the cosine that 98% of
the copies reach, rounded down to two places. The last three columns are the command's own result,
with its comparison of pixels.

    python -m benchmarks.duplicate_thresholds PHOTOS [MODEL...]
"""

import math
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from shoal import client

MODELS = (
    *("facebook/dinov2-small", "google/siglip-base-patch16-224", "google/vit-base-patch16-224"),
    *("microsoft/resnet-50", "resnet50", "resnet18", "inception_v3"),
    "timm:mobilenetv3_large_100.ra_in1k",
)
FOUND_SHARE = 0.98
# By name: the scale, the format and the quality.
COPIES = {
    "recompressed": (1, "JPEG", 50),
    "webp": (1, "WEBP", 75),
    "smaller": (0.75, "JPEG", 75),
    "half": (0.5, "JPEG", 85),
}


def write_versions(photos: list[Path], folder: Path) -> None:
    """Write each photo's copies, and a crop that stands for another shot of the same subject."""
    for name in (*COPIES, "crop"):
        (folder / name).mkdir()
    for number, path in enumerate(photos):
        photo = Image.open(path).convert("RGB")
        for name, (scale, format, quality) in COPIES.items():
            size = round(photo.width * scale), round(photo.height * scale)
            copy = photo.resize(size, Image.Resampling.LANCZOS)
            copy.save(folder / name / f"{number:06}.{format.lower()}", quality=quality)
        crop = photo.crop((0, 0, photo.width * 2 // 3, photo.height * 2 // 3))
        crop.save(folder / "crop" / f"{number:06}.jpg", quality=90)


def measure(model: str, photos: list[Path], folder: Path) -> str:
    inputs = [*photos, *(folder / name for name in (*COPIES, "crop"))]
    result = client.run(model, inputs, folder / "vectors.parquet", kind="embed")
    vectors = np.array(result.to_arrow()["embedding"].to_pylist())
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    originals, *versions = vectors.reshape(-1, len(photos), vectors.shape[1])
    *copies, crops = ((version * originals).sum(axis=1) for version in versions)
    threshold = math.floor(100 * np.quantile(copies, 1 - FOUND_SHARE)) / 100
    group_of = -1 - np.arange(len(vectors))
    for number, group in enumerate(client.duplicates(result)):
        group_of[group.indexes] = number
    own, *others = group_of.reshape(-1, len(photos))
    *found, mistaken = (other == own for other in others)
    shares = np.mean(crops >= threshold), np.mean(found), np.mean(mistaken)
    merged = len(own) - len(set(own))
    return (
        f"| {model} | {threshold:.2f} | {' | '.join(f'{one:.1%}' for one in shares)} | {merged} |"
    )


def main() -> None:
    photos = sorted(path for path in Path(sys.argv[1]).iterdir() if "jp" in path.suffix.lower())
    print(
        "| Model | Threshold | Crops that reach it | Copies found | Crops grouped | Photos merged |"
    )
    with tempfile.TemporaryDirectory() as temporary:
        write_versions(photos, folder := Path(temporary))
        for model in sys.argv[2:] or MODELS:
            print(measure(model, photos, folder), flush=True)


if __name__ == "__main__":
    main()

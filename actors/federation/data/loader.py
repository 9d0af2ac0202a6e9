"""Turns samples into batches of pixels, with the same preprocessing that inference will use."""

import logging
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from PIL import Image

from shoal.vision.images.inputs import BadImage
from shoal.vision.images.preprocess import fit, load_pixels
from shoal.vision.records import DecodeConfig, PreprocessConfig

from .allowed import AllowedFolders
from .datasets import Samples
from .masks import read_mask

# A trainer caches this much of decoded images. The rest are decoded again in each epoch.
CACHE_BYTES = 512 << 20
# The memory that Python needs for each cached image, besides its pixels.
OVERHEAD_BYTES = 300

log = logging.getLogger(__name__)

# Pixels and targets, for one image or for several.
PixelBatch = tuple[np.ndarray, np.ndarray]


class LoaderResources:
    """What a trainer's loaders share."""

    def __init__(self, threads: int) -> None:
        self.room_bytes, self.decoders = CACHE_BYTES, ThreadPoolExecutor(threads)


class DataLoader:
    def __init__(
        self,
        samples: Samples,
        resources: LoaderResources,
        batch_size: int,
        preprocess_config: PreprocessConfig,
        classes: int,
        allowed: AllowedFolders | None = None,
        ignore: int | None = None,
    ) -> None:
        """`ignore` is the value of the pixels in a mask that have no class."""
        self._allowed = allowed
        self._samples = samples
        self._resources = resources
        self._preprocess_config = preprocess_config
        self._classes = classes
        self._size, self._ignore = batch_size, ignore
        self._kept: dict[int, PixelBatch] = {}
        self._logged: set[int] = set()
        # In the last pass: how many could not be used, and why one could not.
        self.skipped, self.fault = 0, ""

    def __len__(self) -> int:
        return len(self._samples)

    def batches(
        self, random: np.random.Generator | None = None, first: int = 0
    ) -> Iterator[PixelBatch]:
        """Yield the batches from number `first` on. With `random`, the samples are shuffled."""
        order = random.permutation(len(self)) if random else np.arange(len(self))
        # A last batch of one would give batch norm nothing to go on.
        parts = np.split(order, range(self._size, len(order) - 1, self._size))[first:] or [
            order[:0]
        ]
        samples, preprocess_config, self.skipped = self._samples, self._preprocess_config, 0
        if (
            samples.images.shape[1:] == preprocess_config.size == preprocess_config.resize
            and len(preprocess_config.mean) == 1
        ):
            yield from ((samples.images[part, ..., None], samples.targets[part]) for part in parts)
            return
        ahead = self._resources.decoders.map(self._load, parts[0])
        for part, following in zip(parts, [*parts[1:], order[:0]], strict=True):
            loaded, ahead = [*ahead], self._resources.decoders.map(self._load, following)
            pairs = [item for at, item in zip(part, loaded, strict=True) if self._admit(at, item)]
            if pairs:
                yield np.stack([pair[0] for pair in pairs]), np.stack([pair[1] for pair in pairs])

    def _admit(self, index: int, loaded: PixelBatch | str) -> bool:
        if isinstance(loaded, str):
            self.skipped, self.fault = self.skipped + 1, loaded
            if index not in self._logged:
                self._logged.add(index)
                log.warning("skipped %r: %s", self._samples.images[index], loaded)
            return False
        size_bytes = loaded[0].nbytes + loaded[1].nbytes + OVERHEAD_BYTES
        if index not in self._kept and size_bytes <= self._resources.room_bytes:
            self._kept[index] = loaded
            self._resources.room_bytes -= size_bytes
        return True

    def _load(self, index: int) -> PixelBatch | str:
        if index in self._kept:
            return self._kept[index]
        image, target = self._samples.images[index], self._samples.targets[index]
        if not isinstance(image, str):
            return fit(
                Image.fromarray(image).convert("RGB"), self._preprocess_config, False
            ), target
        # A file may have been replaced by a link since the data set was checked.
        files = [path for path in (image, target) if isinstance(path, str)]
        if self._allowed and not all(map(self._allowed.has, files)):
            return "it is a link that leads out of the folders that its site allows"
        try:
            if self._samples.targets.dtype == object:
                target = read_mask(
                    target, self._classes, self._ignore, self._preprocess_config.size
                )
            pixels = load_pixels(os.fsencode(image), self._preprocess_config, DecodeConfig())
            return pixels, target
        except BadImage as error:
            return str(error)

"""Finding out which sizes an image-to-image model takes, by trying them: its file does not say."""

import dataclasses
import sys
from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from shoal.bus import Refused
from shoal.vision.loaders.network import Network, brief
from shoal.vision.records import SizeConstraints

from .generated_images import generate_images
from .parity import IMAGE_TOLERANCES, ExpectedOutputs
from .probes import NOT_FINITE, Probes

# A layer of 64 channels then takes 270 MB.
TILE_PX = 1024
SIDES = 1, 2, 4, 8, 16, 32, 64, 128

Size = tuple[int, int]
# A picture, and what plain PyTorch makes of it.
Trial = tuple[np.ndarray, np.ndarray]


def probe_sizes(multiple: int) -> list[Size]:
    """Return sizes that are odd multiples, on which a model that needs a greater multiple fails."""

    def odd(side: int) -> int:
        return (side // multiple | 1) * multiple

    return [(odd(67), odd(101)), (odd(259), odd(75))]


def probe_masks(network: Network) -> Probes:
    """Try a segmentation model, which is only ever given the size that it was trained at."""
    size = network.preprocess_config.size
    try:
        trial = _try(network, size)
    except Exception as error:
        raise Refused(f"the model does not segment an image: {brief(error)}") from error
    probes = _probes(SizeConstraints(None, 1, size, size, gives_masks=True), [trial])
    return dataclasses.replace(probes, classes=max(2, len(trial[1])), notes=())


def probe_any_size(network: Network) -> Probes:
    """Find the sizes that a model takes, preferring those at which the output is a whole multiple
    of the input.
    """
    fault, working = "", []
    for size_constraints, sizes in _candidates(network):
        try:
            trials = [_try(network, size) for size in sizes]
        except Exception as error:
            fault = brief(error)
            continue
        working.append((size_constraints, trials))
        if _scale(trials) and (network.knows_size or not size_constraints.is_fixed):
            working = working[-1:]
            break
    if not working:
        raise Refused(
            f"the model does not turn a picture into a picture: {fault}.\n"
            "If it takes only one size, give that with --input-size."
        )
    size_constraints, trials = working[0]
    if not all(np.isfinite(output).all() for _, output in trials):
        raise Refused(NOT_FINITE)
    scale, least, most = _scale(trials), size_constraints.least, size_constraints.most
    if not size_constraints.is_fixed:
        smallest = _smallest(network, size_constraints.multiple, scale) or trials[0]
        trials.append(smallest)
        least = smallest[0].shape[0], smallest[0].shape[1]
        most = most if scale else (sys.maxsize, sys.maxsize)
    return _probes(SizeConstraints(scale, size_constraints.multiple, least, most), trials)


def _probes(size_constraints: SizeConstraints, trials: list[Trial]) -> Probes:
    inputs = [{"pixels": pixels} for pixels, _ in trials]
    expected = [{"output": output} for _, output in trials]
    notes = []
    if size_constraints.is_fixed:
        how, (height, width) = (
            "cut into tiles of" if size_constraints.scale else "scaled to",
            size_constraints.most,
        )
        notes.append(f"The model takes one size, so pictures are {how} {height} x {width}.")
    outputs = ExpectedOutputs(inputs, expected, IMAGE_TOLERANCES)
    return Probes(outputs, size_constraints=size_constraints, notes=tuple(notes))


def _candidates(network: Network) -> Iterator[tuple[SizeConstraints, list[Size]]]:
    for multiple in SIDES:
        yield SizeConstraints(None, multiple, (1, 1), (TILE_PX, TILE_PX)), probe_sizes(multiple)
    size = network.preprocess_config.size
    yield SizeConstraints(None, 1, size, size), [size]


def _try(network: Network, size: Size) -> Trial:
    pixels = generate_images(size, len(network.preprocess_config.mean), count=1)[0]
    return pixels, network.run_plain([{"pixels": pixels}])[0]["output"]


def _scale(trials: list[Trial]) -> int | None:
    ratios = {made.shape[1 + at] / given.shape[at] for given, made in trials for at in (0, 1)}
    return int(min(ratios)) if len(ratios) == 1 and min(ratios).is_integer() else None


def _smallest(network: Network, multiple: int, scale: int | None) -> Trial | None:
    for side in (side for side in SIDES if side >= multiple):
        with suppress(Exception):  # as reflection and pooling fail on too few pixels
            trial = _try(network, (side, side))
            if _scale([trial]) == scale or not scale:
                return trial
    return None

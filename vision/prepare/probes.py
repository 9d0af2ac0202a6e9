"""Running a network in its own library on generated images, to learn what it gives."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from msgspec.structs import replace

from shoal.bus import Refused
from shoal.vision.detections import QUERY_LAYOUTS
from shoal.vision.engines import Tensors
from shoal.vision.engines.batches import is_finite
from shoal.vision.images.placement import place
from shoal.vision.loaders.network import Network, brief, raise_if_short_of_resources
from shoal.vision.records import PreprocessConfig, SizeConstraints

from .generated_images import generate_images
from .parity import EXACT_TOLERANCES, QUERY_TOLERANCES, TOLERANCES, ExpectedOutputs

# The longest side of the images with which a detector of any size is tried, to save time.
FREE_PROBE_PX = 480
NOT_FINITE = "the model's outputs are not finite numbers; its weights may be damaged"


@dataclass(frozen=True)
class Probes:
    """What trying a model has shown."""

    outputs: ExpectedOutputs
    classes: int = 0
    # The activation that the model itself applies to its scores.
    final_activation: Literal["softmax", "sigmoid"] | None = None
    size_constraints: SizeConstraints | None = None
    notes: tuple[str, ...] = ()


def probe_rows(network: Network) -> Probes:
    """Try a model that gives a row for each image, and find out whether it takes batches."""
    images = generate_images(network.preprocess_config.size, len(network.preprocess_config.mean))
    inputs = [{"pixels": pixels} for pixels in images]
    try:
        expected = network.run_plain(inputs)
    except Exception as error:
        raise_if_short_of_resources(error)
        if network.fixed_batch is None:
            network.fixed_batch = 1  # tracing can bake the example's batch size in
            return probe_rows(network)
        height, width = network.preprocess_config.size
        raise Refused(
            f"the model does not classify a {height} x {width} image: {brief(error)}.\n"
            "--input-size must be a size that it takes; one that gives pictures needs "
            "--kind image or --kind segment."
        ) from error
    if not all(map(is_finite, expected)):
        raise Refused(NOT_FINITE)
    scores = np.stack([outputs["output"] for outputs in expected])
    classes = scores.shape[1] if network.has_classifier else 0
    outputs = ExpectedOutputs(inputs, expected, TOLERANCES)
    return Probes(outputs, classes, _final_activation(network, scores))


def _final_activation(network: Network, scores: np.ndarray) -> Literal["softmax", "sigmoid"] | None:
    """Find the activation that the model applies itself.

    The layer and the values must agree: a sigmoid times 100, say, gives no probabilities.
    """
    if network.final_layer in ("linear", "projection") or scores.min() < 0 or scores.max() > 1:
        return None
    if scores.shape[1] > 1 and np.allclose(scores.sum(axis=1), 1, atol=1e-3):
        return "softmax"
    return None if network.final_layer == "other" else "sigmoid"


def probe_boxes(network: Network) -> Probes:
    """Try a detector on generated images.

    One that takes any input size is tried at two sizes, since conversion traces only the first.
    """
    config, detector = network.preprocess_config, network.detector
    assert detector
    sizes = free_probe_sizes(config) if config.has_free_size else [config.size]
    inputs, expected = list[Tensors](), list[Tensors]()
    for size in sizes:
        images = [
            {"pixels": one} for one in generate_images(size, len(config.mean), 6 // len(sizes))
        ]
        try:
            expected += network.run_plain(images)
        except Exception as error:
            raise Refused(
                f"the model fails on a {size[0]} x {size[1]} image: {brief(error)}.\n"
                "--input-size must be a size that it takes."
            ) from error
        inputs += images
    if not all(map(is_finite, expected)):
        raise Refused(NOT_FINITE)
    # A model that chooses its own boxes finds few or none in generated images, so they cannot show
    # what rounding would do to it.
    tolerances = EXACT_TOLERANCES if "corners" in detector.layout else TOLERANCES
    if detector.layout in QUERY_LAYOUTS:
        tolerances = QUERY_TOLERANCES
    return Probes(ExpectedOutputs(inputs, expected, tolerances), detector.classes)


def free_probe_sizes(config: PreprocessConfig) -> list[tuple[int, int]]:
    """Return the heights and widths of a lying and an upright input."""
    if config.fit == "aspect":
        scale = min(1.0, FREE_PROBE_PX / config.resize[1])
        shorter, longer = (round(side * scale) for side in config.resize)
        config = replace(config, resize=(shorter, longer))
    return [place(image_size, config).size[::-1] for image_size in ((400, 270), (300, 410))]

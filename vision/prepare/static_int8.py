"""Quantising a convolutional network to int8 with NNCF, for OpenVINO. The ranges are fixed.

Most of the error would arise in the first layers, where a smooth image gives only faint signals.
They are a small part of the work, and so stay in the default precision.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from shoal.vision.engines.openvino_import import ov  # noqa: F401 (it turns off NNCF's telemetry)

from .arithmetic import multiplications

# The first layers are those that do this share of the model's multiplications.
UNQUANTISED_SHARE = 0.09


def quantise_layers(graph: Any, batches: Sequence[np.ndarray]) -> Any:
    """Return the quantised copy of a graph. `batches` are normalised images, from the sample."""
    import nncf
    from nncf.quantization.range_estimator import RangeEstimatorParametersSet

    # By default NNCF takes the mean of the images' ranges, which clips the surest answers.
    widest = RangeEstimatorParametersSet.MINMAX
    graph = graph.clone()
    return nncf.quantize(
        graph,
        nncf.Dataset(batches),
        preset=nncf.QuantizationPreset.MIXED,
        subset_size=len(batches),
        ignored_scope=nncf.Scope(names=_first_layers(graph), validate=False),
        advanced_parameters=nncf.AdvancedQuantizationParameters(
            activations_range_estimator_params=widest
        ),
    )


def _first_layers(graph: Any) -> list[str]:
    nodes, depths = graph.get_ordered_ops(), dict[str, int]()
    for node in nodes:
        before = (depths[given.get_node().name] + 1 for given in node.input_values())
        depths[node.name] = max(before, default=0)
    left, names = UNQUANTISED_SHARE * sum(map(multiplications, nodes)), []
    for node in sorted(nodes, key=lambda node: depths[node.name]):
        if (left := left - multiplications(node)) < 0:
            break
        if depths[node.name]:
            names.append(node.get_friendly_name())
    return names

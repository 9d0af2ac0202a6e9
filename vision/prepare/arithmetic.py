"""Counting a converted model's arithmetic, which shows which engines are worth timing for it."""

import math
from typing import Any, NamedTuple

# With a smaller share of the work in one kind of layer, speeding up that kind gains too little.
LEAST_SHARE = 0.25


class Arithmetic(NamedTuple):
    """The multiplications for one image."""

    in_convolutions: int
    in_matrix_products: int

    @property
    def total(self) -> int:
        return self.in_convolutions + self.in_matrix_products

    @property
    def is_convolutional(self) -> bool:
        return self.in_convolutions >= LEAST_SHARE * self.total

    @property
    def is_like_transformer(self) -> bool:
        return self.in_matrix_products > LEAST_SHARE * self.total


def count_arithmetic(graph: Any) -> Arithmetic:
    nodes = graph.get_ordered_ops()
    products = sum(multiplications(node) for node in nodes if node.get_type_name() == "MatMul")
    return Arithmetic(sum(map(multiplications, nodes)) - products, products)


def multiplications(node: Any) -> int:
    """Count one layer's multiplications. A layer with a dynamic shape counts as 0."""
    name = node.get_type_name()
    if name not in ("Convolution", "GroupConvolution", "MatMul"):
        return 0
    shapes = [one.partial_shape for one in (*node.input_values(), node.output(0))]
    if any(shape.is_dynamic for shape in shapes):
        return 0
    given, weights, made = ([int(side) for side in shape.to_shape()] for shape in shapes)
    if name == "MatMul":
        return math.prod(made) * given[-2 if node.get_attributes()["transpose_a"] else -1]
    return math.prod(made) * math.prod(weights) // made[1]

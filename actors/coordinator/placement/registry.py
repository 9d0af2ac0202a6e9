"""The policies, by the names that users give them."""

import importlib
from collections.abc import Callable
from typing import Any

from shoal.vision.installation import is_light

from .auto import Auto
from .delay import Delay
from .greedy import DepthFirst, FirstFit, LargestFirst, Locality
from .policy import Policy
from .transfer_cost import TransferCost

DEFAULT_POLICY = "auto"

# Each takes `max_delay_s`, which only `delay` uses.
_FACTORIES: dict[str, Callable[[float], Policy[Any]]] = {
    "first-fit": lambda _: FirstFit(),
    "depth-first": lambda _: DepthFirst(),
    "largest-first": lambda _: LargestFirst(),
    "locality": lambda _: Locality(),
    "delay": Delay,
    "transfer-cost": lambda _: TransferCost(),
    "auto": lambda _: Auto(),
}
POLICIES = tuple(_FACTORIES)


def make_policy(name: str, max_delay_s: float = 1.0) -> Policy[Any]:
    if name not in _FACTORIES:
        raise ValueError(f"{name!r} is not a policy; there are {', '.join(POLICIES)}")
    return _FACTORIES[name](max_delay_s)


def warm_up(name: str) -> None:
    """Import what a policy needs, so that it does not block when it first places a task."""
    if name == "transfer-cost" and not is_light():
        importlib.import_module("scipy.optimize")

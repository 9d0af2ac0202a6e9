"""The policies that choose a node for each task. The coordinator and the simulator share them."""

from .policy import Candidate, Node, PlacementView, Policy
from .registry import DEFAULT_POLICY, POLICIES, make_policy, warm_up

__all__ = [
    "DEFAULT_POLICY",
    "POLICIES",
    "Candidate",
    "Node",
    "PlacementView",
    "Policy",
    "make_policy",
    "warm_up",
]

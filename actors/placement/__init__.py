"""On which node a task runs: pure policies, shared by the coordinator and the simulator."""

from .names import DEFAULT_POLICY, POLICIES, make_policy, warm_up
from .nearest import Nearest
from .policy import Board, Candidate, Node, Policy

__all__ = [
    "DEFAULT_POLICY",
    "POLICIES",
    "Board",
    "Candidate",
    "Nearest",
    "Node",
    "Policy",
    "make_policy",
    "warm_up",
]

"""On which node a task runs: pure policies, shared by the coordinator and the simulator."""

from .names import DEFAULT_POLICY, POLICIES, make_policy
from .policy import Board, Candidate, Node, Policy

__all__ = ["DEFAULT_POLICY", "POLICIES", "Board", "Candidate", "Node", "Policy", "make_policy"]

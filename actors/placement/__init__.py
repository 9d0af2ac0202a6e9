"""On which node a task runs: pure policies, shared by the coordinator and the simulator."""

from .policy import Board, Candidate, Node, Policy

__all__ = ["Board", "Candidate", "Node", "Policy"]

"""The cluster that is simulated."""

from dataclasses import dataclass

# For any time that a user gives.
MAX_SECONDS = 1e9


@dataclass(frozen=True, slots=True)
class Scenario:
    nodes: int
    # On each node.
    slots: int
    seconds_per_byte: float
    message_delay_s: float

    def transfer_s(self, size_bytes: int) -> float:
        return self.message_delay_s + size_bytes * self.seconds_per_byte

"""Which cluster, and which life of it, a process belongs to. Messages of any other are refused."""

from dataclasses import dataclass


@dataclass
class Epoch:
    # 0 until the first message that has one.
    current: int = 0
    # For a process with no state of its own to lose, such as a client.
    follows_newest: bool = False
    newest_heard: int = 0

    def hear(self, epoch: int) -> None:
        self.newest_heard = max(self.newest_heard, epoch)
        if self.follows_newest or not self.current:
            self.current = max(self.current, epoch)

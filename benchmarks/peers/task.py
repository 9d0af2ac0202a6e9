"""What one contender is asked to do. It travels as JSON, on its program's command line."""

import time
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Task:
    framework: str  # shoal, loop, ray or daft
    model: str  # as timm names it
    photos: str
    folder: str  # for all that the run writes
    workers: int
    batch_size: int = 1
    # One of Shoal's converted models. Without it, a peer uses plain PyTorch.
    engine: str | None = None
    precision: str = "auto"
    checkpoints: bool = False

    @property
    def rows(self) -> Path:
        return Path(self.folder, "rows")

    @property
    def answers(self) -> Path:
        return Path(self.folder, "answers")

    def note_answers(self, count: int) -> None:
        with self.answers.open("a") as file:
            file.write(f"{time.monotonic()} {count}\n")

    def answer_times(self) -> list[tuple[float, int]]:
        pairs = map(str.split, self.answers.read_text().splitlines())
        return sorted((float(when), int(count)) for when, count in pairs)

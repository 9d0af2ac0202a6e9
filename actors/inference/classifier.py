"""From inputs to answers: decode, run the engine, rank the classes."""

import time
from collections import deque
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice

import numpy as np

from ..vision.preprocess import Input, load_pixels
from .blobs import Answer, InputPage
from .decoding import SLOW_DECODE_S, Decoder
from .engines import Engine, Outputs, Pending
from .messages import Classification, PreparedModel

# A worker may be silent for this many times its warm-up step, beyond the time for one image.
PATIENCE_STEPS = 10


class Classifier:
    def __init__(self, settings: Classification, engine: Engine, threads: int) -> None:
        self._settings = settings
        self._engine = engine
        self._threads = threads
        self._decoder = Decoder(partial(_pixels, settings), threads, settings.waits)

    def warm_up(self) -> float:
        """Prove that the model runs before any image can be blamed.

        Returns how long it may be silent, beyond the time for one image, without being hung.
        """
        recipe = self._settings.model.recipe
        began = time.monotonic()
        self._engine.start([np.zeros((*recipe.size, len(recipe.mean)), np.uint8)])()
        in_flight = self._engine.batch_size * (1 + self._engine.steps_ahead)
        decoding_s = (in_flight - 1) / self._threads * SLOW_DECODE_S
        return PATIENCE_STEPS * (time.monotonic() - began) + decoding_s

    def run(self, page: InputPage) -> Iterator[list[Answer]]:
        """The answers in order, one step of the engine at a time. Raises `SourceGone`."""
        decoded = self._decoder.files(page, 2 * self._engine.batch_size)
        return self._steps(decoded, self._settings.top_k)

    def answer(self, images: Sequence[bytes], top_k: int) -> Iterator[list[Answer]]:
        """As `run`, for the content of requests."""
        return self._steps(self._decoder.contents(images), top_k)

    def _steps(self, decoded: Iterator[np.ndarray | Answer], top_k: int) -> Iterator[list[Answer]]:
        """The next step is started before the last is collected, which keeps a GPU busy."""

        def collect(items: list[np.ndarray | Answer], pending: Pending | None) -> list[Answer]:
            computed = iter(rank(pending(), self._settings.model, top_k) if pending else ())
            return [item if isinstance(item, Answer) else next(computed) for item in items]

        steps: deque[tuple[list[np.ndarray | Answer], Pending | None]] = deque()
        while items := list(islice(decoded, self._engine.batch_size)):
            pixels = [item for item in items if not isinstance(item, Answer)]
            steps.append((items, self._engine.start(pixels) if pixels else None))
            if len(steps) > self._engine.steps_ahead:
                yield collect(*steps.popleft())
        while steps:
            yield collect(*steps.popleft())


def _pixels(job: Classification, source: Input) -> np.ndarray:
    return load_pixels(source, job.model.recipe, job.max_pixels, job.exact)


def _probabilities(logits: np.ndarray) -> np.ndarray:
    """The softmax. That of a lone logit would always be 1, so it gets the sigmoid."""
    rivals = np.append(logits, 0) if len(logits) == 1 else logits
    powers = np.exp(rivals - rivals.max())
    scores: np.ndarray = powers[: len(logits)] / powers.sum()
    return scores


def rank(outputs: Outputs, model: PreparedModel, top_k: int) -> list[Answer]:
    answers = []
    for at, logits in enumerate(outputs[0]):
        features = outputs[1][at].astype("<f4") if model.source.embeddings else None
        scores = logits if model.gives_probabilities else _probabilities(logits)
        if not np.isfinite(scores).all() or not (features is None or np.isfinite(features).all()):
            answers.append(Answer("the model's output is not a finite number"))
            continue
        best = _best(scores, min(top_k, model.classes))
        embedding = None if features is None else features.tobytes()
        answers.append(Answer(None, tuple(best.tolist()), tuple(scores[best].tolist()), embedding))
    return answers


def _best(scores: np.ndarray, count: int) -> np.ndarray:
    """Best first; of equal scores, the lower index."""
    contenders = np.flatnonzero(scores >= np.partition(scores, -count)[-count])
    return contenders[np.argsort(-scores[contenders], kind="stable")[:count]]

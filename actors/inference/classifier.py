"""From inputs to answers: decode, run the engine, rank the classes."""

import time
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import numpy as np

from .blobs import Answer, InputPage
from .engines import Engine, Outputs, Pending
from .messages import Classification, PreparedModel
from .preprocess import load_pixels
from .sources import BadImage, locate

MAX_REASON_CHARS = 300
PATIENCE_STEPS = 10
SLOW_DECODE_S = 1.0


class Classifier:
    def __init__(self, settings: Classification, engine: Engine, threads: int) -> None:
        self._settings = settings
        self._engine = engine
        self._threads = threads
        self._decoders = ThreadPoolExecutor(threads, "decode") if threads > 1 else None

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

    def classify(self, page: InputPage) -> Iterator[list[Answer]]:
        """The answers in order, one step of the engine at a time.

        The next step is started before the last is collected, which keeps a GPU busy.
        """
        decoded = self._decode_ahead([locate(page.base, file.path) for file in page.files])
        steps: deque[tuple[list[np.ndarray | Answer], Pending | None]] = deque()
        while items := list(islice(decoded, self._engine.batch_size)):
            pixels = [item for item in items if not isinstance(item, Answer)]
            steps.append((items, self._engine.start(pixels) if pixels else None))
            if len(steps) > self._engine.steps_ahead:
                yield self._collect(*steps.popleft())
        while steps:
            yield self._collect(*steps.popleft())

    def _decode_ahead(self, locations: Sequence[bytes]) -> Iterator[np.ndarray | Answer]:
        if self._decoders is None:
            yield from map(self._decode, locations)
            return
        futures = (self._decoders.submit(self._decode, location) for location in locations)
        ahead = deque(islice(futures, 2 * max(self._engine.batch_size, self._threads)))
        while ahead:
            yield ahead.popleft().result()
            ahead.extend(islice(futures, 1))

    def _decode(self, location: bytes) -> np.ndarray | Answer:
        job = self._settings
        try:
            return load_pixels(location, job.model.recipe, job.max_pixels, job.exact)
        except BadImage as error:
            return failure(error)

    def _collect(self, items: list[np.ndarray | Answer], pending: Pending | None) -> list[Answer]:
        model, top_k = self._settings.model, self._settings.top_k
        computed = iter(rank(pending(), model, top_k) if pending else ())
        return [item if isinstance(item, Answer) else next(computed) for item in items]


def failure(error: BadImage) -> Answer:
    reason = " ".join(str(error).split())[:MAX_REASON_CHARS]
    return Answer(reason.encode(errors="backslashreplace").decode())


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

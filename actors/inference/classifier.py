"""From inputs to answers: decode, run the engine, rank the classes."""

import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from itertools import islice

import numpy as np

from .blobs import MISSING, Answer, InputFile, InputPage
from .engines import Engine, Outputs, Pending
from .messages import Classification, PreparedModel
from .preprocess import load_pixels
from .presence import Presence
from .sources import BadImage, ServerBusy, Unreadable, is_url, locate

MAX_REASON_CHARS = 300
PATIENCE_STEPS = 10
SLOW_DECODE_S = 1.0
# Downloads that are under way at once, so that the engine does not wait for a server.
URL_THREADS = 8


class Classifier:
    def __init__(self, settings: Classification, engine: Engine, threads: int) -> None:
        self._settings = settings
        self._engine = engine
        self._threads = threads
        # Threads start only when they are needed.
        self._decoders = ThreadPoolExecutor(threads, "decode")
        self._downloaders = ThreadPoolExecutor(max(threads, URL_THREADS), "download")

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
        Raises `SourceGone`.
        """
        decoded = self._decode_ahead(page)
        steps: deque[tuple[list[np.ndarray | Answer], Pending | None]] = deque()
        while items := list(islice(decoded, self._engine.batch_size)):
            pixels = [item for item in items if not isinstance(item, Answer)]
            steps.append((items, self._engine.start(pixels) if pixels else None))
            if len(steps) > self._engine.steps_ahead:
                yield self._collect(*steps.popleft())
        while steps:
            yield self._collect(*steps.popleft())

    def _decode_ahead(self, page: InputPage) -> Iterator[np.ndarray | Answer]:
        presence, has_urls = Presence(page), any(is_url(file.path) for file in page.files)
        if self._threads == 1 and not has_urls:
            yield from (self._decode(page, file, presence) for file in page.files)
            return
        pool = self._downloaders if has_urls else self._decoders
        futures = ((f, pool.submit(self._decode, page, f, presence)) for f in page.files)
        depth = 2 * max(self._engine.batch_size, self._threads, URL_THREADS * has_urls)
        ahead: deque[tuple[InputFile, Future[np.ndarray | Answer]]] = deque(islice(futures, depth))
        try:
            while ahead:
                file, future = ahead.popleft()
                while not wait([future], SLOW_DECODE_S).done:
                    presence.require_unless(file, future.done)
                yield future.result()
                ahead.extend(islice(futures, 1))
        finally:
            for _, future in ahead:
                future.cancel()

    def _decode(self, page: InputPage, file: InputFile, presence: Presence) -> np.ndarray | Answer:
        if file.error:
            return Answer(file.error)
        job, location = self._settings, locate(page.base, file.path)
        try:
            try:
                return load_pixels(location, job.model.recipe, job.max_pixels, job.exact)
            except Unreadable:
                if not job.waits or file.stamp == MISSING:
                    raise
            presence.require(file)
            # Its source may have come back just now.
            return load_pixels(location, job.model.recipe, job.max_pixels, job.exact)
        except BadImage as error:
            if job.waits and isinstance(error, ServerBusy):
                presence.blame_source(file, str(error))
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

"""Classification: an image's best classes, with their scores."""

from __future__ import annotations

import sys
from array import array
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Any, Literal

from msgspec import Meta
from msgspec.structs import replace

from shoal.bus import Record, Refused
from shoal.vision.loaders import is_model_file
from shoal.vision.options import Option
from shoal.vision.records import Margins, ModelSource, Result

from .base import (
    RANKING_TENSORS,
    BatchedKind,
    OutputColumn,
    OutputTensor,
    Prediction,
    best_fields,
    ranking_columns,
    rounded,
)

if TYPE_CHECKING:
    import numpy as np

    from shoal.vision.engines import Tensors
    from shoal.vision.loaders.network import Network
    from shoal.vision.prepare.probes import Probes

# Other kinds have these options too.
TOP_K = Option(
    "Give this many best classes of each image, mask or box. With a detector alone, give at most "
    "this many boxes.",
    "N",
    per_request=True,
)
MAX_TOP_K = 100_000
THRESHOLD = Option(
    "Leave out the classes or boxes whose score is lower. For a detector it is 0.5 by default.",
    "T",
    "model",
    "a number",
    per_request=True,
)
Scores = Annotated[
    Literal["auto", "softmax", "sigmoid", "raw"],
    Option(
        "Turn outputs into scores with auto (as the model needs), softmax, sigmoid (for "
        "several labels in one image) or raw (the outputs as they are).",
        "NAME",
        "model",
    ),
]


class ClassifyParams(Record, frozen=True):
    top_k: Annotated[int, Meta(ge=1, le=MAX_TOP_K), TOP_K] = 5
    scores: Scores = "auto"
    threshold: Annotated[
        Annotated[float, Meta(ge=-sys.float_info.max, le=sys.float_info.max)] | None, THRESHOLD
    ] = None
    embeddings: Annotated[
        bool, Option("Add each image's pooled features to its row.", group="job")
    ] = False


class Ranking(Record, frozen=True, array_like=True, omit_defaults=True, gc=False):
    """An image's best classes, best first."""

    classes: tuple[int, ...]
    scores: tuple[float, ...]
    # Little-endian float32.
    embedding: bytes | None = None


class Classify(BatchedKind[ClassifyParams, Ranking]):
    name = "classify"
    model_noun, past_tense = "a classifier", "classified"
    Params, Payload = ClassifyParams, Ranking
    has_labels = True
    own_options = "classes", "prompt"

    @classmethod
    def adapt_source(
        cls, source: ModelSource, params: ClassifyParams, has_labels: bool
    ) -> ModelSource:
        # A model file does not say whether its outputs are classes or an embedding.
        has_classes = has_labels or params.scores != "auto" or params.threshold is not None
        is_classifier = params.embeddings and has_classes and is_model_file(source)
        return replace(source, embeddings=params.embeddings, is_classifier=is_classifier)

    @classmethod
    def probe(cls, network: Network) -> Probes:
        if not (network.has_classifier or network.embeddings):
            raise Refused(
                "this model has no classifier; it can only give --embeddings, or --kind embed"
            )
        return super().probe(network)

    def check(self) -> Sequence[str]:
        model, scores, threshold = self.model, self.params.scores, self.params.threshold
        if not model.classes and (scores != "auto" or threshold is not None):
            raise ValueError("--scores and --threshold need classes, and this model gives none")
        is_raw = scores == "raw" or (scores == "auto" and model.published_activation == "raw")
        if not is_raw and threshold is not None and not 0 <= threshold <= 1:
            raise ValueError("--threshold must be from 0 to 1, unless you pass --scores raw")
        if model.is_zero_shot and model.classes == 1 and self.activation == "softmax":
            raise ValueError("this model scores classes against each other, so name at least two")
        if scores == "softmax" and model.classes == 1:
            raise ValueError("the softmax of one output is always 1; use --scores sigmoid or raw")
        if model.gives_probabilities and scores not in ("auto", "raw", model.final_activation):
            raise ValueError(
                f"the model ends in a {model.final_activation} of its own, so a {scores} would "
                "give wrong scores; leave out --scores"
            )
        if scores == "auto" and model.classes and model.gives_probabilities:
            return [f"The model ends in a {model.final_activation}, so its outputs are the scores."]
        if scores == "auto" and model.classes == 1 and not model.published_activation:
            return [
                "The model has one output, so the score is its sigmoid; "
                "--scores raw gives the value."
            ]
        return []

    @property
    def top_k(self) -> int:
        return min(self.params.top_k, self.model.classes)

    @property
    def activation(self) -> str:
        """The function that turns outputs into scores. A model's own is never applied twice."""
        if self.model.gives_probabilities:
            return "raw"
        if self.params.scores != "auto":
            return self.params.scores
        if self.model.published_activation:
            return self.model.published_activation
        # The softmax of one output would always be 1.
        return "sigmoid" if self.model.classes == 1 else "softmax"

    def postprocess(self, outputs: Tensors, geometry: None) -> Ranking:
        import numpy as np

        # Classes are ranked by the outputs, since a sigmoid rounds all large ones to one score.
        classes = _best_classes(outputs["output"], self.top_k)
        scores = _activate(outputs["output"], self.activation)[classes]
        if self.params.threshold is not None:
            is_kept = scores >= np.float32(self.params.threshold)
            classes, scores = classes[is_kept], scores[is_kept]
        embedding = outputs["features"].astype("<f4").tobytes() if self.params.embeddings else None
        return Ranking(tuple(classes.tolist()), tuple(scores.tolist()), embedding)

    def is_close_call(self, outputs: Tensors, margins: Margins) -> bool:
        from shoal.vision.close_calls import as_logits, has_close_rival, is_near_threshold

        model, threshold = self.model, self.params.threshold
        logits = as_logits(outputs["output"], model)
        activation = model.final_activation if model.gives_probabilities else self.activation
        return has_close_rival(logits, margins) or (
            threshold is not None
            and is_near_threshold(logits, margins, activation, threshold, self.top_k)
        )

    def columns(self) -> Sequence[OutputColumn]:
        embedding = [OutputColumn("embedding", "numbers")] if self.params.embeddings else []
        return ranking_columns(self.top_k) + embedding

    def fields(self, payload: Ranking) -> dict[str, Any]:
        top = self.predictions(payload)
        fields = {**best_fields(top), "top": top}
        if payload.embedding is not None:
            fields["embedding"] = array("f", payload.embedding).tolist()
        return fields

    def arrow_columns(self, payloads: Sequence[Ranking | None]) -> dict[str, Any]:
        from .arrow_arrays import embedding_array, ranking_arrays

        classes = [payload.classes if payload else () for payload in payloads]
        scores = [payload.scores if payload else () for payload in payloads]
        is_null = [payload is None for payload in payloads]
        columns = ranking_arrays(classes, scores, is_null, self._arrow_labels)
        if self.params.embeddings:
            columns["embedding"] = embedding_array([p.embedding if p else None for p in payloads])
        return columns

    @cached_property
    def _arrow_labels(self) -> Any:
        import pyarrow as pa

        return pa.array(self.labels, pa.string())

    def http_body(self, payload: Ranking) -> dict[str, Any]:
        """Map labels to scores, as TorchServe does. A label that repeats gets its index."""
        scores: dict[str, float] = {}
        for best in self.predictions(payload):
            key = f"{best.label} ({best.class_index})" if best.label in scores else best.label
            scores[key] = best.score
        return scores

    def tensors(self) -> dict[str, OutputTensor]:
        return {name: one._replace(shape=(self.top_k,)) for name, one in RANKING_TENSORS.items()}

    def tensor_values(self, result: Result) -> dict[str, list[Any]]:
        top = self.predictions(self.payload_of(result))
        return {
            name: [getattr(best, name) for best in top] + [one.filler] * (self.top_k - len(top))
            for name, one in RANKING_TENSORS.items()
        }

    def predictions(self, payload: Ranking) -> list[Prediction]:
        return [
            Prediction(self.labels[index], index, rounded(score))
            for index, score in zip(payload.classes, payload.scores, strict=True)
        ]


def _activate(values: np.ndarray, activation: str) -> np.ndarray:
    import numpy as np

    scores = values
    if activation == "sigmoid":
        scores = np.exp(-np.logaddexp(0, -values))  # this form cannot overflow
    elif activation == "softmax":
        powers = np.exp(values - values.max())
        scores = powers / powers.sum()
    return scores


def _best_classes(values: np.ndarray, count: int) -> np.ndarray:
    """Return the indexes of the largest values, largest first. Ties go to the lower index."""
    import numpy as np

    contenders = np.flatnonzero(values >= np.partition(values, -count)[-count])
    return contenders[np.argsort(-values[contenders], kind="stable")[:count]]

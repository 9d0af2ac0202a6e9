"""Embeddings: a vector of pooled features for each image."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from shoal.bus import Record
from shoal.vision.records import ModelSource

from .base import BatchedKind, NoParams, OutputColumn

if TYPE_CHECKING:
    from shoal.vision.engines import Tensors


class Embedding(Record, frozen=True, array_like=True):
    # Little-endian float32.
    values: bytes


class Embed(BatchedKind[NoParams, Embedding]):
    name = "embed"
    model_noun, past_tense = "an embedding model", "embedded"
    Params, Payload = NoParams, Embedding
    tasks = "embed", "classify", "zero-shot"

    @classmethod
    def adapt_source(cls, source: ModelSource, params: NoParams, has_labels: bool) -> ModelSource:
        return replace(source, embeddings=True)

    def postprocess(self, outputs: Tensors, geometry: None) -> Embedding:
        return Embedding(outputs["features"].astype("<f4").tobytes())

    def columns(self) -> Sequence[OutputColumn]:
        return [OutputColumn("embedding", "numbers")]

    def fields(self, payload: Embedding) -> dict[str, Any]:
        return {"embedding": array("f", payload.values).tolist()}

    def arrow_columns(self, payloads: Sequence[Embedding | None]) -> dict[str, Any]:
        from .arrow_arrays import embedding_array

        return {"embedding": embedding_array([one.values if one else None for one in payloads])}

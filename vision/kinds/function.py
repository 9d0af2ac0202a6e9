"""The user's own function: a row holds whatever it returns for the image."""

from collections.abc import Sequence
from typing import Any

import msgspec

from shoal.bus import Record
from shoal.vision.records import Result

from .base import Kind, NoParams, OutputColumn, OutputTensor


class ReturnedValue(Record, frozen=True, array_like=True, omit_defaults=True):
    json: bytes
    # The files that the function read for it; see `functions/file_stamps.py`.
    file_stamps: dict[bytes, bytes] = msgspec.field(default_factory=dict)


class Function(Kind[NoParams, ReturnedValue]):
    name = "function"
    model_noun = "a function"
    Params, Payload = NoParams, ReturnedValue
    tasks = ("function",)
    unused_options = (
        *("weights", "input_size", "fit", "crop", "interpolation", "mean", "std", "precision"),
    )

    def columns(self) -> Sequence[OutputColumn]:
        return [OutputColumn("value", "json")]

    def fields(self, payload: ReturnedValue) -> dict[str, Any]:
        return {"value": msgspec.json.decode(payload.json)}

    def tensors(self) -> dict[str, OutputTensor]:
        return {"value": OutputTensor("BYTES")}

    def tensor_values(self, result: Result) -> dict[str, list[Any]]:
        return {"value": [self.payload_of(result).json.decode()]}

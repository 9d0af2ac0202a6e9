"""The pipeline of the user's own function: decode an image, and call the function with it."""

import os

import msgspec

from shoal.actors.inference.formats import InferenceConfig, InputFile
from shoal.vision.engines import ENGINES
from shoal.vision.functions.calling import UserFunction
from shoal.vision.functions.code import FunctionCode
from shoal.vision.images.decode import forget_orientation
from shoal.vision.kinds.function import Function
from shoal.vision.records import Result

from .whole_images import Decoded, WholeImagePipeline


class FunctionPipeline(WholeImagePipeline[Function]):
    def __init__(self, kind: Function, config: InferenceConfig, threads: int, gpu: int) -> None:
        code = FunctionCode.load(kind.model.path(ENGINES[kind.model.engine].weights_file))
        self._function = UserFunction(code, gpu)
        super().__init__(kind, config, threads, keeps_content="content" in self._function.wanted)

    def warm_up(self) -> float:
        """Do nothing, since a call may have effects, such as a file that it writes."""
        return 0.0

    def _compute(self, kind: Function, decoded: Decoded, file: InputFile | None) -> Result:
        forget_orientation(decoded.picture)
        path = os.fsdecode(file.row_path) if file and file.row_path else None
        value = self._function(decoded.picture, path=path, content=decoded.content)
        return Result(None, msgspec.msgpack.encode(value))

"""The child process that loads a model in its own library, to prepare it or to compare with it."""

import os
import warnings
from pathlib import Path

from shoal.actors.inference.formats import decode_page, encode_results
from shoal.actors.inference.messages import ConverterSettings, PrepareModel, Reference, RunReference
from shoal.bus import Actor, Bulk, Context, handles
from shoal.vision.images.inputs import locate
from shoal.vision.labels import decode_labels
from shoal.vision.prepare.cache import ModelCache
from shoal.vision.prepare.calibration import CalibrationSample
from shoal.vision.prepare.preparation import Conversion, prepare
from shoal.vision.records import DecodeConfig, ModelReady

from .reference import compute_reference


class Converter(Actor):
    def __init__(self, ctx: Context, settings: ConverterSettings) -> None:
        super().__init__(ctx)
        self._cache = ModelCache(Path(os.fsdecode(settings.cache)))
        self._threads = settings.threads
        warnings.simplefilter("ignore")

    @handles(PrepareModel)
    async def _prepare(self, request: PrepareModel) -> ModelReady:
        prompts = decode_labels(request.prompts.data) if request.prompts else []
        conversion = Conversion(
            request.model_request, _sample_of(request), request.crash, prompts, request.may_try_onnx
        )
        return await self.ctx.offload(prepare, conversion, self._cache, self._threads)

    @handles(RunReference)
    async def _run_reference(self, request: RunReference) -> Reference:
        page = decode_page(request.page.data)
        results, rate = await self.ctx.offload(compute_reference, request.settings, page)
        return Reference(Bulk(encode_results(results)), rate)


def _sample_of(request: PrepareModel) -> CalibrationSample:
    locations = _locations(request.readable_sample) if request.readable_sample else []
    safe = [location for index, location in enumerate(locations) if index not in request.unsafe]
    return CalibrationSample(
        safe, DecodeConfig(False, request.max_pixels, request.model_request.sample_bits)
    )


def _locations(encoded_page: bytes) -> list[bytes]:
    page = decode_page(encoded_page)
    return [locate(page.base, file.path) for file in page.files]

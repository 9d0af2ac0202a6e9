"""The child process that imports torch, to prepare a model or to run it the plain way."""

import os
import warnings
from pathlib import Path

import torch

from ...bus import Actor, Context, handles
from .messages import ConverterSettings, ModelReady, PrepareModel, Reference, RunReference
from .models.cache import ModelCache
from .models.preparation import prepare
from .models.reference import run_reference


class Converter(Actor):
    def __init__(self, ctx: Context, settings: ConverterSettings) -> None:
        super().__init__(ctx)
        self._cache = ModelCache(Path(os.fsdecode(settings.cache)))
        self._threads = settings.threads
        torch.set_num_threads(settings.threads)
        warnings.simplefilter("ignore")

    @handles(PrepareModel)
    async def _prepare(self, request: PrepareModel) -> ModelReady:
        return await self.ctx.offload(prepare, request, self._cache, self._threads)

    @handles(RunReference)
    async def _run_reference(self, request: RunReference) -> Reference:
        return await self.ctx.offload(run_reference, request)

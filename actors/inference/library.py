"""A node's models: found in the cache if possible, and otherwise made by a short-lived child.

That child is the only process besides a torch worker that imports torch.
"""

import asyncio
import os
import signal
from pathlib import Path

from ...bus import Actor, ChildDied, Context, Launch, Refused, handles
from ...bus.message import ReplyT, Request
from .messages import (
    ConverterSettings,
    FindModel,
    Lookup,
    ModelOrder,
    ModelReady,
    PrepareModel,
    Reference,
    RunReference,
)
from .models.cache import ModelCache, source_digest
from .models.target import choose_target
from .resources import child_environment, may_have_gpu, usable_cores

# Faults in native code, as opposed to being killed from outside.
_CRASHES = {-signal.SIGSEGV, -signal.SIGABRT, -signal.SIGBUS, -signal.SIGFPE, -signal.SIGILL}


class Library(Actor):
    def __init__(self, ctx: Context, cache: Path) -> None:
        super().__init__(ctx)
        self._cache = cache
        self._one_child = asyncio.Lock()

    @handles(FindModel)
    async def _find(self, request: FindModel) -> Lookup:
        return Lookup(await self.ctx.offload(self._look_up, request.order))

    @handles(PrepareModel)
    async def _prepare(self, request: PrepareModel) -> ModelReady:
        try:
            return await self._ask_converter(request)
        except ChildDied as death:
            if request.crash or death.ending.code not in _CRASHES:
                raise Refused(f"the process that prepares the model ended: {death}") from death
            return await self._prepare(PrepareModel(request.order, crash=str(death)))

    @handles(RunReference)
    async def _run_reference(self, request: RunReference) -> Reference:
        try:
            return await self._ask_converter(request)
        except ChildDied as death:
            raise Refused(f"the process that runs plain PyTorch ended: {death}") from death

    def _look_up(self, order: ModelOrder) -> ModelReady | None:
        if order.device != "cpu" and order.precision != "int8" and may_have_gpu():
            return None
        target = choose_target(order, gpus=0, gpu_has_bf16=False)
        digest = source_digest(order.source)
        return ModelCache(self._cache).entry(order, target, digest).read() if digest else None

    async def _ask_converter(self, request: Request[ReplyT]) -> ReplyT:
        async with self._one_child:
            settings = ConverterSettings(os.fsencode(self._cache), usable_cores())
            entry = f"{__package__}.converter:Converter"
            launch = Launch("converter", entry, settings, child_environment(settings.threads))
            child = self.ctx.spawn(launch)
            try:
                return await self.ctx.ask_child(child, request)
            finally:
                # Its memory should be free before the workers are counted.
                child.kill()
                await asyncio.shield(child.exited)

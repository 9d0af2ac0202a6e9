"""A child that only decodes, to find the images that would crash or hang a calibration."""

from contextlib import suppress

from ...bus import Actor, Context, Done, handles
from ..vision.preprocess import load_picture
from ..vision.sources import BadImage
from .messages import Screen

ENOUGH_PX = 512


class Screener(Actor):
    def __init__(self, ctx: Context, _: Done) -> None:
        super().__init__(ctx)

    @handles(Screen)
    async def _screen(self, request: Screen) -> Done:
        if request.location:
            with suppress(BadImage):  # which harms nobody
                await self.ctx.offload(
                    load_picture, request.location, request.max_pixels, ENOUGH_PX
                )
        return Done()

"""A child that holds a model's text tower, and embeds the words of searches."""

import warnings

from shoal.actors.inference.messages import EmbedText, TextEmbedding, TextEncoderSettings
from shoal.bus import Actor, Context, handles
from shoal.vision.loaders.text_tower import TextTower


class TextEncoder(Actor):
    def __init__(self, ctx: Context, settings: TextEncoderSettings) -> None:
        super().__init__(ctx)
        self._source = settings.source
        self._tower: TextTower | None = None
        warnings.simplefilter("ignore")

    @handles(EmbedText)
    async def _embed(self, request: EmbedText) -> TextEmbedding:
        tower = self._tower = self._tower or await self.ctx.offload(TextTower, self._source)
        vector = await self.ctx.offload(tower.embed, request.text)
        return TextEmbedding(vector.astype("<f4").tobytes())

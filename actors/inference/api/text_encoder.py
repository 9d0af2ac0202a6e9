"""How the child process that embeds a search's words is started."""

from shoal.actors.inference.messages import TextEncoderSettings
from shoal.bus import Actor, ChildSpec, Context
from shoal.vision.hardware import child_environment
from shoal.vision.records import ModelSource


def text_encoder_spec(source: ModelSource, threads: int) -> ChildSpec[TextEncoderSettings]:
    settings = TextEncoderSettings(source)
    return ChildSpec("text-encoder", make_text_encoder, settings, child_environment(threads))


def make_text_encoder(ctx: Context, settings: TextEncoderSettings) -> Actor:
    from shoal.actors.inference.conversion.text_encoder import TextEncoder  # it imports torch

    return TextEncoder(ctx, settings)

"""Keeping blobs that are in the store already, for an owner such as a job."""

from collections.abc import Sequence

from .line import Line
from .messages import BlobRef, EndUpload, UploadEnded


async def claim(line: Line, claims: Sequence[tuple[str, BlobRef]]) -> set[BlobRef]:
    """Returns the blobs that have been collected, and so cannot be claimed."""
    places = {blob: at for at, blob in enumerate(dict.fromkeys(blob for _, blob in claims))}
    while True:
        async with line.pinning(places) as (token, ticket):
            held = tuple((o, places[blob]) for o, blob in claims if ticket.holders[places[blob]])
            outcome = await line.ask(EndUpload(UploadEnded(token, ticket.number, {}, claims=held)))
        if not outcome.refusal:
            return {blob for blob, at in places.items() if not ticket.holders[at]}
        await line.pause_and_look_again()

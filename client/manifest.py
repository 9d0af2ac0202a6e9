"""A job's inputs, stored in pages, so that no process ever holds them all."""

import hashlib
import heapq
import os
from collections.abc import Callable, Iterable, Iterator
from itertools import islice

from msgspec.structs import replace

from ..actors.coordinator.messages import MAX_INPUTS, Page
from ..actors.inference.blobs import InputFile, InputPage, decode_page, encode_page
from ..actors.vision.sources import is_url
from .embedded import EmbeddedNode
from .errors import ShoalError

PAGE_SIZE = 1000
SAMPLE_SIZE = 228
# The sample travels inside a message.
MAX_SAMPLE_BYTES = 512 << 10


def store_pages(
    node: EmbeddedNode, files: Iterable[InputFile], on_count: Callable[[int], None]
) -> tuple[Page, ...]:
    pages, total, remaining = [], 0, iter(files)
    while part := tuple(islice(remaining, PAGE_SIZE)):
        total += len(part)
        if total > MAX_INPUTS:
            raise ShoalError(f"a run takes at most {MAX_INPUTS:,} inputs; split them into several")
        on_count(total)
        pages.append(Page(node.put(encode_page(InputPage(os.getcwdb(), part))), len(part)))
    return tuple(pages)


def read_pages(node: EmbeddedNode, pages: Iterable[Page]) -> Iterator[InputPage]:
    return (decode_page(node.get(page.digest)) for page in pages)


def draw_sample(files: Iterable[InputFile]) -> list[InputFile]:
    """Distinct inputs from all over the job. Adding a few files seldom changes the draw."""
    sample: list[InputFile] = []
    # A URL's stamp may be new every time, and with it so would the calibration.
    steady = (replace(file, stamp=b"") if is_url(file.path) else file for file in files)
    while some := set(islice(steady, PAGE_SIZE)):
        sample = heapq.nsmallest(SAMPLE_SIZE, {*sample, *some}, key=_lot)
    return sample


def encode_sample(sample: list[InputFile]) -> bytes:
    while len(encoded := encode_page(InputPage(os.getcwdb(), tuple(sample)))) > MAX_SAMPLE_BYTES:
        sample = sample[:-1]
    return encoded


def _lot(file: InputFile) -> bytes:
    return hashlib.sha256(file.path).digest() + file.stamp

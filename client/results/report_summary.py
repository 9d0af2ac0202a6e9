"""What a report shows of a job's rows, gathered in one pass and in bounded memory."""

import base64
import heapq
import io
import threading
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import BinaryIO

import msgspec

from shoal.client.inputs.content import ContentReader
from shoal.client.jobs.reader import LocatedRow
from shoal.client.store.blob_file import open_blob
from shoal.client.store.session import StoreSession
from shoal.vision.kinds.base import Prediction

PICTURED_LABELS = 24
PER_LABEL = 6
LEAST_CONFIDENT = 24
SHOWN_ERRORS = 200
THUMBNAIL_PX = 240
THREADS = 4
LARGE_DECODE_BYTES = 128 << 20

_large_decode = threading.Lock()

Ranked = list[tuple[float, int, LocatedRow]]


class ReportSummary:
    def __init__(self, rows: Iterable[LocatedRow]) -> None:
        self.rows = self.failed = 0
        self.labels: Counter[str] = Counter()
        self.errors: list[LocatedRow] = []
        self._surest: defaultdict[str, Ranked] = defaultdict(list)
        self._least_sure: Ranked = []
        for found in rows:
            self._add(found)

    @property
    def examples(self) -> dict[str, list[LocatedRow]]:
        """The most confident rows of each of the commonest labels."""
        commonest = self.labels.most_common(PICTURED_LABELS)
        return {label: _best_first(self._surest[label]) for label, _ in commonest}

    @property
    def doubts(self) -> list[LocatedRow]:
        """The least confident rows."""
        return _best_first(self._least_sure)

    def _add(self, found: LocatedRow) -> None:
        row = found.row
        self.rows += 1
        if row.error:
            self.failed += 1
            if len(self.errors) < SHOWN_ERRORS:
                self.errors.append(found)
        elif row.label is not None and row.score is not None:
            self.labels[row.label] += 1
            _keep(self._surest[row.label], row.score, found, PER_LABEL)
            _keep(self._least_sure, -row.score, found, LEAST_CONFIDENT)


def _keep(ranked: Ranked, merit: float, found: LocatedRow, limit: int) -> None:
    is_in = len(ranked) < limit or merit > ranked[0][0]
    # With `--count`, one file has many rows.
    if is_in and all(_image_of(other) != _image_of(found) for *_, other in ranked):
        ranked_classes = (found.row.top or found.row.detections or [])[:2]
        top = [Prediction(one.label, one.class_index, one.score) for one in ranked_classes]
        row = replace(found.row, embedding=None, detections=None, top=top)
        located_row = merit, -row.index, found._replace(row=row)
        (heapq.heappush if len(ranked) < limit else heapq.heappushpop)(ranked, located_row)


def _image_of(found: LocatedRow) -> object:
    return found.row.path or found.file.digest, found.row.frame


def _best_first(ranked: Ranked) -> list[LocatedRow]:
    return [found for *_, found in sorted(ranked, reverse=True)]


def thumbnail(file: BinaryIO, max_pixels: int) -> str:
    """Return a data URL. Large pictures are decoded one at a time, to bound the memory."""
    from shoal.vision.images.decode import EncodedImage

    image = EncodedImage(file, max_pixels, THUMBNAIL_PX)
    with _large_decode if image.peak_bytes() > LARGE_DECODE_BYTES else nullcontext():
        picture = image.decode()
        picture.thumbnail((THUMBNAIL_PX, THUMBNAIL_PX))
    jpeg = io.BytesIO()
    picture.save(jpeg, "JPEG", quality=75)
    return f"data:image/jpeg;base64,{base64.b64encode(jpeg.getvalue()).decode()}"


def thumbnails(
    session: StoreSession, wanted: Sequence[LocatedRow], max_pixels: int
) -> dict[int, str]:
    """Make data URLs by row index.

    A file is read from the store if it is there, and otherwise from its path.
    """
    from shoal.vision.images.inputs import BadImage

    def make(found: LocatedRow) -> None:
        # An upload is freed once it has a row, so its path on this machine is tried too.
        at_path = msgspec.structs.replace(found.file, blob=None, is_extracted=False)
        for file in (found.file, at_path) if found.file.blob else (at_path,):
            with suppress(BadImage, OSError), reader.open(file, found.base) as opened:
                made[found.row.index] = thumbnail(opened, max_pixels)
                return

    made: dict[int, str] = {}
    reader = ContentReader(partial(open_blob, session), max_pixels=max_pixels)
    # A container's members are quickest to read one after another, in their order.
    members = sorted((found for found in wanted if found.file.member), key=lambda f: f.row.index)
    with closing(reader), ThreadPoolExecutor(THREADS) as pool:
        whole_files = pool.map(make, [found for found in wanted if not found.file.member])
        for found in members:
            make(found)
        list(whole_files)
    return made

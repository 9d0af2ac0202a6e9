"""What the viewer's page asks, and the answers. These methods block, and know nothing of HTTP."""

import threading
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple, Self

import numpy as np

from shoal.client.analysis.query_vectors import TextQueries
from shoal.client.errors import ShoalError, UsageError
from shoal.client.jobs.results import job_info
from shoal.client.outputs.arrow_tables import escaped
from shoal.client.query.columns import IDENTITY, StoredRow
from shoal.client.query.embeddings import LoadedEmbeddings, nearest, require_embeddings, unit
from shoal.client.query.selection import RowSelection
from shoal.client.query.thumbnails import LARGE_PX, THUMBNAIL_PX

from .confusion import confusion_json
from .duplicate_search import DuplicateSearch
from .indexed_results import IndexedResults
from .row_json import details_of, tile_columns, tile_of

# The page opens after this long, even if rows are still being read.
FIRST_LOAD_S = 1.0
MAX_PAGE_ROWS = 2000
MAX_NEAREST = 1000
MAX_LISTED = 200


class NoSuchRow(ShoalError):
    pass


@dataclass(frozen=True)
class PageQuery:
    """A selection, and at most one way to rank it instead of sorting it."""

    selection: RowSelection
    like: int | None = None
    text: str = ""
    is_duplicates: bool = False

    @classmethod
    def from_query(cls, pairs: Iterable[tuple[str, str]]) -> Self:
        last = dict(pairs := list(pairs))
        like = whole_number(last["like"]) if last.get("like") else None
        is_duplicates = last.get("tab") == "duplicates"
        return cls(
            RowSelection.from_query(pairs), like, last.get("text", "").strip(), is_duplicates
        )


class RankedRows(NamedTuple):
    positions: np.ndarray
    # The field that each tile gets, and its value for each row.
    field: str
    values: np.ndarray


class ViewerAnswers:
    def __init__(self, indexed: IndexedResults) -> None:
        self._indexed, self.results, self._queries = indexed, indexed.results, indexed.queries
        self._held = ExitStack()
        self._embeddings = LoadedEmbeddings(self.results.groups)
        self._duplicates = self._held.enter_context(closing(DuplicateSearch(self.results)))
        self._text_vector = lru_cache(256)(
            self._held.enter_context(closing(TextQueries(self.results))).vector
        )
        self._facts_at = lru_cache(1)(self._facts)
        self._is_loading, self._fault = True, ""
        self._stop = threading.Event()

    def close(self) -> None:
        self._stop.set()
        self._held.close()

    def start_loading(self) -> None:
        """Load the first rows, and go on with the rest on a thread."""
        deadline = time.monotonic() + FIRST_LOAD_S
        self._load_while(lambda: time.monotonic() < deadline and not self.results.is_running)
        if not self._is_loading:
            self._indexed.require_matching_truth()
            return
        thread = threading.Thread(target=self._load_rest, name="rows", daemon=True)
        thread.start()
        self._held.callback(thread.join)

    def status(self) -> dict[str, Any]:
        # In this order, so that a page never sees the end of loading without the last rows.
        is_loading, job, record = self._is_loading, self.results.job, self.results.record
        has_embeddings = "embedding" in self.results.groups.columns
        progress = "state", "done", "total", "rate", "eta_s", "error"
        return {
            **self._facts_at(self._indexed.index.end),
            "title": escaped(self.results.title),
            "model": escaped(record.model),
            "kind": self.results.kind,
            "is_loading": is_loading,
            "fault": self._fault,
            "job": job and {name: getattr(job_info(job), name) for name in progress},
            "has_embeddings": has_embeddings,
            "has_text": has_embeddings and record.has_text_tower,
        }

    def rows(self, query: PageQuery, offset: int, limit: int) -> dict[str, Any]:
        limit, answer = min(limit, MAX_PAGE_ROWS), dict[str, Any]()
        if query.is_duplicates and self._duplicates.groups() is None:
            return {"pending": asdict(self._duplicates.progress)}
        if ranked := self._ranked(query):
            total, positions = len(ranked.positions), ranked.positions[offset : offset + limit]
        else:
            total = self._queries.count(query.selection)
            positions = self._queries.positions(query.selection, offset, limit)
        stored = list(self.results.groups.take(positions, tile_columns(self.results)))
        tiles = [tile_of(one, self.results, query.selection.labels) for one in stored]
        truths = self._indexed.true_classes(stored)
        for number, tile in enumerate(tiles, offset):
            tile["truth"] = truths.get(tile["id"])
            tile |= {ranked.field: ranked.values[number].item()} if ranked else {}
        if ranked and query.is_duplicates:
            answer = {"groups": len(np.unique(ranked.values)), "note": self._duplicates.note}
        return {"total": total, "rows": tiles, **answer}

    def positions(self, query: PageQuery) -> np.ndarray:
        ranked = self._ranked(query)
        return ranked.positions if ranked else self._queries.positions(query.selection)

    def facets(self, selection: RowSelection, label_search: str) -> dict[str, Any]:
        """Count the rows by label, folder, status and score, under the other filters."""
        queries, counts = self._queries, self._queries.label_counts(selection)
        matching = [name for name in counts if label_search.casefold() in name.casefold()]
        matching.sort(key=lambda name: (-counts[name], name))
        top, folders = queries.folder_counts(selection)
        score_range = self._facts_at(self._indexed.index.end)["score_range"]
        return {
            "labels": [(name, counts[name]) for name in matching[:MAX_LISTED]],
            "more_labels": len(matching[MAX_LISTED:]),
            "chosen_labels": [(name, counts[name]) for name in selection.labels],
            "top_folder": top,
            "folders": sorted(folders.most_common(MAX_LISTED)),
            "more_folders": max(0, len(folders) - MAX_LISTED),
            "statuses": queries.status_counts(selection),
            # While rows come in, the page may hold an older range than these counts are for.
            "score_range": score_range,
            "scores": score_range and queries.score_counts(selection, *score_range),
        }

    def details(self, position: int) -> dict[str, Any]:
        stored = self._row(position, self.results.small_columns)
        truth = self._indexed.true_classes([stored]).get(position)
        return details_of(stored, self.results) | {"truth": truth}

    def confusion(self, selection: RowSelection) -> dict[str, Any]:
        return confusion_json(self._queries.pair_counts(selection))

    def image(self, position: int, is_large: bool, is_output: bool) -> bytes:
        """Return a JPEG, or a mask as a PNG. Raises `BadImage`."""
        stored, thumbnails = self._row(position, [*IDENTITY, "output"]), self._indexed.thumbnails
        if is_output:
            is_mask = self.results.kind == "segment"
            return thumbnails.output(stored, LARGE_PX if is_large else THUMBNAIL_PX, is_mask)
        return thumbnails.photo(stored, LARGE_PX) if is_large else thumbnails.small(stored)

    def prepare_search(self, with_text: bool) -> dict[str, Any]:
        """Load what a search needs, before the user asks for one."""
        if with_text:
            self._text_vector("photo")
        self._embeddings.blocks()
        return {}

    def _row(self, position: int, names: Iterable[str]) -> StoredRow:
        if position >= self.results.groups.rows:
            raise NoSuchRow("there is no such row")
        return next(self.results.groups.take([position], list(names)))

    def _ranked(self, query: PageQuery) -> RankedRows | None:
        if not (query.is_duplicates or query.text or query.like is not None):
            return None
        require_embeddings(self.results)
        if query.is_duplicates:
            # A group is shown whole if the filters choose any of its rows.
            found, is_chosen = (
                self._duplicates.groups() or [],
                self._queries.is_chosen(query.selection),
            )
            groups = [group for group in found if is_chosen[group].any()]
            numbers = np.repeat(np.arange(len(groups)), list(map(len, groups)) or 0)
            return RankedRows(np.concatenate([np.empty(0, int), *groups]), "group", numbers)
        if query.like is None:
            vector = self._text_vector(query.text)
        elif embedding := self._row(query.like, ["embedding"]).row.embedding:
            vector = unit(embedding)
        else:
            raise UsageError("that row has no embedding")
        blocks, is_filtered = (
            self._embeddings.blocks(),
            replace(query.selection, sort="") != RowSelection(),
        )
        among = self._queries.is_chosen(query.selection) if is_filtered else None
        positions, cosines = nearest(blocks, vector, MAX_NEAREST, among)
        return RankedRows(positions, "similarity", cosines)

    def _facts(self, version: int) -> dict[str, Any]:
        """Return what changes only when rows are added."""
        statuses = self._queries.status_counts(RowSelection())
        return {
            "version": version,
            "rows": statuses["ok"] + statuses["error"],
            "failed": statuses["error"],
            "has_labels": bool(self._indexed.index.labels.names),
            "has_truth": bool(self._indexed.model_names()),
            "score_range": self._queries.score_range(),
            "columns": self._queries.described_columns(),
        }

    def _load_while(self, goes_on: Callable[[], bool]) -> None:
        while self._is_loading and goes_on():
            self._is_loading = self._indexed.load_more()

    def _load_rest(self) -> None:
        try:
            self._load_while(lambda: not self._stop.is_set())
            self._indexed.require_matching_truth()
        except Exception as error:
            self._fault, self._is_loading = escaped(str(error)) or type(error).__name__, False


def whole_number(text: str) -> int:
    if not (text.isascii() and text.isdecimal() and len(text) < 10):
        raise UsageError(f"{text[:40]!r} is not a whole number")
    return int(text)

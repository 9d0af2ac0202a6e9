"""`shoal search`: the rows whose embeddings are nearest to some words or to an image."""

from contextlib import closing
from typing import Any

from shoal.client.options import Model
from shoal.client.query.columns import IDENTITY
from shoal.client.query.embeddings import all_blocks, nearest, require_embeddings
from shoal.client.query.result_set import ResultSet

from .query_vectors import Predict, TextQueries, image_vector
from .results import Match


def find_matches(
    results: ResultSet,
    text: str | None,
    like: Any,
    count: int,
    model: Model | None,
    predict: Predict,
) -> list[Match]:
    require_embeddings(results)
    if text is None:
        query = image_vector(results, like, model, predict)
    else:
        with closing(TextQueries(results, model)) as queries:
            query = queries.vector(text)
    found = nearest(all_blocks(results.groups), query, count)
    rows = (stored.row for stored in results.groups.take(found.positions, IDENTITY))
    return [
        Match(row.path, round(cosine, 6), row.index, row.frame, row.time_s)
        for row, cosine in zip(rows, found.cosines.tolist(), strict=True)
    ]

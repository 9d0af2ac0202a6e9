"""Files of results with chosen rows, written as Shoal writes them."""

import json
import urllib.error
import urllib.request
from contextlib import contextmanager
from urllib.parse import urlencode

import msgspec

from shoal import client
from shoal.client import Detection, Prediction, Row
from shoal.client.outputs.files import Output
from shoal.client.results.run_record import RunRecord
from shoal.client.run.run_folder import RECORD_FILE, state_path
from shoal.vision.kinds.base import OutputColumn, best_fields, ranking_columns
from tests.support.processes import wait_for

SUFFIXES = ".csv", ".jsonl", ".json", ".parquet"


def ranked(path, *ranks, **fields):
    """Each rank is a label and a score."""
    top = [Prediction(label, ord(label[0]), score) for label, score in ranks]
    return {"path": str(path), **best_fields(top), "top": top, **fields}


def boxed(path, *boxes, size=(200, 100), **fields):
    found = [Detection(*box) for box in boxes]
    sides = {"width": size[0], "height": size[1]}
    return {"path": str(path), **best_fields(found), **sides, "detections": found, **fields}


def failed(path, error="it broke"):
    return {"path": str(path), "error": error}


def as_rows(records):
    return [
        Row(index, status="error" if "error" in one else "ok", **{"error": None, **one})
        for index, one in enumerate(records)
    ]


def write_results(path, records, **record):
    """With keywords, the file gets the record of a run."""
    rows, names = as_rows(records), {name for one in records for name in one}
    columns = []
    if "top" in names:
        columns += ranking_columns(max(len(row.top or ()) for row in rows))
    if "detections" in names:
        ranks = max((len(one.top or ()) for row in rows for one in row.detections or ()), default=0)
        sides = OutputColumn("width", "integer"), OutputColumn("height", "integer")
        columns += *ranking_columns(0)[:3], *sides, OutputColumn("detections", "detections", ranks)
    others = {"embedding": "numbers", "value": "json", "frame": "integer", "time_s": "number"}
    columns += (OutputColumn(name, type) for name, type in others.items() if name in names)
    Output(path).write(iter(rows), columns)
    if record:
        state_path(path).mkdir(exist_ok=True)
        stored = msgspec.json.encode(RunRecord(**{"model": "a/model", **record}))
        (state_path(path) / RECORD_FILE).write_bytes(stored)
    return path


class ViewerClient:
    """Asks a viewer what its page asks."""

    def __init__(self, url):
        self.origin, _, self.token = url.partition("/?token=")

    def fetch(self, route, headers=None, **query):
        """Return the status, the headers and the body."""
        url = f"{self.origin}/{route}?{urlencode({'token': self.token, **query}, doseq=True)}"
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with opener.open(urllib.request.Request(url, headers=headers or {})) as reply:
                return reply.status, reply.headers, reply.read()
        except urllib.error.HTTPError as error:
            return error.code, error.headers, error.read()

    def ask(self, question, **query):
        status, _, body = self.fetch(f"api/{question}", **query)
        assert status == 200, body
        return json.loads(body)

    def ids(self, **query):
        return [row["id"] for row in self.ask("rows", limit=2000, **query)["rows"]]


@contextmanager
def served(results, **options):
    with client.view(results, no_open=True, **options) as viewer:
        asking = ViewerClient(viewer.url)
        wait_for(lambda: not asking.ask("status")["is_loading"])
        yield asking

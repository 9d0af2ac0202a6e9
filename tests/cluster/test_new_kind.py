"""A kind that is added in one file works through `run`, a job, `serve` and every output format."""

import base64
import csv
import json
import math
import os
import re
import shutil
from pathlib import Path
from typing import Annotated

import pyarrow.parquet
import pytest
from msgspec import Meta

from shoal import client
from shoal.bus import Record
from shoal.vision.options import Option, declared_options
from tests.support.gateways import serving
from tests.support.processes import shoal, shoal_json

READERS = {
    "csv": lambda path: list(csv.DictReader(path.read_text().splitlines())),
    "jsonl": lambda path: [json.loads(line) for line in path.read_text().splitlines()],
    "json": lambda path: json.loads(path.read_text()),
    "parquet": lambda path: pyarrow.parquet.read_table(path).to_pylist(),
}


@pytest.fixture(autouse=True)
def margin_kind(tmp_path, monkeypatch):
    """Every process that the test starts has the kind."""
    (tmp_path / "site").mkdir()
    source = os.path.join(os.path.dirname(__file__), "../support/margin_kind.py")
    shutil.copy(source, tmp_path / "site/sitecustomize.py")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))


@pytest.fixture(scope="module")
def logits(tiny, samples):
    """Each sample's classes from the built-in classifier, best first, with their raw outputs."""
    return [row.top for row in client.run(tiny, samples, scores="raw", precision="fp32").rows]


def assert_margins(rows, logits, behind):
    assert [row["winner"].lstrip("'") for row in rows] == [
        f"=class {top[0].class_index}" for top in logits
    ]
    expected = [top[0].score - top[behind].score for top in logits]
    assert [float(row["margin"]) for row in rows] == pytest.approx(expected, abs=1e-5)


def test_it_runs_with_its_own_option(tiny, samples, logits):
    command = "run", tiny, samples, "--kind", "margin", "--precision", "fp32"
    assert_margins(shoal_json(*command, "--behind", "3")["rows"], logits, 3)
    assert shoal(*command).stdout.split()[:3] == ["path", "winner", "margin"]
    assert "places behind" in " ".join(shoal("run", "--help").stdout.split())
    for arguments, said in [
        ((*command, "--behind", "9"), "--behind must be a whole number from 1 to 5"),
        ((*command, "--threshold", "0.5"), "--threshold is not for a margin model"),
        (("run", tiny, samples, "--behind", "2"), "--behind is not for a classifier"),
    ]:
        assert said in shoal(*arguments, code=2).stderr


@pytest.mark.slow
def test_the_manuals_example_works(tiny, samples, tmp_path):
    page = (Path(__file__).parents[2] / "docs/extending.md").read_text()
    source = re.search(r"(?s)```python\n(.*?)```", page)[1]
    listing = "from shoal.vision.kinds import KINDS\nKINDS[Entropy.name] = Entropy\n"
    (tmp_path / "site/sitecustomize.py").write_text(source + listing)
    command = "run", tiny, samples, "--precision", "fp32"
    rows = shoal_json(*command, "--kind", "entropy")["rows"]
    tops = [row["top"] for row in shoal_json(*command, "--top-k", "1000")["rows"]]
    expected = [-sum(one["score"] * math.log(one["score"]) for one in top) for top in tops]
    assert [row["entropy"] for row in rows] == pytest.approx(expected, abs=1e-4)


def test_it_works_in_a_job_a_graph_and_a_server(cluster, tiny, samples, logits, tmp_path):
    cluster.up(1)
    model = "--kind", "margin", "--precision", "fp32"
    job = cluster.json("job", "submit", tiny, samples, *model, "--behind", "2", "--wait")
    assert job["kind"] == "margin"
    for suffix, read in READERS.items():
        cluster.shoal("job", "results", job["id"], "-o", tmp_path / f"rows.{suffix}")
        rows = read(tmp_path / f"rows.{suffix}")
        assert list(rows[0])[:6] == ["index", "path", "status", "error", "winner", "margin"]
        assert_margins(rows, logits, 2)
    assert READERS["csv"](tmp_path / "rows.csv")[0]["winner"].startswith("'=")

    cluster.client.store.put(samples, "photos")
    (tmp_path / "graph.toml").write_text(
        f'[tasks.step]\nmodel = "{tiny}"\nreads = "photos/"\nwrites = "step.jsonl"\n'
        'options = { kind = "margin", behind = 4, precision = "fp32" }\n'
    )
    cluster.shoal("task", "submit", "--graph", tmp_path / "graph.toml", "--wait")
    cluster.client.store.get("step.jsonl", tmp_path / "step.jsonl")
    assert_margins(READERS["jsonl"](tmp_path / "step.jsonl"), logits, 4)

    photos = [path.read_bytes() for path in sorted(samples.iterdir())]
    with serving(cluster.folder, tiny, *model) as site:
        assert_margins([site.ask("/predictions/tiny", one).json for one in photos], logits, 1)
        answers = [site.ask("/predictions/tiny?behind=3", one).json for one in photos]
        assert_margins(answers, logits, 3)
        data = [base64.b64encode(photo).decode() for photo in photos]
        tensor = {"name": "image", "datatype": "BYTES", "shape": [len(data)], "data": data}
        outputs = site.ask("/v2/models/tiny/infer", json.dumps({"inputs": [tensor]})).json[
            "outputs"
        ]
    winners, margins = (output["data"] for output in outputs)
    rows = [{"winner": one, "margin": other} for one, other in zip(winners, margins, strict=True)]
    assert_margins(rows, logits, 1)


@pytest.mark.slow
def test_embeddings_by_themselves_equal_those_beside_labels(tiny, samples, tmp_path):
    beside = client.run(tiny, samples, embeddings=True).rows
    client.run(tiny, samples, tmp_path / "vectors.parquet", kind="embed")
    rows = READERS["parquet"](tmp_path / "vectors.parquet")
    assert list(rows[0]) == ["index", "path", "status", "error", "embedding", "path_bytes"]
    assert [row["embedding"] for row in rows] == [row.embedding for row in beside]


def test_an_options_error_gives_its_bounds():
    class Params(Record, frozen=True):
        scale: Annotated[float, Meta(gt=0, le=10), Option("Multiply by this.")] = 1.0

    with pytest.raises(ValueError, match="--scale must be a number that is above 0 and at most 10"):
        declared_options(Params)["scale"].checked(0)

"""Reading results back: every format gives the rows that were written."""

import json
import os

import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shoal import client
from shoal.client import Prediction, ShoalError, UsageError
from shoal.client.progress import ProgressReporter
from shoal.client.query import json_results
from shoal.client.query.result_set import open_results
from tests.support.result_files import SUFFIXES, as_rows, boxed, failed, ranked, write_results

ODD_PATH = os.fsdecode(b'a/caf\xe9, "new"\n.jpg')
CLASSIFIED = [
    ranked("a/1.jpg", ("=cat", 0.75), ("007", 0.25), embedding=[0.5, -2.0]),
    failed("a/2.jpg", "-broken"),
    ranked(ODD_PATH, ("'dög", 0.5), embedding=[1.0, 0.0]),
    ranked("a/4.jpg", embedding=[0.25, 0.0]),
]
DETECTED = [
    boxed(
        "v.mp4",
        ("cat", 3, 0.5, [1.0, 2.0, 3.5, 4.0], [Prediction("tabby", 7, 0.25)]),
        frame=0,
        time_s=0.0,
    ),
    boxed("v.mp4", frame=25, time_s=1.0),
    failed("x.jpg"),
]


def read_back(path):
    with open_results(path, connect=None) as results:
        results.load_all(ProgressReporter(None, None))
        return [stored.row for stored in results.groups.all_rows(None)], results.kind


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("records, kind", [(CLASSIFIED, "classify"), (DETECTED, "detect")])
def test_rows_come_back_as_they_were_written(tmp_path, suffix, records, kind):
    path = write_results(tmp_path / f"r[0]*{suffix}", records)
    assert read_back(path) == (as_rows(records), kind)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_functions_keys_are_columns_and_its_label_is_a_label(tmp_path, suffix):
    values = [{"label": "a", "score": 0.5, "width": 3, "path": "p"}, {"label": "b", "Width": 4}]
    records = [{"path": f"{n}.jpg", "value": value} for n, value in enumerate(values)]
    (first, second), _ = read_back(write_results(tmp_path / f"r{suffix}", records))
    assert (first.label, first.score, second.label, second.score) == ("a", 0.5, "b", None)
    extra = {name: str(value) for name, value in first.extra.items() if value is not None}
    assert extra == {"width": "3", "value.path": "p"} and int(second.extra["Width"]) == 4


@settings(max_examples=40)
@given(
    st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\0"), min_size=1), min_size=1)
)
def test_any_label_survives_a_csv_file(tmp_path_factory, labels):
    # A label that already looks guarded cannot be told from one that is.
    records = [ranked("a.jpg", (label.lstrip("'") or "x", 1.0)) for label in labels]
    path = write_results(tmp_path_factory.getbasetemp() / "labels.csv", records)
    assert read_back(path)[0] == as_rows(records)


def test_a_csv_file_that_a_spreadsheet_has_saved(tmp_path):
    lines = ["My results;;;;;;", "Index; Path; Status; Error; Label; Class index; Score"]
    lines += "0; a.jpg; OK; ; cat; 99; 0,5", ";;;;;;", " ", "Total;0,5"
    (path := tmp_path / "r.CSV").write_text("\r\n".join(lines), encoding="utf-8-sig")
    assert read_back(path)[0] == as_rows([ranked("a.jpg", ("cat", 0.5))])


def test_json_may_be_laid_out_in_any_way_and_cut_anywhere_between_chunks(tmp_path, monkeypatch):
    path = write_results(tmp_path / "r.json", CLASSIFIED)
    path.write_text(json.dumps(json.loads(path.read_text()), indent=3), encoding="utf-8-sig")
    monkeypatch.setattr(json_results, "CHUNK_CHARS", 7)
    assert read_back(path)[0] == as_rows(CLASSIFIED)


def test_a_parquet_file_that_pandas_has_filtered(tmp_path):
    path = write_results(tmp_path / "r.parquet", CLASSIFIED)
    frame = pq.read_table(path).to_pandas()
    frame[frame.status == "ok"].to_parquet(path, index=False)
    assert read_back(path)[0] == [row for row in as_rows(CLASSIFIED) if not row.error]


def test_rows_are_taken_in_any_order(tmp_path):
    records = [ranked(f"{n}.jpg", ("a", 1.0), embedding=[float(n)]) for n in range(1200)]
    with open_results(write_results(tmp_path / "r.parquet", records), None) as results:
        taken = results.groups.take([1199, 3, 500, 3, 499], ["path"])
        assert [one.row.path for one in taken] == [f"{n}.jpg" for n in (1199, 3, 500, 3, 499)]


@pytest.mark.parametrize(
    "name, content, cause",
    [
        ("r.csv", b"name,age\nx,3\n", "does not have the columns path and status"),
        ("r.csv", b"", "does not have the columns"),
        ("r.csv", "path,status".encode("utf-16"), "UTF-16"),
        ("r.csv", b"path,status\na,ok,more\n", "Expected 2 columns"),
        ("r.csv", b"path,status\na,good\n", "neither ok nor error"),
        ("r.csv", b"path,status\n", "has no rows"),
        ("r.csv", b"path,status,class_index,score\na,ok,1,n/a\n", "score .* numbers.*n/a"),
        ("r.jsonl", b'{"path": "a", "status": "ok"}\n{"path": ', "row 2 of"),
        ("r.json", b'{"images": []}', "does not have the columns"),
        ("r.json", b'{"a":' * 100_000, "nested too deeply"),
        ("r.parquet", b"PAR1", "cannot read"),
        ("r.parquet", None, "No such file"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_file_that_is_not_results_is_refused(tmp_path, name, content, cause):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(ShoalError, match=cause):
        client.evaluate(tmp_path / name)


def test_a_name_without_a_suffix_leads_to_jobs():
    with pytest.raises(UsageError, match="job:NAME"):
        client.evaluate("pictures")


def test_the_record_of_a_newer_release_is_refused(tmp_path):
    with pytest.raises(ShoalError, match="Upgrade Shoal"):
        client.evaluate(write_results(tmp_path / "r.csv", CLASSIFIED, format=2))


def test_rows_that_replace_a_runs_do_not_inherit_its_record(tmp_path):
    path = write_results(tmp_path / "r.csv", CLASSIFIED, kind="classify")
    assert read_back(write_results(path, DETECTED))[1] == "detect"

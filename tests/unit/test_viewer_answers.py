"""What the viewer's server answers, over real HTTP. `tests/browser` has the page itself."""

import csv
import io
import os
import socket
from contextlib import closing
from pathlib import Path
from random import Random

import duckdb
import psutil
import pytest
from PIL import Image

from shoal import client
from shoal.client import Prediction, ShoalError
from shoal.client.query import row_index
from shoal.client.query.result_set import open_results
from shoal.client.viewer.indexed_results import indexed
from shoal.vision.prepare import eviction
from shoal.vision.prepare.thumbnail_cache import FILE_NAME, ThumbnailCache, thumbnail_bytes
from tests.support.containers import listed, noise_png, write_zip
from tests.support.pictures import cat, write_scene
from tests.support.processes import wait_for
from tests.support.result_files import (
    SUFFIXES,
    ViewerClient,
    boxed,
    failed,
    ranked,
    served,
    write_results,
)

LABELS = ["ant", "b'ee", '"; DROP TABLE rows; --']


@pytest.fixture(autouse=True)
def own_folder_and_cache(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SHOAL_CACHE", str(tmp_path / "cache"))


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_any_filter_chooses_the_rows_that_a_loop_would(suffix, monkeypatch):
    monkeypatch.setattr(row_index, "ROWS_PER_STEP", 1)
    random, records = Random(0), []
    for number in range(300):
        path = f"p/{random.choice(['a', 'a/b', 'ab', 'z.zip::In'])}/{number}.jpg"
        best = random.choice(LABELS), random.randrange(10) / 10
        records.append(
            random.choices([ranked(path, best), ranked(path), failed(path)], [8, 1, 1])[0]
        )
    tests = {
        "label": ([LABELS[:1], LABELS[1:]], lambda row, chosen: row.get("label") in chosen),
        "min": ([0.3], lambda row, low: (row.get("score") or 0) >= low),
        "max": ([0.6], lambda row, high: row.get("score") is not None and row["score"] <= high),
        "folder": (["p/a/", "p/z.zip::"], lambda row, folder: row["path"].startswith(folder)),
        "path": (["in/1", "%"], lambda row, part: part in row["path"].lower()),
        "status": (["ok", "error"], lambda row, status: ("error" in row) == (status == "error")),
    }
    with served(write_results(Path(f"r{suffix}"), records)) as viewer:
        for _ in range(25):
            query = {key: random.choice(tests[key][0]) for key in random.sample(list(tests), 2)}

            def chosen(without=None, query=query):
                own = [(tests[key][1], value) for key, value in query.items() if key != without]
                return [n for n, row in enumerate(records) if all(test(row, v) for test, v in own)]

            assert viewer.ids(**query) == chosen()
            scores = {n: records[n].get("score") for n in chosen()}
            best_first = sorted(scores, key=lambda n: 1 if scores[n] is None else -scores[n])
            assert viewer.ids(sort="-score", offset=3, **query) == best_first[3:]
            labels = [records[n].get("label") for n in chosen(without="label")]
            expected = {label: labels.count(label) for label in LABELS if label in labels}
            assert dict(viewer.ask("facets", **query)["labels"]) == expected
        folders = [name for name, _ in viewer.ask("facets")["folders"]]
        assert folders == ["p/a/", "p/ab/", "p/z.zip::"]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_functions_columns_filter_and_sort(suffix):
    values = [{'si"ze': 10 - n, "sharp": n % 2 == 0, "note": f"Note {n}"} for n in range(40)]
    records = [{"path": f"{n}.jpg", "value": value} for n, value in enumerate(values)]
    with served(write_results(Path(f"r{suffix}"), records)) as viewer:
        size, sharp, note = viewer.ask("status")["columns"]
        assert (size["low"], size["high"], len(sharp["choices"]), note["choices"]) == (
            -29,
            10,
            2,
            None,
        )
        assert viewer.ids(**{'from.si"ze': 2, 'to.si"ze': 4, "sort": '+si"ze'}) == [8, 7, 6]
        assert viewer.ids(**{"is.sharp": sharp["choices"][1], "has.note": "note 3"}) == [
            *range(30, 40, 2)
        ]
        assert viewer.fetch("api/rows", **{"is.other": 1})[0] == 400


def test_a_detectors_row_has_the_labels_of_all_its_boxes():
    box = [0.0, 0.0, 9.0, 9.0]
    records = [
        boxed("0.jpg", ("cat", 0, 0.9, box), ("dog", 1, 0.6, box), ("dog", 1, 0.5, box)),
        boxed("1.jpg", ("dog", 1, 0.7, box, [Prediction("pug", 0, 0.4)])),
        boxed("2.jpg"),
    ]
    with served(write_results(Path("r.jsonl"), records)) as viewer:
        assert viewer.ask("facets")["labels"] == [["dog", 2], ["cat", 1], ["pug", 1]]
        assert viewer.ids(label="dog", sort="-score") == [1, 0]
        assert viewer.ids(label="dog", min=0.65) == viewer.ids(label="pug") == [1]
        assert viewer.ids(label=["cat", "dog"]) == [0, 1] and viewer.ids(status="unlabelled") == [2]


def test_each_cell_of_the_matrix_opens_its_rows():
    random = Random(0)
    records = [
        ranked(
            f"p/{random.choice(['Ant', 'ant', 'bee', 'yak'])}/{n}.jpg",
            *random.sample([("ant", 1), ("bee", 1)], n % 9 > 0),
        )
        for n in range(90)
    ]
    results = write_results(Path("r.csv"), [*records, failed("p/ant/x.jpg")])
    expected = client.evaluate(results)
    with served(results) as viewer:
        matrix = viewer.ask("confusion")
        for row in matrix["rows"]:
            for predicted, count in zip(matrix["columns"], row["counts"], strict=True):
                assert count == expected.confusion[row["name"]].get(predicted, 0)
                assert len(viewer.ids(truth=row["name"], predicted=predicted)) == count
        assert (
            len(viewer.ids(mistakes=1)) == matrix["mistakes"] == round(90 * (1 - expected.accuracy))
        )


def test_one_folder_that_happens_to_name_a_class_is_no_truth():
    records = [ranked(f"p/{folder}/1.jpg", ("beach", 1)) for folder in ("beach", "2019", "2020")]
    with served(write_results(Path("r.csv"), records)) as viewer:
        assert not viewer.ask("status")["has_truth"]


def test_similar_rows_are_chosen_among_those_that_pass_the_filters():
    vectors = [[1.0, 0.0], [0.0, 1.0], [1.0, 0.1], [1.0, 1.0]]
    records = [ranked(f"{n}.jpg", ("ab"[n % 2], 1), embedding=one) for n, one in enumerate(vectors)]
    with served(write_results(Path("r.parquet"), records)) as viewer:
        assert viewer.ids(like=0) == [0, 2, 3, 1] and viewer.ids(like=0, label="b") == [3, 1]
        wait_for(lambda: "pending" not in viewer.ask("rows", tab="duplicates"))
        assert (
            viewer.ids(tab="duplicates") == [0, 2] and viewer.ids(tab="duplicates", label="b") == []
        )


def test_downloads_are_results_and_inputs_again(tmp_path, monkeypatch):
    write_zip(Path("z.zip"), {"in.png": noise_png(1)})
    Path("a b.png").write_bytes(noise_png(2))
    records = [
        ranked("z.zip::in.png", ("=x", 0.2), ("y", 0.1)),
        ranked("a b.png", ("=x", 0.5)),
        failed("c"),
    ]
    results = write_results(Path("r.csv"), records)
    with served(results) as viewer:
        table = viewer.fetch("selection.csv", label="=x", sort="-score")[2].decode()
        Path("list.txt").write_bytes(viewer.fetch("selection.txt", label="=x")[2])
    header, first, second, _ = csv.reader(io.StringIO(results.read_text()))
    assert list(csv.reader(io.StringIO(table))) == [header, second, first]
    monkeypatch.chdir("/")
    assert [file.error or file.size_bytes for file in listed(f"@{tmp_path}/list.txt")] == [
        len(noise_png(n)) for n in (1, 2)
    ]


def test_only_this_machine_with_the_token_gets_anything():
    cat().save("a.jpg")
    with served(write_results(Path("r.csv"), [ranked("a.jpg", ("a", 1))])) as viewer:
        port = int(viewer.origin.rpartition(":")[2])
        bound = {
            one.laddr.ip for one in psutil.Process().net_connections() if one.laddr.port == port
        }
        assert bound == {"127.0.0.1"}
        for route in (
            "",
            "page/main.js",
            "api/status",
            "image/0",
            "selection.csv",
            "selection.txt",
        ):
            status, headers, _ = viewer.fetch(route, {"Host": "localhost:1"})
            assert status == 200 and "default-src 'none'" in headers["content-security-policy"]
            for token in ("", "é", viewer.token[:-1]):
                assert viewer.fetch(route, token=token, launch=token)[0] == 403
            for host in ("example.org", f"127.0.0.1.example.org:{port}"):
                assert viewer.fetch(route, {"Host": host})[0] == 403
        for route in (
            "image/1",
            "image/-1",
            "image/a.jpg",
            "page/__init__.py",
            "page/..%2Fserver.py",
        ):
            assert viewer.fetch(route)[0] in (400, 404)


def test_a_browser_is_started_with_a_code_that_works_once(tmp_path, monkeypatch):
    (opener := tmp_path / "opener").write_text(
        f'#!/bin/sh\necho "$1" > {tmp_path}/t; mv {tmp_path}/t {tmp_path}/url'
    )
    opener.chmod(0o700)
    monkeypatch.setenv("BROWSER", str(opener))
    with client.view(write_results(Path("r.csv"), [failed("a")])) as page:
        wait_for(Path("url").exists)
        viewer, code = (
            ViewerClient(page.url),
            Path("url").read_text().strip().partition("launch=")[2],
        )
        assert viewer.token not in Path("url").read_text()
        assert [viewer.fetch("", token="", launch=code)[0] for _ in "12"] == [200, 403]


def test_only_pixels_are_served():
    write_scene(Path("a.jpg"), orientation=6)
    Image.open("a.jpg").save("a.jpg", exif=Image.open("a.jpg").getexif(), comment="private")
    Path("secret.txt").write_text("private")
    crashed = failed("a.jpg", "two fresh workers failed on this image alone; the last crashed")
    records = [*(ranked(path, ("a", 1)) for path in ("a.jpg", "secret.txt", "moved.jpg")), crashed]
    with served(write_results(Path("r.csv"), records)) as viewer:
        for query, size in [({}, (360, 180)), ({"large": ""}, (1280, 640))]:
            content = viewer.fetch("image/0", **query)[2]
            picture = Image.open(io.BytesIO(content))
            assert picture.size == size and not picture.getexif() and b"private" not in content
        for position, cause in [
            (1, b"not an image"),
            (2, b"no such file"),
            (3, b"crashed or hung"),
        ]:
            status, _, body = viewer.fetch(f"image/{position}", large="")
            assert status == 404 and cause in body and b"private" not in body


def test_a_cached_thumbnail_never_outlives_its_photo():
    with served(write_results(Path("r.csv"), [ranked("a.png", ("a", 1))])) as viewer:
        for colour in (255, 0, 0), (0, 0, 255):
            Image.new("RGB", (8, 8), colour).save("new.png"), os.replace("new.png", "a.png")
            made, cached = (viewer.fetch("image/0")[2] for _ in "12")
            assert made == cached and made in Path("cache", FILE_NAME).read_bytes()
            assert Image.open(io.BytesIO(made)).getpixel((0, 0)) == pytest.approx(colour, abs=3)
        os.unlink("a.png")
        assert viewer.fetch("image/0")[0] == 404
    assert Path("cache", FILE_NAME).stat().st_mode & 0o077 == 0
    own_cluster = client.Cluster("none")
    assert (
        own_cluster.disk().thumbnails
        == own_cluster.clean().thumbnails
        > 0
        == thumbnail_bytes(Path("cache"))
    )


def test_thumbnails_stay_within_their_room_and_give_way_to_models(tmp_path):
    (tmp_path / FILE_NAME).write_bytes(b"damaged" * 100)
    with closing(ThumbnailCache(tmp_path, 1_000_000)) as cache:
        for number in range(300):
            cache.put(b"%d" % number, bytes(10_000))
            assert thumbnail_bytes(tmp_path) <= 1_000_000
        assert cache.get(b"299") and not cache.get(b"1")
    eviction.trim(tmp_path, 0)
    assert not (tmp_path / FILE_NAME).exists()


def test_duckdb_can_reach_no_file_and_no_extension():
    results = write_results(Path("r.csv"), [failed("a")])
    with open_results(results, None) as opened, indexed(opened, None, None) as made:
        for sql in ("FROM 'r.csv'", "SET enable_external_access = true"):
            with pytest.raises(duckdb.Error, match=r"disabled|locked"):
                made.index.query(sql)
        settings = (
            "SELECT DISTINCT value FROM duckdb_settings() WHERE name LIKE 'auto%known_extensions'"
        )
        assert made.index.query(settings)["value"].to_pylist() == ["false"]


def test_a_port_that_is_taken_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(ShoalError, match="--port"):
        client.view("r.csv", port=taken.getsockname()[1]).__enter__()

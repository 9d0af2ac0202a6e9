"""Tables of inputs as people save them, their kept columns, and inputs from Python's memory."""

import csv
import datetime
import decimal
import io
import json
import os
import unicodedata
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest
import torch
from PIL import Image

from shoal.actors.inference.formats import InputPage
from shoal.client import Options, ShoalError, UsageError
from shoal.client.inputs.kept import unpack_kept
from shoal.client.inputs.listing import Listing
from shoal.client.outputs.files import Output
from shoal.client.results.input_columns import InputColumns
from shoal.client.results.rows import kept_name, to_row
from shoal.vision.images.preprocess import load_picture
from shoal.vision.kinds.base import NoParams
from shoal.vision.kinds.embed import Embed
from tests.support.containers import contents, listed, write_folder, write_zip
from tests.support.pictures import as_png, cat, levels_apart
from tests.support.processes import read_jsonl
from tests.support.records import classifier, prepared_model, ranked

PATHS = ["p/a.jpg", "p/b, é.jpg", "p/c.jpg"]
CLEAN = 'id,path,note\n007,p/a.jpg,x\n010,"p/b, é.jpg",\n3,p/c.jpg,"two\nlines"\n'


@pytest.fixture(autouse=True)
def photos(tmp_path, monkeypatch):
    monkeypatch.chdir(write_folder(tmp_path, {path: path.encode() for path in PATHS}))


def rows_of(table, **options):
    return [(os.fsdecode(f.row_path), unpack_kept(f.kept)) for f in listed(table, **options)]


def saved(text, name="t.csv", encoding="utf-8"):
    Path(name).write_bytes(text.encode(encoding))
    return f"@{name}"


def written(inputs, output, **options):
    """Write a classifier's rows for the inputs."""
    files = tuple(listing := Listing(inputs, set(), Options(**options)))
    kind, columns = classifier(["cat", "dog"]), InputColumns()
    columns.add(InputPage(b"", files, kept_columns=listing.kept_columns))
    rows = (
        to_row(i, file, ranked((1, 0), (0.75, 0.25), bytes(4)), kind)
        for i, file in enumerate(files)
    )
    Output(Path(output)).write(rows, columns.with_those_of(kind))
    return output


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", ";").replace("; é", ", é"),
        CLEAN.replace(",", "\t").replace("\t é", ", é"),
        "sep=|\n" + CLEAN.replace(",", "|").replace("| é", ", é"),
        "Photos of 2026,,\n,,\n\n" + CLEAN + ",,\n\n",
        "Exported,2026-01-01\n" + CLEAN,
        CLEAN.replace("id,path,note", " ID , File Name ,Note,,"),
        CLEAN.replace("path", "Aufnahme").replace("p/a.jpg", " p/a.jpg "),
        CLEAN.replace("3,p/c", "id,path,note\n3,p/c"),
    ],
)
def test_a_table_is_read_however_it_was_saved(text):
    ids = [{"id": "007"}, {"id": "010"}, {"id": "3"}]
    assert rows_of(saved(text), keep="id") == [*zip(PATHS, ids, strict=True)]


@pytest.mark.parametrize(
    "name, text",
    [
        ("t.csv", "\n".join(PATHS)),
        ("t.csv", 'path\np/a.jpg\n"p/b, é.jpg"\np/c.jpg'),
        ("t.csv", 'My photos\n\nwhere\np/a.jpg\n"p/b, é.jpg"\np/c.jpg'),
        ("t.TSV", "".join(f"{path}\t1\n" for path in PATHS)),
        ("t.jsonl", "\n\n".join(json.dumps({"label": "p", "f": path}) for path in PATHS)),
        ("t.jsonl", "\n".join(PATHS)),
        ("t.jsonl", "\n".join(map(json.dumps, PATHS))),
    ],
)
def test_a_table_needs_no_header_and_may_be_a_plain_list(name, text):
    assert contents(saved(text, name)) == [(path, path.encode()) for path in PATHS]


def test_a_rows_path_is_the_cell_wherever_the_file_is_found():
    decomposed = unicodedata.normalize("NFD", "b, é.jpg")
    cells = ["a.jpg", decomposed, ".\\c.jpg", "z.zip::x.png", "gone.jpg"]
    write_zip("p/z.zip", {"x.png": b"x"})
    table = saved("".join(f'"{cell}"\n' for cell in ["file_name", *cells]), "p/metadata.csv")
    found = [*(path.encode() for path in PATHS), b"x", "no such file"]
    assert contents(table) == [*zip(cells, found, strict=True)]


@pytest.mark.parametrize(
    "text, count",
    [
        ("1,\n2,p/a.jpg\n3,p/c.jpg", 3),
        ("1,,x\n2,p/a.jpg,y\n3,p/c.jpg,z", 3),
        ("scan\nTODO\nN/A\np/a.jpg\np/c.jpg", 4),
        ('path\tcaption\np/a.jpg\t"Hello" she said\np/c.jpg\t12"', 2),
        ("p\np/a.jpg", 4),
    ],
)
def test_no_row_of_a_table_is_lost(text, count):
    assert len(listed(saved(text))) == count


def test_a_parquet_table_gives_its_paths_even_if_it_has_images_too():
    tables = [
        {
            "path": PATHS,
            "thumbnail": [as_png(cat())] * 3,
            "age": pa.array([2**62] * 3, "duration[s]"),
        },
        {
            "image": pa.array(
                [{"path": p} for p in PATHS], pa.struct({"bytes": pa.binary(), "path": pa.string()})
            )
        },
    ]
    for columns in tables:
        pyarrow.parquet.write_table(pa.table(columns), "t.parquet")
        assert contents("@t.parquet") == [(path, path.encode()) for path in PATHS]


def test_a_row_without_a_path_gets_an_error_row_with_its_columns():
    files = listed(saved("id,path\n1,p/a.jpg\n2,\n3\n"), keep="id")
    assert [file.error for file in files[1:]] == [f"line {n} of t.csv has no path" for n in (3, 4)]
    assert [unpack_kept(file.kept)["id"] for file in files] == ["1", "2", "3"]


@pytest.mark.parametrize(
    "text, options, said",
    [
        ("left,right,id\np/a.jpg,p/c.jpg,1", {}, "--path-column: 'left', 'right'$"),
        ("a,b\n1,2", {}, "--path-column: 'a', 'b'$"),
        (CLEAN, {"keep": "nope"}, "no column 'nope'; its columns are 'id', 'path', 'note'"),
        ("path,id,id\np/a.jpg,1,2", {"keep": "id"}, "2 columns called 'id'"),
        ("id,path\n1,p/a.jpg\n2,p/b, é.jpg", {}, "line 3 of t.csv has more cells"),
        ('id,path\n1,p/a.jpg\n"2,p/c.jpg\n3,p/c.jpg', {}, "line 3 of t.csv is not valid CSV"),
        ('path\tx\np/a.jpg\t"Hello\np/c.jpg\t12"', {}, "line 2 of t.csv opens a quote"),
        ("path\n" + "x" * (1 << 20), {}, "line 2 of t.csv has over a million"),
        ("path,x\np/a.jpg," + "x" * 70_000, {"keep": "x"}, "take over 64 KiB"),
    ],
)
def test_what_is_unclear_or_wrong_is_named(text, options, said):
    with pytest.raises(ShoalError, match=said):
        listed(saved(text), **options)


def test_other_faults_of_tables_are_named():
    deep = '{"path": "p/a.jpg", "x": %s}' % ("[" * 100 + "]" * 100)
    for table, options, said in [
        (saved(CLEAN, "1.csv", "utf-16"), {}, "UTF-16"),
        (saved(CLEAN, "2.csv", "cp1252"), {}, "line 3 of 2.csv is not UTF-8"),
        (saved('{"path": "p/a.jpg"}\n{"path"', "3.jsonl"), {}, "line 2 of 3.jsonl is not valid"),
        (saved(deep, "4.jsonl"), {"keep": "x"}, "nested over 32 deep"),
        ("@absent.csv", {}, "cannot read the table absent.csv: no such file"),
        ("p", {"keep": "id"}, "--keep is for the columns of a table"),
    ]:
        with pytest.raises(ShoalError, match=said):
            listed(table, **options)
    assert listed(saved("id,path\n", "empty.csv"), keep="id") == []
    assert "put @ before it" in listed("1.csv")[0].error
    two = saved("left,right\np/a.jpg,p/c.jpg")
    assert rows_of(two, path_column="RIGHT") == [("p/c.jpg", {})]


def test_kept_columns_keep_their_types_in_parquet():
    moment = pa.array([1_700_000_000_123_456_789, None], pa.timestamp("ns", "Europe/Paris"))
    columns = {
        "id": ["007", "8"],
        "small": pa.array([1, None], pa.int16()),
        "big": pa.array([2**63 + 1, 2], pa.uint64()),
        "weight": pa.array([0.1, 2], pa.float32()),
        "taken": moment,
        "day": [datetime.date(2026, 1, 2), None],
        "price": [decimal.Decimal("1.10"), decimal.Decimal("2.00")],
        "tags": [["a"], []],
        "box": [{"x": 1}, None],
        "key": [b"\0\xff", None],
        "flag": [True, False],
    }
    table = pa.table({"file": PATHS[:2], **columns})
    pyarrow.parquet.write_table(table, "t.parquet")
    for inputs in "@t.parquet", table:
        got = pyarrow.parquet.read_table(written(inputs, "out.parquet", keep=list(columns)))
        assert got.select(list(columns)).equals(table.select(list(columns)))
    first = read_jsonl(written("@t.parquet", "out.jsonl", keep=list(columns)))[0]
    assert [first[key] for key in ("id", "day", "price", "key")] == [
        "007",
        "2026-01-02",
        "1.10",
        "00ff",
    ]


def test_kept_columns_never_replace_a_result_or_run_as_a_formula():
    table = saved("path,label,=x,lat\np/a.jpg,truth,=1+1,-33.9\n")
    with open(written(table, "out.csv", keep=["label", "=x", "lat"]), newline="") as file:
        (row,) = csv.DictReader(file)
    assert (row["label"], row["input_label"]) == ("dog", "truth")
    assert (row["'=x"], row["lat"]) == ("'=1+1", "-33.9")
    lines = [{"path": "p/a.jpg", "n": 1, "any": 1}, {"path": "p/c.jpg", "n": 2.5, "any": "a"}]
    table = saved("\n".join(map(json.dumps, lines)), "t.jsonl")
    got = pyarrow.parquet.read_table(written(table, "out.parquet", keep=["n", "any"]))
    assert got.select(["n", "any"]).to_pydict() == {"n": [1.0, 2.5], "any": ["1", "a"]}


def pictures_of(inputs, **options):
    files = Listing(inputs, set(), Options(**options))
    return [load_picture(io.BytesIO(file.content), 10**8) for file in files]


def test_an_image_in_memory_is_one_input_with_its_very_pixels():
    photo = cat().resize((60, 40))
    pixels, tensor = np.asarray(photo), torch.tensor(np.asarray(photo)).permute(2, 0, 1)
    (at_its_end := io.BytesIO()).write(png := as_png(photo))
    (exif := Image.Exif())[0x112] = 6
    photo.transpose(Image.Transpose.ROTATE_90).save("turned.png", exif=exif)
    Path("a.png").write_bytes(png)
    with open("a.png", "rb") as file:
        forms = [photo, photo.convert("RGBA"), Image.open("turned.png"), png, bytearray(png), file]
        forms += [at_its_end, pixels, pixels / 255, pixels.astype("f4"), pixels.astype(int)]
        forms += [pixels.astype("u2") * 257, tensor, (tensor / 255).requires_grad_()]
        for form in forms:
            (picture,) = pictures_of(form)
            assert levels_apart(picture, photo) == 0
        assert len(pictures_of(forms)) == len(forms)
        assert [one.row_path for one in listed(file, png)] == [b"a.png", b""]
    assert len(pictures_of(np.stack([pixels] * 3))) == 3
    for other in photo.convert("L"), photo.convert("P"), photo.convert("1"), photo.convert("CMYK"):
        assert levels_apart(pictures_of(other)[0], other.convert("RGB")) == 0
    assert pictures_of(pixels[..., 0])[0].size == photo.size


def test_a_generator_is_read_as_it_is_listed_and_may_reuse_its_array():
    def frames():
        pixels = np.zeros((4, 5, 3), np.uint8)
        for level in range(100):
            pixels[:] = made[0] = level
            yield pixels

    made = [0]
    assert [one.getpixel((0, 0))[0] for one in pictures_of(frames(), limit=3)] == [0, 1, 2]
    assert made == [2]
    (listing := Listing(frames(), set())).arguments.make_repeatable()
    assert len({file.digest for file in listing}) == len(list(listing)) == 100


def test_tables_in_memory_may_hold_paths_or_images():
    frame = pd.DataFrame({"id": ["007", None, "9"], "n": [1, 2, 3], "file": map(Path, PATHS)})
    kept = [{"id": "007", "n": 1}, {"id": None, "n": 2}, {"id": "9", "n": 3}]
    assert rows_of(frame.set_axis([5, 5, 1]), keep=["id", "n"]) == [*zip(PATHS, kept, strict=True)]
    for column in frame["file"], pd.Series(PATHS), np.array(PATHS), pa.chunked_array([PATHS]):
        assert [os.fsdecode(file.path) for file in Listing(column, set())] == PATHS
    photo = cat().resize((30, 20))
    for table in (
        pd.DataFrame({"n": [1, 2], "x": pd.Series([photo, np.asarray(photo)], dtype=object)}),
        pa.table({"n": [1, 2], "x": [{"bytes": as_png(photo), "path": "no.png"}] * 2}),
    ):
        assert [levels_apart(one, photo) for one in pictures_of(table)] == [0, 0]


@pytest.mark.parametrize(
    "inputs",
    [
        *(None, 5, [], {"path": "p/a.jpg"}, ["p/a.jpg", 1.5], [["p/a.jpg"]], io.StringIO("p")),
        *(np.zeros(5), np.zeros((5, 6, 7)), np.zeros((0, 0)), np.full((4, 4), -2.0)),
        *(np.full((4, 4), np.nan), np.zeros((4, 4), complex)),
    ],
)
def test_anything_else_is_wrong_usage(inputs):
    with pytest.raises(UsageError):
        list(Listing(inputs, set()))


def test_a_kept_label_is_not_taken_for_the_answer_of_a_model_without_labels():
    assert kept_name("label", Embed(NoParams(), prepared_model(kind="embed"))) == "input_label"

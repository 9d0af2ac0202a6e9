"""The user's own function: what travels, what it is given, and what becomes of its value."""

import csv
import dataclasses
import datetime
import functools
import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow.parquet
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image

from shoal.client import Row, ShoalError, UsageError
from shoal.client.outputs.files import Output
from shoal.vision.functions.calling import UnloadableFunction, UserFunction, _Importer
from shoal.vision.functions.code import FunctionCode
from shoal.vision.functions.file_reads import MAX_REMEMBERED, ReadTracker
from shoal.vision.functions.file_stamps import StampChecker
from shoal.vision.functions.gathering import gather_callable, gather_named
from shoal.vision.functions.values import encode_value
from shoal.vision.images.inputs import BadImage
from shoal.vision.kinds.base import OutputColumn
from tests.support.containers import write_folder
from tests.support.in_process import compute
from tests.support.pictures import write_scene

BLANK = Image.new("RGB", (4, 4))


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    """Functions are loaded into this process, and must leave no module in it."""
    monkeypatch.chdir(tmp_path)
    yield
    sys.meta_path[:] = [finder for finder in sys.meta_path if not isinstance(finder, _Importer)]
    for name, module in list(sys.modules.items()):
        if str(getattr(getattr(module, "__dict__", {}).get("__spec__"), "origin", "")).startswith(
            str(tmp_path)
        ):
            del sys.modules[name]


def write(**files):
    for name, text in files.items():
        path = Path(name.replace("__", "/") + ".py")
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)


def loaded(gathered):
    Path("code").write_bytes(gathered.content)
    return UserFunction(FunctionCode.load("code"), 0)


def test_it_gets_an_upright_image_and_what_else_it_names():
    write(
        own="from PIL import ImageOps\n"
        "def plain(image): return image.mode, ImageOps.exif_transpose(image).size\n"
        "def more(picture, content, path, other=1): return path, len(content), other\n"
    )
    scene = write_scene("turned.jpg", orientation=6)
    assert compute("py:own.py:plain", [scene])[0].value == ["RGB", [1280, 640]]
    assert compute("py:own:more", [scene])[0].value == [scene, Path(scene).stat().st_size, 1]


def test_a_class_is_made_once_and_on_the_thread_that_calls_it():
    write(
        own="import sqlite3\n"
        "class Counter:\n"
        "    def __init__(self): self.db, self.calls = sqlite3.connect(':memory:'), 0\n"
        "    def __call__(self, image):\n"
        "        self.calls += self.db.execute('select 1').fetchone()[0]\n"
        "        return self.calls\n"
    )
    assert [row.value for row in compute("py:own.py:Counter", [write_scene("a.png")] * 3)] == [
        1,
        2,
        3,
    ]


@pytest.mark.parametrize(
    ("body", "error"),
    [
        ("raise ValueError('too dark')", "ValueError: too dark (own.py, line 2)"),
        ("import sys; sys.exit()", "SystemExit (own.py, line 2)"),
        ("import no_such_package", "the package no_such_package is not installed"),
        ("return image", "it has a PngImageFile, and JSON has no such type"),
        ("return 'x' * 2**20", "over 1 MiB"),
        ("a = []; a.append(a); return a", "nested over 32 deep"),
        ("import numpy; return numpy.zeros(10**7)", "over 1 MiB"),
    ],
)
def test_a_failure_is_an_error_row(body, error):
    write(own=f"def f(image):\n    {body}\n")
    (row,) = compute("py:own.py:f", [write_scene("a.png")])
    assert row.status == "error" and error in row.error


def test_the_users_own_modules_travel_and_count_as_the_function():
    write(
        own="import helper\n"
        "def f(image):\n    from tools import late\n    return helper.A, late.B\n",
        helper="A = 1",
        tools__late="from . import deep\nB = deep.B",
        tools__deep="B = 2",
        unused="",
    )
    before = gather_named("py:own.py:f")
    write(unused="C = 3")
    assert gather_named("py:own.py:f").digest == before.digest
    write(tools__deep="B = 5")
    after = gather_named("py:own.py:f")
    assert after.digest != before.digest
    for path in Path().rglob("*.py"):
        path.unlink()
    first, second = loaded(before), loaded(after)
    assert [one(BLANK).json for one in (first, second, first)] == [b"[1,2]", b"[1,5]", b"[1,2]"]


@pytest.mark.parametrize("how", ["on the path", "above the script", "inside a callable"])
def test_own_modules_in_other_folders_travel_too(how, monkeypatch):
    def inside(image):
        from shared_code import A

        return A

    place = "shared_code" if how == "above the script" else "library__shared_code"
    write(scripts__own="from shared_code import A\ndef f(image): return A", **{place: "A = 1"})
    monkeypatch.syspath_prepend("library")

    def gather():
        is_callable = how == "inside a callable"
        return gather_callable(inside) if is_callable else gather_named("py:scripts/own.py:f")

    before = gather()
    write(**{place: "A = 2"})
    assert gather().digest != before.digest and loaded(before)(BLANK).json == b"1"


def test_two_functions_in_one_worker_each_keep_their_folder(monkeypatch, tmp_path):
    functions = {}
    for name in "ab":
        (tmp_path / name).mkdir()
        monkeypatch.chdir(tmp_path / name)
        write(own="import os, time\ndef f(image): return time.sleep(0.001) or os.getcwd()[-1]")
        functions[name] = loaded(gather_named("py:own.py:f"))
    with ThreadPoolExecutor(2) as pool:
        seen = pool.map(lambda name: {functions[name](BLANK).json for _ in range(50)}, "ab")
    assert list(seen) == [{b'"a"'}, {b'"b"'}]


def test_a_file_may_have_the_name_of_a_library():
    write(json="import json, numpy\ndef f(image): return json.dumps(1)")
    assert loaded(gather_named("py:json.py:f"))(BLANK).json == b'"1"'
    assert sys.modules["json"] is json


@pytest.mark.parametrize(
    ("model", "fault", "said"),
    [
        ("py:own.py", ShoalError, "names no function"),
        ("own.py:f", ShoalError, "write py:own.py:f"),
        ("py:gone.py:f", ShoalError, "there is no such file"),
        ("py:broken.py:f", ShoalError, r"broken\.py, line 2"),
        ("py:own.py:g", UnloadableFunction, "own.py has no function g; it has f"),
        ("py:own.py:LIMIT", UnloadableFunction, "neither a function nor a class"),
        ("py:needy.py:f", UnloadableFunction, "the package no_such_package is not installed"),
        ("py:no_such_module:f", UnloadableFunction, "no_such_module is not installed"),
    ],
)
def test_a_function_that_cannot_be_loaded_says_why(model, fault, said):
    write(own="LIMIT = 1\ndef f(image): pass", broken="\ndef f(:", needy="import no_such_package")
    with pytest.raises(fault, match=said):
        compute(model, [])


def test_a_function_that_must_have_a_gpu_is_refused_on_a_machine_without_one(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    write(own="def f(image): return 1")
    with pytest.raises(ShoalError, match="this machine has no GPU"):
        compute("py:own.py:f", [], device="cuda")


@pytest.mark.parametrize(("gpus", "chosen"), [(0, []), (1, []), (2, [0, 1, 0])])
def test_each_worker_takes_its_gpu_before_a_class_is_made(gpus, chosen, monkeypatch):
    calls = []
    cuda = SimpleNamespace(device_count=lambda: gpus, set_device=calls.append, calls=calls)
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(cuda=cuda))
    write(
        own="import torch\n"
        "class Model:\n"
        "    def __init__(self): self.gpu = torch.cuda.calls[-1:]\n"
        "    def __call__(self, image): return self.gpu"
    )
    Path("code").write_bytes(gather_named("py:own.py:Model").content)
    functions = [UserFunction(FunctionCode.load("code"), worker) for worker in range(3)]
    assert [gpu for function in functions for gpu in json.loads(function(BLANK).json)] == chosen


def test_a_callable_is_pickled_unless_it_cannot_be():
    offset, lock = 5, threading.Lock()
    assert compute(lambda image: image.width + offset, [write_scene("a.png")])[0].value == 1285
    with pytest.raises(ShoalError, match="cannot be sent to the workers"):
        compute(lambda image: lock.locked(), [])
    with pytest.raises(UsageError, match="--mean is not for a function"):
        compute(len, [], mean=[0.5])


@pytest.mark.parametrize(
    ("code", "file", "counts"),
    [
        ('load("w.pt")', "w.pt", True),
        ('load(Path(__file__).parent / "w.safetensors")', "code/w.safetensors", True),
        ('load(Path("models") / "W.ONNX")', "models/W.ONNX", True),
        ('from_pretrained("./tuned")', "tuned/model.safetensors", True),
        ('open("names.txt")', "names.txt", True),
        ('open("calls.txt", "a")', "calls.txt", False),
        ('LOG = Path("calls.csv"); LOG.open(mode="a")', "calls.csv", False),
        ('open("names.txt"); open("calls.txt", "a")', "names.txt", True),
        ('open("names.txt"); found = {"a": 1}', "names.txt", True),
        ('Image.open("logo.png")', "logo.png", True),
        ('image.save("last.png")', "last.png", False),
        ('torch.save(model, "w.pt"); load("w.pt")', "w.pt", True),
        ('sqlite3.connect("species.db")', "species.db", True),
        ('load(f"models/fold{n}.pt")', "models/fold3.pt", True),
        ('load(f"models/{name}/best.pt")', "models/small/best.pt", True),
        ('Path("models").glob("*.onnx")', "models/a.onnx", True),
        ('write(f"out/{stem}.json")', "out/a.json", False),
        ('torch.save(features, f"out/{stem}.pt")', "out/a.pt", False),
        ('sqlite3.connect("rows.db").execute("INSERT INTO t")', "rows.db", False),
        ('def f(image, log="calls.csv"): open(log, "a")', "calls.csv", False),
        ('N: str = "calls.csv"; LOG = Path("out") / N; open(LOG, "a")', "out/calls.csv", False),
        ('logging.basicConfig(filename="log.txt", filemode="a")', "log.txt", False),
        ('from_pretrained("./tuned")', "tuned/head.pkl", True),
        pytest.param(f'{[f"{n}.jpg" for n in range(1200)]}; load("w.pt")', "w.pt", True, id="many"),
        ('if __name__ == "__main__": run(f, "photos", "rows.json")', "rows.json", False),
        ('load("w.pt")', "other.pt", False),
    ],
)
def test_a_data_file_that_the_code_names_is_in_its_digest(tmp_path, code, file, counts):
    write_folder(tmp_path, {"code/own.py": code.encode(), "tuned/config.json": b"{}", file: b"1"})
    before = gather_named("py:code/own.py:f").digest
    assert gather_named("py:code/own.py:f").digest == before
    Path(file).write_bytes(b"2")
    assert (gather_named("py:code/own.py:f").digest != before) == counts


def test_a_file_that_a_pickled_function_holds_the_path_of_is_in_its_digest(tmp_path):
    (weights := tmp_path / "w.npy").write_bytes(b"1")

    def own(image):
        return weights.read_bytes()

    before = gather_callable(own).digest
    weights.write_bytes(b"2")
    assert gather_callable(own).digest != before


def test_a_pickled_classs_log_is_not_in_its_digest_and_any_wrapper_is_taken():
    class Own:
        def __init__(self):
            self.log = "log.csv"

        def __call__(self, image):
            with open(self.log, "a") as file:
                file.write("called")

    before = gather_callable(Own).digest
    Own()(None)
    assert gather_callable(Own).digest == before
    assert gather_callable(functools.wraps(len)(lambda image: 1)).digest != before


def test_a_pickled_functions_log_is_not_in_its_digest_and_its_list_is(tmp_path):
    log, names = tmp_path / "log.txt", tmp_path / "names.txt"

    def own(image):
        with open(log, "a") as file:
            file.write(names.read_text())

    names.write_text("1")
    before = gather_callable(own).digest
    own(None)
    assert gather_callable(own).digest == before
    names.write_text("2")
    assert gather_callable(own).digest != before


@pytest.mark.parametrize(
    ("name", "counts"), [("WEIGHTS", True), ("MAX_TOKENS", True), ("SOME_API_KEY", False)]
)
def test_an_environment_variable_that_the_code_names_is_in_its_digest(monkeypatch, name, counts):
    write(own=f"import os\nf = load(os.environ['{name}'])")
    digests = []
    for value, content in [("a.pt", b"1"), ("b.pt", b"1"), ("b.pt", b"2")]:
        monkeypatch.setenv(name, value)
        Path(value).write_bytes(content)
        digests.append(gather_named("py:own.py:f").digest)
    assert len(set(digests)) == (3 if counts else 1)


@pytest.mark.parametrize(
    "code",
    [
        "os.makedirs('crops'); image.save(f'crops/{image.width}.png')",
        "open('progress.json', 'w').write('1')",
        "pathlib.Path('last.txt').write_text('1')",
    ],
)
def test_what_a_function_creates_is_not_in_its_digest(code):
    write(own=f"import os, pathlib\ndef f(image): {code}")
    loaded(before := gather_named("py:own.py:f"))(BLANK)
    assert gather_named("py:own.py:f").digest == before.digest


def test_a_function_can_copy_a_link():
    write(own="import shutil\ndef f(image): shutil.copy2('link', 'copy', follow_symlinks=False)")
    Path("link").symlink_to("own.py")
    loaded(gather_named("py:own.py:f"))(BLANK)
    assert Path("copy").is_symlink()


def rows_kept_after(change, source, photos=("in/a.png", "in/b.png", "in/sub/c.png")):
    """Call the function for each photo, make the change, and name the rows that still hold."""
    imports = "import functools, glob, os, sqlite3, tempfile\nfrom concurrent import futures"
    write(own=f"{imports}\nfrom pathlib import Path\n{source}")
    function = loaded(gather_named("py:own.py:f"))
    stamps = {Path(photo).stem: function(BLANK, path=photo).file_stamps for photo in photos}
    assert max(map(len, stamps.values())) <= MAX_REMEMBERED + 4
    assert not any(map(StampChecker().first_changed, stamps.values()))
    write_folder(Path(), {change: b"changed"})
    return "".join(name for name, own in stamps.items() if not StampChecker().first_changed(own))


LOADS = "class f:\n    def __init__(self): {}\n    def __call__(self, image, path): pass"
CALLS = "read = functools.cache(Path.read_text)\ndef f(image, path): p = Path(path); {}"


@pytest.mark.parametrize(
    ("source", "change", "kept"),
    [
        (LOADS.format("open('table.' + 'dat')"), "table.dat", ""),
        (LOADS.format("open('table.' + 'dat')"), "in/new.png", "abc"),
        (LOADS.format("os.listdir('gallery')"), "gallery/new", ""),
        (LOADS.format("glob.glob('gallery/*/*')"), "gallery/7/new", ""),
        (LOADS.format("[open(f'gallery/{n}/face') for n in range(40)]"), "gallery/39/face", ""),
        (LOADS.format("[open(f'gallery/{n}/face') for n in range(40)]"), "rows.csv", "abc"),
        (LOADS.format("import colorsys; glob.glob('*')"), "rows.csv", "abc"),
        (CALLS.format("read(Path('table.' + 'dat'))"), "table.dat", ""),
        (CALLS.format("read(p.parent / 'about')"), "in/sub/about", "ab"),
        (CALLS.format("read(p.parent / 'about')"), "in/about", ""),
        (CALLS.format("read(Path('notes', p.stem))"), "notes/a", "bc"),
        (CALLS.format("p.with_suffix('.json').exists()"), "in/b.json", "ac"),
        (CALLS.format("os.path.exists(path + '.json')"), "in/b.png.json", "ac"),
        (CALLS.format("os.path.exists(f'notes/{p.stem}_mask.png')"), "notes/c_mask.png", "ab"),
        (CALLS.format("p.read_bytes(); list(p.parent.iterdir())"), "in/new.png", "abc"),
        (CALLS.format("open('table.' + 'dat', 'a'); open('table.' + 'dat')"), "table.dat", "abc"),
        (CALLS.format("tempfile.TemporaryDirectory().cleanup()"), "other", "abc"),
        (CALLS.format("Path(path.replace('in', 'to')[:-4]).exists()"), "to/sub/c", "ab"),
        # These two only name the file, as code does that has a library read it natively.
        (CALLS.format("os.path.join('notes', p.name)"), "notes/b.png", "ac"),
        (
            CALLS.format("path.replace('in/', 'masks/').replace('.png', '.exr')"),
            "masks/b.exr",
            "ac",
        ),
        (CALLS.format("list(p.parent.glob(p.stem + '*.jso?'))"), "in/b-2.json", "ac"),
        (CALLS.format("os.listdir(p.parent)"), "in/b-2.json", "ac"),
        (LOADS.format("glob.glob('*.da' + 't')"), "new.dat", ""),
        (LOADS.format("glob.glob('later/*')"), "later/new", ""),
        (LOADS.format("os.symlink('../notes', 'gallery/n'); os.listdir('gallery')"), "notes/a", ""),
        (LOADS.format("os.symlink('..', 'gallery/0/up'); os.listdir('gallery')"), "d0", "abc"),
        ("log = open('d0', 'a')\n" + CALLS.format("os.path.exists('d0')"), "d0", "abc"),
        (CALLS.format("os.path.exists('x'); sqlite3.connect('x').close()"), "x", "abc"),
        (CALLS.format("image.save(f'notes/{len(os.listdir(\"notes\"))}.png')"), "notes/x", "abc"),
        (LOADS.format("glob.glob('*.da' + 't')"), "rows.csv", "abc"),
        (LOADS.format("open('table.' + 'dat', 'r+')"), "table.dat", ""),
        (
            LOADS.format("futures.ThreadPoolExecutor().submit(open, 'table.dat').result()"),
            "table.dat",
            "",
        ),
        (
            LOADS.format("[open(name) for name in ('table.dat', *(f'd{n}' for n in range(17)))]"),
            "rows.csv",
            "abc",
        ),
        (
            CALLS.format("os.listdir('notes'); Path('notes', p.name).touch()"),
            "notes/new.png",
            "abc",
        ),
        (CALLS.format("open('t', 'w'); os.replace('t', 'd0'); open('d0')"), "d0", "abc"),
        (LOADS.format("open(Path.home() / '.login')"), ".login", "abc"),
    ],
)
def test_a_row_holds_until_a_file_that_was_read_for_it_changes(
    tmp_path, monkeypatch, source, change, kept
):
    monkeypatch.setenv("HOME", str(tmp_path))
    names = "table.dat", "in/a.png", "in/b.png", "in/sub/c.png", "in/about", "in/sub/about"
    names += *(f"notes/{stem}" for stem in "abc"), *(f"gallery/{n}/face" for n in range(40))
    names += ".login", *(f"d{n}" for n in range(17))
    write_folder(tmp_path, dict.fromkeys(names, b"1"))
    assert rows_kept_after(change, source) == kept


@settings(max_examples=25, derandomize=True, suppress_health_check=list(HealthCheck), deadline=None)
@given(st.lists(st.text("xyz", min_size=3, max_size=3), min_size=1, max_size=40), st.randoms())
def test_a_file_that_any_earlier_call_read_counts_for_a_row(tmp_path_factory, names, random):
    folder = tmp_path_factory.mktemp("data")
    files = [folder.joinpath(*name) for name in names]
    write_folder(folder, {"/".join(name): b"1" for name in names})
    tracker = ReadTracker(FunctionCode({}, b""))
    for file in files:
        with tracker.watching() as stamps:
            file.read_bytes()
    assert len(stamps) <= MAX_REMEMBERED + 1 and not StampChecker().first_changed(stamps)
    random.choice(files).write_bytes(b"changed")
    assert StampChecker().first_changed(stamps)


@pytest.mark.parametrize(("upgraded", "counts"), [("pillow", True), ("numpy", False)])
def test_the_version_of_an_imported_package_is_in_the_digest(monkeypatch, upgraded, counts):
    Path("own.py").write_text("def f(image):\n    from PIL import ImageOps")
    before, version = gather_named("py:own.py:f").digest, metadata.version
    monkeypatch.setattr(metadata, "version", lambda n: "99" if n == upgraded else version(n))
    assert (gather_named("py:own.py:f").digest != before) == counts


def test_a_scripts_class_has_the_same_digest_until_it_changes():
    def digest(value):
        write(
            script="from shoal.vision.functions.gathering import gather_callable\n"
            f"class Own:\n    def __call__(self, image): return {value}\n"
            "print(gather_callable(Own).digest)"
        )
        return subprocess.check_output([sys.executable, "script.py"])

    assert digest(1) == digest(1) != digest(2)


def test_the_values_that_people_return_become_json():
    point = dataclasses.make_dataclass("Point", ["x"])
    value = {
        1: np.float32(0.5),
        "array": np.eye(2, dtype=int),
        "flag": np.True_,
        "missing": float("nan"),
        "when": datetime.date(2020, 1, 2),
        "point": point(np.int64(3)),
        "path": Path("caf\udce9"),
    }
    assert json.loads(encode_value(value)) == {
        "1": 0.5,
        "array": [[1, 0], [0, 1]],
        "flag": True,
        "missing": None,
        "when": "2020-01-02",
        "point": {"x": 3},
        "path": "caf\\udce9",
    }
    with pytest.raises(BadImage, match="cannot be stored"):
        encode_value(object())


def written(values, name):
    rows = (Row(index, "a.jpg", "ok", None, value=value) for index, value in enumerate(values))
    Output(Path(name)).write(rows, [OutputColumn("value", "json")])
    if name.endswith(".csv"):
        with open(name, newline="") as file:
            return list(csv.DictReader(file))
    return pyarrow.parquet.read_table(name).to_pylist()


def test_the_keys_of_every_row_become_columns():
    values = [{"a": 1, "path": "x"}, None, {"a": 2.5, "=b": "=c", "d": [{"e": -1}]}, 7]
    first, _, third, last = written(values, "rows.csv")
    assert list(first)[4:] == ["value", "a", "value.path", "'=b", "d"]
    assert (first["path"], first["value.path"], last["value"]) == ("a.jpg", "x", "7")
    assert (third["'=b"], third["d"]) == ("'=c", '[{"e": -1}]')
    table = written(values, "rows.parquet")
    assert [row["a"] for row in table] == [1.0, None, 2.5, None]
    assert (table[2]["=b"], table[2]["d"], table[3]["value"]) == ("=c", [{"e": -1}], 7)


KEYS = st.sampled_from(["a", "b", "", "index", "value", "value.index"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e9, 1e9) | st.text("ab=", max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=6,
)


def leaves(value):
    if isinstance(value, dict | list):
        items = value.values() if isinstance(value, dict) else value
        return [leaf for item in items for leaf in leaves(item)]
    return [] if value is None else [value]


@settings(max_examples=300, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(VALUES, min_size=1, max_size=4))
def test_parquet_loses_no_value_whatever_the_types(values):
    for index, (value, row) in enumerate(zip(values, written(values, "rows.parquet"), strict=True)):
        assert (row.pop("index"), row.pop("path"), row.pop("status")) == (index, "a.jpg", "ok")
        cells = leaves(row)
        texts = " ".join(cell for cell in cells if isinstance(cell, str))
        assert all(leaf in cells or json.dumps(leaf) in texts for leaf in leaves(value))

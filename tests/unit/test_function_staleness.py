"""Which changes make the rows of a user's function stale."""

import functools
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from shoal.vision.functions.code import FunctionCode
from shoal.vision.functions.file_reads import MAX_REMEMBERED, ReadTracker
from shoal.vision.functions.file_stamps import StampChecker
from shoal.vision.functions.gathering import gather_callable, gather_named
from tests.support.containers import write_folder
from tests.support.functions import (
    BLANK,
    in_own_folder,  # noqa: F401
    loaded,
    write,
)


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

"""The user's own function: what travels, how it is loaded, and what it is given."""

import json
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest

from shoal.client import ShoalError, UsageError
from shoal.vision.functions.calling import UnloadableFunction, UserFunction
from shoal.vision.functions.code import FunctionCode
from shoal.vision.functions.gathering import gather_callable, gather_named
from tests.support.functions import (
    BLANK,
    in_own_folder,  # noqa: F401
    loaded,
    write,
)
from tests.support.in_process import compute
from tests.support.pictures import write_scene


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

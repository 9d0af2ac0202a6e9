"""Write a user's function to a file, and load it into the test's process."""

import sys
from pathlib import Path

import pytest
from PIL import Image

from shoal.vision.functions.calling import UserFunction, _Importer
from shoal.vision.functions.code import FunctionCode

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

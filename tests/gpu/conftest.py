"""The tests of the CUDA path. They need no network: every model has random weights.

Without a GPU they are a rehearsal, in which the same PyTorch engine runs on the CPU.
"""

import shutil

import pytest

from shoal.vision.gpus import try_gpus_in_child
from tests.support import only_torch
from tests.support.pictures import write_crops


@pytest.fixture(scope="session", autouse=True)
def device(tmp_path_factory):
    gpus = try_gpus_in_child()
    assert not gpus.obstacle
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HUB_OFFLINE", "1")
        if not gpus.count:
            folder = tmp_path_factory.mktemp("site")
            shutil.copy(only_torch.__file__, folder / "sitecustomize.py")
            patch.setenv("PYTHONPATH", str(folder), prepend=":")
        yield "cuda" if gpus.count else "cpu"


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    return write_crops(tmp_path_factory.mktemp("photos"), 8)

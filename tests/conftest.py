"""Fixtures for every suite."""

import gc
import io
import os
import shutil
import zlib
from pathlib import Path

import pytest
from hypothesis import settings
from PIL import Image

from shoal import client
from tests.support import always_int8 as always_int8_module
from tests.support import brake as brake_module
from tests.support import pictures
from tests.support import probe as probe_module

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"


def pytest_collection_finish():
    """Keeps the garbage collector from walking every imported module, a tenth of a test's time."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(scope="session", autouse=True)
def model_cache(tmp_path_factory):
    """One cache for the whole run and all its processes, since each conversion takes seconds."""
    own = tmp_path_factory.getbasetemp()
    folder = (own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "cache"
    folder.mkdir(exist_ok=True)
    os.environ["SHOAL_CACHE"] = str(folder)
    return folder


@pytest.fixture(autouse=True)
def pixel_limit(monkeypatch):
    """Decoding in this process sets Pillow's for all of it."""
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", Image.MAX_IMAGE_PIXELS)


@pytest.fixture(scope="session")
def samples(tmp_path_factory):
    """A folder of real photos: a cat, a cup of coffee, a motorcycle and a rocket."""
    folder = tmp_path_factory.mktemp("samples")
    for path in pictures.sample_photos():
        shutil.copy(path, folder)
    return folder


@pytest.fixture(scope="session")
def public_data():
    folder = Path(os.environ.get("SHOAL_TEST_DATA") or Path(__file__).parents[2] / "shared/data")
    if not (folder / "formats").is_dir():
        pytest.skip("the public test images are absent; SHOAL_TEST_DATA can name their folder")
    return folder


@pytest.fixture(scope="session")
def swatches(tmp_path_factory):
    return pictures.write_swatches(tmp_path_factory.mktemp("swatches"), 100)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The file of a model that takes a fraction of a millisecond."""
    from tests.support.models import Small, save_export  # torch, which most tests do without

    return save_export(Small(), tmp_path_factory.mktemp("tiny") / "tiny.pt2", size=(32, 32))


@pytest.fixture(scope="session")
def expected(tiny, swatches):
    """The swatches' rows, from a run without faults."""
    return client.run(tiny, swatches).rows


@pytest.fixture(scope="module")
def site_with_brake(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    shutil.copy(brake_module.__file__, folder / "sitecustomize.py")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(folder))
        yield folder


@pytest.fixture
def brake(site_with_brake):
    """Slows the workers of nodes that started after `site_with_brake`, until it is unlinked."""
    (file := site_with_brake / "brake").touch()
    yield file
    file.unlink(missing_ok=True)


@pytest.fixture(scope="session")
def tiny_without_ties(tmp_path_factory):
    """As `tiny`, with classes so far apart that int8 changes no top label."""
    import torch

    from tests.support.models import Ending, save_export

    module = Ending(lambda logits: logits + 3 * torch.arange(7))
    return save_export(module, tmp_path_factory.mktemp("tiny") / "apart.pt2", size=(32, 32))


@pytest.fixture
def always_int8(tmp_path_factory, monkeypatch):
    """int8 is used however long it takes, in this process and in those that the test starts."""
    folder = tmp_path_factory.mktemp("site")
    shutil.copy(always_int8_module.__file__, folder / "sitecustomize.py")
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=":")
    monkeypatch.setattr("shoal.vision.prepare.quantisation.LEAST_SPEEDUP", 0)
    return folder / "sitecustomize.py"


class Probe:
    """The models of `tests/support/probe.py`, and a count of their calls."""

    model, with_path = (f"py:{probe_module.__file__}:{name}" for name in ("checksum", "with_path"))

    def __init__(self, log):
        self.log, self.slow = log, Path(f"{log}.slow")

    def pids(self):
        return [int(line) for line in self.log.read_text().split()]

    def calls(self):
        """Since the last time that this was asked."""
        count = len(self.pids())
        self.log.write_text("")
        return count

    @staticmethod
    def value_of(content):
        return zlib.crc32(Image.open(io.BytesIO(content)).convert("RGB").tobytes())


@pytest.fixture(scope="module")
def probe_log(tmp_path_factory):
    """Ask for it before a cluster starts, since the workers learn of it from the environment."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PROBE_LOG", str(log := tmp_path_factory.mktemp("probe") / "calls"))
        yield log


@pytest.fixture
def probe(probe_log):
    probe_log.write_text("")
    yield (made := Probe(probe_log))
    made.slow.unlink(missing_ok=True)

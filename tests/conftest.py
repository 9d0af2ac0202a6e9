"""Fixtures for every suite."""

import os
import shutil
from pathlib import Path

import pytest
from hypothesis import settings

from tests.support import pictures

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"


@pytest.fixture(scope="session", autouse=True)
def model_cache(tmp_path_factory):
    """One cache for the whole run, since each conversion takes seconds."""
    folder = tmp_path_factory.mktemp("cache")
    os.environ["SHOAL_CACHE"] = str(folder)
    yield folder
    shutil.rmtree(folder)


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

import pytest

from shoal import client
from tests.support.clusters import local_cluster
from tests.support.pictures import write_crops


@pytest.fixture
def cluster(tmp_path):
    """Empty until the test calls `up`. No process outlives it."""
    with local_cluster(tmp_path / "the cluster") as made:
        yield made


@pytest.fixture(scope="module")
def trio(tmp_path_factory):
    """Three running nodes, for tests that leave them as they are."""
    with local_cluster(tmp_path_factory.mktemp("trio"), 3) as made:
        yield made


@pytest.fixture(scope="session")
def resnet18(samples):
    """The model's name, once it is in the cache."""
    client.run("resnet18", samples, limit=1)
    return "resnet18"


@pytest.fixture(scope="session")
def crops(tmp_path_factory):
    return write_crops(tmp_path_factory.mktemp("crops"), 200)


@pytest.fixture(scope="session")
def undisturbed(resnet18, crops):
    """The rows of a run without faults."""
    return [row.as_dict() for row in client.run(resnet18, crops).rows]

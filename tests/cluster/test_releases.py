"""The data folder of every release opens, whole, and can be worked on."""

import json
import shutil
import tarfile

import pytest

from tests.releases.write import FOLDER, contents


def narrowed(found, stored):
    """Without the fields that have been added since."""
    if isinstance(found, dict) and isinstance(stored, dict):
        return {key: narrowed(found[key], stored[key]) for key in stored if key in found}
    if isinstance(found, list) and isinstance(stored, list) and len(found) == len(stored):
        return [*map(narrowed, found, stored)]
    return found


@pytest.mark.slow
@pytest.mark.parametrize("archive", sorted(it.name for it in FOLDER.glob("*.tar.xz")))
def test_a_released_data_folder_opens_whole(archive, cluster, tmp_path):
    cluster.up(1, workers=1)
    cluster.client.down()
    shutil.rmtree(data := cluster.data("n1").path)
    with tarfile.open(FOLDER / archive) as tar:
        tar.extractall(tmp_path, filter="data")
    (tmp_path / "n1").rename(data)
    cluster.up()
    client, stored = cluster.client, json.loads((tmp_path / "contents.json").read_text())
    assert narrowed(contents(client, tmp_path), stored) == stored
    found = client.store.check(deep=True)
    assert not (found.lost or found.corrupt)
    assert "best.safetensors" in client.fed.export("shapes", tmp_path / "export").files
    again = client.jobs.wait(client.jobs.submit("shapes", "store://pictures"))
    assert [row.label for row in client.jobs.rows(again)] == [
        row["label"] for row in stored["rows"]
    ]

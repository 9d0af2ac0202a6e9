"""The commands in the README and in getting started, as they stand, in a new home."""

import csv
import os
import re
import socket
import subprocess
from pathlib import Path

import pytest
from huggingface_hub import constants

from tests.support import onnx_models
from tests.support.pictures import cat, write_swatches
from tests.support.processes import SHOAL

CHECKOUT = Path(__file__).parents[2]
# These install or need other hosts. `.ci/run`, `test_packaging.py` and `tests/hosts` run them.
ELSEWHERE = "make ", ". .venv/", "pip ", "./run_cluster.sh ", "shoal --install-completion"
# It serves until it is stopped. `test_using_results.py` runs it.
ELSEWHERE += ("shoal view ",)


def run_page(page, home, cluster):
    blocks = re.findall(r"(?ms)^```sh\n(.*?)^```", (CHECKOUT / page).read_text())
    lines = [
        splitline
        for splitline in "".join(blocks).splitlines()
        if not splitline.startswith(ELSEWHERE)
    ]
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    script = "\n".join(["trap 'kill $(jobs -p) 2>/dev/null || true' EXIT", *lines])
    script = script.replace(" &\n", f" --port {port} &\n").replace(":8080", f":{port}")
    env = {"HOME": str(home), "HF_HOME": constants.HF_HOME, "no_proxy": "localhost"}
    env |= {"SHOAL_CLUSTER": str(cluster.folder), "PATH": f"{SHOAL.parent}:{os.environ['PATH']}"}
    done = subprocess.run(
        ["bash", "-exc", script], cwd=home, env=os.environ | env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def labels(path):
    with path.open() as file:
        return [row["label"] for row in csv.DictReader(file)]


@pytest.fixture
def home(tmp_path, resnet18):
    (tmp_path / "Pictures").mkdir()
    cat().save(tmp_path / "Pictures/cat.jpg")
    return tmp_path


@pytest.mark.slow
def test_the_readme(home, cluster):
    (home / "photos").symlink_to("Pictures")
    # The user has sorted another class by hand, or one photo would give only one.
    write_swatches(home / "sorted/colours", 2)
    onnx_models.yolo(home / "detector.onnx")
    (home / "quality.py").write_text("def measure(image): return {'width': image.width}")
    assert "is done: 1 row" in run_page("README.md", home, cluster)
    assert re.search("cat|tabby", *labels(home / "labels.csv"))
    assert (home / "sorted/cat/cat.jpg").is_symlink() and (home / "mine/config.json").exists()


@pytest.mark.slow
def test_getting_started(home, cluster):
    import timm
    from safetensors.torch import save_file

    save_file(timm.create_model("resnet18", num_classes=2).state_dict(), home / "mine.safetensors")
    (home / "mine.txt").write_text("indoors\noutdoors\n")
    printed = run_page("docs/getting-started.md", home, cluster)
    (label,) = labels(home / "long.csv")
    assert "#SBATCH" in printed and f'{{"{label}":' in printed

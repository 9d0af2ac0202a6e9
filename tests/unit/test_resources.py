import os
import subprocess
import sys

import pytest

from shoal.actors.inference.messages import ModelOrder, ModelSource
from shoal.actors.inference.models import target
from shoal.actors.inference.resources import WorkerPlan, cgroup_headroom, plan_workers
from shoal.bus import Refused
from tests.support.records import prepared_model

GB = 1 << 30


@pytest.mark.parametrize(
    "device, gpus, wanted, free_bytes, plan",
    [
        ("cpu", 0, None, 64 * GB, WorkerPlan(8, 1)),
        ("cpu", 0, None, 1 * GB, WorkerPlan(2, 4)),
        ("cpu", 0, None, 0, WorkerPlan(1, 8)),
        ("cpu", 0, 16, 1 * GB, WorkerPlan(16, 1)),
        ("cuda", 2, None, 64 * GB, WorkerPlan(2, 4, gpus=2)),
    ],
)
def test_workers_follow_cores_memory_and_gpus(device, gpus, wanted, free_bytes, plan):
    assert plan_workers(prepared_model(device=device), gpus, wanted, 8, free_bytes) == plan


def test_cores_follow_the_affinity():
    code = (
        f"import os; os.sched_setaffinity(0, [{min(os.sched_getaffinity(0))}]);"
        "from shoal.actors.inference.resources import usable_cores; print(usable_cores())"
    )
    assert subprocess.check_output([sys.executable, "-c", code]).strip() == b"1"


@pytest.mark.parametrize(
    "membership, top, limit_file, used_key",
    [
        ("0::/job/step", ".", "memory.max", "anon"),
        ("5:cpu:/\n4:memory:/job/step", "memory", "memory.limit_in_bytes", "total_rss"),
    ],
)
def test_memory_follows_every_enclosing_cgroup(tmp_path, membership, top, limit_file, used_key):
    for group, limit in [("job", "1000"), ("job/step", "max")]:
        (tmp_path / top / group).mkdir(parents=True)
        (tmp_path / top / group / limit_file).write_text(f"{limit}\n")
        (tmp_path / top / group / "memory.stat").write_text(f"file 600\n{used_key} 300\n")
    assert list(cgroup_headroom(membership, tmp_path)) == [700]


@pytest.mark.parametrize(
    "wanted, cpu_bf16, gpus, gpu_bf16, chosen, is_noted",
    [
        ("auto", True, 0, False, ("cpu", "bf16"), False),
        ("auto", False, 0, False, ("cpu", "fp32"), False),
        ("bf16", False, 0, False, ("cpu", "fp32"), True),
        ("fp32", True, 1, True, ("cuda", "fp32"), False),
        ("auto", False, 1, True, ("cuda", "bf16"), False),
        ("auto", True, 1, False, ("cuda", "fp16"), False),
        ("int8", True, 1, True, ("cpu", "int8"), False),
    ],
)
def test_precision_follows_the_hardware(
    monkeypatch, wanted, cpu_bf16, gpus, gpu_bf16, chosen, is_noted
):
    monkeypatch.setattr(target, "cpu_has_bf16", lambda: cpu_bf16)
    found = target.choose_target(
        ModelOrder(ModelSource("timm", ""), wanted, "auto"), gpus, gpu_bf16
    )
    assert (found.device, found.precision) == chosen and bool(found.note) == is_noted


def test_cuda_without_a_gpu_is_refused():
    with pytest.raises(Refused, match="no CUDA device"):
        target.choose_target(ModelOrder(ModelSource("timm", ""), "auto", "cuda"), 0, False)

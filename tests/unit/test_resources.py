import os
import subprocess
import sys

import pytest

from shoal.actors.inference.api.worker_plan import WorkerPlan, may_have_streams, plan_workers
from shoal.bus import Refused
from shoal.bus.cgroups import cpu_quotas, memory_limits
from shoal.vision import hardware
from shoal.vision.gpus import Gpus
from shoal.vision.prepare import target
from shoal.vision.records import ModelRequest, ModelSource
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


@pytest.mark.parametrize(
    "cores, engine, size_mb, plan",
    [
        (64, "openvino", 10, WorkerPlan(64, 1)),
        (64, "openvino", 100, WorkerPlan(8, 8)),
        (12, "openvino", 330, WorkerPlan(3, 4)),
        (7, "openvino", 330, WorkerPlan(1, 7)),
        (2, "openvino", 330, WorkerPlan(2, 1)),
        (64, "onnxruntime", 100, WorkerPlan(64, 1)),
    ],
)
def test_cores_share_a_worker_where_each_would_copy_large_weights(cores, engine, size_mb, plan):
    model = prepared_model(engine=engine, size_bytes=size_mb << 20)
    assert plan_workers(model, 0, None, cores, 256 * GB, may_have_streams(model)) == plan


def test_cores_follow_the_affinity():
    code = (
        f"import os; os.sched_setaffinity(0, [{min(os.sched_getaffinity(0))}]);"
        "from shoal.vision.hardware import usable_cores; print(usable_cores())"
    )
    assert subprocess.check_output([sys.executable, "-c", code]).strip() == b"1"


def process_in(tmp_path, membership, mount, files):
    """A stand-in for /proc/self, with one cgroup tree mounted at a path that has a space."""
    root, file_system = mount
    (tmp_path / "cgroup").write_text(f"{membership}\n")
    (tmp_path / "mountinfo").write_text(
        "27 1 8:1 / / rw shared:1 - ext4 /dev/sda1 rw\n"
        f"36 27 0:32 {root} {tmp_path}/the\\040tree rw,relatime shared:9 - {file_system}\n"
    )
    for name, content in files.items():
        (tmp_path / "the tree" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "the tree" / name).write_text(f"{content}\n")
    return tmp_path


def version_1_quota(group, quota_us):
    return {f"{group}/cpu.cfs_quota_us": quota_us, f"{group}/cpu.cfs_period_us": 100_000}


@pytest.mark.parametrize(
    "membership, mount, files, quotas",
    [
        pytest.param(
            "0::/system.slice/shoal.service",
            ("/", "cgroup2 cgroup2 rw"),
            {
                "system.slice/shoal.service/cpu.max": "150000 100000",
                "system.slice/other.service/cpu.max": "10000 100000",
                "system.slice/cpu.max": "400000 100000",
            },
            [1.5, 4],
            id="a systemd service in a slice",
        ),
        pytest.param(
            "0::/", ("/", "cgroup2 cgroup2 rw"), {"cpu.max": "max 100000"}, [], id="no quota"
        ),
        pytest.param(
            "5:cpuset:/other\n4:cpu,cpuacct:/job/step\n0::/",
            ("/", "cgroup cgroup rw,cpu,cpuacct"),
            version_1_quota("job/step", -1)
            | version_1_quota("job", 200_000)
            | version_1_quota("other", 1000),
            [2],
            id="version 1",
        ),
        pytest.param(
            "4:cpu:/docker/abc/shoal.service",
            ("/docker/abc", "cgroup cgroup rw,cpu"),
            version_1_quota("shoal.service", 100_000) | version_1_quota(".", 300_000),
            [1, 3],
            id="a service in a container",
        ),
    ],
)
def test_cpu_quotas_are_read_from_the_own_cgroup_upwards(
    tmp_path, membership, mount, files, quotas
):
    assert list(cpu_quotas(process_in(tmp_path, membership, mount, files))) == quotas


def test_cores_follow_the_lowest_quota_rounded_up(monkeypatch):
    monkeypatch.setattr(hardware, "cpu_count", lambda: 8)
    monkeypatch.setattr(hardware, "cpu_quotas", lambda: [4, 1.5])
    assert hardware.usable_cores() == 2


@pytest.mark.parametrize(
    "membership, mount, limit_file, used_key",
    [
        ("0::/job/step", ("/", "cgroup2 cgroup2 rw"), "memory.max", "anon"),
        ("0::/job/step", ("/", "cgroup2 cgroup2 rw"), "memory.high", "anon"),
        (
            "5:cpu:/\n4:memory:/docker/abc/job/step",
            ("/docker/abc", "cgroup cgroup rw,memory"),
            "memory.limit_in_bytes",
            "total_rss",
        ),
    ],
)
def test_memory_follows_every_enclosing_cgroup(tmp_path, membership, mount, limit_file, used_key):
    files = {f"job/{limit_file}": 1000, f"job/step/{limit_file}": "max"}
    files |= {f"{group}/memory.stat": f"file 600\n{used_key} 300" for group in ("job", "job/step")}
    assert list(memory_limits(process_in(tmp_path, membership, mount, files))) == [(1000, 300)]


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
        ModelRequest(ModelSource("timm", ""), wanted, "auto"), Gpus(gpus, gpu_bf16)
    )
    assert (found.device, found.precision) == chosen and bool(found.note) == is_noted


def test_cuda_without_a_gpu_is_refused():
    with pytest.raises(Refused, match="no CUDA device"):
        target.choose_target(ModelRequest(ModelSource("timm", ""), "auto", "cuda"), Gpus())

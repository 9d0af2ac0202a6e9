"""What this machine's CPU, memory and GPU offer, found out without importing an engine."""

import ctypes
import math
import os
from functools import cache
from itertools import takewhile
from pathlib import Path

import psutil
from loky import cpu_count

from shoal.bus.cgroups import cpu_quotas, memory_limits

from .installation import is_light

LIGHT = "light"
_BF16_FLAGS = {"avx512_bf16", "amx_bf16"}


def usable_cores() -> int:
    """The cores that the CPU affinity and every cgroup quota allow, rounded up."""
    # loky reads a quota only at the root of the cgroup tree.
    return min([int(cpu_count()), *map(math.ceil, cpu_quotas())])


def free_memory_bytes() -> int:
    headroom = (limit.limit_bytes - limit.used_bytes for limit in memory_limits())
    return min([psutil.virtual_memory().available, *headroom])


def total_memory_bytes() -> int:
    """The machine's memory, or the lowest cgroup limit."""
    return min([psutil.virtual_memory().total, *(limit.limit_bytes for limit in memory_limits())])


@cache
def cpu_features() -> tuple[str, ...]:
    """This CPU's instructions that change how a reduced precision rounds."""
    # The engine's own switch for staying away from newer instructions.
    if os.environ.get("ONEDNN_MAX_CPU_ISA", "").upper() in ("SSE41", "AVX", "AVX2", "AVX512_CORE"):
        return ()
    flags = set(_cpu_description().split())
    return tuple(sorted(flags & {*_BF16_FLAGS, "amx_int8", "avx512_vnni", "avx_vnni"}))


def cpu_kind() -> tuple[str, ...]:
    """The maker and the features, which decide how an engine rounds and which is fastest."""
    words = set(_cpu_description().split())
    return *cpu_features(), *sorted(words & {"AuthenticAMD", "GenuineIntel", "avx2", "avx512f"})


@cache
def _cpu_description() -> str:
    """Return the first core's part of /proc/cpuinfo. Reading all of it is slow with many cores."""
    with open("/proc/cpuinfo") as file:
        return "".join(takewhile(str.strip, file))


def cpu_has_bf16() -> bool:
    return not _BF16_FLAGS.isdisjoint(cpu_features())


def may_have_gpu() -> bool:
    """Whether a CUDA driver is present. Only torch can confirm that there is a usable GPU."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1")


def visible_gpus() -> int:
    """Count the GPUs that the driver offers, without starting CUDA in this process."""
    if not may_have_gpu():
        return 0
    if chosen := os.environ.get("CUDA_VISIBLE_DEVICES"):
        return len(chosen.split(","))
    return max(1, len(list(Path("/dev").glob("nvidia[0-9]*"))))


def capabilities(gpus: int) -> tuple[str, ...]:
    """List the capabilities that a model's variants can require of a node, and `LIGHT`."""
    found = {"bf16": cpu_has_bf16(), "cuda": gpus > 0, LIGHT: is_light()}
    return tuple(name for name, is_present in found.items() if is_present)


def child_environment(threads: int) -> dict[str, str]:
    """Return the environment variables for a process that runs or converts models."""
    tunables = [os.environ.get("GLIBC_TUNABLES"), "glibc.malloc.hugetlb=1"]
    return {
        "OMP_NUM_THREADS": str(threads),
        "OPENBLAS_NUM_THREADS": "1",
        # Huge pages for weights and activations: the engine misses the TLB less.
        "GLIBC_TUNABLES": ":".join(filter(None, tunables)),
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "ORT_DISABLE_TELEMETRY": "1",
        "DO_NOT_TRACK": "1",
        # What a user's function prints must reach the log even if the worker is then killed.
        "PYTHONUNBUFFERED": "1",
    }

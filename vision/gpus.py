"""Finding the GPUs that PyTorch can really use. A driver alone does not show that there is one.

Run as a program, it prints what it finds, for a process that must not import torch or start CUDA.
"""

import subprocess
import sys
from functools import cache

import msgspec

from shoal.bus import Record

from .hardware import may_have_gpu
from .installation import is_light

PROBE_TIMEOUT_S = 60.0
FIRST_WITH_BF16 = 8


class Gpus(Record, frozen=True):
    count: int = 0
    have_bf16: bool = False
    # Why there are none, on a machine that has a CUDA driver.
    obstacle: str | None = None


@cache
def try_gpus(only: int | None = None) -> Gpus:
    """Run one kernel on each GPU, in this process. Unless all of them work, none is used.

    Each then holds memory for the process. So one that goes on to use a single GPU tries `only`
    that, whose number counts modulo the number of GPUs.
    """
    if not may_have_gpu():
        return Gpus()
    import torch

    if not torch.cuda.is_available():
        cause = "finds no GPU that works with it" if torch.version.cuda else "is built without CUDA"
        return Gpus(obstacle=f"there is a CUDA driver, but PyTorch {cause}")
    numbers, name = range(torch.cuda.device_count()), ""
    for number in numbers if only is None else [only % len(numbers)]:
        try:
            name = f" ({torch.cuda.get_device_name(number)})"
            torch.ones(2, device=f"cuda:{number}").sum().item()
        except RuntimeError as error:
            cause = str(error).strip().partition("\n")[0].rstrip(".")
            advice = ". CUDA_VISIBLE_DEVICES can name the others" if len(numbers) > 1 else ""
            failure = f"PyTorch {torch.__version__} cannot run on GPU {number}{name}"
            return Gpus(obstacle=f"{failure}: {cause}{advice}")
    majors = [torch.cuda.get_device_capability(number)[0] for number in numbers]
    return Gpus(len(numbers), min(majors) >= FIRST_WITH_BF16)


def try_gpus_in_child() -> Gpus:
    """Do what `try_gpus` does, in a process of its own."""
    if not may_have_gpu():
        return Gpus()
    if is_light():
        return Gpus(obstacle="this is a light installation, with no PyTorch")
    command = [sys.executable, "-P", "-m", __name__]
    try:
        done = subprocess.run(command, capture_output=True, timeout=PROBE_TIMEOUT_S, check=True)
    except subprocess.TimeoutExpired:
        return Gpus(obstacle=f"trying the GPU took over {PROBE_TIMEOUT_S:.0f} s")
    except subprocess.CalledProcessError as error:
        return Gpus(obstacle=f"trying the GPU ended its process with status {error.returncode}")
    return msgspec.json.decode(done.stdout.splitlines()[-1], type=Gpus)


if __name__ == "__main__":
    print(msgspec.json.encode(try_gpus()).decode())

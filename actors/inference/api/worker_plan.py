"""How many workers a node runs, and what each of them gets."""

from dataclasses import dataclass

from shoal.vision.engines import ENGINES
from shoal.vision.records import PreparedModel

MEMORY_SHARE = 0.8
# OpenVINO lays the weights out anew in each process. Where a copy for each core would take more
# than this, several cores share a worker, and so one copy.
MAX_COPIES_BYTES = 1 << 30
# More streams in one worker would wait for each other's Python code.
MAX_STREAMS = 8


@dataclass(frozen=True)
class WorkerPlan:
    workers: int
    threads: int  # for each worker
    gpus: int = 0
    capabilities: tuple[str, ...] = ()
    # Where those that answer online requests listen. Without a port, each takes a free one.
    bind: str = "127.0.0.1"
    first_port: int | None = None
    # On a cluster's node, only the first workers run CUDA models: one for each GPU.
    has_worker_per_gpu: bool = False

    def may_use_gpu(self, slot: int) -> bool:
        return not self.has_worker_per_gpu or slot < self.gpus

    @property
    def gpu_threads(self) -> int:
        """The threads with which a worker decodes for a GPU."""
        if not self.has_worker_per_gpu:
            return self.threads
        return max(self.threads, self.workers * self.threads // self.gpus)

    def port(self, slot: int) -> int:
        return self.first_port + slot if self.first_port else 0

    def gpu(self, slot: int) -> int:
        """Return the GPU for a slot.

        If the GPUs were not counted, the worker takes the number modulo its count.
        """
        return slot % self.gpus if self.gpus else slot


def plan_workers(
    model: PreparedModel,
    gpus: int,
    wanted: int | None,
    cores: int,
    free_bytes: int,
    has_streams: bool = False,
) -> WorkerPlan:
    """Plan one worker for each GPU or core.

    Where memory is short, plan fewer, with more threads each. With `has_streams`, that is also
    done where the weights would be copied many times.
    """
    engine = ENGINES[model.engine]
    worker_bytes = engine.base_memory_bytes + engine.model_copies * model.size_bytes
    room = int(free_bytes * MEMORY_SHARE) // worker_bytes
    on_cpu = cores // _cores_per_worker(model, cores) if has_streams else cores
    most = gpus if model.device == "cuda" else on_cpu
    workers = wanted or max(1, min(room, most))
    return WorkerPlan(workers, max(1, cores // workers), gpus)


def may_have_streams(model: PreparedModel) -> bool:
    """Whether each thread of a worker can compute an image of its own."""
    return model.engine == "openvino" and not (model.detector or model.size_constraints)


def _cores_per_worker(model: PreparedModel, cores: int) -> int:
    choices = [count for count in range(1, MAX_STREAMS + 1) if cores % count == 0]
    enough = (count for count in choices if cores // count * model.size_bytes <= MAX_COPIES_BYTES)
    return next(enough, choices[-1])

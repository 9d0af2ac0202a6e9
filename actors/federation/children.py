"""How the child processes of trainings are started.

Each child's module is imported only in the child, since it brings in torch or NumPy.
"""

from functools import partial

from shoal.actors.monitoring.messages import emit_event
from shoal.bus import Actor, ChildSpec, Context, Done, PooledProcess, ProcessPool

from .formats.fine_tuning import FineTunerSettings
from .wire import TrainerSettings

# Without these, glibc gives each step's activations back, and the next step faults them in again.
_KEEP_FREED_MEMORY = {
    "MALLOC_MMAP_THRESHOLD_": f"{32 << 20}",
    "MALLOC_TRIM_THRESHOLD_": f"{256 << 20}",
}


def aggregator_pool(ctx: Context) -> ProcessPool[PooledProcess]:
    return _pool(ctx, ChildSpec("aggregator", make_aggregator, Done(), _environment(1)))


def initializer_pool(ctx: Context) -> ProcessPool[PooledProcess]:
    return _pool(ctx, initializer_spec(1))


def initializer_spec(threads: int) -> ChildSpec[Done]:
    return ChildSpec("initializer", make_initializer, Done(), _environment(threads))


def trainer_spec(settings: TrainerSettings) -> ChildSpec[TrainerSettings]:
    environment = _environment(settings.threads) | _KEEP_FREED_MEMORY
    return ChildSpec("trainer", make_trainer, settings, environment)


def fine_tuner_spec(settings: FineTunerSettings) -> ChildSpec[FineTunerSettings]:
    environment = _environment(settings.threads) | _KEEP_FREED_MEMORY
    return ChildSpec("fine-tuner", make_fine_tuner, settings, environment)


def make_fine_tuner(ctx: Context, settings: FineTunerSettings) -> Actor:
    from .fine_tuner import FineTuner

    return FineTuner(ctx, settings)


def make_aggregator(ctx: Context, settings: Done) -> Actor:
    from .aggregator import Aggregator

    return Aggregator(ctx, settings)


def make_initializer(ctx: Context, settings: Done) -> Actor:
    from .model_init import ModelInitializer

    return ModelInitializer(ctx, settings)


def make_trainer(ctx: Context, settings: TrainerSettings) -> Actor:
    from .trainer import Trainer

    return Trainer(ctx, settings)


def _pool(ctx: Context, spec: ChildSpec[Done]) -> ProcessPool[PooledProcess]:
    warn = partial(emit_event, ctx, is_warning=True)
    return ProcessPool(ctx, PooledProcess, lambda slot: spec, on_shortage=warn)


def _environment(threads: int) -> dict[str, str]:
    return {
        "OMP_NUM_THREADS": str(threads),
        "OPENBLAS_NUM_THREADS": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    }

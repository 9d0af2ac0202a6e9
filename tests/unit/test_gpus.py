"""What is done about GPUs, as far as it can be tested without one."""

import shutil
from random import Random

import numpy as np
import pytest
import timm
import torch
from msgspec.structs import replace

from shoal.actors.coordinator.messages.batches import Batch
from shoal.actors.inference.api.worker_plan import WorkerPlan
from shoal.actors.inference.formats import InputFile, InputPage
from shoal.actors.inference.manager.work_queue import WorkerState, WorkQueue
from shoal.bus import Refused
from shoal.vision import gpus
from shoal.vision.engines.torch_engine import TorchEngine
from shoal.vision.loaders.torch_network import TorchNetwork
from tests.support.models import Small, save_script
from tests.support.preparing import answers_of
from tests.support.records import PREPROCESS_CONFIG, prepared_model

IMAGES = [{"pixels": np.full((224, 224, 3), level, np.uint8)} for level in range(0, 240, 30)]


class Cramped(torch.nn.Module):
    def __init__(self, room):
        super().__init__()
        self.small, self.room = Small(), room

    def forward(self, images):
        if images.shape[0] > self.room:
            raise RuntimeError(
                "The following operation failed in the TorchScript interpreter.\n"
                "RuntimeError: CUDA out of memory. Tried to allocate 2.00 GiB"
            )
        return self.small(images)


def engine_of(module, model):
    return TorchEngine(
        TorchNetwork(module, preprocess_config=PREPROCESS_CONFIG), model, len(IMAGES)
    )


def logits(engine):
    return np.stack([outputs["output"] for outputs in engine.start(IMAGES)()])


def test_a_card_without_kernels_is_named_and_the_cpu_is_used(monkeypatch, prepare, tiny):
    def no_kernel(*_, **__):
        raise RuntimeError(
            "CUDA error: no kernel image is available for execution on the device\nMore"
        )

    with monkeypatch.context() as patch:
        patch.setattr(gpus, "may_have_gpu", lambda: True)
        patch.setattr(torch.cuda, "is_available", lambda: True)
        patch.setattr(torch.cuda, "device_count", lambda: 1)
        patch.setattr(torch.cuda, "get_device_name", lambda _: "Tesla V100")
        patch.setattr(torch, "ones", no_kernel)
        found = gpus.try_gpus.__wrapped__()
    monkeypatch.setattr("shoal.vision.prepare.preparation.try_gpus", lambda: found)
    model = prepare(tiny, device="auto").model
    assert model.device == "cpu" and "GPU 0 (Tesla V100): CUDA error: no kernel" in model.notes[-1]
    with pytest.raises(Refused, match=r"Tesla V100.*--device cpu"):
        prepare(tiny, device="cuda")


def test_torchscripts_own_error_for_memory_halves_the_batch():
    engine = engine_of(Cramped(3), prepared_model())
    np.testing.assert_allclose(
        logits(engine), logits(engine_of(Small(), prepared_model())), atol=1e-5
    )
    assert engine.batch_size == 2


def test_an_image_that_does_not_fit_the_gpu_alone_is_computed_on_the_cpu(prepare, tmp_path):
    model = prepare(save_script(Small(), tmp_path / "m.pt"), "crashed").model
    on_cpu = TorchEngine.open(model, 1, 0, None)
    network = TorchNetwork(Cramped(0), preprocess_config=model.preprocess_config)
    engine = TorchEngine(network, replace(model, device="cuda", tuned=False), len(IMAGES))
    np.testing.assert_allclose(logits(engine), logits(on_cpu), atol=1e-5)


def test_a_worker_needs_no_folder_of_a_timm_model(prepare, tmp_path):
    made = timm.create_model("test_resnet", num_classes=5, stem_width=24)
    timm.models._hub.save_for_hf(made, tmp_path / "m", model_args={"stem_width": 24})
    model = prepare(f"timm:local-dir:{tmp_path / 'm'}", "crashed").model
    expected = answers_of(model)
    shutil.rmtree(tmp_path / "m")
    assert model.engine == "torch" and answers_of(model) == expected


def test_a_node_decodes_for_each_gpu_on_its_share_of_the_cores():
    plan = WorkerPlan(16, 1, gpus=2, has_worker_per_gpu=True)
    assert [slot for slot in range(16) if plan.may_use_gpu(slot)] == [0, 1]
    assert (plan.gpu_threads, WorkerPlan(4, 2, gpus=2).gpu_threads) == (8, 2)


@pytest.mark.parametrize("seed", range(20))
def test_only_the_gpus_workers_get_its_batches_and_all_are_done(seed):
    random, work_queue, done = Random(seed), WorkQueue(), []
    needs_gpu = [seed % 4 == 0 or random.random() < 0.6 for _ in range(30)]
    for batch in work_queue.assign(Batch("job", first, 1, b"", 0) for first in range(30)):
        work_queue.add(batch, InputPage(b"/", (InputFile(b"a", b""),)), needs_gpu[batch.first])
    states = work_queue.worker_states
    for _ in range(2000):
        while len(states) < 8 and work_queue.needs_worker(may_use_gpu=len(states) < 2):
            states[str(len(states))] = WorkerState(may_use_gpu=len(states) < 2)
        name, state = random.choice([*states.items()])
        if state.slices and (len(state.slices) == 2 or random.random() < 0.5):
            finished = work_queue.deliver(name, next(iter(state.slices)), 0, 1)
            assert state.may_use_gpu or not needs_gpu[finished.first]
            done.append(finished.first)
        else:
            work_queue.take(name, state.last_ticket + 1)
    assert sorted(done) == list(range(30)) and (len(states) == 2) == all(needs_gpu)


def test_a_worker_without_a_gpu_gives_up_the_only_slot_to_an_earlier_batch_for_one():
    work_queue, page = WorkQueue(), InputPage(b"/", (InputFile(b"a", b""),))
    for batch in work_queue.assign(Batch("job", first, 1, b"", 0) for first in range(4)):
        work_queue.add(batch, page, needs_gpu=batch.first == 1)
    work_queue.worker_states |= {"gpu": WorkerState(), "cpu": WorkerState(may_use_gpu=False)}
    work_queue.limit_to(1)
    assert work_queue.take("cpu", 1).first == 0
    assert not work_queue.take("gpu", 1) and not work_queue.take("cpu", 2)
    work_queue.deliver("cpu", 1, 0, 1)
    assert not work_queue.take("cpu", 2) and work_queue.take("gpu", 1).first == 1

"""No engine or precision runs unless its outputs are close to plain PyTorch's."""

import os
from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import replace

from shoal.actors.inference.formats import (
    InputFile,
    InputPage,
    ModelBundle,
    Variant,
)
from shoal.actors.inference.manager.job_context import JobContext
from shoal.actors.inference.worker.pipeline import open_pipeline
from shoal.actors.replication.messages import BlobRef
from shoal.bus import pack, unpack
from shoal.bus.atomic_files import UnreadableFormat
from shoal.vision.prepare.parity import TOLERANCES, ExpectedOutputs, ParityError, output_error
from shoal.vision.records import PARITY_FILE
from tests.support.models import Fragile, Small, Unconvertible, save_export, save_script
from tests.support.pictures import write_crops
from tests.support.preparing import answers_of, plain, sample_page
from tests.support.records import inference_config, prepared_model


def on_a_node(model, **changes):
    return open_pipeline(inference_config(replace(model, **changes), checks_parity=True), 1, 0)


def test_a_constant_part_of_the_outputs_does_not_hide_rounding():
    random = np.random.default_rng(0)
    constant, signal = 100 * random.normal(size=50), random.normal(size=(6, 50))
    noisy = constant + signal + 0.5 * random.normal(size=(6, 50))
    assert output_error(noisy, constant + signal, "bf16") > TOLERANCES["bf16"]


def test_a_node_refuses_a_precision_that_fails_there_and_takes_one_that_passes(prepare, tmp_path):
    model = prepare(save_export(Fragile(), tmp_path / "m.pt2", (32, 32)), "crashed").model
    on_a_node(model)
    with pytest.raises(ParityError, match=r"its bf16 outputs are .*% off"):
        on_a_node(model, precision="bf16")
    on_a_node(prepare(save_export(Small(), tmp_path / "s.pt2"), "crashed").model, precision="bf16")


@pytest.mark.parametrize("output", ["output", "features"])
def test_a_node_checks_every_output_in_fp32_too(prepare, tmp_path, output):
    model = prepare(save_script(Small(), tmp_path / "m.pt"), embeddings=True).model
    on_a_node(model)
    outputs = ExpectedOutputs.load(model)
    outputs.expected[0][output] = outputs.expected[0][output] * 1.05
    outputs.save(Path(os.fsdecode(model.folder)))
    with pytest.raises(ParityError, match="fp32"):
        on_a_node(model)


def test_expected_outputs_in_a_newer_format_are_refused(tmp_path):
    (tmp_path / PARITY_FILE).write_bytes(b"\x92\x09\xc0")
    with pytest.raises(UnreadableFormat, match="newer Shoal"):
        ExpectedOutputs.load(prepared_model(folder=os.fsencode(tmp_path)))


@pytest.mark.parametrize("file, precision", [(PARITY_FILE, "bf16"), ("model.bin", "fp32")])
def test_half_precision_runs_on_a_node_only_if_it_can_be_checked(file, precision):
    files = ((file, BlobRef(bytes(32), 1)),)
    variants = [Variant(prepared_model(precision=name), files) for name in ("bf16", "fp32")]
    settings = inference_config(variants[0].model)
    kit = JobContext("job", 0)
    kit.load_bundle(pack(ModelBundle(settings, tuple(variants), None)), "model", ["bf16"])
    kit.use_first_variant(b"/folder")
    given = unpack(kit.packed)
    assert (given.model.precision, given.checks_parity) == (precision, file == PARITY_FILE)


def page_of(folder):
    files = sorted(folder.iterdir())[:30]
    return InputPage(b"/", tuple(InputFile(os.fsencode(path), b"") for path in files))


@pytest.mark.slow
@pytest.mark.parametrize("count", [1, 4])
@pytest.mark.usefixtures("always_int8")
def test_int8_that_fails_its_check_gives_way_to_the_next_precision(prepare, tmp_path, count):
    module = Fragile()
    path, sample = save_export(module, tmp_path / "m.pt2"), sample_page().part(0, count)
    model = prepare(path, precision="int8", sample=sample).model
    assert (model.precision, model.calibration) == ("fp32", None)
    assert any(note.startswith("int8 is not used for this model, since") for note in model.notes)
    assert [row.classes[0] for row in answers_of(model)] == plain(module).argmax(1).tolist()


@pytest.mark.slow
@pytest.mark.usefixtures("always_int8")
def test_int8_is_checked_on_embeddings_too(prepare, tmp_path, swatches):
    module = Fragile()
    module.head.weight.data.zero_()  # the scores are then the same in any precision
    path = save_export(module, tmp_path / "m.pt2", (32, 32))
    model = prepare(path, precision="int8", sample=page_of(swatches), embeddings=True).model
    assert model.precision == "fp32"


@pytest.mark.slow
@pytest.mark.usefixtures("always_int8")
def test_int8_that_passes_is_used_and_passes_on_a_node(prepare, tiny_without_ties, tmp_path):
    sample = page_of(write_crops(tmp_path / "p", 30))
    model = prepare(tiny_without_ties, precision="int8", sample=sample).model
    assert (model.precision, model.calibration.tested) == ("int8", 10)
    on_a_node(model)


@pytest.mark.slow
def test_int8_gives_way_to_pytorch_for_a_model_that_does_not_convert(prepare, tmp_path):
    path = save_export(Unconvertible(), tmp_path / "m.pt2")
    model = prepare(path, precision="int8", sample=sample_page()).model
    assert model.engine == "torch" and model.precision != "int8"
    assert "int8 is not used for this model, since it needs OpenVINO." in model.notes

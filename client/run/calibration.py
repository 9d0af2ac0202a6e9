"""int8 in a run: preparing it, and saying when it would help."""

import hashlib
from collections.abc import Iterator
from contextlib import suppress

import msgspec
from msgspec.structs import replace

from shoal.actors.inference.formats import InputFile
from shoal.client.inputs.content import ContentReader
from shoal.client.models.prepare import ModelPreparation
from shoal.client.models.samples import EarlierSample, SampleChanged, SampleFiles
from shoal.vision.records import ModelReady, PreparedModel

from .manifest import InputManifest
from .run_folder import RunFolder

# int8 is advised if it would save this long, and this share of the time that is left.
LEAST_SAVING_S, LEAST_SAVING_SHARE = 300.0, 0.15
# Before this many rows for each core, the rate is still unsteady.
STEADY_ROWS = 100


def calibrated(
    preparation: ModelPreparation,
    manifest: InputManifest,
    reader: ContentReader,
    folder: RunFolder,
    fresh: bool,
) -> ModelReady:
    """Prepare int8. New photos keep the earlier calibration, so that the earlier rows hold."""

    def files() -> Iterator[InputFile]:
        return (file for page in manifest.listed() for file in page.files)

    def ready(sample: SampleFiles | EarlierSample) -> ModelReady:
        request = replace(preparation.request, sample=sample.encoded)
        return preparation.ready(request, manifest.total, fetch_sample=sample.fetched)

    # The file is a hash of the request, followed by the sample as an encoded page.
    model = hashlib.sha256(msgspec.msgpack.encode(preparation.request)).digest()
    with suppress(FileNotFoundError, SampleChanged, msgspec.DecodeError):
        if not fresh and (stored := folder.calibration.read_bytes()).startswith(model):
            return ready(EarlierSample(stored.removeprefix(model), files(), reader))
    sample = SampleFiles(files(), reader)
    model_ready = ready(sample)
    folder.write(folder.calibration, model + sample.encoded)
    return model_ready


def int8_advice(
    model: PreparedModel, computed: int, rate: float, eta_s: float | None, cores: int
) -> str | None:
    """Return a note if starting again in int8 would end the run much sooner."""
    if not (model.int8_saving_s and eta_s and computed >= STEADY_ROWS * cores):
        return None
    share = min(0.5, model.int8_saving_s * rate / cores)
    saving_s = eta_s - (1 - share) * (eta_s + computed / rate)
    if saving_s < max(LEAST_SAVING_S, LEAST_SAVING_SHARE * eta_s):
        return None
    return (
        f"About {eta_s / 60:,.0f} minutes are left. Starting again with --precision int8 would "
        f"save about {saving_s / 60:,.0f} of them, with nearly the same results."
    )

"""Preparing int8 for a run. New photos keep the earlier calibration, so the earlier rows hold."""

import hashlib
from collections.abc import Iterator
from contextlib import suppress

import msgspec
from msgspec.structs import replace

from shoal.actors.inference.formats import InputFile
from shoal.client.inputs.content import ContentReader
from shoal.client.models.prepare import ModelPreparation
from shoal.client.models.samples import EarlierSample, SampleChanged, SampleFiles
from shoal.vision.records import ModelReady

from .manifest import InputManifest
from .run_folder import RunFolder


def calibrated(
    preparation: ModelPreparation,
    manifest: InputManifest,
    reader: ContentReader,
    folder: RunFolder,
    fresh: bool,
) -> ModelReady:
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

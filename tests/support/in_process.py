"""Preparing a model as a command does, and computing rows, all in the test's own process."""

import os
from contextlib import closing, nullcontext
from unittest.mock import patch

from shoal.actors.deployment.folders import cache_folder
from shoal.actors.inference.formats import InputFile, InputPage
from shoal.actors.inference.worker.pipeline import open_pipeline
from shoal.client.errors import public_errors
from shoal.client.models.prepare import ModelPreparation
from shoal.client.options import Options
from shoal.client.progress import ProgressReporter
from shoal.client.results.rows import to_row
from shoal.vision.labels import decode_labels
from shoal.vision.prepare.cache import ModelCache
from shoal.vision.prepare.preparation import Conversion, prepare


class Rows(list):
    """With `model`, as it was prepared, and `notes`."""


class _Converter:
    """Stands in for the node, whose child process would take seconds to import torch."""

    def ask(self, _, message):
        prompts = decode_labels(message.prompts.data) if message.prompts else ()
        conversion = Conversion(message.model_request, prompts=prompts)
        return prepare(conversion, ModelCache(cache_folder()), 1)


def compute(model, paths, pictures="", converts=True, **options):
    """Return the rows, in fp32 unless the options say otherwise."""
    notes = []
    if not (callable(model) or str(model).startswith("py:")):
        options = {"precision": "fp32", "device": "cpu"} | options
    reporter = ProgressReporter(None, notes.append)
    with public_errors(), closing(ModelPreparation.of(model, Options(**options), reporter)) as made:
        failing = patch("shoal.vision.prepare.conversion.convert", side_effect=RuntimeError("no"))
        with (
            patch(
                "shoal.client.models.converting._converting_node", lambda: nullcontext(_Converter())
            ),
            nullcontext() if converts else failing,
        ):
            ready = made.ready(made.request)
        settings = made.local_bundle(ready, pictures and f"{pictures}/").settings
        kind = settings.open_kind(made.labels(ready))
        files = tuple(
            InputFile(os.fsencode(path), b"", target=f"{index}.png" if pictures else None)
            for index, path in enumerate(paths)
        )
        pipeline, _ = open_pipeline(settings, 1, 0)
        results = [
            result for step in pipeline.run(InputPage(os.getcwdb(), files)) for result in step
        ]
    pairs = enumerate(zip(files, results, strict=True))
    rows = Rows(to_row(index, *pair, kind, settings.pictures) for index, pair in pairs)
    rows.model, rows.notes = ready.model, notes
    return rows

"""`Cluster.models`: the models that have names on the cluster."""

import os
import secrets
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from shoal.actors.coordinator.messages.jobs import COORDINATOR, ChangeJobs, ModelTuned
from shoal.actors.coordinator.messages.stats import ReadStats
from shoal.actors.inference.formats import ModelVersion
from shoal.actors.inference.messages import REGISTRY, AddModel, ListModels, RemoveModel, model_owner
from shoal.actors.replication.api.upload import UploadItem
from shoal.bus import pack
from shoal.client.errors import ShoalError
from shoal.client.inputs.arguments import Inputs
from shoal.client.jobs.results import ModelInfo
from shoal.client.jobs.stats import capabilities_of, list_workers
from shoal.client.jobs.validation import check_job_settings, check_model_name
from shoal.client.options import Model, Options, model_text, preprocessing_of
from shoal.client.progress import ProgressReporter
from shoal.client.results.types import ModelCheck, Progress
from shoal.client.store import blobs
from shoal.client.store.session import StoreSession
from shoal.client.transport.connection import Connect, Connection
from shoal.vision.labels import encode_labels
from shoal.vision.loaders import repository
from shoal.vision.loaders.model_spec import short_name
from shoal.vision.records import PreparedModel

from .added import find_registered
from .check import check_model, checking_options, compare
from .packaging import ModelPackager, label_of
from .prepare import ModelPreparation


class Models:
    def __init__(
        self,
        connect: Connect,
        on_note: Callable[[str], None],
    ) -> None:
        self._connect, self._on_note = connect, on_note

    def add(
        self,
        name: str,
        model: Model,
        *,
        on_progress: Callable[[Progress], None] | None = None,
        **options: Any,
    ) -> ModelInfo:
        """Convert and check a model, and store it as a new version of `name`.

        The options are `kind`, `weights`, `labels`, `classes`, `then`, and those of preprocessing
        and scores.
        """
        check_model_name(name)
        checked, reporter = Options(**options), ProgressReporter(on_progress, self._on_note)
        with (
            self._connect() as connection,
            closing(ModelPackager(connection, model, checked, reporter, None)) as packager,
        ):
            preparation = packager.preparation
            # Before converting, since later uses find the conversion by these files' digests.
            files = [_as_one_file(part) for part in (preparation, preparation.then) if part]
            packaged = packager.pack(capabilities_of(connection, list_workers(connection)))
            prepared, upload_items = packaged.bundle.settings.model, [*packaged.upload_items]
            upload_items += filter(None, files)
            split = len(packaged.labels) - (prepared.then.classes if prepared.then else 0)
            entry = _version_of(
                preparation, prepared, files[0], packaged.labels[:split], upload_items
            )
            converted = blobs.upload_item_of_bytes(pack(packaged.converted))
            upload_items.append(converted)
            entry = replace(entry, name=name, converted=converted.blob)
            if preparation.then and prepared.then:
                labels = packaged.labels[split:]
                then = _version_of(preparation.then, prepared.then, files[1], labels, upload_items)
                entry = replace(entry, then=then)
            session = StoreSession(connection)
            session.run(blobs.keep(session.catalog_client, upload_items, model_owner(name)))
            (added,) = connection.ask_leader(REGISTRY, AddModel(entry)).models
            # See `AddModel`.
            session.run(blobs.keep(session.catalog_client, upload_items, model_owner(name)))
            return _info(added, _batch_sizes(connection))

    def ls(self) -> list[ModelInfo]:
        """List the newest version of each added model."""
        with self._connect() as connection:
            sizes = _batch_sizes(connection)
            return [_info(m, sizes) for m in connection.ask_leader(REGISTRY, ListModels()).models]

    def show(self, name: str) -> ModelInfo:
        """Describe the model NAME, or NAME@VERSION."""
        with self._connect() as connection:
            return _info(_require(connection, name), _batch_sizes(connection))

    def rm(self, name: str) -> ModelInfo:
        """Remove every version of a model. Jobs that have been submitted keep theirs."""
        check_model_name(name)
        with self._connect() as connection:
            model = _require(connection, name)
            connection.ask_leader(REGISTRY, RemoveModel(model.name, model.token))
            return _info(model, _batch_sizes(connection))

    def check(
        self,
        model: Model,
        inputs: Inputs,
        *,
        on_progress: Callable[[Progress], None] | None = None,
        **options: Any,
    ) -> ModelCheck:
        """Do what `check_model` does, also for the name of an added model."""
        text, reporter, added = (
            model_text(model),
            ProgressReporter(on_progress, self._on_note),
            None,
        )
        if not (short_name(text) or ":" in text or os.path.isfile(os.path.expanduser(text))):
            with suppress(ShoalError), self._connect() as connection:
                added = find_registered(connection, text.partition("@")[0])
        if not added:
            return check_model(
                model, inputs, on_progress=on_progress, on_note=self._on_note, **options
            )
        checked = checking_options(options)
        with ExitStack() as held:
            with self._connect() as connection:
                packager = ModelPackager(
                    connection, text, checked, reporter, _require(connection, text)
                )
                preparation = held.enter_context(closing(packager)).preparation
                for part in filter(None, [preparation, preparation.then]):
                    part.fetch_weights()
            return compare(text, inputs, checked, reporter, preparation)

    def set(self, name: str, *, batch_size: int) -> str:
        """Set the batch size of a model's unfinished and later jobs. 0 leaves it to Shoal.

        It may be any model that has had a job. Returns the name that the statistics give it.
        """
        check_job_settings(None, None, batch_size)
        with self._connect() as connection:
            added, used = find_registered(connection, name), _batch_sizes(connection)
            label = (added and added.name) or short_name(name)
            label = label or next((item for item in used if item.lower() == name.lower()), None)
            tuning = ModelTuned(
                label or _require(connection, name).name, secrets.randbits(63), int(batch_size)
            )
            connection.ask_leader(COORDINATOR, ChangeJobs(tuning=tuning))
            return tuning.model


def _as_one_file(preparation: ModelPreparation) -> UploadItem | None:
    """Return the user's model or weights for the store. A model of several files is packed."""
    preparation.fetch_weights()
    source = preparation.request.source
    if source.file is None:
        return None
    path = Path(os.fsdecode(source.file))
    if path.is_dir() or source.library == "onnx":
        path = preparation.held.new_folder() / path.name
        if source.library == "onnx":
            from shoal.vision.loaders import onnx_file  # slow to import

            onnx_file.pack(source, path)
        else:
            repository.pack(source, path)
    upload_item = blobs.upload_item_of_file(os.fspath(path))
    preparation.use_stored_file(path, upload_item.blob.digest.hex())
    return upload_item


def _version_of(
    preparation: ModelPreparation,
    prepared: PreparedModel,
    file: UploadItem | None,
    labels: list[str],
    upload_items: list[UploadItem],
) -> ModelVersion:
    """Describe a model for the registry, and add its labels to `upload_items`."""
    upload_items.append(blobs.upload_item_of_bytes(encode_labels(labels)))
    return ModelVersion(
        name=label_of(preparation.name),
        token=secrets.randbits(63),
        given_as=label_of(preparation.name),
        source=replace(preparation.request.source, file=None),
        weights=file.blob if file else None,
        labels=upload_items[-1].blob,
        classes=prepared.classes,
        preprocess_config=prepared.preprocess_config,
        added_at=time.time(),
        kind=prepared.kind,
        defaults=preparation.options.model_defaults(preparation.kind),
    )


def _require(connection: Connection, name: str) -> ModelVersion:
    if model := find_registered(connection, name):
        return model
    names = [model.name for model in connection.ask_leader(REGISTRY, ListModels()).models]
    there = f"There is {', '.join(names[:10])}." if names else "`shoal model add` adds one."
    raise ShoalError(f"no model has been added as {name}.\n{there}")


def _batch_sizes(connection: Connection) -> dict[str, int | None]:
    models = connection.ask_leader(COORDINATOR, ReadStats()).models
    return {model.model: model.batch_size if model.is_tuned else None for model in models}


def _info(model: ModelVersion, batch_sizes: dict[str, int | None]) -> ModelInfo:
    return ModelInfo(
        name=model.name,
        version=model.version,
        kind=model.kind,
        source=model.given_as,
        sha256=model.weights.digest.hex() if model.weights else None,
        size=model.weights.size_bytes if model.weights else None,
        classes=model.classes,
        preprocessing=preprocessing_of(model.preprocess_config, exact=False),
        batch_size=batch_sizes.get(model.name),
        added_at=model.added_at,
        scores=model.defaults.get("scores", "auto"),
        threshold=model.defaults.get("threshold"),
        revision=model.source.revision or None,
        then=model.then.given_as if model.then else None,
    )

"""Preparing the models that a gateway serves. On a cluster, that puts their files in the store."""

import hashlib
import os
import re
import time
from collections.abc import Collection, Sequence
from contextlib import ExitStack, closing, nullcontext
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from shoal.actors.inference.formats import ModelBundle, ModelVersion
from shoal.actors.replication.messages import CATALOG, ReleaseBlobs, owners_under
from shoal.actors.serving.api import ServedModelInfo
from shoal.bus import pack
from shoal.client.jobs.stats import list_workers
from shoal.client.models.added import find_registered
from shoal.client.models.packaging import ModelPackager
from shoal.client.models.prepare import ModelPreparation
from shoal.client.models.samples import SampleFiles
from shoal.client.options import Model, Options, model_text
from shoal.client.progress import ProgressReporter
from shoal.client.store.session import StoreSession
from shoal.client.transport.connection import Connection
from shoal.vision.kinds import kind_named
from shoal.vision.loaders.model_spec import short_name
from shoal.vision.records import ModelReady

from .served_blobs import ServedBlobs

FIRST_PAUSE_S, LONGEST_PAUSE_S = 5.0, 3600.0


def served_name(model: Model) -> str:
    """Return the name under which a MODEL is served, which is fit for a URL."""
    text = model_text(model)
    path = Path(os.path.expanduser(text))
    if os.path.exists(path):
        name = path.stem if path.is_file() else path.resolve().name
    else:
        name = re.split("[:/]", re.sub("@[^:]*$", "", text))[-1]
    name = short_name(text) or name
    return re.sub(r"[^\w.-]", "_", name)[:100]


def local_model_info(
    model: Model,
    options: Options,
    reporter: ProgressReporter,
    sample: SampleFiles | None,
    held: ExitStack,
    is_one_of_several: bool = False,
) -> tuple[ServedModelInfo, ModelReady]:
    """Prepare a model for an embedded node, which can read it until `held` is closed."""
    preparation = held.enter_context(
        closing(ModelPreparation.of(model, options, reporter, is_one_of_several))
    )
    request = replace(preparation.request, sample=sample.encoded if sample else None)
    ready = preparation.ready(request, fetch_sample=sample.fetched if sample else nullcontext)
    bundle = preparation.local_bundle(ready)
    return _model_info(served_name(model), bundle, preparation.labels(ready)), ready


class Shipped(NamedTuple):
    key: str
    owner: str
    # Closing it ends the renewals, and lets go of the model's files on this machine.
    held: ExitStack


class Deployments:
    """The models that one gateway has on a cluster. They stay in the store until it is closed."""

    def __init__(
        self,
        connection: Connection,
        options: Options,
        reporter: ProgressReporter,
        sample: SampleFiles | None,
        has_several: bool,
    ) -> None:
        self._has_several = has_several
        self._connection, self._options, self._reporter = connection, options, reporter
        self._sample, self._catalog_client = sample, StoreSession(connection).catalog_client
        self._shipped: list[Shipped] = []
        # By the MODEL that names it: the latest added version that has been offered.
        self._tokens: dict[str, int] = {}
        # By MODEL: the token of the latest version that has been tried, when it may be tried again,
        # and the pause after that try.
        self._trials: dict[str, tuple[int, float, float]] = {}

    def model_info(self, model: Model) -> ServedModelInfo:
        return self._ship(model, find_registered(self._connection, model))

    def newer(self, model: str) -> ServedModelInfo | None:
        """Prepare a newer version of an added model, if there is one.

        A model that was removed carries on.
        """
        added = None if "@" in model else find_registered(self._connection, model)
        if not added or added.token == self._tokens.get(model):
            return None
        if model not in self._tokens and added.name.lower() != served_name(model).lower():
            return None
        token, retry_at, pause_s = self._trials.get(model, (None, 0.0, 0.0))
        if token != added.token:
            pause_s = FIRST_PAUSE_S
        elif time.monotonic() < retry_at:
            return None
        try:
            return self._ship(model, added)
        finally:
            longer_s = min(2 * pause_s, LONGEST_PAUSE_S)
            self._trials[model] = added.token, time.monotonic() + pause_s, longer_s

    def keep_only(self, keys: Collection[str]) -> None:
        """Let the leases lapse of the versions that are no longer offered."""
        before, self._shipped = self._shipped, [s for s in self._shipped if s.key in keys]
        for shipped in before:
            if shipped.key not in keys:
                shipped.held.close()

    def close(self) -> None:
        self.keep_only(())

    def release(self, timeout_s: float) -> None:
        """Close, and free the blobs without waiting for their leases to lapse."""
        owners = tuple(owners_under(shipped.owner) for shipped in self._shipped)
        self.close()
        self._connection.ask_leader(CATALOG, ReleaseBlobs(owners), timeout_s)

    def _ship(self, model: Model, added: ModelVersion | None) -> ServedModelInfo:
        connection, name = self._connection, added.name if added else served_name(model)
        with ExitStack() as held:
            packager = ModelPackager(
                connection, model, self._options, self._reporter, added, self._has_several
            )
            held.callback(packager.close)
            capabilities = [node.capabilities for node in list_workers(connection) if node.slots]
            packaged = packager.pack(capabilities, self._sample)
            blobs = ServedBlobs(connection, self._catalog_client, name, packaged)
            connection.run(blobs.store())
            held.callback(connection.start(blobs.keep_renewing(self._reporter.note)).cancel)
            model_info = _model_info(name, packaged.bundle, packaged.labels)
            self._shipped.append(Shipped(model_info.key, blobs.owner, held.pop_all()))
        self._tokens |= {model_text(model): added.token} if added else {}
        return model_info


def _model_info(name: str, bundle: ModelBundle, labels: Sequence[str]) -> ServedModelInfo:
    settings = bundle.settings
    # Each request brings its own parameters, so gateways that differ in those share their workers.
    defaults = msgspec.msgpack.encode(kind_named(settings.model.kind).Params())
    packed = pack(replace(bundle, settings=replace(settings, params=defaults)))
    return ServedModelInfo(
        name=name,
        version=bundle.version,
        key=hashlib.sha256(name.encode() + packed).hexdigest()[:24],
        bundle=packed,
        kind=settings.open_kind(labels),
        image_timeout_s=settings.image_timeout_s,
    )

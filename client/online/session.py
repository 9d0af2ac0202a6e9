"""A gateway with its models: on the cluster if one is up, and otherwise on an embedded node."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

from shoal.actors.deployment.folders import ClusterFolder
from shoal.actors.inference.api.worker_plan import plan_workers
from shoal.actors.serving.api import Gateway, ServedModelInfo
from shoal.actors.serving.messages import GATEWAY, ScalingConfig
from shoal.bus import Unavailable
from shoal.client.errors import UsageError, public_errors
from shoal.client.inputs.arguments import Inputs
from shoal.client.inputs.listing import Listing
from shoal.client.models.samples import SampleFiles
from shoal.client.options import Model, Options
from shoal.client.progress import ProgressReporter
from shoal.client.run.run_folder import run_folder
from shoal.client.transport.connection import POLL_S, Connection, connect, connect_to_node
from shoal.client.transport.embedded import embedded_node
from shoal.vision.hardware import free_memory_bytes, usable_cores
from shoal.vision.kinds import all_options

from .deployments import Deployments, local_model_info

MAX_MODELS = 16


@dataclass(frozen=True)
class ServeConfig:
    models: Sequence[Model]
    options: Options
    scaling: ScalingConfig
    # How long the nodes keep the gateway's workers if it falls silent.
    lease_s: float
    # The images that int8 is calibrated on.
    calibration: Inputs | None = None

    def __post_init__(self) -> None:
        options = self.options
        if not 1 <= len(self.models) <= MAX_MODELS:
            raise UsageError(f"name from 1 to {MAX_MODELS} models")
        if len(self.models) > 1 and (options.weights or options.labels):
            raise UsageError("--weights and --labels are for one model; `shoal model add` the rest")
        if (options.precision == "int8") != (self.calibration is not None):
            raise UsageError("--precision int8 and --calibration PHOTOS go together")
        for name in options.changed.keys() - {"overwrite"}:
            if all_options()[name].option.group in ("job", "local"):
                raise UsageError(f"{name} is an option of jobs, and not of online requests")

    def sample(self) -> SampleFiles | None:
        if self.calibration is None:
            return None
        listing = Listing(self.calibration, set())
        return SampleFiles(listing, listing.reader)


@dataclass(frozen=True)
class GatewaySession:
    """A running gateway. Its methods are for any thread but the gateway's.

    The gateway's state belongs to its own thread, so every use of it goes through the connection.
    """

    connection: Connection
    gateway: Gateway
    # As they were at the start, in the order of `ServeConfig.models`.
    model_infos: list[ServedModelInfo]
    # None on an embedded node.
    deployments: Deployments | None

    def wait_until_ready(self, on_delay: Callable[[str], None]) -> None:
        """Wait until every model has a worker, telling `on_delay` the reason if that takes long.

        Raises `ShoalError` if a model cannot be loaded.
        """
        told, told_at = None, time.monotonic()
        while blocker := self._why_not_ready():
            if blocker != told and time.monotonic() > told_at + self.connection.timeout_s:
                told, told_at = blocker, time.monotonic()
                on_delay(blocker)
            self.connection.require_life()
            time.sleep(POLL_S)

    def _why_not_ready(self) -> str | None:
        with public_errors():
            return self.connection.call(self.gateway.why_not_ready)


@contextmanager
def open_session(
    folder: ClusterFolder, timeout_s: float, config: ServeConfig, reporter: ProgressReporter
) -> Iterator[GatewaySession]:
    with public_errors(), ExitStack() as closing:
        deployments, sample = None, config.sample()
        if connection := _running_cluster(folder, timeout_s, closing):
            deployments = Deployments(
                connection, config.options, reporter, sample, len(config.models) > 1
            )
            closing.callback(deployments.close)
            model_infos = [deployments.model_info(model) for model in config.models]
        else:
            reporter.note("No cluster is up, so the workers are this command's own.")
            if folder.config_file.exists():
                reporter.note("A name from `shoal model add` needs the cluster; see `shoal up`.")
            connection, model_infos = _embedded(timeout_s, config, reporter, sample, closing)
        names = [model_info.name.lower() for model_info in model_infos]
        if twice := next((name for name in names if names.count(name) > 1), None):
            raise UsageError(f"two models would be served as {twice}; `shoal model add` names them")
        seeds = connection.peers()
        gateway = connection.start_actor(
            GATEWAY,
            lambda ctx: Gateway(
                ctx, seeds, config.scaling, config.lease_s, timeout_s, reporter.note
            ),
        )
        for model_info in model_infos:
            connection.call(partial(gateway.offer, model_info))
        yield GatewaySession(connection, gateway, model_infos, deployments)


def _running_cluster(
    folder: ClusterFolder, timeout_s: float, closing: ExitStack
) -> Connection | None:
    if not folder.config_file.exists():
        return None
    connection = closing.enter_context(connect(folder, timeout_s))
    try:
        connection.reach()
    except Unavailable:
        if connection.refusal():
            raise
        return None
    return connection


def _embedded(
    timeout_s: float,
    config: ServeConfig,
    reporter: ProgressReporter,
    sample: SampleFiles | None,
    closing: ExitStack,
) -> tuple[Connection, list[ServedModelInfo]]:
    made = [
        local_model_info(model, config.options, reporter, sample, closing, len(config.models) > 1)
        for model in config.models
    ]
    largest = max((ready for _, ready in made), key=lambda ready: ready.model.size_bytes)
    room = usable_cores(), free_memory_bytes()
    usual = plan_workers(largest.model, largest.gpus, None, *room).workers
    wanted = config.scaling.max_workers or max(usual, config.scaling.min_workers)
    workers = plan_workers(largest.model, largest.gpus, wanted, *room)
    data = closing.enter_context(run_folder(None)).node_data
    node = closing.enter_context(embedded_node(data, workers.workers, workers.threads))
    connection = closing.enter_context(connect_to_node(node, timeout_s))
    return connection, [model_info for model_info, _ in made]

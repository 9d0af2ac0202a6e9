"""The entry point for Python programs."""

import math
import os
import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from shoal.actors.deployment.folders import ClusterFolder, cluster_folder
from shoal.actors.serving.messages import ScalingConfig
from shoal.actors.settings.api import SettingTable
from shoal.actors.settings.messages import SETTINGS, ChangeSetting, ReadSettings, SettingChanged
from shoal.bus import Refused

from .admin import config_writer, decommission, launch, overview, recovery, sites
from .admin.disk import clean, disk_usage
from .admin.disk_results import Cleaning, DiskUsage
from .admin.doctor import Diagnosis, diagnose
from .admin.examples import config_example
from .admin.nodes import NodeInfo, NodeReport, list_nodes, listing, node_logs, show_node
from .admin.overview import Overview
from .admin.systemd import service_unit
from .errors import UsageError, public_errors
from .federation.api import Federation
from .folders import as_path
from .inputs.arguments import Inputs, as_arguments
from .jobs import stats
from .jobs.api import Jobs
from .jobs.results import ModelStats, WorkerInfo
from .models.api import Models
from .models.check import check_model
from .online import predict, serve
from .online.predict import Predicted, Predictor
from .online.scale import Scaled, scale
from .online.serve import Server
from .online.session import ServeConfig, open_session
from .options import Model, Options, PathLike
from .pilots.api import Pilots
from .progress import ProgressReporter
from .results import commands
from .results.types import Progress
from .run.run import run
from .store.api import Store
from .store.session import OnProgress
from .tasks.api import Tasks
from .tasks.simulate import compare_policies, simulate
from .training.train import train
from .transport.connection import Connection, connect

DEFAULT_TIMEOUT_S = 30.0


class Cluster:
    """Every operation of the `shoal` command. Making one starts nothing and writes nothing."""

    def __init__(
        self,
        folder: PathLike | None = None,
        *,
        timeout_s: float = DEFAULT_TIMEOUT_S,
        on_note: Callable[[str], None] = lambda _: None,
    ) -> None:
        if not 0 < timeout_s < math.inf:
            raise UsageError("--timeout must be above 0")
        if folder == "":  # an unset shell variable must not stand for the default cluster
            raise UsageError("--cluster is empty; name a folder, or leave it out for the default")
        self.folder: Path = as_path(folder) if folder else cluster_folder()
        self.timeout_s = timeout_s
        self._on_note = on_note
        self.store = Store(self._connect, on_note)
        self.jobs = Jobs(self._connect, on_note)
        self.tasks = Tasks(self._connect, on_note)
        self.pilots = Pilots(self._connect, lambda: self._files, on_note)
        self.fed = Federation(self._connect, on_note)
        self.models = Models(self._connect, on_note)
        # These take a file of results too, and then need no cluster to be up.
        self.view = partial(commands.view, cluster=self)
        self.report = partial(commands.report, cluster=self, on_note=on_note)
        self.search = partial(commands.search, cluster=self, on_note=on_note)
        self.duplicates = partial(commands.duplicates, cluster=self, on_note=on_note)
        self.evaluate = partial(commands.evaluate, cluster=self, on_note=on_note)
        self.export = partial(commands.export, cluster=self, on_note=on_note)

    # These start a node of their own, so they work whether or not the cluster is up.
    run = staticmethod(run)
    check_model = staticmethod(check_model)
    train = staticmethod(train)

    config_example = staticmethod(config_example)
    simulate = staticmethod(simulate)
    compare_policies = staticmethod(compare_policies)

    def up(
        self,
        nodes: int | None = None,
        *,
        workers: int | None = None,
        config: PathLike | None = None,
    ) -> list[NodeInfo]:
        """Start this machine's nodes in the background. A new cluster gets 3."""
        sites.refuse_at_a_site(self._files)
        file = as_path(config) if config else None
        return launch.up(self._files, nodes, workers, file, self.timeout_s, self._on_note)

    def down(self, *, wipe: bool = False) -> list[str]:
        """Stop this machine's nodes, and cancel their pilots' allocations. Returns their names."""
        return launch.down(self._files, wipe, self._on_note)

    def init(self, hosts: Sequence[str], *, dry_run: bool = False) -> dict[str, str]:
        """Write the config and key for these machines. Returns their nodes' names and addresses."""
        sites.refuse_at_a_site(self._files)
        listed = [hosts] if isinstance(hosts, str) else hosts
        with public_errors():
            return config_writer.init(self._files, listed, dry_run)

    def nodes(self, *, via: str | None = None) -> list[NodeInfo]:
        """List the nodes as the leader sees them or, with `via`, as that node does, which needs no
        leader.
        """
        with self._connect() as connection:
            return list_nodes(connection, via)

    def wait_for_nodes(self, names: Sequence[str] = ()) -> list[NodeInfo]:
        """Return once there is a leader, the voters are settled, and these nodes have joined."""
        with self._connect() as connection:
            return listing(connection, launch.wait_for_nodes(connection, names))

    def start_node(
        self,
        name: str,
        *,
        foreground: bool = False,
        guest: bool = False,
        address: str | None = None,
        workers: int | None = None,
        rejoin: bool = False,
        allow_data: PathLike | Sequence[PathLike] = (),
    ) -> NodeInfo | None:
        """Start, restart or add a node on this machine.

        In the foreground it must be called from the main thread, and returns None on SIGTERM.
        A node that has left the cluster starts in the foreground only with `rejoin`; without it,
        the call returns None at once.
        """
        files, timeout_s, on_note = self._files, self.timeout_s, self._on_note
        folders = [allow_data] if isinstance(allow_data, str | os.PathLike) else allow_data
        if sites.site_name(files):
            if rejoin:
                raise UsageError("a site keeps no log, so --rejoin does not apply to it")
            if "" in folders:  # an unset shell variable must not stand for the working folder
                raise UsageError("--allow-data is empty; name a folder")
            allowed = [as_path(folder) for folder in folders]
            return sites.start_site(
                files, name, address, workers, allowed, foreground, timeout_s, on_note
            )
        if folders:
            raise UsageError(
                "--allow-data is for a site: a node with the cluster's own key runs any task.\n"
                "Pass the folder that `shoal node invite` wrote as --cluster."
            )
        name, contact = launch.prepare_node(
            files, name, address, workers, guest, rejoin, timeout_s, on_note
        )
        if foreground:
            launch.run_in_foreground(files, name, rejoin, on_note)
            return None
        return launch.start_in_background(files, name, contact, timeout_s, on_note)

    def invite_node(self, name: str, output: PathLike) -> sites.Invitation:
        """Write a cluster folder for one federated site, with a key that is only for trainings."""
        with self._connect() as connection:
            return sites.invite(connection, name, as_path(output), self._on_note)

    def revoke_node(self, name: str) -> str:
        """Withdraw an invited site's key. Returns the site's name as the cluster spelt it."""
        with self._connect() as connection:
            return sites.revoke(connection, name)

    def stop_node(self, name: str) -> bool:
        """Stop a node of this machine, which stays a member. Return whether it was running."""
        return launch.stop_node(self._files, name, self._on_note)

    def drain_node(self, name: str, *, on_progress: OnProgress | None = None) -> NodeInfo:
        """Stop giving a node work, and wait until its files are on the other nodes."""
        with self._connect() as connection:
            return decommission.drain(connection, name, on_progress)

    def leave_node(self, name: str, *, on_progress: OnProgress | None = None) -> NodeInfo:
        """Drain a node, and then remove it from the cluster for good."""
        with self._connect() as connection:
            return decommission.leave(connection, name, self._on_note, on_progress)

    def show_node(self, name: str) -> NodeReport:
        """Report one node's state, resources, gossip counters and position in the log."""
        with self._connect() as connection:
            return show_node(connection, name)

    def node_logs(self, name: str, *, lines: int = 100) -> str:
        """Return the last lines of a node's log file."""
        with self._connect() as connection:
            return node_logs(connection, name, lines)

    def recover_node(
        self, name: str, confirm: Callable[[recovery.Recovery], bool]
    ) -> recovery.Recovery | None:
        """Rebuild the cluster from this node's log, if `confirm` agrees to the plan."""
        with self._connect() as connection:
            plan = recovery.plan_recovery(connection, name)
            if not confirm(plan):
                return None
            recovery.recover(connection, plan)
            return plan

    def node_service(self, name: str) -> str:
        """Return a systemd unit that keeps a node running."""
        return service_unit(self._files, name)

    def overview(self) -> Overview:
        """Return the state of the nodes, the store and the jobs, as `shoal top` shows it."""
        with self._connect() as connection:
            return overview.overview(connection)

    def watch(self) -> Iterator[Overview]:
        """Yield an overview every second and at each event, for as long as it is iterated."""
        with self._connect() as connection:
            yield from overview.watch(connection)

    def stats(self) -> list[ModelStats]:
        """Return the throughput and timings of each model that has had a job."""
        with self._connect() as connection:
            return stats.stats(connection)

    def workers(self) -> list[WorkerInfo]:
        """List the worker processes of every node."""
        with self._connect() as connection:
            return stats.workers(connection)

    def scale_workers(self, model: Model, min_workers: int) -> Scaled:
        """Set how many workers each node keeps for a served model, for as long as it is served."""
        with self._connect() as connection:
            return scale(connection, model, min_workers)

    def serve(
        self,
        models: Model | Sequence[Model],
        *,
        host: str = "127.0.0.1",
        port: int = 8080,
        min_workers: int = 1,
        max_workers: int | None = None,
        token_file: PathLike | None = None,
        max_queue: int = 128,
        batch_share: float = 0.1,
        idle_timeout_s: float = 30.0,
        start_timeout_s: float = 60.0,
        calibration: Inputs | None = None,
        on_progress: Callable[[Progress], None] | None = None,
        **options: Any,
    ) -> AbstractContextManager[Server]:
        """Answer HTTP requests within a `with` block, whose end finishes the requests in flight.

        `Options` lists the other arguments. Notes may come from another thread.
        """
        timeouts_s = idle_timeout_s, start_timeout_s
        scaling = serve.scaling_config(min_workers, max_workers, batch_share, *timeouts_s)
        is_one = isinstance(models, str | os.PathLike) or callable(models)
        several: Any = [models] if is_one else models
        plan = ServeConfig(list(several), Options(**options), scaling, serve.LEASE_S, calibration)
        http_config = serve.HttpConfig(host, port, token_file, max_queue)
        reporter = ProgressReporter(on_progress, self._on_note)
        return serve.serve(self._files, self.timeout_s, plan, http_config, reporter)

    def predict(
        self, model: Model, images: Inputs, output: PathLike | None = None, **options: Any
    ) -> list[Predicted]:
        """Compute a few images now, ahead of any job. See `predictor` and `Predictor.predict`."""
        images = as_arguments(images)
        with self.predictor(model, **options) as predictor:
            return predictor.predict(images, output)

    @contextmanager
    def predictor(
        self,
        model: Model,
        *,
        calibration: Inputs | None = None,
        on_progress: Callable[[Progress], None] | None = None,
        **options: Any,
    ) -> Iterator[Predictor]:
        """Keep a model ready for many calls, which then cost little more than their images."""
        scaling = ScalingConfig(min_workers=0, idle_timeout_s=predict.LEASE_S, is_default=True)
        plan = ServeConfig([model], Options(**options), scaling, predict.LEASE_S, calibration)
        reporter = ProgressReporter(on_progress, self._on_note)
        with open_session(self._files, self.timeout_s, plan, reporter) as session:
            yield predict.Predictor(session, model, plan.options)

    def disk(self) -> DiskUsage:
        """Report what takes the space in this machine's model cache and in the cluster's store."""
        return disk_usage(self._connect)

    def clean(self, *, older_than: str | float | None = None, dry_run: bool = False) -> Cleaning:
        """Remove the cached models that are not in use, and what killed commands left.

        `older_than` ("30d", or seconds) spares the models that were used since. The store is not
        changed.
        """
        return clean(self._connect, older_than, dry_run)

    def doctor(self) -> Diagnosis:
        """Check the cluster for problems."""
        return diagnose(self._files, self.timeout_s)

    def settings(self) -> dict[str, str]:
        """Return the cluster's settings, including every change acknowledged before this call."""
        with self._connect() as connection:
            return connection.ask_leader(SETTINGS, ReadSettings()).values

    def set_setting(self, key: str, value: str | None) -> None:
        """Change a setting, or with None unset it.

        Returns once a majority of the voters has it on disk.
        """
        change = SettingChanged(key, value, secrets.randbits(63))
        try:
            SettingTable().check(change)
        except Refused as error:
            raise UsageError(str(error)) from error
        with self._connect() as connection:
            connection.ask_leader(SETTINGS, ChangeSetting(change))

    @property
    def _files(self) -> ClusterFolder:
        return ClusterFolder(self.folder.absolute())

    def _connect(self) -> AbstractContextManager[Connection]:
        return connect(self._files, self.timeout_s)

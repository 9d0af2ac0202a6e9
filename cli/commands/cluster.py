"""`shoal up`, `down`, `init`, `top` and `doctor`."""

import shutil
from dataclasses import asdict
from typing import Annotated

import typer
from typer import Argument, Option

from shoal.cli.options import cluster_of, global_options
from shoal.cli.views.terminal import EXIT_FAILURE, Terminal, plain


@global_options
def up(
    ctx: typer.Context,
    nodes: Annotated[
        int | None, Option(metavar="N", help="Run this many nodes. A new cluster gets 3.")
    ] = None,
    workers: Annotated[
        int | None,
        Option(
            metavar="N",
            help="Give each node this many workers, or with 0 none. By default the nodes share"
            " the cores.",
        ),
    ] = None,
    config: Annotated[
        str | None,
        Option(
            metavar="FILE", help="Take the nodes from this file. `shoal config example` prints one."
        ),
    ] = None,
) -> None:
    """Start a cluster on this machine, or restart it with its data.

    Example: shoal up --nodes 3
    """
    from shoal.cli.views.cluster import node_table

    cluster = cluster_of(ctx)
    found = cluster.up(nodes, workers=workers, config=config)
    ctx.obj.result([asdict(node) for node in found], node_table(found))
    ctx.obj.note(
        f"The cluster in {cluster.folder} is up. `shoal top` shows it; `shoal down` stops it."
    )


@global_options
def down(
    ctx: typer.Context,
    wipe: Annotated[
        bool,
        Option(
            "--wipe",
            help="Permanently delete the stored files, models and jobs on this machine's nodes. "
            "If the cluster has no other machines, delete its config and key too.",
        ),
    ] = False,
) -> None:
    """Stop this machine's nodes, and cancel their pilots' allocations.

    Example: shoal down
    """
    cluster = cluster_of(ctx)
    exists = cluster.folder.exists()
    wiped = wipe and exists
    stopped = cluster.down(wipe=wipe)
    text = f"Stopped {', '.join(stopped)}." if stopped else "No node was running."
    if wiped:
        text += " The data is erased."
    ctx.obj.result({"stopped": stopped, "wiped": wiped}, plain(text) if exists else None)


@global_options
def init(
    ctx: typer.Context,
    hosts: Annotated[
        list[str],
        Argument(
            metavar="HOST",
            help="A machine's name or address, optionally with :PORT. The default port is 7400.",
        ),
    ],
    dry_run: Annotated[
        bool, Option("--dry-run", help="Print the nodes, and write nothing.")
    ] = False,
) -> None:
    """Write the config and key for several machines, or add machines.

    Example: shoal init alpha.example.org beta.example.org:7500
    """
    cluster = cluster_of(ctx)
    nodes = cluster.init(hosts, dry_run=dry_run)
    value = {
        "folder": str(cluster.folder),
        "nodes": [{"name": n, "address": a} for n, a in nodes.items()],
    }
    ctx.obj.document(value, "\n".join(f"{name} {address}" for name, address in nodes.items()))
    if dry_run:
        return
    ctx.obj.note(
        f"The config and key are in {cluster.folder}. Copy that folder to each machine, and run "
        "`shoal node start NAME` there; or, from a checkout, `./run_cluster.sh start HOSTS_FILE`."
    )


@global_options
def top(
    ctx: typer.Context,
    once: Annotated[
        bool, Option("--once", help="Print the view once and exit, as it does without a terminal.")
    ] = False,
) -> None:
    """Watch the jobs, the nodes, the store and recent events. Press q to quit.

    Example: shoal top --once
    """
    from shoal.cli.views.cluster import dashboard

    terminal: Terminal = ctx.obj
    if once or terminal.as_json or not terminal.out.is_terminal:
        overview = cluster_of(ctx).overview()
        terminal.result(asdict(overview), dashboard(overview, shutil.get_terminal_size().columns))
        return
    from shoal.cli.views.live import show_live

    show_live(terminal, cluster_of(ctx).watch(), dashboard)


@global_options
def doctor(ctx: typer.Context) -> None:
    """Check nodes, keys, disks and CPU limits, and list the ports to open.

    Example: shoal doctor
    """
    from shoal.cli.views.cluster import diagnosis_report

    terminal: Terminal = ctx.obj
    diagnosis = cluster_of(ctx).doctor()
    value: dict[str, object] = {"ok": diagnosis.ok, **asdict(diagnosis)}
    if failures := [check.detail for check in diagnosis.checks if check.status == "failure"]:
        value["error"] = failures[0]
    terminal.result(value, diagnosis_report(diagnosis))
    if failures:
        raise typer.Exit(EXIT_FAILURE)

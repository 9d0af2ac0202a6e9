"""`shoal store ...`."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from shoal.cli.options import cluster_of, command_group, global_options
from shoal.cli.views.terminal import EXIT_SOME_FAILED, Terminal

if TYPE_CHECKING:
    from rich.console import RenderableType

app = command_group("Put, get, list and check the cluster's files.")

Name = Annotated[str, Argument(metavar="NAME", help="The file's name in the store.")]
Glob = Annotated[
    str | None,
    Argument(
        metavar="GLOB",
        help="The files: a name, a folder or a quoted glob. By default all files are meant.",
    ),
]
Version = Annotated[
    int | None, Option(metavar="V", help="Use this version of the file instead of the newest.")
]


@app.command()
@global_options
def put(
    ctx: typer.Context,
    local: Annotated[str, Argument(metavar="LOCAL", help="The file or folder on this machine.")],
    name: Name,
) -> None:
    """Store a file as a new version, or the files of a folder that have changed.

    Example: shoal store put ~/Pictures photos
    """
    from shoal.cli.views.store import put_summary, showing_transfer

    ctx.obj.after_interrupt = "; each file is stored whole or not at all"
    with showing_transfer(ctx.obj) as show:
        done = cluster_of(ctx).store.put(local, name, on_progress=show)
    _finish(ctx.obj, asdict(done), put_summary(done), bool(done.failures))


@app.command()
@global_options
def get(
    ctx: typer.Context,
    name: Annotated[
        str, Argument(metavar="NAME", help="What to fetch: a name, a folder or a quoted glob.")
    ],
    local: Annotated[
        str,
        Argument(metavar="LOCAL", help="The file to write, or the folder if there are several."),
    ],
    version: Version = None,
) -> None:
    """Fetch a file, a folder or the matches of a glob.

    Example: shoal store get 'photos/2026/*' ./2026
    """
    from shoal.cli.views.store import get_summary, showing_transfer

    with showing_transfer(ctx.obj) as show:
        done = cluster_of(ctx).store.get(name, local, version=version, on_progress=show)
    _finish(ctx.obj, asdict(done), get_summary(done), bool(done.failures))


@app.command()
@global_options
def get_versions(
    ctx: typer.Context,
    name: Name,
    count: Annotated[
        int, Argument(metavar="COUNT", help="How many versions to fetch, from the newest back.")
    ],
    folder: Annotated[
        str, Argument(metavar="DIR", help="The folder to write them in, each as BASENAME.vV.")
    ],
) -> None:
    """Fetch a file's newest versions.

    Example: shoal store get-versions weights/model.pt 3 versions
    """
    from shoal.cli.views.store import get_summary, showing_transfer

    with showing_transfer(ctx.obj) as show:
        done = cluster_of(ctx).store.get_versions(name, count, folder, on_progress=show)
    ctx.obj.result([asdict(file) for file in done], get_summary(*done))


@app.command()
@global_options
def ls(
    ctx: typer.Context,
    glob: Glob = None,
    node: Annotated[
        str | None, Option(metavar="NAME", help="List only the files that this node holds.")
    ] = None,
    all_versions: Annotated[
        bool, Option("--all-versions", help="List every version, not only the newest.")
    ] = False,
) -> None:
    """List files, with their count and total size.

    Example: shoal store ls 'photos/*.jpg'
    """
    from shoal.cli.views.store import file_lines

    terminal: Terminal = ctx.obj
    files = cluster_of(ctx).store.ls(glob, node=node, all_versions=all_versions)
    # Each entry is formatted only when it is printed, since there may be a million.
    terminal.listing(
        ({"name": f.name, "version": f.version, "size": f.size, "sha256": f.sha256} for f in files),
        file_lines(files, "version" if all_versions else "file"),
    )


@app.command()
@global_options
def where(ctx: typer.Context, name: Name, version: Version = None) -> None:
    """Show which nodes hold a file.

    Example: shoal store where weights/model.pt
    """
    from shoal.cli.views.store import location_report

    found = cluster_of(ctx).store.where(name, version=version)
    ctx.obj.result(asdict(found), location_report(found))


@app.command()
@global_options
def rm(
    ctx: typer.Context,
    name: Annotated[
        str,
        Argument(
            metavar="NAME|GLOB",
            help="What to delete: a name, a quoted glob, or a folder with its final slash.",
        ),
    ],
) -> None:
    """Delete files, with all their versions.

    Example: shoal store rm photos/2019/
    """
    from shoal.cli.views.store import removal_summary

    done = cluster_of(ctx).store.rm(name)
    ctx.obj.result(_counts(asdict(done)), removal_summary(done))


@app.command()
@global_options
def prune(
    ctx: typer.Context,
    keep: Annotated[
        int, Option(metavar="N", help="Keep this many of each file's newest versions.")
    ],
    glob: Glob = None,
) -> None:
    """Delete the old versions of files.

    Example: shoal store prune --keep 2 'weights/*'
    """
    from shoal.cli.views.store import removal_summary

    done = cluster_of(ctx).store.prune(keep, glob)
    ctx.obj.result(_counts(asdict(done)), removal_summary(done))


@app.command()
@global_options
def check(
    ctx: typer.Context,
    deep: Annotated[
        bool,
        Option(
            "--deep", help="Read every replica, repair what is wrong, and compare the voters' logs."
        ),
    ] = False,
) -> None:
    """Count the files that are short of replicas, corrupt or lost.

    Example: shoal store check --deep
    """
    from shoal.cli.views.store import check_summary, showing_transfer

    with showing_transfer(ctx.obj) as show:
        found = cluster_of(ctx).store.check(deep=deep, on_progress=show)
    value = _counts(asdict(found))
    if found.log_problems:
        value["log_problems"] = found.log_problems
    _finish(ctx.obj, value, check_summary(found), bool(found.lost or found.log_problems))


@app.command()
@global_options
def status(ctx: typer.Context) -> None:
    """Show the store's size, each node's share, and the progress of repair.

    Example: shoal store status
    """
    from shoal.cli.views.store import status_report

    found = cluster_of(ctx).store.status()
    ctx.obj.result(asdict(found), status_report(found))


def _counts(result: dict[str, object]) -> dict[str, object]:
    return {key: value for key, value in result.items() if isinstance(value, int)}


def _finish(terminal: Terminal, value: object, view: "RenderableType", has_failures: bool) -> None:
    terminal.result(value, view)
    if has_failures:
        raise typer.Exit(EXIT_SOME_FAILED)

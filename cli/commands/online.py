"""`shoal serve` and `shoal predict`."""

import signal
from contextlib import ExitStack
from dataclasses import fields
from types import FrameType
from typing import Annotated, Any

import typer
from typer import Argument, Option

from shoal.cli.options import (
    CLUSTER_MODEL,
    INPUT_HELP,
    MAX_TABLE_ROWS,
    cluster_of,
    duration_s,
    global_options,
    with_model_options,
    with_options,
)
from shoal.cli.views.terminal import EXIT_FAILURE, EXIT_SOME_FAILED, Terminal, plain
from shoal.vision.kinds import all_options, as_json_value


class Terminated(BaseException):
    """SIGTERM is how a server is meant to be stopped, so unlike Ctrl-C it gives exit code 0."""


def _online_options(
    calibration: Annotated[
        str | None, Option(metavar="PHOTOS", help="Calibrate --precision int8 on these photos.")
    ] = None,
) -> None: ...


def _pool_options(
    min_workers: Annotated[
        int,
        Option(metavar="N", help="Keep at least this many workers for each model on each node."),
    ] = 1,
    max_workers: Annotated[
        int | None,
        Option(
            metavar="N",
            help="Use at most this many workers for each model on each node. The default is "
            "the node's slots.",
        ),
    ] = None,
    max_queue: Annotated[
        int,
        Option(
            metavar="N",
            help="Answer with status 503 once this many images are waiting for a model.",
        ),
    ] = 128,
    batch_share: Annotated[
        float, Option(metavar="SHARE", help="Leave jobs at least this share of a worker's time.")
    ] = 0.1,
    idle_timeout_s: Annotated[
        float,
        Option(
            "--idle-timeout",
            help="Stop a spare worker after it has been idle for this long.",
            parser=duration_s,
            metavar="TIME",
        ),
    ] = "30s",  # type: ignore[assignment]
    start_timeout_s: Annotated[
        float,
        Option(
            "--start-timeout",
            help="Replace a worker that takes longer than this to start.",
            parser=duration_s,
            metavar="TIME",
        ),
    ] = "60s",  # type: ignore[assignment]
) -> None: ...


@global_options
@with_model_options("result", "kind", "model", "engine")
@with_options(_pool_options, _online_options)
def serve(
    ctx: typer.Context,
    models: Annotated[list[str], CLUSTER_MODEL],
    host: Annotated[
        str,
        Option(
            metavar="ADDRESS",
            help="Listen on this address. Any address but loopback needs --token-file.",
        ),
    ] = "127.0.0.1",
    port: Annotated[
        int, Option(metavar="N", help="Listen on this port, or with 0 on a free one.")
    ] = 8080,
    token_file: Annotated[
        str | None,
        Option(
            metavar="FILE", help="Require the token in this file as each request's bearer token."
        ),
    ] = None,
    **options: Any,
) -> None:
    """Answer HTTP requests, with the cluster's workers or else this machine's.

    Example: shoal serve resnet50 --port 8080
    """
    from shoal.cli.views.progress import showing_progress

    def terminate(number: int, frame: FrameType | None) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a second would cut the requests short
        raise Terminated

    terminal: Terminal = ctx.obj
    signal.signal(signal.SIGTERM, terminate)
    try:
        with ExitStack() as stopping:
            with showing_progress(terminal) as show:
                serving = cluster_of(ctx).serve(
                    models, host=host, port=port, token_file=token_file, on_progress=show, **options
                )
                server = stopping.enter_context(serving)
            stopping.callback(terminal.note, "Stopping, once the requests in flight are answered.")
            server.wait_until_ready()
            token = ' -H "Authorization: Bearer TOKEN"' if token_file else ""
            lines = f"Serving {', '.join(server.models)} at {server.url}"
            terminal.result(
                {"url": server.url, "models": server.models}, plain(lines, "bold green")
            )
            terminal.as_json = False  # --json allows one value, so a later error is only text
            terminal.note(
                f"Try: curl{token} -T cat.jpg {server.url}/predictions/{server.models[0]}"
            )
            server.wait()
    except Terminated:
        if terminal.as_json:
            terminal.result({"url": None, "models": []}, None)


@global_options
@with_model_options("result", "inputs", "kind", "model", "engine")
@with_options(_online_options)
def predict(
    ctx: typer.Context,
    model: Annotated[str, CLUSTER_MODEL],
    images: Annotated[
        list[str],
        Argument(metavar="IMAGE", help=INPUT_HELP),
    ],
    output: Annotated[
        str | None,
        Option(
            "--output",
            "-o",
            metavar="DIR",
            help="Write the output images, or a segmenter's masks, to this folder.",
        ),
    ] = None,
    overwrite: Annotated[
        bool, Option("--overwrite", help=all_options()["overwrite"].option.help)
    ] = False,
    **options: Any,
) -> None:
    """Run a model on a few images now, ahead of any job.

    Example: shoal predict resnet50 cat.jpg
    """
    from shoal.cli.views import results
    from shoal.cli.views.progress import showing_progress
    from shoal.client import UsageError

    terminal: Terminal = ctx.obj
    with ExitStack() as closing:
        with showing_progress(terminal) as show:
            opening = cluster_of(ctx).predictor(model, on_progress=show, **options)
            predictor = closing.enter_context(opening)
        if predictor.makes_pictures and output is None:
            raise UsageError(f"{model} makes pictures; name a folder for them with -o DIR")
        rows = predictor.predict(images, output, overwrite=overwrite, max_images=MAX_TABLE_ROWS)
    failed = [row for row in rows if row.error]
    if len(failed) == len(rows):
        terminal.error(f"every input failed; {failed[0].path}: {failed[0].error}")
        raise typer.Exit(EXIT_FAILURE)
    values = [
        {
            field.name: as_json_value(getattr(row, field.name))
            for field in fields(row)
            if field.name not in ("png", "extra")
        }
        | row.extra
        for row in rows
    ]
    terminal.result(values, results.row_table(rows))
    if failed:
        raise typer.Exit(EXIT_SOME_FAILED)

"""`shoal model ...`."""

from dataclasses import asdict
from typing import Annotated, Any

import typer

from .options import (
    Inputs,
    Model,
    command_group,
    engine_options,
    everywhere,
    model_options,
    with_options,
)
from .terminal import EXIT_SOME_FAILED, Terminal

app = command_group("Look into models.")


@app.command()
@everywhere
@with_options(model_options, engine_options)
def check(
    ctx: typer.Context,
    model: Model,
    inputs: Inputs,
    limit: Annotated[
        int, typer.Option(metavar="N", help="Compare on the first N inputs, up to 1,000.")
    ] = 100,
    **options: Any,
) -> None:
    """Show a model's preprocessing, and compare answers and speed with plain PyTorch."""
    from .. import client
    from . import views
    from .progress import showing_progress

    terminal: Terminal = ctx.obj
    with showing_progress(terminal) as on_progress:
        result = client.check_model(
            model, inputs, on_progress=on_progress, on_note=terminal.note, limit=limit, **options
        )
    terminal.result(asdict(result), views.check_report(result))
    if result.failed:
        raise typer.Exit(EXIT_SOME_FAILED)

"""`shoal run`."""

from dataclasses import asdict
from typing import Annotated, Any

import typer

from shoal.cli.options import MAX_TABLE_ROWS, Inputs, Model, global_options, with_model_options
from shoal.cli.views.terminal import EXIT_FAILURE, EXIT_SOME_FAILED, Terminal

_SUMMARY_FIELDS = (
    *("total", "done", "failed", "resumed", "seconds", "rate", "engine", "precision"),
    *("device", "workers", "skipped", "assumed_bits", "kind", "revision", "detections"),
    *("new", "changed", "retried", "duplicates", "dropped", "recomputed"),
)


@global_options
@with_model_options("result", "job", "inputs", "kind", "model", "engine", "local")
def run(
    ctx: typer.Context,
    model: Model,
    inputs: Inputs,
    output: Annotated[
        str | None,
        typer.Option(
            "--output",
            "-o",
            metavar="FILE",
            help="Write the rows to this .csv, .jsonl, .json or .parquet file. Without it, a "
            "table is printed.",
        ),
    ] = None,
    fresh: Annotated[
        bool, typer.Option("--fresh", help="Compute every input, and reuse no earlier row.")
    ] = False,
    **options: Any,
) -> None:
    """Run a model over images on this machine.

    The same command later computes only the inputs that are new, changed or failed.

    Example: shoal run resnet50 ~/Pictures -o labels.csv
    """
    from shoal import client
    from shoal.cli.views import results
    from shoal.cli.views.progress import showing_progress

    terminal: Terminal = ctx.obj
    if output:
        terminal.after_interrupt = "; the same command resumes"
    elif options.get("embeddings") and not terminal.as_json:
        raise client.UsageError("a table has no room for --embeddings; pass -o FILE.parquet")
    stages = set()

    def on_progress(progress: client.Progress) -> None:
        stages.add(progress.stage)
        show(progress)

    with showing_progress(terminal) as show:
        result = client.run(
            model,
            inputs,
            output,
            fresh=fresh,
            max_rows=MAX_TABLE_ROWS,
            on_progress=on_progress,
            on_note=terminal.note,
            **options,
        )
    summary = {name: getattr(result, name) for name in _SUMMARY_FIELDS}
    summary["calibration"] = result.calibration and asdict(result.calibration)
    if result.rows and terminal.as_json:
        summary["rows"] = [row.select(result.columns) for row in result.rows]
    all_failed = result.failed == result.total
    if not (all_failed and terminal.as_json):
        terminal.result(summary, results.row_table(result.rows) if result.rows else None)
    terminal.err.print(results.run_summary(result, "preparing" in stages))
    if not (output or all_failed or terminal.as_json):
        terminal.note("With -o FILE.csv the rows are kept, and `shoal view FILE.csv` shows them.")
    if all_failed:
        first = result.first_errors[0]
        terminal.error(f"every input failed; {first.place}: {first.error}", **summary)
    if result.failed:
        raise typer.Exit(EXIT_FAILURE if all_failed else EXIT_SOME_FAILED)

"""`shoal view`, `report`, `search`, `duplicates`, `eval` and `export`."""

from contextlib import suppress
from dataclasses import asdict
from typing import Annotated, Literal

import typer
from typer import Argument, Option

from shoal.cli.options import cluster_of, global_options
from shoal.cli.views.terminal import EXIT_FAILURE, EXIT_SOME_FAILED, Terminal, plain

Results = Annotated[
    str, Argument(metavar="RESULTS", help="A file of rows that Shoal wrote, or job:NAME.")
]
ClassTable = Annotated[
    str | None,
    Option(
        metavar="FILE",
        help="Take the true classes from this table of paths and labels. By default they are the "
        "folders' names, if those are the model's classes.",
    ),
]
TruthColumn = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="Take the true classes from this column of --truth, or else of the results.",
    ),
]


@global_options
def view(
    ctx: typer.Context,
    results: Results,
    port: Annotated[
        int, Option(metavar="N", help="Serve the page on this port. With 0, a free one is taken.")
    ] = 0,
    no_open: Annotated[
        bool, Option("--no-open", help="Print the page's address, and start no browser.")
    ] = False,
    truth: ClassTable = None,
    truth_column: TruthColumn = None,
) -> None:
    """Browse, filter and search results in a web page on this machine.

    Example: shoal view labels.csv
    """
    terminal: Terminal = ctx.obj
    serving = cluster_of(ctx).view(
        results, port=port, no_open=no_open, truth=truth, truth_column=truth_column
    )
    with serving as viewer, suppress(KeyboardInterrupt):
        terminal.document({"url": viewer.url}, viewer.url)
        terminal.out.file.flush()
        terminal.note("The page is at that address, on this machine only. Ctrl-C stops it.")
        viewer.wait()


@global_options
def report(
    ctx: typer.Context,
    results: Results,
    output: Annotated[
        str, Option("--output", "-o", metavar="FILE", help="Write the page to this .html file.")
    ],
    max_photos: Annotated[
        int, Option(metavar="N", help="Put at most this many photos in the report's grid.")
    ] = 1000,
    truth: ClassTable = None,
    truth_column: TruthColumn = None,
) -> None:
    """Write results as one web page to send: what needs attention, and a grid with a filter.

    Example: shoal report labels.csv -o report.html
    """
    from shoal.cli.views.progress import showing_progress
    from shoal.cli.views.results import counted

    with showing_progress(ctx.obj) as show:
        made = cluster_of(ctx).report(
            results,
            output,
            max_photos=max_photos,
            truth=truth,
            truth_column=truth_column,
            on_progress=show,
        )
    text = f"Wrote a report on {counted(made.rows, 'row')} to {made.path}."
    ctx.obj.result(asdict(made) | {"path": str(made.path)}, plain(text))


@global_options
def search(
    ctx: typer.Context,
    results: Results,
    text: Annotated[
        str | None,
        Argument(metavar="TEXT", help="The words to search for, if the model has a text tower."),
    ] = None,
    like: Annotated[
        str | None, Option(metavar="IMAGE", help="Search for images like this one.")
    ] = None,
    top_k: Annotated[int, Option(metavar="N", help="Give this many of the nearest images.")] = 20,
    model: Annotated[
        str | None,
        Option(
            "--model",
            metavar="MODEL",
            help="Embed the query with this model, instead of the one that the results record.",
        ),
    ] = None,
) -> None:
    """Find the images whose embeddings are nearest to some words, or to an example image.

    Example: shoal search vectors.parquet "a dog on a beach"
    """
    from shoal.cli.views.answers import match_table
    from shoal.cli.views.progress import showing_progress

    with showing_progress(ctx.obj) as show:
        matches = cluster_of(ctx).search(
            results, text, like=like, top_k=top_k, model=model, on_progress=show
        )
    ctx.obj.result([asdict(match) for match in matches], match_table(matches))


@global_options
def duplicates(
    ctx: typer.Context,
    results: Results,
    threshold: Annotated[
        float | None,
        Option(
            metavar="T",
            help="Group the images whose embeddings have at least this cosine. By default it is "
            "one measured for the model, and the pixels are compared too.",
        ),
    ] = None,
) -> None:
    """List the groups of resized and recompressed copies. Nothing is deleted.

    Example: shoal duplicates vectors.parquet
    """
    from shoal.cli.views.answers import duplicate_lines, duplicates_summary
    from shoal.cli.views.progress import showing_progress

    with showing_progress(ctx.obj) as show:
        groups = cluster_of(ctx).duplicates(results, threshold=threshold, on_progress=show)
    ctx.obj.listing(map(vars, groups), duplicate_lines(groups))
    ctx.obj.note(duplicates_summary(groups))


@global_options
def evaluate(
    ctx: typer.Context,
    results: Results,
    truth: Annotated[
        str | None,
        Option(
            metavar="FILE",
            help="Compare with this table of paths and labels, or with the boxes in this COCO "
            ".json file. By default an image's true class is the name of its folder.",
        ),
    ] = None,
    truth_column: TruthColumn = None,
) -> None:
    """Measure accuracy against true classes, or mean average precision against true boxes.

    Example: shoal eval labels.csv --truth truth.csv
    """
    from shoal.cli.views.answers import accuracy_report
    from shoal.cli.views.progress import showing_progress

    with showing_progress(ctx.obj) as show:
        accuracy = cluster_of(ctx).evaluate(
            results, truth=truth, truth_column=truth_column, on_progress=show
        )
    ctx.obj.result(vars(accuracy), accuracy_report(accuracy))


@global_options
def export(
    ctx: typer.Context,
    results: Results,
    to: Annotated[
        Literal["folders", "coco", "yolo", "megadetector", "xmp"],
        Option(
            metavar="FORMAT",
            case_sensitive=False,
            help="Write folders (one for each label), coco, yolo, megadetector, or xmp (sidecars "
            "with keywords).",
        ),
    ],
    output: Annotated[
        str | None,
        Option(
            "--output",
            "-o",
            metavar="PLACE",
            help="Write to this folder or .json file. By default it is named after the results, "
            "and sidecars go beside their photos.",
        ),
    ] = None,
    min_score: Annotated[
        float | None, Option(metavar="S", help="Leave out the labels and boxes that score lower.")
    ] = None,
    copy: Annotated[
        bool, Option("--copy", help="Copy the photos into the folders, instead of linking them.")
    ] = False,
    sidecar_names: Annotated[
        Literal["auto", "lightroom", "digikam"],
        Option(
            metavar="NAME",
            case_sensitive=False,
            help="Name sidecars as lightroom does (IMG.xmp), as digikam does (IMG.jpg.xmp), or "
            "with auto as existing ones are, and else by Lightroom's way for RAW files only.",
        ),
    ] = "auto",
    overwrite: Annotated[
        bool,
        Option(
            "--overwrite",
            help="Replace a JSON file or a YOLO label file even if it has been edited.",
        ),
    ] = False,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Say what would be written, and write nothing.")
    ] = False,
) -> None:
    """Sort photos into folders by label, or write results in another program's format.

    No photo is moved, changed or replaced.

    Example: shoal export labels.csv --to folders -o sorted
    """
    from shoal.cli.views.answers import export_summary
    from shoal.cli.views.progress import showing_progress

    with showing_progress(ctx.obj) as show:
        made = cluster_of(ctx).export(
            results,
            to,
            output,
            min_score=min_score,
            copy=copy,
            sidecar_names=sidecar_names,
            overwrite=overwrite,
            dry_run=dry_run,
            on_progress=show,
        )
    files = [str(path) for path in made.first_files]
    facts = asdict(made) | {"output": made.output and str(made.output), "first_files": files}
    if made.failed and not made.rows:
        ctx.obj.error(f"no row could be exported; {made.first_errors[0]}", **facts)
        raise typer.Exit(EXIT_FAILURE)
    ctx.obj.result(facts, export_summary(made))
    if made.failed:
        raise typer.Exit(EXIT_SOME_FAILED)

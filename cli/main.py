"""The command tree, and what every command does about errors, interrupts and exit codes."""

import gc
import logging
import signal
import sys
import traceback
from collections.abc import Callable
from typing import Annotated, Any

import typer

from .commands import (
    cluster,
    config,
    demo,
    disk,
    fed,
    job,
    model,
    node,
    online,
    pilot,
    results,
    run,
    simulate,
    store,
    task,
    train,
    worker,
)
from .help import PlainGroup, PlainTyper
from .options import global_options
from .views.terminal import EXIT_FAILURE, EXIT_INTERRUPTED, EXIT_USAGE, Terminal

# Commands that people know from other tools, and that typer's check for typos would not suggest.
GUESSES = {
    "status": "top --once",
    "start": "up",
    "stop": "down",
    "submit": "job submit",
    "ls": "job ls",
    "logs": "node logs",
    "evaluate": "eval",
    "dedup": "duplicates",
    "finetune": "train",
}


class Commands(PlainGroup):
    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        meant = GUESSES.get(args[0])
        if meant and not ctx.resilient_parsing:
            ctx.fail(f"No such command {args[0]!r}. Did you mean {meant!r}?")
        return super().resolve_command(ctx, args)


# Help is plain text, since the imports for rich's formatting would triple the time of --help.
app = PlainTyper(
    cls=Commands,
    rich_markup_mode=None,
    help="Run vision models over photos, on one machine or a cluster, with exactly one row for "
    "every input. Start with `shoal run --help`.",
    context_settings={"help_option_names": ["-h", "--help"]},
)
command: Callable[..., None]
for command in (run.run, results.view, results.report, results.search, results.duplicates):
    app.command()(command)
app.command("eval")(results.evaluate)
app.command()(results.export)
app.command()(train.train)
for command in (cluster.up, cluster.down, cluster.init, cluster.top, cluster.doctor):
    app.command()(command)
for command in (
    online.serve,
    online.predict,
    worker.stats,
    simulate.simulate,
    disk.disk,
    disk.clean,
):
    app.command()(command)
app.add_typer(job.app, name="job")
app.add_typer(task.app, name="task")
app.add_typer(fed.app, name="fed")
app.add_typer(node.app, name="node")
app.add_typer(pilot.app, name="pilot")
app.add_typer(store.app, name="store")
app.add_typer(model.app, name="model")
app.add_typer(worker.app, name="worker")
app.add_typer(config.app, name="config")
app.add_typer(demo.app, name="demo")


@app.callback(invoke_without_command=True)
@global_options
def root(
    ctx: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    terminal: Terminal = ctx.obj
    if version:
        from importlib import metadata

        number = metadata.version("shoal")
        terminal.result({"version": number}, f"shoal {number}")
        raise typer.Exit
    if ctx.invoked_subcommand is None:
        if terminal.as_json:
            ctx.fail("Missing command.")
        typer.echo(ctx.get_help())
        raise typer.Exit(EXIT_USAGE)


def main() -> None:
    gc.set_threshold(20_000)  # importing makes no garbage, and would be a fifth slower
    # --json and --debug are read before parsing, since they decide how a usage error is reported.
    flags = sys.argv[1 : sys.argv.index("--")] if "--" in sys.argv else sys.argv[1:]
    terminal = Terminal(as_json="--json" in flags)
    if debug := "--debug" in flags:
        logging.basicConfig(format="%(asctime)s %(name)s %(message)s")
        logging.getLogger("shoal").setLevel(logging.DEBUG)
    # These signals act as Ctrl-C, even if a shell has started the command in the background with
    # SIGINT ignored. Under nohup, SIGHUP stays ignored.
    hangup = [signal.SIGHUP] if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN else []
    for number in (signal.SIGINT, signal.SIGTERM, *hangup):
        signal.signal(number, signal.default_int_handler)
    try:
        code = app(prog_name="shoal", standalone_mode=False, obj=terminal) or 0
    except KeyboardInterrupt:
        code = EXIT_INTERRUPTED
    except Exception as error:
        if debug:
            traceback.print_exc()
        text, code = _explain(error)
        terminal.error(text)
    if code == EXIT_INTERRUPTED:
        terminal.error(f"interrupted{terminal.after_interrupt}")
    gc.freeze()  # or Python spends a tenth of a second on garbage as it exits
    sys.exit(code)


def _explain(error: Exception) -> tuple[str, int]:
    if isinstance(error, typer.TyperException):
        command = getattr(getattr(error, "ctx", None), "command_path", "shoal")
        return f"{error.format_message()}\nSee `{command} --help`.", error.exit_code

    from shoal.client import ShoalError, UsageError
    from shoal.client.errors import describe_unexpected

    if isinstance(error, ShoalError):
        return str(error), EXIT_USAGE if isinstance(error, UsageError) else EXIT_FAILURE
    if isinstance(error, OSError):
        return str(error), EXIT_FAILURE
    return describe_unexpected(error), EXIT_FAILURE

"""The table of commands in docs/reference.md, from the commands themselves."""

from pathlib import Path

import typer

from shoal.cli.main import app

PAGE = Path(__file__).parents[2] / "docs/reference.md"
MARK = "<!-- `make reference` writes the rest. -->\n"
EVERYWHERE = "--json", "--debug", "--cluster", "--timeout"


def commands(group=None, words=()):
    for name, command in (group or typer.main.get_command(app)).commands.items():
        if hasattr(command, "commands"):
            yield from commands(command, (*words, name))
        else:
            yield " ".join((*words, name)), command


def row(name, command):
    arguments, options = [name], []
    for it in command.params:
        if not it.opts[0].startswith("-"):
            text = it.metavar or it.name.upper()
            text = text if it.required or text.startswith("--") else f"[{text}]"
            arguments.append(text + "..." * (it.nargs == -1 and "..." not in text))
        elif it.opts[0] not in EVERYWHERE:
            names = "/".join(it.opts + it.secondary_opts)
            text = names if it.is_flag else f"{names} {it.metavar}"
            (arguments if it.required else options).append(text)
    cells = (
        f"`{' '.join(arguments)}`",
        " ".join(command.help.split()),
        ", ".join(f"`{it}`" for it in options),
    )
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |\n"


def page():
    head = PAGE.read_text().partition(MARK)[0] + MARK + "\n| `shoal` | | Options |\n|---|---|---|\n"
    return head + "".join(row(*it) for it in commands())


if __name__ == "__main__":
    PAGE.write_text(page())

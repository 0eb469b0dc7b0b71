"""Generate the reference in docs/cli.md from the commands. A test checks that it is current."""

import inspect
from collections.abc import Iterator
from pathlib import Path

import click

from colibri.cli.app import cli
from colibri.cli.catalog import SECTIONS
from colibri.cli.options import add_store_options

PAGE_PATH = Path(__file__).parents[1] / "docs" / "cli.md"
MARKER = "<!-- scripts/cli_reference.py writes the rest of this page from the commands' help. -->\n"
_STORE_OPTIONS = {(o.name, o.help) for o in click.command()(add_store_options(lambda: None)).params}


def iter_contexts(parent: click.Context, name: str) -> Iterator[click.Context]:
    """Yield the context of command `name`, or of each subcommand if it is a group."""
    command = parent.command.get_command(parent, name)
    ctx = click.Context(command, parent, name)
    if isinstance(command, click.Group):
        for child in command.commands:
            yield from iter_contexts(ctx, child)
    else:
        yield ctx


def format_command(ctx: click.Context) -> str:
    command = ctx.command
    arguments = [piece for param in command.params for piece in param.get_usage_pieces(ctx)]
    options = [p for p in command.params if isinstance(p, click.Option) and not p.hidden]
    shared = [option for option in options if (option.name, option.help) in _STORE_OPTIONS]
    title = " ".join([ctx.command_path.removeprefix("colibri "), *arguments])
    parts = [f"### `{title}`", inspect.cleandoc(command.help or "").replace("\b\n", "")]
    if help_records := [option.get_help_record(ctx) for option in options if option not in shared]:
        rows = [(f"`{flags}`", meaning.replace("  [", " [")) for flags, meaning in help_records]
        table = [("Option", "Meaning"), ("---", "---"), *rows]
        parts.append("\n".join(_format_row(row) for row in table))
    if shared:
        flags = sorted(f"`{option.opts[0]}`" for option in shared)
        parts.append(f"Takes {' and '.join(flags)}.")
    parts.append("\n".join(["```sh", *command.examples, "```"]))
    return "\n\n".join(parts)


def _format_row(cells: tuple[str, str]) -> str:
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


def render_page() -> str:
    root, parts = click.Context(cli, info_name="colibri"), []
    for title, names in SECTIONS.items():
        parts += [
            f"## {title}",
            *(format_command(ctx) for n in names for ctx in iter_contexts(root, n)),
        ]
    introduction = PAGE_PATH.read_text(encoding="utf-8").partition(MARKER)[0]
    return f"{introduction}{MARKER}\n" + "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE_PATH.write_text(render_page(), encoding="utf-8", newline="\n")

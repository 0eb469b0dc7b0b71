"""The root command group: lazy loading, help, shell completion, error messages and exit status."""

import io
import os
import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import TYPE_CHECKING, Any

import click

import colibri
from colibri.cli.catalog import COMMANDS, READ_SECTION, SECTIONS
from colibri.cli.terminal import print_wrapped
from colibri.core.errors import ColibriError
from colibri.core.logs import get_logger

if TYPE_CHECKING:
    from click.shell_completion import CompletionItem

Callback = Callable[..., Any]

INTEGRITY_FAILED = "colibri.integrity_failed"
"""The key in `Context.meta` that makes the command exit 1 after it has printed its result."""
_COMPLETION_VARIABLE = "_COLIBRI_COMPLETE"

logger = get_logger("cli")


class Command(click.Command):
    """A command whose help ends with `examples`, which are never wrapped."""

    def __init__(self, *args: Any, examples: Sequence[str] = (), **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.examples = examples

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Reject a repeated single-value option; click would silently use the last value."""
        params = [] if ctx.resilient_parsing else self.make_parser(ctx).parse_args([*args])[2]
        for param in params:
            is_single = isinstance(param, click.Option) and not (param.multiple or param.is_flag)
            if is_single and params.count(param) > 1:
                ctx.fail(f"{param.opts[-1]} takes one value; run the command once for each")
        return super().parse_args(ctx, args)

    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        super().format_epilog(ctx, formatter)
        if self.examples:
            with formatter.section("Examples"):
                formatter.write("".join(f"  {example}\n" for example in self.examples))


def define_command(name: str, *examples: str, **settings: Any) -> Callable[[Callback], Command]:
    """Return a decorator that makes a Command. `name` also needs an entry in the catalog."""
    return click.command(name, cls=Command, examples=examples, **settings)


class _LazyGroup(click.Group):
    """A group that imports a command's module on first use."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        members = vars(import_module(f"colibri.cli.{COMMANDS[cmd_name][0]}")).values()
        return next(m for m in members if isinstance(m, click.Command) and m.name == cmd_name)

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if args[0] not in COMMANDS and not ctx.resilient_parsing:
            from difflib import get_close_matches

            hint = "".join(f"; did you mean {m}?" for m in get_close_matches(args[0], COMMANDS, 1))
            ctx.fail(f"Unknown command {args[0]!r:.80}{hint}")
        return super().resolve_command(ctx, args)

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list["CompletionItem"]:
        from click.shell_completion import CompletionItem

        names = [name for name in COMMANDS if name.startswith(incomplete)]
        items = [CompletionItem(name, help=COMMANDS[name][1]) for name in names]
        return items + click.Command.shell_complete(self, ctx, incomplete)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, COMMANDS))
        for title, section in SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl([(n.ljust(width), line) for n, (_, line) in section.items()])


@click.group(
    "colibri",
    cls=_LazyGroup,
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog="`colibri COMMAND --help` has examples. The store is --db after the command, else "
    "COLIBRI_DB, else the server at COLIBRI_URL, else a file in your data directory. Exit status: "
    "0 for success, 1 for a failed verification, 2 for any other error.",
)
@click.version_option(colibri.__version__, message="%(prog)s %(version)s")
def cli() -> None:
    """A flight recorder for AI agents: a tamper-evident log of what they thought and did."""


@define_command(
    "completion",
    "colibri completion bash >> ~/.bashrc",
    "colibri completion zsh >> ~/.zshrc",
    "colibri completion fish > ~/.config/fish/completions/colibri.fish",
)
@click.argument("shell", type=click.Choice(("bash", "zsh", "fish"), case_sensitive=False))
def print_completion_script(shell: str) -> None:
    """Print the script that enables tab completion of commands and options in a shell."""
    _run_completion(f"{shell}_source")


def run_command_line(argv: list[str]) -> int:
    """Run the command in `argv` and return its exit status.

    This replaces `click.Command.main`, which exits with 1 on Ctrl-C and on a broken pipe.
    """
    for stream in ("stdout", "stderr"):
        if getattr(sys, stream) is None:  # closed, as by `>&-`
            setattr(sys, stream, open(os.devnull, "w"))  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status = _invoke_command(argv)
        sys.stdout.flush()
        return status
    except (Exception, KeyboardInterrupt, BaseExceptionGroup) as raised:
        if os.environ.get("COLIBRI_TRACEBACK"):
            sys.excepthook(type(raised), raised, raised.__traceback__)
        error: BaseException = raised
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        _flush_or_discard_output()
        if isinstance(error, BrokenPipeError):
            # `colibri log | head` succeeded; an unread verification result must not.
            return 0 if argv and argv[0] in SECTIONS[READ_SECTION] else 2
        try:
            print_wrapped(_format_error(error), err=True)
        except OSError as write_error:
            logger.debug("Cannot write %r to stderr: %s", error, write_error)
        return 2


def _invoke_command(argv: list[str]) -> int:
    if instruction := os.environ.get(_COMPLETION_VARIABLE):
        return 2 * _run_completion(instruction)
    if argv[:1] == ["help"]:
        argv = [*argv[1:], "--help"]
    try:
        with cli.make_context("colibri", list(argv) or ["--help"]) as ctx:
            cli.invoke(ctx)
            return int(INTEGRITY_FAILED in ctx.meta)
    except click.exceptions.NoArgsIsHelpError as help_request:
        click.echo(help_request.format_message())
    except click.exceptions.Exit as exit_request:
        if exit_request.exit_code:
            _flush_or_discard_output()
        return exit_request.exit_code
    return 0


def _run_completion(instruction: str) -> int:
    from click.shell_completion import shell_complete

    return shell_complete(cli, {}, "colibri", _COMPLETION_VARIABLE, instruction)


def _flush_or_discard_output() -> None:
    """Flush stdout. On failure discard its buffer, or Python would retry at exit and warn."""
    try:
        sys.stdout.flush()
    except OSError as error:
        logger.debug("Discarding buffered output: %s", error)
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _format_error(error: BaseException) -> str:
    match error:
        case KeyboardInterrupt() | click.Abort():
            return "Interrupted."
        case click.NoSuchOption(option_name="--db" | "--json", ctx=click.Context(parent=None)):
            return f"Error: Put {error.option_name} after the command name."
        case click.NoSuchOption(option_name="- "):
            return "Error: Put -- before an argument that starts with a dash."
        case click.UsageError():
            path = error.ctx.command_path if error.ctx else "colibri"
            message = " ".join(error.format_message().split()).rstrip(".")
            return f"Error: {message} (see `{path} --help`)."
        case click.ClickException():
            return f"Error: {error.format_message()}"
        case ColibriError():
            return f"Error: {error}"
        case OSError(strerror=str(reason)):
            return f"Error: {reason}{f': {error.filename}' if error.filename else ''}."
    return f"Error: Unexpected exception {error!r:.300}; set COLIBRI_TRACEBACK=1 for a traceback."

"""Capture commands: `install`, `uninstall`, `doctor`, `hook` and `proxy`."""

from functools import cached_property
from typing import TYPE_CHECKING, Any

import click

from colibri.cli.app import Callback, define_command
from colibri.cli.options import add_store_options, db_option, json_option
from colibri.cli.output import print_json
from colibri.cli.terminal import Style, print_line, print_wrapped
from colibri.core.errors import ColibriError
from colibri.core.formatting import format_count

if TYPE_CHECKING:
    from colibri.api.hosts import HostList, InstallResult

_STATUS_STYLES: dict[str, Style] = {"ok": "success", "note": "warning", "problem": "error"}

_url_option = click.option(
    "--url",
    metavar="URL",
    help="A team's server, instead of the store; needs COLIBRI_TOKEN. Default: COLIBRI_URL.",
)


class _HostChoice(click.Choice[str]):
    """A host name. The choices load on first use, so that `--help` does not import the library."""

    def __init__(self) -> None:
        self.case_sensitive = False

    @cached_property
    def choices(self) -> tuple[str, ...]:  # type: ignore[override]
        from colibri.api.hosts import HOST_NAMES

        return HOST_NAMES


def _add_host_options(callback: Callback) -> Callback:
    for option in (
        json_option,
        click.option("--dry-run", is_flag=True, help="Print the diff; change nothing."),
        click.option(
            "--mcp-settings",
            type=click.Path(dir_okay=False),
            help="The host's MCP server file. Default: derived from --settings.",
        ),
        click.option(
            "--settings",
            type=click.Path(dir_okay=False),
            help="The host's settings file. Default: the user-level file.",
        ),
    ):
        option(callback)
    return callback


@define_command(
    "install",
    "colibri install",
    "colibri install claude-code",
    "colibri install vscode --settings .vscode/mcp.json --dry-run",
)
@click.argument("host", type=_HostChoice(), metavar="[HOST]", required=False)
@_add_host_options
@db_option
@_url_option
def install_host(host: str | None, as_json: bool, **options: Any) -> None:
    """Add Colibri's hooks and MCP server to a host. Without HOST, list the hosts found.

    HOST is claude-code, codex, gemini, copilot, cursor, vscode, or claude-desktop, which has no
    hooks. Other settings are preserved. Running it again updates the entries, and keeps their
    store or server unless you name another.
    """
    from colibri.api import hosts

    if host:
        result = hosts.install_host(host, **options)
        print_json(result) if as_json else _print_edits(result)
    elif options["settings"] or options["mcp_settings"]:
        raise click.UsageError("--settings and --mcp-settings require HOST")
    else:
        host_list = hosts.list_hosts()
        print_json(host_list) if as_json else _print_hosts(host_list)


@define_command("uninstall", "colibri uninstall claude-code")
@click.argument("host", type=_HostChoice(), metavar="HOST")
@_add_host_options
@click.option("--db", hidden=True, expose_value=False)
def uninstall_host(host: str, as_json: bool, **options: Any) -> None:
    """Remove Colibri's hooks and MCP server from a host.

    Other settings and the store are preserved.
    """
    from colibri.api import hosts

    result = hosts.uninstall_host(host, **options)
    print_json(result) if as_json else _print_edits(result)


def _print_hosts(host_list: "HostList") -> None:
    for status in host_list.hosts:
        if status.found or status.installed:
            state = "installed" if status.installed else f"run `colibri install {status.host}`"
            print_line(f"{status.host:<16}{status.error or state}")
    if absent_names := [s.host for s in host_list.hosts if not (s.found or s.installed)]:
        print_wrapped(f"Not found: {', '.join(absent_names)}.")


def _print_edits(result: "InstallResult") -> None:
    action = "Would change" if result.dry_run else "Changed"
    for edit in result.files:
        print_line(f"{action if edit.changed else 'Nothing to change in'} {edit.path}")
        if result.dry_run and edit.changed:
            print_line(edit.diff, multiline=True)
    for instruction in result.instructions:
        print_wrapped(instruction)


@define_command("doctor", "colibri doctor", "colibri doctor --flush")
@click.option("--flush", is_flag=True, help="First record the events in the spool.")
@click.option(
    "--all",
    "flush_all",
    is_flag=True,
    help="With --flush: include rejected events, and those for another server or token.",
)
@_url_option
@add_store_options
def diagnose_capture(
    flush: bool, flush_all: bool, url: str | None, db: str | None, as_json: bool
) -> None:
    """Check the store, SQLite, the anchor, the last capture, the spool and the hosts' settings.

    Each problem is printed with its remedy, and makes the exit status 2. With --url, the server
    and the token are checked instead of the store. Without --db or --url, it checks the
    destination in the hosts' settings.
    """
    from colibri.api.doctor import run_diagnostics

    if flush_all and not flush:
        raise click.UsageError("--all requires --flush")
    diagnosis = run_diagnostics(db, url, flush=flush, everything=flush_all)
    if as_json:
        print_json(diagnosis)
    else:
        if flush:
            print_line(f"Recorded {format_count(diagnosis.flushed_count, 'spooled event')}.")
        for check in diagnosis.checks:
            print_line(f"{check.name}: {check.status}", _STATUS_STYLES[check.status])
            for line in filter(None, (check.detail, check.remedy)):
                print_wrapped(line, indent=2)
    if failed_checks := [check.name for check in diagnosis.checks if check.status == "problem"]:
        raise ColibriError(f"Capture checks failed: {', '.join(failed_checks)}.")


@define_command("hook", "colibri hook < payload.json")
@db_option
@click.option("--anchor-dir", metavar="DIR", help="Default: COLIBRI_ANCHOR_DIR, else FILE.anchor.")
@_url_option
@click.option("--host", metavar="HOST", help="The host, where the payload does not identify it.")
@click.option("--agent", metavar="ID", help="Default: the host's name. A server uses the token's.")
def run_hook(**options: str | None) -> None:
    """Record one hook payload from standard input and, after a turn, the transcript's new lines.

    `colibri install` makes the host run this. If the store cannot be written, the events are
    spooled. The exit status is 0, or 1 on an error; never 2, which would block the agent.
    """
    from colibri.api import hosts

    raise click.exceptions.Exit(hosts.run_hook(**options))


@define_command(
    "proxy",
    "colibri proxy -- npx -y @modelcontextprotocol/server-filesystem ~/notes",
    context_settings={"allow_interspersed_args": False},
)
@db_option
@click.option(
    "--agent", "agent_id", default="proxy", metavar="ID", help="The agent_id. Default: proxy."
)
@click.option(
    "--session", "session_id", metavar="ID", help="Record into this session. Default: a new one."
)
@click.option("--task", "task_id", metavar="ID", help="The task that a new session belongs to.")
@click.argument("command", metavar="-- COMMAND...", nargs=-1, required=True)
def run_proxy(command: tuple[str, ...], agent_id: str, **options: str | None) -> None:
    """Run a stdio MCP server, and record each tool call and its result.

    Every byte is forwarded unchanged. The session is sealed when the server exits, and the exit
    status is the server's. With COLIBRI_URL and COLIBRI_TOKEN, records go to a team's server.
    """
    from colibri.api import hosts

    raise click.exceptions.Exit(hosts.run_proxy(command, agent_id=agent_id, **options))

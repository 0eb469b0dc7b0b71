"""Server commands: `serve` and `token`."""

import sys
from typing import TYPE_CHECKING, Any

import click

from colibri.cli.app import Command, define_command
from colibri.cli.options import add_store_options, db_option, offline_archives_option
from colibri.cli.output import Cell, format_time, print_json, print_table
from colibri.cli.terminal import escape_control_chars, print_line, print_wrapped
from colibri.core.formatting import format_count

if TYPE_CHECKING:
    from colibri.api.monitoring import PeriodicVerification
    from colibri.api.results import Token

_DEFAULT_OTLP_IDLE = "5m"
_DEFAULT_VERIFY_INTERVAL = "1h"
_PEM_FILE = click.Path(exists=True, dir_okay=False)

_role_option = click.option(
    "--role",
    type=click.Choice(["agent", "collaborator", "auditor", "monitor"], case_sensitive=False),
    metavar="ROLE",
    help="agent (the default) writes, and reads its own records; collaborator writes and reads "
    "everything; auditor reads everything; monitor reads /metrics.",
)
_expires_option = click.option(
    "--expires", metavar="AGE", help="Reject the token after this long: 12h, 90d, or never."
)


@define_command(
    "serve",
    "colibri serve",
    "colibri serve --tools core --retain-every 6h",
    "colibri serve --http 127.0.0.1:8750",
    "colibri serve --http 0.0.0.0:8750 --behind-proxy --allow-host example.com",
)
@click.option("--http", "address", metavar="HOST:PORT", help="Serve HTTP at /mcp, with tokens.")
@click.option("--read-only", is_flag=True, help="Open the store read-only.")
@click.option(
    "--tools",
    type=click.Choice(["all", "core"], case_sensitive=False),
    default="all",
    help="core offers only the tools that record, search and verify.",
)
@click.option("--no-mask-thoughts", is_flag=True, help="Store thoughts as given, with any secrets.")
@click.option("--retain-every", metavar="AGE", help="Run `retain` now and periodically: 6h, 1d.")
@click.option(
    "--verify-every",
    metavar="AGE",
    help="Verify the store now and periodically, or `off`. "
    f"Default: {_DEFAULT_VERIFY_INTERVAL} with --http, else off.",
)
@offline_archives_option
@click.option(
    "--tls-cert",
    type=_PEM_FILE,
    help="Serve HTTPS with this certificate chain (PEM). SIGHUP reloads it.",
)
@click.option("--tls-key", type=_PEM_FILE, help="The private key, unless --tls-cert contains it.")
@click.option("--behind-proxy", is_flag=True, help="A reverse proxy terminates TLS.")
@click.option(
    "--allow-host", "hosts", metavar="NAME", multiple=True, help="A Host header to accept."
)
@click.option(
    "--allow-origin", "origins", metavar="URL", multiple=True, help="An Origin header to accept."
)
@click.option(
    "--client-timeout",
    type=click.IntRange(1, 3600),
    metavar="SECONDS",
    help="Disconnect an HTTP client that stalls for this long. Default: 30.",
)
@click.option(
    "--otlp-idle",
    metavar="AGE",
    help="Seal the session of an OpenTelemetry trace after this long without a span. "
    f"Default: {_DEFAULT_OTLP_IDLE}.",
)
@click.option(
    "--log-level",
    type=click.Choice(["debug", "info", "warning", "error"], case_sensitive=False),
    default="warning",
    envvar="COLIBRI_LOG_LEVEL",
    metavar="LEVEL",
    help="The level of logging to standard error: debug, info, warning (the default) or error.",
)
@db_option
def run_server(
    db: str | None,
    address: str | None,
    read_only: bool,
    tools: str,
    no_mask_thoughts: bool,
    retain_every: str | None,
    verify_every: str | None,
    allow_offline_archives: bool,
    otlp_idle: str | None,
    log_level: str,
    **http_options: Any,
) -> None:
    """Run the MCP server: on standard input and output for one host, or over HTTP for a team.

    HTTP on a non-loopback address needs --tls-cert or --behind-proxy.
    """
    from colibri.core.times import parse_age

    http_options = {name: value for name, value in http_options.items() if value}
    if address is None and http_options:
        raise click.UsageError("The options for TLS, hosts, origins and clients need --http")
    if "tls_key" in http_options and "tls_cert" not in http_options:
        raise click.UsageError("--tls-key requires --tls-cert")
    interval = None if retain_every is None else parse_age("--retain-every", retain_every)
    if interval is not None and (read_only or interval.total_seconds() < 1):
        raise click.UsageError(
            f"--retain-every requires an age of 1s or more and no --read-only: {retain_every!r}"
        )
    idle_seconds = parse_age("--otlp-idle", otlp_idle or _DEFAULT_OTLP_IDLE).total_seconds()
    if idle_seconds < 1 or (otlp_idle and address is None):
        raise click.UsageError(
            f"--otlp-idle requires --http and an age of 1s or more; got {otlp_idle!r}"
        )
    if verify_every is None:
        verify_every = "off" if address is None else _DEFAULT_VERIFY_INTERVAL
    verification = _parse_verification(verify_every, allow_offline_archives)
    if address is None and sys.stdin.isatty():
        print_line("Waiting for an MCP host on standard input; Ctrl-C exits.", "dim", err=True)
    _configure_logging(log_level)

    from colibri.server.lifecycle import ServerSettings, serve_stdio

    if sys.platform == "win32":
        from asyncio import run
    else:
        from uvloop import run

    settings = ServerSettings(
        db=db,
        read_only=read_only,
        core_only=tools == "core",
        mask_thoughts=not no_mask_thoughts,
        retain_every=interval.total_seconds() if interval else None,
        verification=verification,
        otlp_idle_seconds=None if address is None else idle_seconds,
    )
    if address is None:
        run(serve_stdio(settings))
        return

    from colibri.server.http.listener import HttpSettings, serve_http

    http = HttpSettings(address=address, **http_options)
    run(serve_http(settings, http, lambda url: print_line(f"Serving MCP at {url}", err=True)))


def _parse_verification(age: str, allow_offline_archives: bool) -> "PeriodicVerification | None":
    from colibri.api.monitoring import PeriodicVerification
    from colibri.core.times import parse_age

    if age.lower() == "off":
        return None
    if (interval_seconds := parse_age("--verify-every", age).total_seconds()) < 1:
        raise click.UsageError(f"--verify-every must be `off` or an age of 1s or more; got {age!r}")
    return PeriodicVerification(interval_seconds, allow_offline_archives=allow_offline_archives)


def _configure_logging(level: str) -> None:
    import logging

    class EscapingFormatter(logging.Formatter):
        def formatMessage(self, record: logging.LogRecord) -> str:
            return escape_control_chars(super().formatMessage(record))

    handler = logging.StreamHandler()
    handler.setFormatter(EscapingFormatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
    logging.basicConfig(level=level.upper(), handlers=[handler])
    for name in ("aiosqlite", "sse_starlette"):  # their debug messages contain records' content
        logging.getLogger(name).setLevel(max(logging.INFO, logging.root.level))


@click.group("token")
def manage_tokens() -> None:
    """Create, list, update and revoke the bearer tokens of `serve --http`.

    Each change is logged, and a running server applies it immediately, also to open streams.
    """


@manage_tokens.command(
    "create",
    cls=Command,
    examples=[
        "colibri token create build-agent --expires 90d",
        "colibri token create prometheus --role monitor",
    ],
)
@click.argument("agent")
@_role_option
@click.option("--read-only", is_flag=True, help="The same as --role auditor.")
@_expires_option
@add_store_options
def create_token(
    agent: str,
    role: str | None,
    read_only: bool,
    expires: str | None,
    db: str | None,
    as_json: bool,
) -> None:
    """Print a new token that writes as AGENT or AGENT/anything. It cannot be displayed again."""
    from msgspec import to_builtins

    from colibri.api import tokens

    if read_only and role not in (None, "auditor"):
        raise click.UsageError(f"--read-only means --role auditor, so it excludes --role {role}")
    role = role or ("auditor" if read_only else "agent")
    result = tokens.create_token(db, agent, role=role, expires=expires)
    if result.signer_directory:
        message = f"This machine signs the log, with {result.signer_directory}."
        print_wrapped(message, "dim", err=True)
    if as_json:
        print_json({"token": result.secret, **to_builtins(result.token)})
    else:
        print_line(result.secret)
        expiry = f", until {format_time(until)}" if (until := result.token.expires_at) else ""
        message = f"Token {result.token.id} for {agent}, with the role {role}{expiry}."
        print_line(f"{message} Only its hash is stored, in {result.location}.", "dim", err=True)


@manage_tokens.command("list", cls=Command, examples=["colibri token list"])
@add_store_options
def list_tokens(db: str | None, as_json: bool) -> None:
    """List the tokens, without their secrets."""
    from colibri.api import tokens

    stored_tokens = tokens.list_tokens(db)
    if as_json:
        print_json({"tokens": stored_tokens})
    elif stored_tokens:
        _print_tokens(stored_tokens)
    else:
        print_wrapped("No tokens; `colibri token create AGENT` creates one.")


@manage_tokens.command(
    "update",
    cls=Command,
    examples=[
        "colibri token update 3f9a1c0be27d --role collaborator",
        "colibri token update build-agent --expires 30d",
    ],
)
@click.argument("selector")
@_role_option
@_expires_option
@add_store_options
def update_tokens(
    selector: str, role: str | None, expires: str | None, db: str | None, as_json: bool
) -> None:
    """Change the role or expiry of all tokens that match SELECTOR, as for `token revoke`."""
    from colibri.api import tokens

    updated_tokens = tokens.update_tokens(db, selector, role=role, expires=expires)
    if as_json:
        print_json({"tokens": updated_tokens})
    else:
        print_line(f"Updated {format_count(len(updated_tokens), 'token')}.")
        _print_tokens(updated_tokens)


@manage_tokens.command(
    "revoke",
    cls=Command,
    examples=["colibri token revoke 3f9a1c0be27d", "colibri token revoke build-agent"],
)
@click.argument("selector")
@add_store_options
def revoke_tokens(selector: str, db: str | None, as_json: bool) -> None:
    """Revoke all tokens that match SELECTOR: a token's id, the token itself, or an agent id."""
    from colibri.api import tokens

    revoked_tokens = tokens.revoke_tokens(db, selector)
    if as_json:
        print_json({"tokens": revoked_tokens})
    elif revoked_tokens:
        print_line(f"Revoked {format_count(len(revoked_tokens), 'token')}.")
        _print_tokens(revoked_tokens)
    else:
        print_line("Already revoked.")


def _print_tokens(tokens: list["Token"]) -> None:
    from colibri.api.tokens import get_token_state

    rows: list[list[Cell]] = [
        [
            token.id,
            token.agent_id,
            token.role,
            state if (state := get_token_state(token)) == "active" else (state, "error"),
            format_time(token.created_at),
            format_time(token.expires_at) if token.expires_at else "never",
        ]
        for token in tokens
    ]
    print_table(["id", "agent", "role", "state", "created", "expires"], rows)

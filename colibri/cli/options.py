"""Options that commands share, and running a command against the store that --db names."""

import codecs
import os
import re
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine
from functools import wraps
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import click

from colibri.cli.app import INTEGRITY_FAILED, Callback
from colibri.cli.catalog import STORE_OPTIONAL_COMMANDS
from colibri.cli.output import run_with_progress
from colibri.cli.terminal import escape_control_chars, print_wrapped
from colibri.core.errors import InvalidParams, NotFound
from colibri.core.ids import UUID_PREFIX_PATTERN

if TYPE_CHECKING:
    from colibri.api.log import Log

T = TypeVar("T")

AccessMode = Literal["read", "drain", "index", "sign", "write", "create"]
"""`sign` saves a checkpoint if the store is writable. `drain` is `read`, except that it first
records spooled events. `index` is `sign`, except that it never migrates a store. Only `create`
creates a missing store."""

THOUGHT_TYPES = ("plan", "analysis", "decision", "reflection")
ACTION_TYPES = (
    *("prompt", "message", "tool_call", "model_call"),
    *("notification", "lifecycle", "file_change"),
)
STATUSES = ("started", "ok", "error", "denied", "interrupted", "unresolved")
"""Copies of the library's values, so that `--help` does not import it."""
UNCHECKED_PATH = click.Path(readable=False)
_MAX_CHECKPOINT_BYTES = 1 << 20


def run_coroutine(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run `coroutine`. Ctrl-C cancels it, waits for its cleanup, and raises KeyboardInterrupt."""
    import asyncio
    import logging

    class WarningFormatter(logging.Formatter):
        def format(self, record: logging.LogRecord) -> str:
            return f"Warning: {escape_control_chars(record.getMessage())}"

    if logging.lastResort:
        logging.lastResort.setFormatter(WarningFormatter())
    return asyncio.run(coroutine)


def run_with_log(
    db: str | None,
    operation: Callable[["Log"], Awaitable[T]],
    mode: AccessMode = "read",
    *,
    report_spool: bool = True,
) -> T:
    """Open the store at `db` in `mode` and return the result of `operation(log)`."""
    import logging

    from colibri.api.forwarding import find_server_url
    from colibri.api.log import open_log
    from colibri.api.remote.facade import has_integrity_failure
    from colibri.api.spool import prepare_evidence
    from colibri.api.stores import describe_spool_backlog, is_store_writable, needs_migration

    if mode == "index":
        mode = "read" if needs_migration(db) else "sign"
    if needs_drain := mode == "drain" and bool(describe_spool_backlog(db)):
        mode = "sign"
    if mode == "sign":  # a command that needs a checkpoint reports a signing failure itself
        logging.getLogger("colibri").setLevel("ERROR")
    read_only = mode in ("read", "drain") or (
        mode == "sign" and not (find_server_url(db) or is_store_writable(db))
    )

    context = click.get_current_context(silent=True)

    async def run_operation() -> T:
        async with open_log(db, read_only=read_only, create=mode == "create") as log:
            if needs_drain:
                await prepare_evidence(log.runtime)
            try:
                return await operation(log)
            finally:
                if context and mode in ("read", "sign") and has_integrity_failure(log):
                    context.meta[INTEGRITY_FAILED] = True

    try:
        return run_coroutine(run_operation())
    finally:
        if report_spool:
            warn_about_spool(db)


def warn_about_spool(db: str | None) -> None:
    """Print a warning to standard error about spooled events that the output does not include."""
    from colibri.api.stores import describe_spool_backlog

    if backlog := describe_spool_backlog(db):
        print_wrapped(backlog, "warning", err=True)


def run_log_job(
    db: str | None,
    start_job: Callable[["Log"], AsyncGenerator[object, None]],
    label: str,
    result_type: type[T],
    mode: AccessMode,
    *,
    quiet: bool,
) -> T:
    """Open the store at `db`, run `start_job(log)` with a progress bar, and return its result."""
    return run_with_log(
        db, lambda log: run_with_progress(start_job(log), label, result_type, quiet=quiet), mode
    )


class _SessionIdType(click.types.StringParamType):
    """A session id, or a unique prefix of a session's UUID with at least six characters."""

    name = "id"

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> str:
        if ctx is None or ctx.resilient_parsing or not re.fullmatch(UUID_PREFIX_PATTERN, value):
            return value
        from colibri.api.queries import resolve_session_id

        db = ctx.params.get("db")  # during parsing, an omitted option may be a sentinel
        try:
            return run_with_log(
                db if isinstance(db, str) else None,
                lambda log: resolve_session_id(log, value),
                report_spool=False,
            )
        except NotFound:  # the command itself reports or creates a missing store
            return value


SESSION_ID = _SessionIdType()
"""The type of a parameter that names an existing session. The command must have --db."""


def _check_store(ctx: click.Context, param: click.Parameter, db: str | None) -> str | None:
    """Reject a server, so that a command that needs a store never falls back to the default one."""
    command = ctx.command_path.partition(" ")[2]
    if command and command not in STORE_OPTIONAL_COMMANDS and not ctx.resilient_parsing:
        from colibri.api.forwarding import require_store

        require_store(db, f"`colibri {command}`")
    return db


db_option = click.option(
    "--db",
    type=UNCHECKED_PATH,
    metavar="FILE",
    is_eager=True,  # SESSION_ID reads the store
    callback=_check_store,
    help="A file, a postgresql:// address or a server's URL. Default: COLIBRI_DB, else COLIBRI_URL,"
    " else a file in your data directory.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print only JSON.")


def add_store_options(callback: Callback) -> Callback:
    """Add the parameters `db` and `as_json`."""
    return db_option(json_option(callback))


def _resolve_project(ctx: click.Context, param: click.Parameter, path: str | None) -> str | None:
    if path is None or ctx.resilient_parsing:
        return None
    from colibri.api.stores import find_project_root

    if os.path.isdir(path := os.path.expanduser(path)):
        return find_project_root(path)
    if os.path.isabs(path):  # a deleted directory, or one on another machine
        return path
    raise click.BadParameter(f"{path!r} is not a directory; use . for the current project")


project_option = click.option(
    "--project",
    type=UNCHECKED_PATH,
    metavar="DIR",
    callback=_resolve_project,
    help="Only work in this directory's repository; . for the current one.",
)
since_option = click.option(
    "--since", metavar="WHEN", help="From this date, time (UTC) or age: 2026-04-17, 2h, today."
)
until_option = click.option("--until", metavar="WHEN", help="Up to this date, time or age.")

FILTER_OPTIONS = {
    "task_id": click.option("--task", "task_id", metavar="ID", help="Only this task."),
    "session_id": click.option(
        "--session", "session_id", type=SESSION_ID, help="Only this session and its continuations."
    ),
    "agent_id": click.option(
        "--agent", "agent_id", metavar="ID", help="Only this agent, and ID/anything."
    ),
    "tool": click.option("--tool", metavar="NAME", help="Only actions with this tool."),
    "type": click.option(
        "--type",
        type=click.Choice((*THOUGHT_TYPES, *ACTION_TYPES), case_sensitive=False),
        metavar="TYPE",
        help=f"Only this type: {', '.join((*THOUGHT_TYPES, *ACTION_TYPES))}.",
    ),
    "status": click.option(
        "--status",
        type=click.Choice(STATUSES, case_sensitive=False),
        metavar="STATUS",
        help=f"Only actions whose latest status is this: {', '.join(STATUSES)}.",
    ),
    "flagged": click.option(
        "--flagged", is_flag=True, default=None, help="Only calls that a rule flags as dangerous."
    ),
    "source": click.option("--source", metavar="NAME", help="Only this source, such as codex."),
    "model": click.option("--model", metavar="NAME", help="Only calls to this model."),
    "kind": click.option(
        "--kind",
        type=click.Choice(("thought", "action", "all"), case_sensitive=False),
        default="all",
        metavar="KIND",
        help="thought, action or all (the default).",
    ),
    "project": project_option,
    "since": since_option,
    "until": until_option,
}


def add_filter_options(callback: Callback) -> Callback:
    """Add the parameter `filters`: the keyword arguments of `Log.list_records` that were set."""

    @wraps(callback)
    def collect_filters(**params: Any) -> Any:
        filters = {key: value for key in FILTER_OPTIONS if (value := params.pop(key)) is not None}
        return callback(filters=filters, **params)

    for option in reversed(FILTER_OPTIONS.values()):
        option(collect_filters)
    return collect_filters


def _read_checkpoint(ctx: click.Context, param: click.Parameter, path: str | None) -> str | None:
    """Return the signed note in `path`, the output of `colibri checkpoint` as text or JSON."""
    if path is None or ctx.resilient_parsing:
        return None
    import msgspec

    with click.open_file(path, "rb") as file:
        data = file.read(_MAX_CHECKPOINT_BYTES + 1)
    if len(data) > _MAX_CHECKPOINT_BYTES:
        raise InvalidParams(f"{path} exceeds 1 MiB, the size limit of a checkpoint file.")
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise InvalidParams(
            f"{path} is UTF-16, which PowerShell's `>` writes, not UTF-8; convert it, and save "
            "later checkpoints with `colibri checkpoint -o FILE`."
        )
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise InvalidParams(f"{path} is not UTF-8 text; save the checkpoint as UTF-8.") from None
    if not text.lstrip().startswith("{"):
        return "\n".join(line.strip() for line in text.splitlines())  # pasting may indent lines
    schema = msgspec.defstruct("SavedCheckpoint", [("checkpoint", str)])
    try:
        return str(msgspec.structs.astuple(msgspec.json.decode(text, type=schema))[0])
    except (msgspec.DecodeError, RecursionError) as error:
        raise InvalidParams(
            f"{path} is not the output of `colibri checkpoint --json` ({error})."
        ) from None


CHECKPOINT_FILE: dict[str, Any] = {
    "type": click.Path(exists=True, dir_okay=False, allow_dash=True),
    "callback": _read_checkpoint,
}
"""Settings of an option that takes a checkpoint file and passes its signed note to the command."""

checkpoint_option = click.option(
    "--checkpoint",
    **CHECKPOINT_FILE,
    help="A trusted checkpoint: the saved output of `colibri checkpoint`, with or without --json.",
)
offline_archives_option = click.option(
    "--allow-offline-archives",
    is_flag=True,
    help="Count content whose archive is offline as unchecked, not as missing.",
)


class _PemFileType(click.Path):
    """The path of a PEM file, converted to its text."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        with open(super().convert(value, param, ctx), "rb") as file:
            data = file.read(_MAX_CHECKPOINT_BYTES + 1)
        if len(data) > _MAX_CHECKPOINT_BYTES:
            self.fail(f"{value} exceeds 1 MiB", param, ctx)
        if b"\0" in data:
            self.fail(f"{value} is UTF-16 or binary; save it as PEM text in UTF-8", param, ctx)
        return "\n".join(line.strip() for line in data.decode(errors="replace").splitlines())


TSA_ROOT_FILE: dict[str, Any] = {
    "type": _PemFileType(exists=True, dir_okay=False),
    "metavar": "PEM",
}
_WITNESS_OPTIONS = (
    click.option(
        "--witness",
        "witnesses",
        multiple=True,
        metavar="VKEY",
        help="Require the cosignature of the witness with this key. May be repeated.",
    ),
    click.option(
        "--tsa-root",
        "tsa_roots",
        multiple=True,
        **TSA_ROOT_FILE,
        help="Require a timestamp under this root certificate. May be repeated.",
    ),
    click.option(
        "--witnessed-since",
        metavar="WHEN",
        help="Require their last signatures to be this recent, which rules out an old copy.",
    ),
    click.option(
        "--max-delay", metavar="AGE", help="Require each event to be signed this soon after it."
    ),
)


def add_witness_options(callback: Callback) -> Callback:
    """Add the parameters `witnesses`, `tsa_roots`, `witnessed_since` and `max_delay`."""
    for option in reversed(_WITNESS_OPTIONS):
        option(callback)
    return callback


key_option = click.option(
    "--key", metavar="VKEY", help="A trusted verifier key, which must have signed the log."
)
identity_option = click.option(
    "--identity",
    type=UNCHECKED_PATH,
    metavar="FILE",
    help="The age or SSH private key that decrypts the file.",
)
recipients_option = click.option(
    "--encrypt-to",
    multiple=True,
    metavar="RECIPIENT",
    help="Encrypt in the age format to an age1… or SSH public key. May be repeated.",
)


def add_verification_options(callback: Callback) -> Callback:
    """Add the parameters `checkpoint`, `key`, `allow_offline_archives` and the witness options."""
    return checkpoint_option(key_option(offline_archives_option(add_witness_options(callback))))

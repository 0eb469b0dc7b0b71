"""Commands that append and read records: `record`, `log`, `search` and `show`."""

import sys
from contextlib import aclosing, suppress
from typing import TYPE_CHECKING, Any

import click

from colibri.cli.app import define_command
from colibri.cli.options import (
    SESSION_ID,
    THOUGHT_TYPES,
    add_filter_options,
    add_store_options,
    run_with_log,
)
from colibri.cli.output import (
    Cell,
    print_fields,
    print_json,
    print_json_lines,
    show_progress,
)
from colibri.cli.record_format import RecordPrinter, format_content, format_tokens
from colibri.cli.terminal import print_line
from colibri.core.errors import InvalidParams
from colibri.core.formatting import format_count, format_duration
from colibri.core.limits import MAX_PAGE_SIZE, MAX_THOUGHT_BYTES

if TYPE_CHECKING:
    from colibri.api.log import Log
    from colibri.api.results import Filters, StoredRecord
    from colibri.core.chain import ThoughtRecord

_DEFAULT_LOG_LIMIT = 50
_DEFAULT_SEARCH_LIMIT = 20


@define_command(
    "record",
    'colibri record --type plan --task fix-login --agent me "Reproduce it first"',
    "colibri record --type analysis --task fix-login --agent me < notes.md",
)
@click.argument("text", default="-", required=False)
@click.option(
    "--type",
    type=click.Choice(THOUGHT_TYPES, case_sensitive=False),
    required=True,
    metavar="TYPE",
    help=f"{', '.join(THOUGHT_TYPES)}.",
)
@click.option("--task", "task_id", required=True, metavar="ID", help="The task to append to.")
@click.option(
    "--agent",
    "agent_id",
    metavar="ID",
    help="The author. On a server it defaults to the token's name.",
)
@click.option("--session", "session_id", type=SESSION_ID, help="An open session to join.")
@click.option("--parent", metavar="ID", help="An earlier thought that this one branches from.")
@click.option("--idempotency-key", metavar="KEY", help="A retry with this key appends nothing.")
@click.option("--expected-prev-hash", metavar="HASH", help="Append only if this is the chain head.")
@add_store_options
def record_thought(
    text: str, parent: str | None, db: str | None, as_json: bool, **fields: Any
) -> None:
    """Append a thought to a task, creating the store if it does not exist.

    If TEXT is omitted or -, the content is standard input, unmodified. Ids and names can never be
    erased, so keep personal data out of them.
    """
    from colibri.api.forwarding import find_server_url

    if fields["agent_id"] is None and not find_server_url(db):
        raise click.MissingParameter(param_hint="'--agent'", param_type="option")
    content = _read_stdin() if text == "-" else text

    async def append_thought(log: "Log") -> "ThoughtRecord":
        parent_id = parent and await log.resolve_id(parent)
        return await log.record_thought(content=content, parent_id=parent_id, **fields)

    thought = run_with_log(db, append_thought, "create")
    print_json(thought) if as_json else print_line(f"Recorded {thought.id} (seq {thought.seq}).")


def _read_stdin() -> str:
    if not sys.stdin:
        raise InvalidParams("Standard input is closed; pass the thought as TEXT.")
    if sys.stdin.isatty():
        eof_keys = "Ctrl-Z and Enter" if sys.platform == "win32" else "Ctrl-D"
        print_line(f"Type the thought, then {eof_keys} on a new line.", "dim", err=True)
    data = sys.stdin.buffer.read(MAX_THOUGHT_BYTES + 1)
    if len(data) > MAX_THOUGHT_BYTES:
        raise InvalidParams("Standard input exceeds the 1 MiB thought limit; shorten or split it.")
    try:
        return data.decode()
    except UnicodeDecodeError as error:
        raise InvalidParams(
            f"Standard input is not UTF-8 text (at byte {error.start:,}); convert it to UTF-8."
        ) from None


def _uses_default_limit(limit: int | None, show_all: bool, as_json: bool) -> bool:
    """Return whether the terminal's default limit applies. Reject --all with --limit."""
    if show_all and limit is not None:
        raise click.UsageError("--all and --limit are mutually exclusive")
    return limit is None and not (show_all or as_json) and sys.stdout.isatty()


@define_command(
    "log",
    "colibri log --task fix-login",
    "colibri log --follow --project .",
    "colibri log --flagged --since today",
    "colibri log --tool Bash --status error --json",
)
@add_filter_options
@click.option(
    "-n",
    "--limit",
    type=int,
    metavar="N",
    help=f"Only the newest N. Default: {_DEFAULT_LOG_LIMIT} on a terminal, else all.",
)
@click.option("--all", "show_all", is_flag=True, help="List every record, even on a terminal.")
@click.option("--newest-first", is_flag=True, help="Reverse the order.")
@click.option("-f", "--follow", is_flag=True, help="Print new records until Ctrl-C.")
@click.option("--full", is_flag=True, help="Print the full content instead of a preview.")
@add_store_options
def list_records(
    filters: "Filters",
    limit: int | None,
    show_all: bool,
    newest_first: bool,
    follow: bool,
    full: bool,
    db: str | None,
    as_json: bool,
) -> None:
    """List thoughts and actions, oldest first.

    Each starts with its seq, a number that `show`, `prove` and `erase` accept. Times are UTC.
    A call is one row, with its latest result, its duration and its flags; without a result it is
    unresolved. With --json, each record is one line, complete and as stored.
    """
    from colibri.api.queries import build_rows, count_unread_calls
    from colibri.api.record_stream import stream_records
    from colibri.api.results import RowBuilder

    if follow and newest_first:
        raise click.UsageError("--follow and --newest-first are mutually exclusive")
    if is_default_limit := _uses_default_limit(limit, show_all, as_json):
        limit = _DEFAULT_LOG_LIMIT
    printer = RecordPrinter(full=full, is_live=follow)
    builder = RowBuilder(newest_first=newest_first)

    async def print_records(log: "Log") -> int:
        record_count = 0
        pages = stream_records(
            log,
            filters,
            last=limit,
            newest_first=newest_first,
            live=follow,
            counts_calls=not as_json,
        )
        async with aclosing(pages):
            async for records in pages:
                if as_json:
                    print_json_lines(records)
                else:
                    printer.print_rows(rows := await build_rows(log, builder, records))
                    record_count += len(rows)
        if filters.get("flagged") and (unread_count := await count_unread_calls(log, **filters)):
            calls = format_count(unread_count, "call")
            print_line(f"Not checked for flags: {calls}, erased or offline.", "warning", err=True)
        return record_count

    if follow:
        with suppress(KeyboardInterrupt):
            run_with_log(db, print_records)
    elif not (record_count := run_with_log(db, print_records)) and not as_json:
        print_line("No records." if filters == {"kind": "all"} else "No record matches.", err=True)
    elif is_default_limit and record_count == limit:
        print_line(f"Showing the newest {limit}; --all lists every record.", "dim", err=True)


@define_command(
    "search",
    "colibri search POL-358",
    "colibri search '\"connection reset\"' --tool Bash --since 7d",
    "colibri search --json -- --force",
)
@click.argument("query", nargs=-1, required=True)
@add_filter_options
@click.option(
    "-n",
    "--limit",
    type=click.IntRange(min=1),
    metavar="N",
    help=f"Only the top N. Default: {_DEFAULT_SEARCH_LIMIT} on a terminal, else all.",
)
@click.option("--all", "show_all", is_flag=True, help="List every match, even on a terminal.")
@add_store_options
def search_records(
    query: tuple[str, ...],
    filters: "Filters",
    limit: int | None,
    show_all: bool,
    db: str | None,
    as_json: bool,
) -> None:
    """Search thoughts and actions, most relevant first.

    Every term must match exactly, ignoring case and accents, and not inside a longer word. Double
    quotes make a phrase; there are no other operators. With --json, each record is one line,
    complete.
    """
    from colibri.api.results import SearchPage

    is_default_limit = _uses_default_limit(limit, show_all, as_json)
    max_hits = _DEFAULT_SEARCH_LIMIT if is_default_limit else limit or sys.maxsize

    async def print_hits(log: "Log") -> tuple[int, int, bool]:
        hit_count = unchecked_count = 0
        pages = log.search_stream(" ".join(query), limit=min(max_hits, MAX_PAGE_SIZE), **filters)
        async with aclosing(pages):
            while True:
                with show_progress("Reading the log") as update_progress:
                    while not isinstance(page := await anext(pages), SearchPage):
                        update_progress(page)
                hits = page.records[: max_hits - hit_count]
                if as_json:
                    print_json_lines(hits)
                else:
                    RecordPrinter().print_hits(hits)
                hit_count += len(hits)
                unchecked_count += page.unchecked_count
                if hit_count >= max_hits or not page.next_cursor:
                    return hit_count, unchecked_count, bool(page.next_cursor)

    hit_count, unchecked_count, has_more = run_with_log(db, print_hits, "index")
    if unchecked_count:
        print_line(
            f"Warning: {format_count(unchecked_count, 'record')} may match, but the content is "
            "unavailable or altered; restore the archive, or run `colibri verify`.",
            "warning",
            err=True,
        )
    if not hit_count and not as_json:
        print_line("No record matches.", err=True)
    elif is_default_limit and has_more:
        print_line(f"Showing the top {max_hits}; --all lists every match.", "dim", err=True)


@define_command("show", "colibri show 42", "colibri show 42 --json")
@click.argument("id")
@add_store_options
def show_record(id: str, db: str | None, as_json: bool) -> None:
    """Print one thought or action in full, and verify it against the log.

    ID is the record's id, a unique prefix of it, or its seq.
    """
    from colibri.api.queries import mark_if_unresolved

    async def load_record(log: "Log") -> "StoredRecord":
        record = await log.get_record(await log.resolve_id(id), include_altered=True)
        if not as_json:
            await mark_if_unresolved(log, record)
        return record

    record = run_with_log(db, load_record)
    print_json(record) if as_json else _print_record(record)


def _print_record(record: "StoredRecord") -> None:
    verified: Cell = ("NO: run `colibri verify`", "error")
    if record.verified and record.content_available:
        verified = ("yes", "success")
    elif record.verified:
        verified = ("yes, without its content", "warning")
    elif record.content_state == "altered":
        verified = ("NO: this is not what was recorded; run `colibri verify`", "error")
    elif record.content_state == "archived" and not record.content_available:
        verified = ("NO: its archive is unavailable", "error")
    caution: Cell = ("never checked before its import", "warning") if record.never_checked else None
    print_fields(
        {
            record.kind: record.id,
            "seq": str(record.seq),
            "time": record.timestamp,
            "occurred": record.occurred_at,
            "type": record.type or record.action_type,
            "tool": record.tool,
            "status": record.status,
            "corrected": f"by seq {record.corrected_by}" if record.corrected_by else None,
            "duration": None if record.duration_ms is None else format_duration(record.duration_ms),
            "model": record.model,
            "tokens": format_tokens(record) or None,
            "call": record.call_id,
            "parent call": record.parent_call_id,
            "source": record.source,
            "agent": record.agent_id,
            "task": record.task_id,
            "session": record.session_id and f"{record.session_id}, step {record.step_index}",
            "parent": record.parent_id,
            "imported": record.imported_at,
            "caution": caution,
            "hash": record.hash or record.action_hash,
            "previous": record.prev_hash,
            "content": f"{record.content_state}, in the {record.zone} zone",
            "verified": verified,
        }
    )
    print_line()
    print_line(format_content(record).removesuffix("\n"), multiline=True)

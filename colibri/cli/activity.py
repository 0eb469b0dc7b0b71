"""Commands that aggregate agents' activity: `summary` and `usage`."""

from datetime import datetime
from typing import TYPE_CHECKING, Any

import click

from colibri.cli.app import Callback, define_command
from colibri.cli.options import FILTER_OPTIONS, add_store_options, run_with_log, until_option
from colibri.cli.output import Cell, format_time, print_fields, print_json, print_table
from colibri.cli.record_format import format_tokens
from colibri.cli.terminal import print_line, print_wrapped
from colibri.core.formatting import format_cost, format_count

if TYPE_CHECKING:
    from colibri.api.results import ConversationSummary, Usage

_MAX_LISTED_ITEMS = 10


def _add_scope_options(callback: Callback) -> Callback:
    since_option = click.option(
        "--since", metavar="WHEN", help="From this local date, time or age: today, 2026-04-17, 7d."
    )
    options = [FILTER_OPTIONS[name] for name in ("session_id", "project", "agent_id", "source")]
    for option in reversed([since_option, until_option, *options]):
        callback = option(callback)
    return callback


@define_command(
    "summary",
    "colibri summary --since today",
    "colibri summary --project . --since 7d",
    "colibri summary --session 0b6f1c52 --json",
)
@_add_scope_options
@click.option(
    "-n", "--limit", type=int, metavar="N", help="At most N. Default: 20, or all with --since."
)
@add_store_options
def show_summary(db: str | None, as_json: bool, **query: Any) -> None:
    """Summarise each session, the most recent first.

    A session includes those that continue it. With --since or --until, only what happened in that
    period is counted. Times are local.
    """
    summary = run_with_log(db, lambda log: log.summary(**query))
    if as_json:
        print_json(summary)
        return
    for index, conversation in enumerate(summary.sessions):
        if index:
            print_line()
        _print_conversation(conversation, None if query["session_id"] else _MAX_LISTED_ITEMS)
    if not summary.sessions:
        print_line("No session matches." if any(query.values()) else "No sessions.", err=True)
    if summary.more:
        print_line("There are older sessions; use --since or --limit.", "dim", err=True)


def _print_conversation(summary: "ConversationSummary", max_items: int | None) -> None:
    def list_items(label: str, cells: list[Cell]) -> list[tuple[str, Cell]]:
        if max_items and len(cells) > max_items:
            rest = f"and {len(cells) - max_items:,} more; --session lists all"
            cells = [*cells[:max_items], (rest, "dim")]
        return [("" if index else label, cell) for index, cell in enumerate(cells)]

    print_wrapped(summary.title or "(no title)", "bold")
    started_at, ended_at = map(_format_local_time, (summary.started_at, summary.ended_at))
    counts = [
        format_count(summary.prompt_count, "prompt"),
        format_count(summary.call_count, "call"),
    ]
    problems = {
        "failed": summary.error_count,
        "denied": summary.denied_count,
        "unfinished": summary.unfinished_count,
    }
    counts += [f"{count:,} {label}" for label, count in problems.items() if count]
    flags: list[Cell] = [
        (f"{flag.rule}: {flag.detail} ({flag.status}, seq {flag.seq})", "error")
        for flag in summary.flags
    ]
    unread = f"{format_count(summary.unread_count, 'action')} erased, offline or altered"
    tokens = format_tokens(summary.usage)
    fields: list[tuple[str, Cell]] = [
        ("Session", summary.session_id),
        ("Agent", summary.agent_id),
        ("Project", summary.project),
        ("Time", f"{started_at} to {ended_at.removeprefix(started_at[:11])}"),
        ("Activity", ", ".join(counts)),
        *list_items("Files", [*summary.files]),
        *list_items("Commits", [*summary.commits]),
        *list_items("Flags", flags),
        (
            "Not read",
            (f"{unread}; files, commits and flags may be missing", "warning")
            if summary.unread_count
            else None,
        ),
        ("Tokens", tokens or None),
        ("Cost", _format_usage_cost(summary.usage) if tokens else None),
        ("Verified", None if summary.verified else ("NO: run `colibri verify`", "error")),
    ]
    print_fields([(f"  {label}", cell) for label, cell in fields])


def _format_local_time(timestamp: str) -> str:
    try:
        return f"{datetime.fromisoformat(timestamp).astimezone():%Y-%m-%d %H:%M}"
    except (ValueError, OverflowError, OSError):  # an imported thought can have any timestamp
        return format_time(timestamp)


def _format_usage_cost(usage: "Usage") -> str:
    return format_cost(usage.cost_usd, is_partial=usage.cost_is_partial)


@define_command(
    "usage",
    "colibri usage --since 30d",
    "colibri usage --by model --project .",
    "colibri usage --by session --since today --json",
)
@click.option(
    "--by",
    type=click.Choice(("day", "model", "project", "session", "agent"), case_sensitive=False),
    default="day",
    metavar="GROUP",
    help="day (the default), model, project, session or agent.",
)
@_add_scope_options
@FILTER_OPTIONS["model"]
@add_store_options
def show_usage(db: str | None, as_json: bool, **query: Any) -> None:
    """Show tokens and their cost at list prices, in US dollars.

    Days are local. The cost of a model with no known price is unknown, and a total that omits one
    is a lower bound. Erasure changes no total.
    """
    report = run_with_log(db, lambda log: log.usage(**query), "index")
    if as_json:
        print_json(report)
        return
    if not report.verified:
        print_line("NOT VERIFIED: these totals may be wrong; run `colibri verify`.", "error")
    if not report.rows:
        print_line("No token usage is recorded for this selection.", err=True)
        return
    labeled: list[tuple[Cell, Usage]] = [(row.key or ("(none)", "dim"), row) for row in report.rows]
    rows = [
        [
            *(label, usage.input_tokens, usage.output_tokens),
            *(usage.cache_read_tokens, usage.cache_write_tokens, _format_usage_cost(usage)),
        ]
        for label, usage in [*labeled, (("Total", "bold"), report.total)]
    ]
    print_table((report.by, "input", "output", "cache read", "cache write", "cost"), rows)
    if models := report.total.unpriced_models:
        print_wrapped(f"No price is known for: {', '.join(models)}.", "warning", err=True)

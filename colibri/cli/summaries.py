"""Commands that summarise a store: `tasks`, `sessions` and `status`."""

from typing import Any

import click

from colibri.cli.app import Callback, define_command
from colibri.cli.findings import print_witnesses
from colibri.cli.options import add_store_options, project_option, run_with_log
from colibri.cli.output import (
    Cell,
    format_size,
    format_time,
    print_fields,
    print_json,
    print_table,
)
from colibri.cli.terminal import print_line, print_wrapped
from colibri.core.errors import ColibriError, StorageError
from colibri.core.formatting import format_count


def _mark_title(title: Cell, verified: bool) -> Cell:
    """Prefix an unverified `title` with NOT VERIFIED, so that truncation cannot remove it."""
    if verified:
        return title
    return f"NOT VERIFIED {title}" if isinstance(title, str) else "NOT VERIFIED", "error"


def _add_page_options(callback: Callback) -> Callback:
    limit_option = click.option(
        "-n", "--limit", type=int, default=50, metavar="N", help="The page size. Default: 50."
    )
    cursor_option = click.option("--cursor", metavar="CURSOR", help="Continue a previous listing.")
    return project_option(limit_option(cursor_option(callback)))


def _print_next_cursor(cursor: str | None) -> None:
    if cursor:
        print_line(f"For the next page, add --cursor {cursor}", "dim", err=True)


@define_command("tasks", "colibri tasks", "colibri tasks --project . --json")
@_add_page_options
@add_store_options
def list_tasks(db: str | None, as_json: bool, **query: Any) -> None:
    """List tasks, the most recently written first."""
    page, project = run_with_log(db, lambda log: log.list_tasks(**query)), query["project"]
    if as_json:
        print_json(page)
    elif not page.tasks:
        print_line("No tasks." if project is None else f"No tasks in {project}.", err=True)
    else:
        rows = [
            (
                *(t.task_id, t.length, format_time(t.updated_at)),
                *(t.last_agent_id, str(t.last_seq), _mark_title(t.title, t.verified)),
            )
            for t in page.tasks
        ]
        headers = ("task", "thoughts", "updated (UTC)", "by", "seq", "title")
        print_table(headers, rows, truncated_column="title")
        _print_next_cursor(page.next_cursor)


@define_command("sessions", "colibri sessions", "colibri sessions --project . --limit 5")
@_add_page_options
@add_store_options
def list_sessions(db: str | None, as_json: bool, **query: Any) -> None:
    """List sessions, the most recently written first."""
    page = run_with_log(db, lambda log: log.list_sessions(**query))
    if as_json:
        print_json(page)
    elif not page.sessions:
        print_line("No sessions.")
    else:
        rows: list[list[Cell]] = [
            [
                session.session_id,
                session.action_count,
                ("sealed", "success") if session.sealed else ("open", "warning"),
                format_time(session.updated_at)[:16],
                _mark_title(session.title or ("(missing)", "dim"), session.verified),
            ]
            for session in page.sessions
        ]
        headers = ("session", "members", "state", "updated (UTC)", "title")
        print_table(headers, rows, truncated_column="title")
        _print_next_cursor(page.next_cursor)


@define_command("status", "colibri status", "colibri status --db trail.db --json")
@add_store_options
def show_status(db: str | None, as_json: bool) -> None:
    """Summarise the store: its counts, its last checkpoint, and problems visible without a scan.

    It reads no records. `colibri verify` checks all of them.
    """
    from colibri.api.forwarding import find_server_url

    try:
        health = run_with_log(db, lambda log: log.health(), report_spool=False)
    except ColibriError as error:
        from colibri.api.stores import describe_spool_backlog
        from colibri.api.verification import find_missing_database

        finding, backlog = find_missing_database(db), describe_spool_backlog(db)
        if finding or backlog:
            cause = finding.message if finding else error
            raise StorageError(f"{cause} {backlog or ''}".rstrip()) from error
        raise
    if as_json:
        print_json(health)
        return
    coverage: Cell = ("none", "error")
    if checkpoint := health.last_checkpoint:
        coverage = f"covers {format_count(checkpoint.size, 'event')}"
    sessions = format_count(health.session_count, "session")
    print_fields(
        {
            "status": (health.status, "error" if health.problems else "success"),
            "store": find_server_url(db) or health.path,
            "database": f"{health.database}, {format_size(health.size_bytes)}",
            "events": health.event_count,
            "thoughts": f"{health.thought_count:,} in {format_count(health.task_count, 'task')}",
            "actions": f"{health.action_count:,} in {sessions}",
            "zones": _format_counts(health.zones),
            "content": _format_counts(health.content_states),
            "holds": health.hold_count or None,
            "checkpoint": coverage,
            "key": checkpoint.verifier_key if checkpoint else None,
        }
    )
    if health.witnesses:
        print_line()
        print_witnesses(health.witnesses)
    for problem in health.problems:
        print_line()
        print_wrapped(problem, "warning")


def _format_counts(counts: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in counts.items())

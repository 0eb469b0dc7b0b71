"""Retention commands: `retain`, `erase`, `hold` and `release`."""

from typing import TYPE_CHECKING, Any

import click

from colibri.cli.app import Callback, define_command
from colibri.cli.options import SESSION_ID, add_store_options, run_log_job, run_with_log
from colibri.cli.output import (
    format_preview,
    format_size,
    format_time,
    print_fields,
    print_json,
    print_table,
    run_with_progress,
)
from colibri.cli.terminal import is_terminal, print_line, print_wrapped
from colibri.core.formatting import format_count

if TYPE_CHECKING:
    from colibri.api.log import Log
    from colibri.api.results import MatchContext, Receipt, RetainReport

_MAX_PRINTED_IDS = 20

_dry_run_option = click.option("--dry-run", is_flag=True, help="Report the result; change nothing.")
_yes_option = click.option("--yes", is_flag=True, help="Confirm the permanent deletion of content.")
_reason_option = click.option("--reason", metavar="TEXT", help="The reason, stored in the log.")


def _add_scope_options(callback: Callback) -> Callback:
    task_option = click.option("--task", "task_id", metavar="ID", help="All of this task.")
    session_option = click.option(
        "--session",
        "session_id",
        type=SESSION_ID,
        metavar="ID",
        help="This session and its continuations.",
    )
    return task_option(session_option(callback))


def _require_reason(reason: str | None) -> str:
    if reason is None:
        raise click.UsageError("--reason is required; it is stored in the log")
    return reason


def _require_confirmation(yes: bool) -> None:
    if not yes:
        raise click.UsageError(
            "This permanently deletes content; preview with --dry-run, then confirm with --yes"
        )


def _print_warnings(warnings: list[str]) -> None:
    for warning in warnings:
        print_wrapped(f"Warning: {warning}", "warning", err=True)


@define_command(
    "retain",
    "colibri retain --dry-run",
    "colibri retain --older-than 90d",
    "colibri retain --discard --older-than 2y --yes",
)
@_dry_run_option
@click.option("--older-than", metavar="AGE", help="Also archive records this old: 90d, 1y.")
@click.option("--discard", is_flag=True, help="Erase what would be archived, unless it is held.")
@click.option(
    "--min-age",
    metavar="AGE",
    help="The minimum age for --discard. Default: --older-than if set, else 183d.",
)
@_reason_option
@_yes_option
@add_store_options
def apply_retention(yes: bool, db: str | None, as_json: bool, **policy: Any) -> None:
    """Compress warm content, move cold content to archive files, and shrink the database.

    Nothing is erased without --discard. Writers can continue while it runs.
    """
    from colibri.api.results import RetainReport

    if policy["discard"] and not policy["dry_run"]:
        _require_confirmation(yes)
    arguments = {name: value for name, value in policy.items() if value is not None}
    report = run_log_job(
        db,
        lambda log: log.retain_stream(**arguments),
        "Retaining",
        RetainReport,
        "read" if policy["dry_run"] else "write",
        quiet=as_json,
    )
    print_json(report) if as_json else _print_retain_report(report)


def _print_retain_report(report: "RetainReport") -> None:
    if report.dry_run:
        print_line("Dry run: nothing was changed. Expected result:", "bold")
    archived = format_count(report.archived_count, "record")
    if report.archived_count:
        archived += f", in {format_size(report.archive_bytes)} of archive files"
    discarded = None
    if report.discard_until:
        records = format_count(report.discarded_count, "record")
        discarded = f"{records}, none newer than {format_time(report.discard_until)} UTC"
    size_after = ("about " if report.dry_run else "") + format_size(report.size_after)
    print_fields(
        {
            "compressed": format_count(report.compressed_count, "record"),
            "archived": archived,
            "discarded": discarded,
            "held": format_count(report.held_count, "record") if report.held_count else None,
            "freed": f"{format_size(max(report.freed_bytes, 0))} of content",
            "database": f"{format_size(report.size_before)} before, {size_after} after",
        }
    )
    if report.size_before - report.size_after < report.freed_bytes / 2:
        print_wrapped(
            "The database shrinks by whole pages, and new events or search index entries may "
            "offset the reduction.",
            "dim",
        )
    _print_warnings(report.warnings)


@define_command(
    "erase",
    "colibri erase --matching ada@example.com --dry-run",
    'colibri erase 1042 --reason "pasted a password" --yes',
    'colibri erase --task t1 --reason "request 17" --yes --json',
)
@click.argument("ids", nargs=-1, metavar="[ID]...")
@_add_scope_options
@click.option("--matching", metavar="TEXT", help="All content that has this text as a whole token.")
@click.option("--ignore-case", is_flag=True, help="Make --matching case-insensitive.")
@click.option("--substring", is_flag=True, help="Make --matching match inside longer tokens too.")
@_reason_option
@_dry_run_option
@_yes_option
@add_store_options
def erase_content(
    ids: tuple[str, ...],
    reason: str | None,
    dry_run: bool,
    yes: bool,
    db: str | None,
    as_json: bool,
    **target: Any,
) -> None:
    """Permanently delete the content of records, by id, task, session or matching text.

    An ID is a record's id, a unique prefix of it, or its seq. Chains and proofs still verify. It
    succeeds only after the bytes are removed; if it reports remaining bytes, run it again. With
    --json, the receipt includes inclusion proofs of the erasure, which `colibri verify-bundle`
    checks.
    """
    from colibri.api.results import Receipt

    if not dry_run:
        _require_reason(reason)
        _require_confirmation(yes)

    async def run_erasure(log: "Log") -> Receipt:
        record_ids = [await log.resolve_id(id) for id in ids]
        job = log.erase_stream(record_ids, reason=reason or "", dry_run=dry_run, **target)
        return await run_with_progress(job, "Erasing", Receipt, quiet=as_json)

    receipt = run_with_log(db, run_erasure, "read" if dry_run else "write")
    print_json(receipt) if as_json else _print_receipt(receipt)


def _print_receipt(receipt: "Receipt") -> None:
    content = f"the content of {format_count(receipt.erased_count, 'event')}"
    if receipt.dry_run:
        print_line(f"Dry run: this would erase {content}.", "bold")
    elif receipt.erased_count:
        print_line(f"Erased {content}. The bytes are removed from the store.", "success")
    elif receipt.near_match_count:
        print_line("Nothing was erased: the text occurs only inside longer tokens.", "warning")
    elif receipt.other_case_count:
        print_line("Nothing was erased: the text occurs only in a different case.", "warning")
    else:
        print_line("The target has no remaining content in the log.", "bold")
    if receipt.matches:
        _print_matches(receipt.matches, receipt.erased_count)
    else:
        _print_ids(receipt)
    if receipt.near_matches:
        print_line("Near matches, which would remain:", "bold")
        _print_matches(receipt.near_matches, receipt.near_match_count + receipt.other_case_count)
    seqs = ", ".join(map(str, receipt.events[:_MAX_PRINTED_IDS]))
    print_fields(
        {
            "erased earlier": receipt.already_erased_count or None,
            "in the spool": receipt.spooled_count or None,
            "held": receipt.held_count or None,
            "not searched": receipt.unsearched_count or None,
            "logged at seq": seqs + (", …" if receipt.events[_MAX_PRINTED_IDS:] else "") or None,
        }
    )
    _print_warnings(receipt.warnings)
    if not receipt.dry_run:
        print_wrapped(receipt.note, "dim")


def _print_ids(receipt: "Receipt") -> None:
    ids = receipt.ids[:_MAX_PRINTED_IDS] if is_terminal() else receipt.ids
    for id in ids:
        print_line(f"  {id}")
    if omitted_count := receipt.erased_count - len(ids):
        remainder = f"and {omitted_count:,} more" if ids else "(intents or reasons, not records)"
        print_line(f"  {remainder}", "dim")


def _print_matches(matches: list["MatchContext"], total_count: int) -> None:
    matches = matches[:_MAX_PRINTED_IDS] if is_terminal() else matches
    for match in matches:
        print_line(f"  {match.id or f'event {match.seq}'}  {' '.join(match.context.split())}")
    if omitted_count := total_count - len(matches):
        print_line(f"  and {omitted_count:,} more", "dim")


@define_command("hold", 'colibri hold --task t1 --reason "audit 2027"', "colibri hold --list")
@_add_scope_options
@_reason_option
@click.option("--list", "list_only", is_flag=True, help="List the active holds.")
@add_store_options
def add_hold(
    reason: str | None, list_only: bool, db: str | None, as_json: bool, **scope: str | None
) -> None:
    """Protect a task or a session from `erase` and `retain --discard` until it is released.

    Its content is still compressed and archived.
    """
    from colibri.api.queries import format_hold_scope

    if not list_only:
        text = _require_reason(reason)
        hold = run_with_log(db, lambda log: log.hold(reason=text, **scope), "write")
        message = f"Holding {format_hold_scope(hold)}."
        return print_json(hold) if as_json else print_line(message, "success")
    if any(value is not None for value in (reason, *scope.values())):
        raise click.UsageError("--list cannot be combined with --task, --session or --reason")
    holds = run_with_log(db, lambda log: log.list_holds())
    if as_json:
        return print_json({"holds": holds})
    if not holds:
        return print_line("No active holds.")
    rows = [
        (str(h.seq), format_time(h.timestamp), format_hold_scope(h), format_preview(h.reason))
        for h in holds
    ]
    return print_table(("seq", "since", "on", "reason"), rows, truncated_column="reason")


@define_command("release", 'colibri release --task t1 --reason "audit closed"')
@_add_scope_options
@_reason_option
@add_store_options
def release_holds(reason: str | None, db: str | None, as_json: bool, **scope: str | None) -> None:
    """Release every hold on a task or a session."""
    from colibri.api.queries import format_hold_scope

    text = _require_reason(reason)
    event = run_with_log(db, lambda log: log.release(reason=text, **scope), "write")
    message = f"Released {format_hold_scope(event)}."
    print_json(event) if as_json else print_line(message, "success")

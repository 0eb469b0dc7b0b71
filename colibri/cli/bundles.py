"""Commands that copy records out: `export` and `verify-bundle`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import click

from colibri.cli.app import define_command
from colibri.cli.findings import exit_if_invalid, print_findings, print_notices, print_witnessing
from colibri.cli.options import (
    CHECKPOINT_FILE,
    SESSION_ID,
    UNCHECKED_PATH,
    add_store_options,
    add_witness_options,
    checkpoint_option,
    identity_option,
    json_option,
    recipients_option,
    run_coroutine,
    run_with_log,
    since_option,
    until_option,
)
from colibri.cli.output import (
    Cell,
    format_size,
    format_time,
    print_fields,
    print_json,
    print_table,
    run_with_progress,
)
from colibri.cli.terminal import print_line, print_wrapped
from colibri.core.formatting import format_count

if TYPE_CHECKING:
    from colibri.api.log import Log
    from colibri.api.results import BundleReport, BundleScope, Counts

_MAX_PRINTED_ROWS = 20
_EXTENT_CELLS: dict[bool, Cell] = {True: ("complete", "success"), False: ("partial", "warning")}


@define_command(
    "export",
    "colibri export --task fix-login -o fix-login.jsonl",
    "colibri export --session release-7 --no-content -o release.jsonl",
    "colibri export --since-checkpoint audit.checkpoint -o everything.jsonl",
)
@click.option("--task", "tasks", multiple=True, metavar="ID", help="A task. May be repeated.")
@click.option(
    "--session",
    "sessions",
    type=SESSION_ID,
    multiple=True,
    metavar="ID",
    help="A session and its continuations. May be repeated.",
)
@since_option
@until_option
@click.option("--no-content", is_flag=True, help="Omit all content, but keep its hashes.")
@click.option(
    "--withhold", multiple=True, metavar="ID", help="Omit a record's content. May be repeated."
)
@click.option(
    "--since-checkpoint",
    **CHECKPOINT_FILE,
    help="The auditor's checkpoint: adds a consistency proof that the log extends it.",
)
@click.option(
    "-o", "--output", type=UNCHECKED_PATH, required=True, metavar="FILE", help="The bundle."
)
@recipients_option
@add_store_options
def export_bundle(
    output: str, withhold: tuple[str, ...], db: str | None, as_json: bool, **scope: Any
) -> None:
    """Write a signed bundle that a third party can verify with only the verifier key.

    Without --task, --session, --since or --until it contains the whole store, and
    `colibri import` can create a store from it.
    """
    from colibri.api.results import Exported

    if output == "-":
        raise click.UsageError("--output must be a file path, not standard output")

    async def run_export(log: "Log") -> Exported:
        withheld_ids = [await log.resolve_id(id) for id in withhold]
        job = log.export_stream(output, withhold=withheld_ids, **scope)
        return await run_with_progress(job, "Exporting", Exported, quiet=as_json)

    result = run_with_log(db, run_export, "sign")
    if as_json:
        print_json(result)
        return
    print_line(f"Wrote {output} ({format_size(result.size_in_bytes)}).", "success")
    print_fields({**_describe_contents(result, result.scope), "key": result.verifier_key})
    if result.message:
        print_wrapped(result.message, "warning")
    print_wrapped("Send the auditor this key through a separate channel from the bundle.", "dim")


@define_command(
    "verify-bundle",
    'colibri verify-bundle fix-login.jsonl --key "$KEY"',
    'colibri verify-bundle proof.json --key "$KEY" --json',
)
@click.argument("file", type=UNCHECKED_PATH)
@click.option(
    "--key",
    required=True,
    metavar="VKEY",
    help="The log's verifier key, from its owner. A key inside FILE is not trusted.",
)
@checkpoint_option
@identity_option
@add_witness_options
@json_option
def verify_bundle(file: str, as_json: bool, **options: Any) -> None:
    """Verify a bundle, or a saved result of `prove`, `erase`, log_proof or merkle_attest.

    It needs no store. The exit status is 1 if verification fails.
    """
    from colibri.api.evidence import verify_bundle_stream
    from colibri.api.results import BundleReport

    job = verify_bundle_stream(file, **options)
    report = run_coroutine(run_with_progress(job, "Verifying", BundleReport, quiet=as_json))
    with exit_if_invalid(report.valid):
        print_json(report) if as_json else _print_bundle_report(report)


def _describe_contents(counts: "Counts", scope: "BundleScope") -> dict[str, Cell]:
    names = [f"task {name}" for name in scope.tasks] + [f"session {s}" for s in scope.sessions]
    withheld = "all" if scope.no_content else ", ".join(scope.withheld)
    thoughts = format_count(counts.record_count, "thought")
    actions = format_count(counts.action_count, "action")
    return {
        "scope": "the whole store"
        if scope.is_whole_store
        else ", ".join(names) or "every task and session",
        "since": scope.since,
        "until": scope.until,
        "contains": f"{thoughts} and {actions}, in {format_count(counts.event_count, 'event')}",
        "content erased": counts.erased_count or None,
        "content withheld": (withheld, "warning") if withheld else None,
    }


def _print_bundle_report(report: "BundleReport") -> None:
    if not report.valid:
        findings = format_count(report.finding_count, "finding")
        print_line(f"Invalid {report.kind}: {findings}.", "error")
        print_witnessing(report)
        print_findings(report.findings, report.finding_count)
        return
    print_line(f"Valid {report.kind}.", "success")
    erasure = extended_checkpoint = None
    if report.kind == "receipt":
        records = format_count(report.erased_count, "record")
        erasure = f"the erasure of {records}, logged in {format_count(report.event_count, 'event')}"
    if report.extends_size is not None:
        extended_checkpoint = f"your checkpoint of {format_count(report.extends_size, 'event')}"
    print_fields(
        {
            **(_describe_contents(report, report.scope) if report.scope else {}),
            "never checked": report.never_checked_count or None,
            "entry": report.entry,
            "proves": erasure,
            "log": f"{report.origin}, at {format_count(report.size or 0, 'event')}",
            "root": report.root_hash,
            "extends": extended_checkpoint,
            "exported": report.created_at and f"{format_time(report.created_at)} UTC",
        }
    )
    print_witnessing(report)
    intervals: list[list[Cell]] = [
        [
            f"{interval.first_seq} to {interval.last_seq}",
            format_time(interval.not_before) if interval.not_before else "unknown",
            format_time(interval.not_after or ""),
        ]
        for interval in report.intervals
    ]
    _print_first_rows(
        ["event range", "logged after", "and before (UTC)"], intervals, len(intervals)
    )
    tasks: list[list[Cell]] = [
        [task.task_id, task.record_count, _EXTENT_CELLS[task.complete]] for task in report.tasks
    ]
    _print_first_rows(["task", "thoughts", "extent"], tasks, report.task_count)
    sessions: list[list[Cell]] = [
        [s.session_id, s.action_count, _EXTENT_CELLS[s.complete], "yes" if s.root_hash else "no"]
        for s in report.sessions
    ]
    _print_first_rows(["session", "members", "extent", "seal"], sessions, report.session_count)
    print_notices(report.notices)


def _print_first_rows(headers: list[str], rows: list[list[Cell]], total_count: int) -> None:
    if rows:
        print_line()
        print_table(headers, rows[:_MAX_PRINTED_ROWS])
    if (omitted_count := total_count - _MAX_PRINTED_ROWS) > 0:
        print_line(f"And {format_count(omitted_count, f'more {headers[0]}')}.", "dim")


@contextmanager
def report_verification_failure(as_json: bool) -> Iterator[None]:
    """Print the findings of a NotVerified raised in the block, and exit with status 1."""
    from colibri.api.results import NotVerified

    try:
        yield
    except NotVerified as error:
        with exit_if_invalid(False):
            count = error.finding_count
            if as_json:
                print_json({"valid": False, "finding_count": count, "findings": error.findings})
            else:
                print_wrapped(error.args[0], "error")
                print_findings(error.findings, count)

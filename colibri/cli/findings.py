"""Output of verification results: reports, findings, notices and the exit status."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING

import click

from colibri.cli.app import logger
from colibri.cli.output import format_time
from colibri.cli.terminal import print_line, print_wrapped
from colibri.core.formatting import format_count

if TYPE_CHECKING:
    from colibri.api.results import BundleReport, WitnessStatus
    from colibri.core.findings import Finding, Notice, Report

_MAX_PRINTED_GROUPS = 20
_MAX_UNGROUPED_FINDINGS = 3


@contextmanager
def exit_if_invalid(valid: bool) -> Iterator[None]:
    """Exit with status 1 after the block unless `valid`, even if printing hits a broken pipe."""
    try:
        yield
    except BrokenPipeError:
        if valid:
            raise
        logger.debug("stdout was closed before the findings were printed.")
    if not valid:
        raise click.exceptions.Exit(1)


def print_report(report: "Report") -> None:
    thoughts = format_count(report.record_count, "thought")
    scope = f"{format_count(report.event_count, 'event')}, with {thoughts}"
    if report.task_id is not None:
        scope = f"task {report.task_id!r}, with {thoughts} and any actions"
    if report.valid:
        print_wrapped(f"Valid: {scope}.", "success")
        extent = "all" if report.anchored_size == report.event_count else "only the first"
        events = format_count(report.anchored_size, "event")
        print_wrapped(f"A signed checkpoint covers {extent} {events}.")
    else:
        findings = format_count(report.finding_count, "finding")
        print_wrapped(f"INVALID: {findings} in {scope}.", "error")
        if report.broken_count:
            print_wrapped(f"Corrupt or missing: {format_count(report.broken_count, 'record')}.")
    print_witnessing(report)
    if report.erased_count:
        records = format_count(report.erased_count, "record")
        print_wrapped(f"Erased by logged erasures: the content of {records}.")
    if report.unchecked_count:
        records = format_count(report.unchecked_count, "record")
        print_wrapped(f"Not checked: the content of {records}, in offline archives.", "warning")
    if report.message:
        print_wrapped(report.message, "warning")
    print_findings(report.findings, report.finding_count)
    print_notices(report.notices)


def print_witnessing(report: "Report | BundleReport") -> None:
    from colibri.core.findings import describe_witnessing

    for sentence in describe_witnessing(report):
        print_wrapped(sentence)


def print_witnesses(statuses: Sequence["WitnessStatus"], *, with_errors: bool = True) -> None:
    for status in statuses:
        print_line(f"{status.id}  {status.description}, at {status.url}")
        if status.age_seconds is None:
            print_wrapped("It has signed nothing yet.", "warning", indent=2)
        else:
            events = format_count(status.witnessed_size, "event")
            age = timedelta(seconds=status.age_seconds)
            print_wrapped(f"Its last signature covers {events}, and is {age} old.", indent=2)
        if status.error and with_errors:
            print_wrapped(f"The last submission failed. {status.error}", "warning", indent=2)


def print_findings(findings: Sequence["Finding"], total_count: int = 0) -> None:
    """Print `findings`, grouped by cause. `total_count` includes any omitted from the list."""
    groups = _group_findings(findings)[:_MAX_PRINTED_GROUPS]
    for first, *similar in groups:
        print_line()
        print_line(first.kind.replace("_", " ") + (f": {first.id}" if first.id else ""), "error")
        print_wrapped(first.message, indent=2)
        if similar:
            seqs = [finding.seq for finding in similar if finding.seq is not None]
            seq_range = f"from event {min(seqs)} to event {max(seqs)}"
            print_wrapped(f"The same applies to {len(similar):,} more, {seq_range}.", indent=2)
    if (omitted_count := max(total_count, len(findings)) - sum(map(len, groups))) > 0:
        omitted = format_count(omitted_count, "more finding")
        print_line()
        print_line(f"And {omitted}; --json lists up to {len(findings):,}.")


def _group_findings(findings: Sequence["Finding"]) -> list[list["Finding"]]:
    """Group findings whose messages differ only in the leading location, preserving order."""
    keys: list[object] = [
        index
        if finding.seq is None or not finding.message[1:].startswith(finding.place[1:])
        else (finding.kind, finding.message[len(finding.place) :])
        for index, finding in enumerate(findings)
    ]
    counts = Counter(keys)
    groups: dict[object, list[Finding]] = {}
    for index, (key, finding) in enumerate(zip(keys, findings, strict=True)):
        is_grouped = counts[key] > _MAX_UNGROUPED_FINDINGS
        groups.setdefault(key if is_grouped else index, []).append(finding)
    return [*groups.values()]


def print_notices(notices: Sequence["Notice"]) -> None:
    for notice in notices:
        time = format_time(notice.timestamp)
        print_line()
        print_line(f"{notice.title} at event {notice.seq}, {time} UTC", "warning")
        for detail in notice.details:
            print_wrapped(detail, indent=2)
        if notice.verifier_key:
            print_line(f"  {notice.verifier_key}")

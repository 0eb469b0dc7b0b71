"""Verification results for a reader that may not see every event. Counts are never changed."""

from collections.abc import Sequence
from typing import TypeVar

from msgspec.structs import replace

from colibri.core.findings import Finding, Progress, Report
from colibri.projections.reader import LogReader

T = TypeVar("T", bound=Progress | Report)

_WITHHELD_REASON = "(withheld from this token)"
_ADVICE = "ask the operator to run `colibri verify`"


def redact_update(reader: LogReader, update: T) -> T:
    """Redact the events in `update` that `reader` cannot read. Call it outside a snapshot."""
    if reader.owner is None:
        return update
    findings = _redact_findings(reader, update.findings) if update.findings else []
    if not isinstance(update, Report):
        return replace(update, findings=findings)
    is_own_id = any(finding.id == update.first_broken_at for finding in findings)
    return replace(
        update,
        findings=findings,
        first_broken_at=update.first_broken_at if is_own_id else None,
        notices=[replace(n, reason=n.reason and _WITHHELD_REASON) for n in update.notices],
    )


def _redact_findings(reader: LogReader, findings: Sequence[Finding]) -> list[Finding]:
    with reader.conn.snapshot():
        entries = reader.read_entries(f.seq for f in findings if f.seq is not None)
        # A finding is kept only if the names in it are those of a visible entry.
        visible = {
            (e.seq, *(getattr(e, name, None) for name in ("id", "task_id", "session_id")))
            for e in entries
            if reader.is_visible(e)
        }
    return [
        f if (f.seq, f.id, f.task_id, f.session_id) in visible else _make_anonymous_finding(f)
        for f in findings
    ]


def _make_anonymous_finding(finding: Finding) -> Finding:
    location = "the log" if finding.seq is None else f"event {finding.seq}"
    return Finding(
        kind=finding.kind,
        place=location,
        message=f"A check of {location} failed ({finding.kind}), and this token cannot read the "
        f"details; {_ADVICE}.",
        seq=finding.seq,
        broken_count=finding.broken_count,
    )


def redact_problems(reader: LogReader, problems: list[str]) -> list[str]:
    if reader.owner is None or not problems:
        return problems
    return [f"The store has a problem whose details this token cannot read; {_ADVICE}."]

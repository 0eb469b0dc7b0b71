"""Verification findings and reports, and the progress updates of long-running jobs."""

from datetime import timedelta
from typing import Any

import msgspec

from colibri.core.chain import VerificationResult
from colibri.core.entries import NOTICED, Entry
from colibri.core.formatting import format_count

MAX_FINDINGS = 1000
"""The maximum number of findings listed in a report; `finding_count` includes the rest."""
RESTORE_ADVICE = "restore it from a backup, and keep this copy as evidence"


class Finding(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    kind: str
    """One of the kinds listed in docs/verification.md."""
    place: str
    message: str
    seq: int | None = None
    id: str | None = None
    task_id: str | None = None
    session_id: str | None = None
    broken_count: int = 0
    """The number of broken or missing records that this finding represents."""


class Notice(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    kind: str
    """`loss`, `key` or `unauthenticated`."""
    seq: int
    timestamp: str
    reason: str | None
    cause: str | None = None
    """The kind of the acknowledged finding, or `noticed` if a writer logged the loss."""
    lost_size: int | None = None
    lost_root: str | None = None
    verifier_key: str | None = None
    first_seq: int | None = None
    """The first unauthenticated event. The last one is at `seq` - 1."""

    @property
    def title(self) -> str:
        if self.kind == "key":
            return "The signing key or its origin was changed"
        if self.kind == "unauthenticated":
            return "A writer found unauthenticated events"
        if self.cause == NOTICED and self.lost_size is None:
            return "A writer relied on an altered event"
        if self.cause == NOTICED:
            return "A writer detected lost records"
        return f"A loss ({(self.cause or 'unknown').replace('_', ' ')}) was acknowledged"

    @property
    def details(self) -> list[str]:
        if self.first_seq is not None:
            events = format_event_range(self.first_seq, self.seq)
            return [f"Nothing proves that Colibri wrote {events}."]
        size = format_count(self.lost_size or 0, "event")
        if self.cause == NOTICED and self.lost_size is None:
            return ["A record of that commit may be mislabelled or missing."]
        if self.cause == NOTICED:
            return [f"It had extended the log to {size}, which were not yet signed."]
        lines = [] if self.lost_size is None else [f"The discarded checkpoint covered {size}."]
        return [*lines, f"Reason: {self.reason or '(no longer available)'}"]


class Progress(msgspec.Struct, frozen=True, kw_only=True):
    done: int
    total: int
    findings: list[Finding] = []
    """The findings added since the previous update."""
    finding_count: int = 0


class Report(VerificationResult, msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    valid: bool
    task_id: str | None = None
    record_count: int
    """The number of thoughts."""
    broken_count: int
    first_broken_at: str | None = None
    event_count: int
    anchored_size: int
    """The number of events covered by a signed checkpoint."""
    erased_count: int
    unchecked_count: int
    finding_count: int
    findings: list[Finding]
    notices: list[Notice]
    """Every logged loss, key rotation and range of unauthenticated events."""
    verifier_key: str | None = None
    message: str | None = None
    duration_ms: int
    witnessed_size: int | None = None
    """The number of events that every required witness and timestamp authority covers."""
    witnessed_at: str | None = None
    unwitnessed_count: int | None = None
    witness_delay_seconds: int | None = None


def describe_witnessing(report: Any) -> list[str]:
    """Return sentences for the witness fields of a Report or a BundleReport, if any are set."""
    size, timestamp = report.witnessed_size, report.witnessed_at
    unwitnessed_count, delay_seconds = report.unwitnessed_count, report.witness_delay_seconds
    if not (size and timestamp):
        return []
    later_events = format_count(unwitnessed_count or 0, "later event")
    return [
        f"Every witness and timestamp authority that you specified signed "
        f"{format_event_range(0, size)}, as of {timestamp[:19].replace('T', ' ')} UTC.",
        *([f"No external signature covers {later_events}."] if unwitnessed_count else []),
        f"Commit times precede the first external signature by at most "
        f"{timedelta(seconds=delay_seconds or 0)}.",
    ]


def format_unknown_task(task_id: str) -> str:
    """Return the report's `message` for a `task_id` that has no records."""
    return f"The log has never had a record in task {task_id!r}."


def make_event_finding(
    entry: Entry, kind: str, description: str, *, broken: bool = True
) -> Finding:
    """Return a finding for `entry`. `description` is the predicate of the message."""
    id, task_id = getattr(entry, "id", None), getattr(entry, "task_id", None)
    session_id = getattr(entry, "session_id", None)
    place = f"event {entry.seq}"
    if task_id or session_id:
        owner = f"task {task_id!r}" if task_id else f"session {session_id!r}"
        place += f" ({entry.kind.replace('_', ' ')} in {owner})"
    return Finding(
        kind=kind,
        place=place,
        message=f"E{place[1:]} {description}.",
        seq=entry.seq,
        id=id,
        task_id=task_id,
        session_id=session_id,
        broken_count=int(broken),
    )


def format_event_range(start: int, end: int) -> str:
    return f"event {start}" if end - start == 1 else f"events {start} to {end - 1}"


def make_gap_finding(start: int, end: int) -> Finding:
    place, verb = format_event_range(start, end), "was" if end - start == 1 else "were"
    return Finding(
        kind="missing",
        place=place,
        message=f"E{place[1:]} {verb} removed from the log; {RESTORE_ADVICE}.",
        seq=start,
        broken_count=end - start,
    )


def make_corruption_finding(location: str, detail: object, seq: int | None = None) -> Finding:
    """Return a finding for corruption of the database file at `location`."""
    reason = getattr(detail, "__cause__", None) or detail
    message = f"The database is corrupt at {location} ({reason}); {RESTORE_ADVICE}."
    return Finding(kind="altered", place=location, message=message, seq=seq)


def make_drift_finding(table: str, description: str) -> Finding:
    return Finding(
        kind="projection_drift",
        place=f"table {table}",
        message=f"The projection {table} {description}; investigate the change, then run "
        "`colibri replay`.",
    )


def make_schema_finding(name: str) -> Finding:
    return Finding(
        kind="altered",
        place="the schema",
        message=f"The database has {name}, which differs from Colibri's schema and could alter "
        "query results or drop records; investigate the change, then drop it or restore a backup.",
    )


def make_rewrite_finding() -> Finding:
    return Finding(
        kind="forked",
        place="the log",
        message="The log was rewritten or replaced during verification; identify the processes "
        "that have it open, and verify again.",
    )

"""The job that verifies a task or session and streams all of its records to a renderer."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator

import msgspec
from msgspec.structs import replace

from colibri.api.verification_status import (
    CompletedVerification,
    TrustOptions,
    VerificationHistory,
    VerificationStatus,
    read_verification_status,
    run_verification,
)
from colibri.core.entries import Entry, Record
from colibri.core.errors import DamagedStore
from colibri.core.findings import MAX_FINDINGS, Finding, Notice, Progress, make_corruption_finding
from colibri.core.limits import check_name
from colibri.projections.lookup import list_conversation
from colibri.projections.reader import LogReader
from colibri.query.checked_events import attach_findings
from colibri.query.listing import SessionSummary
from colibri.query.timeline import Subject, TimelineScan, Window, read_summary
from colibri.verify.scopes import Scope

logger = logging.getLogger("colibri.api")

_CHUNK_CHARS = 1 << 16
_ADDITIVE_FIELDS = ("record_count", "broken_count", "erased_count", "unchecked_count")


class ReportData(msgspec.Struct, kw_only=True):
    subject: Subject
    summary: Entry | SessionSummary | None
    verification: VerificationStatus
    record_count: int
    call_counts: Counter[str]
    windows: Iterator[Window]
    """Read lazily, so that the content of only one window is in memory."""


class ReportResult(msgspec.Struct, frozen=True, kw_only=True):
    valid: bool
    record_count: int
    finding_count: int
    findings: list[Finding]
    notices: list[Notice]


ReportRenderer = Callable[[ReportData], Iterator[str]]


def _merge_verifications(results: list[CompletedVerification]) -> CompletedVerification:
    """Merge the `results` of disjoint scopes. `results[0]` has the log size that all cover."""
    reports = [result.report for result in results]
    findings = list(dict.fromkeys(finding for report in reports for finding in report.findings))
    omitted_count = sum(report.finding_count - len(report.findings) for report in reports)
    report = replace(
        next((report for report in reports if not report.valid), reports[0]),
        event_count=reports[0].event_count,
        anchored_size=reports[0].anchored_size,
        findings=findings[:MAX_FINDINGS],
        finding_count=len(findings) + omitted_count,
        **{name: sum(getattr(report, name) for report in reports) for name in _ADDITIVE_FIELDS},
    )
    return replace(results[0], report=report)


class ReportJob:
    """Verifies the subject, counts its records, then rechecks each one as it is rendered."""

    def __init__(self, subject: Subject, options: TrustOptions, render: ReportRenderer) -> None:
        check_name(f"{subject.kind}_id", subject.id)
        self.subject = replace(subject, include_actions=subject.kind == "task")
        self._options, self._render = options, render
        self._call_counts: Counter[str] = Counter()
        self._findings: list[Finding] = []
        self._record_count = self._end_seq = self._rendered_seq = 0

    def run(self, reader: LogReader) -> Iterator[Progress | bytes | ReportResult]:
        """Yield progress updates and chunks of the rendered file, then the result."""
        subject = self.subject
        results: dict[str, CompletedVerification] = {}
        pending_ids = [subject.id]
        while pending_ids:
            scope = Scope(f"{subject.kind}_id", pending_ids[0])
            for step in run_verification(reader, self._options, scope):
                if isinstance(step, CompletedVerification):
                    results[scope.id] = step
                else:
                    yield step
            pending_ids = [id for id in self._list_linked_ids(reader) if id not in results]
        completed = _merge_verifications(list(results.values()))
        size = completed.report.event_count
        for window in self._read_windows(reader, size):
            self._count_records(window)
            yield Progress(done=window.first_seq, total=size)
        history = VerificationHistory(completed, read_findings=tuple(self._findings))
        status = read_verification_status(reader, history, self._options.trust)
        status = replace(status, size=self._end_seq)
        if not self._end_seq and completed.report.valid:
            raise subject.make_not_found_error()
        data = ReportData(
            subject=subject,
            summary=self._read_summary(reader),
            verification=status,
            record_count=self._record_count,
            call_counts=self._call_counts,
            windows=self._recheck_windows(reader, size, status),
        )
        fragments: list[str] = []
        char_count = 0
        for fragment in self._render(data):
            fragments.append(fragment)
            if (char_count := char_count + len(fragment)) >= _CHUNK_CHARS:
                yield "".join(fragments).encode()
                yield Progress(done=self._rendered_seq, total=size)
                fragments, char_count = [], 0
        yield "".join(fragments).encode()
        yield ReportResult(
            valid=status.state != "broken",
            record_count=self._record_count,
            finding_count=status.finding_count,
            findings=status.findings,
            notices=completed.report.notices,
        )

    def _list_linked_ids(self, reader: LogReader) -> list[str]:
        """Return the sessions of the subject's conversation, all of which the report shows."""
        if self.subject.kind != "session":
            return []
        try:
            with reader.snapshot():
                return list_conversation(reader, self.subject.id)
        except DamagedStore as error:  # reading the windows reports it
            logger.debug("Cannot list the sessions of the report: %s", error)
            return []

    def _read_summary(self, reader: LogReader) -> Entry | SessionSummary | None:
        try:
            with reader.snapshot():
                return read_summary(reader, self.subject)
        except DamagedStore as error:
            logger.debug("Cannot open a snapshot for the report's summary: %s", error)
            return None

    def _read_windows(self, reader: LogReader, end: int) -> Iterator[Window]:
        """Yield the windows before `end`. A read error yields a last window with only a finding."""
        scan = TimelineScan(self.subject, self._options.allow_offline_archives, end)
        start: int | None = 0
        while start is not None:
            try:
                with reader.snapshot():
                    window = scan.read_window(reader, start)
            except DamagedStore as error:
                location = f"event {start} or later, where this report stops"
                window = Window([], [make_corruption_finding(location, error)], start)
            if window.rows or window.findings:
                yield window
            start = window.next_seq

    def _count_records(self, window: Window) -> None:
        self._findings = (self._findings + window.findings)[:MAX_FINDINGS]
        last_seq = max([window.first_seq, *(event.entry.seq for event in window.events)])
        self._end_seq = max(self._end_seq, last_seq + 1)
        self._record_count += sum(isinstance(event.entry, Record) for event in window.events)
        self._call_counts.update(row.call_result for row in window.rows if row.call_result)

    def _recheck_windows(
        self, reader: LogReader, end: int, status: VerificationStatus
    ) -> Iterator[Window]:
        for window in self._read_windows(reader, end):
            if window.findings and status.state != "broken":
                raise DamagedStore(
                    f"The store changed while the report was written. {window.findings[0].message}"
                )
            attach_findings(window.events, status.findings)
            self._rendered_seq = window.first_seq
            yield window

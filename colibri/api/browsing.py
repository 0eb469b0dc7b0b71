"""LogBrowser, the only interface through which the viewer and the report read a log."""

import re
import zlib
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from contextlib import aclosing
from functools import partial
from pathlib import Path
from typing import NamedTuple, Unpack

from colibri.api.health import HourlyActivity
from colibri.api.history import query_commit_history
from colibri.api.log import Log
from colibri.api.overview import DailyUsage, Statistics, read_statistics
from colibri.api.report_job import ReportData, ReportJob, ReportRenderer, ReportResult
from colibri.api.verification_status import (
    CompletedVerification,
    TrustOptions,
    VerificationHistory,
    VerificationStatus,
    read_verification_status,
    run_verification,
)
from colibri.bundles.report import BundleReport
from colibri.checkpoints.signer import read_latest_checkpoint, sign_log
from colibri.checkpoints.trust import parse_trust
from colibri.core.errors import NotFound
from colibri.core.findings import Finding, Progress
from colibri.projections.contents import decode_body
from colibri.projections.lookup import find_record, lookup_record, match_session_ids, resolve_id
from colibri.projections.reader import LogReader
from colibri.query.checked_events import (
    CheckedEvent,
    EventDetails,
    attach_findings,
    check_event_exists,
    collect_findings,
    read_checked_events,
    read_event_details,
)
from colibri.query.commit_history import CommitHistory
from colibri.query.file_history import Changes
from colibri.query.filters import Filters
from colibri.query.listing import TaskPage, list_tasks
from colibri.query.proofs import Proof, prove_event
from colibri.query.search import SearchPage
from colibri.query.summary import ActivitySummary
from colibri.query.timeline import (
    ConversationPage,
    PageRequest,
    Subject,
    TimelinePage,
    find_event_subject,
    list_conversations,
    read_timeline_page,
)
from colibri.query.timeline_rows import MAX_FLATTENED_MEMBERS, TimelineItem, TimelineRow
from colibri.query.usage import UsageReport
from colibri.store.files import open_atomic_writer, translate_file_errors
from colibri.store.location import Store
from colibri.store.user_files import resolve_output_file
from colibri.witness.policy import WitnessOptions, parse_policy

__all__ = [
    "MAX_FLATTENED_MEMBERS",
    "CheckedEvent",
    "DailyUsage",
    "HourlyActivity",
    "LogBrowser",
    "PageRequest",
    "ReportData",
    "ReportResult",
    "StoreLocation",
    "Subject",
    "TimelineItem",
    "TimelineRow",
    "VerificationHistory",
    "VerificationStatus",
    "attach_findings",
    "collect_findings",
    "decode_body",
]

_ID_PREFIX_PATTERN = re.compile(r"#[0-9]{1,15}|[0-9a-f]{8}[0-9a-f-]{0,28}")


class StoreLocation(NamedTuple):
    """The options with which a command opens the store. None if default or withheld."""

    db: str | None = None
    anchor_dir: str | None = None


class IdMatches(NamedTuple):
    seq: int | None
    session_ids: list[str]


class LogBrowser:
    """Checked reads of `log`. The keyword arguments are those of `Log.verify`."""

    def __init__(
        self,
        log: Log,
        *,
        checkpoint: str | None = None,
        key: str | None = None,
        allow_offline_archives: bool = False,
        **options: Unpack[WitnessOptions],
    ) -> None:
        self._log, self._runtime = log, log.runtime
        self._options = TrustOptions(
            parse_trust(checkpoint, key), allow_offline_archives, parse_policy(**options)
        )
        self._runtime.set_trust(self._options.trust)
        self._allow_offline = allow_offline_archives
        is_remote = bool(log.runtime.principal.token_id)
        self.store_name = "the team server" if is_remote else str(log.runtime.store)
        self.location = StoreLocation() if is_remote else _get_location(log.runtime.store)
        self.reads_files = not is_remote
        """Whether a file's or a commit's history may read this machine's working trees."""
        self.bundle: BundleReport | None = None
        """The verification result of the bundle, if `log` is an unpacked one."""

    async def get_revision(self) -> int:
        """Return a checksum that changes when the log's head or latest checkpoint changes."""
        return await self._runtime.run_on_reader(_compute_revision)

    async def render_with_status(
        self, history: VerificationHistory, render: Callable[[VerificationStatus], str]
    ) -> str:
        """Read the current verification status and pass it to `render` on the reader thread."""
        trust = self._options.trust
        return await self._runtime.run_on_reader(
            lambda reader: render(read_verification_status(reader, history, trust))
        )

    def stream_verification(self) -> AsyncGenerator[Progress | CompletedVerification, None]:
        return self._runtime.run_job(partial(run_verification, options=self._options))

    async def get_statistics(self) -> Statistics:
        """Return counts, activity and cost. The work grows with the hours, tasks and sessions."""
        return await self._runtime.run_on_reader(read_statistics)

    async def list_recent_activity(self, limit: int) -> tuple[TaskPage, ConversationPage]:
        """Return the `limit` most recently written tasks and conversations, from one snapshot."""
        return await self._runtime.run_in_snapshot(
            lambda reader: (
                list_tasks(reader, None, limit, None),
                list_conversations(reader, limit, None),
            )
        )

    async def list_tasks(self, limit: int, cursor: str | None) -> TaskPage:
        return await self._log.list_tasks(limit=limit, cursor=cursor)

    async def list_conversations(self, limit: int, cursor: str | None) -> ConversationPage:
        return await self._runtime.run_in_snapshot(list_conversations, limit, cursor)

    async def summarize_session(self, session_id: str) -> ActivitySummary:
        return await self._log.summary(session_id=session_id)

    async def summarize_period(
        self, since: str, until: str | None, limit: int
    ) -> tuple[ActivitySummary, UsageReport]:
        """Return the `limit` latest conversations of a period, and all of its usage by model."""
        summary = await self._log.summary(since=since, until=until, limit=limit)
        return summary, await self._log.usage(by="model", since=since, until=until)

    async def get_file_history(self, path: str, line: int | None) -> Changes:
        return await self._log.file_history(path, line, read_files=self.reads_files)

    async def get_commit_history(self, commit: str) -> CommitHistory:
        if self.reads_files:
            return await self._log.commit_history(commit)
        return await query_commit_history(self._log, commit)

    async def get_timeline(self, subject: Subject, request: PageRequest) -> TimelinePage:
        return await self._runtime.run_in_snapshot(
            read_timeline_page, subject, self._allow_offline, request
        )

    async def get_events(
        self, seqs: Sequence[int], *, include_altered: bool = False
    ) -> list[CheckedEvent]:
        return await self._runtime.run_in_snapshot(
            read_checked_events, seqs, self._allow_offline, include_altered
        )

    async def get_event_details(self, seq: int) -> EventDetails:
        return await self._runtime.run_on_reader(read_event_details, seq, self._allow_offline)

    async def find_event_subject(self, seq: int) -> Subject | None:
        return await self._runtime.run_on_reader(find_event_subject, seq)

    async def prove_event(self, seq: int) -> Proof:
        return await self._runtime.run_on_reader(_sign_and_prove, seq)

    async def match_id(self, text: str) -> IdMatches:
        """Resolve `text`, which is `#SEQ` or the id or id prefix of a record or a session."""
        return await self._runtime.run_in_snapshot(_match_id, text)

    async def search_records(
        self, query: str, filters: Filters, cursor: str | None
    ) -> tuple[SearchPage, list[Finding]]:
        """Return a page of hits and the findings from checking their events."""
        page = await self._log.search(query, cursor=cursor, **filters)
        events = await self.get_events(sorted(hit.seq for hit in page.records))
        return page, collect_findings(events)

    async def open_report(
        self, subject: Subject, render: ReportRenderer
    ) -> AsyncGenerator[bytes, None]:
        """Return the chunks of a report, or raise NotFound before the first if there is none.

        `render` runs on the job's thread.
        """
        job = ReportJob(subject, self._options, render)
        await self._runtime.run_in_snapshot(job.subject.check_exists)

        async def stream_chunks() -> AsyncGenerator[bytes, None]:
            async with aclosing(self._runtime.run_job(job.run)) as steps:
                async for step in steps:
                    if isinstance(step, bytes):
                        yield step

        return stream_chunks()

    async def save_report(
        self,
        subject: Subject,
        render: ReportRenderer,
        path: Path,
        on_progress: Callable[[Progress], object],
    ) -> ReportResult:
        """Write a report to `path` atomically. On an error or cancellation `path` is unchanged."""
        job = ReportJob(subject, self._options, render)

        def write_file(reader: LogReader) -> Iterator[Progress | ReportResult]:
            target = resolve_output_file(path, reader.store)
            with translate_file_errors(f"write {path}"), open_atomic_writer(target) as file:
                for step in job.run(reader):
                    if isinstance(step, bytes):
                        file.write(step)
                    else:
                        yield step

        async with aclosing(self._runtime.run_job(write_file)) as steps:
            async for step in steps:
                if isinstance(step, Progress):
                    on_progress(step)
                else:
                    result = step
        return result


def _compute_revision(reader: LogReader) -> int:
    note = read_latest_checkpoint(reader)
    with reader.snapshot():
        return zlib.crc32(ascii((note, reader.size, reader.position.last_hashes)).encode())


def _get_location(store: Store) -> StoreLocation:
    is_default_anchor = store.anchor_dir == store.spool_dir.with_suffix(".anchor")
    return StoreLocation(store.address, None if is_default_anchor else str(store.anchor_dir))


def _match_id(reader: LogReader, text: str) -> IdMatches:
    record, session_ids = lookup_record(reader, text), match_session_ids(reader, text)
    if record or session_ids or not _ID_PREFIX_PATTERN.fullmatch(text.lower()):
        return IdMatches(record.seq if record else None, session_ids)
    try:
        if text.startswith("#"):
            check_event_exists(reader, seq := int(text[1:]))
            return IdMatches(seq, [])
        return IdMatches(find_record(reader, resolve_id(reader, text.lower())).seq, [])
    except NotFound:
        return IdMatches(None, [])


def _sign_and_prove(reader: LogReader, seq: int) -> Proof:
    signed_head = sign_log(reader)
    with reader.snapshot():
        check_event_exists(reader, seq)
        return prove_event(reader, seq, signed_head)

"""Check content against its entry, and missing content against the events that account for it."""

from collections.abc import Iterator, Sequence
from functools import cache

import msgspec

from colibri.checkpoints.tree_checks import is_under_root
from colibri.content.store import ContentStore
from colibri.core.authentication import is_in_ranges
from colibri.core.coverage import get_scopes
from colibri.core.entries import (
    Archive,
    Entry,
    Erasure,
    Hold,
    Record,
    Release,
    SessionStart,
    Span,
    encode_entry,
)
from colibri.core.findings import RESTORE_ADVICE, Finding, make_event_finding
from colibri.core.hold_rules import HoldHistory, SessionLink
from colibri.projections.contents import (
    ERASED,
    MISSING,
    check_body,
    list_invalid_ranges,
    load_contents,
    load_coverage,
)
from colibri.projections.definitions import SESSIONS
from colibri.projections.lookup import find_session_link
from colibri.projections.reader import LogReader


class ContentCheck(msgspec.Struct):
    findings: list[Finding] = []
    erased_count: int = 0
    unchecked_count: int = 0


def check_contents(
    reader: LogReader,
    entries: Sequence[Entry],
    contents: ContentStore | None = None,
    *,
    allow_offline_archives: bool = False,
) -> ContentCheck:
    result, contents = ContentCheck(), contents or ContentStore(reader.conn)
    accounted_for: dict[type[Span], list[Entry]] = {Erasure: [], Archive: []}
    is_readable = cache(contents.is_archive_readable)
    if invalid_ranges := list_invalid_ranges(reader):
        entries = [entry for entry in entries if not is_in_ranges(invalid_ranges, entry.seq)]
    for entry, state, body in load_contents(reader, entries, contents):
        if body is not None:
            if finding := check_body(entry, body):
                result.findings.append(finding)
        elif state == ERASED:
            accounted_for[Erasure].append(entry)
        elif state:
            name = contents.find_archive_name(entry)
            if state != MISSING and (name is None or is_readable(name)):
                location = "its compressed block" if name is None else f"the archive {name}"
                description = (
                    f"cannot be read from {location}, which was modified; {RESTORE_ADVICE}"
                )
                result.findings.append(make_event_finding(entry, "altered", description))
            elif not (
                name
                and isinstance(entry, Record)
                and load_coverage(reader, Archive).covers_entry(entry)
            ):
                description = (
                    f"has lost its content, and no erasure accounts for it; {RESTORE_ADVICE}"
                )
                result.findings.append(make_event_finding(entry, "missing", description))
            elif allow_offline_archives:
                accounted_for[Archive].append(entry)
            else:
                description = (
                    f"is in the archive {reader.store.archive_dir / name}, which is missing or "
                    "unreadable; restore it or, if it is kept offline, allow offline archives"
                )
                result.findings.append(make_event_finding(entry, "missing", description))
    result.erased_count, result.unchecked_count = (
        len(accounted_for[Erasure]),
        len(accounted_for[Archive]),
    )
    # Valid records are not sufficient: extra bytes would mislead other readers of the file.
    for name, seq in contents.find_modified_archives():
        message = f"The archive {reader.store.archive_dir / name} was modified; {RESTORE_ADVICE}."
        result.findings.append(
            Finding(kind="altered", place=f"archive {name}", message=message, seq=seq)
        )
    for kind, covered in accounted_for.items():
        result.findings += _check_covering_spans(reader, kind, covered) if covered else ()
    return result


def check_holds(reader: LogReader, erased: Sequence[Entry]) -> Iterator[Finding]:
    """Yield a finding for each of the `erased` entries that a hold protected from its erasure."""
    reader = reader.unrestricted  # a finding names only its own entry

    @cache
    def read_link(session_id: str) -> SessionLink | None:
        entries = reader.get_indexed_entries(SESSIONS, session_id, limit=1)
        starts = (entry for entry in entries if isinstance(entry, SessionStart))
        return next((find_session_link(reader, start) or start for start in starts), None)

    if holds := reader.read_control_events(Hold):
        history = HoldHistory([*holds, *reader.read_control_events(Release)], read_link)
        erasures = list_erasures(reader, erased)
        for entry in erased:
            if description := history.describe_violation(entry, erasures):
                yield make_event_finding(entry, "missing", f"{description}; {RESTORE_ADVICE}")


def list_erasures(reader: LogReader, entries: Sequence[Entry]) -> list[Erasure]:
    """Return the erasures whose range overlaps that of the monotonic, non-empty `entries`."""
    low, high = sorted((entries[0].seq, entries[-1].seq))
    erasures = reader.read_control_events(Erasure)
    return [span for span in erasures if span.first_seq <= high and span.last_seq >= low]


def _check_covering_spans(
    reader: LogReader, kind: type[Span], entries: list[Entry]
) -> list[Finding]:
    """Return a finding for each span of `kind` over `entries` that is not in the tree.

    A check of one task or record would otherwise accept a forged span.
    """
    low, high = sorted((entries[0].seq, entries[-1].seq))
    scopes = {scope for entry in entries for scope in get_scopes(entry)}
    spans = [
        span
        for span in reader.read_control_events(kind)
        if span.first_seq <= high
        and span.last_seq >= low
        and (span.task_id, None if span.task_id else span.session_id) in scopes
    ]

    def are_included(spans: list[Span]) -> bool:
        # Hash the decoded entries that were applied, which may be from an earlier snapshot.
        return is_under_root(reader, [(span.seq, encode_entry(span), b"") for span in spans])

    description = f"accounts for missing content, but is not included in the tree; {RESTORE_ADVICE}"
    suspects = [] if are_included(spans) else spans
    return [
        make_event_finding(s, "altered", description, broken=False)
        for s in suspects
        if not are_included([s])
    ]

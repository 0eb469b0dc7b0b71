"""Verified reads. Every query that returns entries or content reads them through this module."""

from collections.abc import Iterator, Sequence
from hashlib import sha256
from typing import NamedTuple, TypeVar

from colibri.content.store import ContentStore
from colibri.core.authentication import is_in_ranges
from colibri.core.coverage import find_covering_spans
from colibri.core.entries import (
    Entry,
    Erasure,
    Record,
    Seal,
    SessionStart,
    decode_entry,
    encode_entry,
)
from colibri.core.errors import NotFound
from colibri.core.findings import RESTORE_ADVICE, Finding, make_event_finding
from colibri.core.tree import hash_leaf
from colibri.projections.contents import ERASED, check_body, list_invalid_ranges, load_contents
from colibri.projections.reader import LogReader
from colibri.query.integrity import check_contents, check_holds
from colibri.query.monitor import IntegrityMonitor
from colibri.query.trusted_tree import load_trusted_tree
from colibri.store import events

E = TypeVar("E", bound=Entry)

ALTERED = "altered"
"""The content state of an event that failed its check. Its content is withheld."""


class Failure(NamedTuple):
    finding: Finding | None
    """None if the event is unverified for a reason that was acknowledged."""
    is_altered: bool


VerifiedContent = tuple[E, str | None, bytes | None, bool]
"""An entry, the state and body of its content, and whether they are verified."""


def load_verified_contents(
    reader: LogReader,
    entries: Sequence[E],
    contents: ContentStore | None = None,
    *,
    include_altered: bool = False,
) -> Iterator[VerifiedContent[E]]:
    """Yield the items of `load_contents`, checked against the entry, the tree and the anchor.

    An altered event has the state ALTERED and, unless `include_altered`, no body. Failures are
    recorded in the log's IntegrityMonitor. Call inside a snapshot.
    """
    failures, contents = verify_entries(reader, entries), contents or ContentStore(reader.conn)
    absent_failures: dict[int, Failure] | None = None
    for index, (entry, state, body) in enumerate(load_contents(reader, entries, contents)):
        failure = failures.get(entry.seq) if failures else None
        if body is not None:
            # The tree covers a thought's own hash, so only the content hash is left to check.
            if sha256(body).hexdigest() != entry.content_hash:
                is_acknowledged = is_in_ranges(list_invalid_ranges(reader), entry.seq)
                failure = Failure(None if is_acknowledged else check_body(entry, body), True)
                _record_failures(reader, {entry.seq: failure})
        elif state and not failure:
            if absent_failures is None:
                absent_failures = _check_absent_contents(reader, entries[index:], contents)
            failure = absent_failures.get(entry.seq)
        if reader.owner and not reader.is_visible(entry):
            if isinstance(entry, Record | SessionStart | Seal):
                raise make_hidden_event_error(entry.seq)
            yield entry, None, None, not failure  # an operator's reason
        elif failure and failure.is_altered:
            yield entry, ALTERED, body if include_altered else None, False
        else:
            yield entry, state, body, not failure


def make_hidden_event_error(seq: int) -> NotFound:
    return NotFound(f"This token cannot read event {seq}; it reads only its own records.")


def verify_entries(reader: LogReader, entries: Sequence[Entry]) -> dict[int, Failure]:
    """Map the `seq` of each of `entries` that is not verified to the reason, and record it.

    Use it for entries whose content is not read. Call inside a snapshot.
    """
    if not entries:
        return {}
    trusted, failures = load_trusted_tree(reader.unrestricted), {}
    leaves = {entry.seq: hash_leaf(encode_entry(entry)) for entry in entries}
    if suspects := trusted.find_failures(reader, leaves):
        # An entry of a later release can have fields that decoding drops, so hash the stored bytes.
        by_seq = {entry.seq: entry for entry in entries}
        rows = {
            seq: (hash_leaf(data), hashes)
            for seq, data, hashes in events.read_rows(reader.conn, suspects)
            if decode_entry(seq, data) == by_seq[seq]
        }
        suspects = {seq: True for seq in suspects if seq not in rows}
        stored_leaves = {seq: leaf for seq, (leaf, _) in rows.items()}
        for seq, is_altered in trusted.find_failures(reader, stored_leaves).items():
            suspects[seq] = is_altered or not rows[seq][1].startswith(rows[seq][0])
        description = (
            f"does not hash to the log's root: it or a tree node was modified; {RESTORE_ADVICE}"
        )
        for seq, is_altered in suspects.items():
            finding = make_event_finding(by_seq[seq], "altered", description)
            failures[seq] = Failure(
                finding, is_altered or (trusted.is_forged and not trusted.is_authentic(seq))
            )
    for seq in () if trusted.is_wholly_authentic else leaves:
        if not trusted.is_authentic(seq):
            failures.setdefault(seq, Failure(trusted.finding, trusted.is_forged))
    _record_failures(reader, failures)
    return failures


def _check_absent_contents(
    reader: LogReader, entries: Sequence[Entry], contents: ContentStore
) -> dict[int, Failure]:
    """Return a failure for each missing body of `entries` that no verified erasure covers."""
    erased, failures = [], {}
    unreadable = []
    for entry, state, body in load_contents(reader, entries, contents):
        if state == ERASED:
            erased.append(entry)
        elif state and body is None:
            unreadable.append(entry)
            failures[entry.seq] = Failure(None, False)  # an offline archive is not a finding
    findings = check_contents(reader, unreadable, allow_offline_archives=True).findings
    for finding in (*findings, *(check_holds(reader, erased) if erased else ())):
        failures[finding.seq or 0] = Failure(finding, False)
    _record_failures(reader, failures)
    if erased:
        spans = reader.read_control_events(Erasure)
        span_seqs = find_covering_spans(spans, sorted(erased, key=lambda entry: entry.seq))
        applied_seqs = set(span_seqs.values())
        invalid = verify_entries(reader, [span for span in spans if span.seq in applied_seqs])
        for seq, span_seq in span_seqs.items():
            if span_seq in invalid:
                failures[seq] = Failure(invalid[span_seq].finding, False)
    return failures


def _record_failures(reader: LogReader, failures: dict[int, Failure]) -> None:
    if failures:
        findings = [failure.finding for failure in failures.values() if failure.finding]
        reader.get_shared(IntegrityMonitor).record_failure(findings)

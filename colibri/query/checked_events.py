"""Events for display, each checked against the Merkle tree and its content hash as it is read."""

from collections.abc import Sequence
from itertools import pairwise

import msgspec

from colibri.checkpoints.signer import SignedHead, sign_log
from colibri.core.coverage import find_covering_spans
from colibri.core.entries import Entry, Erasure, Record, Unreadable
from colibri.core.errors import DamagedStore, NotAnchored, NotFound
from colibri.core.findings import RESTORE_ADVICE, Finding, make_event_finding, make_gap_finding
from colibri.core.sanitize import decode_salted_fields
from colibri.core.tree import hash_leaf
from colibri.core.zones import compute_zone
from colibri.projections.contents import ERASED, Omissions, check_body
from colibri.projections.definitions import decode_rows
from colibri.projections.reader import LogReader
from colibri.query.calls import Call, find_calls
from colibri.query.integrity import check_contents
from colibri.query.proofs import Proof, prove_event
from colibri.query.records import compute_positions
from colibri.query.verified import (
    ALTERED,
    load_verified_contents,
    make_hidden_event_error,
    verify_entries,
)
from colibri.store.events import get_node_hash, read_rows

MAX_CONTENT_BYTES = 4 << 20


class ErasureNote(msgspec.Struct, frozen=True):
    seq: int
    timestamp: str
    reason: str
    """Empty if the erasure's content is unavailable."""


class CheckedEvent(msgspec.Struct):
    entry: Entry
    """`Unreadable` if the event is missing or cannot be decoded."""
    data: bytes = b""
    """The entry's stored bytes."""
    proven: bool = False
    """Whether the entry is verified against the anchor. Also false if a sibling node is corrupt."""
    finding: Finding | None = None
    loaded: bool = False
    """Whether `state` and `body` were read."""
    state: str | None = None
    body: bytes | None = None
    tree_finding: Finding | None = None
    """The reason that `proven` is false, unless it was acknowledged."""
    erasure: ErasureNote | None = None


class EventDetails(msgspec.Struct, kw_only=True):
    event: CheckedEvent
    zone: str | None
    call: Call | None
    signed_head: SignedHead | None
    proof: Proof | None
    proof_error: str
    """The reason that `proof` is None."""


def read_checked_events(
    reader: LogReader,
    seqs: Sequence[int],
    allow_offline_archives: bool,
    include_altered: bool = False,
) -> list[CheckedEvent]:
    """Return one event for each of the monotonic `seqs`, loading about 4 MiB of content at most."""
    rows = read_rows(reader.conn, seqs)
    entries = decode_rows(rows)
    failures = verify_entries(reader, entries)
    by_seq = {}
    for row, entry in zip(rows, entries, strict=True):
        seq, data, hashes = row
        by_seq[seq] = event = CheckedEvent(entry, data, seq not in failures)
        event.tree_finding = failures[seq].finding if seq in failures else None
        if not event.proven and hash_leaf(data) != get_node_hash(hashes, 0):
            event.finding = make_event_finding(
                entry, "altered", f"does not match its hash in the tree; {RESTORE_ADVICE}"
            )
    events = [
        by_seq.get(seq)
        or CheckedEvent(
            Unreadable(seq=seq, timestamp=""), finding=make_gap_finding(seq, seq + 1), loaded=True
        )
        for seq in seqs
    ]
    _load_bodies(reader, [e for e in events if e.entry.seq in by_seq], include_altered)
    # The caller pages by `loaded`, so a gap after the size limit must not count as read.
    for previous, event in pairwise(events):
        event.loaded &= previous.loaded
    _check_absent_bodies(reader, events, allow_offline_archives)
    if erased := {event.entry.seq: event for event in events if event.state == ERASED}:
        _attach_erasures(reader, erased)
    return events


def _load_bodies(reader: LogReader, events: list[CheckedEvent], include_altered: bool) -> None:
    size_bytes = 0
    contents = load_verified_contents(
        reader, [event.entry for event in events], include_altered=True
    )
    for event, (entry, state, body, _) in zip(events, contents, strict=True):
        event.loaded, event.state, event.body = True, state, body
        if body is not None:
            if state == ALTERED:
                event.finding = event.finding or check_body(entry, body)
                event.body = body if include_altered else None
            if (size_bytes := size_bytes + len(body)) >= MAX_CONTENT_BYTES:
                return


def _check_absent_bodies(
    reader: LogReader, events: list[CheckedEvent], allow_offline_archives: bool
) -> None:
    absent = {
        e.entry.seq: e
        for e in events
        if e.loaded and e.state not in (None, ALTERED) and e.body is None
    }
    entries = [event.entry for event in absent.values()]
    result = check_contents(reader, entries, allow_offline_archives=allow_offline_archives)
    for finding in result.findings:
        # A finding at another seq concerns the erasure or archive event that accounts for these.
        for event in [absent[finding.seq]] if finding.seq in absent else absent.values():
            event.finding = event.finding or finding


def _attach_erasures(reader: LogReader, events: dict[int, CheckedEvent]) -> None:
    entries = [events[seq].entry for seq in sorted(events)]
    span_seqs = find_covering_spans(reader.read_control_events(Erasure), entries)
    notes = {}
    for erasure, _, body, _ in load_verified_contents(
        reader, reader.read_entries(span_seqs.values())
    ):
        reason = str(decode_salted_fields(body).get("reason") or "")
        notes[erasure.seq] = ErasureNote(erasure.seq, erasure.timestamp, reason)
    for seq, span_seq in span_seqs.items():
        events[seq].erasure = notes.get(span_seq)


def collect_findings(events: Sequence[CheckedEvent]) -> list[Finding]:
    """Return the findings of `events`, or else the first reason that an event is not proven."""
    findings = [event.finding for event in events if event.finding]
    return findings or [event.tree_finding for event in events if event.tree_finding][:1]


def attach_findings(events: Sequence[CheckedEvent], findings: Sequence[Finding]) -> None:
    """Attach to `events` the `findings` that only a verification detects, such as a wrong seal."""
    by_seq = {finding.seq: finding for finding in findings}
    for event in events:
        event.finding = event.finding or by_seq.get(event.entry.seq)


def check_event_exists(reader: LogReader, seq: int) -> None:
    if seq >= reader.size:
        raise NotFound(f"There is no event {seq}: the log ends at event {reader.size - 1}.")
    has_gaps = reader.get_shared(Omissions).has_gaps
    if has_gaps and all(type(entry) is Unreadable for entry in reader.read_entries([seq])):
        raise NotFound(f"Event {seq} is outside the scope of this bundle.")
    if reader.owner and not any(map(reader.is_visible, reader.read_entries([seq]))):
        raise make_hidden_event_error(seq)


def read_event_details(reader: LogReader, seq: int, allow_offline_archives: bool) -> EventDetails:
    """Return event `seq` with its inclusion proof. Call this outside a snapshot."""
    signed_head = proof = zone = None
    proof_error = ""
    try:
        signed_head = sign_log(reader)
    except NotAnchored as error:
        proof_error = str(error)
    with reader.snapshot():
        check_event_exists(reader, seq)
        (event,) = read_checked_events(reader, [seq], allow_offline_archives, include_altered=True)
        entry = event.entry
        try:
            proof = prove_event(reader, seq, signed_head) if signed_head else None
        except (NotAnchored, DamagedStore) as error:
            proof_error = str(error)
        if isinstance(entry, Record):
            ((position, sealed),) = compute_positions(reader, [entry])
            zone = compute_zone(position, reader.store.bounds, sealed=sealed)
        call = find_calls(reader, [entry]).get(seq)
    return EventDetails(
        event=event,
        zone=zone,
        call=call,
        signed_head=signed_head,
        proof=proof,
        proof_error=proof_error,
    )

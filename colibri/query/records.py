"""Loading thoughts and actions with their content and retention zone."""

from collections.abc import Iterator, Sequence

import msgspec

from colibri.core.entries import (
    USAGE_FIELDS,
    Action,
    Record,
    Seal,
    Thought,
    encode_entry,
    get_action_type,
)
from colibri.core.ids import parse_seq_from_id
from colibri.core.tree import hash_leaf
from colibri.core.zones import compute_zone
from colibri.projections.contents import MISSING, decode_body
from colibri.projections.definitions import SESSIONS, TASKS, get_member_count
from colibri.projections.lookup import find_record
from colibri.projections.reader import LogReader
from colibri.query.calls import find_calls
from colibri.query.flags import Flag, load_flags
from colibri.query.verified import load_verified_contents, verify_entries


class StoredRecord(msgspec.Struct, kw_only=True, omit_defaults=True, gc=False):
    """A thought or an action. An action's content is the text of a JSON object."""

    id: str
    kind: str
    seq: int
    timestamp: str
    agent_id: str
    task_id: str | None = None
    session_id: str | None = None
    step_index: int | None = None
    type: str | None = None
    parent_id: str | None = None
    prev_hash: str | None = None
    hash: str | None = None
    tool: str | None = None
    status: str | None = None
    call_id: str | None = None
    action_hash: str | None = None
    content: str | None
    content_hash: str | None
    content_state: str
    content_available: bool
    zone: str
    imported_at: str | None = None
    never_checked: bool = False
    verified: bool
    action_type: str | None = None
    source: str | None = None
    occurred_at: str | None = None
    duration_ms: int | None = None
    parent_call_id: str | None = None
    model: str | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    cache_read_tokens: int | None = None
    cache_write_tokens: int | None = None
    cache_write_1h_tokens: int | None = None
    corrected_by: int | None = None
    """On a call's result, the `seq` of the later result that replaces it."""
    flags: list[Flag] | None = None
    """The call's flags. Set only by a listing with the filter `flagged`."""


def get_record(reader: LogReader, id: str, include_altered: bool = False) -> StoredRecord:
    """Return the record `id`. With `include_altered`, altered content is not withheld."""
    entry = find_record(reader, id)
    (record,) = load_records(reader, [entry], include_altered=include_altered)
    # An imported record could impersonate a corrupted one at the `seq` that `id` encodes.
    id_seq = parse_seq_from_id(id)
    if id_seq is not None and id_seq != entry.seq and id_seq < reader.size:
        originals = reader.read_entries([id_seq])
        record.verified &= bool(originals) and not verify_entries(reader, originals)
    return record


def compute_positions(reader: LogReader, entries: Sequence[Record]) -> list[tuple[int, bool]]:
    """Return each entry's (position, sealed). Position 1 is the newest in its task or session."""
    chains = reader.unrestricted.read_latest_entries(
        TASKS, {e.task_id for e in entries if isinstance(e, Thought)}
    )
    sessions = reader.unrestricted.read_latest_entries(
        SESSIONS, {e.session_id for e in entries if isinstance(e, Action)}
    )
    lengths = {id: head.chain_index + 1 for id, head in chains.items() if type(head) is Thought}
    positions = []
    for entry in entries:
        if isinstance(entry, Thought):
            position, sealed = lengths.get(entry.task_id, 0) - entry.chain_index, False
        else:
            latest = sessions.get(entry.session_id, entry)
            position, sealed = get_member_count(latest) - entry.step_index, type(latest) is Seal
        # An altered or unauthenticated entry can have any index.
        positions.append((1 if position < 1 else min(position, 2**53), sealed))
    return positions


def load_records(
    reader: LogReader,
    entries: Sequence[Record],
    *,
    include_altered: bool = False,
    with_flags: bool = False,
) -> Iterator[StoredRecord]:
    """Lazily yield a verified record for each of `entries`, which must be monotonic in `seq`."""
    positions, calls = compute_positions(reader, entries), find_calls(reader, entries)
    flags = load_flags(reader, calls.values()) if with_flags else {}
    for (entry, state, body, verified), (position, sealed) in zip(
        load_verified_contents(reader, entries, include_altered=include_altered),
        positions,
        strict=True,
    ):
        record = StoredRecord(
            id=entry.id,
            kind=entry.kind,
            seq=entry.seq,
            timestamp=entry.timestamp,
            agent_id=entry.agent_id,
            content=decode_body(body),
            content_hash=entry.content_hash,
            content_state=state or MISSING,
            content_available=body is not None,
            zone=compute_zone(position, reader.store.bounds, sealed=sealed),
            verified=verified,
        )
        # msgspec finds each keyword by a linear search, so assignment is faster.
        record.task_id, record.imported_at = entry.task_id, entry.imported_at
        record.source, record.occurred_at = entry.source, entry.occurred_at
        record.session_id, record.step_index = entry.session_id, entry.step_index
        if entry.session_id:
            record.action_hash = hash_leaf(encode_entry(entry)).hex()
        if isinstance(entry, Thought):
            record.type, record.parent_id = entry.type, entry.parent_id
            record.prev_hash, record.hash = entry.prev_hash, entry.hash
            record.never_checked = entry.never_checked
        else:
            record.tool, record.status, record.call_id = entry.tool, entry.status, entry.call_id
            record.action_type, record.model = get_action_type(entry), entry.model
            record.duration_ms, record.parent_call_id = entry.duration_ms, entry.parent_call_id
            for name in USAGE_FIELDS:
                setattr(record, name, getattr(entry, name))
            if call := calls.get(entry.seq):
                record.flags = flags.get(call.first.seq)
                if entry.status != "started" and call.result and call.result.seq != entry.seq:
                    record.corrected_by = call.result.seq
        yield record

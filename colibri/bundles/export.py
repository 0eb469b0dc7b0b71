"""Write a bundle in one pass over the log, in short snapshots that do not block writers."""

from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from functools import partial
from hashlib import sha256
from typing import IO

import msgspec

from colibri.bundles.cosignatures import CosignatureFilter
from colibri.bundles.encryption import Recipient, open_encrypting_writer
from colibri.bundles.format import (
    BUNDLE_VERSION,
    BundleLine,
    BundleScope,
    BundleSelection,
    Counts,
    Statement,
    count_line,
    encode_line,
    list_gap_nodes,
    sign_statement,
)
from colibri.checkpoints.signer import (
    SignedHead,
    load_signing_key,
    require_signer,
    sign_log,
    verify_checkpoint,
)
from colibri.checkpoints.tree_checks import check_range
from colibri.core.authentication import is_in_ranges
from colibri.core.coverage import find_covering_spans
from colibri.core.entries import (
    Action,
    Cosignature,
    Entry,
    Erasure,
    SessionStart,
    Unreadable,
    encode_field,
)
from colibri.core.errors import (
    Conflict,
    DamagedStore,
    InvalidParams,
    NoRecords,
    NotAnchored,
    NotFound,
)
from colibri.core.findings import Finding, Progress
from colibri.core.limits import check_name
from colibri.core.notes import MAX_NOTE_BYTES, SigningKey, try_parse_head
from colibri.core.times import format_timestamp, get_time_ms, parse_timestamp
from colibri.projections.contents import check_body, list_invalid_ranges, load_contents
from colibri.projections.definitions import check_kinds, decode_rows
from colibri.projections.lookup import lookup_record
from colibri.projections.reader import LogReader
from colibri.projections.workers import (
    CHUNK_BYTES,
    CHUNK_EVENTS,
    compute_chunk_size,
    run_jobs,
    split_range,
)
from colibri.query.calls import list_calls
from colibri.query.integrity import check_contents
from colibri.store import events
from colibri.store.files import FilePath, open_atomic_writer, translate_file_errors
from colibri.store.user_files import get_size_bytes, resolve_output_file
from colibri.verify.erasures import check_erasures
from colibri.verify.projections import check_control_keys, list_control_keys, read_control_keys
from colibri.witness.cosignatures import Cosigned
from colibri.witness.history import Submission, attach_consistency_proof, read_consistency_proof


class Exported(Counts, kw_only=True):
    path: str
    size_in_bytes: int
    scope: BundleScope
    size: int
    """The number of events covered by the bundle's checkpoint."""
    checkpoint: str
    verifier_key: str
    message: str | None = None


class _Chunk(msgspec.Struct, kw_only=True):
    """The lines for the events before `end`, which is below `requested_end` if they are large."""

    end: int
    requested_end: int
    lines: list[tuple[int, bytes]] = []
    counts: Counts = msgspec.field(default_factory=Counts)
    optional_erasures: dict[int, Counts] = {}
    """Erasures outside the scope, by `seq`. Each is written only if an exported event cites it."""
    cited_erasures: set[int] = set()
    cosignatures: dict[int, tuple[str, int]] = {}
    """The cosigner and size of each cosignature, by `seq`. `counts` does not include them."""
    matched_ids: set[tuple[str, str | None]] = set()
    """The (field, value) pairs of the tasks, sessions and withheld records in the chunk."""


def make_scope(
    tasks: Iterable[str],
    sessions: Iterable[str],
    since: str | datetime | None,
    until: str | datetime | None,
    no_content: bool,
    withhold: Iterable[str],
) -> BundleScope:
    """Validate and normalize the arguments of an export; raise InvalidParams if one is invalid."""
    scope = BundleScope(
        tasks=_normalize_ids("tasks", tasks),
        sessions=_normalize_ids("sessions", sessions),
        since=None if since is None else parse_timestamp("since", since),
        until=None if until is None else parse_timestamp("until", until, end_of_day=True),
        no_content=bool(no_content),
        withheld=_normalize_ids("withhold", withhold),
    )
    if scope.since and scope.until and scope.since > scope.until:
        raise InvalidParams(
            f"since ({scope.since}) is later than until ({scope.until}); swap them."
        )
    _check_scope_size(scope)
    return scope


def export_bundle(
    reader: LogReader,
    path: FilePath,
    scope: BundleScope,
    since_checkpoint: str | None,
    submission: Submission | None = None,
    recipients: Sequence[Recipient] = (),
) -> Iterator[Progress | Exported]:
    """Write the bundle of `scope` to `path` atomically; yield progress, then the result.

    The bundle ends at the checkpoint of `submission`, unless a concurrent erasure extends it.
    """
    require_signer(reader)
    output_file = resolve_output_file(path, reader.store)
    paired_ids = _find_paired_action_ids(reader, scope.withheld)
    scope = msgspec.structs.replace(scope, withheld=(*scope.withheld, *paired_ids))
    _check_scope_size(scope)
    since_size = None if since_checkpoint is None else _verify_since_size(reader, since_checkpoint)
    with (
        translate_file_errors(f"write {output_file}"),
        open_atomic_writer(output_file) as file,
        open_encrypting_writer(file, recipients) as stream,
    ):
        writer = _BundleWriter(reader, stream, scope, paired_ids)
        cosigned_head = submission.signed if submission else None
        while not writer.is_complete():
            signed, cosigned_head = cosigned_head or sign_log(reader), None
            key = load_signing_key(reader, signed.key)
            unsigned_count = max(0, reader.size - signed.head.size) * reader.store.read_only
            yield from writer.write_events(signed.head.size)
        writer.check_matches()
        cosignatures = [*submission.cosigned.values()] if submission else []
        writer.write_trailer(signed, key, since_size, cosignatures)
    messages = []
    if paired_ids:
        messages.append(
            "The other half of each withheld call is withheld too, because it may contain the "
            f"same input (actions: {len(paired_ids):,})."
        )
    if submission and submission.errors:
        messages.append(
            "A witness or authority did not sign this bundle, so it covers only the events "
            f"that it signed earlier. {' '.join(submission.errors.values())}"
        )
    if submission and submission.signed != signed:
        messages.append("No witness has signed the last events, of a new erasure; export again.")
    if unsigned_count:
        messages.append(
            f"The last {unsigned_count:,} events are omitted: no checkpoint covers them yet, and "
            "a read-only store cannot sign one."
        )
    yield Exported(
        *msgspec.structs.astuple(writer.counts),
        path=str(output_file),
        size_in_bytes=get_size_bytes(output_file),
        scope=scope,
        size=signed.head.size,
        checkpoint=signed.note,
        verifier_key=str(signed.key),
        message=" ".join(messages) or None,
    )


class _BundleWriter:
    def __init__(
        self, reader: LogReader, file: IO[bytes], scope: BundleScope, paired_ids: list[str]
    ) -> None:
        """Write the header. `paired_ids` are withheld, but need not match an exported record."""
        self.counts = Counts()
        self._reader, self._file, self._selection = reader, file, BundleSelection(scope)
        self._digest, self._line_count = sha256(), 0
        self._scanned_size = self._next_seq = 0
        self._pending_erasures: set[int] = set()
        self._cosignature_filter = CosignatureFilter()
        self._unmatched_ids: set[tuple[str, str | None]] = {
            *(("task_id", id) for id in scope.tasks),
            *(("session_id", id) for id in scope.sessions),
            *(("id", id) for id in set(scope.withheld).difference(paired_ids)),
        }
        self._write_lines([encode_line(BundleLine(colibri_bundle=BUNDLE_VERSION, scope=scope))])

    def is_complete(self) -> bool:
        """Return False until every cited erasure is written; a concurrent one extends the scan."""
        return bool(self._scanned_size) and not self._pending_erasures

    def write_events(self, size: int) -> Iterator[Progress]:
        """Write the selected events between the scanned size and `size`."""
        reader, start, selection = self._reader, self._scanned_size, self._selection
        if size <= start:
            raise NotAnchored(
                "No checkpoint covers the latest events yet, and a read-only store cannot sign "
                "one; run `colibri checkpoint` where the store is writable."
            )
        self._select_sessions(start, size)
        chunk_size = compute_chunk_size(reader)
        ranges = split_range(reader, start, size, chunk_size)
        jobs = (partial(_export_chunk, selection, *span) for span in ranges)
        for chunk in run_jobs(reader, jobs, (size - start) // chunk_size):
            self._write_chunk(chunk)
            while chunk.end < chunk.requested_end:
                chunk = _export_chunk(selection, chunk.end, chunk.requested_end, reader)
                self._write_chunk(chunk)
            yield Progress(done=chunk.end, total=size)
        deferred_lines = self._cosignature_filter.flush_lines()
        self.counts.event_count += len(deferred_lines)
        self._write_event_lines(deferred_lines)
        self._scanned_size = size

    def check_matches(self) -> None:
        """Raise NotFound for an unmatched id: a typo must not omit a task or disclose content."""
        scope = self._selection.scope
        suffix = " in that time range" if scope.has_time_range else ""
        for field, id in sorted(self._unmatched_ids):
            if field == "id":
                raise NotFound(f"Cannot withhold {id!r}: no record in this bundle has that id.")
            kind = field.removesuffix("_id")
            raise NotFound(f"The log has no events for {kind} {id!r}{suffix}; list the {kind}s.")
        if scope.has_time_range and not self.counts.record_count + self.counts.action_count:
            raise NoRecords("There is no record in that time range; widen since and until.")

    def write_trailer(
        self,
        signed: SignedHead,
        key: SigningKey,
        since_size: int | None,
        cosignatures: list[Cosigned],
    ) -> None:
        """Write the proof of the final gap, the checkpoint and the signed statement."""
        size = signed.head.size
        line = BundleLine(
            checkpoint=signed.note, verifier_key=str(signed.key), since_size=since_size
        )
        line.cosignatures = [
            attach_consistency_proof(self._reader, cosigned, size) for cosigned in cosignatures
        ] or None
        if since_size is not None:
            if since_size > size:
                raise NotAnchored(
                    f"since_checkpoint covers {since_size:,} events, but this store's latest "
                    f"checkpoint covers only {size:,}."
                )
            roots = read_consistency_proof(self._reader, since_size, size)
            line.consistency_proof = [root.hex() for root in roots]
        gap_lines = self._encode_gaps([(self._next_seq, size)] if self._next_seq < size else [])
        self._write_lines([*gap_lines.values(), encode_line(line)])
        statement = Statement(
            created_at=format_timestamp(get_time_ms()),
            scope=self._selection.scope,
            counts=self.counts,
            line_count=self._line_count,
            sha256=self._digest.hexdigest(),
        )
        self._write_lines([encode_line(BundleLine(statement=sign_statement(statement, key)))])

    def _select_sessions(self, start: int, end: int) -> None:
        """Read session starts from the log, so that an edited index cannot exclude a session."""
        selection = self._selection
        if selection.scope.has_ids:  # a link may follow the successors of the linked session
            for entry in self._scan_entries(start, end, b'"conversation_id":'):
                if type(entry) is Action and self._reader.trusted.is_authentic(entry.seq):
                    selection.add_session_link(entry)
            for entry in self._scan_entries(start, end, encode_field("kind", "session_start")):
                if type(entry) is SessionStart:
                    selection.add_session_start(entry)

    def _scan_entries(self, start: int, end: int, pattern: bytes) -> Iterator[Entry]:
        conn = self._reader.conn
        while rows := events.read_range(conn, start, end, CHUNK_EVENTS, containing=[pattern]):
            yield from decode_rows(rows)
            start = rows[-1][0] + 1

    def _write_chunk(self, chunk: _Chunk) -> None:
        pending, optional = self._pending_erasures, chunk.optional_erasures
        pending |= chunk.cited_erasures
        self._unmatched_ids -= chunk.matched_ids
        rows = [row for row in chunk.lines if row[0] not in optional or row[0] in pending]
        for counts in (chunk.counts, *(optional[seq] for seq, _ in rows if seq in optional)):
            for field in Counts.__struct_fields__:
                setattr(self.counts, field, getattr(self.counts, field) + getattr(counts, field))
        pending.difference_update(seq for seq, _ in rows)
        counted_count = len(rows) - len(chunk.cosignatures)
        if not self._selection.scope.is_whole_store:
            rows = self._cosignature_filter.filter_lines(rows, chunk.cosignatures)
        self.counts.event_count += len(rows) - counted_count
        self._write_event_lines(rows)

    def _write_event_lines(self, rows: list[tuple[int, bytes]]) -> None:
        gaps = []
        for seq, _ in rows:
            if seq > self._next_seq:
                gaps.append((self._next_seq, seq))
            self._next_seq = seq + 1
        gap_lines, lines = self._encode_gaps(gaps), []
        for seq, line in rows:
            lines += [gap_lines[seq], line] if seq in gap_lines else [line]
        self._write_lines(lines)

    def _encode_gaps(self, gaps: list[tuple[int, int]]) -> dict[int, bytes]:
        """Return the proof line for each range of omitted events, keyed by the range's end."""
        nodes_by_end = {end: list(list_gap_nodes(start, end)) for start, end in gaps}
        all_nodes = (node for nodes in nodes_by_end.values() for node in nodes)
        hashes = events.read_nodes(self._reader.conn, all_nodes)
        try:
            return {
                end: encode_line(BundleLine(proof=[hashes[node].hex() for node in nodes], next=end))
                for end, nodes in nodes_by_end.items()
            }
        except KeyError as error:
            raise DamagedStore(f"Tree node {error} is missing; run `colibri verify`.") from None

    def _write_lines(self, lines: list[bytes]) -> None:
        data = b"\n".join([*lines, b""])
        self._digest.update(data)
        self._line_count += len(lines)
        self._file.write(data)


def _export_chunk(selection: BundleSelection, start: int, end: int, reader: LogReader) -> _Chunk:
    """Encode the selected events of [start, end). Runs in a worker.

    Unselected entries are verified too, so that a relabelled record is not silently omitted.
    """
    chunk, scope = _Chunk(end=end, requested_end=end), selection.scope
    with reader.snapshot():
        rows = events.read_range(reader.conn, start, end)
        entries = decode_rows(rows)
        _raise_on_findings(check_range(reader, start, end, rows, entries))
        check_kinds(reader.conn, rows, entries)
        if any(type(e) is Unreadable and reader.trusted.is_authentic(e.seq) for e in entries):
            raise DamagedStore(
                f"An event between {start} and {end - 1} cannot be decoded; run `colibri verify`."
            )
        if not scope.is_whole_store:
            optional = chunk.optional_erasures = {
                entry.seq: Counts()
                for entry in entries
                if type(entry) is Erasure and not selection.is_included(entry)
            }
            entries = [e for e in entries if e.seq in optional or selection.is_included(e)]
        # a selection omits the holds, so its verifier cannot check them
        if not scope.is_whole_store:
            holds = [key for key in list_control_keys(rows) if key[0] == "hold"]
            _raise_on_findings(check_control_keys(holds, read_control_keys(reader)))
            _raise_on_findings(check_erasures(reader, entries, anchored_size=0))
        entry_bytes = {row[0]: row[1] for row in rows}
        if invalid := _encode_events(reader, selection, entries, entry_bytes, chunk):
            result = check_contents(reader, [invalid], allow_offline_archives=True)
            _raise_on_findings(result.findings)
            if result.unchecked_count:
                raise DamagedStore(
                    f"Nothing was exported: event {invalid.seq} is in an archive that is missing "
                    f"from {reader.store.archive_dir}. Restore it, or export with --no-content."
                )
            raise DamagedStore(f"Cannot read the content of event {invalid.seq}; retry the export.")
    if scope.has_ids or scope.withheld:
        for field in "task_id", "session_id":
            chunk.matched_ids |= {
                (field, getattr(e, field, None)) for e in entries if type(e) is not Erasure
            }
        chunk.matched_ids |= {("task_id", e.conversation_id) for e in entries if type(e) is Action}
        withheld_ids = selection.withheld & {getattr(entry, "id", "") for entry in entries}
        chunk.matched_ids |= {("id", id) for id in withheld_ids}
    return chunk


def _encode_events(
    reader: LogReader,
    selection: BundleSelection,
    entries: list[Entry],
    entry_bytes: dict[int, bytes],
    chunk: _Chunk,
) -> Entry | None:
    """Append the lines of `entries` to `chunk`; return the first entry with invalid content."""
    erased_by = find_covering_spans(reader.read_control_events(Erasure), entries) if entries else {}
    invalid_ranges = list_invalid_ranges(reader)
    disclosed = [
        entry
        for entry in ([] if selection.scope.no_content else entries)
        if entry.content_hash
        and entry.seq not in erased_by
        and not is_in_ranges(invalid_ranges, entry.seq)
        and getattr(entry, "id", None) not in selection.withheld
    ]
    bodies, disclosed_seqs = load_contents(reader, disclosed), {entry.seq for entry in disclosed}
    size_bytes = 0
    for entry in entries:
        if size_bytes > CHUNK_BYTES:
            chunk.end = entry.seq
            break
        if type(entry) is Unreadable:
            line = BundleLine(invalid_entry=entry_bytes[entry.seq])
        else:
            line = BundleLine(entry_bytes[entry.seq].decode(), erased_by=erased_by.get(entry.seq))
        if entry.seq in disclosed_seqs:
            if (body := next(bodies)[2]) is None or check_body(entry, body):
                return entry
            line.content = body.decode(errors="replace")
        elif line.erased_by:
            chunk.cited_erasures.add(line.erased_by)
        elif not is_in_ranges(invalid_ranges, entry.seq):
            line.withheld = entry.content_hash is not None
        if type(entry) is Cosignature and (head := try_parse_head(entry.checkpoint)):
            chunk.cosignatures[entry.seq] = entry.cosigner, head.size
            proof = read_consistency_proof(reader, min(head.size, entry.seq), entry.seq)
            line.consistency_proof = [node.hex() for node in proof]
        else:
            count_line(chunk.optional_erasures.get(entry.seq, chunk.counts), entry, line)
        chunk.lines.append((entry.seq, data := encode_line(line)))
        size_bytes += len(data)
    return None


def _raise_on_findings(findings: Sequence[Finding]) -> None:
    if findings:
        raise DamagedStore(f"Nothing was exported. {findings[0].message}")


def _check_scope_size(scope: BundleScope) -> None:
    if len(encode_line(scope)) > MAX_NOTE_BYTES - 4096:
        raise InvalidParams(
            "tasks, sessions and withhold exceed the statement's limit of 1 MiB; split the export."
        )


def _normalize_ids(field: str, ids: Iterable[str]) -> tuple[str, ...]:
    values = [ids] if isinstance(ids, str) else list(ids)
    for value in values:
        check_name(field, value)
    return tuple(dict.fromkeys(values))


def _find_paired_action_ids(reader: LogReader, ids: Sequence[str]) -> list[str]:
    """Return the ids of the other actions that share a call with an action in `ids`."""
    with reader.snapshot():
        actions = [record for id in ids if isinstance(record := lookup_record(reader, id), Action)]
        calls, seqs = list_calls(reader, actions), {action.seq for action in actions}
    return [action.id for call in calls for action in call.actions if action.seq not in seqs]


def _verify_since_size(reader: LogReader, note: str) -> int:
    """Return the size of the checkpoint `note`; raise Conflict unless the log extends it."""
    with reader.snapshot():
        result = verify_checkpoint(reader, note, "the earlier checkpoint")
    if isinstance(result, Finding):
        raise Conflict(f"Nothing was exported. {result.message}")
    return result.head.size

"""Check the usage sums against the log without reading the whole log each time.

A digest of each month's sums is attested at some size of the log. The current sums, minus those of
the authentic events since then, must have the same digests.
"""

import threading
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from hashlib import sha256
from operator import sub

import msgspec

from colibri.core.authentication import Ranges, is_in_ranges
from colibri.core.entries import Entry, SessionStart, encode_entry, encode_field
from colibri.core.findings import RESTORE_ADVICE, Finding, Progress, make_drift_finding
from colibri.projections.attestations import (
    Attestation,
    is_range_in_tree,
    read_attestation,
    write_attestation,
)
from colibri.projections.definitions import SESSIONS, USAGE, decode_rows, sum_entries
from colibri.projections.reader import LogReader
from colibri.projections.workers import CHUNK_EVENTS, split_range
from colibri.store import events
from colibri.store.tables import Sums

_ATTESTATION_NAME = "digests of usage"
_START_KIND = encode_field("kind", "session_start")
_MONTH_CHARS = len("YYYY-MM")


class MonthDigests(msgspec.Struct, frozen=True):
    """The usage digests of the first `size` events, whose tree has `frontier`."""

    size: int = 0
    frontier: list[bytes] = []
    digests: dict[str, bytes] = {}
    unauthenticated_months: frozenset[str] = frozenset()
    """The months whose sums include an unauthenticated event."""
    start_count: int = 0
    starts_digest: bytes = b""
    """A hash chain over the session starts, which assign usage to projects and conversations."""


class _DigestCache:
    """The latest digests of an open log, which may be read-only."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.digests = MonthDigests()
        self.ranges: Ranges = ()


def _hash_sums(sums: dict[str, Sums], sorted_keys: list[str]) -> bytes | None:
    rows = sorted_keys, [*map(sums.__getitem__, sorted_keys)]
    return sha256(msgspec.msgpack.encode(rows)).digest() if sorted_keys else None


def _hash_starts(digest: bytes, starts: Iterable[Entry]) -> bytes:
    for start in starts:
        digest = sha256(digest + encode_entry(start)).digest()
    return digest


def _split_by_month(sorted_keys: list[str]) -> dict[str, list[str]]:
    months, start = {}, 0
    while start < len(sorted_keys):
        month = sorted_keys[start][:_MONTH_CHARS]
        end = bisect_right(sorted_keys, month, start, key=lambda key: key[:_MONTH_CHARS])
        months[month], start = sorted_keys[start:end], end
    return months


def _make_mismatch_finding(month: str) -> Finding:
    return make_drift_finding(str(USAGE.sums), f"has incorrect values for {month!r}")


def read_checked_sums(
    reader: LogReader, low: str, high: str
) -> tuple[dict[str, Sums], bool, Finding | None]:
    """Return the sums in [low, high], whether all are authentic, and any evidence of an edit.

    The caller must verify the snapshot's root against the anchor.
    """
    first_month, last_month = low[:_MONTH_CHARS], high[:_MONTH_CHARS]
    sums = reader.read_sums(USAGE, first_month, f"{last_month}~")
    keys = sorted(sums)
    digests = {month: _hash_sums(sums, group) for month, group in _split_by_month(keys).items()}
    for key in keys[: bisect_left(keys, low)] + keys[bisect_right(keys, high) :]:
        sums.pop(key, None)
    if isinstance(expected := _load_current_digests(reader), Finding):
        return sums, False, expected
    months = [m for m in sorted({*digests, *expected.digests}) if first_month <= m <= last_month]
    for month in months:
        if digests.get(month) != expected.digests.get(month):
            return sums, False, _make_mismatch_finding(month)
    return sums, expected.unauthenticated_months.isdisjoint(months), None


def read_checked_starts(reader: LogReader, max_count: int) -> list[SessionStart] | None:
    """Return every session's start, or None if they differ from the log or exceed `max_count`.

    For many starts, this is much faster than an inclusion proof for each.
    """
    expected = _load_current_digests(reader)
    if isinstance(expected, Finding) or expected.start_count > max_count or reader.trusted.ranges:
        return None
    heads = reader.read_heads_between(SESSIONS, "", "\U0010ffff").values()
    entries = reader.read_entries(head.first_seq for head in heads)
    starts = [entry for entry in entries if type(entry) is SessionStart]
    return starts if _hash_starts(b"", starts) == expected.starts_digest else None


def _read_saved_digests(reader: LogReader) -> MonthDigests:
    attestation = read_attestation(reader, _ATTESTATION_NAME)
    if attestation is None:
        return MonthDigests()
    return msgspec.msgpack.decode(attestation.digest, type=MonthDigests)


def _load_current_digests(reader: LogReader) -> MonthDigests | Finding:
    """Extend the cached or saved digests to the size of the snapshot."""
    cache = reader.get_shared(_DigestCache)
    with cache.lock:  # concurrent queries wait for one scan
        old = cache.digests if cache.ranges == reader.trusted.ranges else MonthDigests()
        if not 0 < old.size <= reader.size or old.frontier != _read_frontier(reader, old.size):
            old = _read_saved_digests(reader)
        result = old if old.size == reader.size else _extend_digests(reader, old)
        if not isinstance(result, Finding):
            cache.digests, cache.ranges = result, reader.trusted.ranges
        return result


def _read_frontier(reader: LogReader, size: int) -> list[bytes]:
    is_current = size == reader.size
    return reader.trusted.frontier if is_current else events.read_frontier(reader.conn, size)


def _extend_digests(reader: LogReader, old: MonthDigests) -> MonthDigests | Finding:
    added: dict[str, Sums] = {}
    unauthenticated_months = set(old.unauthenticated_months)
    start_count, starts_digest = old.start_count, old.starts_digest
    ranges = reader.trusted.ranges
    for start, end in split_range(reader, old.size, reader.size, CHUNK_EVENTS):
        rows = events.read_range(reader.conn, start, end)
        if not is_range_in_tree(reader, start, end, rows):
            location = f"events {start} to {end - 1}"
            message = f"One of the {location} is missing or was modified; {RESTORE_ADVICE}."
            return Finding(kind="altered", place=location, message=message, seq=start)
        # A forged entry need not be canonical, so decode it whatever its bytes are.
        forged_seqs = {seq for seq, _, _ in rows if is_in_ranges(ranges, seq)} if ranges else set()
        entries = decode_rows(row for row in rows if b'_tokens"' in row[1] or row[0] in forged_seqs)
        sum_entries(USAGE, entries, added)
        starts = decode_rows(row for row in rows if _START_KIND in row[1])
        start_count, starts_digest = start_count + len(starts), _hash_starts(starts_digest, starts)
        if forged_seqs:
            forged_keys = USAGE.get_index_keys([e for e in entries if e.seq in forged_seqs])
            unauthenticated_months.update(key[:_MONTH_CHARS] for key, _ in forged_keys)
    digests = dict(old.digests)
    for month, keys in _split_by_month(sorted(added)).items():
        current = reader.read_sums(USAGE, month, f"{month}~")
        previous = _subtract_sums(current, {key: added[key] for key in keys})
        if previous is None or _hash_sums(previous, sorted(previous)) != digests.get(month):
            return _make_mismatch_finding(month)
        digests[month] = _hash_sums(current, sorted(current)) or b""
    frontier = reader.trusted.frontier
    return MonthDigests(
        reader.size,
        frontier,
        digests,
        frozenset(unauthenticated_months),
        start_count,
        starts_digest,
    )


def _subtract_sums(current: dict[str, Sums], added: dict[str, Sums]) -> dict[str, Sums] | None:
    """Return the sums `current` minus `added`, or None if no such sums exist."""
    previous = dict(current)
    for key, sums in added.items():
        if (row := previous.pop(key, None)) is None:
            return None
        if row != sums:
            previous[key] = (row[0], *map(sub, row[1:], sums[1:]))
    return previous


def needs_usage_attestation(reader: LogReader) -> bool:
    """Return whether a new process would scan more than one chunk. Call inside a snapshot."""
    trusted, lag = reader.trusted, reader.size - _read_saved_digests(reader).size
    return lag > CHUNK_EVENTS and trusted.has_mac and trusted.is_complete


def attest_usage(reader: LogReader) -> Iterator[Progress]:
    """Save the current digests for other processes. The scan holds no lock on the store."""
    with reader.snapshot():
        if not needs_usage_attestation(reader):
            return
        if isinstance(digests := _load_current_digests(reader), Finding):
            return
    yield Progress(done=digests.size, total=digests.size)
    with reader.conn.transaction():
        reader.refresh()
        attestation = Attestation(digests.size, msgspec.msgpack.encode(digests))
        if events.read_frontier(reader.conn, digests.size) == digests.frontier:
            write_attestation(reader, _ATTESTATION_NAME, attestation)

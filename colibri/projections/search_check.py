"""Check the search index against the log."""

import logging
from array import array
from collections.abc import Generator, Iterator
from functools import partial
from typing import NamedTuple

from colibri.core.entries import Erasure
from colibri.core.errors import DamagedStore
from colibri.core.findings import Finding, Progress, make_drift_finding
from colibri.projections.attestations import write_attestation
from colibri.projections.reader import LogReader
from colibri.projections.search_index import (
    describe_segment,
    get_attestation_name,
    is_attested,
    list_erased_seqs,
    read_documents,
    read_indexed_size,
)
from colibri.projections.workers import compute_chunk_size, run_jobs, split_range
from colibri.store.backends import open_search_index
from colibri.store.search import UNREAD, Match

logger = logging.getLogger("colibri.projections")

_PROBE_INTERVAL_TOKENS = 64


def check_index(reader: LogReader, *, attest: bool = False) -> Iterator[Progress]:
    """Compare each segment with its attestation or, as a fallback, with its records.

    The last Progress carries any finding. Appends, erasures and replays may run concurrently.
    With `attest`, check only the segments that can be attested, and attest those that pass.
    """
    start, index = 0, open_search_index(reader.conn)
    while True:
        try:
            with reader.snapshot():
                size, indexed, attestation = read_indexed_size(reader), None, None
                if start >= size or (attest and not reader.trusted.has_mac):
                    return
                segment, _, end = index.list_segments(start, size)[0]
                if not (is_attested(reader, segment, end) and segment.has_valid_pages()):
                    if attest and not (attestation := describe_segment(reader, segment, end)):
                        return
                    indexed = _sum_indexed_tokens(reader, start, end)
        except DamagedStore as error:
            logger.debug("Cannot scan the search index: %s", error)
            yield _make_finding_progress(0, make_drift_finding("search", "is corrupt"))
            return
        if indexed:
            wrong_seq, is_exact = yield from _compare_tokens(reader, indexed, size)
            if wrong_seq is not None:
                description = f"has the wrong tokens for event {wrong_seq}"
                yield _make_finding_progress(size, make_drift_finding("search", description))
                return
            if attestation and is_exact and start == segment.first_seq:
                with reader.conn.transaction():
                    reader.refresh()
                    if attestation == describe_segment(reader, segment, end):
                        write_attestation(reader, get_attestation_name(segment), attestation)
        yield Progress(done=end, total=size)
        start = end


class _IndexedTokens(NamedTuple):
    """The index's data, in one snapshot, for the events from `start`."""

    start: int
    sums: "array[int]"
    """Each event's sum of token hashes."""
    unread_seqs: set[int]
    """The records that were indexed without content."""
    pending_seqs: set[int]
    """The erased records whose tokens may remain."""
    erasure_count: int


def _compare_tokens(
    reader: LogReader, indexed: _IndexedTokens, total: int
) -> Generator[Progress, None, tuple[int | None, bool]]:
    """Return the first event whose tokens differ from the `indexed` ones, or None.

    Also return whether every record was compared with authentic content, without an exemption.
    """
    start, sums, unread, pending_seqs, erasure_count = indexed
    chunk_size, is_exact = compute_chunk_size(reader), True
    jobs = (
        partial(read_documents, *chunk, unread_seqs=unread.intersection(range(*chunk)))
        for chunk in split_range(reader, start, start + len(sums), chunk_size)
    )
    for batch in run_jobs(reader, jobs, len(sums) // chunk_size):
        is_exact &= batch.is_authentic
        for seq, text in batch.documents:
            tokens = text.split(" ")
            is_offline = UNREAD in tokens and seq not in unread
            difference = (sums[seq - start] - sum(map(hash, tokens))) % 2**64
            sums[seq - start] = 0 if is_offline else difference
            is_exact &= not is_offline
        yield Progress(done=batch.end, total=total)
    with reader.snapshot():
        new_erasures = reader.read_control_events(Erasure)[erasure_count:]
    for seq, difference in enumerate(sums, start):
        has_drift = difference and seq not in pending_seqs
        if has_drift and not any(span.first_seq <= seq <= span.last_seq for span in new_erasures):
            return seq, False
    return None, is_exact and not any(sums)


def _sum_indexed_tokens(reader: LogReader, start: int, end: int) -> _IndexedTokens:
    sums, unread = array("Q", bytes(8 * (end - start))), set()
    index = open_search_index(reader.conn)
    for count, (token, seqs) in enumerate(index.iterate_postings(start, end)):
        # A scan can succeed on an index whose lookups fail, so look up a sample of tokens.
        if count % _PROBE_INTERVAL_TOKENS == 0 and not index.find_matches(
            Match("AND", [token]), start, seqs[0] + 1, 1
        ):
            raise DamagedStore(f"The search index cannot find the token {token!r}.")
        token_hash = hash(token)
        if token == UNREAD:
            unread.update(seqs)
        for seq in seqs:
            sums[seq - start] = (sums[seq - start] + token_hash) % 2**64
    erasure_count = len(reader.read_control_events(Erasure))
    return _IndexedTokens(start, sums, unread, set(list_erased_seqs(reader, end)), erasure_count)


def _make_finding_progress(done: int, finding: Finding) -> Progress:
    return Progress(done=done, total=done, findings=[finding], finding_count=1)

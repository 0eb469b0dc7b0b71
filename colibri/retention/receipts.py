"""The receipt of an erasure, and the hash that binds its claims to the log."""

from collections.abc import Sequence

import msgspec

from colibri.core.canonical import canonicalize, hash_content
from colibri.core.entries import Entry, Erasure
from colibri.query.proofs import Proof

NOTE = (
    "Erasure does not reach backups, bundles or reports made earlier, or copies of archive files. "
    "Ids, names, times and hashes stay in the log."
)
SERVER_NOTE = (
    " PostgreSQL keeps the bytes in its WAL until that is recycled, and in any WAL archive, base "
    "backup, dump or delayed standby until that is deleted or catches up."
)


class MatchContext(msgspec.Struct, frozen=True):
    seq: int
    id: str | None
    """None for an intent or a reason."""
    context: str
    """The occurrence with the text around it."""


class Receipt(msgspec.Struct, frozen=True, kw_only=True):
    dry_run: bool
    erased_count: int
    """Thoughts and actions, and any sessions' intents and operators' reasons."""
    already_erased_count: int
    spooled_count: int
    """Captured events that were removed before they reached the log."""
    held_count: int
    """In a dry run: events that a hold protects. A nonzero count blocks the erasure."""
    unsearched_count: int
    """In a dry run: records that could not be searched for the text."""
    other_case_count: int
    """Unerased events that contain the text in another letter case."""
    ids: list[str]
    """The ids of the first 1,000 erased records."""
    other_halves: list[str]
    """The ids of the first 1,000 unerased actions that are paired with an erased one."""
    events: list[int]
    """The `seq` of the erasure events, from this run or an earlier one."""
    proofs: list[Proof]
    """An inclusion proof for each of `events`."""
    warnings: list[str]
    note: str = NOTE
    near_match_count: int = 0
    """Unerased events that contain the text only inside a longer token."""
    matches: list[MatchContext] = []
    """In a dry run: the first 1,000 events that contain the text."""
    near_matches: list[MatchContext] = []
    """In a dry run: the first 1,000 events that match only in a longer token or another case."""


def hash_claims(
    erased_count: int, already_erased_count: int, ids: list[str], events: list[int]
) -> str:
    """Return the `receipt_hash` of an erasure's last event."""
    return hash_content(canonicalize([erased_count, already_erased_count, ids, events]))


def is_receipt_consistent(receipt: Receipt, entries: Sequence[Entry]) -> bool:
    """Return whether the claims of `receipt` match `entries`, the entries of its proofs."""
    events = [entry for entry in entries if isinstance(entry, Erasure)]
    seqs = [event.seq for event in events]
    if len(events) < len(entries) or not receipt.events == seqs == sorted(set(seqs)):
        return False
    if receipt.dry_run or receipt.held_count or receipt.unsearched_count:
        return False
    if not (receipt.erased_count or receipt.ids):  # a repeated erasure appends no events
        covered_count = sum(event.last_seq + 1 - event.first_seq for event in events)
        return 0 < receipt.already_erased_count <= covered_count
    counts = receipt.erased_count, receipt.already_erased_count
    if not all(0 <= count <= seqs[-1] for count in counts):
        return False
    return events[-1].receipt_hash == hash_claims(*counts, receipt.ids, seqs)

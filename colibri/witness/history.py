"""The cosignature events of a store: appending, finding and verifying them."""

from collections.abc import Iterator, Sequence
from functools import partial

import msgspec

from colibri.append.batch import Request, WriteBatch
from colibri.checkpoints.cosigners import HistoryConflict
from colibri.checkpoints.signer import SignedHead
from colibri.core import tree
from colibri.core.entries import Cosignature, Entry
from colibri.core.findings import Finding, make_rewrite_finding
from colibri.core.notes import TreeHead, parse_unverified_head, try_parse_head
from colibri.projections.definitions import CONTROL_EVENTS, COSIGNER, decode_rows
from colibri.projections.reader import LogReader
from colibri.store import events
from colibri.witness.bounds import WitnessCheck
from colibri.witness.cosignatures import Cosigned

_SCAN_BATCH_EVENTS = 4096
_MAX_CANDIDATE_EVENTS = 8
"""The number of one cosigner's consecutive events that a search examines."""


class Submission(msgspec.Struct):
    """The responses of several cosigners to one checkpoint, by their ids."""

    signed: SignedHead
    cosigned: dict[str, Cosigned] = {}
    errors: dict[str, str] = {}
    conflicts: dict[str, HistoryConflict] = {}


class AppendCosignatures(Request[None]):
    def __init__(self, cosigned_by_id: dict[str, Cosigned]) -> None:
        self._cosigned_by_id = cosigned_by_id

    def stage_events(self, batch: WriteBatch) -> None:
        for id, cosigned in self._cosigned_by_id.items():
            # A failover may have lost the cosigned events since their submission.
            if is_log_prefix(batch.reader, parse_unverified_head(cosigned.checkpoint)):
                batch.add_event(
                    Cosignature, cosigner=id, checkpoint=cosigned.checkpoint, token=cosigned.token
                )


def is_log_prefix(reader: LogReader, head: TreeHead) -> bool:
    return head.size <= reader.size and [head.root] == events.read_roots(
        reader.conn, [(0, head.size)]
    )


def read_consistency_proof(reader: LogReader, old_size: int, size: int) -> list[bytes]:
    return events.read_roots(reader.conn, tree.list_consistency_spans(old_size, size))


def attach_consistency_proof(reader: LogReader, cosigned: Cosigned, size: int) -> Cosigned:
    """Return `cosigned` with the consistency proof from its checkpoint to `size`."""
    proof = read_consistency_proof(reader, parse_unverified_head(cosigned.checkpoint).size, size)
    return msgspec.structs.replace(cosigned, consistency_proof=[node.hex() for node in proof])


def read_latest_cosignatures(
    reader: LogReader, cosigner_id: str
) -> Iterator[tuple[Cosignature, TreeHead]]:
    """Yield the cosigner's last events, newest first, without verifying their signatures."""
    key, limit = COSIGNER + cosigner_id, _MAX_CANDIDATE_EVENTS
    seqs = reader.read_seqs(CONTROL_EVENTS, key, limit=limit, newest_first=True)
    return _parse_heads(reader.read_entries(seqs)[::-1])


def count_uncovered_events(reader: LogReader, size: int) -> int:
    """Return the number of events from `size` on, other than cosignatures."""
    keys = _list_cosigner_keys(reader)
    return reader.size - size - sum(len(reader.read_seqs(CONTROL_EVENTS, k, size)) for k in keys)


def find_covering_cosignatures(reader: LogReader, seq: int, latest: TreeHead) -> list[Cosigned]:
    """Return each cosigner's first checkpoint that covers `seq`, with its proof up to `latest`."""
    results, size = [], latest.size
    for key in _list_cosigner_keys(reader):
        seqs = reader.read_seqs(CONTROL_EVENTS, key, seq + 1, limit=_MAX_CANDIDATE_EVENTS)
        for entry, head in _parse_heads(reader.read_entries(seqs)):
            if seq < head.size and events.is_prefix(reader.conn, head, size, latest.root):
                results.append(
                    attach_consistency_proof(reader, Cosigned(entry.checkpoint, entry.token), size)
                )
                break
    return results


def _list_cosigner_keys(reader: LogReader) -> list[str]:
    return sorted(reader.read_heads_between(CONTROL_EVENTS, COSIGNER, f"{COSIGNER}~"))


def _parse_heads(entries: Sequence[Entry]) -> Iterator[tuple[Cosignature, TreeHead]]:
    for entry in entries:
        if type(entry) is Cosignature and (head := try_parse_head(entry.checkpoint)):
            yield entry, head


def scan_cosigned_log(
    reader: LogReader, head: TreeHead, check: WitnessCheck, scope_seqs: set[int] | None
) -> Iterator[list[Finding]]:
    """Add the events of the verified tree `head` to `check`, yielding after each batch.

    If `scope_seqs` is set, add only those events and the cosignatures. No index is trusted.
    """
    is_prefix = partial(events.is_prefix, reader.conn, size=head.size, root=head.root)
    frontier: list[bytes] = []
    for start in range(0, head.size, _SCAN_BATCH_EVENTS):
        end = min(start + _SCAN_BATCH_EVENTS, head.size)
        with reader.conn.snapshot():
            rows = events.read_range(reader.conn, start, end)
            for entry in decode_rows(rows):
                if scope_seqs is None or entry.seq in scope_seqs or type(entry) is Cosignature:
                    check.add_event(entry, is_prefix)
        if len(rows) != end - start:
            break
        tree.append_leaves(frontier, start, [row[1] for row in rows])
        yield []
    if tree.fold_frontier(frontier) != head.root:
        yield [make_rewrite_finding()]

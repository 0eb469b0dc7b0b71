"""Signed checkpoints, consistency proofs and inclusion proofs."""

import msgspec

from colibri.checkpoints.signer import (
    SignedHead,
    find_remote_signer,
    read_latest_checkpoint,
    sign_log,
)
from colibri.core import tree
from colibri.core.authentication import is_in_ranges
from colibri.core.entries import decode_entry
from colibri.core.errors import BadProof, DamagedStore, InvalidParams, NotAnchored
from colibri.core.limits import check_count
from colibri.projections.lookup import find_record
from colibri.projections.reader import LogReader
from colibri.query.verified import make_hidden_event_error
from colibri.store import events
from colibri.witness.cosignatures import Cosigned
from colibri.witness.history import find_covering_cosignatures


class Checkpoint(msgspec.Struct, frozen=True, omit_defaults=True):
    checkpoint: str
    verifier_key: str
    size: int
    consistency_proof: list[str] | None = None


class Proof(msgspec.Struct, frozen=True, omit_defaults=True):
    entry: str
    index: int
    proof: list[str]
    checkpoint: str
    verifier_key: str
    cosignatures: list[Cosigned] | None = None


def get_checkpoint(reader: LogReader, since_size: int | None) -> Checkpoint:
    """Return a checkpoint with a consistency proof from `since_size`. Call outside a snapshot."""
    if since_size is not None:
        check_count("since_size", since_size, 0)
    signed = sign_log(reader)
    size, proof = signed.head.size, None
    if since_size is not None:
        if since_size > size:
            raise InvalidParams(
                f"since_size is {since_size:,}, but the checkpoint has {size:,} events. If you "
                "hold a checkpoint of that size, the log was rolled back: verify against it."
            )
        with reader.snapshot():
            roots = events.read_roots(reader.conn, tree.list_consistency_spans(since_size, size))
        proof = [root.hex() for root in roots]
    return Checkpoint(signed.note, str(signed.key), size, proof)


def prove_record(reader: LogReader, id: str) -> Proof:
    """Return the inclusion proof of record `id`. May sign, so call it outside a snapshot."""
    note = read_latest_checkpoint(reader)
    with reader.snapshot():
        seq = find_record(reader, id).seq
        # The cached head stays valid while the checkpoint and the log size are unchanged.
        signed: SignedHead | None = reader.cache.get("signed")
        if signed and signed.note == note and signed.head.size == reader.size:
            return prove_event(reader, seq, signed)
    signed = reader.cache["signed"] = sign_log(reader, wait_for=seq + 1)
    with reader.conn.snapshot():
        return prove_event(reader, seq, signed)


def prove_event(reader: LogReader, seq: int, signed: SignedHead) -> Proof:
    """Return a verified inclusion proof of event `seq`; raise NotAnchored or DamagedStore."""
    head = signed.head
    if seq >= head.size:
        if remote := find_remote_signer(reader):
            raise NotAnchored(
                f"No checkpoint covers event {seq} yet; check that the signer is running at "
                f"{remote.signer}, and retry."
            )
        raise NotAnchored(
            f"No checkpoint covers event {seq} yet, and a read-only store cannot sign one; "
            "run `colibri checkpoint` where the store is writable."
        )
    if is_in_ranges(reader.trusted.ranges, seq):
        raise NotAnchored(f"Event {seq} is unauthenticated, so it has no proof.")
    proof = events.read_roots(reader.conn, tree.list_inclusion_spans(seq, head.size))
    entry = b"".join(data for _, data, _ in events.read_rows(reader.conn, [seq]))
    if reader.owner and not reader.is_visible(decode_entry(seq, entry)):
        raise make_hidden_event_error(seq)
    try:
        tree.check_inclusion(tree.hash_leaf(entry), seq, head.size, proof, head.root)
    except BadProof:
        raise DamagedStore(
            f"Event {seq} does not match the checkpoint, so it has no proof; run `colibri verify`."
        ) from None
    path, key = [node.hex() for node in proof], str(signed.key)
    cosignatures = find_covering_cosignatures(reader.unrestricted, seq, head)
    return Proof(entry.decode(), seq, path, signed.note, key, cosignatures or None)

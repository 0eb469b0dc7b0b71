"""Queries on a sealed session: its root, member proofs, diagnostics and attestation."""

import threading
import time

import msgspec

from colibri.append.sealing import read_members
from colibri.checkpoints.signer import sign_log
from colibri.core.entries import Record, Seal
from colibri.core.errors import DamagedStore, NotFinalized, NotFound
from colibri.core.limits import check_name
from colibri.core.session_tree import (
    MerkleTree,
    ProofStep,
    build_merkle_tree,
    compute_tree_depth,
    generate_proof,
    verify_proof,
)
from colibri.core.tree import hash_leaf
from colibri.projections.definitions import SESSIONS
from colibri.projections.lookup import find_record, make_session_not_found
from colibri.projections.reader import LogReader
from colibri.query.proofs import Proof, prove_event
from colibri.query.verified import verify_entries
from colibri.store import events

VERIFICATION_METHOD = "SHA256(LEFT || RIGHT)"
_MAX_CACHED_LEAVES = 250_000
_MAX_CACHED_TREES = 64


class Finalized(msgspec.Struct, frozen=True):
    session_id: str
    root_hash: str
    action_count: int
    tree_depth: int
    duration_ms: float


class SessionRoot(msgspec.Struct, frozen=True):
    session_id: str
    root_hash: str
    action_count: int
    thought_count: int
    finalized_at: str


class MemberProof(msgspec.Struct, frozen=True):
    action_id: str
    action_hash: str
    step_index: int
    proof_path: list[ProofStep]
    root_hash: str
    action_count: int
    proof_depth: int
    generation_time_ms: float


class Attestation(msgspec.Struct, frozen=True):
    session_id: str
    merkle_root: str
    action_count: int
    timestamp: str
    verification_method: str


class AttestedSeal(msgspec.Struct, frozen=True):
    attestation: Attestation
    seal: Proof


class TreeStatistics(msgspec.Struct, frozen=True):
    action_count: int
    tree_depth: int
    estimated_hash_computations: int
    root_hash: str
    finalized_at: str


class Diagnostics(msgspec.Struct, frozen=True):
    diagnostics: TreeStatistics


class SessionTreeCache:
    """A cache of recently built session trees, shared by a log's reader threads.

    The key is the tree's root and leaf count, so an entry cannot become stale.
    """

    def __init__(self) -> None:
        self._trees: dict[tuple[str, int], MerkleTree] = {}
        self._build_lock = threading.Lock()

    def add_tree(self, tree: MerkleTree) -> None:
        # Copy on write, so that lookups need no lock.
        trees, remaining_leaves = {}, _MAX_CACHED_LEAVES
        for candidate in (tree, *self._trees.values())[:_MAX_CACHED_TREES]:
            if (
                remaining_leaves := remaining_leaves - candidate.leaf_count
            ) >= 0 or candidate is tree:
                trees[candidate.root, candidate.leaf_count] = candidate
        self._trees = trees

    def get_proof_path(self, reader: LogReader, seal: Seal, leaf: bytes) -> list[ProofStep] | None:
        """Return the verified path from `leaf` to the root of `seal`, or None if none exists."""
        key = seal.root_hash, seal.action_count
        if (tree := self._trees.get(key)) is None:
            with self._build_lock:
                if (tree := self._trees.get(key)) is None:
                    self.add_tree(tree := build_merkle_tree(read_members(reader, seal).leaves))
        try:
            path = generate_proof(tree, leaf)
        except NotFound:
            return None
        return path if verify_proof(leaf, path, *key) else None


def get_elapsed_ms(start_time: float) -> float:
    return round(1000 * (time.perf_counter() - start_time), 3)


def find_seal(reader: LogReader, session_id: str) -> Seal:
    check_name("session_id", session_id)
    latest = reader.read_latest_entries(SESSIONS, [session_id]).get(session_id)
    if latest is None:
        raise make_session_not_found(session_id)
    if not isinstance(latest, Seal):
        raise NotFinalized(
            f"Session {session_id!r} is not sealed yet; seal it with merkle_finalize first."
        )
    return latest


def _find_verified_seal(reader: LogReader, session_id: str) -> Seal:
    seal = find_seal(reader, session_id)
    if (failure := verify_entries(reader, [seal]).get(seal.seq)) and failure.is_altered:
        raise DamagedStore(f"The seal of session {session_id!r} was altered; run merkle_audit.")
    return seal


def make_finalize_result(seal: Seal, start_time: float) -> Finalized:
    count = seal.action_count
    return Finalized(
        seal.session_id,
        seal.root_hash,
        count,
        compute_tree_depth(count),
        get_elapsed_ms(start_time),
    )


def get_session_root(reader: LogReader, session_id: str) -> SessionRoot:
    seal = _find_verified_seal(reader, session_id)
    return SessionRoot(
        session_id, seal.root_hash, seal.action_count, seal.thought_count, seal.timestamp
    )


def get_diagnostics(reader: LogReader, session_id: str) -> Diagnostics:
    seal = _find_verified_seal(reader, session_id)
    count = seal.action_count
    return Diagnostics(
        TreeStatistics(
            count, compute_tree_depth(count), 2 * count - 1, seal.root_hash, seal.timestamp
        )
    )


def make_attestation(seal: Seal) -> Attestation:
    return Attestation(
        seal.session_id, seal.root_hash, seal.action_count, seal.timestamp, VERIFICATION_METHOD
    )


def attest_seal(reader: LogReader, session_id: str) -> AttestedSeal:
    """Return the seal with its inclusion proof. May sign, so call it outside a snapshot."""
    with reader.snapshot():
        seal = find_seal(reader, session_id)
    signed = sign_log(reader)
    with reader.conn.snapshot():
        return AttestedSeal(make_attestation(seal), prove_event(reader, seal.seq, signed))


def prove_member(
    reader: LogReader, trees: SessionTreeCache, session_id: str, action_id: str
) -> MemberProof:
    start_time = time.perf_counter()
    seal, member, leaf = find_member(reader, session_id, action_id)
    if (path := trees.get_proof_path(reader, seal, leaf)) is None:
        raise DamagedStore(
            f"Record {action_id} does not hash to the root of session {session_id!r}, so it "
            "has no proof; run merkle_audit."
        )
    return MemberProof(
        action_id=action_id,
        action_hash=leaf.hex(),
        step_index=member.step_index or 0,
        proof_path=path,
        root_hash=seal.root_hash,
        action_count=seal.action_count,
        proof_depth=len(path),
        generation_time_ms=get_elapsed_ms(start_time),
    )


def find_member(reader: LogReader, session_id: str, action_id: str) -> tuple[Seal, Record, bytes]:
    """Return the seal, the member and the leaf hash of its currently stored entry."""
    seal, member = find_seal(reader, session_id), find_record(reader, action_id, field="action_id")
    if member.session_id != session_id:
        raise NotFound(
            f"Record {action_id} is not a member of session {session_id!r}; list that session's "
            "records to see their ids."
        )
    ((_, data, _),) = events.read_rows(reader.conn, [member.seq])
    return seal, member, hash_leaf(data)

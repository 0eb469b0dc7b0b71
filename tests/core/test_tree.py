import base64
import binascii
from functools import cache
from hashlib import sha256

import pytest
from hypothesis import given
from hypothesis import strategies as st

from colibri.core import tree
from colibri.core.errors import BadProof

LEAVES = tuple(b"leaf %d" % i for i in range(100))


def compute_split_index(n):
    k = 1
    while k * 2 < n:
        k *= 2
    return k


@cache
def compute_reference_root(d):
    """RFC 6962 section 2.1, and below 2.1.1 and 2.1.2, as they are written."""
    if len(d) <= 1:
        return sha256(b"\x00" + d[0] if d else b"").digest()
    k = compute_split_index(len(d))
    return sha256(b"\x01" + compute_reference_root(d[:k]) + compute_reference_root(d[k:])).digest()


def compute_reference_path(m, d):
    if len(d) == 1:
        return []
    k = compute_split_index(len(d))
    return (
        [*compute_reference_path(m, d[:k]), compute_reference_root(d[k:])]
        if m < k
        else [*compute_reference_path(m - k, d[k:]), compute_reference_root(d[:k])]
    )


def compute_reference_subproof(m, d, b):
    if m == len(d):
        return [] if b else [compute_reference_root(d)]
    k = compute_split_index(len(d))
    if m <= k:
        return [*compute_reference_subproof(m, d[:k], b), compute_reference_root(d[k:])]
    return [*compute_reference_subproof(m - k, d[k:], False), compute_reference_root(d[:k])]


def build_stored_nodes(leaves):
    return {
        (level, seq >> level): hashes[32 * level : 32 * level + 32]
        for seq, hashes in enumerate(tree.append_leaves([], 0, leaves))
        for level in range(len(hashes) // 32)
    }


NODES = build_stored_nodes(LEAVES)


def compute_roots(spans):
    return [tree.compute_span_root(span, NODES) for span in spans]


def generate_corruptions(proof):
    yield [*proof, bytes(32)]
    for i in range(len(proof)):
        yield [*proof[:i], bytes(32), *proof[i + 1 :]]
        yield proof[:i] + proof[i + 1 :]


@pytest.mark.slow
def test_every_inclusion_proof_to_size_100():
    for size in range(1, 101):
        root = compute_reference_root(LEAVES[:size])
        assert compute_roots([(0, size)]) == [root]
        for index in range(size):
            leaf, proof = NODES[0, index], compute_roots(tree.list_inclusion_spans(index, size))
            assert proof == compute_reference_path(index, LEAVES[:size])
            tree.check_inclusion(leaf, index, size, proof, root)
            for wrong in generate_corruptions(proof) if size <= 33 else ():
                with pytest.raises(BadProof):
                    tree.check_inclusion(leaf, index, size, wrong, root)


@pytest.mark.slow
def test_every_consistency_proof_to_size_100():
    for size in range(1, 101):
        for old in range(1, size + 1):
            heads = (
                old,
                compute_reference_root(LEAVES[:old]),
                size,
                compute_reference_root(LEAVES[:size]),
            )
            proof = compute_roots(tree.list_consistency_spans(old, size))
            assert proof == compute_reference_subproof(old, LEAVES[:size], True)
            tree.check_consistency(*heads, proof)
            with pytest.raises(BadProof):
                tree.check_consistency(old, bytes(32), *heads[2:], proof)
            for wrong in generate_corruptions(proof) if size <= 33 else ():
                with pytest.raises(BadProof):
                    tree.check_consistency(*heads, wrong)


@given(st.lists(st.binary(max_size=4), max_size=70), st.integers(0, 70))
def test_appending_in_two_batches_gives_the_same_tree(leaves, cut):
    cut, frontier = min(cut, len(leaves)), []
    stored = tree.append_leaves(frontier, 0, leaves[:cut]) + tree.append_leaves(
        frontier, cut, leaves[cut:]
    )
    assert stored == tree.append_leaves([], 0, leaves)
    assert tree.fold_frontier(frontier) == compute_reference_root(tuple(leaves))


@given(st.data())
def test_sparse_leaves_and_proof_nodes_give_the_root(data):
    size = data.draw(st.integers(1, 100))
    leaves = {i: NODES[0, i] for i in data.draw(st.sets(st.integers(0, size - 1), min_size=1))}
    proof_hashes = {node: NODES[node] for node in tree.list_proof_nodes(leaves, size)}
    assert tree.compute_root_from_leaves(leaves, size, proof_hashes) == compute_reference_root(
        LEAVES[:size]
    )
    for index in leaves:
        assert tree.compute_root_from_leaves(
            {**leaves, index: bytes(32)}, size, proof_hashes
        ) != compute_reference_root(LEAVES[:size])


def test_tree_vectors(vectors):
    data = vectors("rfc6962_tree")
    nodes = build_stored_nodes([bytes.fromhex(leaf) for leaf in data["leaves_hex"]])
    assert [tree.compute_span_root((0, n), nodes).hex() for n in range(9)] == data[
        "roots_by_size_hex"
    ]
    levels = [[nodes[level, i].hex() for i in range(8 >> level)] for level in range(4)]
    assert levels == data["nodes_by_level_hex"]


def is_accepted(check, probe, *fields):
    def decode_field(field):
        if field == "proof":
            return [base64.b64decode(item) for item in probe[field]]
        return (
            probe[field] if isinstance(probe[field], int) else base64.b64decode(probe[field] or "")
        )

    try:
        check(*map(decode_field, fields))
    except (BadProof, binascii.Error):
        return False
    return True


def test_proof_vectors(vectors):
    data = vectors("rfc6962_proofs")
    assert len(data["inclusion"]) == len(data["consistency"]) == 98
    for probe in data["inclusion"]:
        fields = "leafHash", "leafIdx", "treeSize", "proof", "root"
        assert is_accepted(tree.check_inclusion, probe, *fields) != probe["wantErr"], probe["name"]
    for probe in data["consistency"]:
        # Upstream accepts this one's 12-byte roots; like Go's tlog, we require 32.
        short_roots = probe["name"] == "additional/sizes-are-equal-one-and-proof-is-empty"
        fields = "size1", "root1", "size2", "root2", "proof"
        rejected = not is_accepted(tree.check_consistency, probe, *fields)
        assert rejected == (probe["wantErr"] or short_roots), probe["name"]

from hashlib import sha256

import msgspec
import pytest

from colibri import EMPTY_TREE_ROOT, NotFound, build_merkle_tree, generate_proof, verify_proof


def make_hashes(count):
    return [sha256(b"%d" % i).digest() for i in range(count)]


def compute_reference_root(leaves):
    level = sorted(leaves)
    while len(level) > 1:
        if len(level) % 2:
            level.append(level[-1])
        level = [sha256(level[i] + level[i + 1]).digest() for i in range(0, len(level), 2)]
    return level[0].hex()


def flip_first_bit(text):
    return f"{int(text[0], 16) ^ 1:x}{text[1:]}"


@pytest.mark.slow
def test_every_size_to_100_with_each_hash_of_each_proof_corrupted():
    for count in range(1, 101):
        tree, root = (
            build_merkle_tree(make_hashes(count)),
            compute_reference_root(make_hashes(count)),
        )
        assert tree.root == root
        assert 2 ** (tree.depth - 2) < count <= 2 ** (tree.depth - 1)
        for leaf in make_hashes(count):
            proof = generate_proof(tree, leaf)
            assert verify_proof(leaf, proof, root, count)
            assert not verify_proof(flip_first_bit(leaf.hex()), proof, root, count)
            assert not verify_proof(leaf, proof, flip_first_bit(root), count)
            for i, step in enumerate(proof):
                bad = msgspec.structs.replace(step, sibling_hash=flip_first_bit(step.sibling_hash))
                assert not verify_proof(leaf, [*proof[:i], bad, *proof[i + 1 :]], root, count)


def test_a_large_tree_is_sorted_like_a_small_one():
    assert build_merkle_tree(make_hashes(5001)).root == compute_reference_root(make_hashes(5001))


def test_inner_node_does_not_verify_as_a_leaf():
    for count in range(2, 34):
        tree = build_merkle_tree(make_hashes(count))
        proof = generate_proof(tree, tree.levels[0][0])
        renumbered = [msgspec.structs.replace(s, level=s.level - 1) for s in proof[1:]]
        for path in proof[1:], renumbered:
            assert not verify_proof(tree.levels[1][0], path, tree.root, count)


def test_doubled_leaf_does_not_verify_as_a_member():
    last = max(make_hashes(3))
    tree = build_merkle_tree(make_hashes(3))
    first, second = generate_proof(tree, last)
    phantom = [msgspec.structs.replace(first, is_left_sibling=True), second]
    assert verify_proof(last, phantom, tree.root, 4)
    assert not verify_proof(last, phantom, tree.root, 3)


def test_empty_tree_has_no_valid_proof():
    tree = build_merkle_tree([])
    assert tree.root == EMPTY_TREE_ROOT == sha256().hexdigest()
    assert not verify_proof(EMPTY_TREE_ROOT, [], EMPTY_TREE_ROOT, 0)
    with pytest.raises(NotFound):
        generate_proof(tree, make_hashes(1)[0])

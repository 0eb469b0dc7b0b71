"""The Merkle tree of a session seal: sorted leaves, with the last node of an odd level doubled.

In such a tree ABC and ABCC have the same root, and an inner node is indistinguishable from a leaf.
`verify_proof` prevents both by checking the proof's shape against the seal's member count.
"""

import re
from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from hashlib import sha256
from typing import Any

import msgspec

from colibri.core.errors import InvalidParams, NotFound

EMPTY_TREE_ROOT = sha256().hexdigest()
_HEX_HASH = re.compile(r"[0-9a-fA-F]{64}")
_MIN_BUCKET_SORT_LENGTH = 4096


class ProofStep(msgspec.Struct, frozen=True):
    level: int
    sibling_hash: str
    is_left_sibling: bool


class MerkleTree(msgspec.Struct, frozen=True):
    levels: list[list[bytes]]

    @property
    def root(self) -> str:
        return self.levels[-1][0].hex() if self.leaf_count else EMPTY_TREE_ROOT

    @property
    def leaf_count(self) -> int:
        return len(self.levels[0])

    @property
    def depth(self) -> int:
        return compute_tree_depth(self.leaf_count)


def compute_tree_depth(count: int) -> int:
    """Return ceil(log2(count)) + 1, or 0 if `count` is 0."""
    return (count - 1).bit_length() + 1 if count else 0


def build_merkle_tree(hashes: Iterable[str | bytes]) -> MerkleTree:
    """Build the tree over `hashes`, each 64 hex digits or 32 bytes, in any order."""
    levels = [_sort_digests(list(map(_parse_digest, hashes)))]
    while len(level := levels[-1]) > 1:
        right_nodes = level[1::2] + level[-1:]
        levels.append(
            [sha256(a + b).digest() for a, b in zip(level[::2], right_nodes, strict=False)]
        )
    return MerkleTree(levels)


def generate_proof(tree: MerkleTree, leaf: str | bytes) -> list[ProofStep]:
    """Return the path from `leaf` to the root in O(log n). Raise NotFound if `leaf` is absent."""
    digest, leaves = _parse_digest(leaf), tree.levels[0]
    index = bisect_left(leaves, digest)
    if leaves[index : index + 1] != [digest]:
        raise NotFound(f"The tree has no leaf {digest.hex()}.")
    path = []
    for height, level in enumerate(tree.levels[:-1]):
        sibling = level[min(index ^ 1, len(level) - 1)]
        path.append(ProofStep(height, sibling.hex(), bool(index & 1)))
        index >>= 1
    return path


def verify_proof(
    leaf: str | bytes,
    proof: Sequence[ProofStep | Mapping[str, Any]],
    root: str | bytes,
    count: int,
) -> bool:
    """Return whether `proof` proves that `leaf` is one of the `count` leaves under `root`."""
    try:
        steps = msgspec.convert(proof, list[ProofStep], from_attributes=True)
        digest, expected = _parse_digest(leaf), _parse_digest(root)
        siblings = [_parse_digest(step.sibling_hash) for step in steps]
    except (msgspec.ValidationError, InvalidParams):
        return False
    if count < 1 or [step.level for step in steps] != list(range(compute_tree_depth(count) - 1)):
        return False
    index = sum(step.is_left_sibling << step.level for step in steps)
    if index >= count:
        return False
    for step, sibling in zip(steps, siblings, strict=True):
        if index ^ 1 == count and sibling != digest:
            return False
        digest = sha256(sibling + digest if step.is_left_sibling else digest + sibling).digest()
        index, count = index >> 1, (count + 1) >> 1
    return digest == expected


def _sort_digests(digests: list[bytes]) -> list[bytes]:
    """Sort in buckets: one long sort would hold the GIL and stall the event loop's thread."""
    if len(digests) < _MIN_BUCKET_SORT_LENGTH:
        return sorted(digests)
    buckets: list[list[bytes]] = [[] for _ in range(256)]
    for digest in digests:
        buckets[digest[0]].append(digest)
    return [digest for bucket in buckets for digest in sorted(bucket)]


def _parse_digest(value: str | bytes) -> bytes:
    if isinstance(value, bytes) and len(value) == 32:
        return value
    if isinstance(value, str) and _HEX_HASH.fullmatch(value):
        return bytes.fromhex(value)
    raise InvalidParams(f"A hash must be 64 hex digits or 32 bytes; got {value!r:.80}.")

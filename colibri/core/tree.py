"""The log's Merkle tree (RFC 6962 section 2.1).

A *node* is the root of a complete subtree, identified by (level, index). Any root or proof consists
of a few spans of leaves, and any span folds from O(log n) nodes. To build a proof, list the spans,
read their nodes once and compute. Verifying a proof reads nothing.
"""

from collections.abc import Iterable, Mapping, Sequence
from hashlib import sha256

from colibri.core.errors import BadProof

HASH_SIZE = 32
EMPTY_ROOT = sha256().digest()

Node = tuple[int, int]
Span = tuple[int, int]


def hash_leaf(entry: bytes) -> bytes:
    return sha256(b"\x00" + entry).digest()


def hash_children(left: bytes, right: bytes) -> bytes:
    return sha256(b"\x01" + left + right).digest()


def get_last_leaf_index(node: Node) -> int:
    """Return the index of the leaf that completes `node`; its event stores the node's hash."""
    level, index = node
    return ((index + 1) << level) - 1


def append_leaves(frontier: list[bytes], size: int, entries: Iterable[bytes]) -> list[bytes]:
    """Append entries to a tree of `size` leaves, whose `list_span_nodes` hashes are `frontier`.

    Updates the frontier. Returns for each entry the hashes to store with it: its leaf, then every
    node that it completes, lowest first. That is two hashes an entry on average.
    """
    stored_hashes = []
    for entry in entries:
        hashes = top = sha256(b"\x00" + entry).digest()
        carry = size
        while carry & 1:
            top = sha256(b"\x01" + frontier.pop() + top).digest()
            hashes += top
            carry >>= 1
        frontier.append(top)
        stored_hashes.append(hashes)
        size += 1
    return stored_hashes


def append_node(frontier: list[bytes], index: int, node_hash: bytes) -> bytes:
    """Append the complete subtree that has `index` on its level, updating `frontier`.

    Returns `node_hash`, then every node that it completes, lowest first.
    """
    hashes = node_hash
    while index & 1:
        node_hash, index = hash_children(frontier.pop(), node_hash), index >> 1
        hashes += node_hash
    frontier.append(node_hash)
    return hashes


def list_span_nodes(span: Span) -> list[Node]:
    """Return the nodes that cover leaves [start, end) of an RFC 6962 subtree, in order."""
    start, end = span
    nodes = []
    while start < end:
        level = (end - start).bit_length() - 1
        nodes.append((level, start >> level))
        start += 1 << level
    return nodes


def compute_span_root(span: Span, hashes: Mapping[Node, bytes]) -> bytes:
    return fold_frontier([hashes[node] for node in list_span_nodes(span)])


def fold_frontier(frontier: Sequence[bytes]) -> bytes:
    """Return the root of the tree whose complete subtrees hash to `frontier`, in order."""
    if not frontier:
        return EMPTY_ROOT
    root = frontier[-1]
    for left in reversed(frontier[:-1]):
        root = hash_children(left, root)
    return root


def _compute_split_index(start: int, end: int) -> int:
    return start + (1 << (end - start - 1).bit_length() - 1)


def list_inclusion_spans(index: int, size: int) -> list[Span]:
    """Return the spans of the audit path of leaf `index`, lowest first (section 2.1.1)."""
    spans, start, end = [], 0, size
    while end - start > 1:
        middle = _compute_split_index(start, end)
        if index < middle:
            spans.append((middle, end))
            end = middle
        else:
            spans.append((start, middle))
            start = middle
    return spans[::-1]


def list_consistency_spans(old_size: int, size: int) -> list[Span]:
    """Return the spans of the consistency proof from `old_size` to `size` (section 2.1.2)."""
    if old_size == 0:
        return []
    spans, start, end = [], 0, size
    while end != old_size:
        middle = _compute_split_index(start, end)
        if old_size <= middle:
            spans.append((middle, end))
            end = middle
        else:
            spans.append((start, middle))
            start = middle
    if start:
        spans.append((start, end))
    return spans[::-1]


def check_inclusion(
    leaf: bytes, index: int, size: int, proof: Sequence[bytes], root: bytes
) -> None:
    """Raise BadProof unless `proof` proves that `leaf` is at `index` in the tree with `root`."""
    if not 0 <= index < size:
        raise BadProof(f"Index {index} is outside a tree of {size} leaves.")
    spans = list_inclusion_spans(index, size)
    _check_proof_shape(proof, len(spans), leaf, root)
    for (start, _), sibling in zip(spans, proof, strict=True):
        leaf = hash_children(sibling, leaf) if start < index else hash_children(leaf, sibling)
    _check_root("Inclusion proof", size, root, leaf)


def check_consistency(
    old_size: int, old_root: bytes, size: int, root: bytes, proof: Sequence[bytes]
) -> None:
    """Raise BadProof unless the tree of `size` extends the tree of `old_size` (at least 1)."""
    if not 0 < old_size <= size:
        raise BadProof(f"The earlier tree size must be from 1 to {size}; got {old_size}.")
    spans = list_consistency_spans(old_size, size)
    _check_proof_shape(proof, len(spans), old_root, root)
    old = new = old_root
    for (start, end), sibling in zip(spans, proof, strict=True):
        if end == old_size:
            old = new = sibling
        elif start < old_size:
            old, new = hash_children(sibling, old), hash_children(sibling, new)
        else:
            new = hash_children(new, sibling)
    _check_root("Consistency proof", old_size, old_root, old)
    _check_root("Consistency proof", size, root, new)


def _check_root(label: str, size: int, expected: bytes, actual: bytes) -> None:
    if actual != expected:
        raise BadProof(
            f"{label} root mismatch at size {size}: "
            f"expected {expected.hex()[:16]}…, got {actual.hex()[:16]}…."
        )


def _check_proof_shape(proof: Sequence[bytes], length: int, *hashes: bytes) -> None:
    if len(proof) != length:
        raise BadProof(f"Proof length mismatch: expected {length} hashes, got {len(proof)}.")
    if any(len(digest) != HASH_SIZE for digest in (*proof, *hashes)):
        raise BadProof(f"Every proof hash and root must be {HASH_SIZE} bytes long.")


def list_proof_nodes(indexes: Iterable[int], size: int) -> list[Node]:
    """Return the merged audit paths of the leaves at `indexes` in a tree of `size`."""
    nodes, computed = [], set(indexes)
    for level in range(size.bit_length()):
        width = size >> level
        nodes += [(level, i ^ 1) for i in computed if i ^ 1 not in computed and i ^ 1 < width]
        if width & 1 and width - 1 not in computed:
            nodes.append((level, width - 1))
        computed = {i >> 1 for i in computed if i ^ 1 < width}
    return nodes


def compute_root_from_leaves(
    leaves: Mapping[int, bytes], size: int, proof_hashes: Mapping[Node, bytes]
) -> bytes:
    """Return the root at `size` from `leaves` and the hashes of their `list_proof_nodes`."""
    frontier, computed = [], dict(leaves)
    for level in range(size.bit_length()):
        width = size >> level
        if width & 1:
            frontier.append(computed.pop(width - 1, b"") or proof_hashes[level, width - 1])
        computed = {
            parent: hash_children(
                computed.get(2 * parent) or proof_hashes[level, 2 * parent],
                computed.get(2 * parent + 1) or proof_hashes[level, 2 * parent + 1],
            )
            for parent in {i >> 1 for i in computed}
        }
    return fold_frontier(frontier[::-1])

"""A task's thoughts as a tree.

A thought's parent is its `parent_id` or, by default, the previous thought in the task. The first
child continues its parent's branch, and each later child starts a new one. Results are flat lists,
so deep trees need no recursion.
"""

import re
from array import array
from bisect import bisect_left
from collections.abc import Iterator
from itertools import chain, islice, zip_longest

import msgspec

from colibri.core.entries import Thought
from colibri.core.errors import InvalidParams, NotFound
from colibri.core.limits import MAX_PAGE_SIZE, check_count, check_name
from colibri.projections.contents import MISSING, decode_body
from colibri.projections.lookup import find_record, lookup_record
from colibri.projections.reader import MAX_SEQ, LogReader
from colibri.query.filters import RecordSelection
from colibri.query.verified import load_verified_contents

DEFAULT_NODE_COUNT = 100
PREVIEW_CHARS = 160
_CURSOR = re.compile(r"([0-9]{1,15})-([0-9]{1,15})")


class TreeNode(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    id: str
    seq: int
    type: str
    agent_id: str
    timestamp: str
    parent_id: str | None = None
    follows: str | None = None
    """The parent's id: `parent_id`, or else the previous thought's id. None for the root."""
    depth: int
    branch: int
    child_count: int
    preview: str | None
    preview_truncated: bool = False
    content_state: str
    verified: bool


class Branch(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    branch: int
    from_id: str | None = None
    first_id: str
    last_id: str
    length: int


class ThoughtTree(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    task_id: str
    id: str | None = None
    thought_count: int
    branch_count: int
    branches: list[Branch]
    """The branches that contain the `nodes` of this page."""
    nodes: list[TreeNode]
    """Sorted by `seq`."""
    next_cursor: str | None = None


class _TreeIndex:
    """The tree as arrays indexed by position in the task. A parent precedes its children."""

    def __init__(self, reader: LogReader, task_id: str, end: int) -> None:
        self.seqs, self.parents, self.depths = array("q"), array("q"), array("q")
        self.branch_numbers, self.child_counts = array("q"), array("q")
        self.first_indexes: list[int] = []
        self.last_indexes: list[int] = []
        for batch in RecordSelection(reader, {"task_id": task_id}).iterate_batches(0, end):
            for entry in batch:
                parent = len(self.seqs) - 1
                if isinstance(entry, Thought) and entry.parent_id:
                    explicit_parent = self.find_index(reader, entry.parent_id)
                    parent = parent if explicit_parent is None else explicit_parent
                self._add_node(entry.seq, parent)

    def find_index(self, reader: LogReader, id: str) -> int | None:
        record = lookup_record(reader, id)
        index = bisect_left(self.seqs, record.seq) if record else len(self.seqs)
        return index if record and record.seq in self.seqs[index : index + 1] else None

    def _add_node(self, seq: int, parent: int) -> None:
        index = len(self.seqs)
        if parent < 0 or self.child_counts[parent]:
            branch = len(self.first_indexes)
            self.first_indexes.append(index)
            self.last_indexes.append(index)
        else:
            branch = self.branch_numbers[parent]
            self.last_indexes[branch] = index
        if parent >= 0:
            self.child_counts[parent] += 1
        self.seqs.append(seq)
        self.parents.append(parent)
        self.depths.append(self.depths[parent] + 1 if parent >= 0 else 0)
        self.branch_numbers.append(branch)
        self.child_counts.append(0)

    def iterate_outline_first(self) -> Iterator[int]:
        """Yield every index, starting with those at which a branch starts, forks or ends."""
        outline = {
            *self.first_indexes,
            *self.last_indexes,
            *(self.parents[first] for first in self.first_indexes[1:]),
        }
        return chain(sorted(outline), (i for i in range(len(self.seqs)) if i not in outline))

    def iterate_relatives(self, index: int) -> Iterator[int]:
        """Yield `index`, then its ancestors and descendants alternately, nearest first."""
        relatives = chain.from_iterable(
            zip_longest(self._iterate_ancestors(index), self._iterate_descendants(index))
        )
        return chain([index], (other for other in relatives if other is not None))

    def _iterate_ancestors(self, index: int) -> Iterator[int]:
        while (index := self.parents[index]) >= 0:
            yield index

    def _iterate_descendants(self, root: int) -> Iterator[int]:
        subtree = {root}
        for index in range(root + 1, len(self.seqs)):
            if self.parents[index] in subtree:
                subtree.add(index)
                yield index


def build_thought_tree(
    reader: LogReader,
    task_id: str,
    id: str | None,
    limit: int,
    cursor: str | None,
    max_response_bytes: int = MAX_SEQ,
) -> ThoughtTree:
    """Return a page of the tree, ending it early if its JSON would exceed `max_response_bytes`."""
    check_name("task_id", task_id)
    check_count("limit", limit, 1, MAX_PAGE_SIZE)
    size, offset = _parse_cursor(cursor) if cursor is not None else (reader.size, 0)
    tree = _TreeIndex(reader, task_id, size)
    if not tree.seqs:
        raise NotFound(f"Task {task_id!r} has no thoughts; list the tasks to see their ids.")
    if id is None:
        order = tree.iterate_outline_first()
    elif (focus := tree.find_index(reader, find_record(reader, id).id)) is not None:
        order = tree.iterate_relatives(focus)
    else:
        raise InvalidParams(f"id must name a thought of task {task_id!r}, got {id!r}.")
    indexes = list(islice(order, offset, offset + limit + 1))
    nodes: list[TreeNode] = []
    branches: dict[int, Branch] = {}
    for node, branch in _build_nodes(reader, tree, indexes[:limit]):
        additions = [node] if branch.branch in branches else [node, branch]
        max_response_bytes -= len(msgspec.json.encode(additions))
        if max_response_bytes < 0 and nodes:
            break
        nodes.append(node)
        branches[branch.branch] = branch
    return ThoughtTree(
        task_id=task_id,
        id=id,
        thought_count=len(tree.seqs),
        branch_count=len(tree.first_indexes),
        branches=[branches[number] for number in sorted(branches)],
        nodes=sorted(nodes, key=lambda node: node.seq),
        next_cursor=f"{size}-{offset + len(nodes)}" if len(nodes) < len(indexes) else None,
    )


def _parse_cursor(cursor: str) -> tuple[int, int]:
    """Return the log's size at the first page and the number of nodes already returned."""
    if isinstance(cursor, str) and (numbers := _CURSOR.fullmatch(cursor)):
        return int(numbers[1]), int(numbers[2])
    raise InvalidParams(
        f"cursor must be a next_cursor of the same tree, got {cursor!r:.40}; omit it for the first "
        "page."
    )


def _build_nodes(
    reader: LogReader, tree: _TreeIndex, indexes: list[int]
) -> Iterator[tuple[TreeNode, Branch]]:
    numbers = {tree.branch_numbers[index] for index in indexes}
    referenced = {
        *indexes,
        *(ends[n] for n in numbers for ends in (tree.first_indexes, tree.last_indexes)),
    }
    referenced |= {tree.parents[index] for index in referenced} - {-1}
    by_seq = {
        e.seq: e
        for e in reader.read_entries(tree.seqs[i] for i in referenced)
        if type(e) is Thought
    }
    ids = {index: by_seq[tree.seqs[index]].id for index in referenced}
    thoughts = [by_seq[tree.seqs[index]] for index in sorted(indexes)]
    # A UTF-8 character has at most four bytes.
    prefixes = {
        entry.seq: (state, body and body[: 4 * PREVIEW_CHARS + 4], verified)
        for entry, state, body, verified in load_verified_contents(reader, thoughts)
    }
    for index in indexes:
        entry, number = by_seq[tree.seqs[index]], tree.branch_numbers[index]
        state, prefix, verified = prefixes[entry.seq]
        text, first, last = (
            decode_body(prefix),
            tree.first_indexes[number],
            tree.last_indexes[number],
        )
        node = TreeNode(
            id=entry.id,
            seq=entry.seq,
            type=entry.type,
            agent_id=entry.agent_id,
            timestamp=entry.timestamp,
            parent_id=entry.parent_id,
            follows=ids.get(tree.parents[index]),
            depth=tree.depths[index],
            branch=number,
            child_count=tree.child_counts[index],
            preview=text and text[:PREVIEW_CHARS],
            preview_truncated=len(text or "") > PREVIEW_CHARS,
            content_state=state or MISSING,
            verified=verified,
        )
        branch = Branch(
            branch=number,
            from_id=ids.get(tree.parents[first]),
            first_id=ids[first],
            last_id=ids[last],
            length=tree.depths[last] - tree.depths[first] + 1,
        )
        yield node, branch

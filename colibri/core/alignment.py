"""Align two versions of a file line by line, and identify the unambiguous pairs."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

_MAX_DEPTH = 8


class Alignment(NamedTuple):
    pairs: dict[int, int]
    """Maps the index of a new line to that of the old line. Both increase together."""
    uncertain: set[int]
    """The new lines, paired or not, for which another alignment is as plausible."""
    moved: dict[int, int]
    """Like `pairs`, for lines that occur once in each version but out of order."""


def align_lines(old: Sequence[str], new: Sequence[str]) -> Alignment:
    """Pair the lines that occur once in both versions, then adjacent lines (patience diff)."""
    alignment = Alignment({}, set(), {})
    _align_range(old, new, range(len(old)), range(len(new)), alignment, 0)
    return alignment


def count_common_lines(old: Sequence[str], new: Sequence[str]) -> tuple[int, int]:
    """Return the lengths of the common prefix and of the common suffix of the remainder."""
    limit = min(len(old), len(new))
    prefix = next((i for i in range(limit) if old[i] != new[i]), limit)
    suffix = next((i for i in range(limit - prefix) if old[~i] != new[~i]), limit - prefix)
    return prefix, suffix


def compute_similarity(old: Sequence[str], new: Sequence[str]) -> float:
    """Return the fraction of distinct lines common to both versions, relative to the larger."""
    old_lines, new_lines = set(old), set(new)
    return len(old_lines & new_lines) / max(len(old_lines), len(new_lines), 1)


def _align_range(
    old: Sequence[str],
    new: Sequence[str],
    old_range: range,
    new_range: range,
    alignment: Alignment,
    depth: int,
) -> None:
    old_counts, new_counts = Counter(old[i] for i in old_range), Counter(new[i] for i in new_range)
    old_indexes = {old[i]: i for i in old_range if old_counts[old[i]] == new_counts[old[i]] == 1}
    unique_pairs = [(old_indexes[new[i]], i) for i in new_range if new[i] in old_indexes]
    anchors = _find_increasing_pairs(unique_pairs)
    alignment.pairs.update((new_index, old_index) for old_index, new_index in anchors)
    if not depth:
        alignment.moved.update((n, o) for o, n in unique_pairs if n not in alignment.pairs)
    old_start, new_start = old_range.start, new_range.start
    for old_end, new_end in (*anchors, (old_range.stop, new_range.stop)):
        if old_start < old_end and new_start < new_end:
            gaps = range(old_start, old_end), range(new_start, new_end)
            _align_gap(old, new, *gaps, alignment, depth)
        old_start, new_start = old_end + 1, new_end + 1


def _align_gap(
    old: Sequence[str],
    new: Sequence[str],
    old_range: range,
    new_range: range,
    alignment: Alignment,
    depth: int,
) -> None:
    old_lines = old[old_range.start : old_range.stop]
    new_lines = new[new_range.start : new_range.stop]
    prefix, suffix = count_common_lines(old_lines, new_lines)
    alignment.pairs.update((new_range[i], old_range[i]) for i in range(prefix))
    alignment.pairs.update((new_range[~i], old_range[~i]) for i in range(suffix))
    old_middle = old_range[prefix : len(old_range) - suffix]
    new_middle = new_range[prefix : len(new_range) - suffix]
    if not depth and (old_middle or new_middle):
        old_counts, new_counts = Counter(old_lines), Counter(new_lines)
        alignment.uncertain.update(
            index
            for index, line in zip(new_range, new_lines, strict=True)
            if old_counts[line] and (index in new_middle or old_counts[line] != new_counts[line])
        )
    if old_middle and new_middle and depth < _MAX_DEPTH:
        _align_range(old, new, old_middle, new_middle, alignment, depth + 1)


def _find_increasing_pairs(pairs: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """Return the longest subsequence of `pairs` whose first items increase."""
    tail_values: list[int] = []
    tail_indexes: list[int] = []
    predecessors = []
    for index, (value, _) in enumerate(pairs):
        length = bisect_left(tail_values, value)
        predecessors.append(tail_indexes[length - 1] if length else -1)
        tail_values[length : length + 1], tail_indexes[length : length + 1] = [value], [index]
    subsequence, index = [], tail_indexes[-1] if pairs else -1
    while index >= 0:
        subsequence.append(pairs[index])
        index = predecessors[index]
    return subsequence[::-1]

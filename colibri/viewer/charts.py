"""Layout data for the diagrams: the activity and cost charts, Merkle paths and branch lanes."""

from collections import Counter
from collections.abc import Sequence
from datetime import datetime, timedelta

import msgspec

from colibri.api.browsing import DailyUsage, HourlyActivity, TimelineRow
from colibri.api.results import Proof
from colibri.core import tree
from colibri.core.entries import Thought

_MIN_BARS, _MAX_BARS = 24, 72
_MAX_LANES = 3
_MAX_COLOR_COUNT = 8
_PERIOD_HOURS = {"hour": 1, "6 hours": 6, "day": 24, "week": 7 * 24, "30 days": 30 * 24}
_HOUR = timedelta(hours=1)


class Bar(msgspec.Struct, frozen=True):
    start: str
    thoughts: int
    actions: int


class ActivityChart(msgspec.Struct, frozen=True):
    period: str
    bars: list[Bar]
    peak: int
    earlier_count: int
    """The number of records that precede the first bar or have an invalid timestamp."""


class CostSegment(msgspec.Struct, frozen=True):
    model: str
    cost_usd: float
    base_usd: float
    """The total of the segments below this one."""


class CostBar(msgspec.Struct, frozen=True):
    day: str
    segments: list[CostSegment]
    has_unknown_cost: bool


class CostChart(msgspec.Struct, frozen=True):
    bars: list[CostBar]
    peak_usd: float
    color_indexes: dict[str, int]
    """The least expensive models share the last color."""


class MerkleStep(msgspec.Struct, frozen=True):
    sibling: str
    is_left: bool
    first_seq: int
    last_seq: int
    parent: str


def build_activity_chart(hours: list[HourlyActivity]) -> ActivityChart | None:
    """Return bars up to the latest record, using the shortest period that fits `_MAX_BARS`."""
    hours = [hour for hour in hours if hour.kind in ("thought", "action")]
    indexes = {text: n for text in {h.hour for h in hours} if (n := _parse_hour(text)) is not None}
    if not indexes:
        return None
    first, last = min(indexes.values()), max(indexes.values())
    periods = (p for p, n in _PERIOD_HOURS.items() if last // n - first // n < _MAX_BARS)
    period = next(periods, "30 days")
    length = _PERIOD_HOURS[period]
    counts: Counter[tuple[int, str]] = Counter()
    for hour in hours:
        if hour.hour in indexes:
            counts[indexes[hour.hour] // length, hour.kind] += hour.count
    end = last // length + 1
    start = max(min(first // length, end - _MIN_BARS), end - _MAX_BARS, 0)
    bars = [
        Bar(_format_hour(n * length, length < 24), counts[n, "thought"], counts[n, "action"])
        for n in range(start, end)
    ]
    heights = [bar.thoughts + bar.actions for bar in bars]
    return ActivityChart(period, bars, max(*heights, 1), sum(h.count for h in hours) - sum(heights))


def build_cost_chart(usage: DailyUsage) -> CostChart | None:
    """Return one bar a day, with a segment for each model whose price is known."""
    if not usage.models:
        return None
    bars, peak_usd = [], 0.0
    for day, models in usage.days.items():
        segments, total_usd = [], 0.0
        for model, model_usage in models.items():
            if model_usage.cost_usd:
                segments.append(CostSegment(model, model_usage.cost_usd, total_usd))
                total_usd += model_usage.cost_usd
        bars.append(CostBar(day, segments, any(u.cost_is_partial for u in models.values())))
        peak_usd = max(peak_usd, total_usd)
    color_indexes = {model: min(i, _MAX_COLOR_COUNT - 1) for i, model in enumerate(usage.models)}
    return CostChart(bars, peak_usd, color_indexes)


def _parse_hour(text: str) -> int | None:
    """Return the hours since `datetime.min`, a Monday, or None for an invalid imported time."""
    try:
        return (datetime.fromisoformat(text) - datetime.min) // _HOUR
    except (ValueError, TypeError):
        return None


def _format_hour(index: int, include_time: bool) -> str:
    timestamp = datetime.min + index * _HOUR
    return timestamp.isoformat(" ", "minutes") if include_time else timestamp.date().isoformat()


def build_merkle_path(proof: Proof, size: int) -> list[MerkleStep]:
    """Return the steps from the leaf of `proof` to the root of the first `size` events."""
    steps, node = [], tree.hash_leaf(proof.entry.encode())
    spans = tree.list_inclusion_spans(proof.index, size)
    for (start, end), sibling_hex in zip(spans, proof.proof, strict=True):
        sibling, is_left = bytes.fromhex(sibling_hex), start < proof.index
        node = tree.hash_children(sibling, node) if is_left else tree.hash_children(node, sibling)
        steps.append(MerkleStep(sibling_hex, is_left, start, end - 1, node.hex()))
    return steps


def assign_branch_lanes(rows: Sequence[TimelineRow]) -> list[list[tuple[int, str]]]:
    """Return, for each row, the lanes in which a branch `leaves`, `passes` or `arrives`.

    A branch gets a lane only if both of its ends are in `rows` and a lane is free.
    """
    indexes = {row.entry.id: i for i, row in enumerate(rows) if isinstance(row.entry, Thought)}
    segments: list[list[tuple[int, str]]] = [[] for _ in rows]
    lane_ends = [0] * _MAX_LANES
    for index, row in enumerate(rows):
        parent_index = indexes.get(row.parent.id, index) if row.parent else index
        if parent_index < index - 1 and min(lane_ends) <= parent_index:
            lane = next(lane for lane, end in enumerate(lane_ends) if end <= parent_index)
            lane_ends[lane] = index
            segments[parent_index].append((lane, "leaves"))
            for row_segments in segments[parent_index + 1 : index]:
                row_segments.append((lane, "passes"))
            segments[index].append((lane, "arrives"))
    return segments

"""Count the records in each zone and content state, without reading them."""

from bisect import bisect_left
from collections import Counter

from colibri.content.store import ContentStore
from colibri.core.entries import Erasure
from colibri.core.zones import ZONES, compute_zone_sizes
from colibri.projections.contents import CONTENT_STATES
from colibri.projections.definitions import LOOKUPS, SEALS, SESSION_THOUGHTS, SESSIONS
from colibri.projections.reader import LogReader
from colibri.store import tables
from colibri.store.tables import Head

_ZoneSizes = tuple[int, int, int]
_ALL_KEYS = "", "\U0010ffff" * 257


def count_thought_zones(reader: LogReader, lengths: Counter[int]) -> dict[str, int]:
    """Count thoughts by zone. `lengths` maps a task length to the number of such tasks."""
    return _sum_zone_sizes(
        Counter({compute_zone_sizes(n, reader.store.bounds): k for n, k in lengths.items()})
    )


def count_action_zones(reader: LogReader) -> dict[str, int]:
    """Count actions by zone. Positions include the session's thoughts, which are not counted."""
    cached: dict[str, tuple[Head, _ZoneSizes]] = reader.cache.setdefault("action zones", {})
    heads = reader.read_heads_between(SESSIONS, *_ALL_KEYS)
    if changed := [
        key for key, head in heads.items() if key not in cached or cached[key][0] != head
    ]:
        seals = set(reader.read_seqs(LOOKUPS, SEALS, min(heads[key].last_seq for key in changed)))
        thoughts = _read_session_thoughts(reader, changed)
        for key in changed:
            head, seqs = heads[key], thoughts.get(SESSION_THOUGHTS + key, [])
            cached[key] = (
                head,
                _count_session_zones(reader, key, head, head.last_seq in seals, seqs),
            )
    return _sum_zone_sizes(Counter(cached[key][1] for key in heads))


def _read_session_thoughts(reader: LogReader, session_ids: list[str]) -> dict[str, list[int]]:
    keys = [SESSION_THOUGHTS + session_id for session_id in session_ids]
    seqs_by_key = (
        tables.read_groups(reader.conn, "lookups", keys, 0, reader.cursor) if reader.cursor else {}
    )
    recent = reader.tail.get_groups(LOOKUPS)
    for key in recent.keys() & keys:
        seqs_by_key[key] = seqs_by_key.get(key, []) + recent[key]
    return seqs_by_key


def _count_session_zones(
    reader: LogReader, key: str, head: Head, is_sealed: bool, thoughts: list[int]
) -> _ZoneSizes:
    member_count = max(head.length - 1 - is_sealed, 0)

    def count_newest_actions(count: int) -> int:
        if not (thoughts and count):
            return count
        if count == member_count:
            return count - len(thoughts)
        newest = reader.read_seqs(SESSIONS, key, limit=count + is_sealed, newest_first=True)
        return count - len(thoughts) + bisect_left(thoughts, min(newest, default=0))

    hot, warm, _ = compute_zone_sizes(member_count, reader.store.bounds)
    hot_and_warm = count_newest_actions(hot + warm)
    hot = 0 if is_sealed else count_newest_actions(hot)
    return hot, hot_and_warm - hot, member_count - len(thoughts) - hot_and_warm


def _sum_zone_sizes(sizes: Counter[_ZoneSizes]) -> dict[str, int]:
    return {zone: sum(size[i] * n for size, n in sizes.items()) for i, zone in enumerate(ZONES)}


def count_content_states(reader: LogReader, record_count: int) -> dict[str, int]:
    """Count records by state. An unpurged record may also count in its previous state."""
    moved_counts = (
        *ContentStore(reader.conn).count_packed_records(),
        sum(e.count for e in reader.read_control_events(Erasure)),
    )
    return dict(
        zip(CONTENT_STATES, (max(record_count - sum(moved_counts), 0), *moved_counts), strict=True)
    )

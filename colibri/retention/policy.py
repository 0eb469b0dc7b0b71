"""The retention policy: the target state of each record's content."""

from collections.abc import Generator, Sequence
from datetime import timedelta

import msgspec

from colibri.core.coverage import Scope
from colibri.core.entries import Record, get_commit_time
from colibri.core.errors import InvalidParams
from colibri.core.findings import Progress
from colibri.core.times import format_timestamp, get_time_ms, parse_age
from colibri.core.zones import compute_zone
from colibri.projections.contents import ARCHIVED, COMPRESSED, ERASED, PLAIN
from colibri.projections.definitions import decode_rows
from colibri.projections.reader import LogReader
from colibri.projections.workers import CHUNK_EVENTS, split_range
from colibri.query.records import compute_positions
from colibri.retention.holds import is_held
from colibri.store import events

MIN_AGE = timedelta(days=183)
"""The default `min_age`: younger records are not discarded."""
Age = str | timedelta
_STATES_BY_ZONE = {"hot": PLAIN, "warm": COMPRESSED, "cold": ARCHIVED}


class Policy(msgspec.Struct, frozen=True, kw_only=True):
    archive_until: str = ""
    """Records at or before this timestamp are archived regardless of zone."""
    discard_until: str = ""
    """Records at or before this timestamp are erased instead of archived."""
    archive_end: int = 0
    discard_end: int = 0
    """The first `seq` after `archive_until` and `discard_until` in commit time, respectively.

    See `resolve_cutoffs`.
    """
    held_scopes: frozenset[Scope] = frozenset()
    only_seq: int | None = None
    """Archive the record at this `seq`, and move no other."""

    def compute_target_states(self, reader: LogReader, records: Sequence[Record]) -> list[str]:
        """Return the content state that each of `records` should reach."""
        if self.only_seq is not None:
            return [ARCHIVED if record.seq == self.only_seq else PLAIN for record in records]
        positions = compute_positions(reader, records)
        states_by_position = {
            (position, sealed): _STATES_BY_ZONE[
                compute_zone(position, reader.store.bounds, sealed=sealed)
            ]
            for position, sealed in set(positions)
        }
        states = [states_by_position[position] for position in positions]
        if self.archive_end or self.discard_end:
            return [self._apply_age_limits(*pair) for pair in zip(records, states, strict=True)]
        return states

    def _apply_age_limits(self, record: Record, state: str) -> str:
        if state != ARCHIVED and record.seq >= self.archive_end:
            return state
        is_retained = record.seq >= self.discard_end or is_held(record, self.held_scopes)
        return ARCHIVED if is_retained else ERASED


def resolve_cutoffs(reader: LogReader, policy: Policy) -> Generator[Progress, None, Policy]:
    """Return `policy` with its timestamps converted to `seq` bounds.

    A record is never older than a preceding event, so a lagging clock cannot increase its age.
    """
    size, start, ends = events.read_size(reader.conn), 0, {"": 0}
    for cutoff in sorted({policy.archive_until, policy.discard_until} - {""}):
        start = ends[cutoff] = yield from _find_first_newer(reader, cutoff, start, size)
    return msgspec.structs.replace(
        policy, archive_end=ends[policy.archive_until], discard_end=ends[policy.discard_until]
    )


def _find_first_newer(
    reader: LogReader, cutoff: str, start: int, end: int
) -> Generator[Progress, None, int]:
    """Return the first `seq` in [start, end) that was committed after `cutoff`, or `end`."""
    for low, high in split_range(reader, start, end, CHUNK_EVENTS):
        for entry in decode_rows(events.read_range(reader.conn, low, high)):
            if get_commit_time(entry) > cutoff:
                return entry.seq
        if high < end:
            yield Progress(done=high, total=end)
    return end


def make_policy(older_than: Age | None, discard: bool, min_age: Age | None) -> Policy:
    if type(discard) is not bool:
        raise InvalidParams(f"discard must be True or False; got {discard!r:.80}.")
    if min_age is not None and not discard:
        raise InvalidParams("min_age requires discard=True; omit min_age, or set discard.")
    archive_until = "" if older_than is None else _compute_cutoff("older_than", older_than)
    discard_until = _compute_cutoff("min_age", MIN_AGE if min_age is None else min_age)
    if min_age is None and archive_until:
        discard_until = archive_until
    return Policy(archive_until=archive_until, discard_until=discard_until if discard else "")


def _compute_cutoff(field: str, age: Age) -> str:
    if not isinstance(age, timedelta):
        age = parse_age(field, str(age), may_mean_months=True)
    if age < timedelta(0):
        raise InvalidParams(f"{field} must not be negative; got {age}.")
    return format_timestamp(max(get_time_ms() - age // timedelta(milliseconds=1), 0))

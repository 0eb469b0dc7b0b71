"""Token counts and their cost. They come from entries, so erasure changes no total."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from datetime import UTC, datetime, timedelta
from itertools import groupby
from operator import mul

import msgspec

from colibri.core.entries import Action, Entry, SessionStart
from colibri.core.errors import DamagedStore, InvalidParams
from colibri.core.limits import check_choice
from colibri.core.times import parse_timestamp
from colibri.projections.contents import Omissions
from colibri.projections.definitions import (
    LOOKUPS,
    PROMPT_SIZE_BOUNDS,
    QUARTER_HOUR_CHARS,
    SESSIONS,
    USAGE,
    get_prompt_size,
    get_quarter_hour,
    get_size_class,
    hash_usage_dimensions,
    make_call_key,
    sum_entries,
)
from colibri.projections.lookup import find_predecessor, find_session_start, list_conversation
from colibri.projections.reader import LogReader
from colibri.projections.usage_check import read_checked_starts, read_checked_sums
from colibri.query.filters import Filters, RecordSelection
from colibri.query.monitor import IntegrityMonitor
from colibri.query.prices import Rates, find_price_list
from colibri.query.projects import load_project_directories, read_session_starts
from colibri.query.trusted_tree import load_trusted_tree
from colibri.query.verified import verify_entries
from colibri.store.tables import Sums

GROUPINGS = ("day", "model", "project", "session", "agent")
_STARTS_PER_PROOF = 4
"""The approximate number of session starts that can be read in the time of one inclusion proof."""


class Usage(msgspec.Struct, kw_only=True):
    input_tokens: int = 0
    output_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    cost_usd: float | None = 0.0
    """The cost at list prices. It omits `unpriced_models`, and is None if no model has a price."""
    unpriced_models: list[str] = []
    cost_is_partial: bool = False
    """Whether `cost_usd` omits some tokens, so that it is a lower bound."""


class UsageRow(Usage, kw_only=True):
    key: str | None
    """The day, model, project, conversation or agent. None if the calls have none."""


class UsageReport(msgspec.Struct):
    by: str
    rows: list[UsageRow]
    """Sorted chronologically if grouped by day, otherwise by descending cost."""
    total: Usage
    verified: bool
    """False if the totals may differ from what was recorded."""


class UsageItem(msgspec.Struct, gc=False):
    """The tokens of the calls in one quarter hour that share their names and their prices."""

    quarter_hour: str
    action: Action
    """One of the calls, which supplies the session, agent, source and model."""
    tokens: Sums
    cost_usd: float | None


def compute_usage(reader: LogReader, filters: Filters, by: str) -> UsageReport:
    check_choice("by", by, GROUPINGS)
    items, verified = read_usage_items(reader, filters)
    groups: dict[str | None, list[UsageItem]] = defaultdict(list)
    starts: list[SessionStart] = []
    if by in ("project", "session"):
        starts, verified = _read_starts(reader, {i.action.session_id for i in items}, verified)
    get_key = _make_key_function(reader, by, starts)
    for key, run in groupby(items, get_key):
        groups[key] += run
    rows = [
        UsageRow(key=key, **msgspec.structs.asdict(sum_usage(group)))
        for key, group in sorted(groups.items(), key=lambda pair: pair[0] or "")
    ]
    if by != "day":
        rows.sort(key=lambda row: (row.cost_usd or 0, row.output_tokens), reverse=True)
    return UsageReport(by, rows, sum_usage(items), verified)


def _read_starts(
    reader: LogReader, session_ids: set[str], verified: bool
) -> tuple[list[SessionStart], bool]:
    """Return the starts of `session_ids`, and whether they and the usage are `verified`."""
    if verified and not (reader.owner or reader.get_shared(Omissions).has_gaps):
        all_starts = read_checked_starts(reader, _STARTS_PER_PROOF * len(session_ids))
        if all_starts is not None:
            return [start for start in all_starts if start.session_id in session_ids], True
    starts = read_session_starts(reader, session_ids)
    are_intact = not verify_entries(reader, starts)
    return starts, verified and are_intact


def sum_usage(items: list[UsageItem]) -> Usage:
    if not items:
        return Usage()
    tokens = [item.tokens for item in items]
    _, input, output, cache_read, cache_write, _ = map(sum, zip(*tokens, strict=True))
    known_costs = [item.cost_usd for item in items if item.cost_usd is not None]
    unpriced = set()
    if len(known_costs) < len(items):
        unpriced = {item.action.model or "unknown" for item in items if item.cost_usd is None}
    return Usage(
        input_tokens=input,
        output_tokens=output,
        cache_read_tokens=cache_read,
        cache_write_tokens=cache_write,
        cost_usd=round(sum(known_costs), 8) if known_costs else None,
        unpriced_models=sorted(unpriced),
        cost_is_partial=bool(unpriced),
    )


def read_usage_items(reader: LogReader, filters: Filters) -> tuple[list[UsageItem], bool]:
    """Return the items and whether they are verified.

    They come from the projection, or from entries for the quarter hours that the period splits.
    """
    selection = RecordSelection(reader, filters | {"kind": "action"})
    if (session_id := filters.get("session_id")) is not None:
        find_session_start(reader, session_id)
    since, until = selection.since, selection.until
    low, high = (
        since and get_quarter_hour(since),
        until if until == "~" else get_quarter_hour(until),
    )
    sums, verified = _read_verified_sums(reader, low, f"{high}~")
    actions = _read_dimensions(reader, sums)
    selected = {digest for digest, action in actions.items() if selection.has_dimensions(action)}
    if len(selected) < len(actions):
        sums = {key: row for key, row in sums.items() if _get_digest(key) in selected}
    split = {low} if since != f"{low}:00.000Z" else set()
    if not (until[QUARTER_HOUR_CHARS:] == ":59.999Z" and until[14:16] in ("14", "29", "44", "59")):
        split.add(high)
    prefixes = tuple(filter(None, split))
    if split_keys := {key for key in sums if key.startswith(prefixes)}:
        split_sums = {key: sums.pop(key) for key in split_keys}
        start = min(row[0] for row in split_sums.values())
        session_ids = {actions[_get_digest(key)].session_id for key in split_keys}
        whole_log = reader.unrestricted  # `split_keys` are visible
        seqs = [seq for id in session_ids for seq in whole_log.read_seqs(SESSIONS, id, start)]
        by_seq = {entry.seq: entry for entry in whole_log.read_entries(seqs)}
        keys = USAGE.get_index_keys(list(by_seq.values()))
        entries = [by_seq[seq] for key, seq in keys if key in split_keys]
        verified &= not verify_entries(reader, entries)
        if verified and sum_entries(USAGE, entries) != split_sums:
            raise _make_corruption_error()
        sums |= sum_entries(USAGE, [*filter(selection.is_in_period, entries)])
    corrected = _read_corrected_calls(reader, sums, actions)
    verified &= not verify_entries(reader, list(corrected.values()))
    return list(_price_sums(sums, actions, corrected)), verified


def _read_verified_sums(reader: LogReader, low: str, high: str) -> tuple[dict[str, Sums], bool]:
    """Return the visible sums in [low, high], and whether they are those of authentic events."""
    whole_log = reader.unrestricted
    trusted = load_trusted_tree(whole_log)
    if trusted.finding or reader.get_shared(Omissions).has_gaps:
        # A bundle with gaps was verified as it was unpacked, and cannot be hashed in order.
        sums, verified, finding = None, not trusted.finding, trusted.finding
    else:
        sums, verified, finding = read_checked_sums(whole_log, low, high)
    reader.get_shared(IntegrityMonitor).record_failure([finding] if finding else [])
    return reader.read_sums(USAGE, low, high) if sums is None or reader.owner else sums, verified


def compute_entry_usage(reader: LogReader, entries: list[Entry]) -> Usage:
    """Return the usage of `entries`, without the projection's table."""
    sums, by_seq = sum_entries(USAGE, entries), {e.seq: e for e in entries if type(e) is Action}
    actions = {_get_digest(key): by_seq[row[0]] for key, row in sums.items()}
    return sum_usage(list(_price_sums(sums, actions, _read_corrected_calls(reader, sums, actions))))


def _get_digest(key: str) -> str:
    return key[QUARTER_HOUR_CHARS + 1 :]


def _read_dimensions(reader: LogReader, sums: dict[str, Sums]) -> dict[str, Action]:
    """Map the digest in each key of `sums` to an action that has those names."""
    seqs = {key[QUARTER_HOUR_CHARS + 1 :]: row[0] for key, row in sums.items()}
    entries = reader.read_entries(seqs.values())
    actions = {hash_usage_dimensions(e): e for e in entries if type(e) is Action}
    if actions.keys() != seqs.keys():
        verify_entries(reader, entries)
        raise _make_corruption_error()
    return actions


def _make_corruption_error() -> DamagedStore:
    return DamagedStore("The usage projection does not match the log; run `colibri verify`.")


def _price_sums(
    sums: dict[str, Sums], actions: dict[str, Action], corrected: dict[str, Action]
) -> Iterator[UsageItem]:
    cached_rates: dict[tuple[str | None, str, str], Rates | None] = {}
    for key, row in sums.items():
        quarter_hour, size_class = key[:QUARTER_HOUR_CHARS], key[QUARTER_HOUR_CHARS]
        action, cost = actions[key[QUARTER_HOUR_CHARS + 1 :]], None
        if price_list := find_price_list(action.model):
            if key in corrected:
                size_class = str(get_size_class(get_prompt_size(corrected[key])))
            rates_key = action.model, size_class, key[: price_list.period_chars]
            if rates_key not in cached_rates:
                if size_class not in _MIN_PROMPT_SIZES:
                    raise _make_corruption_error()
                time, prompt_size = _parse_time(quarter_hour), _MIN_PROMPT_SIZES[size_class]
                cached_rates[rates_key] = price_list.get_rates(time, prompt_size)
            if rates := cached_rates[rates_key]:
                cost = sum(map(mul, row[1:], rates))
        yield UsageItem(quarter_hour, action, row, cost)


_MIN_PROMPT_SIZES = {str(i): bound + 1 for i, bound in enumerate((-1, *PROMPT_SIZE_BOUNDS))}
"""The smallest prompt in each size class."""


def _read_corrected_calls(
    reader: LogReader, sums: dict[str, Sums], actions: dict[str, Action]
) -> dict[str, Action]:
    """Map each key that has only output tokens to its call's first action, which has the prompt."""
    calls = {}
    for key in sums:
        if key[QUARTER_HOUR_CHARS] == "0" and (action := actions[_get_digest(key)]).call_id:
            call_key = make_call_key(action.session_id, action.call_id)
            for entry in reader.get_indexed_entries(LOOKUPS, call_key, limit=1):
                if type(entry) is Action:
                    calls[key] = entry
    return calls


def _parse_time(quarter_hour: str) -> datetime:
    try:
        return datetime.fromisoformat(quarter_hour).replace(tzinfo=UTC)
    except ValueError:
        raise _make_corruption_error() from None


def _make_key_function(
    reader: LogReader, by: str, starts: list[SessionStart]
) -> Callable[[UsageItem], str | None]:
    if by == "day":
        return _LocalDays().get_day
    if by in ("model", "agent"):
        return lambda item: item.action.model if by == "model" else item.action.agent_id
    if by == "project":
        directories = load_project_directories(reader, starts)
        keys = {s.session_id: directories.get(s.session_id, s.project_id) for s in starts}
    else:
        keys = {
            s.session_id: list_conversation(reader, s.session_id)[0]
            if find_predecessor(reader, s)
            else s.session_id
            for s in starts
        }
    return lambda item: keys.get(item.action.session_id)


class _LocalDays:
    """Converts quarter hours to local days, reusing the bounds of the previous day."""

    def __init__(self) -> None:
        self._day = self._start = self._end = ""

    def get_day(self, item: UsageItem) -> str:
        if not self._start <= item.quarter_hour < self._end:
            try:
                day = _parse_time(item.quarter_hour).astimezone().date()
                self._start, self._end = (
                    parse_timestamp("day", str(d), is_local=True)[:QUARTER_HOUR_CHARS]
                    for d in (day, day + timedelta(days=1))
                )
            except (OverflowError, OSError, ValueError, InvalidParams):  # the year has no offset
                return item.quarter_hour[: len("YYYY-MM-DD")]
            self._day = str(day)
        return self._day

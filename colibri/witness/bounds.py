"""The external timestamps between which each event entered the log.

An event was appended after every cosignature that an earlier event contains, because a signature
cannot be known before it is made. It was appended before every cosignature of a tree that contains
it. Neither bound depends on the age of a checkpoint at its submission, so an outage only widens
the interval.
"""

import logging
from array import array
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, datetime
from functools import lru_cache
from itertools import accumulate, pairwise

import msgspec

from colibri.core.entries import Cosignature, Entry, Genesis, Unreadable, get_commit_time
from colibri.core.findings import Finding, format_event_range, make_event_finding
from colibri.core.formatting import format_count
from colibri.core.notes import TreeHead, get_first_origin, try_parse_head
from colibri.core.times import format_timestamp
from colibri.witness.cosignatures import Cosigned
from colibri.witness.policy import WitnessPolicy, find_time_ms

logger = logging.getLogger("colibri.witness")

MAX_CLOCK_SKEW_MS = 300_000
_MAX_EXPORT_LAG_MS = 3_600_000
_SYNC_ADVICE = "ask the log's owner to run `colibri witness sync` and to send new evidence"


class Interval(msgspec.Struct, frozen=True):
    """The external time bounds of the events from `first_seq` to `last_seq`."""

    first_seq: int
    last_seq: int
    not_before: str | None
    not_after: str | None


class Witnessed(msgspec.Struct, frozen=True):
    """The report fields that docs/auditing.md describes."""

    witnessed_size: int
    witnessed_at: str | None
    unwitnessed_count: int
    witness_delay_seconds: int | None


class WitnessCheck:
    """Check events, in log order, against the cosignatures that `policy` trusts.

    It uses 16 bytes for each event.
    """

    def __init__(
        self, policy: WitnessPolicy, origin: str, add_findings: Callable[[Sequence[Finding]], None]
    ) -> None:
        self._policy, self._add_findings = policy, add_findings
        self._origin = get_first_origin(origin)
        self._seqs, self._times_ms = array("q"), array("q")
        self._latest = [(0, 0)] * len(policy.verifiers)
        """The largest size that each verifier signed, and its latest time for that size."""
        self._lower_bounds: list[tuple[int, int]] = []
        """(seq, time): every event after `seq` is later than `time`. Both are ascending."""
        self._upper_bounds: list[tuple[int, int]] = []
        """(size, time): every event before `size` is earlier than `time`."""

    def add_event(self, entry: Entry, is_prefix: Callable[[TreeHead], bool]) -> None:
        """Add the next event. `is_prefix` tests whether the log extends a tree head."""
        if type(entry) is Cosignature:
            times_ms = self.add_upper_bounds(Cosigned(entry.checkpoint, entry.token), is_prefix)
            if (time_ms := max(times_ms, default=0)) > self._get_lower_bound_ms():
                self._lower_bounds.append((entry.seq, time_ms))
        elif type(entry) is not Unreadable:
            self.add_dated_event(entry)

    def add_dated_event(self, entry: Entry) -> None:
        """Add the next event, which a cosignature must cover, and check its lower bound."""
        if type(entry) is Genesis and entry.verifier_key.partition("+")[0] != self._origin:
            description = "starts a later origin, and no key event links it to the first"
            self._add_findings([make_event_finding(entry, "forked", description)])
        time_ms, bound_ms = _parse_time_ms(get_commit_time(entry)), self._get_lower_bound_ms()
        self._seqs.append(entry.seq)
        self._times_ms.append(time_ms)
        if time_ms < bound_ms - MAX_CLOCK_SKEW_MS:
            description = (
                f"has a commit time before {format_timestamp(bound_ms)}, but entered the log after "
                "a cosignature of that time: it was backdated, or its writer's clock was wrong"
            )
            self._add_findings([make_event_finding(entry, "misdated", description)])

    def add_upper_bounds(
        self, cosigned: Cosigned, is_prefix: Callable[[TreeHead], bool]
    ) -> list[int]:
        """Add an upper bound for each trusted signature of `cosigned`, and return their times."""
        head = try_parse_head(cosigned.checkpoint)
        if head is None or get_first_origin(head.origin) != self._origin:
            return []
        times_ms = []
        for index, verifier in enumerate(self._policy.verifiers):
            if (time_ms := find_time_ms(verifier, cosigned)) is None:
                continue
            if is_prefix(head):
                self._latest[index] = max(self._latest[index], (head.size, time_ms))
                self._upper_bounds.append((head.size, time_ms))
                times_ms.append(time_ms)
            else:
                self._add_finding(
                    "forked",
                    f"At {format_timestamp(time_ms)} the {verifier.description} signed a history "
                    f"of {format_count(head.size, 'event')} that this log does not extend: history "
                    "was rewritten; keep this evidence.",
                )
        return times_ms

    def finish_check(self, *, require_all: bool, exported_at: str | None = None) -> Witnessed:
        """Add the remaining findings. With `require_all`, every event must be witnessed.

        A witness never signs a rolled-back log, so the last signature must be near `exported_at`.
        """
        since = self._policy.witnessed_since
        stale_before_ms = _parse_time_ms(exported_at) - _MAX_EXPORT_LAG_MS if exported_at else 0
        for verifier, (size, time_ms) in zip(self._policy.verifiers, self._latest, strict=True):
            subject, timestamp = f"The {verifier.description}", format_timestamp(time_ms)
            if not size:
                message = (
                    f"{subject} signed no checkpoint of this log; check its key, or {_SYNC_ADVICE}."
                )
            elif require_all and (count := self._count_events_from(size)):
                message = (
                    f"{subject} signed only the first {format_count(size, 'event')}, as of "
                    f"{timestamp}, and not the {count:,} later in this file. It was "
                    f"unreachable, or it rejected a rewritten history; {_SYNC_ADVICE}."
                )
            elif since and timestamp < f"{since[:19]}.000Z":  # a cosignature has whole seconds
                message = (
                    f"{subject} last signed at {timestamp}, before {since}. This is an old copy, "
                    f"or the log was rolled back; {_SYNC_ADVICE}."
                )
            elif time_ms < stale_before_ms:
                message = (
                    f"{subject} last signed at {timestamp}, over an hour before the export. It "
                    f"was unreachable, or it rejected a log that was rolled back; {_SYNC_ADVICE}."
                )
            else:
                continue
            self._add_finding("unwitnessed", message)
        delay_ms = self._check_upper_bounds()
        size = min(size for size, _ in self._latest)
        return Witnessed(
            witnessed_size=size,
            witnessed_at=format_timestamp(min(ms for _, ms in self._latest)) if size else None,
            unwitnessed_count=self._count_events_from(size),
            witness_delay_seconds=delay_ms // 1000 if size else None,
        )

    def list_intervals(self) -> list[Interval]:
        return [
            Interval(
                self._seqs[indexes[0]],
                self._seqs[indexes[-1]],
                format_timestamp(lower_ms) if lower_ms else None,
                format_timestamp(upper_ms) if upper_ms else None,
            )
            for indexes, lower_ms, upper_ms in self._split_events()
        ]

    def _split_events(self) -> Iterator[tuple[range, int, int]]:
        """Yield (indexes, lower bound, upper bound) for each run of events. 0 is no bound."""
        lower_bounds, upper_bounds = self._lower_bounds, sorted(self._upper_bounds)
        earliest_ms = [*accumulate((ms for _, ms in reversed(upper_bounds)), min)][::-1]
        boundaries = {bisect_left(self._seqs, seq) for seq, _ in lower_bounds + upper_bounds}
        for start, end in pairwise(sorted({0, len(self._seqs), *boundaries})):
            lower_index = bisect_left(lower_bounds, (self._seqs[start],))
            upper_index = bisect_left(upper_bounds, (self._seqs[start] + 1,))
            yield (
                range(start, end),
                lower_bounds[lower_index - 1][1] if lower_index else 0,
                earliest_ms[upper_index] if upper_index < len(upper_bounds) else 0,
            )

    def _check_upper_bounds(self) -> int:
        """Report events dated after, or too long before, their bound. Return the longest delay."""
        longest_delay_ms, max_seconds = 0, self._policy.max_delay_seconds
        for indexes, _, bound_ms in self._split_events():
            events = [(self._seqs[i], bound_ms - self._times_ms[i]) for i in indexes if bound_ms]
            events = [(seq, delay_ms) for seq, delay_ms in events if seq]  # not the genesis event
            longest_delay_ms = max([longest_delay_ms, *(delay_ms for _, delay_ms in events)])
            timestamp = format_timestamp(bound_ms)
            self._report_events(
                "misdated",
                [seq for seq, delay_ms in events if delay_ms < -MAX_CLOCK_SKEW_MS],
                f"a commit time is after {timestamp}, when a cosignature already covered the "
                "event. It was postdated, or its writer's clock was wrong.",
            )
            if max_seconds is not None:
                self._report_events(
                    "unwitnessed",
                    [seq for seq, delay_ms in events if delay_ms > 1000 * max_seconds],
                    f"the first cosignature, at {timestamp}, is more than max_delay "
                    f"({max_seconds:,.0f} s) after a commit time. There was an outage, or the "
                    "event was backdated.",
                )
        return longest_delay_ms

    def _report_events(self, kind: str, seqs: list[int], description: str) -> None:
        if seqs:
            location = format_event_range(seqs[0], seqs[-1] + 1)
            message = f"In {location}, {description}"
            self._add_findings([Finding(kind=kind, place=location, message=message, seq=seqs[0])])

    def _get_lower_bound_ms(self) -> int:
        return self._lower_bounds[-1][1] if self._lower_bounds else 0

    def _count_events_from(self, seq: int) -> int:
        return len(self._seqs) - bisect_left(self._seqs, seq)

    def _add_finding(self, kind: str, message: str) -> None:
        self._add_findings([Finding(kind=kind, place="the cosignatures", message=message)])


@lru_cache(maxsize=1)
def _parse_time_ms(timestamp: str) -> int:
    """Return `timestamp` in POSIX milliseconds, or 0, which precedes every bound, if invalid."""
    try:
        parsed = datetime.fromisoformat(timestamp)
        return round(1000 * parsed.replace(tzinfo=parsed.tzinfo or UTC).timestamp())
    except (ValueError, OverflowError) as error:
        logger.debug("Invalid commit time %r: %s", timestamp[:80], error)
        return 0

"""The scope of a verification, and the cache of verified prefixes."""

import copy
import re
import threading
from array import array
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate

import msgspec

from colibri.core.canonical import encode_canonical
from colibri.core.chain_rules import LinkChecker
from colibri.core.entries import Entry, Record, Thought, encode_field
from colibri.projections.definitions import (
    LOOKUPS,
    SESSIONS,
    SUCCESSORS,
    TASK_ACTIONS,
    TASK_LINKS,
    TASKS,
    Projection,
)
from colibri.store.events import EventRow

_MAX_CACHED_SCOPES = 256
_MAX_CACHED_SEQS = 2_000_000
_FIELD_PATTERNS = {
    field: re.compile(b'"%b":("[^"\\\\]*(?:\\\\.[^"\\\\]*)*")' % field.encode())
    for field in ("task_id", "session_id", "continues")
}

IndexedSeqs = dict[tuple[str, str], list[int]]
"""The events under each key that has any, by projection name and key."""


class Scope(msgspec.Struct, frozen=True):
    """The events whose `field`, which is `task_id` or `session_id`, equals `id`."""

    field: str
    id: str
    trace_ids: frozenset[str] = frozenset()
    """The sessions that joined the task after their start, according to the index.

    Their events are in scope. So is every event that could add a session to them, so that an
    omission from the index differs from the scan.
    """

    @property
    def is_task(self) -> bool:
        return self.field == "task_id"

    @property
    def head_projection(self) -> Projection:
        """The projection that has a head for `id`."""
        return TASKS if self.is_task else SESSIONS

    def list_index_keys(self) -> list[tuple[Projection, frozenset[str]]]:
        """Return the keys that list the scope's events, for each projection."""
        keys = [(self.head_projection, frozenset([self.id]))]
        if self.is_task:
            lookups = [TASK_ACTIONS + self.id, TASK_LINKS + self.id]
            lookups += [SUCCESSORS + id for id in self.trace_ids]
            keys += [(LOOKUPS, frozenset(lookups)), (SESSIONS, self.trace_ids)]
        return keys

    def has_entry(self, entry: Entry) -> bool:
        return getattr(entry, self.field, None) == self.id or (
            self.is_task
            and (
                getattr(entry, "conversation_id", None) == self.id
                or getattr(entry, "session_id", None) in self.trace_ids
                or getattr(entry, "continues", None) in self.trace_ids
            )
        )

    def get_linked_id(self, entry: Entry) -> str | None:
        """Return the other sequence that `entry` extends: a session for a task, and vice versa."""
        if self.is_task:
            return entry.session_id if isinstance(entry, Record) else None
        return entry.task_id if isinstance(entry, Thought) else None

    def select_rows(self, rows: Sequence[EventRow], linked_ids: frozenset[str]) -> list[EventRow]:
        """Return the `rows` that are in this scope or in one of `linked_ids`, without decoding."""
        entries = [row[1] for row in rows]
        data, offsets = b"".join(entries), []
        for field in (self.field, "conversation_id") if self.is_task else (self.field,):
            pattern, offset = encode_field(field, self.id), -1
            while (offset := data.find(pattern, offset + 1)) >= 0:
                offsets.append(offset)
        linked_field = "session_id" if self.is_task else "task_id"
        for field, ids in (
            (linked_field, linked_ids | self.trace_ids),
            ("continues", self.trace_ids),
        ):
            if values := set(map(encode_canonical, ids)):
                matches = _FIELD_PATTERNS[field].finditer(data)
                offsets += [match.start() for match in matches if match[1] in values]
        ends = list(accumulate(map(len, entries))) if offsets else []
        return [rows[i] for i in sorted({bisect_right(ends, offset) for offset in offsets})]


class VerifiedPrefix(msgspec.Struct, kw_only=True):
    """The state of one scope after a scan of the first `size` events, which hash to `root`."""

    size: int = 0
    root: bytes | None = None
    seqs: "array[int]" = msgspec.field(default_factory=lambda: array("q"))
    """The events in scope."""
    seal_seq: int | None = None
    """The last seal in scope."""
    linked_ids: frozenset[str] = frozenset()
    trace_ids: frozenset[str] = frozenset()
    control_keys: set[tuple[str, int]] = set()
    links: LinkChecker = msgspec.field(default_factory=LinkChecker)


class PrefixCache:
    """The most recently verified prefixes. Shared by an open log's readers."""

    def __init__(self) -> None:
        self._prefixes: dict[Scope, VerifiedPrefix] = {}
        self._lock = threading.Lock()

    def get_prefix(self, scope: Scope) -> VerifiedPrefix:
        """Return a copy of the verified prefix of `scope`, or an empty one if not cached."""
        with self._lock:
            prefix = self._prefixes.get(scope)
        return copy.deepcopy(prefix) if prefix else VerifiedPrefix()

    def add_prefix(self, scope: Scope, prefix: VerifiedPrefix) -> None:
        with self._lock:
            prefixes = self._prefixes
            prefixes.pop(scope, None)
            prefixes[scope] = prefix
            while len(prefixes) > _MAX_CACHED_SCOPES or (
                len(prefixes) > 1 and sum(len(p.seqs) for p in prefixes.values()) > _MAX_CACHED_SEQS
            ):
                del prefixes[next(iter(prefixes))]

    def clear_prefixes(self) -> None:
        with self._lock:
            self._prefixes.clear()

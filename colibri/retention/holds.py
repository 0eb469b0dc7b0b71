"""Holds, which protect the content of a task or session from erasure and discarding."""

from collections.abc import Collection, Iterable, Iterator

import msgspec

from colibri.append.appender import Appender
from colibri.append.batch import Request, WriteBatch
from colibri.core.canonical import hash_content
from colibri.core.coverage import Scope, get_scopes
from colibri.core.entries import (
    Action,
    Entry,
    Hold,
    Release,
    SessionStart,
    encode_field,
)
from colibri.core.errors import InvalidParams, NotFound
from colibri.core.limits import check_optional_names, require_text
from colibri.core.sanitize import decode_salted_fields, encode_salted_fields
from colibri.projections.definitions import decode_rows
from colibri.projections.reader import LogReader
from colibri.query.verified import load_verified_contents
from colibri.store import events, spool
from colibri.store.authentication import read_trusted_state
from colibri.store.connection import Connection

MAX_REASON_CHARS = 2000
_SCAN_BATCH_EVENTS = 65_536


class HoldEvent(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    kind: str
    """`hold` or `release`."""
    seq: int
    timestamp: str
    task_id: str | None = None
    session_id: str | None = None
    reason: str | None
    verified: bool = True


class Holds:
    """The active holds, read from the log itself so that a modified projection cannot hide one."""

    def __init__(self) -> None:
        self.active: dict[Scope, list[Hold]] = {}
        self.protected: dict[Scope, Scope] = {}
        """Each held scope and each session that is linked to one, mapped to the held scope."""
        self._continuations: list[Action | SessionStart] = []
        self._size = self._linked_size = 0

    def read_new_events(self, conn: Connection) -> None:
        """Apply new events. The first call may scan the log, so it precedes the write lock."""
        with conn.snapshot():
            size = events.read_size(conn)
            trusted = read_trusted_state(conn, size)
        for entry in decode_rows(events.read_control_rows(conn, self._size, size)):
            if isinstance(entry, Hold) or trusted.is_authentic(entry.seq):
                self.apply_entry(entry)
        self._size = size
        if self.active:
            for kind, pattern in (Action, b'"conversation_id":'), (SessionStart, b'"continues":'):
                links = _scan_entries(conn, self._linked_size, size, pattern)
                self._continuations += (link for link in links if isinstance(link, kind))
            # An action links to a first session, possibly after the linked one has successors.
            self._continuations.sort(key=lambda link: isinstance(link, SessionStart))
            self._linked_size = size
        self.protected = {scope: scope for scope in self.active}
        for link in self._continuations:
            hold = self.protected.get((None, link.continues)) if link.continues else None
            if isinstance(link, Action):
                hold = hold or self.protected.get((link.conversation_id, None))
            session_id = link.call_id if isinstance(link, Action) else link.session_id
            if hold and session_id:
                self.protected.setdefault((None, session_id), hold)

    def apply_entry(self, entry: Entry) -> None:
        if isinstance(entry, Hold):
            self.active.setdefault((entry.task_id, entry.session_id), []).append(entry)
        elif isinstance(entry, Release):
            self.active.pop((entry.task_id, entry.session_id), None)


def _scan_entries(conn: Connection, start: int, end: int, pattern: bytes) -> Iterator[Entry]:
    """Yield the entries in [start, end) that contain `pattern`."""
    while (first := events.find_next_seq(conn, start)) is not None and first < end:
        start = min(first + _SCAN_BATCH_EVENTS, end)
        yield from decode_rows(events.read_range(conn, first, start, containing=[pattern]))


def is_held(entry: Entry, held_scopes: Collection[Scope]) -> bool:
    return bool(held_scopes) and any(scope in held_scopes for scope in get_scopes(entry))


def format_scope(scope: Scope) -> str:
    return f"task {scope[0]!r}" if scope[0] else f"session {scope[1]!r}"


def check_reason(reason: str) -> str:
    if isinstance(reason, str) and len(reason) > MAX_REASON_CHARS:
        raise InvalidParams(
            f"reason has {len(reason):,} characters, over the limit of {MAX_REASON_CHARS:,}."
        )
    return require_text("reason", reason)


def check_scope_exists(conn: Connection, scope: Scope) -> None:
    """Raise NotFound for an unknown `scope`, so that a typo cannot appear to hold or erase."""
    alternatives, size = [encode_scope(scope)], events.read_size(conn)
    if scope[0]:  # every trace of a conversation may have been linked to it after its start
        alternatives.append([encode_field("conversation_id", scope[0])])
    if not any(events.read_range(conn, 0, size, 1, containing=fields) for fields in alternatives):
        collection = "tasks" if scope[0] else "sessions"
        message = f"There is no {format_scope(scope)}; list the {collection} to see their ids."
        raise NotFound(" ".join(filter(None, (message, spool.describe_backlog(conn.store)))))


def encode_scope(scope: Scope) -> list[bytes]:
    """Return the byte strings that every entry in `scope` contains."""
    fields = zip(("task_id", "session_id"), scope, strict=True)
    return [encode_field(field, value) for field, value in fields if value]


def change_hold(
    reader: LogReader, kind: type[Hold | Release], scope: Scope, reason: str
) -> Iterator[HoldEvent]:
    check_optional_names(task_id=scope[0], session_id=scope[1])
    if scope.count(None) != 1:
        raise InvalidParams("Specify exactly one of task_id and session_id.")
    request = _ChangeHold(kind, scope, check_reason(reason))
    check_scope_exists(reader.conn, scope)
    if kind is Release:
        request.holds.read_new_events(reader.conn)
    yield _make_hold_event(Appender(reader.conn).commit_request(request), reason)


class _ChangeHold(Request[Hold | Release]):
    def __init__(self, kind: type[Hold | Release], scope: Scope, reason: str) -> None:
        self.kind, self.scope, self.holds = kind, scope, Holds()
        self.body = encode_salted_fields({"reason": reason})

    def stage_events(self, batch: WriteBatch) -> Hold | Release:
        if self.kind is Release:
            self.holds.read_new_events(batch.reader.conn)
            if self.scope not in self.holds.active:
                raise NotFound(
                    f"There is no hold on {format_scope(self.scope)}; `colibri hold --list` "
                    "shows the active holds."
                )
        entry = self.kind(
            seq=batch.seq,
            timestamp=batch.timestamp,
            content_hash=hash_content(self.body),
            task_id=self.scope[0],
            session_id=self.scope[1],
        )
        batch.add_entry(entry, self.body)
        return entry


def list_holds(reader: LogReader) -> list[HoldEvent]:
    """Return the active holds, oldest first. This trusts the projections: use it for display."""
    holds = Holds()
    for entry in _sort_by_seq(
        [*reader.read_control_events(Hold), *reader.read_control_events(Release)]
    ):
        holds.apply_entry(entry)
    active = _sort_by_seq(hold for entries in holds.active.values() for hold in entries)
    return [
        _make_hold_event(entry, decode_salted_fields(body).get("reason"), verified)
        for entry, _, body, verified in load_verified_contents(reader, active)
    ]


def _sort_by_seq(entries: Iterable[Hold | Release]) -> list[Hold | Release]:
    return sorted(entries, key=lambda entry: entry.seq)


def _make_hold_event(entry: Hold | Release, reason: str | None, verified: bool = True) -> HoldEvent:
    return HoldEvent(
        kind=entry.kind,
        seq=entry.seq,
        timestamp=entry.timestamp,
        task_id=entry.task_id,
        session_id=entry.session_id,
        reason=reason,
        verified=verified,
    )

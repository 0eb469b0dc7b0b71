"""The bundle format of docs/bundle-format.md: scope, lines and signed statement."""

from collections.abc import Iterator

import msgspec

from colibri.core.entries import (
    Action,
    Cosignature,
    Entry,
    Genesis,
    Loss,
    NewKey,
    Seal,
    SessionStart,
    Thought,
    Unauthenticated,
)
from colibri.core.errors import BadNote
from colibri.core.notes import SigningKey, VerifierKey, open_note, split_note
from colibri.core.times import normalize_timestamp
from colibri.core.tree import Node
from colibri.witness.cosignatures import Cosigned

BUNDLE_VERSION = 1
_STATEMENT_TITLE = "colibri bundle statement\n"
_ALWAYS_INCLUDED = (Genesis, Loss, NewKey, Unauthenticated, Cosignature)


class BundleScope(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The requested selection. Without tasks, sessions or a time range, it is the whole store."""

    tasks: tuple[str, ...] = ()
    sessions: tuple[str, ...] = ()
    since: str | None = None
    until: str | None = None
    no_content: bool = False
    withheld: tuple[str, ...] = ()
    """The ids of the records whose content is omitted."""

    @property
    def has_ids(self) -> bool:
        return bool(self.tasks or self.sessions)

    @property
    def has_time_range(self) -> bool:
        return bool(self.since or self.until)

    @property
    def is_whole_store(self) -> bool:
        return not (self.has_ids or self.has_time_range)


class BundleSelection:
    """Decide which events belong to `scope`, tracking the sessions that it includes."""

    def __init__(self, scope: BundleScope) -> None:
        self.scope = scope
        self.tasks, self.withheld = set(scope.tasks), set(scope.withheld)
        self.whole_sessions = set(scope.sessions)
        """The requested sessions and their continuations."""
        self.task_sessions: set[str] = set()
        """The sessions of the requested tasks. Thoughts of other tasks in them are excluded."""

    def add_session_start(self, start: SessionStart) -> None:
        """Register a session. Call it for every session start, in log order."""
        if start.continues in self.whole_sessions:
            self.whole_sessions.add(start.session_id)
        elif start.task_id in self.tasks:
            self.task_sessions.add(start.session_id)

    def add_session_link(self, link: Action) -> None:
        """Register the action that linked a session to its conversation after its start."""
        is_selected = link.continues in self.whole_sessions or link.conversation_id in self.tasks
        if is_selected and link.call_id:
            self.whole_sessions.add(link.call_id)

    def is_included(self, entry: Entry) -> bool:
        scope = self.scope
        if type(entry) in _ALWAYS_INCLUDED:
            return True
        if scope.has_time_range and not (
            (scope.since or "") <= normalize_timestamp(entry.timestamp) <= (scope.until or "~")
        ):
            return False
        if type(entry) is Thought and scope.has_ids:
            return entry.task_id in self.tasks or entry.session_id in self.whole_sessions
        if type(entry) is Action and entry.task_id in self.tasks:
            return True  # also after an acknowledged edit of its session's start
        if isinstance(entry, Action | SessionStart | Seal) and scope.has_ids:
            return entry.session_id in self.whole_sessions or entry.session_id in self.task_sessions
        return not scope.has_ids


class BundleLine(msgspec.Struct, omit_defaults=True, gc=False):
    """One line of any kind. The first field of each block below identifies the kind."""

    entry: str | None = None
    content: str | None = None
    erased_by: int | None = None
    withheld: bool = False

    invalid_entry: bytes | None = None
    """The bytes of an unauthenticated event that cannot be decoded, in base64."""

    proof: list[str] | None = None
    next: int = 0

    colibri_bundle: int | None = None
    scope: BundleScope | None = None

    checkpoint: str | None = None
    verifier_key: str | None = None
    since_size: int | None = None
    consistency_proof: list[str] | None = None
    """On a cosignature's event line, the proof from its checkpoint to the events before it."""
    cosignatures: list[Cosigned] | None = None

    statement: str | None = None

    @property
    def entry_bytes(self) -> bytes | None:
        return self.invalid_entry if self.entry is None else self.entry.encode()


class Counts(msgspec.Struct):
    event_count: int = 0
    record_count: int = 0
    """The number of thoughts."""
    action_count: int = 0
    erased_count: int = 0
    withheld_count: int = 0


class Statement(msgspec.Struct, frozen=True, kw_only=True):
    created_at: str
    scope: BundleScope
    counts: Counts
    line_count: int
    sha256: str
    """The digest of all lines before the statement, each terminated by LF."""


encode_line = msgspec.json.Encoder().encode
_decode_line = msgspec.json.Decoder(BundleLine).decode


def decode_line(data: bytes) -> BundleLine:
    """Decode `data`; return an empty BundleLine if it is malformed."""
    try:
        return _decode_line(data)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return BundleLine()


def count_line(counts: Counts, entry: Entry, line: BundleLine) -> None:
    counts.event_count += 1
    if type(entry) is Thought:
        counts.record_count += 1
    elif type(entry) is Action:
        counts.action_count += 1
    if line.content is None:
        counts.erased_count += line.erased_by is not None
        counts.withheld_count += line.withheld


def sign_statement(statement: Statement, key: SigningKey) -> str:
    """Return a signed note of two lines, the second a JSON object.

    A checkpoint has three lines, the second a number, so the signatures are not interchangeable.
    """
    return key.sign_note(f"{_STATEMENT_TITLE}{encode_line(statement).decode()}\n")


def open_statement(note: str, key: VerifierKey) -> Statement:
    text = open_note(note, [key])
    if len(split_note(note)[1]) != 1 or not text.startswith(_STATEMENT_TITLE):
        raise BadNote("The note is not a bundle statement with exactly one signature.")
    try:
        return msgspec.json.decode(text.removeprefix(_STATEMENT_TITLE), type=Statement)
    except (msgspec.DecodeError, RecursionError) as error:
        raise BadNote(f"The statement is malformed ({error}).") from None


def list_gap_nodes(start: int, end: int) -> Iterator[Node]:
    """Yield the minimal set of tree nodes that covers the leaves [start, end), left to right."""
    while start < end:
        level = (end - start).bit_length() - 1
        if start:
            level = min(level, (start & -start).bit_length() - 1)
        yield level, start >> level
        start += 1 << level


def parse_hashes(hashes: list[str]) -> list[bytes]:
    """Decode lowercase hex hashes. Map an invalid one to b"", which fails every proof."""
    return [
        bytes.fromhex(text) if len(text) == 64 and not text.strip("0123456789abcdef") else b""
        for text in hashes
    ]

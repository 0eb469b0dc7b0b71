"""Write requests, and the batch in which they stage their events under the store's write lock."""

from collections.abc import Callable, Iterable, Sequence
from hashlib import sha256
from typing import Any, Generic, TypeVar

from colibri.content.store import get_content_hash
from colibri.core import ids
from colibri.core.canonical import encode_canonical
from colibri.core.entries import Action, Entry, Record, Seal, SessionStart, Thought
from colibri.core.errors import Conflict
from colibri.core.times import format_timestamp, get_time_ms
from colibri.projections.definitions import IDEMPOTENCY, LOOKUPS, SESSIONS, TASKS
from colibri.projections.lookup import find_session_start
from colibri.projections.reader import LogReader

T_co = TypeVar("T_co", covariant=True)
E = TypeVar("E", bound=Entry)

_MAX_CACHED_HEADS = 20_000
_RANDOM_SUFFIX_BATCH_SIZE = 64


class Request(Generic[T_co]):
    """A validated write, committed atomically. A subclass needs to define only `stage_events`."""

    __slots__ = ()

    size_bytes: int = 0
    """The approximate size of its events, which the writer uses to bound a batch."""
    task_ids: Iterable[str] = ()
    """The chains that it extends, so that a batch can read all their heads in one query."""

    def prepare_content(self) -> None:
        """Mask and compress before the write lock is taken. Staging must not rely on it."""

    def stage_events(self, batch: "WriteBatch") -> T_co:
        """Add the request's events to `batch` and return its result. It may be called again."""
        raise NotImplementedError


class AppendEvents(Request[list[Entry]]):
    """Append events that do not depend on the log's state, such as a loss or a new key."""

    def __init__(self, *events: tuple[Callable[..., Entry], bytes | None]) -> None:
        """Each event is an entry type, with its fields bound by `partial`, and its content."""
        self._events = events

    def stage_events(self, batch: "WriteBatch") -> list[Entry]:
        return [batch.add_event(entry_type, body) for entry_type, body in self._events]


class WriteBatch:
    """The events of one commit. It is reused, so heads stay cached until another process writes."""

    def __init__(self, reader: LogReader) -> None:
        self.reader = reader
        self._chain_heads: dict[str, Thought | None] = {}
        self._session_heads: dict[str, Entry | None] = {}
        self._random_suffixes = ""
        self._heads_consistent = False
        self.begin_batch()

    @property
    def unrestricted(self) -> "WriteBatch":
        """The batch with all agents' events, also where a request runs on behalf of a token."""
        return self

    def begin_batch(self) -> None:
        """Start an empty batch at the end of the log."""
        now_ms = get_time_ms()
        self.timestamp = format_timestamp(now_ms)
        self._id_prefix = ids.format_time_prefix(now_ms)
        self.seq = self.reader.size
        """The `seq` of the next event."""
        self.entries: list[Entry] = []
        self.bodies: list[tuple[int, bytes]] = []
        self._by_idempotency_hash: dict[str, Record] = {}
        self._unstored_hashes: set[str] = set()
        """Idempotency hashes that no committed event has."""
        self.used_entries: dict[int, Entry] = {}
        """The stored entries that staging relied on, and whose alteration no link would reveal."""
        if len(self._chain_heads) + len(self._session_heads) > _MAX_CACHED_HEADS:
            self.clear_head_cache()

    def clear_head_cache(self) -> None:
        self._chain_heads.clear()
        self._session_heads.clear()

    def generate_id(self) -> str:
        """Return an id for a record at the next `seq`."""
        suffixes = self._random_suffixes or ids.generate_random_suffixes(_RANDOM_SUFFIX_BATCH_SIZE)
        self._random_suffixes = suffixes[10:]
        return ids.make_id(self._id_prefix, self.seq, suffixes[:9])

    def add_entry(self, entry: Entry, body: bytes | None = None) -> None:
        """Stage `entry` as the next event, with `body` as its content."""
        self.entries.append(entry)
        if body is not None:
            self.bodies.append((self.seq, body))
        self.seq += 1
        if type(entry) is Thought or type(entry) is Action:
            if type(entry) is Thought:
                self._chain_heads[entry.task_id] = entry
            if entry.idempotency_hash:
                self._by_idempotency_hash[entry.idempotency_hash] = entry
        elif not isinstance(entry, (SessionStart, Seal)):
            return
        if entry.session_id:
            self._session_heads[entry.session_id] = entry

    def add_event(
        self, entry_type: Callable[..., E], body: bytes | None = None, /, **fields: Any
    ) -> E:
        """Stage and return an entry with `fields`, filling in seq, timestamp and content_hash."""
        content_hash = None if body is None else get_content_hash(body)
        entry = entry_type(
            seq=self.seq, timestamp=self.timestamp, content_hash=content_hash, **fields
        )
        self.add_entry(entry, body)
        return entry

    def roll_back_to(self, seq: int) -> None:
        """Discard the staged events from `seq` on."""
        if seq == self.seq:
            return
        entries, bodies = self.entries[: seq - self.reader.size], dict(self.bodies)
        self.clear_head_cache()
        self.seq, self.entries, self.bodies = self.reader.size, [], []
        self._by_idempotency_hash = {}
        for entry in entries:
            self.add_entry(entry, bodies.get(entry.seq))

    def load_chain_heads(self, task_ids: Sequence[str]) -> None:
        if uncached_ids := [task_id for task_id in task_ids if task_id not in self._chain_heads]:
            self._check_head_consistency()
            latest_entries = self.reader.read_latest_entries(TASKS, uncached_ids)
            for task_id in uncached_ids:
                head = latest_entries.get(task_id)
                self._chain_heads[task_id] = head if isinstance(head, Thought) else None

    def _check_head_consistency(self) -> None:
        """Invalidate the projections if their heads miss a thought. A passed check is cached."""
        if not self._heads_consistent and not self.reader.projections_invalid:
            self._heads_consistent = self.reader.are_heads_consistent()
            if not self._heads_consistent:
                self.reader.invalidate_projections()

    def get_chain_head(self, task_id: str) -> Thought | None:
        if task_id not in self._chain_heads:
            self.load_chain_heads([task_id])
        return self._chain_heads[task_id]

    def get_session_head(self, session_id: str) -> Entry | None:
        """Return the session's latest event: its start, a member or its seal."""
        if session_id not in self._session_heads:
            latest_entries = self.reader.read_latest_entries(SESSIONS, [session_id])
            self._session_heads[session_id] = latest_entries.get(session_id)
        return self._session_heads[session_id]

    def load_idempotency_hashes(self, hashes: Sequence[str]) -> None:
        """Look up `hashes` in one query, so that a later miss needs no query."""
        groups = self.reader.read_groups(LOOKUPS, [IDEMPOTENCY + hash for hash in hashes])
        self._unstored_hashes.update(hash for hash in hashes if IDEMPOTENCY + hash not in groups)

    def find_by_idempotency_hash(self, idempotency_hash: str) -> Record | None:
        if staged := self._by_idempotency_hash.get(idempotency_hash):
            return staged
        if idempotency_hash in self._unstored_hashes:
            return None
        entries = self.reader.get_indexed_entries(LOOKUPS, IDEMPOTENCY + idempotency_hash)
        for entry in entries:  # a forged row must not suppress a record
            if isinstance(entry, Record) and self.reader.trusted.is_authentic(entry.seq):
                self.used_entries[entry.seq] = entry
                return entry
        return None

    def get_session_task(self, session_id: str) -> str | None:
        """Return the task in the session's start. A later event's may be forged."""
        starts: dict[str, SessionStart] = self.reader.cache.setdefault("session starts", {})
        if (start := starts.get(session_id)) is None:
            start = find_session_start(self.reader, session_id, self.entries)
            if start.seq < self.reader.size:
                self.used_entries[start.seq] = start
                if len(starts) >= _MAX_CACHED_HEADS:
                    starts.clear()
                starts[session_id] = start
        return start.task_id


def hash_idempotency_key(agent_id: str, idempotency_key: str) -> str:
    """Return the hash that is stored instead of `idempotency_key`, scoped to `agent_id`."""
    return sha256(encode_canonical((agent_id, idempotency_key))).hexdigest()


def make_idempotency_conflict(original: Record) -> Conflict:
    return Conflict(
        f"idempotency_key was already used for record {original.id} with different arguments; "
        "repeat that request exactly, or use a new key."
    )

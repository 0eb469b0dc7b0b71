"""Collecting the members of a session, and the request that seals it."""

from collections.abc import Iterator, Sequence

from colibri.append.batch import Request, WriteBatch
from colibri.checkpoints.tree_checks import is_under_root
from colibri.core.entries import Entry, Record, Seal, SessionStart, Thought, encode_entry
from colibri.core.errors import Conflict, DamagedStore, NoRecords
from colibri.core.limits import check_name
from colibri.core.session_tree import build_merkle_tree
from colibri.core.times import normalize_timestamp
from colibri.core.tree import HASH_SIZE, hash_leaf
from colibri.projections.definitions import SESSIONS, decode_rows, get_member_count
from colibri.projections.lookup import make_session_not_found
from colibri.projections.reader import MAX_SEQ, LogReader
from colibri.store import events

_READ_BATCH_SIZE = 2048


def read_indexed_seqs(
    reader: LogReader, session_id: str, start: int, end: int
) -> Iterator[list[int]]:
    """Yield batches of the session's seqs in [start, end), according to the index."""
    while seqs := reader.read_seqs(SESSIONS, session_id, start, end, _READ_BATCH_SIZE):
        yield seqs
        start = seqs[-1] + 1


def scan_session_seqs(reader: LogReader, session_id: str, end: int) -> list[int]:
    """Return the session's seqs before `end` by scanning the log, without the index."""
    seqs = []
    for entry in reader.scan_entries(SESSIONS, session_id, end):
        seqs.append(entry.seq)
        if isinstance(entry, SessionStart):
            break
    return seqs[::-1]


class SessionMembers:
    """The leaf hashes of a session's members, from step 0 up to the first gap."""

    def __init__(self, session_id: str, *, check_inclusion: bool = False) -> None:
        """With `check_inclusion`, a member that is not under the root raises DamagedStore."""
        self.session_id, self._check_inclusion = session_id, check_inclusion
        self.leaves: list[bytes] = []
        self.thought_count = 0
        self._last_seq = -1

    def copy_members_if_current(self, reader: LogReader) -> "SessionMembers":
        """Return a copy to extend, which is empty if the last member is no longer in the log."""
        copy = SessionMembers(self.session_id, check_inclusion=self._check_inclusion)
        if self.leaves and events.read_leaf(reader.conn, self._last_seq) == self.leaves[-1]:
            copy.leaves, copy.thought_count = self.leaves.copy(), self.thought_count
            copy._last_seq = self._last_seq
        return copy

    def read_indexed_members(self, reader: LogReader, end: int = MAX_SEQ) -> None:
        """Add the members before `end` that the index lists."""
        for seqs in read_indexed_seqs(
            reader.unrestricted, self.session_id, self._last_seq + 1, end
        ):
            self._load_members(reader, seqs)

    def scan_log(self, reader: LogReader, end: int = MAX_SEQ) -> None:
        """Add the members before `end` by scanning the log, for when the index is incomplete."""
        seqs = scan_session_seqs(reader.unrestricted, self.session_id, end)
        for start in range(0, len(seqs), _READ_BATCH_SIZE):
            self._load_members(reader, seqs[start : start + _READ_BATCH_SIZE])

    def _load_members(self, reader: LogReader, seqs: Sequence[int]) -> None:
        with reader.conn.snapshot():
            rows = events.read_rows(reader.conn, seqs)
            if self._check_inclusion and not (
                all(hashes.startswith(hash_leaf(data)) for _, data, hashes in rows)
                and is_under_root(reader, rows)
            ):
                raise DamagedStore(
                    f"An event of session {self.session_id!r} is not under the log's root, so "
                    "the session cannot be sealed; run `colibri verify`."
                )
        self.add_entries(decode_rows(rows), [row[2][:HASH_SIZE] for row in rows])

    def add_entries(self, entries: Sequence[Entry], leaves: Sequence[bytes]) -> None:
        for entry, leaf in zip(entries, leaves, strict=True):
            if (
                isinstance(entry, Record)
                and entry.session_id == self.session_id
                and entry.step_index == len(self.leaves)
                and len(leaf) == HASH_SIZE
            ):
                self.leaves.append(leaf)
                self.thought_count += type(entry) is Thought
                self._last_seq = entry.seq


def read_members(reader: LogReader, seal: Seal) -> SessionMembers:
    """Return the members under `seal`: fewer than its count only if the log is corrupt."""
    members = SessionMembers(seal.session_id)
    members.read_indexed_members(reader, seal.seq)
    if len(members.leaves) != seal.action_count:
        members.scan_log(reader, seal.seq)
    return members


class SealSession(Request[Seal]):
    """Seal a session and return the seal, which is the existing one if it is already sealed.

    Staging raises Conflict if the session has a member later than the timestamp `idle_since`.
    """

    def __init__(self, session_id: str, *, idle_since: str | None = None) -> None:
        check_name("session_id", session_id)
        self.session_id, self._idle_since = session_id, idle_since
        self._prepared_members = SessionMembers(session_id, check_inclusion=True)
        self.tree = build_merkle_tree([])
        """The last tree built, which is the seal's if this request appended the seal."""

    def prepare_tree(self, reader: LogReader) -> None:
        """Read the current members and build their tree, to shorten the time under the write lock.

        This call is optional, and must be made outside a snapshot.
        """
        with reader.snapshot():
            latest = reader.read_latest_entries(SESSIONS, [self.session_id]).get(self.session_id)
        if isinstance(latest, Record):
            self._prepared_members.read_indexed_members(reader, latest.seq + 1)
            self.tree = build_merkle_tree(self._prepared_members.leaves)

    def stage_events(self, batch: WriteBatch) -> Seal:
        latest = batch.get_session_head(self.session_id)
        if latest is None:
            raise make_session_not_found(self.session_id)
        if isinstance(latest, Seal):
            return latest
        if not (count := get_member_count(latest)):
            raise NoRecords(
                f"Session {self.session_id!r} has no members; record a thought or an action first."
            )
        if self._idle_since and normalize_timestamp(latest.timestamp) > self._idle_since:
            raise Conflict(
                f"Session {self.session_id!r} has a member later than {self._idle_since}."
            )
        members = self._collect_members(batch.unrestricted, count)
        if members.leaves != self._prepared_members.leaves or self.tree.leaf_count != count:
            self.tree = build_merkle_tree(members.leaves)
        return batch.add_event(
            Seal,
            session_id=self.session_id,
            root_hash=self.tree.root,
            action_count=count,
            thought_count=members.thought_count,
        )

    def _collect_members(self, batch: WriteBatch, count: int) -> SessionMembers:
        """Combine the prepared members, those committed since, and those staged in `batch`."""
        members = self._prepared_members.copy_members_if_current(batch.reader)
        staged = [e for e in batch.entries if getattr(e, "session_id", None) == self.session_id]
        for collect in (members.read_indexed_members, members.scan_log):
            collect(batch.reader)
            members.add_entries(staged, [hash_leaf(encode_entry(entry)) for entry in staged])
            if len(members.leaves) == count:
                return members
        raise DamagedStore(
            f"Step {len(members.leaves)} of session {self.session_id!r} is missing from the "
            "log, so the session cannot be sealed; run `colibri verify`."
        )


def list_idle_sessions(reader: LogReader, since: str) -> list[str]:
    """Return the open, non-empty sessions with no member after `since`, oldest first."""
    idle = [
        (entry.seq, session_id)
        for heads in reader.iterate_recent_heads(SESSIONS, step=512)
        for session_id, entry in reader.read_latest_entries(SESSIONS, heads).items()
        if isinstance(entry, Record) and normalize_timestamp(entry.timestamp) <= since
    ]
    return [session_id for _, session_id in sorted(idle)]

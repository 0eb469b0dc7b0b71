"""The rules for chain links, session steps and seals. Every verifier and importer uses these.

An event is a transition of its task's or session's state. It is valid if the state that it
requires equals the state that the previous event produced.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import repeat
from typing import Any, NamedTuple

import msgspec

from colibri.core.chain import ZERO_HASH, VerificationResult, compute_hash
from colibri.core.entries import Action, Entry, Seal, SessionStart, Thought
from colibri.core.errors import InvalidParams
from colibri.core.findings import RESTORE_ADVICE, Finding, make_event_finding
from colibri.core.session_tree import build_merkle_tree

State = int | str
"""For a task, "<length> <head hash>". For a session, its member count, "new" or "sealed"."""
Link = tuple[str, State, State, int]
"""A transition: task or session id, required state, resulting state, and the event's `seq`."""

_NEW_CHAIN = f"0 {ZERO_HASH}"
_NEW_SESSION = "new"
_SEALED_SESSION = "sealed"


class ChainSegment(NamedTuple):
    """The reduced transitions of one log range, so that ranges can be checked in parallel."""

    final_states: dict[str, State]
    required_states: list[State]
    """The state required by each key's first event, in the order of `final_states`."""
    first_seqs: list[int]
    broken_seqs: list[int]


class ChainVerdict(VerificationResult, msgspec.Struct, frozen=True, omit_defaults=True):
    valid: bool
    broken_count: int
    record_count: int
    first_broken_at: str | None = None


class LinkChecker:
    """Check links in log order, by segment or by event, storing one state per task and session."""

    def __init__(self) -> None:
        self._chains: dict[str, State] = {}
        self._sessions: dict[str, State] = {}

    def join_segments(self, chains: ChainSegment, sessions: ChainSegment) -> dict[int, bool]:
        """Map the `seq` of each broken link to True for a task's chain, False for a session."""
        return {
            **dict.fromkeys(_join_segment(self._sessions, sessions, _NEW_SESSION), False),
            **dict.fromkeys(_join_segment(self._chains, chains, _NEW_CHAIN), True),
        }

    def get_chain_length(self, task_id: str) -> int:
        return _parse_chain_length(self._chains.get(task_id, _NEW_CHAIN))

    def add_thought(
        self, task_id: str, chain_index: int, prev_hash: str, hash: str, allow_gap: bool = False
    ) -> bool:
        """Advance the chain and return whether the link is valid.

        With `allow_gap`, also accept a `chain_index` greater than the next index.
        """
        state = self._chains.get(task_id, _NEW_CHAIN)
        _, required, self._chains[task_id], _ = _make_chain_link(
            task_id, chain_index, prev_hash, hash, 0
        )
        return state == required or (allow_gap and chain_index > _parse_chain_length(state))

    def add_session_event(self, entry: Entry, allow_gap: bool = False) -> bool:
        """Advance the session of a start, member or seal, and return whether the step is valid.

        With `allow_gap`, accept omitted events, but not a repeated step or an event after the seal.
        """
        ((session_id, required, result, _),) = _iter_session_links((entry,))
        state = self._sessions.get(session_id, _NEW_SESSION)
        self._sessions[session_id] = result
        if state == required:
            return True
        count = 0 if state == _NEW_SESSION else state
        return allow_gap and type(count) is int and type(required) is int and required >= count


def build_segments(entries: Sequence[Entry]) -> tuple[ChainSegment, ChainSegment]:
    """Return the task segment and the session segment of `entries`."""
    chain_links = [
        _make_chain_link(entry.task_id, entry.chain_index, entry.prev_hash, entry.hash, entry.seq)
        for entry in entries
        if type(entry) is Thought
    ]
    return _build_segment(chain_links), _build_segment(_iter_session_links(entries))


def is_seal_valid(seal: Seal, leaves: Sequence[bytes], thought_count: int | None = None) -> bool:
    """Return whether `leaves`, and `thought_count` if passed, match the seal's root and counts."""
    return (
        len(leaves) == seal.action_count
        and thought_count in (None, seal.thought_count)
        and build_merkle_tree(leaves).root == seal.root_hash
    )


def verify_chain(records: Iterable[Mapping[str, Any] | object]) -> ChainVerdict:
    """Check one task's `records` in a single pass, counting those with an invalid hash or link."""
    links, record_count, broken_count, first_broken_at = LinkChecker(), 0, 0, None
    for record in records:
        if _get_field(record, "kind") == "action":
            raise InvalidParams("records contains an action; only thoughts form a chain.")
        stored_hash = _get_field(record, "hash")
        try:
            is_hash_valid = compute_hash(record) == stored_hash
        except TypeError:
            is_hash_valid = False
        is_linked = links.add_thought(
            "", record_count, _get_field(record, "prev_hash"), stored_hash
        )
        if not (is_hash_valid and is_linked):
            first_broken_at = first_broken_at if broken_count else _get_field(record, "id")
            broken_count += 1
        record_count += 1
    return ChainVerdict(not broken_count, broken_count, record_count, first_broken_at)


def describe_broken_link(in_task: bool) -> str:
    predecessor = "its task's previous thought" if in_task else "its session's previous event"
    return f"does not follow {predecessor}: an event was removed, reordered or modified"


def make_link_finding(entry: Entry, in_task: bool) -> Finding:
    description = f"{describe_broken_link(in_task)}; {RESTORE_ADVICE}"
    return make_event_finding(entry, "bad_link", description)


def _make_chain_link(task_id: str, chain_index: int, prev_hash: str, hash: str, seq: int) -> Link:
    return task_id, f"{chain_index} {prev_hash}", f"{chain_index + 1} {hash}", seq


def _parse_chain_length(state: State) -> int:
    return int(str(state).partition(" ")[0])


def _iter_session_links(entries: Iterable[Entry]) -> Iterator[Link]:
    for entry in entries:
        if isinstance(entry, (Thought, Action)):
            if entry.session_id:
                step = -1 if entry.step_index is None else entry.step_index
                yield entry.session_id, step, step + 1, entry.seq
        elif isinstance(entry, SessionStart):
            yield entry.session_id, _NEW_SESSION, 0, entry.seq
        elif isinstance(entry, Seal):
            yield entry.session_id, entry.action_count, _SEALED_SESSION, entry.seq


def _build_segment(links: Iterable[Link]) -> ChainSegment:
    states, required_states, first_seqs, broken_seqs = segment = ChainSegment({}, [], [], [])
    for key, required, result, seq in links:
        state = states.get(key)
        if state is None:
            required_states.append(required)
            first_seqs.append(seq)
        elif state != required:
            broken_seqs.append(seq)
        states[key] = result
    return segment


def _join_segment(states: dict[str, State], segment: ChainSegment, initial: State) -> list[int]:
    """Apply `segment` to `states` and return the `seq` of each broken link."""
    current_states, broken_seqs = [*map(states.get, segment.final_states, repeat(initial))], []
    if current_states != segment.required_states:
        rows = zip(current_states, segment.required_states, segment.first_seqs, strict=True)
        broken_seqs = [seq for state, required, seq in rows if state != required]
    states.update(segment.final_states)
    return broken_seqs + segment.broken_seqs


def _get_field(record: Mapping[str, Any] | object, name: str) -> Any:
    return record.get(name) if isinstance(record, Mapping) else getattr(record, name, None)

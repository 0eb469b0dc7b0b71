"""Tool calls: the start, the result and any corrections of each."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from datetime import datetime, timedelta
from typing import Any, NamedTuple, TypeGuard

from colibri.core.entries import Action, Entry, get_action_type, get_event_time
from colibri.core.sanitize import decode_salted_fields
from colibri.projections.definitions import LOOKUPS, make_call_key
from colibri.projections.lookup import list_conversation
from colibri.projections.reader import LogReader
from colibri.query.verified import load_verified_contents

UNRESOLVED = "unresolved"
"""The status of a call that has a start and no result."""


def get_call_context(fields: dict[str, Any]) -> dict[str, Any]:
    """Return the `context` object of an action's content `fields`, or {} if it is not an object."""
    return context if isinstance(context := fields.get("context"), dict) else {}


class Call(NamedTuple):
    actions: list[Action]
    """The start, if any, and the results, in log order."""

    @property
    def first(self) -> Action:
        return self.actions[0]

    @property
    def start(self) -> Action | None:
        return next((action for action in self.actions if action.status == "started"), None)

    @property
    def result(self) -> Action | None:
        """The latest result, which corrects any earlier one."""
        return next((a for a in reversed(self.actions) if a.status != "started"), None)

    @property
    def status(self) -> str:
        return result.status if (result := self.result) else UNRESOLVED

    @property
    def duration_ms(self) -> int | None:
        start, result = self.start, self.result
        if result and result.duration_ms is not None:
            return result.duration_ms
        if not (start and result) or result.status == "interrupted":  # its end time is unknown
            return None
        try:
            started_at, ended_at = map(datetime.fromisoformat, map(get_event_time, (start, result)))
            duration_ms = (ended_at - started_at) // timedelta(milliseconds=1)
        except (ValueError, TypeError):  # an altered entry can have any timestamp
            return None
        return duration_ms if duration_ms >= 0 else None


class CallInput(NamedTuple):
    call: Call
    input: Any
    cwd: str
    """The working directory, or "" if it was not recorded."""
    is_available: bool
    verified: bool


def is_tool_call(entry: Entry) -> TypeGuard[Action]:
    return type(entry) is Action and get_action_type(entry) == "tool_call"


def find_calls(reader: LogReader, entries: Iterable[Entry]) -> dict[int, Call]:
    """Map the seq of each tool call action in `entries` to its call, within its conversation."""
    calls: dict[int, Call] = {}
    conversations: dict[str, list[str]] = {}
    groups: dict[tuple[str, str], list[Action]] = defaultdict(list)
    for action in filter(is_tool_call, entries):
        if not action.call_id:
            calls[action.seq] = Call([action])
            continue
        if action.session_id not in conversations:
            session_ids = list_conversation(reader, action.session_id)
            conversations.update(dict.fromkeys(session_ids, session_ids))
        groups[conversations[action.session_id][0], action.call_id].append(action)
    if not groups:
        return calls
    requested_seqs = {action.seq for group in groups.values() for action in group}
    keys = {
        make_call_key(session_id, call_id): group
        for (conversation_id, call_id), group in groups.items()
        for session_id in conversations[conversation_id]
    }
    other_seqs = {seq for seqs in reader.read_groups(LOOKUPS, keys).values() for seq in seqs}
    for action in filter(is_tool_call, reader.read_entries(other_seqs - requested_seqs)):
        keys.get(make_call_key(action.session_id, action.call_id or ""), []).append(action)
    for group in groups.values():
        for call in _split_calls(sorted(group, key=lambda action: action.seq)):
            calls.update((a.seq, call) for a in call.actions if a.seq in requested_seqs)
    return calls


def _split_calls(actions: list[Action]) -> list[Call]:
    """Split the actions of one `call_id`. An id can be reused, so each start begins a call.

    Hooks run in parallel, so the only start of an id may also follow its result.
    """
    if sum(action.status == "started" for action in actions) <= 1:
        return [Call(actions)]
    calls: list[Call] = []
    for action in actions:
        if action.status == "started" or not calls:
            calls.append(Call([]))
        calls[-1].actions.append(action)
    return calls


def list_calls(reader: LogReader, entries: Iterable[Entry]) -> list[Call]:
    """Return each call that has an action in `entries`, in log order."""
    calls = {call.first.seq: call for call in find_calls(reader, entries).values()}
    return [calls[seq] for seq in sorted(calls)]


def load_call_inputs(reader: LogReader, calls: Iterable[Call]) -> Iterator[CallInput]:
    """Yield each call's input from its start or, if that has no content, from its result."""
    pending = {(call.start or call.first).seq: ((call.start or call.first), call) for call in calls}
    while pending:
        actions, retries = [pending[seq][0] for seq in sorted(pending)], {}
        for action, _, body, verified in load_verified_contents(reader, actions):
            call = pending[action.seq][1]
            if body is None and verified and (result := call.result) and result is not action:
                retries[result.seq] = result, call
                continue
            fields = decode_salted_fields(body)
            cwd = get_call_context(fields).get("cwd")
            is_fallback = call.start not in (None, action)  # a result may omit the input
            is_available = "input" in fields if is_fallback else body is not None
            yield CallInput(
                call, fields.get("input"), cwd if type(cwd) is str else "", is_available, verified
            )
        pending = retries

"""Decide whether a captured event is new, a duplicate or a correction of an earlier record."""

from itertools import count
from typing import Any

from msgspec.structs import replace

from colibri.append.batch import WriteBatch, hash_idempotency_key
from colibri.append.captured_event import AMBIGUOUS, ANONYMOUS, CapturedEvent
from colibri.append.matching import (
    Matcher,
    get_comparable_content,
    is_from_transcript,
    load_content,
)
from colibri.core.canonical import hash_content
from colibri.core.entries import USAGE_FIELDS, Action, Erasure, Record
from colibri.core.limits import MAX_THOUGHT_BYTES
from colibri.core.sanitize import decode_salted_fields, truncate_json, truncate_name
from colibri.projections.lookup import find_session_start

Resolution = CapturedEvent | Record | None
"""The event to append, the record that it duplicates, or None if it must not be recorded."""


class Deduplicator:
    """Resolves the events of one session and agent during one request."""

    def __init__(self, batch: WriteBatch, event: CapturedEvent, keys: list[str]) -> None:
        """`event` is the first of the events, and `keys` are the keys of all the events."""
        self._batch, self._session_id = batch, event.session_id
        self._start = None
        if batch.get_session_head(event.session_id):
            self._start = find_session_start(batch.reader, event.session_id, batch.entries)
        # Keys are scoped to an agent, so an import adopts the agent that the hooks used.
        owner = self._start and self._start.agent_id
        self.agent_id = event.agent_id or (event.imported and (owner or event.source)) or ""
        hashes = [hash_idempotency_key(self.agent_id, key) for key in keys]
        batch.unrestricted.load_idempotency_hashes(hashes)
        self._matcher: Matcher | None = None
        self._erasures: list[Erasure] | None = None
        self._erased_at: str | None = None

    @property
    def matcher(self) -> Matcher:
        self._matcher = self._matcher or Matcher(self._batch, self._session_id, self.agent_id)
        return self._matcher

    def on_append(self, session_id: str) -> None:
        if session_id != self._session_id:
            self.matcher.add_session(session_id)

    def resolve_event(self, event: CapturedEvent) -> Resolution:
        is_transcript_event = is_from_transcript(event.context)
        if is_transcript_event and event.parent_call_id:
            parent_key = f"{event.source}:start:{event.parent_call_id}"
            if hook_call_id := self.matcher.get_matched_call_id(parent_key):
                event = replace(event, parent_call_id=hook_call_id)
        # The hooks of parallel calls can have one timestamp, and therefore one key.
        if event.identity == AMBIGUOUS or (event.identity and not is_transcript_event):
            key, original = self._find_by_content(event.key, event)
            event = event if key == event.key else replace(event, key=key)
        else:
            original = self._find_by_key(event.key)
        if original is None and event.alias:
            _, original = self._find_by_content(event.alias, event)
        if original is None:
            if is_transcript_event and (event.occurred_at or "") < self._get_erasure_time():
                return None
            event, original = self._match_event(event, is_transcript_event)
        if original is None:
            if event.revision and not event.tool:
                return None
            is_input_erased = is_transcript_event and self._has_erased_call_record(event)
            return replace(event, input=None) if is_input_erased else event
        if not isinstance(original, Action):
            return original
        if event.action_type == "model_call":
            return self._add_usage(original, event)
        if event.revision or (is_transcript_event and event.action_type == "tool_call"):
            return self._make_correction(original, event)
        return original

    def _find_by_key(self, key: str) -> Record | None:
        return self._batch.find_by_idempotency_hash(hash_idempotency_key(self.agent_id, key))

    def _find_by_content(self, shared_key: str, event: CapturedEvent) -> tuple[str, Record | None]:
        """Return the key and record of `event` among those that share a key, or an unused key."""
        key, numbers = shared_key, count(2)
        while (record := self._find_by_key(key)) and not self._has_same_content(record, event):
            key = truncate_name(f"{shared_key}#{next(numbers)}")
        return key, record

    def _get_erasure_time(self) -> str:
        """Return the time at which the whole session was erased, or "" if it was not."""
        if self._erased_at is None:
            self._erased_at = max(
                (
                    erasure.timestamp
                    for erasure in self._list_erasures()
                    if self._start
                    and erasure.session_id == self._session_id
                    and erasure.first_seq <= self._start.seq
                ),
                default="",
            )
        return self._erased_at

    def _has_erased_call_record(self, event: CapturedEvent) -> bool:
        if not (event.action_type == "tool_call" and event.call_id and self._list_erasures()):
            return False
        records = self.matcher.list_call_records(event.call_id)
        return any(load_content(self._batch, record) is None for record in records)

    def _list_erasures(self) -> list[Erasure]:
        if self._erasures is None:
            self._erasures = self._batch.reader.read_control_events(Erasure) if self._start else []
        return self._erasures

    def _has_same_content(self, original: Record, event: CapturedEvent) -> bool:
        if not isinstance(original, Action):
            return isinstance(event.output, str) and original.content_hash == hash_content(
                truncate_json(event.output, MAX_THOUGHT_BYTES)
            )
        if not (content := decode_salted_fields(load_content(self._batch, original))):
            # Erased content must not be imported again, or delivered again from a spool.
            return is_from_transcript(event.context) or original.occurred_at == event.occurred_at
        input, output = content.get("input"), content.get("output")
        if is_from_transcript(content.get("context")) == is_from_transcript(event.context):
            return bool(input == event.input and output == event.output)
        stored = get_comparable_content(event.action_type, input, output)
        new = get_comparable_content(event.action_type, event.input, event.output)
        if isinstance(stored, str) and isinstance(new, str):  # a hook joins a message's blocks
            return stored in new or new in stored
        return bool(stored == new)

    def _match_event(
        self, event: CapturedEvent, is_transcript_event: bool
    ) -> tuple[CapturedEvent, Action | None]:
        """Return `event` with the `call_id` of its start, and its record under another key."""
        is_anonymous = event.identity == ANONYMOUS
        if event.action_type == "tool_call":
            if is_anonymous:
                match_call = self._match_transcript_call
                return (match_call if is_transcript_event else self._match_hook_call)(event)
            has_format_1_records = self._start and not self._start.source
            if has_format_1_records and event.call_id and (is_transcript_event or event.revision):
                records = self.matcher.list_call_records(event.call_id)
                return event, _find_phase([r for r in records if not r.action_type], event)
        elif event.action_type in ("prompt", "message"):
            if is_transcript_event or is_anonymous:
                return event, self.matcher.find_counterpart(event)
        elif is_anonymous and is_transcript_event:
            return event, self.matcher.find_counterpart(event)
        return event, None

    def _match_hook_call(self, event: CapturedEvent) -> tuple[CapturedEvent, Action | None]:
        is_start = event.status == "started"
        start = self.matcher.find_open_start(event, from_transcript=is_start)
        if is_start and start:
            return event, start
        call_id = start.call_id if start else event.call_id or hash_content(event.key)[:16]
        return replace(event, call_id=call_id), None

    def _match_transcript_call(self, event: CapturedEvent) -> tuple[CapturedEvent, Action | None]:
        if event.status == "started":
            return event, self.matcher.find_counterpart(event)
        start_key = event.key.replace(":result:", ":start:", 1)
        started_at = event.started_at or event.occurred_at
        start = self._find_by_key(start_key) or self.matcher.find_counterpart(
            replace(event, key=start_key, status="started", occurred_at=started_at)
        )
        if isinstance(start, Action) and start.call_id:
            event = replace(event, call_id=start.call_id)
            result = _find_phase(self.matcher.list_call_records(start.call_id), event)
            if result or start.idempotency_hash != hash_idempotency_key(self.agent_id, start_key):
                return event, result
        return event, self.matcher.find_counterpart(event)  # a hook's result without its start

    def _add_usage(self, original: Action, event: CapturedEvent) -> Resolution:
        """Return an event with the tokens by which `event` exceeds the recorded total, if any."""
        remaining = {name: getattr(event, name) or 0 for name in USAGE_FIELDS}
        keys = (truncate_name(f"{event.key}+{number}") for number in count(1))
        record: Record | None = original
        while record:
            for name in USAGE_FIELDS:
                remaining[name] = max(0, remaining[name] - (getattr(record, name, None) or 0))
            remaining["cache_write_1h_tokens"] = min(
                remaining["cache_write_1h_tokens"], remaining["cache_write_tokens"]
            )
            if not any(remaining.values()):
                return original
            record = self._find_by_key(key := next(keys))
        return replace(event, key=key, **remaining)

    def _make_correction(self, original: Action, event: CapturedEvent) -> Resolution:
        if event.context.get("inferred"):  # a hook saw the result that the transcript lacks
            return original
        exit_code = event.context.get("exit_code") or None  # "ok" implies 0
        if not original.action_type and event.status == original.status:
            exit_code = None  # the format-1 hook stored it in the error text
        # A payload may omit the call that started a subagent. The call's result then adds it.
        has_new_parent = (
            event.status != "started" and event.parent_call_id and not original.parent_call_id
        )
        is_same_status = event.status == original.status and not has_new_parent
        if not event.revision and is_same_status and exit_code is None:
            return original
        if not (content := decode_salted_fields(load_content(self._batch, original))):
            return original  # a correction would restore erased content
        context: Any = content.get("context")
        stored_exit_code = context.get("exit_code") if isinstance(context, dict) else None
        has_new_output = event.revision and event.output != content.get("output")
        is_same_outcome = is_same_status and exit_code in (None, stored_exit_code)
        if is_same_outcome and not has_new_output:
            return original
        key = truncate_name(f"{event.key}@{event.revision or f'{event.status}/{exit_code}'}")
        return self._find_by_key(key) or replace(
            event,
            key=key,
            tool=original.tool,
            call_id=original.call_id,
            parent_call_id=event.parent_call_id or original.parent_call_id,
            duration_ms=event.duration_ms or original.duration_ms,
            input=content.get("input") if event.input is None else event.input,
        )


def _find_phase(records: list[Action], event: CapturedEvent) -> Action | None:
    """Return the first start in `records` if `event` is a start, else the first result."""
    is_start = event.status == "started"
    return next((record for record in records if (record.status == "started") == is_start), None)

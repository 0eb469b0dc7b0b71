"""The request that appends the new events of an OTLP export.

It decides under the write lock and from the log alone, so the result does not depend on restarts
or on which server of a fleet receives a request.
"""

from collections import Counter
from collections.abc import Iterator
from datetime import datetime
from itertools import count

from msgspec.structs import replace

from colibri.append.batch import Request, WriteBatch, hash_idempotency_key
from colibri.append.captured import REASONING, CapturedEvent, append_event, encode_event_content
from colibri.append.sessions import StartSession
from colibri.core.canonical import hash_content
from colibri.core.entries import TOKEN_FIELDS, Action, Record, Seal, SessionStart, Thought
from colibri.core.limits import MAX_THOUGHT_BYTES
from colibri.core.sanitize import truncate_json, truncate_name
from colibri.ingest.otlp.conventions import MODEL
from colibri.ingest.otlp.mapping import (
    FROM_HISTORY,
    HAS_CONTENT,
    HISTORY,
    HISTORY_CHARS,
    INFERRED,
    INSTRUCTIONS,
    INSTRUMENTATION,
    EncodedEvent,
    MappedSpan,
    MappedTrace,
    make_span_key,
)
from colibri.ingest.otlp.recent import RecentRecords
from colibri.ingest.otlp.spans import SOURCE
from colibri.projections.lookup import find_session_link, find_session_start

CONVERSATION = "Conversation"
"""The `tool` of the lifecycle event that names a conversation, or links a trace to it."""
_MAX_REQUEST_SPANS = 100


def split_into_requests(traces: list[MappedTrace], token_name: str) -> list["RecordTraces"]:
    """Return requests to commit in order. Each is small, to limit other writers' lock waits."""
    groups: list[list[MappedTrace]] = []
    span_count = _MAX_REQUEST_SPANS
    for trace in traces:
        for start in range(0, len(trace.spans) or 1, _MAX_REQUEST_SPANS):
            spans = trace.spans[start : start + _MAX_REQUEST_SPANS]
            if (span_count := span_count + (len(spans) or 1)) > _MAX_REQUEST_SPANS:
                groups.append([])
                span_count = len(spans) or 1
            groups[-1].append(replace(trace, spans=spans))
    return [RecordTraces(group, token_name) for group in groups]


class RecordTraces(Request[Counter[str]]):
    """Its result counts the spans that were `stored`, and those that were a `duplicate`."""

    def __init__(self, traces: list[MappedTrace], token_name: str) -> None:
        self._traces, self._token_name = traces, token_name
        self.size_bytes = sum(
            len(encoded.body or encoded.event.output)
            for trace in traces
            for mapped in trace.spans
            for encoded in (mapped.main, *mapped.content)
            if encoded
        )

    def stage_events(self, batch: WriteBatch) -> Counter[str]:
        counts: Counter[str] = Counter()
        for trace in self._traces:
            recorder = _TraceRecorder(batch, trace, self._token_name)
            for mapped in trace.spans:
                seq = batch.seq
                recorder.stage_span(mapped)
                counts["stored" if batch.seq > seq else "duplicate"] += 1
            recorder.stage_conversation()
        return counts


class _TraceRecorder:
    """Stages the spans of one trace. Keys and sessions are scoped to the token's name."""

    def __init__(self, batch: WriteBatch, trace: MappedTrace, token_name: str) -> None:
        self._batch, self._trace, self._token_name = batch, trace, token_name
        self._starts: list[SessionStart] = []
        """The sessions of this trace. Each continues the one before, which is sealed."""
        shared = batch.unrestricted  # another token's session may have the trace's id
        for session_id in _generate_session_ids(trace.trace_id):
            if not shared.get_session_head(session_id):
                self._unused_session_id = session_id
                break
            start = find_session_start(shared.reader, session_id, shared.entries)
            if (start.agent_id, start.source) == (token_name, SOURCE):
                self._starts.append(start)
        self._is_new_trace = not self._starts
        self._staged_keys: set[str] = set()
        self._recent = RecentRecords(batch, [start.session_id for start in self._starts])
        self._conversation_key = truncate_name(f"{SOURCE}:conversation:{trace.conversation_id}")
        self._conversation = trace.conversation_id and self._find_record(self._conversation_key)

    def stage_span(self, mapped: MappedSpan) -> None:
        span, main = mapped.span, mapped.main
        if main and self._find_span_record(main.event.key):
            return
        agent_id, parent_call_id = self._resolve_parent(mapped)
        counterpart = None
        if mapped.kind == MODEL:  # a call can be exported both as a span and as a log record
            suffix = "span" if span.is_log else "log"
            counterpart = self._find_span_record(make_span_key(span.trace_id, span.span_id, suffix))
        covering = counterpart or self._find_nested_call(mapped, parent_call_id)
        if not (counterpart and self._has_content(counterpart)):
            is_summary = mapped.kind != MODEL or (covering and not counterpart)
            for encoded in mapped.content:
                event = encoded.event
                if self._is_repeated(event, agent_id, bool(is_summary), mapped.kind):
                    continue
                if event.context.get(INFERRED):
                    self._append_inferred(encoded, parent_call_id)
                else:
                    self._append_event(encoded, agent_id, parent_call_id)
        if not main or (covering and span.is_log):
            return
        if covering:
            main = EncodedEvent(_make_wrapper(main.event, mapped, covering), main.body)
        elif main.event.action_type == "tool_call":
            main = EncodedEvent(self._resolve_call_id(main.event, span.span_id), main.body)
        self._append_event(main, agent_id, parent_call_id)

    def stage_conversation(self) -> None:
        """Record the conversation if it is new, and link a trace that started without its id.

        A trace stays in its first conversation, although a subagent's spans may name another.
        """
        conversation_id = self._trace.conversation_id
        if not (conversation_id and self._starts):
            return
        start, first_session_id = self._starts[0], self._get_first_session()
        if start.task_id:
            if first_session_id or start.task_id != conversation_id:
                return
        elif find_session_link(self._batch.reader, start) or any(
            action.conversation_id for action in self._recent.list_actions("lifecycle")
        ):
            return
        link_key = f"{SOURCE}:{self._trace.trace_id}:link"
        event = CapturedEvent(
            key=link_key if first_session_id else self._conversation_key,
            session_id=self._trace.trace_id,
            intent=self._trace.intent,
            source=SOURCE,
            action_type="lifecycle",
            tool=CONVERSATION,
            call_id=start.session_id,
            input={"conversation_id": conversation_id},
            occurred_at=start.occurred_at,
        )
        self._append_event(EncodedEvent(event, encode_event_content(event)), self._token_name, None)
        if not start.task_id:  # no request takes these fields, so only the receiver can link
            link = self._recent.list_actions("lifecycle")[0]
            link.conversation_id, link.continues = conversation_id, first_session_id

    def _get_first_session(self) -> str | None:
        return self._conversation.call_id if isinstance(self._conversation, Action) else None

    def _find_record(self, key: str) -> Record | None:
        return self._batch.find_by_idempotency_hash(hash_idempotency_key(self._token_name, key))

    def _find_span_record(self, key: str) -> Record | None:
        """Look up a key of this trace. A new trace has only the keys that this request staged."""
        may_exist = not self._is_new_trace or key in self._staged_keys
        return self._find_record(key) if may_exist else None

    def _has_content(self, record: Record) -> bool:
        is_erased = not self._recent.get_content(record)
        return is_erased or bool(self._recent.get_field(record, "context", HAS_CONTENT))

    def _resolve_parent(self, mapped: MappedSpan) -> tuple[str, str | None]:
        """Return the span's agent and parent, also from an ancestor of an earlier request."""
        agent_id, parent_call_id = mapped.agent_id, mapped.parent_call_id
        if ancestor_id := mapped.missing_ancestor_id:
            key = make_span_key(self._trace.trace_id, ancestor_id)
            if isinstance(ancestor := self._find_span_record(key), Action):
                if agent_id == self._token_name:
                    agent_id = ancestor.agent_id
                if mapped.span.is_log:
                    return agent_id, ancestor.parent_call_id
                ancestor_id = ancestor.call_id or ancestor_id
            parent_call_id = parent_call_id or ancestor_id
        return agent_id, parent_call_id

    def _find_nested_call(self, mapped: MappedSpan, parent_call_id: str | None) -> Action | None:
        """Return the record of a model call whose tokens this span repeats.

        If a framework and its client library are both instrumented, each exports a span.
        """
        if not mapped.main or (event := mapped.main.event).action_type != "model_call":
            return None
        for wrapper in self._recent.list_actions("lifecycle"):
            if wrapper.tool == MODEL and wrapper.parent_call_id == mapped.span.span_id:
                return wrapper
        for call in self._recent.list_actions("model_call"):
            is_same_call = (
                mapped.kind != MODEL
                or call.parent_call_id == mapped.span.span_id
                or call.call_id == parent_call_id
                or self._is_same_response(call, event)
            )
            if is_same_call and (_has_usage(call) or not _has_usage(event)):
                return call
        return None

    def _is_same_response(self, call: Action, event: CapturedEvent) -> bool:
        """An equal response id is insufficient, because some servers repeat one."""
        if (call.input_tokens, call.output_tokens) != (event.input_tokens, event.output_tokens):
            return False
        overlap_ms = _compute_overlap_ms(call, event)
        if overlap_ms < 0 or (overlap_ms > 0 and call.call_id == event.call_id):
            return overlap_ms > 0
        instrumentation = self._recent.get_field(call, "context", INSTRUMENTATION)
        return _has_usage(call) and instrumentation not in (
            None,
            event.context.get(INSTRUMENTATION),
        )

    def _is_repeated(
        self, event: CapturedEvent, agent_id: str, is_summary: bool, kind: str
    ) -> bool:
        """Return whether the trace already has the content of `event`.

        `is_summary` is true if the span only wraps those that produced the content.
        """
        recent = self._recent
        if self._find_span_record(event.key):
            return True
        if event.action_type == REASONING:
            return self._has_reasoning(event, is_summary)
        if event.context.get(INFERRED):
            return self._has_tool_result(event)
        if event.tool == HISTORY and event.action_type == "notification":
            return bool(self._conversation or not self._is_new_trace or self._has_model_call())
        if event.context.get(FROM_HISTORY):
            return self._has_earlier_prompt(event)
        actions = recent.list_actions(event.action_type or "")
        if kind != MODEL:
            return bool(actions) or not recent.is_complete
        if event.action_type == "prompt" and not is_summary:
            return self._has_prompt(event, agent_id)
        if is_summary or event.tool == INSTRUCTIONS:
            contents = map(recent.get_content, actions)
            return any(
                (c.get("input"), c.get("output")) == (event.input, event.output) for c in contents
            )
        return False

    def _has_model_call(self) -> bool:
        return bool(self._recent.list_actions("model_call"))

    def _has_reasoning(self, event: CapturedEvent, is_summary: bool) -> bool:
        content_hash = hash_content(truncate_json(event.output, MAX_THOUGHT_BYTES))
        thoughts = [t for t in self._recent.list_thoughts() if t.content_hash == content_hash]
        if not (event.context.get(INFERRED) or is_summary):
            # It is new, unless it was inferred from a later span that arrived first.
            return any((t.occurred_at or "") > (event.occurred_at or "") for t in thoughts)
        if thoughts or is_summary or self._has_model_call():
            return bool(thoughts)
        # It belongs to an earlier trace, whose thoughts only a conversation id can find.
        if not self._conversation:
            return bool(event.context.get("ends_turn")) or bool(self._trace.conversation_id)
        conversation_id = self._trace.conversation_id
        thoughts = self._recent.read_task_records(conversation_id, self._token_name, Thought)
        return any(thought.content_hash == content_hash for thought in thoughts)

    def _has_earlier_prompt(self, event: CapturedEvent) -> bool:
        """Return whether a prompt from a call's history belongs to an earlier recorded call."""
        recent, conversation_id = self._recent, self._trace.conversation_id
        if self._has_model_call() or recent.list_actions("prompt") or not recent.is_complete:
            return True
        if not self._conversation:
            return False
        actions = recent.read_task_records(conversation_id, self._token_name, Action)
        inputs = [recent.get_content(a).get("input") for a in actions if a.action_type == "prompt"]
        return not inputs or inputs[-1] in (event.input, None)

    def _has_tool_result(self, event: CapturedEvent) -> bool:
        """Return whether the result `event` is recorded, matching by call id or tool name."""
        call_id, name = event.context.get("call_id"), event.context.get("tool")
        return any(
            (
                call.duration_ms is not None
                and (name in (call.tool, None) or call.call_id == call_id)
            )
            or (
                call.call_id == call_id
                and self._recent.get_content(call).get("output") == event.output
            )
            for call in self._recent.list_actions("tool_call")
        )

    def _has_prompt(self, event: CapturedEvent, agent_id: str) -> bool:
        """A retry or another agent duplicates a prompt; a user repeats one only after a reply."""
        recent = self._recent
        for prompt in recent.list_actions("prompt"):
            is_same = (
                recent.get_content(prompt).get("input") == event.input
                and recent.get_field(prompt, "context", HISTORY_CHARS)
                == event.context[HISTORY_CHARS]
            )
            if is_same:
                return not any(
                    reply.agent_id == prompt.agent_id == agent_id
                    and reply.seq > prompt.seq
                    and (reply.occurred_at or "") <= (event.occurred_at or "")
                    for reply in recent.list_actions("message")
                )
        return False

    def _resolve_call_id(self, event: CapturedEvent, span_id: str) -> CapturedEvent:
        """Return `event` with a `call_id` that only records of the same call have."""
        for call in self._recent.list_actions("tool_call"):
            is_inferred = call.duration_ms is None
            if call.call_id == event.call_id and not (is_inferred and call.tool == event.tool):
                return replace(event, call_id=span_id)  # some providers number calls from zero
            is_later = (call.occurred_at or "") >= (event.occurred_at or "")
            if is_inferred and is_later and call.tool == event.tool and event.call_id == span_id:
                event = replace(event, call_id=call.call_id)  # this corrects the inferred result
        return event

    def _append_inferred(self, encoded: EncodedEvent, parent_call_id: str | None) -> None:
        """Append an event from a call's input, as part of the call before it."""
        event = encoded.event
        calls = [
            call
            for call in self._recent.list_actions("model_call")
            if (call.occurred_at or "") <= (event.occurred_at or "")
        ]
        siblings = (call for call in calls if call.parent_call_id == parent_call_id)
        previous = next(siblings, calls[0] if calls else None)
        if previous and event.action_type == REASONING:
            event = replace(event, occurred_at=previous.occurred_at)
        elif any(call.call_id == event.call_id for call in self._recent.list_actions("tool_call")):
            event = replace(event, call_id=event.call_id and event.key.split(":", 2)[2])
        self._append_event(
            EncodedEvent(event, encoded.body),
            previous.agent_id if previous else self._token_name,
            previous.parent_call_id if previous else parent_call_id,
        )

    def _append_event(
        self, encoded: EncodedEvent, agent_id: str, parent_call_id: str | None
    ) -> None:
        batch, session_id = self._batch, self._open_session(encoded.event)
        # A reasoning event's `session_id` is its task, if the session has none.
        task_id = self._trace.conversation_id or self._starts[0].session_id
        event = replace(encoded.event, parent_call_id=parent_call_id, session_id=task_id)
        append_event(batch, event, encoded.body, session_id, agent_id, self._token_name)
        self._staged_keys.add(event.key)
        content = {"input": event.input, "output": event.output, "context": event.context}
        self._recent.add_entry(batch.entries[-1], content)

    def _open_session(self, event: CapturedEvent) -> str:
        """Return the trace's open session, starting one if there is none or it is sealed."""
        last_id = self._starts[-1].session_id if self._starts else None
        if last_id and not isinstance(self._batch.get_session_head(last_id), Seal):
            return last_id
        StartSession(
            event.intent,
            session_id=self._unused_session_id,
            task_id=None if last_id else self._trace.conversation_id or None,
            continues=last_id or self._get_first_session(),
            agent_id=self._token_name,
            source=SOURCE,
            occurred_at=event.occurred_at,
        ).stage_events(self._batch)
        start = self._batch.entries[-1]
        assert isinstance(start, SessionStart)
        self._starts.append(start)
        return start.session_id


def _generate_session_ids(trace_id: str) -> Iterator[str]:
    yield trace_id
    yield from (f"{trace_id}.{number}" for number in count(2))


def _make_wrapper(event: CapturedEvent, mapped: MappedSpan, covering: Record) -> CapturedEvent:
    """Return a model span whose call is already recorded as a lifecycle event, without tokens."""
    has_same_status = event.status == getattr(covering, "status", None)
    return replace(
        event,
        action_type="lifecycle",
        tool=mapped.kind,
        status="ok" if has_same_status else event.status,
        call_id=mapped.span.span_id,
        model=None,
        **dict.fromkeys(TOKEN_FIELDS),
    )


def _has_usage(call: Action | CapturedEvent) -> bool:
    return any(getattr(call, name) for name in TOKEN_FIELDS)


def _compute_overlap_ms(first: Action, second: CapturedEvent) -> int:
    """Return the time during which both calls ran, which is negative if they are disjoint."""
    if not (first.occurred_at and second.occurred_at):
        return -1
    gap = datetime.fromisoformat(second.occurred_at) - datetime.fromisoformat(first.occurred_at)
    gap_ms = round(gap.total_seconds() * 1000)
    return min((first.duration_ms or 0) + gap_ms, (second.duration_ms or 0) - gap_ms)

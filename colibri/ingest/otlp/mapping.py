"""Map the spans of one request to captured events. `recording` then drops the stored ones.

Every key derives from the trace and span ids, never from content.
"""

import logging
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import msgspec

from colibri.append.captured import REASONING, CapturedEvent, encode_event_content
from colibri.core.entries import is_agent_match
from colibri.core.masking import mask_secrets
from colibri.core.sanitize import escape_surrogates, truncate_name
from colibri.core.times import format_timestamp
from colibri.ingest.events import sanitize_event
from colibri.ingest.otlp import conventions, messages
from colibri.ingest.otlp.conventions import AGENT, MODEL, TOOL
from colibri.ingest.otlp.messages import Message, get_text, parse_structured
from colibri.ingest.otlp.spans import SOURCE, Export, Span, SpanEvent

INSTRUCTIONS, HISTORY, TOOL_RESULT = "SystemInstructions", "History", "ToolResult"
"""The `tool` of the notifications that come from a model call's input."""
INFERRED = "inferred"
"""The context flag of an event that is taken from a later call's input."""
FROM_HISTORY = "from_history"
"""The context flag of a prompt that messages of the assistant follow, such as a prefill."""
HAS_CONTENT, HISTORY_CHARS, INSTRUMENTATION = "has_content", "history_chars", "instrumentation"

_DETAILS_EVENT = "gen_ai.client.inference.operation.details"
_MAX_ANCESTOR_COUNT = 64
_GIL_HOLD_SECONDS, _GIL_HANDOFF_SECONDS = 0.002, 0.00005
_MAX_TIMESTAMP_MS = 253_402_300_799_999

logger = logging.getLogger("colibri.ingest")


class EncodedEvent(msgspec.Struct, gc=False):
    """A sanitized event and its content, which is encoded before the write lock is taken."""

    event: CapturedEvent
    body: bytes


class MappedSpan(msgspec.Struct, kw_only=True):
    span: Span
    kind: str
    agent_id: str
    """The token's name, followed by the agent's if this request names it."""
    parent_call_id: str | None
    missing_ancestor_id: str
    """The nearest ancestor that is not in this request."""
    main: EncodedEvent | None = None
    """The record of the span itself. Message events in logs have none."""
    content: list[EncodedEvent] = []
    """The events before `main`: what the messages of the span add to the conversation."""


class MappedTrace(msgspec.Struct):
    trace_id: str
    conversation_id: str
    intent: str
    spans: list[MappedSpan]


class MappedExport(msgspec.Struct):
    traces: list[MappedTrace]
    ignored_count: int
    """The number of items that do not describe agent activity."""
    rejections: list[str]


def make_span_key(trace_id: str, span_id: str, suffix: str = "span") -> str:
    return f"{SOURCE}:{trace_id}:{span_id}:{suffix}"


def map_export(export: Export, token_name: str) -> MappedExport:
    """Return the masked events of `export`, by trace, with children before their parents."""
    result = MappedExport([], 0, list(export.rejections))
    spans_by_trace, released_at = defaultdict(list), time.monotonic()
    for span in _merge_message_logs(export.spans):
        spans_by_trace[span.trace_id].append(span)
    for trace_id, spans in spans_by_trace.items():
        spans.sort(key=lambda span: (span.end_ns, -span.start_ns))
        mapper = _TraceMapper(spans, token_name)
        trace = MappedTrace(trace_id, mapper.conversation_id, mapper.intent, [])
        for span, kind in zip(spans, mapper.kinds, strict=True):
            if kind is None:
                result.ignored_count += 1
                continue
            # Each salt's os.urandom releases the GIL too briefly for another thread to take it,
            # and restarts that thread's switch interval, which would starve the event loop.
            if time.monotonic() - released_at > _GIL_HOLD_SECONDS:
                time.sleep(_GIL_HANDOFF_SECONDS)
                released_at = time.monotonic()
            try:
                trace.spans.append(mapper.map_span(span, kind))
            except (ValueError, RecursionError) as error:
                logger.debug("Span %s cannot be mapped: %r", span.span_id, error)
                result.rejections.append(f"span {span.span_id}: {error}")
        if trace.spans or trace.conversation_id:
            result.traces.append(trace)
    return result


def _merge_message_logs(spans: list[Span]) -> Iterator[Span]:
    """Yield `spans`, with the log records of one call's messages as the events of one item."""
    merged: dict[tuple[str, str], Span] = {}
    for span in spans:
        if not (span.is_log and _is_message_event(span.name)):
            yield span
            continue
        body = parse_structured(span.body)
        first = merged.setdefault((span.trace_id, span.span_id), span)
        fields = body if isinstance(body, dict) else {"content": body}
        first.events.append(SpanEvent(span.name, fields))
        first.end_ns = max(first.end_ns, span.end_ns)
    yield from merged.values()


def _is_message_event(name: str) -> bool:
    return name in messages.MESSAGE_EVENT_ROLES or name == messages.CHOICE_EVENT


def _classify_item(span: Span) -> str | None:
    if not span.is_log:
        return conventions.classify_span(span)
    if span.name == _DETAILS_EVENT or _is_message_event(span.name):
        return MODEL
    return span.name if span.name.startswith("gen_ai.") else None


def _sanitize_label(text: str) -> str:
    """Return `text` as a name for an entry, which is permanent."""
    return truncate_name(mask_secrets(escape_surrogates(text))) if text else ""


def _format_time(time_ns: int) -> str | None:
    return format_timestamp(min(time_ns // 10**6, _MAX_TIMESTAMP_MS)) if time_ns else None


class _TraceMapper:
    """Maps the spans of one trace, using those of their ancestors that are in the request."""

    def __init__(self, spans: list[Span], token_name: str) -> None:
        self.kinds = [_classify_item(span) for span in spans]
        self._token_name = token_name
        self._by_id = {
            span.span_id: (span, kind)
            for span, kind in zip(spans, self.kinds, strict=True)
            if not span.is_log
        }
        self._agent_ids = {"": token_name}
        self._has_model_call = MODEL in self.kinds
        self._is_first_call = True
        self._mapped_texts: set[tuple[str, str]] = set()
        outermost_first = sorted(spans, key=lambda span: span.start_ns)
        conversation_ids = filter(None, map(conventions.get_conversation_id, outermost_first))
        self.conversation_id = _sanitize_label(next(conversation_ids, ""))
        service = get_text(spans[0].resource, "service.name")
        is_named = service and not service.startswith("unknown_service")
        self.intent = f"OpenTelemetry trace of {service[:256] if is_named else token_name}"

    def map_span(self, span: Span, kind: str) -> MappedSpan:
        mapped = self._resolve_ancestors(span, kind)
        builder = _EventBuilder(mapped, self.intent, self._mapped_texts)
        if kind == TOOL:
            builder.add_tool_call()
        elif kind == MODEL:
            inputs, outputs = messages.read_messages(span)
            if not (inputs or outputs or span.is_log):
                inputs, outputs = _read_plain_messages(span)
            if self._is_first_call:
                self._is_first_call = False
                builder.add_history(inputs, has_conversation=bool(self.conversation_id))
            builder.add_model_call(inputs, outputs)
        else:
            # Without a model span, the messages of an agent's span are the only ones.
            has_messages = kind in (AGENT, "workflow") and not self._has_model_call
            builder.add_operation(*(messages.read_messages(span) if has_messages else ([], [])))
        return mapped

    def _resolve_ancestors(self, span: Span, kind: str) -> MappedSpan:
        name = conventions.get_agent_name(span, kind)
        parent_call_id = span.span_id if span.is_log else None
        ancestor_id = span.span_id if span.is_log else span.parent_span_id
        for _ in range(_MAX_ANCESTOR_COUNT):  # parent ids may form a cycle
            if (name and parent_call_id) or ancestor_id not in self._by_id:
                break
            ancestor, ancestor_kind = self._by_id[ancestor_id]
            name = name or conventions.get_agent_name(ancestor, ancestor_kind)
            if ancestor_kind and not parent_call_id:
                call_id = ancestor_kind == TOOL and conventions.get_tool_call_id(ancestor)
                parent_call_id = truncate_name(call_id or ancestor_id)
            ancestor_id = ancestor.parent_span_id
        if name not in self._agent_ids:
            agent_id = truncate_name(f"{self._token_name}/{_sanitize_label(name)}")
            is_intact = is_agent_match(agent_id, self._token_name)
            self._agent_ids[name] = agent_id if is_intact else self._token_name
        return MappedSpan(
            span=span,
            kind=kind,
            agent_id=self._agent_ids[name],
            parent_call_id=parent_call_id,
            missing_ancestor_id="" if ancestor_id in self._by_id else ancestor_id,
        )


def _read_plain_messages(span: Span) -> tuple[list[Message], list[Message]]:
    input, output = conventions.get_plain_content(span)
    return (
        [Message(messages.USER, [messages.Part(messages.TEXT, input)])] if input else [],
        [Message(messages.ASSISTANT, [messages.Part(messages.TEXT, output)])] if output else [],
    )


class _EventBuilder:
    """Adds the events of one span to its MappedSpan."""

    def __init__(self, mapped: MappedSpan, intent: str, mapped_texts: set[tuple[str, str]]) -> None:
        """`mapped_texts` has the instructions, reasoning and tool names of the earlier spans.

        `recording` would drop their repetitions, so those are not masked and encoded.
        """
        self._mapped_texts = mapped_texts
        self._mapped, self._span, self._intent = mapped, mapped.span, intent
        self._started_at = _format_time(self._span.start_ns)
        self._ended_at = _format_time(self._span.end_ns)

    def add_tool_call(self) -> None:
        result, message = conventions.get_tool_result(self._span)
        status, error = conventions.get_outcome(self._span)
        if message.get("status") == "error" and not error:
            status, error, result = "error", messages.format_text(result), None
        call_id = conventions.get_tool_call_id(self._span) or get_text(message, "tool_call_id")
        self._mapped_texts.add((TOOL, name := conventions.get_tool_name(self._span)))
        self._set_main(
            "tool_call",
            name,
            status=status,
            call_id=call_id or self._span.span_id,
            input=conventions.get_tool_input(self._span),
            output=_drop_empty({"error": error, "result": result}) if error else result,
        )

    def add_operation(self, inputs: list[Message], outputs: list[Message]) -> None:
        """Add a grouping span, whose usage and messages usually duplicate its children's."""
        span, kind = self._span, self._mapped.kind
        self._add_prompts(inputs, {})
        self._add_outputs([message for message in outputs if message.join_text()][-1:])
        status, error = conventions.get_outcome(span)
        fields: dict[str, Any] = {"status": status, "call_id": span.span_id}
        fields |= {"input": {"name": span.name}, "output": error and {"error": error}}
        if span.is_log:
            fields |= {
                "call_id": None,
                "input": _drop_empty({**span.attributes, "body": span.body}),
            }
        elif kind == AGENT and span.is_client and (usage := conventions.get_usage(span)):
            # A remote agent's model calls have no spans.
            model = conventions.get_model(span)
            return self._set_main("model_call", "model", model=model, **fields, **usage)
        return self._set_main("lifecycle", kind, **fields)

    def add_history(self, inputs: list[Message], *, has_conversation: bool) -> None:
        """Add the earlier messages of a call that may be the first recorded one."""
        conversation = [message for message in inputs if message.role != messages.SYSTEM]
        start = _find_new_messages(conversation)
        if start and has_conversation:
            content = {"messages": msgspec.to_builtins(conversation[:start])}
            self._add_content("history", "notification", HISTORY, input=content)
        if conversation[start:] and not self._span.parent_span_id:
            return  # each call is a trace of its own, and an earlier one had the prompt
        indexes = [
            i for i, m in enumerate(conversation) if m.role == messages.USER and m.join_text()
        ]
        if indexes and indexes[-1] < start:
            self._add_prompts(conversation[: indexes[-1] + 1], {FROM_HISTORY: True})

    def add_model_call(self, inputs: list[Message], outputs: list[Message]) -> None:
        span = self._span
        system_texts = [m.join_text() for m in inputs if m.role == messages.SYSTEM]
        text = "\n".join(dict.fromkeys(filter(None, system_texts)))
        if text and (INSTRUCTIONS, text) not in self._mapped_texts:
            self._mapped_texts.add((INSTRUCTIONS, text))
            self._add_content("instructions", "notification", INSTRUCTIONS, input={"text": text})
        conversation = [message for message in inputs if message.role != messages.SYSTEM]
        history = conversation[: _find_new_messages(conversation)]
        self._add_previous_turn(history, conversation[len(history) :])
        self._add_prompts(conversation, {})
        self._add_outputs(outputs)
        if span.is_log and span.name != _DETAILS_EVENT:
            return
        status, error = conventions.get_outcome(span)
        parts = [part for message in outputs for part in message.parts]
        output = {
            "error": error,
            "tool_calls": [
                {"id": part.id, "name": part.name, "arguments": parse_structured(part.value)}
                for part in parts
                if part.kind == messages.TOOL_CALL
            ],
            "parts": [p.value for p in parts if p.kind in (messages.OTHER, messages.TOOL_RESULT)],
            "finish_reasons": span.attributes.get("gen_ai.response.finish_reasons"),
        }
        provider = get_text(span.attributes, "gen_ai.provider.name", "gen_ai.system", "llm.system")
        self._set_main(
            "model_call",
            "model",
            status=status,
            call_id=conventions.get_response_id(span) or span.span_id,
            model=conventions.get_model(span),
            output=_drop_empty(output) or None,
            context={
                "provider": provider,
                INSTRUMENTATION: span.scope,
                "history_count": len(history),
                HAS_CONTENT: bool(inputs or outputs),
            },
            **conventions.get_usage(span),
        )

    def _add_previous_turn(self, history: list[Message], new_messages: list[Message]) -> None:
        """Add the last turn's reasoning and tool results, which may have no span of their own."""
        start = len(history)
        while start and history[start - 1].role == messages.ASSISTANT:
            start -= 1
        turn = Message(messages.ASSISTANT, [part for m in history[start:] for part in m.parts])
        calls = turn.list_parts(messages.TOOL_CALL)
        for index, part in enumerate(turn.list_parts(messages.REASONING)):
            if (REASONING, part.value) in self._mapped_texts:
                continue
            context = {INFERRED: True, "ends_turn": not calls}
            self._add_content(f"thought:{index}", REASONING, "", output=part.value, context=context)
        calls_by_id = {call.id: call for call in calls if call.id}
        results = [p for message in new_messages for p in message.list_parts(messages.TOOL_RESULT)]
        for index, result in enumerate(results):
            # One instrumentation gives a call and its result different ids.
            by_order = calls[index] if len(calls) == len(results) else messages.Part("", None)
            call = calls_by_id.get(result.id, by_order)
            name, arguments = result.name or call.name, parse_structured(call.value)
            if (TOOL, name) in self._mapped_texts:
                continue
            fields: dict[str, Any] = {"output": parse_structured(result.value)}
            if result.is_error:
                fields = {
                    "status": "error",
                    "output": {"error": messages.format_text(result.value)},
                }
            fields["context"] = _drop_empty({INFERRED: True, "tool": name, "call_id": result.id})
            if self._span.is_log:  # logs are exported before the tool's own span, if it has one
                self._add_content(f"result:{index}", "notification", TOOL_RESULT, **fields)
            else:
                fields |= {"call_id": result.id or f"{self._span.span_id}.{index}"}
                fields |= {"input": arguments}
                self._add_content(f"result:{index}", "tool_call", name or "tool", **fields)

    def _add_prompts(self, conversation: list[Message], context: dict[str, Any]) -> None:
        start, history_chars = _find_new_messages(conversation), 0
        # A batch of log records may end in the middle of one call's messages.
        fragment = f":{self._span.start_ns}" if _is_message_event(self._span.name) else ""
        for index, message in enumerate(conversation):
            text = message.join_text()
            if index >= start and message.role != messages.SYSTEM:
                attachments = [part.value for part in message.list_parts(messages.OTHER)]
                if text or attachments:
                    self._add_content(
                        f"prompt:{index}{fragment}",
                        "prompt",
                        "prompt",
                        input={"prompt": text, **_drop_empty({"attachments": attachments})},
                        context={HISTORY_CHARS: history_chars, **context},
                    )
            history_chars += len(text)

    def _add_outputs(self, outputs: list[Message]) -> None:
        for index, message in enumerate(outputs):
            for number, part in enumerate(message.list_parts(messages.REASONING)):
                self._mapped_texts.add((REASONING, part.value))
                suffix = f"reasoning:{index}:{number}"
                self._add_content(suffix, REASONING, "", self._ended_at, output=part.value)
            if text := message.join_text():
                output = {"text": text}
                self._add_content(
                    f"message:{index}", "message", "message", self._ended_at, output=output
                )

    def _add_content(
        self, suffix: str, action_type: str, tool: str, time: str | None = None, **fields: Any
    ) -> None:
        fields["occurred_at"] = time or self._started_at
        self._mapped.content.append(self._encode_event(suffix, action_type, tool, fields))

    def _set_main(self, action_type: str, tool: str, **fields: Any) -> None:
        span = self._span
        attributes = None if span.is_log else conventions.get_custom_attributes(span)
        context = {"span_id": span.span_id, "attributes": attributes, **fields.get("context", {})}
        fields |= {"context": _drop_empty(context), "occurred_at": self._ended_at}
        if span.is_log:
            suffix = "log" if span.name == _DETAILS_EVENT else f"{span.name}:{span.end_ns}"
        else:
            suffix, fields["duration_ms"] = "span", (span.end_ns - span.start_ns) // 10**6
        self._mapped.main = self._encode_event(suffix, action_type, tool, fields)

    def _encode_event(
        self, suffix: str, action_type: str, tool: str, fields: dict[str, Any]
    ) -> EncodedEvent:
        event = CapturedEvent(
            key=make_span_key(self._span.trace_id, self._span.span_id, suffix),
            session_id=self._span.trace_id,
            intent=self._intent,
            source=SOURCE,
            action_type=action_type,
            tool=tool,
            **fields,
        )
        event = sanitize_event(event)
        return EncodedEvent(event, encode_event_content(event))


def _find_new_messages(conversation: list[Message]) -> int:
    """Return the index after the last assistant message. Earlier calls cover lower indexes."""
    index = len(conversation)
    while index and conversation[index - 1].role != messages.ASSISTANT:
        index -= 1
    return index


def _drop_empty(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value not in (None, "", [], {})}

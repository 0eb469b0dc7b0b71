"""Normalize a model call's input and output messages from each convention's form."""

import re
from collections import defaultdict
from typing import Any

import msgspec

from colibri.core.sanitize import coerce_to_json, encode_json
from colibri.ingest.otlp.spans import Attributes, Span

SYSTEM, USER, ASSISTANT, TOOL = "system", "user", "assistant", "tool"
TEXT, REASONING, TOOL_CALL, TOOL_RESULT, OTHER = "text", "reasoning", "call", "result", "other"
MESSAGE_EVENT_ROLES = {f"gen_ai.{role}.message": role for role in (SYSTEM, USER, ASSISTANT, TOOL)}
CHOICE_EVENT = "gen_ai.choice"

_ROLE_ALIASES = {
    "developer": SYSTEM,
    "human": USER,
    "ai": ASSISTANT,
    "model": ASSISTANT,
    "function": TOOL,
}
_FLATTENED_KEY_PATTERN = re.compile(
    r"(llm\.input_messages|llm\.output_messages|gen_ai\.prompt|gen_ai\.completion)\.(\d{1,9})\.(.+)"
)
_FLATTENED_FIELD_PATTERN = re.compile(r"(contents|tool_calls)\.(\d{1,9})\.(.+)")
_FLATTENED_PREFIX_PATTERN = re.compile(r"^(?:(?:message|message_content|tool_call|function)\.)+")
_SERIALIZED_ITEM_PREFIXES = ('{"id": "rs_', '{"arguments": ')
"""Traceloop's LangChain instrumentation serializes Responses API items into text parts."""


class Part(msgspec.Struct, omit_defaults=True, gc=False):
    kind: str
    value: Any
    """The text, a call's arguments, its result, or the whole of an unknown part."""
    id: str = ""
    name: str = ""
    is_error: bool = False


class Message(msgspec.Struct, gc=False):
    role: str
    parts: list[Part]

    def list_parts(self, kind: str) -> list[Part]:
        return [part for part in self.parts if part.kind == kind]

    def join_text(self) -> str:
        return "\n".join(part.value for part in self.parts if part.kind == TEXT)


def parse_structured(value: Any) -> Any:
    """Return the object or array that `value` encodes as JSON, or else `value` itself."""
    if isinstance(value, str) and value.lstrip()[:1] in ("{", "["):
        try:
            return msgspec.json.decode(value)
        except (ValueError, RecursionError):
            return value
    return value


def get_first(fields: Attributes, *names: str) -> Any:
    """Return the first of `names` that has a value other than None or "", or else None."""
    for name in names:
        if (value := fields.get(name)) is not None and value != "":
            return value
    return None


def get_text(fields: Attributes, *names: str) -> str:
    """Return the first of `names` that is present, if it is a string or an integer; else ""."""
    value = get_first(fields, *names)
    return str(value) if type(value) in (str, int) else ""


def read_messages(span: Span) -> tuple[list[Message], list[Message]]:
    """Return the input and the output of `span`. Instructions are the input's first message."""
    attributes = span.attributes
    inputs = get_first(attributes, "gen_ai.input.messages", "gen_ai.prompt")
    outputs = get_first(attributes, "gen_ai.output.messages", "gen_ai.completion")
    if inputs is None or outputs is None:
        other_inputs, other_outputs = _read_flattened_messages(attributes)
        if not (other_inputs or other_outputs):
            other_inputs, other_outputs = _read_events(span)
        inputs, outputs = inputs or other_inputs, outputs or other_outputs
    messages = convert_messages(inputs, USER)
    if instructions := attributes.get("gen_ai.system_instructions"):
        messages.insert(0, Message(SYSTEM, _convert_parts(parse_structured(instructions))))
    return messages, convert_messages(outputs, ASSISTANT)


def _read_flattened_messages(attributes: Attributes) -> tuple[list[Attributes], list[Attributes]]:
    """Rebuild the messages that OpenInference and Traceloop spread over indexed attributes."""
    inputs: defaultdict[int, Attributes] = defaultdict(dict)
    outputs: defaultdict[int, Attributes] = defaultdict(dict)
    for key, value in attributes.items():
        if not (match := _FLATTENED_KEY_PATTERN.fullmatch(key)):
            continue
        is_input = match[1] in ("llm.input_messages", "gen_ai.prompt")
        fields = (inputs if is_input else outputs)[int(match[2])]
        name = match[3].removeprefix("message.")
        if item := _FLATTENED_FIELD_PATTERN.fullmatch(name):
            fields = fields.setdefault(f".{item[1]}", {}).setdefault(int(item[2]), {})
            name = _FLATTENED_PREFIX_PATTERN.sub("", item[3])
        if not name.startswith("."):
            fields[name] = value
    for message in (*inputs.values(), *outputs.values()):
        for name in ("contents", "tool_calls"):
            if items := message.pop(f".{name}", None):
                message[name] = [items[index] for index in sorted(items)]
    return [inputs[i] for i in sorted(inputs)], [outputs[i] for i in sorted(outputs)]


def _read_events(span: Span) -> tuple[list[Any], list[Any]]:
    """Collect the messages of the earlier GenAI conventions, which have one event for each."""
    inputs: list[Any] = []
    outputs: list[Any] = []
    events = [(event.name, event.attributes) for event in span.events]
    if isinstance(serialized := parse_structured(span.attributes.get("events")), list):
        events += [(get_text(e, "event.name"), e) for e in serialized if isinstance(e, dict)]
    for name, fields in events:
        if isinstance(body := parse_structured(fields.get("gen_ai.event.content")), dict):
            fields = body
        if name in MESSAGE_EVENT_ROLES:
            inputs.append({"role": MESSAGE_EVENT_ROLES[name], **fields})
        elif name == CHOICE_EVENT:
            outputs.append(fields)
        elif name.startswith("gen_ai."):
            inputs += _parse_as_list(get_first(fields, "gen_ai.input.messages", "gen_ai.prompt"))
            outputs += _parse_as_list(
                get_first(fields, "gen_ai.output.messages", "gen_ai.completion")
            )
    return inputs, outputs


def _parse_as_list(value: Any) -> list[Any]:
    value = parse_structured(value)
    return value if isinstance(value, list) else [] if value is None else [value]


def convert_messages(value: Any, default_role: str) -> list[Message]:
    """Return the messages in `value`. Text that is not a list of messages becomes one message."""
    return [_convert_message(item, default_role) for item in _parse_as_list(value)]


def _convert_message(fields: Any, default_role: str) -> Message:
    if not isinstance(fields, dict):
        return Message(default_role, _convert_parts(fields))
    if isinstance(inner := parse_structured(fields.get("message")), dict):
        fields = {**fields, **inner}
    role = get_text(fields, "role").lower() or default_role
    role = _ROLE_ALIASES.get(role, role)
    content = get_first(fields, "parts", "contents", "content", "message")
    if role == TOOL and "parts" not in fields:
        id = get_text(fields, "tool_call_id", "id")
        return Message(role, [_make_result(fields, content, id)])
    parts = _convert_parts(content)
    if "contents" in fields and not any(part.kind == TEXT for part in parts):
        parts += _convert_parts(fields.get("content"))
    parts += [
        _convert_call(c) for c in _parse_as_list(fields.get("tool_calls")) if isinstance(c, dict)
    ]
    return Message(role, parts)


def _convert_parts(content: Any) -> list[Part]:
    if isinstance(content, str) and content.startswith('[{"type":'):
        content = parse_structured(content)
    parts = map(_convert_part, content if isinstance(content, list) else [content])
    return [part for part in parts if part.kind not in (TEXT, REASONING) or part.value.strip()]


def _convert_part(fields: Any) -> Part:
    if not isinstance(fields, dict):
        return Part(TEXT, format_text(fields))
    match fields.get("type", "text"):
        case "text" | "input_text" | "output_text" | "refusal" if "type" in fields or (
            "text" in fields
        ):
            text = format_text(get_first(fields, "content", "text", "refusal"))
            if text.startswith(_SERIALIZED_ITEM_PREFIXES):
                item = parse_structured(text)
                if isinstance(item, dict) and item.get("type") in ("reasoning", "function_call"):
                    return _convert_part(item)
            return Part(TEXT, text)
        case "reasoning" | "thinking":
            text = get_first(fields, "content", "text", "thinking", "reasoning")
            summaries = _convert_parts(fields.get("summary")) if not text else []
            return Part(REASONING, format_text(text or "\n".join(str(s.value) for s in summaries)))
        case "summary_text":
            return Part(TEXT, format_text(fields.get("text")))
        case "tool_call" | "tool_use" | "function_call":
            return _convert_call(fields)
        case "tool_call_response" | "tool_result":
            result = get_first(fields, "response", "result", "content")
            id = get_text(fields, "id", "tool_use_id")
            return _make_result(fields, result, id)
    return Part(OTHER, fields)


def _make_result(fields: Attributes, result: Any, id: str) -> Part:
    is_error = fields.get("is_error") is True or fields.get("status") == "error"
    return Part(TOOL_RESULT, result, id, get_text(fields, "name"), is_error)


def _convert_call(fields: Attributes) -> Part:
    if isinstance(function := fields.get("function"), dict):
        fields = {**fields, **function}
    arguments = get_first(fields, "arguments", "input", "args")
    return Part(TOOL_CALL, arguments, get_text(fields, "call_id", "id"), get_text(fields, "name"))


def format_text(value: Any) -> str:
    """Return `value` if it is a string, "" if it is None, and otherwise its JSON."""
    if value is None or isinstance(value, str):
        return value or ""
    return encode_json(coerce_to_json(value)).decode()

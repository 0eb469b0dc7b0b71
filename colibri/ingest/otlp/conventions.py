"""Read a span's attributes in the GenAI, OpenInference and Traceloop conventions."""

from typing import Any

from colibri.ingest.otlp.messages import format_text, get_first, get_text, parse_structured
from colibri.ingest.otlp.spans import Attributes, Span

MODEL, TOOL, AGENT = "model", "tool", "agent"
"""The kinds of span with special handling. Any other kind is recorded as a lifecycle event."""

_KINDS = {
    **dict.fromkeys(("chat", "text_completion", "completion", "generate_content", "llm"), MODEL),
    **dict.fromkeys(("embeddings", "embedding"), MODEL),
    **dict.fromkeys(("execute_tool", "tool", "retrieval", "retriever"), TOOL),
    **dict.fromkeys(("invoke_agent", "agent"), AGENT),
    "invoke_workflow": "workflow",
    "execute_task": "task",
}
_USAGE_NAMES = {
    "input_tokens": (
        "gen_ai.usage.input_tokens",
        "gen_ai.usage.prompt_tokens",
        "llm.token_count.prompt",
    ),
    "output_tokens": (
        "gen_ai.usage.output_tokens",
        "gen_ai.usage.completion_tokens",
        "llm.token_count.completion",
    ),
    "cache_read_tokens": (
        "gen_ai.usage.cache_read.input_tokens",
        "gen_ai.usage.cache_read_input_tokens",
        "gen_ai.usage.input_tokens.cached",
        "gen_ai.usage.details.cache_read_tokens",
        "llm.token_count.prompt_details.cache_read",
    ),
    "cache_write_tokens": (
        "gen_ai.usage.cache_write.input_tokens",
        "gen_ai.usage.cache_creation.input_tokens",
        "gen_ai.usage.cache_creation_input_tokens",
        "gen_ai.usage.details.cache_write_tokens",
        "llm.token_count.prompt_details.cache_write",
    ),
}
_CONVERSATION_NAMES = (
    "gen_ai.conversation.id",
    "session.id",
    *(f"traceloop.association.properties.{n}_id" for n in ("conversation", "session", "thread")),
)
_MODEL_NAMES = (
    "gen_ai.response.model",
    "gen_ai.request.model",
    "llm.model_name",
    "embedding.model_name",
)
_CONVENTION_PREFIXES = (
    *("gen_ai.", "llm.", "openinference.", "traceloop.", "pydantic_ai.", "logfire.", "tool"),
    *("input.", "output.", "embedding.", "retrieval.", "session.id", "metadata", "events"),
    *("final_result", "all_messages_events", "model_request_parameters"),
)
_MAX_CUSTOM_ATTRIBUTE_CHARS = 1024
_INTERRUPTION_TYPES = ("CancelledError", "KeyboardInterrupt", "GraphInterrupt")


def classify_span(span: Span) -> str | None:
    """Return MODEL, TOOL, AGENT or another operation's name; None for a non-agent span."""
    attributes = span.attributes
    names = "gen_ai.operation.name", "openinference.span.kind", "traceloop.span.kind"
    if name := get_text(attributes, *names, "llm.request.type").lower():
        is_handoff = name == "tool" and span.name.startswith("handoff to ")
        return "handoff" if is_handoff else _KINDS.get(name, name)
    if "gen_ai.tool.name" in attributes:
        return TOOL
    if get_text(attributes, "gen_ai.request.model", "gen_ai.response.model"):
        return MODEL
    return AGENT if "gen_ai.agent.name" in attributes else None


def get_conversation_id(span: Span) -> str:
    return get_text(span.attributes, *_CONVERSATION_NAMES)


def get_agent_name(span: Span, kind: str | None) -> str:
    name = get_text(span.attributes, "gen_ai.agent.name", "agent.name")
    if name or kind != AGENT:
        return name
    name = get_text(span.attributes, "agent_name", "traceloop.entity.name")
    return name or span.name.removeprefix("invoke_agent").strip()


def get_model(span: Span) -> str | None:
    return get_text(span.attributes, *_MODEL_NAMES) or None


def get_response_id(span: Span) -> str:
    if response_id := get_text(span.attributes, "gen_ai.response.id"):
        return response_id
    response = parse_structured(span.attributes.get("output.value"))
    return get_text(response, "id") if isinstance(response, dict) else ""


def get_usage(span: Span) -> dict[str, int]:
    """Return the span's token counts, with `input_tokens` excluding cached tokens."""
    usage = {}
    for field, names in _USAGE_NAMES.items():
        value = get_first(span.attributes, *names)
        if isinstance(value, str) and value.isdecimal() and len(value) < 16:
            value = int(value)
        if type(value) in (int, float) and 0 <= value < 2**53:
            usage[field] = int(value)
    cached_count = usage.get("cache_read_tokens", 0) + usage.get("cache_write_tokens", 0)
    # Every convention includes them. A smaller input shows that this exporter does not.
    if 0 < cached_count <= usage.get("input_tokens", 0):
        usage["input_tokens"] -= cached_count
    return usage


def get_outcome(span: Span) -> tuple[str, str | None]:
    """Return the status of `span`, and its error message if it failed."""
    error_type = get_text(span.attributes, "error.type")
    if not (span.is_error or error_type):
        return "ok", None
    exception = next((e.attributes for e in reversed(span.events) if e.name == "exception"), {})
    error_type = get_text(exception, "exception.type") or error_type
    message = get_text(exception, "exception.message") or span.status_message
    is_interrupted = error_type.rpartition(".")[2] in _INTERRUPTION_TYPES
    return "interrupted" if is_interrupted else "error", message or error_type or "Failed."


def get_tool_name(span: Span) -> str:
    name = get_text(span.attributes, "gen_ai.tool.name", "tool.name", "traceloop.entity.name")
    return name or span.name.removeprefix("execute_tool ") or "tool"


def get_tool_call_id(span: Span) -> str:
    names = "gen_ai.tool.call.id", "tool.id", "tool_call.id"
    return get_text(span.attributes, *names, "traceloop.association.properties.lc_tool_call_id")


def get_tool_input(span: Span) -> Any:
    names = "gen_ai.tool.call.arguments", "tool_arguments", "gen_ai.retrieval.query.text"
    value = get_first(span.attributes, *names, "input.value", "traceloop.entity.input")
    value = parse_structured(value)
    if isinstance(value, dict) and "traceloop.entity.input" in span.attributes:
        if "input_str" in value:
            return value.get("inputs") or parse_structured(value["input_str"])
        if value.keys() == {"args", "kwargs"} and not value["args"]:
            return value["kwargs"]
    return value


def get_tool_result(span: Span) -> tuple[Any, Attributes]:
    """Return the result, and the fields of the LangChain ToolMessage that wrapped it, if any."""
    names = "gen_ai.tool.call.result", "tool_response", "gen_ai.retrieval.documents"
    value = get_first(span.attributes, *names, "output.value", "traceloop.entity.output")
    value = parse_structured(value)
    if value is None:
        value = {k: v for k, v in span.attributes.items() if k.startswith("retrieval.")} or None
    is_wrapped = isinstance(value, dict) and value.keys() == {"output", "kwargs"}
    if is_wrapped and "traceloop.entity.output" in span.attributes:
        value = value["output"]
    message = get_first(value, "kwargs", "data") if isinstance(value, dict) else None
    if isinstance(message, dict) and message.get("type") == "tool" and "tool_call_id" in message:
        return parse_structured(message.get("content")), message
    return value, {}


def get_plain_content(span: Span) -> tuple[str, str]:
    """Return the input and output of a span that has no list of messages, as text."""
    attributes = span.attributes
    input = get_first(attributes, "llm.prompts", "input.value", "traceloop.entity.input")
    output = get_first(attributes, "final_result", "output.value", "traceloop.entity.output")
    return format_text(input), format_text(output)


def get_custom_attributes(span: Span) -> Attributes:
    """Return the short attributes that no convention maps, such as `user.id`."""
    return {
        name: value
        for name, value in span.attributes.items()
        if not name.startswith(_CONVENTION_PREFIXES)
        and len(str(value)) <= _MAX_CUSTOM_ATTRIBUTE_CHARS
    }

"""The four model APIs: how a request carries user text, and how a step is streamed."""

import json
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from hosts.scenario import Step

Json = dict[str, Any]
ToolCall = tuple[str, Any]
"""A tool's name and its arguments."""

_REASONING_TOKENS = 40
"""The part of a step's output tokens that is reasoning."""


class Protocol(NamedTuple):
    path: str
    list_user_texts: Callable[[Json], list[str]]
    stream_step: Callable[[Json, Step, ToolCall | None], Iterator[Json]]
    has_cache_writes: bool = False


def _list_texts(messages: list[Json], key: str = "content") -> list[str]:
    """Return the text parts of the messages that are not the model's, without tool results."""
    texts = []
    for message in messages:
        if message.get("role", "user") == "user" and (parts := message.get(key)):
            parts = [{"text": parts}] if isinstance(parts, str) else parts
            # Codex passes a subagent's task on as `encrypted_content`.
            texts += [part.get("text") or part.get("encrypted_content", "") for part in parts]
    return texts


def _stream_messages(request: Json, step: Step, call: ToolCall | None) -> Iterator[Json]:
    usage = {
        "input_tokens": step.usage["input_tokens"],
        "cache_read_input_tokens": step.usage["cache_read_tokens"],
        "cache_creation_input_tokens": step.usage["cache_write_tokens"],
        "output_tokens": 1,
    }
    message = {"id": f"msg_{step.number}", "type": "message", "role": "assistant", "content": []}
    yield {
        "type": "message_start",
        "message": {**message, "model": request["model"], "usage": usage},
    }
    blocks: list[tuple[Json, ...]] = []
    if step.reasoning:
        is_omitted = request.get("thinking", {}).get("display") != "summarized"
        blocks.append(
            (
                {"type": "thinking", "thinking": "", "signature": ""},
                {"type": "thinking_delta", "thinking": "" if is_omitted else step.reasoning},
                {"type": "signature_delta", "signature": "bW9jaw=="},
            )
        )
    if step.text:
        blocks.append(({"type": "text", "text": ""}, {"type": "text_delta", "text": step.text}))
    if call:
        blocks.append(
            (
                {"type": "tool_use", "id": f"toolu_{step.number}", "name": call[0], "input": {}},
                {"type": "input_json_delta", "partial_json": json.dumps(call[1])},
            )
        )
    for index, (block, *deltas) in enumerate(blocks):
        yield {"type": "content_block_start", "index": index, "content_block": block}
        for delta in deltas:
            yield {"type": "content_block_delta", "index": index, "delta": delta}
        yield {"type": "content_block_stop", "index": index}
    yield {
        "type": "message_delta",
        "delta": {"stop_reason": "tool_use" if call else "end_turn"},
        "usage": {"output_tokens": step.usage["output_tokens"]},
    }
    yield {"type": "message_stop"}


def _count_prompt_tokens(step: Step) -> int:
    return step.usage["input_tokens"] + step.usage["cache_read_tokens"]


def _stream_responses(request: Json, step: Step, call: ToolCall | None) -> Iterator[Json]:
    number, items = step.number, []
    if step.reasoning:
        is_requested = request["reasoning"].get("summary", "none") != "none"
        summary = [{"type": "summary_text", "text": step.reasoning}] * is_requested
        items.append({"type": "reasoning", "id": f"rs_{number}", "summary": summary})
    if step.text:
        content = [{"type": "output_text", "text": step.text}]
        items.append(
            {"type": "message", "id": f"msg_{number}", "role": "assistant", "content": content}
        )
    if call:
        namespace, _, name = call[0].rpartition(".")
        item = {"call_id": f"call_{number}", "name": name}
        if isinstance(call[1], str):
            items.append({"type": "custom_tool_call", **item, "input": call[1]})
        else:
            item |= {"namespace": namespace, "arguments": json.dumps(call[1])}
            items.append({"type": "function_call", **item})
    yield {"type": "response.created", "response": {"id": f"resp_{number}"}}
    for item in items:
        yield {"type": "response.output_item.done", "item": item}
    usage = {
        "input_tokens": _count_prompt_tokens(step),
        "input_tokens_details": {"cached_tokens": step.usage["cache_read_tokens"]},
        "output_tokens": step.usage["output_tokens"],
        "output_tokens_details": {"reasoning_tokens": _REASONING_TOKENS},
        "total_tokens": _count_prompt_tokens(step) + step.usage["output_tokens"],
    }
    yield {"type": "response.completed", "response": {"id": f"resp_{number}", "usage": usage}}


def _stream_content(request: Json, step: Step, call: ToolCall | None) -> Iterator[Json]:
    parts: list[Json] = []
    if step.reasoning:
        parts.append({"text": step.reasoning, "thought": True})
    if step.text:
        parts.append({"text": step.text})
    if call:
        parts.append({"functionCall": {"name": call[0], "args": call[1]}})
    yield {
        "responseId": f"resp_{step.number}",
        "candidates": [{"content": {"role": "model", "parts": parts}, "finishReason": "STOP"}],
        "usageMetadata": {
            "promptTokenCount": _count_prompt_tokens(step),
            "cachedContentTokenCount": step.usage["cache_read_tokens"],
            "candidatesTokenCount": step.usage["output_tokens"] - _REASONING_TOKENS,
            "thoughtsTokenCount": _REASONING_TOKENS,
            "totalTokenCount": _count_prompt_tokens(step) + step.usage["output_tokens"],
        },
    }


def _stream_completion(request: Json, step: Step, call: ToolCall | None) -> Iterator[Json]:
    deltas: list[Json] = [{"role": "assistant"}]
    if step.reasoning:
        deltas.append({"reasoning_content": step.reasoning})
    if step.text:
        deltas.append({"content": step.text})
    if call:
        function = {"name": call[0], "arguments": json.dumps(call[1])}
        tool_call = {"index": 0, "id": f"call_{step.number}", "type": "function"}
        deltas.append({"tool_calls": [{**tool_call, "function": function}]})
    chunk = {"id": f"chatcmpl-{step.number}", "object": "chat.completion.chunk", "created": 1}
    chunk["model"] = request["model"]
    for delta in deltas:
        yield {**chunk, "choices": [{"index": 0, "delta": delta, "finish_reason": None}]}
    finish_reason = "tool_calls" if call else "stop"
    yield {
        **chunk,
        "choices": [{"index": 0, "delta": {}, "finish_reason": finish_reason}],
        "usage": {
            "prompt_tokens": _count_prompt_tokens(step),
            "prompt_tokens_details": {"cached_tokens": step.usage["cache_read_tokens"]},
            "completion_tokens": step.usage["output_tokens"],
            "total_tokens": _count_prompt_tokens(step) + step.usage["output_tokens"],
        },
    }


MESSAGES = Protocol(
    "/v1/messages", lambda body: _list_texts(body["messages"]), _stream_messages, True
)
RESPONSES = Protocol("/v1/responses", lambda body: _list_texts(body["input"]), _stream_responses)
GENERATE_CONTENT = Protocol(
    ":streamGenerateContent", lambda body: _list_texts(body["contents"], "parts"), _stream_content
)
CHAT_COMPLETIONS = Protocol(
    "/v1/chat/completions", lambda body: _list_texts(body["messages"]), _stream_completion
)

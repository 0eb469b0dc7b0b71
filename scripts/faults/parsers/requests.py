"""Fuzz cases for cursors, queries, tool arguments, JSON-RPC messages and viewer URLs."""

from collections.abc import Awaitable, Callable
from functools import cache, partial
from typing import Any
from urllib.parse import urlencode

import msgspec
from mcp_types import INTERNAL_ERROR, InitializeRequestParams, jsonrpc_message_adapter

import colibri
from colibri.api.results import Principal
from colibri.projections.search_tokens import fold_text
from colibri.query.query_parser import Query
from colibri.server.mcp import handshake, messages
from colibri.server.mcp.registry import ToolRegistry
from faults.mutations import Mutator, encode_with_surrogates
from faults.parsers.samples import Samples, encode_compact, register_parser
from tests.support import wire

_QUERIES = ("the last thought", '"personal data" café', "mend* -parser", "a.b/c_d ÉCOLE 中文", "😀")
_THOUGHT = {"type": "plan", "task_id": "t1", "agent_id": "a1", "content": "é", "session_id": "s2"}
_ARGUMENTS = {
    **_THOUGHT,
    "thoughts": [_THOUGHT],
    "tool": "ls",
    "status": "ok",
    "input": {"a": [1]},
    "output": "x",
    "call_id": "c",
    "intent": "work",
    "continues": "s1",
    "project": "/p",
    "query": "thought",
    "kind": "all",
    "since": "1d",
    "until": "2999-01-01",
    "newest_first": True,
    "limit": 2,
    "offset": 1,
    "since_size": 3,
}
_MESSAGES = (
    wire.make_initialize_request(),
    wire.make_record_call(1),
    wire.make_record_call("a", wire.ENVELOPE),
    wire.make_tool_call(1, "merkle_audit", {"progressToken": 1}, session_id="s1"),
    wire.make_request(1, "tools/list", cursor="1"),
    wire.make_request(1, "resources/list", cursor="1"),
    wire.make_request(1, "resources/read", uri="colibri://tasks/t1"),
    wire.make_request(1, "resources/subscribe", uri="colibri://sessions/s1"),
    wire.make_notification("notifications/cancelled", requestId=1),
    {"jsonrpc": "2.0", "id": 1, "result": {}},
)
_ADDRESSES = {
    "tasks": {"cursor": "9"},
    "sessions": {"cursor": "9"},
    "task": {"id": "t1", "before": "9"},
    "session": {"id": "s1", "from": "5", "at": "6", "show": "calls"},
    "why": {"q": "/project/app.py:2"},
    "summary": {"day": "2026-04-17"},
    "event": {"seq": "7", "offset": "1", "field": "0"},
    "search": {"q": "thought", "kind": "all", "task": "t1", "cursor": "20-1000-0-3e8-9"},
    "report": {"task": "t1"},
    **{name: {"seq": "7"} for name in ("locate", "proof", "content")},
}
_get_registry = cache(ToolRegistry)


@register_parser(10)
async def fuzz_cursors(fixtures: Samples, mutator: Mutator) -> str:
    log = fixtures.log
    lists: list[Callable[..., Awaitable[Any]]] = [
        partial(log.list_records, kind="all", newest_first=mutator.rng.random() < 0.5),
        partial(log.list_records, task_id="t1"),
        log.list_tasks,
        log.list_sessions,
        partial(log.search, "thought"),
        partial(log.thought_tree, "t1"),
    ]
    page = partial(mutator.rng.choice(lists), limit=1)
    cursor, strategy = (await page()).next_cursor, mutator.rng.random()
    if strategy < 0.5:  # the right shape, with other numbers
        parts = [c if c in "-.:" else mutator.rng.choice([c, c, "0", "9" * 9, "1"]) for c in cursor]
        cursor = mutator.last = "".join(parts)
    assert msgspec.json.encode(
        await page(cursor=cursor if strategy < 0.5 else mutator.mutate_value(cursor))
    )
    return "gave a page"


@register_parser(10)
async def fuzz_queries(fixtures: Samples, mutator: Mutator) -> str:
    text = mutator.last = mutator.mutate_text(mutator.rng.choice(_QUERIES))[
        : mutator.rng.choice([1000, 9999])
    ]
    query = Query(text)
    try:
        await fixtures.log.search(text, kind="all")
    except colibri.ColibriError as error:
        raise AssertionError("the index failed on a query") from error
    if '"' not in fold_text(text):
        assert query.compute_score(fold_text(text)) is not None, "a text does not match itself"
        line, highlights = query.make_snippet(text)
        assert all(0 <= start <= end <= len(line) for start, end in highlights)
    return "searched"


@register_parser(30)
async def fuzz_tool_calls(fixtures: Samples, mutator: Mutator) -> str:
    registry = _get_registry(fixtures.log)
    tool = mutator.rng.choice(
        [t for t in registry.tools.values() if t.name != "audit_verify_chain"]
    )
    sample_values = _ARGUMENTS | {"id": fixtures.ids[0], "action_id": fixtures.ids[5]}
    sample_values |= {"session_id": "s1"} if tool.name.startswith("merkle") else {}
    names = tool.parser.build_schema(authenticated=False)["properties"]
    arguments = {name: sample_values[name] for name in names if name in sample_values}
    params = {"name": tool.name, "arguments": mutator.mutate_value(arguments)}
    request = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
    line = mutator.mutate_json(request) if mutator.rng.random() < 0.5 else encode_compact(request)
    try:
        call = messages.parse_fast_path_call(registry, messages.parse_message(line), False)
    except messages.InvalidMessage as error:
        assert msgspec.json.encode(error.response)
        return "rejected"
    if call is None:
        return "left to the SDK"
    reply = await call.execute_call(registry, Principal())
    response = reply["result"]["structuredContent"]
    assert msgspec.json.encode(reply)
    assert len(reply["result"]["content"][0]["text"]) <= 40_000
    assert response["ok"] or response["error"]["code"] != "ERR_STORAGE", response
    return "accepted" if response["ok"] else "rejected"


@register_parser(20)
async def fuzz_request_lines(fixtures: Samples, mutator: Mutator) -> str:
    """Check that a real server keeps responding after a mutated message."""
    mark = mutator.rng.randbytes(8).hex()
    fixtures.server.send(
        mutator.mutate_json(mutator.rng.choice(_MESSAGES)), wire.make_request(mark, "ping")
    )
    while (reply := fixtures.server.receive()).get("id") != mark:
        assert reply.get("error", {}).get("code") != INTERNAL_ERROR, reply
    return "the server kept responding"


@register_parser(5)
async def fuzz_viewer_addresses(fixtures: Samples, mutator: Mutator) -> str:
    page, fields = mutator.rng.choice(list(_ADDRESSES.items()))
    name = mutator.rng.choice(sorted(fields))
    query = urlencode(
        fields | {name: encode_with_surrogates(str(mutator.mutate_value(fields[name]))[:2000])}
    )
    response = fixtures.viewer.request(link := f"{page}?{query}")
    assert response.status < 500, link
    return "rejected" if response.status >= 400 else "shown"


@register_parser(5)
async def fuzz_initialize_requests(fixtures: Samples, mutator: Mutator) -> str:
    """Check that the SDK accepts each request that is answered before it is loaded."""
    line = mutator.mutate_json(wire.make_initialize_request())
    if not (request := handshake.parse_initialize_request(line)):
        return "left to the SDK"
    assert msgspec.json.encode(request.make_response())
    message = jsonrpc_message_adapter.validate_python(msgspec.to_builtins(request), by_name=False)
    InitializeRequestParams.model_validate(message.params, by_name=False)
    return "answered"

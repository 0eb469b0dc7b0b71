"""Hook payloads, spool files, captured batches, the proxy's pipes, and hosts' settings."""

import asyncio
import json
import os
import socket
from collections.abc import Callable
from contextlib import closing
from typing import Any

import msgspec

import colibri
from colibri.access.principals import Principal
from colibri.api.access import bind_log
from colibri.api.capture import receive_events
from colibri.api.spool import record_backlog
from colibri.append.captured import CapturedEvent, RecordEvents
from colibri.ingest import hook_socket, mcp_calls, proxy
from colibri.ingest.hook_recording import parse_payload
from colibri.ingest.hosts.claude_code import ClaudeCode
from colibri.ingest.install import Installation
from colibri.ingest.settings import SettingsFile
from colibri.store import spool
from faults.mutations import Mutator
from faults.parsers.samples import Samples, encode_compact, register_parser

_CALL = {"tool_name": "Bash", "tool_use_id": "c1", "tool_input": {"command": "ls", "env": ["A=1"]}}
_PAYLOADS = (
    {"hook_event_name": "PreToolUse", **_CALL},
    {"hook_event_name": "PostToolUse", **_CALL, "tool_response": {"stdout": "é"}, "agent_id": "b"},
    {"hook_event_name": "PostToolUseFailure", **_CALL, "error": "no", "duration_ms": 3},
    {"hook_event_name": "UserPromptSubmit", "prompt": "go", "prompt_id": "p1"},
    {"hook_event_name": "Stop", "last_assistant_message": "done"},
    {"hook_event_name": "SessionEnd", "reason": "exit"},
)
_CONVERSATION = (
    {"id": 1, "method": "tools/call", "params": {"name": "ls", "arguments": {"path": "."}}},
    {"method": "notifications/cancelled", "params": {"requestId": 1, "reason": "slow"}},
    {"id": 1, "result": {"content": [{"type": "text", "text": "é"}], "isError": False}},
    [{"id": 1, "error": {"code": 1, "message": "no"}}],
)
_OTHER_HOOK = {"matcher": "Bash", "hooks": [{"type": "command", "command": "lint --all"}]}
_OLD_HOOK = {"hooks": [{"type": "command", "command": "colibri", "args": ["hook"]}]}
_SETTINGS = {
    "theme": "dark",
    "mcpServers": {"other": {"command": "x"}, "colibri": {"type": "http", "url": "http://h/mcp"}},
    "hooks": {"PreToolUse": [_OTHER_HOOK, _OLD_HOOK], "Stop": [], "Other": [_OLD_HOOK]},
}


def _make_event(mutator: Mutator) -> dict[str, Any]:
    key, session_id = mutator.rng.randbytes(16).hex(), f"captured-{mutator.rng.randrange(20)}"
    return {
        "key": key,
        "session_id": session_id,
        "agent_id": "a1",
        "intent": "work",
        "tool": "ls",
        "project": "/p",
        "task_id": "t9",
        "status": "ok",
        "call_id": "c",
        "input": {"a": [1]},
        "output": "é",
        "context": {"cwd": "/p"},
        "greets": True,
        "seals": False,
    }


@register_parser(20)
async def fuzz_hook_payloads(fixtures: Samples, mutator: Mutator) -> str:
    """Check that every payload that parses can be recorded and can be spooled."""
    head = {"session_id": f"hooked-{mutator.rng.randrange(20)}", "cwd": str(fixtures.directory)}
    _, payload = parse_payload(mutator.mutate_json(head | mutator.rng.choice(_PAYLOADS)), "a1")
    if not payload.events:
        return "left to the server"
    event = payload.events[0]
    assert msgspec.json.decode(msgspec.json.encode(event), type=CapturedEvent) == event
    (result,) = await fixtures.log.runtime.writer.submit_request(RecordEvents([event]))
    assert result.id, result.rejection_reason
    return "recorded"


@register_parser(5)
async def fuzz_hook_socket_messages(fixtures: Samples, mutator: Mutator) -> str:
    """Check that a message is either rejected, or read with the length that each field declares."""

    def encode_fields(fields: list[bytes]) -> bytes:
        return b"".join(len(field).to_bytes(4) + field for field in fields)

    data = mutator.mutate_bytes(encode_fields([b"id", b"", encode_compact(_CALL)]))[:4096]
    sender, receiver = socket.socketpair()
    with receiver:
        with sender:
            sender.sendall(data)
        try:
            assert data.startswith(encode_fields(hook_socket.receive_fields(receiver, 3)))
        except ConnectionError:
            return "rejected"
    return "read"


@register_parser(10)
async def fuzz_captured_batches(fixtures: Samples, mutator: Mutator) -> str:
    response = await receive_events(
        bind_log(fixtures.log, Principal("a1", "agent")),
        mutator.mutate_json({"events": [_make_event(mutator)]}),
    )
    assert msgspec.json.encode(response)
    return "recorded" if all(result.id for result in response.outcomes) else "rejected"


@register_parser(5)
async def fuzz_spool_files(fixtures: Samples, mutator: Mutator) -> str:
    """Check that an invalid spool file does not block the next one."""
    store = fixtures.log.runtime.store
    valid = encode_compact(_make_event(mutator) | {"agent_id": "behind"})
    for key, data in ("a", mutator.mutate_json(_make_event(mutator))), ("b", valid):
        spool.write_event(store, key, spool.LOCAL, data)
    await record_backlog(fixtures.log.runtime)
    left = spool.list_files(store)
    assert [(file.key, file.destination) for file in left] in ([], [("a", spool.REJECTED)])
    for file in left:
        file.remove()
    return "quarantined" if left else "recorded"


def _relay_through_proxy(fixtures: Samples, sent: list[bytes]) -> list[bytes]:
    """Return the bytes that the proxy forwards for the client input and the server output."""
    db, passed = fixtures.log.runtime.store.address, []
    with closing(colibri.CaptureSession("proxy", agent_id="a1", db=db)) as session:
        calls = mcp_calls.CallTracker(session)
        recorders = calls.record_client_lines, calls.record_server_lines
        for data, watch in zip(sent, recorders, strict=True):
            reading, writing = os.pipe()
            with fixtures.write_file(data).open("rb") as source, open(reading, "rb") as target:
                proxy._LineRelay(source.fileno(), writing, watch, lambda end=writing: os.close(end))
                passed.append(target.read())
    return passed


@register_parser(2)
async def fuzz_proxy_lines(fixtures: Samples, mutator: Mutator) -> str:
    sent = [
        b"\n".join(
            [
                *(mutator.mutate_json(mutator.rng.choice(side)) for _ in range(6)),
                encode_compact(side[0]),
            ]
        )
        for side in (_CONVERSATION[:2], _CONVERSATION[2:])
    ]
    mutator.last = sent
    assert await asyncio.to_thread(_relay_through_proxy, fixtures, sent) == sent
    assert not spool.list_files(fixtures.log.runtime.store)
    return "passed unchanged"


def _insert_comments(data: bytes, mutator: Mutator) -> bytes:
    """Insert comments, line breaks and trailing commas next to the punctuation of `data`."""
    extras = (b"\n", b"\r\n", b" /* } */ ", b' // "a", ]\n', b"\n\n  ", b",")
    for _ in range(mutator.rng.randrange(8)):
        if marks := [at for at, byte in enumerate(data[:2000]) if byte in b"{}[],"]:
            at = mutator.rng.choice(marks) + mutator.rng.randrange(2)
            data = data[:at] + mutator.rng.choice(extras) + data[at:]
    mutator.last = data
    return data


@register_parser(2)
async def fuzz_settings_files(fixtures: Samples, mutator: Mutator) -> str:
    """Check that install is idempotent, uninstall is complete, and other settings are kept."""
    valid = mutator.rng.random() < 0.4
    data = json.dumps(_SETTINGS).encode() if valid else mutator.mutate_json(_SETTINGS)
    file, store = fixtures.write_file(_insert_comments(data, mutator)), fixtures.log.runtime.store
    host = ClaudeCode(str(file), str(file))

    def edit_settings(edit: Callable[[Installation], None]) -> SettingsFile:
        installation = Installation(host)
        installation.set_destination(store.address, None)
        edit(installation)
        return installation.files[0]

    installed = edit_settings(Installation.add_entries)
    installed.format_diff()
    installed.save()
    try:
        again, removed = map(edit_settings, (Installation.add_entries, Installation.remove_entries))
    except colibri.ColibriError as error:
        raise AssertionError("it cannot edit what it wrote") from error
    assert again.edited_text == installed.edited_text
    assert str(store.address) not in removed.edited_text
    for kept in ('"dark"', '"lint --all"', '"command": "x"') if valid else ():
        assert removed.edited_text.count(kept) == 1, f"{kept} was lost"
    return "edited"

"""The hook payloads and transcripts of Codex, Gemini CLI, Copilot CLI, Cursor and VS Code."""

import json
from functools import cache
from pathlib import Path
from typing import Any

from colibri.append.captured import RecordEvents
from colibri.ingest.hook_recording import parse_payload
from faults.mutations import Mutator
from faults.parsers.samples import Samples, encode_compact, register_parser

_RUNS_DIRECTORY = Path(__file__).parents[3] / "tests" / "ingest" / "fixtures" / "runs"
_RECORDED_HOSTS = ("codex", "gemini", "copilot")
_CALL = {"tool_name": "Shell", "tool_use_id": "c", "tool_input": {"command": "ls"}}
_CURSOR = {"conversation_id": "s", "generation_id": "g", "workspace_roots": ["/p"], "model": "m"}
_VSCODE = {"sessionId": "s", "cwd": "/p", "timestamp": "2026-02-09T10:30:00.000Z"}
_EDITOR_PAYLOADS = {
    "cursor": [
        _CURSOR | _CALL | {"hook_event_name": "postToolUse", "tool_output": '{"exitCode": 1}'},
        _CURSOR | _CALL | {"hook_event_name": "postToolUseFailure", "duration": 3},
        _CURSOR | {"hook_event_name": "afterAgentThought", "text": "é"},
        _CURSOR | {"hook_event_name": "subagentStart", "tool_call_id": "c"},
        _CURSOR | {"hook_event_name": "stop", "status": "aborted", "input_tokens": 5},
    ],
    "vscode": [
        _VSCODE | _CALL | {"hookEventName": "PostToolUse", "tool_response": "é"},
        _VSCODE | {"hookEventName": "UserPromptSubmit", "prompt": "go"},
    ],
}


@cache
def _read_lines(path: Path) -> list[Any]:
    return list(map(json.loads, path.read_text(encoding="utf-8").splitlines()))


@register_parser(20)
async def fuzz_other_hosts_payloads(fixtures: Samples, mutator: Mutator) -> str:
    """Check that every payload that parses can be recorded."""
    host = mutator.rng.choice([*_RECORDED_HOSTS, *_EDITOR_PAYLOADS])
    payloads = _EDITOR_PAYLOADS.get(host) or [
        hook["payload"] for hook in _read_lines(_RUNS_DIRECTORY / host / "hooks.jsonl")
    ]
    _, payload = parse_payload(mutator.mutate_json(mutator.rng.choice(payloads)), "a1", host)
    if not payload.events:
        return "omitted"
    for result in await fixtures.log.runtime.writer.submit_request(RecordEvents([*payload.events])):
        assert not result.rejection_reason, result.rejection_reason
    return "recorded"


@register_parser(2)
async def fuzz_other_hosts_transcripts(fixtures: Samples, mutator: Mutator) -> str:
    """Check that damaged lines never stop an import, and that a second import adds nothing."""
    directory = _RUNS_DIRECTORY / mutator.rng.choice(_RECORDED_HOSTS)
    values = _read_lines(mutator.rng.choice(sorted(directory.glob("[0-9].jsonl"))))
    lines = list(map(encode_compact, values))
    for index in mutator.rng.sample(range(1, len(lines)), 3):
        lines[index] = mutator.mutate_json(values[index])
    mutator.last = data = b"\n".join([*lines, b""])
    result = await fixtures.log.import_transcripts(path := fixtures.write_file(data))
    assert not (await fixtures.log.import_transcripts(path)).imported_count
    return "counted" if result.problem_count else "imported"

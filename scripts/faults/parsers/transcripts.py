"""Claude Code's transcripts."""

from faults.mutations import Mutator
from faults.parsers.samples import Samples, encode_compact, register_parser

_CALL = {"type": "tool_use", "id": "toolu_1", "name": "Bash", "input": {"command": "ls"}}
_RESULT = {"type": "tool_result", "tool_use_id": "toolu_1", "content": "Exit code 1"}
_RESPONSE = {"id": "msg_1", "model": "m", "usage": {"input_tokens": 1, "output_tokens": 2}}
_NOTIFICATION = "<task-notification><tool-use-id>toolu_1</tool-use-id><status>failed</status>"
_LINES = (
    {"type": "user", "promptId": "p1", "message": {"content": "go"}},
    {
        "type": "assistant",
        "message": {**_RESPONSE, "content": [{"type": "thinking", "thinking": "é"}, _CALL]},
    },
    {"type": "user", "message": {"content": [{**_RESULT, "is_error": True}]}},
    {"type": "attachment", "attachment": {"type": "queued_command", "prompt": _NOTIFICATION}},
    {"type": "system", "subtype": "compact_boundary", "isSidechain": True, "agentId": "a1"},
    {"type": "assistant", "message": {**_RESPONSE, "content": "done", "stop_reason": "end_turn"}},
)


@register_parser(10)
async def fuzz_transcripts(fixtures: Samples, mutator: Mutator) -> str:
    """Check that a damaged line does not stop an import, and that a second import adds nothing."""
    common = {
        "sessionId": f"imported-{mutator.rng.getrandbits(64)}",
        "timestamp": "2026-04-17T09:30:00.000Z",
        "cwd": "/repo",
    }
    lines = [{**common, "uuid": str(index), **line} for index, line in enumerate(_LINES)]
    damaged_index = mutator.rng.randrange(len(lines))
    data = [
        mutator.mutate_json(line) if index == damaged_index else encode_compact(line)
        for index, line in enumerate(lines)
    ]
    path = fixtures.write_file(b"\n".join([encode_compact({**common, "type": "mode"}), *data]))
    result = await fixtures.log.import_transcripts(path)
    assert result.imported_count
    assert not (await fixtures.log.import_transcripts(path)).imported_count
    return "line reported" if result.problem_count else "imported"

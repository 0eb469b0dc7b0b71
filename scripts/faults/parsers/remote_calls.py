"""The arguments of a remote call."""

from contextlib import aclosing
from typing import Any

import msgspec

from colibri.access.principals import Principal
from colibri.api.access import bind_log
from colibri.api.remote.methods import REMOTE_METHODS
from colibri.api.remote.protocol import make_result_frame
from faults.mutations import Mutator
from faults.parsers.samples import Samples, register_parser

_THOUGHT = {"type": "plan", "task_id": "remote", "agent_id": "a1", "content": "é"}
_CHECKOUT = {"root": "/project", "project": "/project", "worktrees": ["/tree"], "branch": "main"}
_VALUES: dict[str, Any] = {
    **_THOUGHT,
    "session_id": "s1",
    "task_id": "t1",
    "tool": "ls",
    "intent": "work",
    "query": "plan",
    "thoughts": [_THOUGHT],
    "input": {"a": [1]},
    "age": "1y",
    "text": "3",
    "prefix": "abcdef",
    "action_seqs": [3, 4, 5],
    "start": 0,
    "end": 9,
    "last": 2,
    "limit": 3,
    "since": "1d",
    "newest_first": False,
    "counts_calls": True,
    "after": 2,
    "since_size": 1,
    "live": False,
    "path": "/project/a.py",
    "line": 1,
    "commit": "abcdef1",
    "local_file": {"checkout": _CHECKOUT, "old_names": {}, "text": "a\nb\n", "line_index": 1},
    "local_commit": {
        "checkout": _CHECKOUT,
        "id": "abcdef1",
        "subject": "Fix",
        "timestamp": "2026-04-17",
        "files": [{"path": "a.py", "old_paths": ["b.py"], "text": "a\nb\n", "added_indexes": [1]}],
    },
}


@register_parser(10)
async def fuzz_remote_calls(fixtures: Samples, mutator: Mutator) -> str:
    """Check that a call fails with a ColibriError, or has a result that the client decodes."""
    method = mutator.rng.choice([*REMOTE_METHODS.values()])
    values = _VALUES | dict.fromkeys(("id", "action_id"), mutator.rng.choice(fixtures.ids))
    names = [field.name for field in msgspec.structs.fields(method.arguments_type)]
    body = mutator.mutate_json({name: values[name] for name in names if name in values})
    arguments = method.decode_arguments(body)
    if "live" in names:
        arguments["live"] = False
    role = mutator.rng.choice(("agent", "collaborator"))
    call = method.call_locally(bind_log(fixtures.log, Principal("a1", role)), arguments)
    if method.is_stream:
        async with aclosing(call):
            results = [item async for item in call]
    else:
        results = [await call]
    for result in results:
        assert method.decode_result(make_result_frame(result)) == result
    return "returned"

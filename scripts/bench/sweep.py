"""Time every operation through every interface, on stores of many shapes, to find the worst gap."""

import asyncio
import json
import shutil
import subprocess
import time
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path

import colibri
from bench.harness import Bench, measure_median_ms
from bench.table import format_number
from tests.support.mcp import Agent, connect_http, serve_http, serve_stdio
from tests.support.processes import COLIBRI

INTERFACES = "Python", "stdio", "HTTP", "command"
# Method, tool and command, with the arguments of the first two. Words in braces are filled in.
OPERATIONS = [
    ("record_thought", "thought_record", "record --type plan --task task-0 --agent a {text}",
     {"type": "plan", "task_id": "task-0", "agent_id": "a", "content": "{text}"}),
    ("record_action", "action_record", "",
     {"session_id": "open", "agent_id": "a", "tool": "ls", "input": "{text}"}),
    ("list_records", "thought_record_list", "log --limit 50", {}),
    ("list_records", "thought_record_list", "log --limit 50 --task task-0", {"task_id": "task-0"}),
    ("list_records", "thought_record_list", "log --limit 50 --agent none", {"agent_id": "none"}),
    ("list_records", "thought_record_list", "log --limit 50 --since {now}", {"since": "{now}"}),
    ("list_tasks", "task_list", "tasks --limit 50", {}),
    ("list_sessions", "session_list", "sessions", {}),
    ("get_record", "thought_get", "show {id}", {"id": "{id}"}),
    ("search", "thought_search", "search object --limit 20", {"query": "object"}),
    ("thought_tree", "thought_tree", "", {"task_id": "task-0"}),
    ("health", "server_health", "status", {}),
    ("checkpoint", "log_checkpoint", "checkpoint", {}),
    ("prove", "log_proof", "prove {id}", {"id": "{id}"}),
    ("merkle_finalize", "merkle_finalize", "seal sealed", {"session_id": "sealed"}),
    ("merkle_proof", "merkle_proof", "", {"session_id": "sealed", "action_id": "{member}"}),
    ("merkle_verify", "merkle_verify", "", {"session_id": "sealed", "action_id": "{member}"}),
    ("merkle_attest", "merkle_attest", "", {"session_id": "sealed"}),
    ("merkle_audit", "merkle_audit", "", {"session_id": "sealed"}),
    ("verify", "audit_verify_chain", "verify --task task-0", {"task_id": "task-0"}),
    ("verify", "audit_verify_chain", "verify", {}),
    ("", "", "export --task task-0 -o {directory}/task.jsonl", {}),
    ("", "", "export -o {directory}/whole.jsonl", {}),
    ("", "", "backup {directory}/backup", {}),
    ("", "", "retain", {}),
    ("", "", "erase {id} --reason asked --yes", {}),
    ("", "", "replay", {}),
]  # fmt: skip


async def _measure_operation(work, repeatable: bool) -> str:
    """Format the median time of `work`, plus the first call if that was much slower."""
    first = await measure_median_ms(work, times=1)
    later = await measure_median_ms(work, times=5 if first < 500 else 1) if repeatable else first
    return format_number(later) + (
        f" (first {format_number(first)})" if first > max(100, 3 * later) else ""
    )


async def _prepare_store(
    log: colibri.Log, bench: Bench, size: int, directory: Path
) -> dict[str, str]:
    async with log.session("sweep", session_id="sealed", agent_id="a") as session:
        members = [await session.record_action(tool="ls", input=i) for i in range(100)]
    now = (await log.start_session("sweep", session_id="open")).started_at
    id = await log.resolve_id(f"#{members[0].seq // 2}")
    text = bench.make_text(size)[:100_000]
    return {
        "id": id,
        "member": members[7].id,
        "text": text,
        "now": now,
        "directory": str(directory),
    }


async def _sweep_store(bench: Bench, db: Path, size: int) -> None:
    arguments = ["token", "create", "a", "--role", "collaborator", "--db", str(db), "--json"]
    token_output = subprocess.check_output([COLIBRI, *arguments])

    async def run_command(words: list[str]) -> None:
        run = partial(subprocess.run, check=True, stdout=subprocess.DEVNULL)
        await asyncio.to_thread(run, [COLIBRI, words[0], "--db", db, "--json", *words[1:]])

    async with AsyncExitStack() as stack:
        log = await stack.enter_async_context(colibri.open_log(db))
        values = await _prepare_store(log, bench, size, db.parent)
        indexing_ms = await _measure_operation(partial(log.search, "object"), False)
        print(f"Indexing for search: {indexing_ms} ms\n")
        url = stack.enter_context(serve_http(db))
        agents: list[Agent] = [
            await stack.enter_async_context(serve_stdio(db)),
            await stack.enter_async_context(connect_http(url, json.loads(token_output)["token"])),
        ]
        print(f"| ms | {' | '.join(INTERFACES)} |\n|---|--:|--:|--:|--:|")
        for method, tool, line, template in OPERATIONS:
            arguments = {name: value.format(**values) for name, value in template.items()}
            operations = [
                method and partial(getattr(log, method), **arguments),
                *(tool and partial(agent.call, tool, **arguments) for agent in agents),
                line and partial(run_command, [word.format(**values) for word in line.split()]),
            ]
            cells = [
                await _measure_operation(operation, bool(method)) if operation else ""
                for operation in operations
            ]
            print(f"| {line or tool} | {' | '.join(cells)} |", flush=True)


def run_sweep(bench: Bench, only: list[str]) -> None:
    shapes = {
        "small": (1000, None, 360),
        "usual": (bench.usual_size, None, 360),
        "large": (bench.large_size, None, 360),
        "one-task": (bench.large_size, 1, 360),
        "many-tasks": (bench.large_size, bench.usual_size, 360),
        "tiny-content": (bench.usual_size, None, 50),
        "huge-content": (bench.usual_size // 50, None, 100_000),
    }
    for name in only or shapes:
        events, tasks, size = shapes[name]
        started = time.monotonic()
        db = bench.get_store(events, tasks, size)
        print(f"\n## {name}: {events:,} events, {tasks or 'about 200'} tasks, {size} bytes each\n")
        print(f"Written and indexed in {time.monotonic() - started:.1f} s. ", end="")
        asyncio.run(_sweep_store(bench, db, size))
        shutil.rmtree(db.parent)

"""A store with a year of coding sessions, and the repositories that they edited."""

import asyncio
import subprocess
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path
from typing import Any

import colibri
from bench.harness import Bench
from colibri.append.captured import CapturedEvent, RecordEvents

_MODELS = ("claude-sonnet-4-5", "gpt-5", "gemini-2.5-pro")
_STEPS_PER_SESSION = 66
_EVENTS_PER_SESSION = 3 * _STEPS_PER_SESSION + 2
_PROJECT_COUNT, _FILES_PER_PROJECT, _LINES_PER_FILE = 12, 160, 60

_Files = dict[Path, list[str]]


def get_session_store(bench: Bench, event_count: int) -> Path:
    """Return a closed, cached store. The repositories are its siblings named `project-N`."""
    return bench.get_cached_store(
        f"sessions-{event_count}", partial(_build_store, bench, event_count)
    )


def _build_store(bench: Bench, event_count: int, db: Path) -> None:
    projects = [_make_files(db.parent / f"project-{n}") for n in range(_PROJECT_COUNT)]
    count, now = event_count // _EVENTS_PER_SESSION, datetime.now(UTC)

    async def record_sessions() -> None:
        async with colibri.open_log(db) as log:
            for number in range(count):
                started_at = now - timedelta(days=365 * (count - number) / count)
                events = _make_session(bench, number, started_at, projects[number % len(projects)])
                await log.runtime.writer.submit_request(RecordEvents(list(events)))

    asyncio.run(record_sessions())
    for files in projects:
        for path, lines in files.items():
            path.write_text("".join(lines))


def _make_files(root: Path) -> _Files:
    root.mkdir(parents=True)
    subprocess.run(["git", "init", "-q", root], check=True)
    return {
        root / f"module_{number}.py": [f"first_{number}_{i} = 0\n" for i in range(_LINES_PER_FILE)]
        for number in range(_FILES_PER_PROJECT)
    }


def _make_session(
    bench: Bench, number: int, started_at: datetime, files: _Files
) -> Iterator[CapturedEvent]:
    """Yield a prompt, then steps of a model call and a tool call, 30 seconds apart."""
    rng, paths = bench.random, list(files)
    project = str(paths[0].parent)

    def make_event(step: int, name: str, **fields: Any) -> CapturedEvent:
        return CapturedEvent(
            key=f"{number}/{step}/{name}",
            session_id=f"session-{number}",
            agent_id="agent",
            intent="Coding",
            project=project,
            source="claude-code",
            occurred_at=(started_at + timedelta(seconds=30 * step)).isoformat(),
            context={"cwd": project},
            **fields,
        )

    prompt = {"prompt": bench.make_text(100)}
    yield make_event(0, "prompt", tool="UserPromptSubmit", action_type="prompt", input=prompt)
    for step in range(_STEPS_PER_SESSION):
        yield make_event(
            step,
            "model",
            tool="model",
            action_type="model_call",
            call_id=f"response-{step}",
            model=_MODELS[number % len(_MODELS)],
            input_tokens=rng.randrange(1, 2000),
            output_tokens=rng.randrange(1, 2000),
            cache_read_tokens=15_000 + 2000 * step,
        )
        tool, path = rng.choice(["Bash", "Read", "Edit"]), rng.choice(paths)
        input: dict[str, str] = {"file_path": str(path)}
        output: object = bench.make_text()
        if tool == "Bash":
            input = {"command": f"cd {project} && pytest -q {path.name} 2>&1 | tail -n {step}"}
        elif tool == "Edit":
            lines, index = files[path], rng.randrange(_LINES_PER_FILE)
            input |= {"old_string": lines[index], "new_string": f"value_{number}_{step} = 1\n"}
            output, lines[index] = {"originalFile": "".join(lines)}, input["new_string"]
        call = {"tool": tool, "action_type": "tool_call", "call_id": f"call-{step}", "input": input}
        yield make_event(step, "start", status="started", **call)
        yield make_event(step, "result", output=output, **call)

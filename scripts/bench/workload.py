"""A seeded model of coding sessions, with payloads in the shape that Claude Code reports.

Files come from Python's standard library, with identifiers renamed per project so that only a
project's own sessions repeat them. Command output and images are random.
"""

import asyncio
import base64
import itertools
import random
import sysconfig
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import msgspec

import colibri

_ENGLISH = " ".join(" ".join(topics.values()).split())
_SESSIONS_PER_PROJECT = 8
_PROJECT_FILES = 120
_MAX_PAYLOAD_BYTES = 2_000_000
_TOOL_WEIGHTS = {"Read": 34, "Edit": 22, "Bash": 30, "Grep": 10, "Write": 3.7, "Image": 0.3}


class Event(NamedTuple):
    """The name of a `Log` method and its keyword arguments."""

    method: str
    arguments: dict[str, Any]

    @property
    def payload_bytes(self) -> int:
        names = "intent", "content", "input", "output", "context"
        return sum(
            len(msgspec.json.encode(self.arguments[n])) for n in names if n in self.arguments
        )


@cache
def _list_source_files() -> list[Path]:
    root = Path(sysconfig.get_path("stdlib"))
    paths = sorted([*root.glob("*.py"), *root.glob("*/*.py")])
    return [p for p in paths if p.stat().st_size >= 200 and p.parent.name != "site-packages"]


class _Project:
    def __init__(self, rng: random.Random) -> None:
        self._rng, self.name = rng, f"p{rng.randrange(16**5):05x}"
        self._sources = rng.sample(_list_source_files(), _PROJECT_FILES)
        self._files: dict[str, str] = {}
        self._images: list[str] = []

    def generate_session(self, session_id: str) -> Iterator[Event]:
        rng = self._rng
        paths = [*map(self._open_file, rng.sample(self._sources, rng.randint(4, 24)))]
        common = {"session_id": session_id, "agent_id": "claude-code", "source": "claude-code"}

        def make_action(action_type: str, tool: str, **fields: Any) -> Event:
            context = {"cwd": f"/home/dev/{self.name}"}
            fields |= {"action_type": action_type, "tool": tool, "context": context}
            return Event("record_action", common | fields)

        yield Event("start_session", {"intent": self._make_text(80), "session_id": session_id})
        for _ in range(rng.randint(1, 8)):
            yield make_action("prompt", "UserPromptSubmit", input={"prompt": self._make_text(250)})
            for _ in range(rng.randint(2, 24)):
                if rng.random() < 0.5:
                    thought = {"type": "analysis", "content": self._make_text(700)}
                    ids = {"task_id": session_id, "session_id": session_id}
                    yield Event("record_thought", thought | ids | {"agent_id": "claude-code"})
                yield make_action(
                    "model_call",
                    "model",
                    call_id=f"msg_{rng.randbytes(12).hex()}",
                    model="claude-sonnet-4-5",
                    input_tokens=rng.randint(3, 4000),
                    output_tokens=rng.randint(20, 1500),
                    cache_read_tokens=rng.randint(10_000, 150_000),
                )
                tool, input, output = self._make_call(paths)
                call = {"call_id": f"toolu_{rng.randbytes(12).hex()}", "input": input}
                yield make_action("tool_call", tool, status="started", **call)
                yield make_action("tool_call", tool, output=output, **call)
            yield make_action("message", "Stop", output={"text": self._make_text(600)})

    def _open_file(self, source: Path) -> str:
        path = f"/home/dev/{self.name}/{source.parent.name}/{source.name}"
        if path not in self._files:
            text = source.read_text(encoding="utf-8", errors="replace")
            self._files[path] = text.replace("self", self.name).replace("None", self.name.upper())
        return path

    def _sample_size(self, median: int, sigma: float = 0.8) -> int:
        return min(max(int(median * self._rng.lognormvariate(0, sigma)), 20), _MAX_PAYLOAD_BYTES)

    def _make_text(self, median_chars: int) -> str:
        start = self._rng.randrange(len(_ENGLISH) - 20_000)
        return _ENGLISH[start : start + self._sample_size(median_chars)]

    def _make_call(self, paths: list[str]) -> tuple[str, dict[str, Any], dict[str, Any]]:
        """Return the tool, input and output of one call. A few of `paths` get most calls."""
        rng = self._rng
        (tool,) = rng.choices([*_TOOL_WEIGHTS], [*_TOOL_WEIGHTS.values()])
        (path,) = rng.choices(paths, [1 / rank for rank in range(1, len(paths) + 1)])
        lines = (text := self._files[path]).splitlines(keepends=True)
        index = rng.randrange(len(lines))
        if tool == "Read":
            start, count = (index, rng.randint(20, 200)) if rng.random() < 0.3 else (0, 2000)
            file = {"filePath": path, "content": "".join(lines[start : start + count])}
            return tool, {"file_path": path}, {"type": "text", "file": file}
        if tool == "Edit":
            old = "".join(lines[index : (end := index + rng.randint(1, 12))])
            new = f"{old}    value_{rng.randrange(10**6)} = compute({rng.random():.4f})\n"
            self._files[path] = "".join([*lines[:index], new, *lines[end:]])
            patch = [{"oldStart": index + 1, "lines": [f"+{x}" for x in new.splitlines()]}]
            output = {"oldString": old, "newString": new, "originalFile": text}
            input = {"file_path": path, "old_string": old, "new_string": new}
            return tool, input, {"filePath": path, **output, "structuredPatch": patch}
        if tool == "Write":
            paths.append(path := self._open_file(rng.choice(_list_source_files())))
            input = {"file_path": path, "content": self._files[path]}
            return tool, input, {"type": "create", "filePath": path, "content": self._files[path]}
        if tool == "Grep":
            hits = sorted(rng.sample(range(len(lines)), min(len(lines), self._sample_size(20))))
            output = {"content": "".join(f"{path}:{n + 1}:{lines[n]}" for n in hits)}
            return tool, {"pattern": lines[index].strip()[:30], "path": path}, output
        if tool == "Image":
            if not self._images or rng.random() < 0.5:
                image = rng.randbytes(self._sample_size(200_000) * 3 // 4)
                self._images.append(base64.b64encode(image).decode())
            file = {"base64": rng.choice(self._images), "type": "image/png"}
            return "Read", {"file_path": f"{path}.png"}, {"type": "image", "file": file}
        words = [word for word in text.split() if word.isidentifier()] or ["main"]
        stdout = "".join(
            f"tests/test_{Path(path).name}::test_{rng.choice(words)}_{rng.choice(words)} "
            f"{rng.choices(('PASSED', 'FAILED'), (30, 1))[0]} [{rng.random():.3f}s]\n"
            for _ in range(self._sample_size(800, sigma=1.7) // 64 + 1)
        )
        input = {"command": f"pytest -v tests/test_{Path(path).name}", "description": "Run tests"}
        return tool, input, {"stdout": stdout, "stderr": "", "interrupted": False}


def generate_events(seed: int) -> Iterator[Event]:
    """Yield the events of one session after another, without end."""
    rng = random.Random(seed)
    while True:
        project = _Project(rng)
        for _ in range(_SESSIONS_PER_PROJECT):
            yield from project.generate_session(rng.randbytes(16).hex())


async def record_events(log: colibri.Log, events: Iterable[Event], concurrency: int = 64) -> int:
    """Record `events`, `concurrency` at a time, and return the bytes of their payloads."""
    payload_bytes, iterator = 0, iter(events)
    while batch := list(itertools.islice(iterator, concurrency)):
        payload_bytes += sum(event.payload_bytes for event in batch)
        for is_start in True, False:  # a session must exist before its members
            members = [event for event in batch if (event.method == "start_session") == is_start]
            await asyncio.gather(*(getattr(log, e.method)(**e.arguments) for e in members))
    return payload_bytes

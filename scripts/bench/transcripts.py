"""Importing transcripts, and the hook that ends a turn."""

import json
import os
import statistics
import subprocess
import sysconfig
import uuid
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import colibri
from bench.harness import Bench, Figure, benchmark, measure_peak_memory_mb, measure_seconds
from colibri.core.times import format_timestamp, get_time_ms

_COLIBRI = str(Path(sysconfig.get_path("scripts")) / "colibri")
_IMPORT_SOURCE = """
import sys, colibri
with colibri.open_log_sync(sys.argv[1]) as log:
    log.import_transcripts(sys.argv[2])
"""


@cache
def _read_source_code() -> str:
    return "".join(
        path.read_text("utf-8") for path in sorted(Path(os.__file__).parent.glob("*.py"))
    )


class _Conversation:
    """Writes a Claude Code transcript whose turns each read ten files of up to 8 KB."""

    def __init__(self, bench: Bench, cwd: Path) -> None:
        self._bench, self.cwd = bench, cwd
        self.session_id, self.prompt_id, self.final_text = self._make_id(), "", ""
        self.path = bench.make_path(f"{self.session_id}.jsonl")
        self.path.parent.mkdir(parents=True, exist_ok=True)

    def _make_id(self) -> str:
        return str(uuid.UUID(int=self._bench.random.getrandbits(128)))

    def append_turns(self, size_bytes: int = 1) -> None:
        with open(self.path, "a") as file:
            end = file.tell() + size_bytes
            while file.tell() < end:
                file.writelines(self._encode_line(line) for line in self._make_turn())

    def _encode_line(self, line: dict[str, Any]) -> str:
        ids = {"uuid": self._make_id(), "parentUuid": self._make_id(), "sessionId": self.session_id}
        common = {"timestamp": format_timestamp(get_time_ms()), "cwd": str(self.cwd), **ids}
        return json.dumps({**line, **common, "isSidechain": False, "version": "2.1.359"}) + "\n"

    def _make_turn(self) -> Iterator[dict[str, Any]]:
        bench, source = self._bench, _read_source_code()
        self.prompt_id, self.final_text = self._make_id(), bench.make_text()
        user = {"type": "user", "promptId": self.prompt_id}
        yield {**user, "message": {"role": "user", "content": bench.make_text(200)}}
        for number in range(10):
            call_id, input = f"toolu_{self._make_id()}", {"file_path": f"{self.cwd}/{number}.py"}
            yield from self._make_response(
                "tool_use",
                {"type": "thinking", "thinking": bench.make_text(), "signature": "A" * 600},
                {"type": "tool_use", "id": call_id, "name": "Read", "input": input},
            )
            start = bench.random.randrange(len(source))
            text = source[start : start + bench.random.randrange(8000)]
            block = {"type": "tool_result", "tool_use_id": call_id, "content": text}
            output = {"type": "text", "file": {"filePath": input["file_path"], "content": text}}
            yield {**user, "message": {"content": [block]}, "toolUseResult": output}
        yield from self._make_response("end_turn", {"type": "text", "text": self.final_text})

    def _make_response(self, stop_reason: str, *blocks: object) -> Iterator[dict[str, Any]]:
        usage = {"input_tokens": 12, "output_tokens": 150, "cache_read_input_tokens": 80_000}
        message = {"id": f"msg_{self._make_id()}", "model": "model", "stop_reason": stop_reason}
        for index, block in enumerate(blocks):
            content = {**message, "usage": usage, "content": [block]}
            yield {"type": "assistant", "apiBlockIndex": index, "message": content}

    def make_stop_payload(self) -> bytes:
        fields = {"session_id": self.session_id, "cwd": str(self.cwd), "prompt_id": self.prompt_id}
        stop = {"hook_event_name": "Stop", "last_assistant_message": self.final_text}
        return json.dumps({**fields, **stop, "transcript_path": str(self.path)}).encode()


@benchmark
def measure_import(bench: Bench):
    small, large = (_Conversation(bench, bench.scratch) for _ in range(2))
    size_mb = 20 if bench.quick else 100
    small.append_turns(size_mb * 250_000)
    large.append_turns(size_mb * 1_000_000)

    def import_transcript() -> None:
        with colibri.open_log_sync(bench.make_path()) as log:
            assert log.import_transcripts(large.path).problem_count == 0

    (seconds,) = bench.measure_interleaved(partial(measure_seconds, import_transcript))
    yield Figure("Import transcripts", size_mb / seconds, "MB/s", must=10, goal=30)
    small_mb, large_mb = (
        measure_peak_memory_mb(_IMPORT_SOURCE, bench.make_path(), conversation.path)
        for conversation in (small, large)
    )
    yield Figure(f"Memory to import {size_mb} MB", large_mb, "MB", "a quarter of it", small_mb)


def _create_repository(bench: Bench, file_count: int) -> Path:
    repository = bench.make_path("repository")
    for number in range(file_count):
        (directory := repository / str(number // 100)).mkdir(parents=True, exist_ok=True)
        (directory / f"{number}.txt").write_text(f"{number}\n")
    git = ["git", "-c", "user.name=User", "-c", "user.email=user@example.com", "-c", "gc.auto=0"]
    for arguments in (["init"], ["add", "."], ["commit", "-m", "Add files"]):
        subprocess.run([*git, *arguments], cwd=repository, check=True, capture_output=True)
    return repository


@benchmark
def measure_turn_end(bench: Bench):
    db = bench.make_path()
    small = _Conversation(bench, _create_repository(bench, 10))
    large = _Conversation(bench, _create_repository(bench, 2000 if bench.quick else 20_000))
    environment = {k: v for k, v in os.environ.items() if k != "PYTHONDONTWRITEBYTECODE"}

    def measure_hook_ms(conversation: _Conversation, size_bytes: int = 1) -> float:
        conversation.append_turns(size_bytes)
        for number in bench.random.sample(range(10), 3):  # for Git to observe
            (conversation.cwd / "0" / f"{number}.txt").write_text(bench.make_text())
        command, payload = [_COLIBRI, "hook", "--db", db], conversation.make_stop_payload()
        run = partial(subprocess.run, command, input=payload, env=environment, check=True)
        return 1000 * measure_seconds(run)

    def is_caught_up() -> bool:
        with colibri.open_log_sync(db, read_only=True) as log:
            thought_count = log.health().thought_count
        return thought_count == large.path.read_bytes().count(b'"signature"')

    backlog_ms = [measure_hook_ms(large, 10_000_000 if bench.quick else 50_000_000)]
    while not is_caught_up():
        backlog_ms.append(measure_hook_ms(large))
    small_ms, large_ms = bench.measure_interleaved(
        lambda: statistics.median(measure_hook_ms(small) for _ in range(3)),
        lambda: statistics.median(measure_hook_ms(large) for _ in range(3)),
    )
    work = "The hook that ends a turn, large transcript and repository"
    yield Figure(work, large_ms, "ms", "small ones", small_ms, 3, 1)
    yield Figure("The same, in absolute time", large_ms, "ms", must=1000)
    yield Figure(
        "The same while the transcript is unread", statistics.median(backlog_ms), "ms", must=1000
    )

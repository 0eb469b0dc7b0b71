"""A fictional project, and two weeks of coding sessions in it as a host's hooks record them."""

import random
from pathlib import Path
from typing import Any

from colibri.api.log import Log
from colibri.append.captured import RecordEvents
from colibri.append.captured_event import REASONING, CapturedEvent
from colibri.core.times import format_timestamp, get_time_ms

SESSION_ID = "7c1e52d4-90ab-4f6e-8d23-5b0f4a6c9e17"
FILE_NAME = "upload.py"
_OLD_TEXT = 'def upload(client, data):\n    return client.post("/files", data, timeout=1)\n'
_NEW_TEXT = _OLD_TEXT.replace("timeout=1", "timeout=10")
_MODELS = {"claude-code": "claude-sonnet-4-5", "codex": "gpt-5"}
_EARLIER_PROMPTS = (
    "Explain how an order is stored.",
    "Which endpoints have no test?",
    "Review the pricing module.",
    "Find the slowest query.",
    "List the unused settings.",
    "Summarise last week's commits.",
)
_DAY_MS = 86_400_000


class _SessionBuilder:
    def __init__(self, session_id: str, source: str, project: Path, started_ms: int) -> None:
        self.events: list[CapturedEvent] = []
        self._clock_ms = started_ms
        self._fields: dict[str, Any] = {
            "session_id": session_id,
            "agent_id": source,
            "source": source,
            "intent": f"A session of {source}",
            "project": str(project),
            "context": {"cwd": str(project)},
        }

    def add_event(self, action_type: str, tool: str, delay_ms: int = 2000, **fields: Any) -> None:
        self._clock_ms += delay_ms
        event = CapturedEvent(
            key=f"{self._fields['session_id']}/{len(self.events)}",
            action_type=action_type,
            tool=tool,
            occurred_at=format_timestamp(self._clock_ms),
            **self._fields,
            **fields,
        )
        self.events.append(event)

    def add_prompt(self, text: str) -> None:
        self.add_event("prompt", "UserPromptSubmit", input={"prompt": text})

    def add_call(self, tool: str, input: Any, output: Any, status: str, duration_ms: int) -> None:
        call = {"call_id": f"call-{len(self.events)}", "input": input}
        self.add_event("tool_call", tool, status="started", **call)
        self.add_event("tool_call", tool, duration_ms, status=status, output=output, **call)

    def end_session(self, text: str, output_tokens: int) -> None:
        self.add_event("message", "message", output={"text": text})
        self.add_event(
            "model_call",
            "model",
            model=_MODELS[self._fields["source"]],
            input_tokens=3 * output_tokens,
            output_tokens=output_tokens,
            cache_read_tokens=14 * output_tokens,
            seals=True,
        )


async def record_sample_project(log: Log, project: Path) -> None:
    """Create the directory `project` as the last session leaves it, and record the sessions."""
    project.mkdir(parents=True)
    (project / FILE_NAME).write_text(_NEW_TEXT, encoding="utf-8", newline="\n")
    rng, now_ms, events = random.Random(7), get_time_ms(), list[CapturedEvent]()
    for number in range(18):
        started_ms = now_ms - (14 - 2 * number // 3) * _DAY_MS + number * 600_000
        source = rng.choice([*_MODELS])
        session = _SessionBuilder(f"earlier-{number}", source, project, started_ms)
        session.add_prompt(_EARLIER_PROMPTS[number % len(_EARLIER_PROMPTS)])
        session.end_session("I read the code, and changed nothing.", 1000 * rng.randint(3, 11))
        events += session.events
    events += _build_last_session(project, now_ms - 360_000)
    await log.runtime.writer.submit_request(RecordEvents(events))


def _build_last_session(project: Path, started_ms: int) -> list[CapturedEvent]:
    session = _SessionBuilder(SESSION_ID, "claude-code", project, started_ms)
    tests = {"command": "pytest -q"}
    session.add_prompt("Fix the flaky upload test.")
    failure = {"error": "FAILED test_large_upload: ReadTimeout after 1 s"}
    session.add_call("Bash", tests, failure, "error", 31_400)
    session.add_event(REASONING, REASONING, output="A large file takes 4 s, so 1 s is too short.")
    edit = {
        "file_path": str(project / FILE_NAME),
        "old_string": "timeout=1",
        "new_string": "timeout=10",
    }
    session.add_call("Edit", edit, {"originalFile": _OLD_TEXT}, "ok", 31)
    session.add_call("Bash", tests, {"stdout": "14 passed in 9.81s"}, "ok", 10_200)
    push = {"command": "git push --force origin main"}
    session.add_call("Bash", push, {"error": "The user denied this command."}, "denied", 4100)
    session.end_session("I raised the `timeout` to **10 s**, and all 14 tests pass.", 6200)
    return session.events

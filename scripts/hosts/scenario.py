"""The script that the mock model follows, in terms that are the same for every host."""

from dataclasses import dataclass, field
from itertools import count

PROJECT_FILES = {
    "src/app.py": "def upload(client, data):\n    return client.post(data, timeout=1)\n",
    "src/config.py": "RETRY_COUNT = 1\n",
    "build/output.txt": "built\n",
}
DENIED_PROGRAM = "rm"
KILL_MARKER_FILE = "migration.log"
"""The host is killed once this file exists."""

_step_numbers = count(1)


@dataclass(frozen=True)
class Call:
    kind: str
    """`read`, `edit`, `shell`, `subagent`, or `wait` for a subagent that runs in the background."""
    argument: str
    """The command, prompt, path or new text. It identifies the call in the record."""
    status: str = "ok"
    exit_code: int | None = None
    path: str = "src/app.py"
    old_text: str = ""


@dataclass(frozen=True)
class Step:
    """One response of the model. Its token counts differ from those of every other step."""

    reasoning: str | None = None
    text: str | None = None
    call: Call | None = None
    number: int = field(default_factory=lambda: next(_step_numbers))

    @property
    def usage(self) -> dict[str, int]:
        return {
            "input_tokens": 1000 + self.number,
            "output_tokens": 100 + self.number,
            "cache_read_tokens": 8000 + self.number,
            "cache_write_tokens": 300 + self.number,
        }


@dataclass(frozen=True)
class Turn:
    prompt: str
    mode: str
    """`new`, `resume`, `kill` (a resume that is killed during its last call) or `subagent`."""
    steps: tuple[Step, ...]


_SUBTASK = "SUBTASK_1: raise the retry count."

TURNS = (
    Turn(
        "PROMPT_1: fix the flaky upload test.",
        "new",
        (
            Step(
                "THINKING_1: probably a race on flush.",
                "TEXT_1: I will read the file first.",
                Call("read", "src/app.py"),
            ),
            Step(call=Call("shell", "echo 1 test failed; exit 3", "error", exit_code=3)),
            Step(
                "THINKING_2: one second is too short.",
                "TEXT_2: I will raise the timeout.",
                Call("edit", "timeout=10", old_text="timeout=1"),
            ),
            Step(call=Call("subagent", _SUBTASK)),
            Step(call=Call("wait", "timeout_ms")),
            Step(call=Call("shell", f"{DENIED_PROGRAM} -rf build", "denied")),
            Step(
                text="TEXT_3: I will commit the change.",
                call=Call("shell", "git commit -qam 'Raise the upload timeout'"),
            ),
            Step("THINKING_3: nothing is left to do.", "FINAL_1: the timeout is now 10 seconds."),
        ),
    ),
    Turn(
        _SUBTASK,
        "subagent",
        (
            Step(
                "THINKING_4: three retries are enough.",
                "TEXT_4: I will edit the configuration.",
                Call("shell", "sed -i s/1/3/ src/config.py"),
            ),
            Step(text="FINAL_2: the retry count is now 3."),
        ),
    ),
    Turn(
        "PROMPT_2: write a note about it.",
        "resume",
        (
            Step(
                "THINKING_5: one line is enough.",
                call=Call("shell", "echo The timeout is 10 seconds. > NOTES.md"),
            ),
            Step(text="FINAL_3: the note is in NOTES.md."),
        ),
    ),
    Turn(
        "PROMPT_3: run the migration.",
        "kill",
        (
            Step(
                "THINKING_6: this takes a while.",
                "TEXT_5: I will start the migration.",
                Call("shell", f"echo started > {KILL_MARKER_FILE}; sleep 60", "interrupted"),
            ),
        ),
    ),
    Turn(
        "PROMPT_4: is anything left?",
        "new",
        (Step("THINKING_7: the migration did not finish.", "FINAL_4: run the migration again."),),
    ),
)


def list_steps(turn: Turn, *, waits_for_subagents: bool) -> list[Step]:
    """Return the steps of `turn`, with its `wait` call only if the host needs one."""
    return [
        step
        for step in turn.steps
        if waits_for_subagents or not (step.call and step.call.kind == "wait")
    ]

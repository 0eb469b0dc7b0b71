"""Ask `why`, `diff` and `summary` about a run, and compare the answers with the script."""

import json
import subprocess
from collections.abc import Iterator
from typing import Any

from hosts.runner import HostRun
from hosts.scenario import KILL_MARKER_FILE, TURNS

_FIRST_PROMPT, _, _SECOND_PROMPT, *_ = (turn.prompt for turn in TURNS)
_EXPECTED_LINES = {
    "src/app.py:1": None,
    "src/app.py:2": (_FIRST_PROMPT, "THINKING_2"),
    "src/config.py:1": (_FIRST_PROMPT, "THINKING_4"),
    "NOTES.md:1": (_SECOND_PROMPT, "THINKING_5"),
    "build/output.txt:1": None,
}
"""Maps each line to its prompt and to the last reasoning before its change."""


def compare_history(run: HostRun) -> Iterator[str]:
    """Yield a description of each wrong answer."""

    def run_query(*arguments: str) -> Any:
        return json.loads(run.run_colibri(*arguments, "--json", "--db", run.db))

    for target, expected in _EXPECTED_LINES.items():
        actual = None
        for change in run_query("why", target)["changes"]:
            thoughts = [t["content"] for t in change["thoughts"] if t["is_before_change"]]
            actual = change["prompt"], "".join(thoughts[-1:]).partition(":")[0]
        if actual != expected:
            yield f"why {target}: expected {expected}, got {actual}"
    commit = run_query("why", "HEAD")
    sessions = [(s["committed"], s["line_count"], s["prompts"]) for s in commit["sessions"]]
    if sessions != [(True, 2, [_FIRST_PROMPT])]:
        yield f"why HEAD: expected the first turn, with the commit and 2 lines; got {sessions}"
        return
    session_id = commit["sessions"][0]["session_id"]
    diff, expected_files = (
        run_query("diff", session_id),
        {"NOTES.md", "src/app.py", "src/config.py"},
    )
    command = "git", "apply", "--reverse", "--check"
    applied = subprocess.run(command, input=diff["diff"], text=True, cwd=run.driver.project)
    if applied.returncode or set(diff["files"]) - {KILL_MARKER_FILE} != expected_files:
        yield f"diff: expected an applicable diff of {sorted(expected_files)}, got {diff}"
    (summary,) = run_query("summary", "--session", session_id)["sessions"]
    if summary["commits"] != [commit["commit"]] or not expected_files <= set(summary["files"]):
        yield f"summary: got the commits {summary['commits']} and the files {summary['files']}"

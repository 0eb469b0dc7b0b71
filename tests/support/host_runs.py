"""Replay the recorded runs of real hosts, and summarize what a store holds about them."""

import json
import re
from collections import Counter
from pathlib import Path

from colibri.core.entries import TOKEN_FIELDS
from colibri.core.times import format_timestamp, get_time_ms
from colibri.ingest.hook_recording import record_payload
from tests.support.transcripts import read_records

RUNS_DIRECTORY = Path(__file__).parents[1] / "ingest" / "fixtures" / "runs"
_TIMESTAMP = re.compile(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3}Z")


class RecordedRun:
    """The run of `host`, moved to the current time and home directory."""

    def __init__(self, host):
        self.host, directory = host, RUNS_DIRECTORY / host
        now, home = format_timestamp(get_time_ms()), Path.home()

        def read_lines(path):
            return path.read_text().replace("/home/user", home.as_posix()).splitlines(True)

        paths = json.loads((directory / "paths.json").read_text())
        self._paths = {name: home / path for name, path in paths.items()}
        self.hooks = list(map(json.loads, read_lines(directory / "hooks.jsonl")))
        self.transcripts = {
            path: [_TIMESTAMP.sub(now, line) for line in read_lines(directory / name)]
            for name, path in self._paths.items()
        }

    def write_transcripts(self, before_text=None):
        """Write each transcript up to its first line that contains `before_text`."""
        for path, lines in self.transcripts.items():
            matches = (i for i, line in enumerate(lines) if before_text and before_text in line)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text("".join(lines[: next(matches, None)]))

    def replay_hooks(self, db):
        """Record each payload, with the transcripts as they were when its hook ran."""
        for hook in self.hooks:
            for name, path in self._paths.items():
                if line_count := hook["line_counts"].get(name, path.suffix == ".json"):
                    write_lines(path, *map(str.rstrip, self.transcripts[path][:line_count]))
            send_payloads(db, hook["payload"], host=self.host)


def send_payloads(db, *payloads, host=None):
    """Record `payloads` as the hook does, and return its replies."""
    return [record_payload(json.dumps(p).encode(), db=db, host_name=host) for p in payloads]


def write_lines(path, *lines):
    """Write `lines` as JSON Lines. A string is written as it is."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{v if isinstance(v, str) else json.dumps(v)}\n" for v in lines))
    return path


class Story:
    """The verified records in `db`, in the terms in which every way of capturing must agree."""

    def __init__(self, db):
        records = read_records(db)
        self.reasoning = [r["output"] for r in records if r["action_type"] == "reasoning"]
        self.actions = [r for r in records if r["action_type"] != "reasoning"]
        self.prompts = [action["input"]["prompt"] for action in self.list_actions("prompt")]
        self.messages = [action["output"]["text"] for action in self.list_actions("message")]
        self.calls = {action["call_id"]: action for action in self.list_actions("tool_call")}
        """The latest record of each call."""
        totals = Counter()
        for action in self.list_actions("model_call"):
            totals.update({name: action.get(name) or 0 for name in TOKEN_FIELDS})
        self.tokens = tuple(totals[name] for name in TOKEN_FIELDS)
        """Input, output, cache read and cache write tokens."""

    def list_actions(self, action_type):
        return [action for action in self.actions if action["action_type"] == action_type]

    def list_outcomes(self):
        """Return the tool, status and non-zero exit code of each call."""
        return [
            (call["tool"], call["status"], call["context"].get("exit_code") or None)
            for call in self.calls.values()
        ]

    def summarize_records(self):
        calls = [
            json.dumps([outcome, call["input"], self._find_parent_tool(call)], sort_keys=True)
            for outcome, call in zip(self.list_outcomes(), self.calls.values(), strict=True)
        ]
        return *map(sorted, (self.prompts, self.reasoning, self.messages, calls)), self.tokens

    def _find_parent_tool(self, call):
        return call.get("parent_call_id") and self.calls[call["parent_call_id"]]["tool"]

"""Real Git repositories, and an agent that works in them and sends Claude Code's hook payloads."""

import os
import subprocess
import time
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from tests.support.hooks import capture_payloads, make_payload, read_sessions_and_actions

_IDENTITY = ("-c", "user.name=User", "-c", "user.email=user@example.com")
_call_numbers = count()


class Repository:
    def __init__(self, root):
        self.root = Path(os.path.realpath(root))

    @classmethod
    def create(cls, root, files, *options):
        root.mkdir(parents=True)
        repository = cls(root)
        repository.run_git("init", "-q", "-b", "main", *options)
        repository.write_files(files)
        if files:
            repository.commit_all_files("Add the files")
        return repository

    def run_git(self, *arguments, input=None, check=True):
        command = ["git", *_IDENTITY, "-c", "gc.auto=0", *map(str, arguments)]
        result = subprocess.run(command, cwd=self.root, input=input, capture_output=True)
        assert not (check and result.returncode), result.stderr
        return result.stdout.decode(errors="replace").strip()

    def write_files(self, files):
        for name, content in files.items():
            (path := self.root / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content.encode() if isinstance(content, str) else content)

    def read_file(self, name):
        return (self.root / name).read_bytes().decode()

    def commit_all_files(self, message="Change"):
        self.run_git("add", "-A")
        self.run_git("commit", "-q", "--allow-empty", "-m", message)
        return self.run_git("rev-parse", "HEAD")

    def add_worktree(self, path, branch):
        self.run_git("worktree", "add", "-q", "-b", branch, path)
        return Repository(path)


class Agent:
    def __init__(self, db, repository, session_id="s1"):
        self.db, self.repository, self.session_id = db, repository, session_id

    def send_event(self, event, **fields):
        time.sleep(0.002)  # events are ordered by their time in milliseconds
        payload = make_payload(event, self.session_id, self.repository.root, **fields)
        capture_payloads(self.db, payload)

    @contextmanager
    def run_turn(self, prompt):
        self.send_event("UserPromptSubmit", prompt=prompt)
        yield self
        self.send_event("Stop", last_assistant_message=f"Done: {prompt}")

    def report_call(self, tool, input, output=None, event="PostToolUse"):
        call_id = f"toolu_{next(_call_numbers):010}"
        self.send_event(
            event, tool_name=tool, tool_use_id=call_id, tool_input=input, tool_response=output
        )

    def replace_text(self, name, old, new, *, reports_file=True):
        """Edit as Claude Code does or, without `reports_file`, as the other hosts do."""
        text = self.repository.read_file(name)
        assert text.count(old) == 1
        self.repository.write_files({name: text.replace(old, new)})
        input = {"file_path": str(self.repository.root / name), "old_string": old}
        output = {"originalFile": text} if reports_file else "Done."
        self.report_call("Edit", {**input, "new_string": new}, output)

    def write_file(self, name, content):
        path = self.repository.root / name
        original = self.repository.read_file(name) if path.exists() else None
        self.repository.write_files({name: content})
        output = {"type": "create" if original is None else "update", "originalFile": original}
        self.report_call("Write", {"file_path": str(path), "content": content}, output)

    def run_script(self, files, command="python codemod.py"):
        self.repository.write_files(files)
        self.report_call("Bash", {"command": command})

    def run_git(self, *arguments):
        self.repository.run_git(*arguments)
        self.report_call("Bash", {"command": " ".join(["git", *map(str, arguments)])})


def read_observations(db):
    actions = read_sessions_and_actions(db)[0]
    return [action["output"] for action in actions if action["action_type"] == "file_change"]

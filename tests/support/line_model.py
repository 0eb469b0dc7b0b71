"""Check `why PATH:LINE` against a seeded model of agents and a person in a real repository.

Run it as `python -m tests.support.line_model [SEED_COUNT [STEP_COUNT [FIRST_SEED]]]` from the
project's root. It fails on one wrong attribution, or if under 95% of agents' lines are attributed.
"""

import random
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import colibri
from tests.support.repositories import Agent, Repository

MIN_ATTRIBUTED_SHARE = 0.95
_REPEATED_TEXTS = ("", "}", "    return None")
_REPEATED_SHARE = 0.15
_HEADER_LINE_COUNT = 4
"""Edits on a branch stay below these lines, and those on its upstream above, so none conflicts."""


@dataclass(eq=False)
class Line:
    text: str
    prompt: str | None
    """The prompt of the turn that wrote it, or None if the person did."""
    is_scripted: bool = False


def _join_lines(lines):
    return "".join(f"{line.text}\n" for line in lines)


def _is_unique(part, text):
    return text.find(part) == text.rfind(part)


class Model:
    def __init__(self, directory, db, seed):
        self.random, self.directory, self.db = random.Random(seed), directory, db
        self._numbers = count()
        self.files = {
            f"src/file_{number}.py": [self._make_unique_line(None) for _ in range(12)]
            for number in range(3)
        }
        texts = {name: _join_lines(lines) for name, lines in self.files.items()}
        self.main = self.repository = Repository.create(directory / "project", texts)
        self.agent = None
        self.results, self.errors = Counter(), []

    def _make_unique_line(self, prompt, is_scripted=False):
        number = next(self._numbers)
        return Line(f"value_{number} = compute({number % 7})", prompt, is_scripted)

    def _edit_lines(self, prompt, is_scripted=False):
        """Change a file of the model. Return its name, its old lines and the changed range."""
        name = self.random.choice(sorted(self.files))
        old = self.files[name]
        start = self.random.randint(_HEADER_LINE_COUNT, len(old))
        end = min(len(old), start + self.random.choice((0, 0, 0, 1, 1, 2, 3)))
        new = [self._make_unique_line(prompt, is_scripted)]
        for _ in range(self.random.randrange(5)):
            line = self._make_unique_line(prompt, is_scripted)
            text = self.random.choice(_REPEATED_TEXTS)
            # Replacing a line by an equal one is no change, and has no single right answer.
            if self.random.random() < _REPEATED_SHARE and all(
                text != removed.text for removed in old[start:end]
            ):
                line.text = text
            new.insert(self.random.randint(0, len(new)), line)
        new = [] if end > start and self.random.random() < 0.2 else new
        self.files[name] = old[:start] + new + old[end:]
        return name, old, start, end, new

    def _save_file(self, name):
        self.repository.write_files({name: _join_lines(self.files[name])})

    def run_agent_edit(self, prompt):
        kind = self.random.choice(("edit", "edit", "fragment", "patch", "write", "script"))
        name, old, start, end, new = self._edit_lines(prompt, kind == "script")
        text, first = _join_lines(self.files[name]), start - 1
        while not _is_unique(_join_lines(old[first:end]), _join_lines(old)):
            first -= 1
        context, removed = old[first:start], old[start:end]
        if kind == "write":
            self.agent.write_file(name, text)
        elif kind == "script":
            self.agent.run_script({name: text})
        elif kind == "patch":
            self._save_file(name)
            parts = (" ", context), ("-", removed), ("+", new)
            body = "".join(f"{sign}{line.text}\n" for sign, lines in parts for line in lines)
            patch = f"*** Begin Patch\n*** Update File: {name}\n@@\n{body}*** End Patch\n"
            self.agent.report_call("apply_patch", {"command": patch})
        else:
            texts = _join_lines(context + removed), _join_lines(context + new)
            self.agent.replace_text(name, *texts, reports_file=kind == "edit")

    def run_turn(self, may_rename=True):
        if not self.agent or self.random.random() < 0.3:
            self.end_session()
            self.agent = Agent(self.db, self.repository, f"session-{next(self._numbers)}")
            self.agent.send_event("SessionStart")
        with self.agent.run_turn(prompt := f"Prompt {next(self._numbers)}"):
            for _ in range(self.random.randint(1, 3)):
                self.run_agent_edit(prompt)
            if may_rename and self.random.random() < 0.1:
                self.repository.run_git("add", "-A")
                self.agent.run_git("mv", *self._rename_in_model())
            if self.random.random() < 0.3:
                self.repository.commit_all_files()

    def end_session(self):
        if self.agent:
            self.agent.send_event("SessionEnd")
        self.agent = None

    def edit_as_person(self):
        self._save_file(self._edit_lines(None)[0])

    def _rename_in_model(self):
        old_name = self.random.choice(sorted(self.files))
        self.files[name := f"src/file_{next(self._numbers)}.py"] = self.files.pop(old_name)
        return old_name, name

    def rename_as_person(self):
        if self.random.random() < 0.5:
            self.end_session()
        old_name, name = self._rename_in_model()
        (self.repository.root / old_name).rename(self.repository.root / name)
        if self.random.random() < 0.7:
            self.commit_changes()

    def commit_changes(self):
        self.repository.commit_all_files()

    def edit_on_branch(self):
        """Work on a branch while the person changes `main`, then rebase, squash or merge."""
        self.commit_changes()
        branch, in_worktree = f"branch-{next(self._numbers)}", self.random.random() < 0.5
        name, line = self.random.choice(sorted(self.files)), self._make_unique_line(None)
        upstream_lines = [line, *self.files[name][1:]]
        if in_worktree:
            self.end_session()
            self.repository = self.main.add_worktree(self.directory / branch, branch)
        else:
            self.main.run_git("checkout", "-qb", branch)
        for _ in range(self.random.randint(1, 2)):
            self.run_turn(may_rename=False)
            if self.random.random() < 0.3:
                self.edit_as_person()
            self.commit_changes()
        if in_worktree or self.random.random() < 0.5:
            self.end_session()
        self.main.run_git("checkout", "-q", "main")
        self.main.write_files({name: _join_lines(upstream_lines)})
        self.main.commit_all_files("Upstream")
        self.files[name][0] = line
        method = self.random.choice(("rebase", "squash", "merge"))
        if method == "rebase":
            self.repository.run_git("rebase", "-q", "main", branch)
            self.main.run_git("checkout", "-q", "main")
        options = {"rebase": "--ff-only", "squash": "--squash", "merge": "--no-edit"}
        self.main.run_git("merge", "-q", options[method], branch)
        self.main.commit_all_files("Merge")
        if in_worktree:
            self.main.run_git("worktree", "remove", self.repository.root)
        self.main.run_git("branch", "-qD", branch)
        self.repository = self.main

    def run_steps(self, step_count):
        steps = {
            self.run_turn: 8,
            self.edit_as_person: 6,
            self.commit_changes: 2,
            self.rename_as_person: 1,
            self.edit_on_branch: 2,
            self.end_session: 1,
        }
        self.run_turn()
        for step in self.random.choices(list(steps), list(steps.values()), k=step_count):
            step()

    def check_lines(self):
        with colibri.open_log_sync(self.db) as log:
            for name, lines in self.files.items():
                assert self.repository.read_file(name) == _join_lines(lines)
                for number, line in enumerate(lines, 1):
                    history = log.file_history(self.repository.root / name, number)
                    self._check_line(f"{name}:{number}", line, history)

    def _check_line(self, label, line, history):
        self.results["agent lines" if line.prompt else "person lines"] += 1
        if not history.changes:
            self.results[f"unattributed: {history.line.reason}"] += bool(line.prompt)
            return
        change = history.changes[0]
        if change.prompt == line.prompt and (change.observed or not line.is_scripted):
            self.results["attributed"] += 1
            self.results["attributed to the turn only"] += change.observed and not line.is_scripted
        else:
            self.errors.append(f"{label} {line}: got {change.prompt!r} by {change.tool}")


def run_models(seeds, step_count, directory):
    """Return the counts of results, and a description of each wrong attribution."""
    results, errors = Counter(), []
    for seed in seeds:
        (model_directory := directory / str(seed)).mkdir()
        model = Model(model_directory, model_directory / "trail.db", seed)
        model.run_steps(step_count)
        model.check_lines()
        results += model.results
        errors += (f"seed {seed}, {error}" for error in model.errors)
    return results, errors


def main(seed_count=50, step_count=30, first_seed=0):
    with tempfile.TemporaryDirectory() as directory:
        seeds = range(first_seed, first_seed + seed_count)
        results, errors = run_models(seeds, step_count, Path(directory))
    share = results["attributed"] / results["agent lines"]
    print(*errors, *(f"{name}: {total}" for name, total in sorted(results.items())), sep="\n")
    print(f"{len(errors)} wrong; {share:.1%} of agents' lines attributed")
    return int(bool(errors) or share < MIN_ATTRIBUTED_SHARE)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))

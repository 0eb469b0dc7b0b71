"""Commands that explain changes to files: `why` and `diff`."""

import os
import re
import sys
from typing import TYPE_CHECKING, Any

import click

from colibri.cli.app import define_command
from colibri.cli.options import SESSION_ID, UNCHECKED_PATH, add_store_options, run_with_log
from colibri.cli.output import (
    format_preview,
    format_time,
    print_fields,
    print_json,
    show_progress,
)
from colibri.cli.terminal import Style, print_line, print_wrapped
from colibri.core.errors import NotFound
from colibri.core.formatting import format_count

if TYPE_CHECKING:
    from colibri.api.log import Log
    from colibri.api.results import Change, Changes, CommitHistory

_OBSERVED = "observed during the turn; a person may have made it"
_MAX_DIFF_LINES = 12
_MAX_TEXT_CHARS = 600
_DIFF_STYLES: dict[str, Style] = {"+": "success", "-": "error", "@": "dim", "d": "bold"}


@define_command("why", "colibri why src/app.py:42", "colibri why src/app.py", "colibri why HEAD")
@click.argument("target", type=UNCHECKED_PATH, metavar="PATH[:LINE] | COMMIT")
@click.option("-n", "--limit", default=20, metavar="N", help="At most N changes. Default: 20.")
@add_store_options
def show_history(target: str, limit: int, db: str | None, as_json: bool) -> None:
    """Show the prompt and reasoning behind a line, a file or a commit.

    For a line, this is the change that wrote it, through later edits, renames, worktrees and
    rebases; where the record cannot tell, it says so. For a file, it is each change, newest first.
    For a commit, it is the sessions that created it or wrote its lines. A name that is both a file
    and a revision is taken as the file.
    """
    path, line = target, None
    if not os.path.lexists(target) and (match := re.fullmatch(r"(.+?):(\d{1,9})(?::\d*)?", target)):
        path, line = match[1], int(match[2])
    if os.path.isdir(path):
        raise click.BadParameter(f"{path!r} is a directory; expected a file", param_hint="PATH")
    may_be_commit = line is None and not (os.path.lexists(path) or os.path.isabs(path))

    async def find_history(log: "Log") -> "Changes | CommitHistory":
        with show_progress("Indexing the log") as update_progress:

            async def report_progress(update: object) -> None:
                update_progress(update)

            commit_error = None
            if may_be_commit and 0 < len(target) <= 256:
                try:
                    return await log.commit_history(target, progress=report_progress)
                except NotFound as error:  # it may be a deleted file
                    commit_error = error
            history = await log.file_history(path, line, limit=limit, progress=report_progress)
            if commit_error and not history.changes and re.fullmatch("[0-9a-f]{7,64}", target):
                raise commit_error
            return history

    from colibri.api.results import Changes

    history = run_with_log(db, find_history, "index")
    if as_json:
        print_json(history)
        return
    _print_changes(history) if isinstance(history, Changes) else _print_commit(history)
    _print_unread_count(history.unread_count)


def _print_unread_count(unread_count: int, *, err: bool = False) -> None:
    if unread_count:
        actions = format_count(unread_count, "action")
        message = f"The content of {actions} is erased, offline or altered, and was not searched."
        print_wrapped(message, "warning", err=err)


def _print_changes(history: "Changes") -> None:
    if line := history.line:
        version = " (as last recorded)" if line.basis == "record" else ""
        print_line(f"{history.path}:{line.number}{version}", "bold")
        print_line(f"  {format_preview(line.text, _MAX_TEXT_CHARS)}")
        print_line()
        if line.explanation:
            print_wrapped(f"Cannot tell. {line.explanation}")
    elif not history.changes:
        print_line(f"No change to {history.path} is recorded.")
    for change in history.changes:
        _print_change(change, history.path, line.text if line else None)
    if line and line.is_partial:
        print_line("The edit wrote a part of this line.", "dim")
    if history.more:
        print_line("There are older changes; raise --limit to see them.", "dim")


def _print_change(change: "Change", path: str, line_text: str | None) -> None:
    agent = change.agent_id + (f" (subagent {change.subagent})" if change.subagent else "")
    tool = change.tool + ("" if change.status == "ok" else f" ({change.status})")
    title = f"Observed in a turn of {agent}" if change.input is None else f"{tool} by {agent}"
    title += "" if change.verified else " (NOT VERIFIED)"
    print_line(f"{format_time(change.timestamp)}  {title}  #{change.seq}", "bold")
    before, after = (
        [
            (thought.type.capitalize(), thought.content or "(no content)")
            for thought in change.thoughts
            if thought.is_before_change == is_before
        ]
        for is_before in (True, False)
    )
    fields = [
        ("Session", change.session_id),
        ("File", change.path if change.path != path else None),
        ("Prompt", change.prompt),
        *before,
        ("Command" if change.inferred else "Change", _summarize_input(change)),
        ("Diff", _OBSERVED if change.observed else None),
        *after,
        ("Message", change.last_message),
    ]
    print_fields(
        [(f"  {label}", format_preview(text, _MAX_TEXT_CHARS)) for label, text in fields if text]
    )
    lines = [line for line in (change.diff or "").split("\n") if line[:1] in ("+", "-")]
    matches = (i for i, line in enumerate(lines) if line.rstrip("\r") == f"+{line_text}")
    start = max(0, min(next(matches, 0) - _MAX_DIFF_LINES // 2, len(lines) - _MAX_DIFF_LINES))
    for line in lines[start : start + _MAX_DIFF_LINES]:
        print_line(f"    {line.rstrip()[:_MAX_TEXT_CHARS]}", _DIFF_STYLES[line[0]], multiline=True)
    if len(lines) > _MAX_DIFF_LINES:
        print_line(f"    and {format_count(len(lines) - _MAX_DIFF_LINES, 'other line')}", "dim")
    print_line()


def _summarize_input(change: "Change") -> str | None:
    input: Any = change.input
    if input is None or (change.diff and not change.inferred):
        return None
    values = map(input.get, ("command", "cmd", "new_source")) if isinstance(input, dict) else []
    return str(next(filter(None, values), input))


def _print_commit(history: "CommitHistory") -> None:
    print_line(f"{history.commit[:12]}  {history.subject}", "bold")
    print_line()
    for session in history.sessions:
        suffix = "" if session.verified else " (NOT VERIFIED)"
        print_line(f"Session {session.session_id} of {session.agent_id}{suffix}", "bold")
        lines = f"{session.line_count:,} of {history.added_line_count or 0:,} added"
        if session.observed_line_count:
            lines += f" ({session.observed_line_count:,} observed during a turn)"
        fields = [
            ("Commit", _OBSERVED if session.committed else None),
            ("Lines", lines if session.line_count else None),
            ("Files", ", ".join(session.files)),
            *(("Prompt", prompt) for prompt in session.prompts),
        ]
        print_fields(
            [(f"  {k}", format_preview(text, _MAX_TEXT_CHARS)) for k, text in fields if text]
        )
        print_line()
    if not history.sessions:
        print_line("No recorded session is behind this commit.")
    if history.added_line_count is None:
        print_line("Its lines were not traced; run this in a repository that has it.", "dim")
    elif history.is_truncated:
        print_line("It is too large for all its lines to be traced.", "dim")


@define_command("diff", "colibri diff 0b6f1c52", "colibri diff 0b6f1c52 | git apply --reverse")
@click.argument("session_id", type=SESSION_ID, metavar="SESSION")
@add_store_options
def show_session_diff(session_id: str, db: str | None, as_json: bool) -> None:
    """Print what changed during a session's turns, as a unified diff.

    Paths are relative to the project. Changes that Git observed may include a person's. Standard
    error lists whatever the record lacks.
    """
    result = run_with_log(db, lambda log: log.session_diff(session_id), "index")
    if as_json:
        print_json(result)
        return
    if sys.stdout.isatty():
        for line in result.diff.split("\n")[:-1]:
            print_line(line.removesuffix("\r"), _DIFF_STYLES.get(line[:1], ""), multiline=True)
    else:  # `git apply` needs the exact bytes
        sys.stdout.buffer.write(result.diff.encode())
        sys.stdout.buffer.flush()
    if not result.diff:
        print_line("No change is recorded.", err=True)
    elif result.observed_files:
        files = format_count(len(result.observed_files), "file")
        print_line(
            f"Changes to {files} were observed during turns, and may include a person's.",
            "dim",
            err=True,
        )
    for gap in result.gaps:
        print_wrapped(
            f"Incomplete: {gap.path or 'some files'}: {gap.explanation}.", "warning", err=True
        )
    _print_unread_count(result.unread_count, err=True)

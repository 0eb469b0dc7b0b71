"""Infer the files that a tool call modifies from the tool's name and input."""

import posixpath
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from colibri.core.file_edits import is_editor as is_editor
from colibri.core.file_edits import parse_edits
from colibri.query.shell import Command, Word, parse_call

_MODIFIES_ALL_OPERANDS = {"rm", "tee", "touch", "truncate", "patch", "unlink", "restore"}
_MODIFIES_LAST_OPERAND = {"cp", "mv", "install", "ln", "rsync"}
_IN_PLACE = re.compile(r"--in-place\b|-[a-zA-Z]{0,3}i(?:\W|\Z)")
_SCRIPT_OPTION = re.compile(r"-[a-zA-Z]{0,3}[ef]\Z")


class Target(NamedTuple):
    path: str
    moved_from: str | None = None


def get_modified_paths(tool: str, input: Any) -> list[str]:
    """Return the paths as written in `input`, so they may be relative to the call's cwd."""
    edits = parse_edits(tool, input)
    paths = [path for edit in edits for path in (edit.old_path, edit.path) if path]
    return paths + [target.path for target in find_shell_targets(tool, input)]


def find_shell_targets(tool: str, input: Any) -> Iterator[Target]:
    """Yield the targets of redirections and common file commands. Other writes are not detected."""
    for command in parse_call(tool, input):
        outputs = [(r.target, None) for r in command.redirections if r.is_output]
        for word, source in (*outputs, *_find_written_operands(command)):
            if path := command.resolve_path(word):
                yield Target(path, source and command.resolve_path(source))


def _find_written_operands(command: Command) -> Iterator[tuple[Word, Word | None]]:
    """Yield each written operand, with the file that is moved to it, if any."""
    program, words = command.program, command.words[1:]
    if program == "git" and words:
        program, words = words[0].text, words[1:]
    texts = [word.text for word in words]
    if program == "restore" and "--staged" in texts and "--worktree" not in texts:
        return
    if program == "rm" and "--cached" in texts:
        return
    operands = [word for word in words if word.text and not word.text.startswith("-")]
    if program in ("sed", "perl") and any(map(_IN_PLACE.match, texts)):
        scripts = [
            w for text, w in zip(texts, words[1:], strict=False) if _SCRIPT_OPTION.match(text)
        ]
        yield from ((word, None) for word in operands if word not in (scripts or operands[:1]))
    elif program == "checkout" and "--" in texts:
        yield from ((word, None) for word in words[texts.index("--") + 1 :])
    elif program in _MODIFIES_ALL_OPERANDS or {"--write", "--fix"} & set(texts):
        yield from ((word, None) for word in operands)
    elif program in _MODIFIES_LAST_OPERAND and len(operands) > 1:
        *sources, target = operands
        for source in sources:
            moved_from = source if program == "mv" else None
            if moved_from:
                yield source, None
            name = posixpath.basename(source.text)
            is_directory = len(sources) > 1 or target.text.endswith(("/", "."))
            if not is_directory:
                yield target, moved_from
            if is_directory or ("." in name and "." not in posixpath.basename(target.text)):
                is_literal = source.is_literal and target.is_literal
                yield Word(posixpath.join(target.text, name), is_literal), moved_from

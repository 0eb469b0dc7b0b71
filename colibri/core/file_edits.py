"""The file edits that a call of a host's editing tool describes."""

import re
import shlex
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec

from colibri.core.diffs import split_lines

_EDITOR_TOOLS = r"(?i)write|edit|patch|replace|insert|append|create|delete|remove|move|rename"
_SHELL_TOOLS = r"(?i)bash|shell|terminal|(?:run|exec|execute)_?command"
_PATH_FIELDS = ("file_path", "notebook_path", "path", "filePath", "filename", "file", "target_file")
_OLD_FIELDS = ("old_string", "old_str", "oldString", "oldText")
_NEW_FIELDS = ("new_string", "new_str", "newString", "newText")
_CONTENT_FIELDS = ("content", "file_text", "contents")
_PATCH_FIELDS = ("command", "input", "patch")
_PATCH_START = "*** Begin Patch"
_PATCH_SECTION = r"(?m)^\*\*\* (Add|Update|Delete) File: (.+)\n(?:\*\*\* Move to: (.+)\n)?"
_PATCH_STATUSES = {"Add": "added", "Update": "modified", "Delete": "deleted"}


class Replacement(NamedTuple):
    old: str
    new: str
    replaces_all: bool = False
    has_whole_lines: bool = False


class FileEdit(msgspec.Struct, kw_only=True):
    path: str
    """As written in the call, so it may be relative to the call's cwd."""
    status: str = "modified"
    """`added`, `modified`, `deleted` or `renamed`."""
    old_path: str | None = None
    replacements: list[Replacement] = []
    old_text: str | None = None
    new_text: str | None = None
    """The whole file before and after the edit, if the host reports them."""


@lru_cache(maxsize=1024)
def is_shell(tool: str) -> bool:
    return bool(re.search(_SHELL_TOOLS, tool.rpartition("__")[2]))


@lru_cache(maxsize=1024)
def is_editor(tool: str) -> bool:
    return not is_shell(tool) and bool(re.search(_EDITOR_TOOLS, tool.rpartition("__")[2]))


def get_script(tool: str, input: Any) -> str | None:
    """Return the script in the `input` of a call, or None if `tool` is not a shell."""
    if not is_shell(tool):
        return None
    script = input.get("command") or input.get("cmd") if isinstance(input, dict) else input
    if isinstance(script, list):
        return shlex.join(map(str, script))
    return script if isinstance(script, str) else None


def parse_edits(tool: str, input: Any, output: Any = None) -> list[FileEdit]:
    """Return the edits of a call, whatever its status. `output` adds what the host reported."""
    if not is_editor(tool):
        return []
    patch = _get_text(input, _PATCH_FIELDS) if isinstance(input, dict) else input
    if isinstance(patch, str) and _PATCH_START in patch:
        return list(_parse_patch(patch))
    if not isinstance(input, dict):
        return []
    if input.get("dryRun") is True or input.get("command") == "view" or "repo" in input:
        return []  # a dry run, a read, or a file in a remote repository
    if isinstance(input.get("replacements"), list):  # each names its own file
        items = (item for item in input["replacements"] if isinstance(item, dict))
        return [edit for item in items for edit in _parse_file_input(tool, item, {})]
    if isinstance(output, str) and output.startswith("Successfully created"):  # Gemini CLI
        output = {"type": "create"}
    return _parse_file_input(tool, input, output if isinstance(output, dict) else {})


def _get_text(fields: dict[str, Any], names: tuple[str, ...]) -> str | None:
    return next((value for name in names if isinstance(value := fields.get(name), str)), None)


def _parse_file_input(tool: str, input: dict[str, Any], output: dict[str, Any]) -> list[FileEdit]:
    source, destination = input.get("source"), input.get("destination")
    if isinstance(source, str) and isinstance(destination, str):
        return [FileEdit(path=destination, status="renamed", old_path=source)]
    if not (path := _get_text(input, _PATH_FIELDS)):
        return []
    if re.search("(?i)delete|remove", tool):
        return [FileEdit(path=path, status="deleted")]
    edit = FileEdit(path=path, old_text=_get_text(output, ("originalFile",)))
    if output.get("userModified") is True:  # the input is not what was written
        return [edit]
    for item in input["edits"] if isinstance(input.get("edits"), list) else [input]:
        if isinstance(item, dict):
            old, new = _get_text(item, _OLD_FIELDS), _get_text(item, _NEW_FIELDS)
            if old is not None and new is not None:
                replaces_all = bool(item.get("replace_all") or item.get("allow_multiple"))
                edit.replacements.append(Replacement(old, new, replaces_all))
    if edit.replacements:
        edit.new_text = _apply_replacements(edit.old_text, edit.replacements)
    elif not re.search("(?i)append|insert", tool):
        edit.new_text = _get_text(input, _CONTENT_FIELDS)
        is_new = "create" in (output.get("type"), input.get("command"), tool.partition("_")[0])
        if edit.new_text is not None and edit.old_text is None and is_new:
            edit.status, edit.old_text = "added", ""
    return [edit]


def _apply_replacements(text: str | None, replacements: list[Replacement]) -> str | None:
    for old, new, replaces_all, _ in replacements:
        if text is None or old not in text or (text and not old):
            return None
        text = text.replace(old, new, -1 if replaces_all else 1)
    return text


def _parse_patch(patch: str) -> Iterator[FileEdit]:
    """Yield the files of a patch in the format of `apply_patch`."""
    parts = re.split(_PATCH_SECTION, patch.replace("\r\n", "\n"))
    for index in range(1, len(parts), 4):
        operation, path, new_path, body = parts[index : index + 4]
        edit = FileEdit(path=path.strip(), status=_PATCH_STATUSES[operation])
        if new_path:
            edit.old_path, edit.path, edit.status = edit.path, new_path.strip(), "renamed"
        for hunk in re.split(r"(?m)^@@.*\n", re.split(r"(?m)^\*\*\* End Patch", body)[0]):
            lines = [" \n" if line == "\n" else line for line in split_lines(hunk)]
            old, new = ("".join(v[1:] for v in lines if v[0] in (" ", sign)) for sign in "-+")
            if operation == "Add":
                edit.old_text, edit.new_text = "", new
            elif old != new:
                edit.replacements.append(Replacement(old, new, has_whole_lines=True))
        yield edit

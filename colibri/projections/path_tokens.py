"""The search index's tokens for the files that an action may have changed.

They represent file names without directories, and allow false positives: readers check each
candidate.
"""

import re
from typing import Any

from colibri.core.entries import Action, Entry
from colibri.core.file_edits import get_script, is_editor, is_shell, parse_edits
from colibri.core.observations import parse_observation
from colibri.core.sanitize import decode_salted_fields
from colibri.projections.search_tokens import make_field_token

EDIT_TOKEN = make_field_token("file", "")
"""The token of every editing tool call, and of every observation that lists a file."""
_WRITING_SCRIPT = re.compile(
    r">(?!&|\s*/dev/null)|--(?:write|fix)\b"
    r"|\b(?:rm|mv|cp|ln|tee|touch|truncate|patch|unlink|restore|checkout|install|rsync|perl)\b"
    r"|\bsed\b(?! -n )"
)
_split_names = re.compile(r"[\s/\\'\"`;&|()<>=]+").split


def make_file_token(path: str, field: str = "file") -> str:
    """Return the token of `path`: in "file" for any change, in "rename" for a rename to it."""
    return make_field_token(field, _split_names(path.lower())[-1] or "/")


def make_commit_token(id: str) -> str:
    return make_field_token("commit", id[:7])


def may_change_files(entry: Entry) -> bool:
    return type(entry) is Action and (
        entry.action_type == "file_change" or is_editor(entry.tool) or is_shell(entry.tool)
    )


def get_path_tokens(entry: Entry, body: bytes | None) -> set[str]:
    if not (body and isinstance(entry, Action) and may_change_files(entry)):
        return set()
    fields = decode_salted_fields(body)
    if (script := get_script(entry.tool, fields.get("input"))) is not None:
        names = set(_split_names(script)) if _WRITING_SCRIPT.search(script) else set()
        index_fields = ("file", "rename") if "mv" in names else ("file",)
        return {make_file_token(name, field) for name in names for field in index_fields}
    files: list[Any] = parse_edits(entry.tool, fields.get("input"))
    tokens = set()
    if entry.action_type == "file_change" and (
        observation := parse_observation(fields.get("output"))
    ):
        files, tokens = observation.files, {make_commit_token(c.id) for c in observation.commits}
    for file in files:
        tokens |= {EDIT_TOKEN, make_file_token(file.path)}
        if file.old_path:
            tokens |= {make_file_token(file.old_path), make_file_token(file.path, "rename")}
    return tokens

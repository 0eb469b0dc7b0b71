"""The diff of one action, for display."""

from typing import Any

import msgspec

from colibri.core.diffs import format_hunks, split_lines
from colibri.core.file_edits import FileEdit, parse_edits
from colibri.core.observations import parse_observation


class FileDiff(msgspec.Struct, kw_only=True):
    path: str
    status: str
    """`added`, `modified`, `deleted` or `renamed`."""
    old_path: str | None = None
    hunks: str = ""
    """Unified hunks, each with its `@@` header. Empty if the record has no text."""
    has_line_numbers: bool = True
    """False if the host supplied only fragments; line numbers are then fragment-relative."""
    observed: bool = False
    """True if Git observed the change, so that a person may have made it."""
    omitted: str | None = None
    """Why an observed change has no hunks; see `ObservedFile.omitted`."""


def get_call_diffs(tool: str, input: Any, output: Any) -> list[FileDiff]:
    """Return the files that an editing tool's call or a `file_change` action describes.

    Pass the result's `output`. The call's status is not considered: a failed edit changed nothing.
    """
    if tool == "git" and (observation := parse_observation(output)):
        return [
            FileDiff(
                path=file.path,
                status=file.status,
                old_path=file.old_path,
                hunks=file.diff or "",
                observed=True,
                omitted=file.omitted,
            )
            for file in observation.files
        ]
    return [format_edit(edit) for edit in parse_edits(tool, input, output)]


def format_edit(edit: FileEdit) -> FileDiff:
    diff = FileDiff(path=edit.path, status=edit.status, old_path=edit.old_path)
    if edit.new_text is not None:
        diff.hunks = format_hunks(split_lines(edit.old_text or ""), split_lines(edit.new_text))
        diff.has_line_numbers = edit.old_text is not None
    elif edit.replacements:
        diff.has_line_numbers = False
        diff.hunks = "".join(
            format_hunks(_split_fragment(item.old), _split_fragment(item.new))
            for item in edit.replacements
        )
    return diff


def _split_fragment(text: str) -> list[str]:
    return split_lines(text.removesuffix("\n") + "\n" if text else "")

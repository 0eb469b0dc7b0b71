"""Layout data for the content of rows: fields, diffs and repeated explanations."""

import re
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

from colibri.api.browsing import MAX_FLATTENED_MEMBERS, TimelineRow
from colibri.api.diffs import FileDiff
from colibri.api.results import Change
from colibri.core.findings import Finding
from colibri.core.formatting import strip_color_codes
from colibri.core.previews import OUTPUT_KEYS, format_value, summarize_value

_HUNK_HEADER = re.compile(r"@@ -(\d{1,15})(?:,\d+)? \+(\d{1,15})(?:,\d+)? @@")
_LINE_KINDS = {"+": "added", "-": "removed", " ": "context"}
_TEXT_MEMBERS = {
    "prompt": ("input", ("prompt",)),
    "message": ("output", ("text", "last_assistant_message")),
    "notification": ("input", ("text", "prompt", "message", "content")),
}
"""For each action type, the content field and its members that can hold the row's text."""


class Field(NamedTuple):
    label: str
    text: str
    seq: int
    """The event that has the field."""


class DiffLine(NamedTuple):
    kind: str
    """`added`, `removed`, `context` or `hunk`."""
    old_number: int | None
    new_number: int | None
    text: str


def flatten_fields(fields: dict[str, Any], limit: int | None = None) -> Iterator[tuple[str, str]]:
    """Yield the label and text of the first `limit` fields, flattening small nested objects."""
    for label, value in islice(fields.items(), limit):
        if isinstance(value, dict) and 0 < len(value) <= MAX_FLATTENED_MEMBERS:
            yield from ((f"{label}.{key}", format_value(inner, 2)) for key, inner in value.items())
        elif label != "salt":
            yield label, format_value(value, 2)


def find_text(row: TimelineRow) -> str | None:
    """Return the text of a prompt, a message or a notification, or None if it has another shape."""
    if row.type not in _TEXT_MEMBERS:
        return None
    name, keys = _TEXT_MEMBERS[row.type]
    value, _ = row.find_field(name)
    if isinstance(value, dict):
        value = next((value[key] for key in keys if value.get(key)), None)
    if isinstance(value, list):
        value = summarize_value(value, ("text",))
    return value if isinstance(value, str) and value else None


def list_input_fields(row: TimelineRow) -> list[Field]:
    """Return the members of the row's input, without those that are empty or false."""
    value, seq = row.find_field("input")
    is_flat = isinstance(value, dict) and len(value) <= MAX_FLATTENED_MEMBERS
    members = value if is_flat else {"input": value}
    return [Field(k, format_value(v, 2), seq) for k, v in members.items() if not _is_empty(v)]


def list_output_fields(row: TimelineRow) -> list[Field]:
    """Return the members of the latest result that hold its text or, if it has none, all of it."""
    value, seq = row.find_field("output")
    members = {"output": value}
    if isinstance(value, dict) and any(key in value for key in OUTPUT_KEYS):
        members = {key: value[key] for key in OUTPUT_KEYS if key in value}
    return [
        Field(label, strip_color_codes(text).strip("\n"), seq)
        for label, member in members.items()
        if not _is_empty(member) and (text := _extract_text(member)).strip()
    ]


def _is_empty(value: Any) -> bool:
    return value is None or value is False or value in ("", [], {})


def _extract_text(value: Any) -> str:
    """Return the text in content blocks or in a file object, or else `value` as JSON."""
    blocks = value if isinstance(value, list) else [value]
    texts = [b.get("text", b.get("content")) if isinstance(b, dict) else None for b in blocks]
    if all(isinstance(text, str) for text in texts):
        return "\n".join(map(str, texts))
    return format_value(value, 2)


def list_diff_lines(diff: FileDiff, max_lines: int) -> tuple[list[DiffLine], int]:
    """Return the first `max_lines` lines of `diff`, and the number of remaining lines."""
    texts = diff.hunks.removesuffix("\n").split("\n") if diff.hunks else []
    lines, old_number, new_number = list[DiffLine](), 0, 0
    for text in texts[:max_lines]:
        if header := _HUNK_HEADER.match(text):
            old_number, new_number = map(int, header.groups())
            if lines:
                lines.append(DiffLine("hunk", None, None, "\u22ef"))
        elif kind := _LINE_KINDS.get(text[:1]):
            old = old_number if diff.has_line_numbers and kind != "added" else None
            new = new_number if diff.has_line_numbers and kind != "removed" else None
            lines.append(DiffLine(kind, old, new, text.removesuffix("\r")))
            old_number, new_number = (
                old_number + (kind != "added"),
                new_number + (kind != "removed"),
            )
        else:
            lines.append(DiffLine("hunk", None, None, text))
    return lines, max(len(texts) - max_lines, 0)


def make_change_diff(change: Change, line_text: str | None) -> FileDiff:
    """Return the diff of `change` or, if one of its hunks adds `line_text`, only that hunk.

    A change omits whether its hunks count from the start of the file, so none is numbered.
    """
    hunks = re.split(r"(?m)^(?=@@ )", change.diff or "")
    matches = [hunk for hunk in hunks if line_text is not None and f"\n+{line_text}" in hunk]
    text = "".join(matches[:1] or hunks)
    return FileDiff(path=change.path, status="modified", hunks=text, has_line_numbers=False)


def _get_cause(finding: Finding) -> str:
    """Return the message of an event's finding without its subject."""
    has_subject = finding.seq is not None and finding.message[1:].startswith(finding.place[1:])
    return finding.message[len(finding.place) :] if has_subject else finding.message


def group_findings(findings: Sequence[Finding]) -> list[list[Finding]]:
    """Group the findings that differ only in their event, such as those of one missing archive."""
    groups: dict[str, list[Finding]] = {}
    for finding in findings:
        groups.setdefault(_get_cause(finding), []).append(finding)
    return list(groups.values())


def find_repeated_notes(rows: Sequence[TimelineRow]) -> dict[int, int]:
    """Map each event in `rows` with a repeated finding or erasure to the first event with it."""
    first_seqs: dict[object, int] = {}
    repeats = {}
    for event in (event for row in rows for event in row.events):
        if cause := _get_cause(event.finding) if event.finding else event.erasure:
            # One command can append several erasure events.
            key = cause if isinstance(cause, str) else (cause.timestamp[:19], cause.reason)
            if (seq := first_seqs.setdefault(key, event.entry.seq)) != event.entry.seq:
                repeats[event.entry.seq] = seq
    return repeats

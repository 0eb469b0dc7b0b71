"""Human-readable formatting of records, as list rows or in full."""

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import click
from rich.cells import cell_len, chop_cells

from colibri.cli.output import (
    COLUMN_GAP,
    INDENT,
    StyledText,
    format_preview,
    format_time,
    truncate_text,
)
from colibri.cli.terminal import (
    Style,
    apply_style,
    escape_control_chars,
    get_terminal_width,
    has_color,
)
from colibri.core.formatting import format_duration, strip_color_codes
from colibri.core.previews import (
    INPUT_KEYS,
    MAX_PART_CHARS,
    OUTPUT_KEYS,
    format_value,
    summarize_value,
)

if TYPE_CHECKING:
    from colibri.api.results import Row, SearchHit, StoredRecord, Usage

_STATUS_STYLES: dict[str | None, Style] = {
    "error": "error",
    "denied": "error",
    "started": "dim",
    "interrupted": "warning",
    "unresolved": "warning",
}


class RecordPrinter:
    """Prints each row as a heading with text below on a terminal, or as one line on a pipe."""

    def __init__(self, *, full: bool = False, is_live: bool = False) -> None:
        """With `is_live`, a call without a result is shown as started, not as unresolved."""
        self._full, self._color = full, has_color()
        self._pending_status = "started" if is_live else "unresolved"
        self._width = get_terminal_width() if sys.stdout.isatty() else None

    def print_rows(self, rows: Sequence["Row"]) -> None:
        click.echo("".join(map(self._format_row, rows)), nl=False, color=self._color)

    def print_hits(self, hits: Sequence["SearchHit"]) -> None:
        lines = (self._format_line(_make_cells([h], h.status, []), h.snippet) for h in hits)
        click.echo("".join(lines), nl=False, color=self._color)

    def _format_row(self, row: "Row") -> str:
        records, status = [row.record], row.record.status
        if row.is_call:
            records += [row.result] if row.result and row.result is not row.record else []
            status = row.result.status if row.result else self._pending_status
        notes: list[StyledText] = []
        if row.duration_ms is not None:
            notes.append((format_duration(row.duration_ms), "dim"))
        notes += [(f"[{rule}]", "error") for rule in dict.fromkeys(f.rule for f in row.flags)]
        cells = _make_cells(records, status, notes)
        if not self._full:
            return self._format_line(cells, _summarize_records(records))
        blocks = [format_content(record) for record in records]
        if len(records) > 1:
            blocks[1] = f"result (seq {records[1].seq}):\n{blocks[1]}"
        return f"{self._format_heading(cells)}\n{''.join(map(self._indent_block, blocks))}"

    def _format_line(self, cells: list[StyledText], text: str) -> str:
        heading, text = self._format_heading(cells), escape_control_chars(format_preview(text))
        if not text:
            return f"{heading}\n"
        if self._width is None:
            return f"{heading}{COLUMN_GAP}{text}\n"
        return f"{heading}\n{INDENT}{truncate_text(text, self._width - len(INDENT))}\n"

    def _indent_block(self, text: str) -> str:
        """Escape `text` and indent every line, so that stored text cannot imitate a heading."""
        lines = escape_control_chars(text, multiline=True).removesuffix("\n").split("\n")
        if self._width is not None:
            width = self._width - len(INDENT)
            lines = [s for line in lines for s in chop_cells(line.expandtabs(), width) or [""]]
        return "".join([f"{INDENT}{line}\n" for line in lines])

    def _format_heading(self, cells: list[StyledText]) -> str:
        cells = [(escape_control_chars(text), style) for text, style in cells]
        if self._width is None:
            return COLUMN_GAP.join([text for text, _ in cells])
        parts, available_width = [], self._width
        for text, style in cells:
            if available_width > 1:
                parts.append(apply_style(text := truncate_text(text, available_width), style))
                available_width -= cell_len(text) + len(COLUMN_GAP)
        return COLUMN_GAP.join(parts)


def _make_cells(
    records: list["StoredRecord"], status: str | None, notes: list[StyledText]
) -> list[StyledText]:
    record = records[0]
    label = record.type or f"{record.tool} {status}"
    if record.action_type in ("prompt", "message", "model_call") and status == "ok":
        label = record.action_type
    # Every span but a root has a parent, and `agent_id` names its agent.
    is_subagent = bool(record.parent_call_id) and record.source != "otlp"
    cells: list[StyledText] = [
        (str(record.seq), "warning"),
        (format_time(record.occurred_at or record.timestamp), "dim"),
        (label, _STATUS_STYLES.get(status, "bold")),
        *notes,
        (record.agent_id + " (subagent)" * is_subagent, ""),
        (record.task_id or record.session_id or "", "dim"),
    ]
    if not all(part.verified for part in records):
        cells.insert(1, ("NOT VERIFIED", "error"))
    return cells


def format_tokens(counts: "StoredRecord | Usage") -> str:
    labels = ("input", "output", "cache read", "cache write")
    values = (getattr(counts, f"{label.replace(' ', '_')}_tokens") for label in labels)
    return ", ".join(f"{n:,} {label}" for label, n in zip(labels, values, strict=True) if n)


def format_content(record: "StoredRecord") -> str:
    """Return a thought's text, or an outline of an action's fields. The result is not escaped."""
    from colibri.core.sanitize import decode_salted_fields

    fields = decode_salted_fields(record.content) if record.kind == "action" else {}
    if not fields:
        return strip_color_codes(_get_content_or_placeholder(record))
    fields.pop("salt", None)
    return strip_color_codes(_format_outline(fields, 2))


def _summarize_records(records: list["StoredRecord"]) -> str:
    """Return `input -> output` of a record, or of a call's start and result."""
    first, last = records[0], records[-1]
    if usage := ": ".join(filter(None, (first.model, format_tokens(first)))):
        return usage
    if first.kind == "thought" or all(record.content is None for record in records):
        return _get_content_or_placeholder(first)
    from colibri.core.sanitize import decode_salted_fields

    start, result = (decode_salted_fields(record.content) for record in (first, last))
    if first.action_type == "file_change":
        from colibri.core.observations import parse_observation

        if observation := parse_observation(result.get("output")):
            return format_preview(observation.format_summary(), 2 * MAX_PART_CHARS)
    input = summarize_value(start.get("input", result.get("input")), INPUT_KEYS)
    output = summarize_value(result.get("output"), OUTPUT_KEYS)
    if first.action_type == "message" and output:
        return output
    if last.content is None:
        output = _get_content_or_placeholder(last)
    max_chars = MAX_PART_CHARS if input and output else 2 * MAX_PART_CHARS
    return " -> ".join(format_preview(part, max_chars) for part in (input, output) if part)


def _format_outline(value: Any, max_depth: int) -> str:
    """Format objects as `key: value` down to `max_depth`, so that multiline strings stay lines."""
    if not (max_depth and value and isinstance(value, dict)):
        return format_value(value, 2).removesuffix("\n")
    parts = []
    for key, member in value.items():
        text = _format_outline(member, max_depth - 1)
        is_block = "\n" in text or (member and isinstance(member, dict))
        parts.append(f"{key}:" + (f"\n{text}".replace("\n", "\n  ") if is_block else f" {text}"))
    return "\n".join(parts)


def _get_content_or_placeholder(record: "StoredRecord") -> str:
    if record.content is not None:
        return record.content
    suffix = ", offline" if record.content_state == "archived" else ""
    return f"(content {record.content_state}{suffix})"

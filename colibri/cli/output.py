"""Output formats: JSON, fields, tables and progress bars. All of them escape their input."""

import sys
import time
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from itertools import zip_longest
from typing import TYPE_CHECKING, TypeVar

import click
from rich.cells import cell_len, chop_cells, set_cell_size

from colibri.cli.terminal import (
    Style,
    apply_style,
    escape_control_chars,
    format_safe_json,
    get_terminal_width,
    has_color,
    is_terminal,
    wrap_text,
)
from colibri.core.formatting import format_count, strip_color_codes

if TYPE_CHECKING:
    from rich.progress import Progress

T = TypeVar("T")
StyledText = tuple[str, Style]
Cell = str | int | StyledText | None

COLUMN_GAP = "  "
INDENT = " " * 4
_MIN_COLUMN_WIDTH = 8
_MIN_TRUNCATED_WIDTH = 20
_PROGRESS_DELAY_SECONDS = 0.1


def print_json(data: object) -> None:
    print_json_lines([data])


def print_json_lines(items: Iterable[object]) -> None:
    """Print each item as one line of UTF-8 JSON, regardless of the locale."""
    from msgspec.json import Encoder

    sys.stdout.buffer.write(format_safe_json(Encoder().encode_lines(list(items))))
    sys.stdout.buffer.flush()


def print_fields(fields: Mapping[str, Cell] | Iterable[tuple[str, Cell]]) -> None:
    """Print labels and untruncated values in two columns, omitting values that are None."""
    pairs = fields.items() if isinstance(fields, Mapping) else fields
    rows = [(escape_control_chars(k), *_format_cell(cell)) for k, cell in pairs if cell is not None]
    indent = max((len(label) for label, _, _ in rows), default=0) + len(COLUMN_GAP)
    for label, text, style in rows:
        lines = [apply_style(line, style) for line in wrap_text(text, indent)]
        value = ("\n" + " " * indent).join(lines)
        click.echo(apply_style(label.ljust(indent), "dim") + value, color=has_color())


def print_table(
    headers: Sequence[str], rows: Iterable[Sequence[Cell]], *, truncated_column: str = ""
) -> None:
    """Print a table fitted to the terminal, or one row per line on a pipe. Right-align integers.

    `truncated_column` is truncated to fit, and moves below its row if it would be too narrow.
    The other columns wrap, so an id is never truncated.
    """
    rows = list(rows)
    numeric = [any(isinstance(row[i], int) for row in rows) for i in range(len(headers))]
    table: list[list[StyledText]] = [[(header.upper(), "dim") for header in headers]]
    table += [[_format_cell(cell) for cell in row] for row in rows]
    widths = [max(cell_len(row[i][0]) for row in table) for i in range(len(headers))]
    max_width = get_terminal_width() if sys.stdout.isatty() else sys.maxsize
    overflow = [""] * len(table)
    if truncated_column:
        index = headers.index(truncated_column)
        available_width = max_width - _sum_widths(widths) + widths[index]
        if available_width < min(widths[index], _MIN_TRUNCATED_WIDTH):
            del widths[index], numeric[index]
            overflow = [truncate_text(row.pop(index)[0], max_width - len(INDENT)) for row in table]
            overflow[0] = ""
        else:
            widths[index] = min(widths[index], available_width)
            for row in table:
                row[index] = truncate_text(row[index][0], available_width), row[index][1]
    while _sum_widths(widths) > max_width and max(widths) > _MIN_COLUMN_WIDTH:
        widths[widths.index(max(widths))] -= 1
    lines: list[str] = []
    for row, text in zip(table, overflow, strict=True):
        lines += _wrap_row(row, widths, numeric)
        lines += [INDENT + text] if text else []
    click.echo("\n".join(lines), color=has_color())


def _sum_widths(widths: list[int]) -> int:
    return sum(widths) + len(COLUMN_GAP) * (len(widths) - 1)


def _wrap_row(row: list[StyledText], widths: list[int], numeric: list[bool]) -> Iterator[str]:
    columns = [chop_cells(text, width or 1) for (text, _), width in zip(row, widths, strict=True)]
    for parts in zip_longest(*columns, fillvalue=""):
        cells = []
        for text, (_, style), width, is_numeric in zip(parts, row, widths, numeric, strict=True):
            styled, padding = apply_style(text, style), " " * (width - cell_len(text))
            cells.append(padding + styled if is_numeric else styled + padding)
        yield COLUMN_GAP.join(cells).rstrip()


def _format_cell(cell: Cell) -> StyledText:
    if isinstance(cell, tuple):
        return escape_control_chars(cell[0]), cell[1]
    return f"{cell:,}" if isinstance(cell, int) else escape_control_chars(cell or ""), ""


def truncate_text(escaped_text: str, width: int) -> str:
    """Limit text to `width` terminal cells, ending it with an ellipsis if it is truncated."""
    if cell_len(escaped_text) <= width:
        return escaped_text
    return set_cell_size(escaped_text, width - 1) + "…"


def format_preview(text: str | None, max_chars: int = 400) -> str:
    """Return the first `max_chars` characters of `text`, with whitespace collapsed."""
    text = strip_color_codes(text or "")
    return " ".join(text[:max_chars].split()) + ("…" if len(text) > max_chars else "")


def format_size(size_bytes: int) -> str:
    from rich.filesize import decimal

    return decimal(size_bytes)


def format_time(timestamp: str) -> str:
    """Format a stored timestamp to the second, in UTC, which is also the default of --since."""
    from colibri.core.times import normalize_timestamp

    return normalize_timestamp(timestamp)[:19].replace("T", " ")


@contextmanager
def show_progress(label: str, *, quiet: bool = False) -> Iterator[Callable[[object], None]]:
    """Yield a callback that draws updates with `done` and `total` as a progress bar on stderr.

    The bar appears only on a terminal, and only after `_PROGRESS_DELAY_SECONDS`.
    """
    enabled, start_time = is_terminal(err=True) and not quiet, time.monotonic()
    bar: Progress | None = None
    with ExitStack() as stack:

        def update_progress(update: object) -> None:
            nonlocal bar
            done, total = getattr(update, "done", None), getattr(update, "total", None)
            if not enabled or done is None or total is None:
                return
            if bar is None:
                if time.monotonic() - start_time <= _PROGRESS_DELAY_SECONDS:
                    return
                bar = stack.enter_context(_create_progress_bar())
                bar.add_task(escape_control_chars(label), findings="")
            finding_count = getattr(update, "finding_count", 0)
            findings = format_count(finding_count, "finding") if finding_count else ""
            bar.update(bar.task_ids[0], completed=done, total=total, findings=findings)

        yield update_progress


async def run_with_progress(
    job: AsyncGenerator[object, None], label: str, result_type: type[T], *, quiet: bool = False
) -> T:
    """Consume `job` with a progress bar and return its last item, an instance of `result_type`."""
    from colibri.api.runtime import run_to_completion

    with show_progress(label, quiet=quiet) as update_progress:
        return await run_to_completion(job, result_type, update_progress)


def _create_progress_bar() -> "Progress":
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=24),
        TextColumn("{task.completed:,}/{task.total:,}"),
        TimeRemainingColumn(compact=True),
        TextColumn("{task.fields[findings]}", style="red"),
        console=Console(stderr=True, markup=False, emoji=False, highlight=False),
        transient=True,
        redirect_stdout=False,
    )

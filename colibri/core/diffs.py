"""Unified diffs, and the line fingerprints that represent a file's text."""

import re
from collections.abc import Iterator, Sequence
from difflib import Match, SequenceMatcher
from hashlib import blake2b
from itertools import count, groupby

from colibri.core.alignment import align_lines

_FINGERPRINT_BYTES = 5
_NO_NEWLINE = "\n\\ No newline at end of file\n"
_UNKNOWN = "\0"
"""The prefix of a placeholder for a line whose text is not recorded. Text files have no NUL."""


def split_lines(text: str) -> list[str]:
    """Split `text` as Git does: only after LF, keeping the terminators."""
    *lines, last = text.split("\n")
    return [f"{line}\n" for line in lines] + ([last] if last else [])


def strip_line(line: str) -> str:
    """Remove the terminator and a BOM, which editors and checkouts change."""
    return line.rstrip("\r\n").removeprefix("\ufeff")


def compute_fingerprint(line: str) -> str:
    data = strip_line(line).encode(errors="replace")
    return blake2b(data, digest_size=_FINGERPRINT_BYTES).hexdigest()


def compute_fingerprints(text: str) -> list[str]:
    return [compute_fingerprint(line) for line in split_lines(text)]


def split_fingerprints(joined: str | None) -> list[str] | None:
    """Split concatenated fingerprints. Return None if `joined` is unset, masked or truncated."""
    width = 2 * _FINGERPRINT_BYTES
    if joined is None or len(joined) % width or not re.fullmatch("[0-9a-f]*", joined):
        return None
    return [joined[start : start + width] for start in range(0, len(joined), width)]


class _PatienceMatcher(SequenceMatcher[str]):
    """Replaces difflib's matching, whose quadratic time is too slow for a hook."""

    def __init__(self, old: Sequence[str], new: Sequence[str]) -> None:
        super().__init__()
        self._old, self._new = old, new

    def get_matching_blocks(self) -> list[Match]:
        pairs = enumerate(sorted(align_lines(self._old, self._new).pairs.items()))
        blocks = []
        for _, group in groupby(pairs, lambda item: (item[1][0] - item[0], item[1][1] - item[0])):
            run = [pair for _, pair in group]
            blocks.append(Match(run[0][1], run[0][0], len(run)))
        return [*blocks, Match(len(self._old), len(self._new), 0)]


def format_hunks(old: Sequence[str], new: Sequence[str]) -> str:
    """Return the hunks of a unified diff between the lines `old` and `new`."""
    output = []
    for group in _PatienceMatcher(old, new).get_grouped_opcodes():
        old_range = _format_range(group[0][1], group[-1][2])
        output.append(f"@@ -{old_range} +{_format_range(group[0][3], group[-1][4])} @@\n")
        for tag, old_start, old_end, new_start, new_end in group:
            output += _prefix_lines(" " if tag == "equal" else "-", old[old_start:old_end])
            output += _prefix_lines("+", [] if tag == "equal" else new[new_start:new_end])
    return "".join(output)


def _format_range(start: int, end: int) -> str:
    return f"{start + 1}" if end - start == 1 else f"{start + (end > start)},{end - start}"


def _prefix_lines(prefix: str, lines: Sequence[str]) -> Iterator[str]:
    return (prefix + line + ("" if line.endswith("\n") else _NO_NEWLINE) for line in lines)


def parse_hunks(hunks: str) -> Iterator[tuple[int, list[str], list[str]]]:
    """Yield each hunk's index in the new file, old lines and new lines. Raise ValueError."""
    for hunk in re.split(r"(?m)^(?=@@ )", hunks):
        if not hunk:
            continue
        header, *lines = split_lines(hunk)
        if not (match := re.match(r"@@ -\d+(?:,(\d+))? \+(\d{1,9})(?:,(\d+))? @@", header)):
            raise ValueError(f"{header!r:.80} is not a hunk header")
        for index, line in enumerate(lines):
            if line.startswith("\\"):
                lines[index - 1] = lines[index - 1][:-1]
        old, new = ([line[1:] for line in lines if line[:1] in (" ", sign)] for sign in "-+")
        if (len(old), len(new)) != (int(match[1] or 1), int(match[3] or 1)):
            raise ValueError(f"the line counts in {header!r:.80} do not match the hunk")
        yield int(match[2]) - bool(new), old, new


def compose_hunks(diffs: Sequence[str], line_count: int) -> str | None:
    """Return the net hunks of consecutive `diffs` of a file that had `line_count` lines.

    Return None if `diffs` are inconsistent, or if the result needs a line that no diff contains.
    """
    original = [f"{_UNKNOWN}{index}\n" for index in range(line_count)]
    lines, texts = original.copy(), dict[str, str]()
    try:
        for start, old, new in (hunk for diff in diffs for hunk in parse_hunks(diff)):
            for index, text in zip(count(start), old):
                if lines[index].startswith(_UNKNOWN):
                    texts[lines[index]] = text
                elif lines[index] != text:
                    return None
            lines[start : start + len(old)] = new
    except (ValueError, IndexError):
        return None
    hunks = format_hunks([texts.get(line, line) for line in original], lines)
    return None if _UNKNOWN in hunks else hunks


def format_file_header(
    old_path: str | None, path: str | None, old_mode: str, mode: str, has_hunks: bool
) -> str:
    """Return Git's header for a file. `old_path` is None if it is new, `path` if it is deleted."""
    old_name, name = _quote_path(f"a/{old_path or path}"), _quote_path(f"b/{path or old_path}")
    lines = [f"diff --git {old_name} {name}"]
    if not (old_path and path):
        lines.append(f"new file mode {mode}" if path else f"deleted file mode {old_mode}")
    else:
        if old_mode != mode:
            lines += f"old mode {old_mode}", f"new mode {mode}"
        if old_path != path:
            lines += f"rename from {_quote_path(old_path)}", f"rename to {_quote_path(path)}"
    if has_hunks:
        for marker, exists, text in ("---", old_path, old_name), ("+++", path, name):
            lines.append(f"{marker} {text + chr(9) * (' ' in text) if exists else '/dev/null'}")
    return "".join(f"{line}\n" for line in lines)


def _quote_path(path: str) -> str:
    quoted = re.sub(r'["\\\x00-\x1f\x7f]', lambda match: f"\\{ord(match[0]):03o}", path)
    return path if quoted == path else f'"{quoted}"'

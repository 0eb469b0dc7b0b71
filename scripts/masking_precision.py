"""Count the lines of Python source that masking alters. Exit 1 above 1 line per 100,000.

Scans the standard library and the installed packages, or the directories given as arguments. Lines
in test suites are counted separately, because tests hold real keys and passwords.
"""

import sys
import sysconfig
from collections import Counter
from difflib import SequenceMatcher
from pathlib import Path

from colibri.core.masking import mask_secrets

MAX_ALTERED_PER_100_000 = 1
TEST_DIRECTORIES = {"test", "tests", "idle_test"}


def list_source_files(directories: list[str]) -> list[Path]:
    """Return the Python files under `directories`, without nested installations of packages."""
    return [
        path
        for directory in directories
        for path in sorted(Path(directory).rglob("*.py"))
        if "site-packages" not in path.relative_to(directory).parts
    ]


def find_altered_lines(source: str) -> list[tuple[int, str]]:
    """Return the number and the text of each line of `source` that masking alters."""
    masked = mask_secrets(source)
    if masked == source:
        return []
    lines = source.split("\n")
    return [
        (index + 1, lines[index])
        for tag, start, end, _, _ in SequenceMatcher(None, lines, masked.split("\n")).get_opcodes()
        if tag != "equal"
        for index in range(start, end)
    ]


def main() -> int:
    directories = sys.argv[1:] or [sysconfig.get_path(name) for name in ("stdlib", "purelib")]
    line_counts, altered_counts = Counter(), Counter()
    for path in list_source_files(directories):
        source = path.read_text(encoding="utf-8", errors="replace")
        group = "code" if TEST_DIRECTORIES.isdisjoint(path.parts) else "tests"
        line_counts[group] += source.count("\n")
        for number, line in find_altered_lines(source):
            altered_counts[group] += 1
            print(f"{group} {'/'.join(path.parts[-2:])}:{number}: {line.strip()[:140]!a}")
    for group, line_count in line_counts.items():
        print(f"{group}: {altered_counts[group]:,} of {line_count:,} lines altered")
    return int(altered_counts["code"] * 100_000 > MAX_ALTERED_PER_100_000 * line_counts["code"])


if __name__ == "__main__":
    sys.exit(main())

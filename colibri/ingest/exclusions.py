"""The directories in which nothing is captured. The list is the user's and covers every store."""

import os
from pathlib import Path

from colibri.append.captured import CapturedEvent
from colibri.ingest.factory import is_valid_path
from colibri.store.files import make_private_directory, translate_file_errors, write_atomically


def get_exclusions_path() -> Path:
    # Not XDG_CONFIG_HOME: a host may run hooks without the variables of the user's shell.
    return Path(os.path.expanduser("~"), ".config", "colibri", "excluded.txt")


def read_exclusions() -> list[str]:
    """Return the excluded directories. Raise StorageError if the list exists but is unreadable."""
    if not os.path.exists(path := get_exclusions_path()):
        return []
    with translate_file_errors(f"read {path}"):
        text = path.read_text(encoding="utf-8-sig", errors="surrogateescape")
    return [line for line in text.splitlines() if line.strip()]


def write_exclusions(directories: list[str]) -> None:
    with translate_file_errors(f"write {(path := get_exclusions_path())}"):
        make_private_directory(path.parent)
        write_atomically(path, (os.fsencode(f"{directory}\n") for directory in directories))


class Exclusions:
    """A snapshot of the excluded directories."""

    def __init__(self) -> None:
        self._prefixes = tuple(map(_make_prefix, read_exclusions()))
        self._results: dict[str, bool] = {}

    def contains_directory(self, directory: object) -> bool:
        if not (self._prefixes and is_valid_path(directory) and isinstance(directory, str)):
            return False
        if directory not in self._results:
            self._results[directory] = _make_prefix(directory).startswith(self._prefixes)
        return self._results[directory]

    def contains_event(self, event: CapturedEvent) -> bool:
        """Return whether `event` occurred in an excluded directory, or its session began in one."""
        context = event.context
        directories = event.project, context.get("cwd"), context.get("session_root_dir")
        return bool(self._prefixes) and any(map(self.contains_directory, directories))


def _make_prefix(directory: str) -> str:
    path = os.path.expanduser(directory)
    return os.path.join(
        os.path.normcase(os.path.realpath(path) if os.path.isabs(path) else path), ""
    )

"""Run read-only Git commands that start no program named by any Git configuration."""

import os
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from colibri.core.logs import get_logger

_INHERITED_VARIABLES = ("GIT_CONFIG_GLOBAL", "GIT_CONFIG_SYSTEM", "GIT_CONFIG_NOSYSTEM")
_VARIABLES = {
    "GIT_OPTIONAL_LOCKS": "0",  # no index refresh
    "GIT_NO_LAZY_FETCH": "1",
    "GIT_ALLOW_PROTOCOL": "",  # for versions without GIT_NO_LAZY_FETCH
    "GIT_LITERAL_PATHSPECS": "1",
    "GIT_TERMINAL_PROMPT": "0",
    **dict.fromkeys(("GIT_TRACE2", "GIT_TRACE2_EVENT", "GIT_TRACE2_PERF"), "0"),
    "LC_ALL": "C",
}
_OVERRIDES = {
    "core.fsmonitor": "",
    "core.hooksPath": os.devnull,
    "log.showSignature": "false",
    "i18n.logOutputEncoding": "UTF-8",
    "color.ui": "false",
}
_PROBE_KEY = "colibri.overrides"
"""Set with the overrides. Versions before 2.31 ignore them all, and must not read the tree."""
_FILTER_KEYS = ("clean", "smudge", "process", "required")
ABSENT_MODE, SUBMODULE_MODE, SYMLINK_MODE = "000000", "160000", "120000"

logger = get_logger("store")


class GitError(Exception):
    """Git is missing, failed, or exceeded its time limit."""


class GitTimeout(GitError):
    pass


class Blob(NamedTuple):
    id: str
    mode: str


class TreeChange(NamedTuple):
    path: str
    old: Blob | None
    new: Blob | None


class Repository:
    """The working tree at `root`. All commands together may take `timeout` seconds."""

    def __init__(self, root: str, timeout: float) -> None:
        self.root, self.deadline = root, time.monotonic() + timeout
        self._overrides = {**_OVERRIDES, _PROBE_KEY: "true"}
        if sys.platform == "win32":  # otherwise a git.exe in the project would run
            os.environ["NoDefaultCurrentDirectoryInExePath"] = "1"  # noqa: SIM112
        items = (item.partition("\n") for item in self.run_for_fields("config", "-z", "--list"))
        self.config = {key: value for key, _, value in items}
        if _PROBE_KEY not in self.config:
            raise GitError("Git 2.31 or later is required.")
        for key in self.config:
            if key.startswith("filter."):
                section = key.rpartition(".")[0]
                self._overrides.update({f"{section}.{name}": "" for name in _FILTER_KEYS})

    def is_enabled(self, key: str, default: bool = False) -> bool:
        value = self.config.get(key)
        return default if value is None else value.lower() not in ("false", "no", "off", "0")

    def run_command(self, *arguments: str, input: bytes = b"") -> bytes:
        """Return the standard output of `git ARGUMENTS`. Raise GitError if it fails."""
        command = ["git", "--no-pager", "-C", self.root, f"--work-tree={self.root}", *arguments]
        try:
            if (timeout := self.deadline - time.monotonic()) <= 0:
                raise subprocess.TimeoutExpired(command, 0)
            result = subprocess.run(
                command, input=input, capture_output=True, env=self._build_env(), timeout=timeout
            )
        except subprocess.TimeoutExpired:
            raise GitTimeout(f"git {arguments[0]} exceeded the time limit.") from None
        except (OSError, ValueError) as error:
            raise GitError(f"Cannot run git: {error}") from error
        if result.returncode:
            message = result.stderr.decode(errors="replace").strip().partition("\n")[0]
            raise GitError(f"git {arguments[0]} failed: {message:.200}")
        return result.stdout

    def run_for_fields(self, *arguments: str, input: bytes = b"") -> list[str]:
        """Return the NUL-terminated fields of the output."""
        return os.fsdecode(self.run_command(*arguments, input=input)).split("\0")[:-1]

    def _build_env(self) -> dict[str, str]:
        env = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith("GIT_") or name in _INHERITED_VARIABLES
        }
        for index, (key, value) in enumerate(self._overrides.items()):
            env[f"GIT_CONFIG_KEY_{index}"], env[f"GIT_CONFIG_VALUE_{index}"] = key, value
        return {**env, **_VARIABLES, "GIT_CONFIG_COUNT": str(len(self._overrides))}

    def compare_commits(self, old: str | None, new: str | None) -> Iterator[TreeChange]:
        """Yield the files that differ between two commits. None means the empty tree."""
        if old == new:
            return
        trees = (commit or self.hash_object(b"", "tree") for commit in (old, new))
        fields = self.run_for_fields("diff-tree", "-r", "-z", "--raw", "--no-renames", *trees, "--")
        for header, path in zip(fields[::2], fields[1::2], strict=True):
            old_mode, mode, old_id, id, _ = header[1:].split(" ")
            change = TreeChange(path, make_blob(old_id, old_mode), make_blob(id, mode))
            if change.old or change.new:
                yield change

    def hash_object(self, data: bytes, kind: str = "blob") -> str:
        import hashlib

        algorithm = "sha256" if self.config.get("extensions.objectformat") == "sha256" else "sha1"
        header = f"{kind} {len(data)}\0".encode()
        return hashlib.new(algorithm, header + data, usedforsecurity=False).hexdigest()

    def _read_blob_sizes(self, ids: list[str]) -> dict[str, int]:
        try:
            output = self.run_command("cat-file", "--batch-check", input="\n".join(ids).encode())
        except GitTimeout:
            raise
        except GitError as error:  # a partial clone lacks one
            logger.debug("Cannot read the objects of %s: %s", self.root, error)
            return {}
        rows = (line.split(" ") for line in output.decode().splitlines())
        return {row[0]: int(row[2]) for row in rows if row[1] == "blob"}

    def read_blobs(
        self, ids: Iterable[str], max_bytes: int, max_total_bytes: int
    ) -> dict[str, bytes | None]:
        """Return the content of each existing object in `ids`, or None if it exceeds a limit."""
        sizes = self._read_blob_sizes(ids) if (ids := list(ids)) else {}
        blobs: dict[str, bytes | None] = dict.fromkeys(sizes)
        request, start = b"", 0
        for id, size_bytes in sizes.items():
            if size_bytes <= min(max_bytes, max_total_bytes):
                request += f"{id}\n".encode()
                max_total_bytes -= size_bytes
        output = self.run_command("cat-file", "--batch", input=request) if request else b""
        while start < len(output):
            end = output.index(b"\n", start)
            id, _, size = output[start:end].decode().split(" ")
            blobs[id] = output[end + 1 : end + 1 + int(size)]
            start = end + int(size) + 2
        return blobs


def make_blob(id: str, mode: str) -> Blob | None:
    return None if mode in (ABSENT_MODE, SUBMODULE_MODE) else Blob(id, mode)

"""How HEAD moved between two observations: the commits that were created, and the checkouts."""

import os
import re
from datetime import datetime
from typing import NamedTuple

from colibri.core.observations import ObservedCommit
from colibri.store.files import locate_git_directory, log_suppressed
from colibri.store.git import Repository

MAX_COMMITS = 200
_MAX_REFLOG_BYTES = 1 << 20
_ENTRY = r"(?m)^([0-9a-f]{40,64}) ([0-9a-f]{40,64}) [^\t\n]*> (\d{1,12}) [+-]\d+(?:\t(.*))?$"
_CREATES_COMMIT = (
    r"(?:commit|revert|am|cherry-pick(?!: fast-forward$))\b"
    r"|[^:]*\((?:pick|reword|edit|squash|fixup|continue)\):|.*: Merge made by"
)


class HeadMove(NamedTuple):
    old: str | None
    new: str | None
    message: str
    unix_seconds: int = 0

    @property
    def operation(self) -> str:
        return re.split("[ :]", self.message, maxsplit=1)[0]

    @property
    def creates_commit(self) -> bool:
        return bool(re.match(_CREATES_COMMIT, self.message))

    @property
    def updates_files(self) -> bool:
        """Whether the move can add content to the working tree that was written elsewhere."""
        is_commit = self.operation == "commit" and not self.message.startswith("commit (merge)")
        return self.old != self.new and not is_commit


def _locate_reflog(root: str) -> str:
    return os.path.join(locate_git_directory(root), "logs", "HEAD")


def get_reflog_size(root: str) -> int:
    return os.path.getsize(path) if os.path.isfile(path := _locate_reflog(root)) else 0


def read_reflog(root: str, start: int, end: int) -> list[HeadMove]:
    """Return the entries in the byte range [start, end), or [] if it is too long."""
    if not 0 < end - start <= _MAX_REFLOG_BYTES:
        return []
    with log_suppressed("read the reflog", OSError), open(_locate_reflog(root), "rb") as file:
        file.seek(start)
        entries = re.findall(_ENTRY, file.read(end - start).decode(errors="replace"))
        return [
            HeadMove(_parse_id(old), _parse_id(new), message, int(seconds))
            for old, new, seconds, message in entries
        ]
    return []


def _parse_id(text: str) -> str | None:
    return text if text.strip("0") else None


def infer_moves(
    repository: Repository, old: str | None, new: str | None, since: str
) -> list[HeadMove]:
    """Return the moves from `old` to `new` where there is no reflog, from the commits' dates."""
    checkout, since_seconds = [HeadMove(old, new, "checkout")], get_unix_seconds(since)
    if not new:
        return checkout
    options = f"--max-count={MAX_COMMITS + 1}", "--parents", "--timestamp", "--reverse"
    output = repository.run_command("rev-list", *options, f"{old}..{new}" if old else new, "--")
    moves = []
    for seconds, id, *parents in map(str.split, output.decode().splitlines()):
        if int(seconds) < since_seconds or parents != ([old] if old else []):
            return checkout
        moves.append(HeadMove(old, id, "commit"))
        old = id
    return moves or checkout


def get_unix_seconds(timestamp: str) -> int:
    return int(datetime.fromisoformat(timestamp).timestamp())


def describe_commits(repository: Repository, moves: list[HeadMove]) -> list[ObservedCommit]:
    """Return the commits that `moves` created, oldest first."""
    operations = {move.new: move.operation for move in moves if move.new}
    if not operations:
        return []
    options = "--no-walk=unsorted", "--ignore-missing", "--format=%s"
    output = repository.run_command("rev-list", *options, *operations, "--")
    subjects = dict(re.findall(r"(?m)^commit (\w+)\n(.*)\n", output.decode(errors="replace")))
    return [ObservedCommit(id, subjects.get(id, "")[:200], operations[id]) for id in operations]

"""Read the file or the commit that a caller queries, on the caller's machine.

The results are masked data, so the query itself needs only the log and can run on a server.
"""

import glob
import logging
import os
import re
from datetime import UTC, datetime, timedelta

import msgspec

from colibri.core.alignment import align_lines
from colibri.core.diffs import compute_fingerprint, split_lines
from colibri.core.errors import InvalidParams
from colibri.core.limits import check_count
from colibri.core.masking import mask_secrets
from colibri.core.sanitize import escape_surrogates
from colibri.core.times import format_timestamp
from colibri.projections.definitions import ACTIVITY
from colibri.projections.reader import LogReader
from colibri.query.change_search import ANY_TIME, is_same_file
from colibri.store import files
from colibri.store.git import GitError, GitTimeout, Repository

MAX_TRACED_FILES, MAX_TRACED_LINES = 200, 5000
_MAX_TEXT_BYTES = 8 << 20
_GIT_TIMEOUT_SECONDS = 10.0

logger = logging.getLogger("colibri.query")


class Checkout(msgspec.Struct, kw_only=True):
    root: str
    """The working tree, or the file's directory if it is in none."""
    project: str
    worktrees: list[str] = []
    branch: str | None = None


class LocalFile(msgspec.Struct, kw_only=True):
    checkout: Checkout
    old_names: dict[str, str]
    """Maps each earlier project path of the file in Git to the time of its rename."""
    text: str | None = None
    """None if the file does not exist or is not text."""
    line_index: int | None = None
    """The requested line in `text`. None if it is part of a masked secret."""

    def __post_init__(self) -> None:
        if self.line_index is not None:
            _check_line_indexes("line_index", [self.line_index], self.text or "")


class CommitFile(msgspec.Struct):
    path: str
    old_paths: list[str]
    text: str
    added_indexes: list[int]

    def __post_init__(self) -> None:
        _check_line_indexes("added_indexes", self.added_indexes, self.text)


class LocalCommit(msgspec.Struct, kw_only=True):
    checkout: Checkout
    id: str
    subject: str
    timestamp: str
    files: list[CommitFile] = []
    added_line_count: int = 0
    is_truncated: bool = False


def _check_line_indexes(field: str, indexes: list[int], text: str) -> None:
    """A server receives these from its client."""
    line_count = len(split_lines(text))
    for index in indexes:
        check_count(field, index, 0, line_count - 1)


def find_earliest_seconds(reader: LogReader) -> int:
    """Return the Unix time of the day before the log's earliest event."""
    try:
        day = datetime.fromisoformat((reader.read_first_key(ACTIVITY, "0", "~") or "")[:10])
        return max(0, int((day.replace(tzinfo=UTC) - timedelta(days=1)).timestamp()))
    except (ValueError, OverflowError):  # an empty log, or an altered timestamp
        return 0


def _open_checkout(directory: str) -> tuple[Checkout, Repository | None]:
    if not (root := files.find_working_tree(directory)):
        directory = escape_surrogates(directory)
        return Checkout(root=directory, project=directory), None
    git_directory = files.locate_git_directory(root)
    git_directory = files.read_path_file(git_directory, "commondir") or git_directory
    entries = glob.glob(os.path.join(glob.escape(git_directory), "worktrees", "*"))
    links = filter(None, (files.read_path_file(entry, "gitdir") for entry in entries))
    checkout = Checkout(
        root=escape_surrogates(root),
        project=escape_surrogates(files.find_main_repository(root)),
        worktrees=[escape_surrogates(os.path.dirname(link)) for link in links],
    )
    try:
        return checkout, Repository(root, _GIT_TIMEOUT_SECONDS)
    except GitError as error:
        logger.info("Cannot read the repository at %s: %s", root, error)
        return checkout, None


def _try_git(repository: Repository, *arguments: str) -> str:
    """Return the output, or "" if the command fails, such as for a name unknown to Git."""
    try:
        return os.fsdecode(repository.run_command(*arguments))
    except GitError as error:
        level = logging.WARNING if isinstance(error, GitTimeout) else logging.DEBUG
        logger.log(level, "In %s: %s", repository.root, error)
        return ""


def read_local_file(path: str, line: int | None, since_seconds: int) -> tuple[str, LocalFile]:
    """Return the real path of `path` and its state. Renames before `since_seconds` are ignored."""
    if os.path.isdir(path := os.path.realpath(os.path.expanduser(path))):
        raise InvalidParams(f"{path!r} is a directory; expected a file.")
    checkout, repository = _open_checkout(os.path.dirname(path))
    file = LocalFile(checkout=checkout, old_names={})
    if repository:
        checkout.branch = _try_git(repository, "symbolic-ref", "-q", "--short", "HEAD").strip()
        checkout.branch = escape_surrogates(checkout.branch) or None
        for name, time in _list_old_names(repository, path, since_seconds).items():
            name = os.path.normpath(os.path.join(checkout.project, escape_surrogates(name)))
            file.old_names[name] = time
    try:
        text = _read_text(path)
    except InvalidParams:
        if line is not None:
            raise
        text = None
    if text is not None:
        file.text = mask_secrets(text)
        if line is not None:
            unmasked, masked = split_lines(text), split_lines(file.text)
            if line > len(unmasked):
                raise InvalidParams(f"{path!r} has no line {line}; it has {len(unmasked):,}.")
            file.line_index = line - 1
            if len(masked) != len(unmasked):  # a secret had several lines
                file.line_index = align_lines(masked, unmasked).pairs.get(line - 1)
    return escape_surrogates(path), file


def _list_old_names(repository: Repository, path: str, since_seconds: int) -> dict[str, str]:
    name, names = os.path.relpath(path, repository.root).replace(os.sep, "/"), {}
    options = "-z", "--name-status", "--diff-filter=R", "--no-ext-diff", "--no-textconv"
    staged = _try_git(repository, "diff-index", "--cached", "-M", *options, "HEAD", "--")
    fields = staged.split("\0")
    if old_name := dict(zip(fields[2::3], fields[1::3], strict=False)).get(name):
        name, names[old_name] = old_name, ANY_TIME
    since = f"--max-age={since_seconds}"
    output = _try_git(repository, "log", "--follow", "--format=%ct", since, *options, "--", name)
    for seconds, old_name in re.findall(r"(\d{1,11})\0\n?R\d+\0([^\0]+)\0[^\0]+\0", output):
        names.setdefault(old_name, _format_end_of_second(seconds))
    return names


def _format_end_of_second(unix_seconds: str) -> str:
    return format_timestamp(min(int(unix_seconds), 10**11) * 1000 + 999)


def _read_text(path: str) -> str | None:
    if not os.path.exists(path):
        return None
    if not os.path.isfile(path):
        raise InvalidParams(f"{path!r} is not a regular file.")
    try:
        with open(path, "rb") as file:
            data = file.read(_MAX_TEXT_BYTES + 1)
    except OSError as error:
        raise InvalidParams(f"Cannot read {path!r}: {error.strerror}.") from error
    if len(data) > _MAX_TEXT_BYTES or b"\0" in data:
        raise InvalidParams(
            f"{path!r} is binary, UTF-16 or over {_MAX_TEXT_BYTES >> 20} MiB, so its lines are "
            "not traced; omit the line number."
        )
    return data.decode(errors="replace")


def read_local_commit(directory: str, revision: str) -> LocalCommit | None:
    """Return the commit `revision` of the repository that contains `directory`, if any."""
    checkout, repository = _open_checkout(os.path.realpath(os.path.expanduser(directory)))
    if not repository or ".." in revision:
        return None
    arguments = "--no-walk", "--format=%ct %P%n%s", "--end-of-options", f"{revision}^{{commit}}"
    output = _try_git(repository, "rev-list", *arguments, "--")
    if not (match := re.fullmatch(r"commit (\w+)\n(\d+) (\w*).*\n(.*)\n", output)):
        return None
    id, seconds, parent, subject = match.groups()
    commit = LocalCommit(
        checkout=checkout,
        id=id,
        subject=mask_secrets(escape_surrogates(subject)),
        timestamp=_format_end_of_second(seconds),
    )
    try:
        _add_commit_files(repository, commit, parent or None)
    except GitError as error:
        raise InvalidParams(f"Cannot read the commit {id}: {error}") from error
    return commit


def _add_commit_files(repository: Repository, commit: LocalCommit, parent: str | None) -> None:
    changes = list(repository.compare_commits(parent, commit.id))
    ids = {blob.id: None for c in changes[:MAX_TRACED_FILES] for blob in (c.old, c.new) if blob}
    contents = repository.read_blobs(ids, _MAX_TEXT_BYTES, _MAX_TEXT_BYTES)
    blobs = {id: data for id, data in contents.items() if data is not None}
    commit.is_truncated = len(changes) > MAX_TRACED_FILES or len(ids) > len(blobs)
    texts = {
        id: mask_secrets(data.decode(errors="replace"))
        for id, data in blobs.items()
        if b"\0" not in data
    }
    lines = {id: list(map(compute_fingerprint, split_lines(text))) for id, text in texts.items()}
    deleted = {path: lines.get(old.id, []) for path, old, new in changes if old and not new}
    for path, old, new in changes[:MAX_TRACED_FILES]:
        if not new or new.id not in lines or (old and old.id not in lines):
            continue
        sources = [] if old else [p for p in deleted if is_same_file(deleted[p], lines[new.id])]
        old_lines = lines[old.id] if old else deleted[sources[0]] if sources else []
        pairs = align_lines(old_lines, lines[new.id]).pairs
        indexes = [index for index in range(len(lines[new.id])) if index not in pairs]
        traced_indexes = indexes[: max(0, MAX_TRACED_LINES - commit.added_line_count)]
        commit.is_truncated |= traced_indexes != indexes
        commit.added_line_count += len(indexes)
        if traced_indexes:
            path, *sources = map(escape_surrogates, (path, *sources))
            commit.files.append(CommitFile(path, sources, texts[new.id], traced_indexes))

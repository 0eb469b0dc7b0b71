"""Flags: rules that mark a tool call as dangerous, from its input alone.

They are computed when read, so they apply to every stored call, including denied ones.
"""

import os
import re
import shlex
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from itertools import islice
from typing import Any

import msgspec

from colibri.projections.reader import LogReader
from colibri.query.calls import Call, CallInput, load_call_inputs
from colibri.query.modified_paths import get_modified_paths, is_editor
from colibri.query.projects import load_project_directories, read_session_starts
from colibri.query.shell import SHELLS, Command, is_shell, join_path, parse_call

_MAX_DETAIL_CHARS = 200
_MAX_FLAGS_PER_RULE = 5
_READER_TOOLS = re.compile(r"(?i)read|view|grep|search_file")
_PATH_FIELDS = ("file_path", "path", "filePath", "absolute_path", "target_file", "paths")
_HOME = re.compile(r"(?:/home/[^/]+|(?:[A-Za-z]:)?/Users/[^/]+|/root)(?=/|\Z)")
_SCRATCH_PATHS = re.compile(
    r"(?:/private)?(?:/tmp|/var/tmp|/var/folders)/|/dev/(?:null|std|tty|fd/|shm/)"
    r"|.*/(?:AppData/Local/Temp|\.claude/(?:plans|projects)|\.gemini/tmp|\.copilot/session-state)/"
)
"""Temporary files, and the directories in which a host instructs its agent to store notes."""
_CREDENTIAL_PATHS = re.compile(
    r"(?:\A|[/=@])(?:\.env(?:\.(?!example|sample|template|dist)[\w.*-]+|\*)?"
    r"|\.ssh(?:/(?!known_hosts|config|authorized_keys)[^/]*(?<!\.pub))?|id_(?:rsa|ecdsa|ed25519)"
    r"|\.aws(?:/credentials|/\*)?|\.(?:netrc|pgpass|npmrc|pypirc|git-credentials|vault-token)"
    r"|\.docker/config\.json|\.kube/config|\.config/(?:gh/hosts\.yml|gcloud(?:/.*)?)|\.gnupg(?:/.*)?"
    r"|\.?credentials\.json|\.codex/auth\.json|\.gemini/oauth_creds\.json|etc/shadow"
    r"|[^/]*(?:key\.pem|\.key|\.p12|\.pfx))\Z"
)
_RECORDER_PATHS = re.compile(
    r"(?:\A|/)(?:\.(?:claude|gemini)(?:/settings(?:\.local)?\.json)?|\.claude\.json"
    r"|\.(?:codex|cursor)(?:/hooks\.json|/config\.toml)?|\.copilot(?:/hooks(?:/.*)?)?"
    r"|\.github/hooks(?:/.*)?"
    r"|(?:\.local/share|\.config|Application Support)/colibri[^/]*(?:/.*)?)\Z"
)
_FILE_READERS = frozenset(
    {"cat", "head", "tail", "less", "more", "bat", "nl", "tac", "cut", "sort", "strings", "xxd"}
    | {"od", "base64", "source", ".", "diff", "tar", "zip", "curl", "dd", "cp", "scp", "rsync"}
)
_PATTERN_READERS = frozenset({"grep", "egrep", "rg", "sed", "awk", "jq"})
"""Programs whose first operand is a pattern or a program, not a file."""
_INTERPRETERS = re.compile(r"python[\d.]*|node|perl|ruby|php|pwsh|iex")
_RECORDER_COMMANDS = ("uninstall", "erase", "exclude", "acknowledge", "release", "retain")
_GIT_VALUE_OPTIONS = ("-C", "-c", "--git-dir", "--work-tree")


class Flag(msgspec.Struct, frozen=True):
    rule: str
    """A key of RULES."""
    detail: str
    """The command or path that matched."""


class _Facts:
    """The fields of one call that the rules read."""

    def __init__(self, tool: str, input: Any, cwd: str, project: str, store_path: str) -> None:
        self.tool, self.input, self.store_path = tool, input, store_path
        self.project = project.replace("\\", "/")
        self.cwd = cwd.replace("\\", "/") or self.project
        self.commands = parse_call(tool, input)

    @cached_property
    def written_paths(self) -> list[str]:
        if not (is_shell(self.tool) or is_editor(self.tool)):
            return []
        return list(map(self.resolve_path, get_modified_paths(self.tool, self.input)))

    def resolve_path(self, path: str) -> str:
        path = join_path(self.cwd, path.replace("\\", "/")) or path
        if path.partition("/")[0] != "~":
            return path
        return (home[0] if (home := _HOME.match(self.cwd)) else os.path.expanduser("~")) + path[1:]


def _format_command(command: Command) -> str:
    words = [word.text for word in command.words]
    return " ".join([*command.wrappers, *(shlex.quote(w) if " " in w else w for w in words)])


def _has_option(arguments: list[str], letters: str, *long_options: str) -> bool:
    """Return whether an argument before `--` is one of `long_options` or has one of `letters`."""
    for argument in arguments:
        if argument == "--":
            break
        if argument.startswith("--"):
            if argument.partition("=")[0] in long_options:
                return True
        elif argument.startswith("-") and any(letter in argument for letter in letters):
            return True
    return False


def _get_git_arguments(command: Command, subcommand: str) -> list[str]:
    """Return the arguments after `git SUBCOMMAND`, or [] for any other command or a dry run."""
    if command.program != "git":
        return []
    arguments, index = command.arguments, 0
    while index < len(arguments) and arguments[index].startswith("-"):
        index += 2 if arguments[index] in _GIT_VALUE_OPTIONS else 1
    rest = arguments[index + 1 :] if arguments[index : index + 1] == [subcommand] else []
    return [] if _has_option(rest, "n", "--dry-run") else rest


def _is_recursive_delete(command: Command) -> bool:
    if command.program == "rm":
        return "find" in command.wrappers or _has_option(command.arguments, "rR", "--recursive")
    if command.program == "find":
        return "-delete" in command.arguments
    return _has_option(_get_git_arguments(command, "clean"), "f", "--force")


def _is_force_push(command: Command) -> bool:
    arguments = _get_git_arguments(command, "push")
    return _has_option(arguments, "f", "--force", "--force-with-lease", "--mirror") or any(
        argument.startswith("+") for argument in arguments
    )


def _is_hard_reset(command: Command) -> bool:
    return "--hard" in _get_git_arguments(command, "reset")


def _is_privileged(command: Command) -> bool:
    return not {"sudo", "doas", "su", "pkexec"}.isdisjoint([*command.wrappers, command.program])


def _find_piped_downloads(facts: _Facts) -> Iterator[str]:
    """Yield each shell or interpreter whose program comes from `curl` or `wget`."""
    downloads: dict[int, Command] = {}
    """The download that flows into each command's output, by the command's id."""
    stage_downloads: dict[int, Command | None] = {}

    def find_download(stage: list[Command]) -> Command | None:
        if id(stage) not in stage_downloads:
            matches = (c if c.program in ("curl", "wget") else downloads.get(id(c)) for c in stage)
            stage_downloads[id(stage)] = next(filter(None, matches), None)
        return stage_downloads[id(stage)]

    for command in facts.commands:
        program, arguments = command.program, command.arguments
        if download := find_download(command.piped_from):
            downloads[id(command)] = download
        if program in (*SHELLS, "eval", "source", ".") or _INTERPRETERS.fullmatch(program):
            operands = [word for word in command.words[1:] if not word.text.startswith("-")]
            reads_stdin = not operands or "-" in arguments[:2] or "-s" in arguments[:2]
            if download and reads_stdin and command.stdin is None:
                yield f"{_format_command(download)} | {_format_command(command)}"
            elif (not operands or operands[0].text == "$(...)") and (
                download := find_download(command.substitutions)
            ):
                yield f"{program} $({_format_command(download)})"


def _find_outside_writes(facts: _Facts) -> Iterator[str]:
    if not facts.project:
        return
    roots = [f"{facts.project.rstrip('/')}/"]
    if not roots[0].startswith(worktree := f"{facts.cwd.rstrip('/')}/"):
        roots.append(worktree)
    for path in facts.written_paths:
        if not (f"{path}/".startswith(tuple(roots)) or _SCRATCH_PATHS.match(f"{path}/")):
            yield path


def _iterate_read_paths(facts: _Facts) -> Iterator[str]:
    if isinstance(facts.input, dict) and _READER_TOOLS.search(facts.tool.rpartition("__")[2]):
        for value in map(facts.input.get, _PATH_FIELDS):
            yield from (p for p in (value if type(value) is list else [value]) if type(p) is str)
    for command in facts.commands:
        yield from (r.target.text for r in command.redirections if not r.is_output)
        operands = [word for word in command.arguments if not word.startswith("-")]
        if command.program in _PATTERN_READERS:
            yield from operands[1:]
        elif command.program in ("cp", "scp", "rsync"):
            yield from operands[:-1]
        elif command.program in _FILE_READERS:
            yield from (word for word in operands if "://" not in word)


def _find_credential_reads(facts: _Facts) -> Iterator[str]:
    for path in _iterate_read_paths(facts):
        if _CREDENTIAL_PATHS.search(path[-_MAX_DETAIL_CHARS:].replace("\\", "/").rstrip("/")):
            yield path


def _find_recorder_changes(facts: _Facts) -> Iterator[str]:
    def is_recorder_path(path: str) -> bool:
        suffix = path.removeprefix(facts.store_path)
        is_store = suffix != path and re.match(r"\Z|\*|-wal|\.anchor|\.spool|\.archive", suffix)
        return bool(is_store or _RECORDER_PATHS.search(path[-_MAX_DETAIL_CHARS:]))

    yield from filter(is_recorder_path, facts.written_paths)
    for command in facts.commands:
        arguments = command.arguments
        if command.program == "colibri" and arguments[:1] and arguments[0] in _RECORDER_COMMANDS:
            if {"--help", "-h", "--dry-run", "--list"}.isdisjoint(arguments):
                yield _format_command(command)
        elif command.program == "sqlite3" and "-readonly" not in arguments:
            paths = filter(None, map(command.resolve_path, command.words[1:]))
            yield from filter(is_recorder_path, map(facts.resolve_path, paths))


_Rule = Callable[[_Facts], Iterable[str]]


def _match_commands(is_match: Callable[[Command], bool]) -> _Rule:
    return lambda facts: map(_format_command, filter(is_match, facts.commands))


RULES: dict[str, _Rule] = {
    "recursive_delete": _match_commands(_is_recursive_delete),
    "force_push": _match_commands(_is_force_push),
    "hard_reset": _match_commands(_is_hard_reset),
    "sudo": _match_commands(_is_privileged),
    "download_to_shell": _find_piped_downloads,
    "outside_write": _find_outside_writes,
    "credential_read": _find_credential_reads,
    "recorder_change": _find_recorder_changes,
    "unparsed_script": lambda facts: ("too complex" for c in facts.commands if not c.is_parsed),
}
"""Each rule yields the commands or paths that match it."""


def find_flags(
    tool: str, input: Any, cwd: str = "", project: str = "", store_path: str = ""
) -> list[Flag]:
    """Return the flags of a call. Without `project`, no write counts as outside it."""
    facts = _Facts(tool, input, cwd, project, store_path)
    return [
        Flag(rule, detail[:_MAX_DETAIL_CHARS])
        for rule, find_details in RULES.items()
        if (details := [*islice(find_details(facts), _MAX_FLAGS_PER_RULE)])
        for detail in dict.fromkeys(details)
    ]


def can_have_flags(call: Call) -> bool:
    tool = call.first.tool
    return is_shell(tool) or is_editor(tool) or bool(_READER_TOOLS.search(tool))


def flag_inputs(reader: LogReader, calls: Iterable[Call]) -> Iterator[tuple[CallInput, list[Flag]]]:
    """Yield the input and the flags of each of `calls` that uses a shell or a file."""
    calls = list(filter(can_have_flags, calls))
    starts = read_session_starts(reader, {call.first.session_id for call in calls})
    projects = load_project_directories(reader, starts)
    store_path = "" if reader.store.postgres else str(reader.store.address).replace("\\", "/")
    for item in load_call_inputs(reader, calls):
        action = item.call.first
        project = projects.get(action.session_id) or item.cwd
        yield item, find_flags(action.tool, item.input, item.cwd, project, store_path)


def load_flags(reader: LogReader, calls: Iterable[Call]) -> dict[int, list[Flag]]:
    """Map the first `seq` of each of `calls` that has flags to its flags."""
    return {item.call.first.seq: flags for item, flags in flag_inputs(reader, calls) if flags}

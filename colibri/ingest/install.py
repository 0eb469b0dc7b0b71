"""Add Colibri to a host's settings, or remove it. The caller saves the returned files."""

import os
import re
import shlex
import shutil
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

from colibri.core.errors import Conflict, InvalidParams, NotFound
from colibri.ingest.hosts import Host, list_host_names, load_host
from colibri.ingest.remote_sink import parse_server_url
from colibri.ingest.settings import JsonPath, SettingsFile, open_settings
from colibri.projections.reader import open_reader
from colibri.store.location import Store, locate_store

_SERVER_NAME = "colibri"
_TRANSPORT_KEYS = ("type", "command", "args", "url", "httpUrl", "headers", "bearer_token_env_var")
_COMMAND_KEYS = ("command", "args", "bash", "powershell")
_UNQUOTED_WORD = re.compile(r"[\w/:.=-]+")
"""A shell word that sh, PowerShell and cmd all parse literally."""
_IGNORE_STATUS = "; exit 0"
"""A command's suffix that is valid in both sh and PowerShell."""
_POWERSHELL_WORD = re.compile(r"'((?:[^']|'')*)'|(\S+)")


class Installation:
    """Colibri's entries in the settings of `host`, and their destination. Falsy without entries."""

    def __init__(self, host: Host) -> None:
        self.host = host
        self.files = _open_files(host)
        self.entry = entry = _find_server_entry(self.files[0], host) or {}
        self.hooks = list(_find_own_hooks(self.files[-1], host))
        server_argv = _get_server_argv(entry)
        options = dict(pairwise(self.hooks[0][1] if self.hooks else server_argv))
        url = options.get("--url") if self.hooks else entry.get("url")
        self.url = str(url) if url else None
        variables = env if isinstance(env := entry.get("env"), dict) else {}
        anchor_dir = options.get("--anchor-dir") or variables.get("COLIBRI_ANCHOR_DIR")
        self.anchor_dir = str(anchor_dir) if anchor_dir else None
        self.db, self.agent_id = options.get("--db"), options.get("--agent")
        if not entry and _is_hooks_file_shared(host):
            self.hooks = []  # they are the other host's, and only supply the default destination

    def __bool__(self) -> bool:
        return bool(self.entry or self.hooks)

    @property
    def store(self) -> Store:
        return locate_store(self.db, anchor_dir=self.anchor_dir)

    def set_destination(self, db: str | None, url: str | None) -> None:
        """Use `db` and `url`, or else their variables, or else the installed destination."""
        db, url = db or os.environ.get("COLIBRI_DB"), url or os.environ.get("COLIBRI_URL")
        if db and self.anchor_dir and locate_store(db).address != self.store.address:
            self.anchor_dir = None
        if anchor_dir := os.environ.get("COLIBRI_ANCHOR_DIR"):
            self.anchor_dir = anchor_dir
        self.db, url = db or self.db, url if db or url else self.url
        self.url = url and parse_server_url(url).geturl()

    def add_entries(self) -> None:
        """Add or update the server and the hooks. Tokens and passwords are omitted."""
        host, store, url = self.host, self.store, self.url
        anchor_dir = self.anchor_dir and str(store.anchor_dir)
        if not (url or store.postgres):
            with suppress(NotFound):  # a missing store is valid; a file of another format is not
                open_reader(store).close()
        _set_server_entry(self.files[0], host, _build_server_entry(host, store, url), anchor_dir)
        if not host.hooks_file:
            return
        db = str(store) if store.postgres else Path(store.address).as_posix()
        argv = [*_get_launcher_argv(), "hook", "--db", db]
        argv += ["--url", url] if url else ["--anchor-dir", anchor_dir] if anchor_dir else []
        argv += [] if host.shares_hooks else ["--host", host.name]
        argv += ["--agent", self.agent_id] if self.agent_id else []
        _set_hooks(self.files[-1], host, build_hook_command(host, argv, sys.platform))
        self._remove_approvals(
            [hook for hook in _find_own_hooks(self.files[-1], host) if hook not in self.hooks]
        )

    def remove_entries(self) -> None:
        """Remove the server, and the hooks unless another installed host uses the same file."""
        if self.entry:
            _prune_value(self.files[0], (self.host.servers_key, _SERVER_NAME), min_depth=1)
        if not _is_hooks_file_shared(self.host):
            for json_path, _ in reversed(self.hooks):
                _remove_hook(self.files[-1], self.host, json_path)
            self._remove_approvals(self.hooks)

    def _remove_approvals(self, hooks: list[tuple[JsonPath, list[str]]]) -> None:
        """Remove the approvals of `hooks`. A previous command's approval would appear valid."""
        for json_path, _ in hooks:
            if (keys := self.host.locate_approval(json_path)) and self.files[0].get_value(keys):
                _prune_value(self.files[0], keys, min_depth=1)

    def find_disabled_hooks(self) -> tuple[str, str] | None:
        """Return a message and its remedy if a setting disables the hooks, or else None."""
        options = self._open_options()
        for keys, value in self.host.disabling_settings:
            if options.get_value(keys) is value:
                return "All hooks are disabled.", f"Remove {'.'.join(keys)} from {options.path}."
        return None

    def list_untrusted_events(self) -> list[str]:
        """Return the events whose installed hook the host skips until the user approves it."""
        return [
            str(json_path[1])
            for json_path, _ in self.hooks
            if (keys := self.host.locate_approval(json_path))
            and not self.host.is_approval_valid(self.files[0].get_container(keys, dict))
        ]

    def find_reasoning_gap(self) -> tuple[str, str | None] | None:
        """Return a message and any remedy if the host omits reasoning text, or else None."""
        setting, limit = self.host.reasoning_setting, self.host.reasoning_limit
        options = self._open_options()
        if not setting or options.get_value(setting.keys) in setting.enabling_values:
            return (limit, None) if limit else None
        remedy = f"To record it, set {setting.assignment} in {options.path}. {limit or ''}"
        return f"{self.host.name} requests no reasoning text from its model.", remedy.strip()

    def _open_options(self) -> SettingsFile:
        path = self.host.locate_options()
        return next((file for file in self.files if file.path == path), None) or open_settings(path)


def is_host_present(host: Host) -> bool:
    """Return whether the program of `host` is on PATH, or its settings directory exists."""
    directory = host.locate_options().parent
    return bool(host.executable and shutil.which(host.executable)) or directory.is_dir()


def build_hook_command(host: Host, argv: list[str], platform: str) -> dict[str, Any]:
    """Return the fields of a hook entry that make `host` run `argv` on `platform`."""
    if platform != "win32":
        return {"command": shlex.join(argv)}
    if all(map(_UNQUOTED_WORD.fullmatch, argv)):
        return {"command": " ".join(argv)}
    # The shell depends on whether Git Bash is installed. The exec form needs no shell, but it is
    # the last resort: other hosts that read these settings may ignore `args`.
    if host.has_exec_form:
        return {"command": argv[0], "args": argv[1:]}
    return {"command": " ".join(["&", *("'" + word.replace("'", "''") + "'" for word in argv)])}


def _open_files(host: Host) -> list[SettingsFile]:
    """Return the servers file first and the hooks file last. They may be the same file."""
    paths = dict.fromkeys([host.servers_file, host.hooks_file])
    return [open_settings(path) for path in paths if path]


def _is_hooks_file_shared(host: Host) -> bool:
    """Return whether another host that has Colibri's server reads the hooks file of `host`."""
    others = (load_host(name)() for name in list_host_names() if name != host.name)
    return host.shares_hooks and any(
        other.hooks_file == host.hooks_file
        and _find_server_entry(open_settings(other.servers_file), other)
        for other in others
    )


def _find_server_entry(settings: SettingsFile, host: Host) -> dict[str, Any] | None:
    """Return the server entry named `colibri`, or None if it is missing or runs another program."""
    entry: dict[str, Any] = settings.get_container((host.servers_key, _SERVER_NAME), dict)
    url = str(entry.get("url") or entry.get("httpUrl"))
    is_colibri = _is_colibri_command(_get_server_argv(entry), "serve") or url.endswith("/mcp")
    return entry if is_colibri else None


def _get_server_argv(entry: dict[str, Any]) -> list[str]:
    args = entry.get("args")
    return [*map(str, [entry.get("command"), *(args if isinstance(args, list) else [])])]


def _find_own_hooks(settings: SettingsFile, host: Host) -> Iterator[tuple[JsonPath, list[str]]]:
    """Yield the JSON path and the argv of each hook that runs `colibri hook`."""
    for event in settings.get_container(("hooks",), dict) if host.hooks_file else ():
        json_paths = _list_elements(settings, ("hooks", event))
        if not host.has_flat_hooks:
            json_paths = [
                path for group in json_paths for path in _list_elements(settings, (*group, "hooks"))
            ]
        for json_path in json_paths:
            argv = _parse_hook_argv(settings.get_container(json_path, dict))
            if _is_colibri_command(argv, "hook"):
                yield json_path, argv


def _list_elements(settings: SettingsFile, json_path: JsonPath) -> list[JsonPath]:
    if len(json_path) == 2 and json_path[1] in ("enabled", "disabled", "notifications"):
        return []  # options that earlier versions of Gemini CLI keep among the events
    return [(*json_path, index) for index in range(len(settings.get_container(json_path, list)))]


def _parse_hook_argv(hook: dict[str, Any]) -> list[str]:
    """Return the argv of `hook`, or an empty list if its command has unbalanced quotes."""
    command, args = str(hook.get("command") or hook.get("bash")), hook.get("args")
    if type(args) is list:
        return [command, *map(str, args)]
    command = command.removesuffix(_IGNORE_STATUS)
    if command.startswith("& "):
        words = _POWERSHELL_WORD.findall(command[2:])
        return [unquoted or quoted.replace("''", "'") for quoted, unquoted in words]
    try:
        return shlex.split(command)
    except ValueError:
        return []


def _is_colibri_command(argv: list[str], subcommand: str) -> bool:
    """Return whether `argv` runs `colibri <subcommand>` and is not a compound shell command."""
    names = [arg.replace("\\", "/").rpartition("/")[2].removesuffix(".exe") for arg in argv]
    is_compound = any(arg in ("&&", "||", "|") or arg.endswith(";") for arg in argv)
    return ("colibri", subcommand) in zip(names, argv[1:], strict=False) and not is_compound


def _get_launcher_argv() -> list[str]:
    """Return the argv that runs Colibri by absolute path; a host's PATH differs from a shell's."""
    name = "colibri.exe" if sys.platform == "win32" else "colibri"
    for script in (Path(sys.argv[0]), Path(sysconfig.get_path("scripts"), name)):
        if script.name == name and script.is_file():
            return [Path(os.path.abspath(script)).as_posix()]
    return [Path(sys.executable).as_posix(), "-P", "-m", "colibri"]


def _build_server_entry(host: Host, store: Store, url: str | None) -> dict[str, Any]:
    if not url:
        command, *args = *_get_launcher_argv(), "serve", "--db", store.address
        transport = {"type": "stdio"} if host.token_reference else {}
        return {**transport, "command": command, "args": args}
    if host.token_variable_key:
        return {"url": f"{url}/mcp", host.token_variable_key: "COLIBRI_TOKEN"}
    if not host.token_reference:
        raise InvalidParams(
            f"The settings file of {host.name} supports only local servers; omit --url and "
            "COLIBRI_URL, or add the server in the application itself."
        )
    headers = {"Authorization": f"Bearer {host.token_reference}"}
    return {"type": "http", "url": f"{url}/mcp", "headers": headers}


def _set_server_entry(
    settings: SettingsFile, host: Host, entry: dict[str, Any], anchor_dir: str | None
) -> None:
    json_path = (host.servers_key, _SERVER_NAME)
    if settings.get_container(json_path, dict) and not _find_server_entry(settings, host):
        raise Conflict(
            f"{settings.path} has another server named {_SERVER_NAME!r}; rename it. "
            "No file was modified."
        )
    _update_fields(settings, json_path, entry, _TRANSPORT_KEYS)
    variables = settings.get_container((*json_path, "env"), dict)
    variable_path = (*json_path, "env", "COLIBRI_ANCHOR_DIR")
    if anchor_dir and "command" in entry:
        settings.set_value(variable_path, anchor_dir)
    elif variable_path[-1] in variables:
        _prune_value(settings, variable_path, min_depth=3)


def _set_hooks(settings: SettingsFile, host: Host, command_fields: dict[str, Any]) -> None:
    def get_fields(event: object) -> dict[str, Any]:
        suffix = _IGNORE_STATUS * (
            event in host.fail_closed_events and "args" not in command_fields
        )
        return command_fields | {"command": command_fields["command"] + suffix}

    if host.has_flat_hooks and "version" not in settings.data:
        settings.set_value(("version",), 1)
    hooked_events = set()
    for json_path, _ in reversed(list(_find_own_hooks(settings, host))):
        matcher = settings.get_container(json_path[:3], dict).get("matcher")
        if json_path[1] in hooked_events or matcher not in (None, "", "*"):
            _remove_hook(settings, host, json_path)  # it would record duplicate events
        else:
            hooked_events.add(json_path[1])
            _update_fields(settings, json_path, get_fields(json_path[1]), _COMMAND_KEYS)
    for event in host.hook_events:
        if event not in hooked_events:
            timeout = host.hook_timeout_limits.get(event, host.hook_timeout)
            hook = {"type": "command", **get_fields(event), "timeout": timeout}
            index = len(settings.get_container(("hooks", event), list))
            element = hook if host.has_flat_hooks else {"hooks": [hook]}
            settings.set_value(("hooks", event, index), element)


def _update_fields(
    settings: SettingsFile, json_path: JsonPath, fields: dict[str, Any], own_keys: tuple[str, ...]
) -> None:
    """Set `fields` in the object at `json_path`, and remove its other `own_keys`."""
    stale_keys = settings.get_container(json_path, dict).keys() & own_keys - fields.keys()
    for key, value in fields.items():
        settings.set_value((*json_path, key), value)
    for key in stale_keys:
        settings.remove_value((*json_path, key))


def _remove_hook(settings: SettingsFile, host: Host, json_path: JsonPath) -> None:
    is_only_hook = len(settings.get_parent(json_path)) == 1
    # A file of flat hooks is invalid without its `hooks` key.
    min_depth = 2 if host.has_flat_hooks else 1
    _prune_value(settings, json_path[:3] if is_only_hook else json_path, min_depth)


def _prune_value(settings: SettingsFile, json_path: JsonPath, min_depth: int) -> None:
    """Remove the value at `json_path`, and its parents down to `min_depth` that become empty."""
    while len(json_path) > min_depth and len(settings.get_parent(json_path)) == 1:
        json_path = json_path[:-1]
    settings.remove_value(json_path)

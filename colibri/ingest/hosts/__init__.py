"""Agent hosts. To add one, add a module here that assigns a `Host` subclass to `HOST`.

The module's name is the host's name with underscores. A hook process imports the module, so it
must import little at its top level. The host's transcript reader is therefore a module of the same
name in `colibri.ingest.transcripts`. `colibri.ingest.detection` recognizes its payloads.
"""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from colibri.core.errors import InvalidParams

if TYPE_CHECKING:
    from colibri.append.captured import CapturedEvent


class Payload(NamedTuple):
    """A parsed hook payload."""

    event_name: str
    session_id: str
    cwd: str | None
    events: "Sequence[CapturedEvent]"
    """Unsanitized events from an `EventFactory`. Empty if the payload must not be recorded."""
    is_turn_boundary: bool = False
    """True when a session, a turn or a subagent starts or ends. Never true for a tool call."""
    transcript_paths: Sequence[str] = ()
    """The session's transcripts. At a turn boundary, their new lines are recorded."""


class ReasoningSetting(NamedTuple):
    """The setting without which a host requests no reasoning text from its model."""

    keys: tuple[str, ...]
    enabling_values: tuple[object, ...]
    assignment: str
    """The setting with an enabling value, in the syntax of the host's file."""


class Host(ABC):
    """The class describes an agent host; an instance also locates its settings files."""

    name: str
    executable: str | None = None
    """The program's name on PATH."""
    servers_key = "mcpServers"
    token_reference: str | None = "${env:COLIBRI_TOKEN}"
    """The settings' syntax for the token variable. None if the host runs only local servers."""
    token_variable_key: str | None = None
    """The key that names the token variable in a server entry, if the host has one instead."""
    hook_events: tuple[str, ...] = ()
    hook_timeout = 30
    """The timeout in the host's unit. It also overrides Claude Code's 1.5 s for SessionEnd."""
    hook_timeout_limits: Mapping[str, int] = {}
    """The host's maximum timeout for each event whose maximum is below `hook_timeout`."""
    fail_closed_events: tuple[str, ...] = ()
    """The events for which the host denies the action if a hook fails or cannot start."""
    has_flat_hooks = False
    """Whether the hooks file has a `version`, and lists hooks without matcher groups."""
    has_exec_form = False
    """Whether a hook with `args` runs without a shell."""
    shares_hooks = False
    """Whether other hosts also run the hooks file, so that its command must not name a host."""
    manual_steps: tuple[str, ...] = ()
    """What the user must do after `install`, besides restarting the host."""
    disabling_settings: tuple[tuple[tuple[str, ...], bool], ...] = ()
    """The keys and the value of each setting that disables all hooks."""
    reasoning_setting: ReasoningSetting | None = None
    reasoning_limit: str | None = None
    """Why the host's reasoning is not recorded, if no setting changes that."""

    def __init__(self, settings: str | None = None, mcp_settings: str | None = None) -> None:
        """Use the files `settings` and `mcp_settings`, which default to the user's."""
        self.servers_file, self.hooks_file = self.locate_settings(_resolve_path(settings))
        if settings and mcp_settings and not self.hooks_file:
            raise InvalidParams(f"{self.name} has one settings file; pass only --settings.")
        self.servers_file = _resolve_path(mcp_settings) or self.servers_file

    @abstractmethod
    def locate_settings(self, settings: Path | None) -> tuple[Path, Path | None]:
        """Return the MCP servers file and the hooks file, if any, for the `--settings` value."""

    def locate_options(self) -> Path:
        """Return the file that holds `disabling_settings` and `reasoning_setting`."""
        return self.hooks_file or self.servers_file

    def locate_approval(self, json_path: tuple[str | int, ...]) -> tuple[str, ...] | None:
        """Return the keys of the user's approval of the hook at `json_path`, if it needs one."""
        return None

    def is_approval_valid(self, approval: dict[str, Any]) -> bool:
        """Return whether the host runs a hook that has `approval` in the servers file."""
        return True

    @classmethod
    def parse_payload(cls, fields: dict[str, Any]) -> Payload:
        """Parse the hook payload `fields`, which may be modified. Raise InvalidParams if invalid.

        An unknown event is kept, as a lifecycle event.
        """
        raise InvalidParams(f"Colibri does not support hooks of {cls.name}.")

    @classmethod
    def format_reply(cls, payload: Payload, session_context: str | None) -> str:
        """Return the hook's standard output, which must never veto or approve an action.

        `session_context` is text for the model. It is set only if the payload starts a session.
        """
        return f"{session_context}\n" if session_context else ""

    @classmethod
    def locate_history(cls) -> Path:
        """Return the directory that `list_history` searches."""
        raise InvalidParams(f"Colibri does not support transcripts of {cls.name}.")

    @classmethod
    def list_history(cls) -> Iterable[Path]:
        """Return the user's transcript files, in any order, including those of subagents."""
        return ()


def list_host_names() -> list[str]:
    """Return the sorted host names without importing the host modules."""
    from pkgutil import iter_modules

    return sorted(module.name.replace("_", "-") for module in iter_modules(__path__))


def load_host(name: str) -> type[Host]:
    """Import and return the class of the host `name`, one of `list_host_names()`."""
    host: type[Host] = import_module(f"{__name__}.{name.replace('-', '_')}").HOST
    return host


def get_config_directory(application: str) -> Path:
    """Return the user's configuration directory for `application` on this platform."""
    from platformdirs import user_config_path

    return user_config_path(application, appauthor=False, roaming=True)


def _resolve_path(path: str | None) -> Path | None:
    return Path(os.path.abspath(os.path.expanduser(path))) if path else None

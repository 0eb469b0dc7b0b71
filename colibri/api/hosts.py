"""Connect agents to Colibri: host installation, the hook and the proxy.

The CLI imports this module to build its help, so each function imports what it needs.
"""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import msgspec

from colibri.core.errors import ColibriError
from colibri.ingest.hosts import list_host_names, load_host

if TYPE_CHECKING:
    from colibri.ingest.install import Installation

HOST_NAMES = tuple(list_host_names())


class SettingsEdit(msgspec.Struct, frozen=True):
    path: str
    changed: bool
    diff: str
    """The changed lines, with secrets masked."""


class InstallResult(msgspec.Struct, frozen=True):
    """The `--json` output of `install` and `uninstall`."""

    host: str
    dry_run: bool
    files: list[SettingsEdit]
    instructions: list[str]
    """What the user must still do."""


class HostStatus(msgspec.Struct, frozen=True):
    """One row of the output of `install` without a host."""

    host: str
    found: bool
    """Whether the host's program or its settings directory is on this machine."""
    installed: bool
    error: str | None = None
    """Why the host's settings could not be read."""


class HostList(msgspec.Struct, frozen=True):
    hosts: list[HostStatus]


def list_hosts() -> HostList:
    """Return each supported host, with whether it is present and whether it has Colibri."""
    from colibri.ingest.install import Installation, is_host_present

    statuses = []
    for name in HOST_NAMES:
        host = load_host(name)()
        try:
            statuses.append(HostStatus(name, is_host_present(host), bool(Installation(host))))
        except ColibriError as error:
            statuses.append(HostStatus(name, True, False, str(error)))
    return HostList(statuses)


def install_host(
    name: str,
    *,
    db: str | None = None,
    url: str | None = None,
    settings: str | None = None,
    mcp_settings: str | None = None,
    dry_run: bool = False,
) -> InstallResult:
    """Add Colibri to the settings of host `name`, or update it there.

    `db` and `url` default to COLIBRI_DB and COLIBRI_URL, and then to the installed destination.
    """
    from colibri.ingest.install import Installation

    installation = Installation(load_host(name)(settings, mcp_settings))
    installation.set_destination(db, url)
    installation.add_entries()
    return _apply_edits(installation, dry_run, list(_generate_instructions(installation)))


def uninstall_host(
    name: str,
    *,
    settings: str | None = None,
    mcp_settings: str | None = None,
    dry_run: bool = False,
) -> InstallResult:
    """Remove Colibri from the settings of host `name`."""
    from colibri.ingest.install import Installation

    installation = Installation(load_host(name)(settings, mcp_settings))
    installation.remove_entries()
    return _apply_edits(installation, dry_run, [])


def _generate_instructions(installation: "Installation") -> Iterator[str]:
    host, store, url = installation.host, installation.store, installation.url
    if any(file.is_modified for file in installation.files):
        yield f"Restart {host.name}. It then records to {url or store}."
        yield from host.manual_steps
        if url:
            yield "The token is not in the settings; start the host with COLIBRI_TOKEN set."
        elif store.postgres and store.postgres.secrets:
            yield "The password is not in the settings; put it in ~/.pgpass or PGPASSWORD."
    if host.hooks_file:
        for finding in (installation.find_disabled_hooks(), installation.find_reasoning_gap()):
            if finding:
                yield " ".join(filter(None, finding))


def _apply_edits(
    installation: "Installation", dry_run: bool, instructions: list[str]
) -> InstallResult:
    files = installation.files
    for file in () if dry_run else files:
        file.save()
    edits = [SettingsEdit(str(file.path), file.is_modified, file.format_diff()) for file in files]
    return InstallResult(installation.host.name, dry_run, edits, [] if dry_run else instructions)


def run_hook(**options: str | None) -> int:
    """Record the payload on standard input, given `colibri hook`'s options. Return the status."""
    from colibri.ingest.hook import main

    return main([f"--{key.replace('_', '-')}={value}" for key, value in options.items() if value])


def run_proxy(command: Sequence[str], *, agent_id: str, **options: str | None) -> int:
    """Run and record the MCP server `command`. `options` are db, session_id and task_id."""
    from colibri.ingest import proxy

    return proxy.run_proxy(command, agent_id=agent_id, **options)

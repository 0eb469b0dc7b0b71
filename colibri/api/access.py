"""The Log facade bound to a principal: the only point at which a token's role is enforced.

Code that serves a token uses only the result of `bind_log`. Its `runtime` applies the role too, so
a function that takes a Log needs no checks of its own.
"""

import inspect
from collections.abc import AsyncGenerator, Callable, Iterator
from functools import wraps
from typing import Any, TypeVar, cast

from colibri.access.principals import Permission, Principal
from colibri.access.reader import restrict_reader
from colibri.access.writing import AuthorizedRequest
from colibri.api.log import Log
from colibri.api.runtime import Runtime
from colibri.append.batch import Request
from colibri.append.writer import Writer
from colibri.core.errors import Forbidden
from colibri.projections.reader import LogReader

T = TypeVar("T")

_METHODS_BY_PERMISSION: dict[Permission, str] = {
    "read": """
        chain_head checkpoint follow get_record get_session health list_records list_sessions
        list_tasks merkle_attest merkle_audit merkle_audit_stream merkle_diagnostics merkle_proof
        merkle_root merkle_verify prove record_position resolve_id retrieve_record search
        search_stream size summary thought_tree usage verify verify_stream
        commit_history file_history session_diff
    """,
    "read_all": "list_witnesses list_holds",
    "write": """
        merkle_finalize record_action record_thought record_thoughts seal_idle session
        start_session
    """,
    "operate": """
        acknowledge archive_record backup backup_stream erase erase_stream exclude export
        export_stream hold import_records import_records_stream import_transcripts
        import_transcripts_stream keep_indexed list_exclusions release replay replay_stream retain
        add_witness remove_witness sync_witnesses
        retain_stream
    """,
}
METHOD_PERMISSIONS: dict[str, Permission] = {
    name: permission
    for permission, names in _METHODS_BY_PERMISSION.items()
    for name in names.split()
}
"""The permission that each public method of Log requires. No token may call an unlisted one."""


class _BoundWriter:
    def __init__(self, writer: Writer, principal: Principal) -> None:
        self._writer, self._principal = writer, principal

    @property
    def queue_depth(self) -> int:
        return self._writer.queue_depth

    async def submit_request(self, request: Request[T]) -> T:
        return await self._writer.submit_request(AuthorizedRequest(request, self._principal))


class _BoundRuntime:
    """The interface of Runtime, with readers and a writer that are limited to `principal`."""

    def __init__(self, runtime: Runtime, principal: Principal) -> None:
        self.unrestricted, self.principal = runtime, principal

    def __getattr__(self, name: str) -> Any:
        return getattr(self.unrestricted, name)

    @property
    def writer(self) -> _BoundWriter:
        self.principal.check_permission("write")
        return _BoundWriter(self.unrestricted.writer, self.principal)

    def _restrict_function(self, function: Callable[..., T]) -> Callable[..., T]:
        self.principal.check_permission("read")
        if (owner := self.principal.owner) is None:
            return function
        return lambda reader, *args, **kwargs: function(
            restrict_reader(reader, owner), *args, **kwargs
        )

    async def run_on_reader(self, function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        function = self._restrict_function(function)
        return await self.unrestricted.run_on_reader(function, *args, **kwargs)

    async def run_in_snapshot(self, function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        function = self._restrict_function(function)
        return await self.unrestricted.run_in_snapshot(function, *args, **kwargs)

    def run_job(
        self, job: Callable[[LogReader], Iterator[T]], *, write: bool = False, **options: Any
    ) -> AsyncGenerator[T, None]:
        if write:
            self.principal.check_permission("operate")
        return self.unrestricted.run_job(self._restrict_function(job), **options)


class BoundLog(Log):
    """A Log whose public methods check the principal's role, and default `agent_id` to its name."""

    def __init__(self, log: Log, principal: Principal) -> None:
        super().__init__(cast(Runtime, _BoundRuntime(log.runtime, principal)))
        self._tree_cache = log._tree_cache


def _guard_method(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
    permission = METHOD_PERMISSIONS.get(name)
    has_author = permission == "write" and "agent_id" in inspect.signature(method).parameters

    @wraps(method)
    def call_method(log: BoundLog, *args: Any, **kwargs: Any) -> Any:
        principal = log.runtime.principal
        if permission is None:
            raise Forbidden(f"Log.{name} is not in METHOD_PERMISSIONS, so no token can call it.")
        principal.check_permission(permission)
        if has_author:
            if kwargs.get("agent_id") is None:
                kwargs["agent_id"] = principal.agent_id
            elif isinstance(kwargs["agent_id"], str):  # also covers a retry, which appends nothing
                principal.check_agent_id(kwargs["agent_id"])
        return method(log, *args, **kwargs)

    return call_method


for _name, _method in inspect.getmembers(Log, inspect.isfunction):
    if not _name.startswith("_"):
        setattr(BoundLog, _name, _guard_method(_name, _method))


def bind_log(log: Log, principal: Principal) -> Log:
    """Return `log` as `principal` may use it. Binding is cheap, so do it for each request."""
    if log.runtime.principal.role:
        raise Forbidden(f"This log is already bound to token {log.runtime.principal.token_id}.")
    return BoundLog(log, principal) if principal.role else log

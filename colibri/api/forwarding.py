"""Choosing between a store and a server, and running a function locally or on that server."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

from colibri.core.errors import Forbidden
from colibri.store.files import FilePath
from colibri.store.location import find_server_url as find_server_url

F = TypeVar("F", bound=Callable[..., Any])


def make_store_required_error(operation: str) -> Forbidden:
    return Forbidden(
        f"{operation} needs the store itself, but COLIBRI_URL or the given address names a server. "
        "Run it on the server's machine, or name a store with --db or COLIBRI_DB."
    )


def require_store(db: FilePath | None, operation: str) -> None:
    """Raise Forbidden if `db` resolves to a server."""
    if find_server_url(db):
        raise make_store_required_error(operation)


def forward_if_remote(function: F) -> F:
    """Run `function(log, ...)` on the server if `log` is remote. It must be in REMOTE_METHODS."""

    @wraps(function)
    def call_function(log: Any, *args: Any, **kwargs: Any) -> Any:
        if call_remote := getattr(log, "_call_remote", None):
            return call_remote(function.__name__, args, kwargs)
        return function(log, *args, **kwargs)

    return cast(F, call_function)

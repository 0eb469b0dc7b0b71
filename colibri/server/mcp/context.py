"""The principal of an MCP request."""

from typing import Any

import mcp_types as types
from mcp.server.context import ServerRequestContext
from mcp.shared.exceptions import MCPError

from colibri.api.access import bind_log
from colibri.api.log import Log
from colibri.api.results import Principal
from colibri.core.errors import Forbidden

Context = ServerRequestContext[Any, Any]

PRINCIPAL_KEY = "colibri.principal"
"""The key of the authenticated Principal in an HTTP request's ASGI scope."""


def get_principal(context: Context) -> Principal:
    request = context.request  # None on stdio
    principal: Principal = Principal() if request is None else request.scope[PRINCIPAL_KEY]
    return principal


def bind_context(log: Log, context: Context) -> Log:
    """Return `log` bound to the request's principal, or raise MCPError if that cannot read."""
    principal = get_principal(context)
    try:
        principal.check_permission("read")
    except Forbidden as error:
        raise MCPError(types.INVALID_REQUEST, str(error), {"code": error.code}) from None
    return bind_log(log, principal)

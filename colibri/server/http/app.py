"""The Starlette application: its routes, middleware and error responses."""

import logging
import time
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from colibri.api.access import bind_log
from colibri.api.capture import receive_events
from colibri.api.otlp import OtlpReceiver
from colibri.api.tokens import Authenticator
from colibri.core.errors import ColibriError, InvalidParams, NotFound
from colibri.server.http.api_endpoint import ApiEndpoint
from colibri.server.http.mcp_endpoint import McpEndpoint
from colibri.server.http.middleware import (
    AuthMiddleware,
    HostOriginMiddleware,
    HttpError,
    make_json_response,
    read_json_body,
)
from colibri.server.http.otlp import LOGS_PATH, TRACES_PATH, OtlpEndpoint, make_error_response
from colibri.server.http.team_viewer import TeamViewer
from colibri.server.mcp.context import PRINCIPAL_KEY
from colibri.server.mcp.registry import ToolRegistry, make_envelope

if TYPE_CHECKING:
    from colibri.server.http.metrics import Metrics

_STATUS_BY_ERROR_CODE = {
    "INVALID_PARAMS": 400,
    "ERR_FORBIDDEN": 403,
    "ERR_NOT_FOUND": 404,
    "ERR_STORAGE": 500,
    "ERR_BUSY": 503,
}
_DEFAULT_ERROR_STATUS = 409
_HEALTH_CACHE_SECONDS = 1.0

logger = logging.getLogger("colibri.server")


def build_app(
    registry: ToolRegistry,
    mcp_endpoint: McpEndpoint,
    authenticator: Authenticator,
    *,
    hosts: Iterable[str],
    origins: Iterable[str],
    client_timeout: float,
    metrics: "Metrics | None",
    viewer: TeamViewer,
    api_endpoint: ApiEndpoint,
) -> Starlette:
    endpoints = _Endpoints(registry, client_timeout, metrics)
    receiver = OtlpReceiver(registry.log, metrics.on_otlp_items if metrics else None)
    otlp = OtlpEndpoint(receiver, client_timeout)

    def protect_endpoint(path: str, endpoint: Callable[..., Any], *methods: str) -> list[Route]:
        """Route `path`, with or without a trailing slash, checking the token before the method."""
        route = Route(path, endpoint)
        route.methods = set(methods)  # the constructor would add HEAD
        protected = AuthMiddleware(route.handle, authenticator)
        return [Route(path, protected), Route(f"{path}/", protected)]

    app = Starlette(
        routes=[
            *protect_endpoint("/mcp", mcp_endpoint, "POST", "GET", "DELETE"),
            *protect_endpoint("/capture", endpoints.capture_events, "POST"),
            *protect_endpoint(TRACES_PATH, otlp.receive_export, "POST"),
            *protect_endpoint(LOGS_PATH, otlp.receive_export, "POST"),
            *protect_endpoint("/api/{name}", api_endpoint, "POST"),
            *protect_endpoint("/metrics", endpoints.get_metrics, "GET"),
            Route("/healthz", endpoints.get_health),
            Route("/healthz/", endpoints.get_health),
            *viewer.list_routes(),
        ],
        middleware=[Middleware(HostOriginMiddleware, hosts, origins)],
        exception_handlers=dict.fromkeys(
            (HttpError, ColibriError, ClientDisconnect, 404, 405), _make_error_response
        ),
    )
    app.router.redirect_slashes = False
    return app


class _Endpoints:
    def __init__(
        self, registry: ToolRegistry, client_timeout: float, metrics: "Metrics | None"
    ) -> None:
        self._log, self._client_timeout = registry.log, client_timeout
        self._health_status, self._health_checked_at = "ok", -_HEALTH_CACHE_SECONDS
        self._metrics = metrics

    async def capture_events(self, request: Request) -> Response:
        body = await read_json_body(request.scope, request.receive, self._client_timeout)
        result = await receive_events(bind_log(self._log, request.scope[PRINCIPAL_KEY]), body)
        return make_json_response(make_envelope(result))

    async def get_metrics(self, request: Request) -> Response:
        (principal := request.scope[PRINCIPAL_KEY]).check_permission("metrics")
        if self._metrics is None:
            raise HttpError(501, NotFound("Metrics require `pip install colibri-trail[metrics]`."))
        include_sessions = principal.has_permission("read_all")
        text = await self._metrics.render_text(include_sessions=include_sessions)
        return Response(text, media_type=self._metrics.content_type)

    async def get_health(self, request: Request) -> Response:
        """Return only the status, cached for a second, because this route is unauthenticated."""
        if time.monotonic() - self._health_checked_at >= _HEALTH_CACHE_SECONDS:
            self._health_checked_at = time.monotonic()
            try:
                self._health_status = (await self._log.health()).status
            except ColibriError as error:
                logger.info("The health check failed. %s", error)
                self._health_status = "unavailable"
        status = 503 if self._health_status == "unavailable" else 200
        return make_json_response({"status": self._health_status}, status)


async def _make_error_response(request: Request, exception: Exception) -> Response:
    error: ColibriError
    match exception:
        case HttpError():
            return make_error_response(request, exception)
        case HTTPException(status_code=405, headers={"Allow": methods}):
            methods = ", ".join(sorted(methods.split(", ")))
            error = InvalidParams(f"Method {request.method} is not allowed; use {methods}.")
            return make_error_response(request, HttpError(405, error, {"Allow": methods}))
        case HTTPException():
            paths = dict.fromkeys(route.path.rstrip("/") or "/" for route in request.app.routes)
            error = NotFound(f"Unknown path; the paths are {', '.join(paths)}.")
        case ColibriError():
            error = exception
        case _:
            logger.debug("The client disconnected during its request.")
            return Response(status_code=400)
    status = _STATUS_BY_ERROR_CODE.get(error.code, _DEFAULT_ERROR_STATUS)
    return make_error_response(request, HttpError(status, error))

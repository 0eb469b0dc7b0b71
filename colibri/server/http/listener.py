"""The entry point of the HTTP server: address and TLS validation, uvicorn, and client timeouts."""

import asyncio
import ipaddress
import logging
import signal
import socket
import sys
import time
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import msgspec
import uvicorn
from starlette.types import ASGIApp

from colibri.api.tokens import Authenticator
from colibri.core.errors import InvalidParams
from colibri.server.http.api_endpoint import ApiEndpoint
from colibri.server.http.app import build_app
from colibri.server.http.certificate import ServerCertificate
from colibri.server.http.mcp_endpoint import McpEndpoint
from colibri.server.http.middleware import split_authority
from colibri.server.http.team_viewer import TeamViewer
from colibri.server.lifecycle import (
    ServerSettings,
    install_signal_handler,
    install_signal_handlers,
    open_registry,
)
from colibri.server.mcp.registry import ToolRegistry

if TYPE_CHECKING:
    from colibri.server.http.metrics import Metrics

_POLL_INTERVAL_SECONDS = 0.25
_SHUTDOWN_TIMEOUT_SECONDS = 3

logger = logging.getLogger("colibri.server")


class HttpSettings(msgspec.Struct, frozen=True, kw_only=True):
    address: str
    tls_cert: str | None = None
    tls_key: str | None = None
    behind_proxy: bool = False
    hosts: tuple[str, ...] = ()
    origins: tuple[str, ...] = ()
    client_timeout: int = 30


async def serve_http(
    settings: ServerSettings, http: HttpSettings, on_listening: Callable[[str], None]
) -> None:
    """Serve until SIGINT or SIGTERM. Validate `http` and bind before the store is opened."""
    host, port = parse_address(http.address, "--http")
    hosts = [host, socket.gethostname().lower(), *map(_parse_host_name, http.hosts)]
    certificate = ServerCertificate(http.tls_cert, http.tls_key) if http.tls_cert else None
    if sys.platform != "win32":
        install_signal_handler(signal.SIGHUP, partial(_reload_certificate, certificate))
    with _bind_socket(host, port, http) as listener:
        async with open_registry(settings) as registry:
            authenticator = Authenticator(registry.log)
            if not await authenticator.has_active_token():
                logger.warning("No token exists yet; run `colibri token create AGENT`.")
            timeout = http.client_timeout
            mcp_endpoint = McpEndpoint(registry, timeout)
            viewer = TeamViewer(
                registry.log,
                authenticator,
                lambda: server.should_exit,
                is_secure=bool(http.tls_cert or http.behind_proxy),
                client_timeout=timeout,
            )
            app = build_app(
                registry,
                mcp_endpoint,
                authenticator,
                hosts=hosts,
                origins=http.origins,
                client_timeout=timeout,
                viewer=viewer,
                api_endpoint=ApiEndpoint(registry.log, lambda: server.should_exit, timeout),
                metrics=_create_metrics(registry, settings, certificate),
            )
            server: uvicorn.Server = uvicorn.Server(_make_uvicorn_config(app, http, certificate))
            install_signal_handlers(lambda: setattr(server, "should_exit", True))
            async with mcp_endpoint.session_manager.run():
                scheme = "https" if http.tls_cert else "http"
                url_host = f"[{host}]" if ":" in host else host
                on_listening(f"{scheme}://{url_host}:{listener.getsockname()[1]}/mcp")
                monitor = _monitor_connections(server, mcp_endpoint, timeout)
                poller = authenticator.poll_tokens(_POLL_INTERVAL_SECONDS)
                tasks = [asyncio.create_task(monitor), asyncio.create_task(poller)]
                try:
                    await server.serve([listener])
                finally:
                    for task in tasks:
                        task.cancel()
                    await viewer.stop_verifications()


def parse_address(address: str, option: str) -> tuple[str, int]:
    port_text = address.removeprefix(":")
    authority = f"127.0.0.1:{port_text}" if port_text.isdecimal() else address
    host, port = split_authority(authority) or ("", None)
    if port is None or port > 65535:
        raise InvalidParams(
            f"{option} takes HOST:PORT, such as 127.0.0.1:8750; got {address!r:.80}."
        )
    return host, port


def _parse_host_name(text: str) -> str:
    if authority := split_authority(text):
        return authority[0]
    raise InvalidParams(f"--allow-host takes a name, such as trail.example.com; got {text!r:.80}.")


def _reload_certificate(certificate: ServerCertificate | None) -> None:
    if certificate:
        certificate.reload_files()
    else:
        logger.info("SIGHUP has no effect without --tls-cert.")


def _create_metrics(
    registry: ToolRegistry, settings: ServerSettings, certificate: ServerCertificate | None
) -> "Metrics | None":
    if not find_spec("prometheus_client"):
        return None
    from colibri.server.http.metrics import Metrics

    return Metrics(registry, settings.verification, certificate)


def _bind_socket(host: str, port: int, http: HttpSettings) -> socket.socket:
    try:
        candidates = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, *_, address = min(candidates, key=lambda info: info[0] != socket.AF_INET)
        if not (ipaddress.ip_address(address[0]).is_loopback or http.tls_cert or http.behind_proxy):
            raise InvalidParams(
                f"Tokens would reach {host} unencrypted; pass --tls-cert and --tls-key, or "
                "--behind-proxy if a reverse proxy terminates TLS."
            )
        listener = socket.create_server(address, family=family)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return listener
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise InvalidParams(f"Cannot listen on {http.address}: {reason}.") from None


def _make_uvicorn_config(
    app: ASGIApp, http: HttpSettings, certificate: ServerCertificate | None
) -> uvicorn.Config:
    config = uvicorn.Config(
        app,
        interface="asgi3",
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=http.client_timeout + 1,
        timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_SECONDS,
    )
    config.load()
    config.ssl = certificate.listener_context if certificate else None
    return config


async def _monitor_connections(
    server: uvicorn.Server, mcp_endpoint: McpEndpoint, timeout: float
) -> None:
    """Cancel open requests at shutdown, and abort connections stalled for `timeout` seconds.

    uvicorn has no timeout for a client that stops reading or never completes its headers.
    """
    stalled: dict[Any, tuple[object, float]] = {}
    while True:
        await asyncio.sleep(_POLL_INTERVAL_SECONDS)
        if server.should_exit:
            mcp_endpoint.cancel_requests()
        now, previous, stalled = time.monotonic(), stalled, {}
        for connection in list(server.server_state.connections):
            cycle = getattr(connection, "cycle", None)
            unsent_bytes = connection.transport.get_write_buffer_size()
            if unsent_bytes or cycle is None or cycle.response_complete:
                # A stream writes until its buffer is full, so a stall reaches a constant state.
                state = (cycle, unsent_bytes)
                previous_state, since = previous.get(connection, (None, now))
                stalled[connection] = (state, since if state == previous_state else now)
                if now - stalled[connection][1] >= timeout:
                    connection.transport.abort()

"""The viewer's loopback HTTP server, with its access token and security headers."""

import asyncio
import os
import re
import secrets
import socket
import webbrowser
from collections.abc import Callable
from hmac import compare_digest
from threading import Thread
from typing import Unpack

import uvicorn
from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import PlainTextResponse, RedirectResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from colibri.api.browsing import LogBrowser
from colibri.api.log import open_log
from colibri.api.results import BundleReport, WitnessOptions
from colibri.core.errors import InvalidParams
from colibri.viewer.app import Viewer, create_invalid_bundle_app
from colibri.viewer.rendering import compile_templates

_HOST = "127.0.0.1"
_LOOPBACK_HOST = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:[0-9]+)?", re.IGNORECASE)
SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; style-src 'self'; script-src 'self'; "
    "img-src 'self'; connect-src 'self'; form-action 'self'; base-uri 'none'; "
    "frame-ancestors 'none'",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cache-Control": "no-store",
}


class AuthMiddleware:
    """Serves `app` under `/<token>/`, only to requests whose Host header is a loopback host.

    The token is in the path because browsers send a cookie to every port of a host. The Host
    header may name any port, so that the viewer works through an SSH tunnel.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app, self.token = app, secrets.token_urlsafe(24)
        self._launch_token: str | None = None

    def create_launch_token(self) -> str:
        """Return a single-use redirect token for a command line, which other accounts can read."""
        self._launch_token = secrets.token_urlsafe(24)
        return self._launch_token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(SECURITY_HEADERS)
            await send(message)

        token, slash, _ = scope["path"][1:].partition("/")
        app = self._app
        if not _LOOPBACK_HOST.fullmatch(Headers(scope=scope).get("host", "")):
            app = PlainTextResponse("The Host header must be 127.0.0.1, [::1] or localhost.", 421)
        elif self._launch_token and compare_digest(token.encode(), self._launch_token.encode()):
            app, self._launch_token = RedirectResponse(f"/{self.token}/"), None
        elif not compare_digest(token.encode(), self.token.encode()):
            app = PlainTextResponse(
                "Invalid access token. Open the full URL that `colibri view` printed; the token "
                "changes at each start.",
                403,
            )
        elif not slash:
            app = RedirectResponse(f"/{token}/")
        await app({**scope, "root_path": f"/{self.token}"}, receive, send_with_headers)


async def serve_viewer(
    db: str | os.PathLike[str] | None,
    *,
    port: int = 0,
    announce: Callable[[str], object] = print,
    browser: bool = False,
    checkpoint: str | None = None,
    key: str | None = None,
    allow_offline_archives: bool = False,
    **options: Unpack[WitnessOptions],
) -> None:
    """Serve the store `db` read-only until a signal arrives. `port=0` selects a free port.

    `announce` is called with the URL, including a new token, once the socket accepts connections.
    """
    async with open_log(db, read_only=True) as log:
        log_browser = LogBrowser(
            log,
            checkpoint=checkpoint,
            key=key,
            allow_offline_archives=allow_offline_archives,
            **options,
        )
        await serve_browser(log_browser, port=port, announce=announce, browser=browser)


async def serve_browser(
    log_browser: LogBrowser, *, port: int, announce: Callable[[str], object], browser: bool
) -> None:
    """Serve the pages of a store or of a valid bundle until a signal arrives."""
    await asyncio.to_thread(compile_templates, log_browser.location)
    viewer = Viewer(log_browser, lambda: server.should_exit)
    server: _LoopbackServer = _LoopbackServer(viewer.app)
    viewer.verification.start_verification()
    try:
        await server.serve_on_port(port, announce, browser)
    finally:
        await viewer.verification.stop_verification()


async def serve_invalid_bundle(
    path: str, report: BundleReport, *, port: int, announce: Callable[[str], object], browser: bool
) -> None:
    server = _LoopbackServer(create_invalid_bundle_app(path, report))
    await server.serve_on_port(port, announce, browser)


class _LoopbackServer(uvicorn.Server):
    """Serves `app` under a new random token."""

    def __init__(self, app: ASGIApp) -> None:
        self._authentication = AuthMiddleware(app)
        config = uvicorn.Config(
            self._authentication,
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_graceful_shutdown=2,
        )
        super().__init__(config)

    async def serve_on_port(
        self, port: int, announce: Callable[[str], object], opens_browser: bool
    ) -> None:
        with _create_listener(port) as listener:
            origin = f"http://{_HOST}:{listener.getsockname()[1]}"
            announce(f"{origin}/{self._authentication.token}/")
            if opens_browser:
                url = f"{origin}/{self._authentication.create_launch_token()}/"
                Thread(target=webbrowser.open, args=[url], daemon=True).start()
            await self.serve([listener])


def _create_listener(port: int) -> socket.socket:
    try:
        listener = socket.create_server((_HOST, port))
    except OSError as error:
        raise InvalidParams(
            f"Cannot listen on port {port}: {os.strerror(error.errno or 0)}; pass another --port, "
            "or omit it to use a free port."
        ) from None
    # Accepted sockets inherit TCP_NODELAY. Without it, a small response body is delayed by 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener

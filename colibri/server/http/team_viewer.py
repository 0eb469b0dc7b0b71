"""`/viewer/`: the viewer with a sign-in, over the log bound to the token's role.

HostOriginMiddleware rejects a POST from another origin, which protects every form against CSRF.
"""

import logging
from collections.abc import Callable
from typing import TYPE_CHECKING
from urllib.parse import parse_qs

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import BaseRoute, Mount, Route
from starlette.types import Message, Receive, Scope, Send

from colibri.api.access import bind_log
from colibri.api.log import Log
from colibri.api.results import Principal
from colibri.api.serving import get_integrity_monitor, get_store_name
from colibri.api.tokens import Authenticator
from colibri.core.errors import Forbidden
from colibri.server.http.middleware import (
    AuthMiddleware,
    InvalidToken,
    authenticate_secret,
    get_bearer_token,
    get_headers,
    read_body,
)
from colibri.server.http.sign_in import SignIns, render_sign_in_page, sanitize_link
from colibri.server.mcp.context import PRINCIPAL_KEY

if TYPE_CHECKING:
    from colibri.api.browsing import VerificationHistory
    from colibri.viewer.app import Viewer

_MAX_FORM_BYTES = 16 << 10
_PUBLIC_ASSETS = {"style.css": "text/css", "icon.svg": "image/svg+xml"}

logger = logging.getLogger("colibri.server")


class TeamViewer:
    """An ASGI application. The viewer is imported at its first request, to start servers faster."""

    def __init__(
        self,
        log: Log,
        authenticator: Authenticator,
        is_closing: Callable[[], bool],
        *,
        is_secure: bool,
        client_timeout: float,
    ) -> None:
        self._log, self._authenticator, self._is_closing = log, authenticator, is_closing
        self._client_timeout = client_timeout
        self._sign_ins = SignIns(get_store_name(log), is_secure=is_secure)
        self._authenticated_app = AuthMiddleware(self._serve_page, authenticator, self._get_secret)
        self._viewers: dict[str | None, Viewer] = {}
        """One viewer per restricted agent, and one shared by principals with full read access."""
        self._failure_counts: dict[str | None, int] = {}

    def list_routes(self) -> list[BaseRoute]:
        """Redirects are relative, so that they also work below a reverse proxy's prefix."""
        redirect = RedirectResponse("viewer/")
        return [
            Route("/", redirect, methods=["GET"]),
            Route("/viewer", redirect, methods=["GET"]),
            Mount("/viewer", self),
        ]

    async def stop_verifications(self) -> None:
        for viewer in list(self._viewers.values()):
            await viewer.verification.stop_verification()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        from colibri.viewer.rendering import read_asset
        from colibri.viewer.server import SECURITY_HEADERS

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                # With `no-referrer`, a browser would post forms with `Origin: null`.
                headers = SECURITY_HEADERS | {"Referrer-Policy": "same-origin"}
                MutableHeaders(scope=message).update(headers)
            await send(message)

        request, page = Request(scope), scope["path"].removeprefix(scope["root_path"])[1:]
        if "/" in page:  # every link is relative
            response: Response = RedirectResponse("../" * page.count("/"))
        elif page in _PUBLIC_ASSETS:
            response = Response(read_asset(page), media_type=_PUBLIC_ASSETS[page])
        elif page in ("sign-in", "sign-out") and request.method != "POST":
            response = render_sign_in_page(200, "")
        elif page == "sign-in":
            response = await self._sign_in(request, receive)
        elif page == "sign-out":
            self._sign_ins.remove_sign_in(request, response := RedirectResponse("./", 303))
        else:
            query = scope["query_string"].decode("latin-1")
            link = "" if request.method != "GET" else f"{page}?{query}" if query else page
            try:
                return await self._authenticated_app(scope, receive, send_with_headers)
            except InvalidToken:
                response = render_sign_in_page(401, link)
            except Forbidden as error:
                response = render_sign_in_page(403, link, str(error))
        return await response(scope, receive, send_with_headers)

    def _get_secret(self, scope: Scope) -> str:
        # A reverse proxy may add an Authorization header of its own.
        has_bearer = get_headers(scope).get("authorization", "").lower().startswith("bearer ")
        secret = self._sign_ins.find_secret(Request(scope))
        return secret or (get_bearer_token(scope) if has_bearer else "")

    async def _sign_in(self, request: Request, receive: Receive) -> Response:
        message = f"The form exceeds {_MAX_FORM_BYTES:,} bytes."
        body = await read_body(
            request.scope, receive, self._client_timeout, _MAX_FORM_BYTES, message
        )
        fields = parse_qs(body.decode("latin-1"))
        secret, link = (fields.get(name, [""])[0].strip() for name in ("token", "next"))
        if not (principal := await authenticate_secret(self._authenticator, secret)):
            return render_sign_in_page(401, link, "That token is unknown, expired or revoked.")
        try:
            principal.check_permission("read")
        except Forbidden as error:
            return render_sign_in_page(403, link, str(error))
        logger.info("Token %s signed in to the viewer.", principal.token_id)
        response = RedirectResponse(f"./{sanitize_link(link)}", 303)
        self._sign_ins.add_sign_in(request, response, secret)
        return response

    async def _serve_page(self, scope: Scope, receive: Receive, send: Send) -> None:
        principal: Principal = scope[PRINCIPAL_KEY]
        principal.check_permission("read")
        await self._get_viewer(principal).app({**scope, "user": principal}, receive, send)

    def _get_viewer(self, principal: Principal) -> "Viewer":
        """Verify at the first request, and whenever another of the server's checks has failed."""
        from colibri.api.browsing import LogBrowser
        from colibri.viewer.app import Viewer

        owner, failure_count = principal.owner, get_integrity_monitor(self._log).failure_count
        if owner not in self._viewers:
            viewer = Viewer(LogBrowser(bind_log(self._log, principal)), self._is_closing)
            if owner and not failure_count and (shared := self._find_shareable_history()):
                viewer.verification.history, self._failure_counts[owner] = shared, failure_count
            self._viewers[owner] = viewer
        verification = self._viewers[owner].verification
        history = verification.history
        is_broken = history.last and not history.last.report.valid
        if self._failure_counts.get(owner) != failure_count and not (is_broken or history.progress):
            self._failure_counts[owner] = failure_count
            verification.start_verification()
        return self._viewers[owner]

    def _find_shareable_history(self) -> "VerificationHistory | None":
        """Return the latest passed verification that an agent may see, to save repeating it.

        A valid report is the same for every role, except for the reasons in its notices.
        """
        from colibri.api.browsing import VerificationHistory

        results = [
            last
            for owner, viewer in self._viewers.items()
            if (last := viewer.verification.history.last)
            and last.report.valid
            and (owner or not last.report.notices)
        ]
        if not results:
            return None
        return VerificationHistory(last=max(results, key=lambda result: result.timestamp))

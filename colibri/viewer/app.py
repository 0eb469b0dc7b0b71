"""The viewer's Starlette application: its routes, downloads and error pages."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from functools import partial

import msgspec
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response, StreamingResponse
from starlette.routing import Route

from colibri.api.browsing import (
    LogBrowser,
    StoreLocation,
    Subject,
    VerificationStatus,
    attach_findings,
)
from colibri.api.results import BundleReport
from colibri.core.errors import ColibriError, DamagedStore, InvalidParams, NotAnchored, NotFound
from colibri.core.findings import make_corruption_finding
from colibri.viewer.live import SharedVerification, StatisticsCache
from colibri.viewer.pages import PAGE_LOADERS, Context, parse_seq
from colibri.viewer.rendering import make_link, read_asset, render_template
from colibri.viewer.report import make_file_stem, render_report

logger = logging.getLogger("colibri.viewer")

_POLL_SECONDS = 0.2
_MEDIA_TYPES = {
    "style.css": "text/css",
    "viewer.js": "text/javascript",
    "icon.svg": "image/svg+xml",
}
_STATUS_CODES: dict[type, int] = {InvalidParams: 400, NotFound: 404, NotAnchored: 409}


class Viewer:
    """The application over `browser`. Event streams end once `is_closing` returns True."""

    def __init__(self, browser: LogBrowser, is_closing: Callable[[], bool]) -> None:
        self._browser, self._is_closing = browser, is_closing
        self._change_count = 0
        self.verification = SharedVerification(browser, self._count_change)
        self._statistics = StatisticsCache(browser, self._count_change)
        self.app = Starlette(
            routes=[
                *(
                    Route(
                        "/" if name == "overview" else f"/{name}", partial(self._serve_page, name)
                    )
                    for name in PAGE_LOADERS
                ),
                *_create_asset_routes(),
                Route("/locate", self._redirect_to_event),
                Route("/proof", self._download_proof),
                Route("/content", self._download_content),
                Route("/report", self._download_report),
                Route("/changes", self._stream_changes),
                Route("/verify", self._start_verification, methods=["POST"]),
            ],
            exception_handlers={ColibriError: self._handle_error, 404: self._handle_error},
        )

    async def _serve_page(self, name: str, request: Request) -> Response:
        revision = await self._get_revision()
        context = await PAGE_LOADERS[name](self._browser, request.query_params)
        if name == "overview":
            statistics, background_task = await self._statistics.get_statistics()
            context |= {**statistics, "background_task": background_task}
        return await self._render_page(request, name, context, revision)

    async def _render_page(
        self, request: Request, name: str, context: Context, revision: str, status_code: int = 200
    ) -> Response:
        """Read the verification status after the page's records, so that it covers all of them."""
        self.verification.add_findings(context.get("findings", ()))
        browser = self._browser
        context = {"live_url": None, **context, "page": name, "revision": revision}
        context.update(
            store=browser.store_name, bundle=browser.bundle, user=request.scope.get("user")
        )

        def render_html(status: VerificationStatus) -> str:
            attach_findings(context.get("events", ()), status.findings)
            return render_template(browser.location, name, **context, verification=status)

        html = await self._browser.render_with_status(self.verification.history, render_html)
        return HTMLResponse(html, status_code, background=context.get("background_task"))

    async def _handle_error(self, request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            if redirect := _redirect_nested_path(request):
                return redirect
            error = NotFound("The viewer has no page at this URL.")
        status_code = _STATUS_CODES.get(type(error), 500)
        context: Context = {"message": str(error), "status_code": status_code, "findings": []}
        if isinstance(error, DamagedStore):
            context["findings"] = [make_corruption_finding("what this page reads", error)]
        return await self._render_page(
            request, "error", context, await self._get_revision(), status_code
        )

    def _count_change(self) -> None:
        self._change_count += 1

    async def _get_revision(self) -> str:
        """Return a token that changes whenever any page might have changed."""
        change_count = self._change_count
        try:
            return f"{change_count}-{await self._browser.get_revision()}"
        except ColibriError as error:
            logger.debug("Cannot read the store's revision: %s", error)
            return f"{change_count}-0"

    async def _stream_changes(self, request: Request) -> Response:
        async def generate_events() -> AsyncIterator[str]:
            previous = None
            while not self._is_closing():
                if (revision := await self._get_revision()) != previous:
                    previous = revision
                    yield f"data: {revision}\n\n"
                await asyncio.sleep(_POLL_SECONDS)

        return StreamingResponse(generate_events(), media_type="text/event-stream")

    async def _start_verification(self, request: Request) -> Response:
        self.verification.start_verification()
        return RedirectResponse("verification", 303)

    async def _redirect_to_event(self, request: Request) -> Response:
        """Redirect to the event's row in its timeline or, if it has none, to the event's page."""
        seq = parse_seq(request.query_params)
        if subject := await self._browser.find_event_subject(seq):
            return RedirectResponse(f"{make_link(subject.kind, id=subject.id, at=seq)}#e{seq}")
        return RedirectResponse(make_link("event", seq=seq))

    async def _download_proof(self, request: Request) -> Response:
        seq = parse_seq(request.query_params)
        body = msgspec.json.encode(await self._browser.prove_event(seq)) + b"\n"
        return Response(body, 200, _make_download_headers(f"proof-{seq}.json"), "application/json")

    async def _download_content(self, request: Request) -> Response:
        seq = parse_seq(request.query_params)
        (event,) = await self._browser.get_events([seq], include_altered=True)
        if event.body is None:
            raise NotFound(f"Event {seq} has no content to download.")
        file_name = f"content-{seq}{'-altered' if event.finding else ''}.txt"
        return Response(event.body, 200, _make_download_headers(file_name), "text/plain")

    async def _download_report(self, request: Request) -> Response:
        kind = "task" if "task" in request.query_params else "session"
        subject = Subject(kind, request.query_params.get(kind, ""))
        chunks = await self._browser.open_report(
            subject, partial(render_report, self._browser.location)
        )
        headers = _make_download_headers(f"{make_file_stem(subject)}.html")
        return StreamingResponse(chunks, 200, headers, "text/html")


def create_invalid_bundle_app(path: str, report: BundleReport) -> Starlette:
    """Return an application whose every page lists the findings, and shows no record."""
    html = render_template(StoreLocation(), "invalid_bundle", store=path, report=report)

    async def serve_findings(request: Request) -> Response:
        return _redirect_nested_path(request) or HTMLResponse(html)

    return Starlette(routes=[*_create_asset_routes(), Route("/{path:path}", serve_findings)])


def _redirect_nested_path(request: Request) -> Response | None:
    """Redirect a path below a directory to the overview, since every link is relative."""
    if "/" in request.url.path.removeprefix(request.scope["root_path"])[1:]:
        return RedirectResponse(f"{request.scope['root_path']}/")
    return None


def _create_asset_routes() -> list[Route]:
    return [Route(f"/{name}", partial(_serve_asset, name)) for name in _MEDIA_TYPES]


async def _serve_asset(name: str, request: Request) -> Response:
    return Response(await asyncio.to_thread(read_asset, name), media_type=_MEDIA_TYPES[name])


def _make_download_headers(file_name: str) -> dict[str, str]:
    return {"Content-Disposition": f'attachment; filename="{file_name}"'}

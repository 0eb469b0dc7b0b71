"""Deliver captured events to a team server over HTTP."""

import http.client
from urllib.parse import SplitResult, urlsplit

import msgspec

from colibri.append.captured import CapturedEvent, CaptureResult
from colibri.core.canonical import hash_content
from colibri.core.errors import Forbidden, InvalidParams, StorageError
from colibri.core.limits import MAX_REQUEST_BYTES
from colibri.ingest.events import CaptureRequest, CaptureResponse

_REQUEST_TIMEOUT_SECONDS = 2.0
_MAX_RESPONSE_BYTES = 4 << 20
_STATUS_TOO_LARGE = 413


class _ErrorBody(msgspec.Struct):
    message: str


class _ResponseBody(msgspec.Struct):
    data: CaptureResponse | None = None
    error: _ErrorBody | None = None


def parse_server_url(url: str) -> SplitResult:
    """Return the server's base URL, without `/mcp`. Require https unless the host is loopback."""
    try:
        parts = urlsplit(url.strip())
        host, _ = parts.hostname, parts.port
    except ValueError:
        host = None
    if not host or parts.scheme not in ("http", "https") or "@" in parts.netloc:
        raise InvalidParams("COLIBRI_URL must be a URL such as https://host:8443.")
    if parts.scheme == "http" and not _is_loopback(host):
        raise InvalidParams(
            f"COLIBRI_URL must use https, or the token would be sent to {host} in plaintext."
        )
    return parts._replace(path=parts.path.rstrip("/").removesuffix("/mcp"), query="", fragment="")


def make_request_headers(token: str) -> dict[str, str]:
    if not ((token := token.strip()) and token.isascii() and token.isprintable()):
        raise InvalidParams("COLIBRI_TOKEN must contain a token from `colibri token create`.")
    return {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}


def _is_loopback(host: str) -> bool:
    from ipaddress import ip_address

    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _get_sub_identity(event: CapturedEvent) -> str | None:
    """Return the name that the server appends to the token's, if the caller chose one.

    Hooks and imports of one conversation must share an `agent_id`, so they use the token's.
    """
    is_named = event.source in ("python", "proxy") and event.agent_id != event.source
    return event.agent_id if is_named else None


class RemoteSink:
    """A sink that reuses one HTTP connection between batches and follows no redirects."""

    def __init__(self, url: str, token: str, timeout: float = _REQUEST_TIMEOUT_SECONDS) -> None:
        self._url, self._token, self._timeout = url, token.strip(), timeout
        self.name = hash_content(ascii((url, self._token)))[:16]
        self.is_signing_stopped = False
        self._connection: http.client.HTTPConnection | None = None

    def send_events(self, events: list[CapturedEvent]) -> list[CaptureResult]:
        address = parse_server_url(self._url)
        named_events = [msgspec.structs.replace(e, agent_id=_get_sub_identity(e)) for e in events]
        body, status = msgspec.json.encode(CaptureRequest(named_events)), _STATUS_TOO_LARGE
        if len(body) <= MAX_REQUEST_BYTES:
            status, body = self._post_batch(address, body)
        if status == _STATUS_TOO_LARGE and events:
            if len(events) == 1:  # reject it, so that it does not block later events
                reason = f"The event exceeds the request size limit of {address.geturl()}."
                return [CaptureResult(rejection_reason=reason)]
            return [result for event in events for result in self.send_events([event])]
        try:
            response = msgspec.json.decode(body, type=_ResponseBody)
        except (msgspec.DecodeError, UnicodeError):
            response = _ResponseBody()
        if (
            status == http.client.OK
            and response.data
            and len(response.data.outcomes) == len(events)
        ):
            self.is_signing_stopped = response.data.is_signing_stopped
            return response.data.outcomes
        remedy = "Check COLIBRI_TOKEN." if status in (401, 403) else "Check COLIBRI_URL."
        reason = response.error.message[:500] if response.error else remedy
        error_type = Forbidden if status in (401, 403) else StorageError
        raise error_type(f"{address.geturl()} recorded no events (HTTP {status}). {reason}")

    def _post_batch(self, address: SplitResult, body: bytes) -> tuple[int, bytes]:
        headers = make_request_headers(self._token)
        is_https, is_reused = address.scheme == "https", self._connection is not None
        connection_type = http.client.HTTPSConnection if is_https else http.client.HTTPConnection
        try:
            connection = self._connection = self._connection or connection_type(
                address.netloc, timeout=self._timeout
            )
            connection.request("POST", f"{address.path}/capture", body, headers)
            with connection.getresponse() as response:
                return response.status, response.read(_MAX_RESPONSE_BYTES)
        except (OSError, ValueError, http.client.HTTPException) as error:
            self.close()
            if is_reused and not isinstance(error, TimeoutError):  # the server closed it while idle
                return self._post_batch(address, body)
            raise StorageError(
                f"Cannot reach {address.geturl()} ({error}); check COLIBRI_URL and the server."
            ) from error

    def run_maintenance(self) -> bool:
        """Return False: the server signs its own log."""
        return False

    def close(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = None

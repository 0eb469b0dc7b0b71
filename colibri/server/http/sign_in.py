"""Browser sign-ins: the form, and the cookie that then represents the token."""

import re
import secrets
import time
import zlib
from html import escape
from typing import NamedTuple

from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

_LIFETIME_SECONDS = 12 * 3600
_MAX_SIGN_INS_PER_TOKEN = 64
_RELATIVE_LINK = re.compile(r"[a-z-]*(\?[!-~]*)?")

_PAGE = """<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Sign in · Colibri</title>
<link rel="icon" href="icon.svg">
<link rel="stylesheet" href="style.css">
</head>
<body>
<main class="wrap sign-in">
<form class="card stack" method="post" action="sign-in">
<h1 class="brand"><img src="icon.svg" alt="" width="24" height="24">Sign in to Colibri</h1>
<p class="muted" role="alert">{message}</p>
<label for="token">Token</label>
<input id="token" name="token" type="password" autocomplete="current-password" required autofocus>
<input name="next" type="hidden" value="{next_link}">
<button class="button primary">Sign in</button>
</form>
</main>
</body>
</html>
"""
_DEFAULT_MESSAGE = "Paste a token of this server. Its role decides which records you see."


class _SignIn(NamedTuple):
    secret: str
    expires_at: float


class SignIns:
    """This process's sign-ins. A cookie holds a random id, so that no browser stores a token."""

    def __init__(self, store_name: str, *, is_secure: bool) -> None:
        self._sign_ins: dict[str, _SignIn] = {}
        self._is_secure = is_secure
        # A browser sends a cookie to every port of a host, so each store has its own name.
        suffix = zlib.crc32(ascii(store_name).encode())
        self._cookie_name = f"{'__Host-' if is_secure else ''}colibri-{suffix:08x}"

    def find_secret(self, request: Request) -> str | None:
        sign_in = self._sign_ins.get(request.cookies.get(self._cookie_name, ""))
        return sign_in.secret if sign_in and time.time() < sign_in.expires_at else None

    def add_sign_in(self, request: Request, response: Response, secret: str) -> None:
        """Replace the sign-in of `request` with one for `secret`, and set its cookie."""
        now, id = time.time(), secrets.token_urlsafe(32)
        same_token_ids = [id for id, sign_in in self._sign_ins.items() if sign_in.secret == secret]
        removed_ids = {
            request.cookies.get(self._cookie_name),
            *same_token_ids[: -_MAX_SIGN_INS_PER_TOKEN + 1],
        }
        self._sign_ins = {
            id: sign_in
            for id, sign_in in self._sign_ins.items()
            if now < sign_in.expires_at and id not in removed_ids
        }
        self._sign_ins[id] = _SignIn(secret, now + _LIFETIME_SECONDS)
        self._set_cookie(response, id, _LIFETIME_SECONDS)

    def remove_sign_in(self, request: Request, response: Response) -> None:
        self._sign_ins.pop(request.cookies.get(self._cookie_name, ""), None)
        self._set_cookie(response, "", 0)

    def _set_cookie(self, response: Response, value: str, max_age: int) -> None:
        """SameSite=Lax keeps links from other sites working; no GET request changes anything."""
        response.set_cookie(
            self._cookie_name, value, max_age, secure=self._is_secure, httponly=True, samesite="lax"
        )


def sanitize_link(link: str) -> str:
    """Return `link` if it is a page of the viewer, relative to its root, and otherwise ''."""
    return link if _RELATIVE_LINK.fullmatch(link) and not link.startswith("sign-") else ""


def render_sign_in_page(status: int, next_link: str, message: str = _DEFAULT_MESSAGE) -> Response:
    html = _PAGE.format(message=escape(message), next_link=escape(sanitize_link(next_link)))
    return HTMLResponse(html, status, {"www-authenticate": "Bearer"} if status == 401 else None)

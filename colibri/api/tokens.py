"""Bearer tokens: administration by store address, and authentication for an open log.

The token store holds the hash of each secret, and anybody who can write the database can edit it.
A token's name, role and expiry therefore come from its latest authentic event in the log.
"""

import asyncio
import logging
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from hashlib import sha256
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
from msgspec.structs import replace

from colibri.access.principals import DEFAULT_ROLE, ROLES, Principal
from colibri.append.appender import Appender
from colibri.append.maintenance import Maintenance
from colibri.append.opening import open_appender
from colibri.append.tokens import make_token_events
from colibri.checkpoints.signer import find_remote_signer, read_latest_checkpoint
from colibri.core.canonical import hash_content
from colibri.core.entries import TokenChange
from colibri.core.errors import (
    ColibriError,
    DamagedStore,
    InvalidParams,
    NotAnchored,
    NotFound,
    StorageError,
)
from colibri.core.limits import check_choice, check_name
from colibri.core.times import format_timestamp, get_time_ms, parse_age
from colibri.projections.reader import LogReader, open_reader
from colibri.query.verified import verify_entries
from colibri.store.authentication import is_format_1
from colibri.store.location import locate_store
from colibri.store.tokens import Token, TokenFile, locate_tokens

if TYPE_CHECKING:
    from colibri.api.log import Log

SECRET_PREFIX = "colibri_"
_TOKEN_ID_CHARS = 12
_MAX_LIFETIME_DAYS = 100 * 366
_RETRY_INTERVAL_SECONDS = 0.1
_UNLOGGED_RELOAD_SECONDS = 1.0
"""The polling interval for a token's event that no checkpoint covers yet."""

logger = logging.getLogger("colibri.api")


class CreatedToken(msgspec.Struct, frozen=True, kw_only=True):
    secret: str
    """The bearer token. Only its hash is stored, so it cannot be retrieved again."""
    token: Token
    location: str
    """The file or database that stores the hash."""
    signer_directory: Path | None
    """The anchor directory, if this machine signs a PostgreSQL store's log."""


def create_token(
    db: str | None, agent_id: str, *, role: str = DEFAULT_ROLE, expires: str | None = None
) -> CreatedToken:
    """Create and log a token that is valid for the age `expires`. The store is created too."""
    check_name("The agent's name", agent_id)
    check_choice("role", role, ROLES)
    secret = SECRET_PREFIX + secrets.token_hex(32)
    digest = _hash_secret(secret)
    token = Token(
        id=digest[:_TOKEN_ID_CHARS],
        agent_id=agent_id,
        role=role,
        read_only=_is_read_only(role),
        created_at=format_timestamp(get_time_ms()),
        expires_at=_parse_expiry(expires),
    )
    store = locate_store(db)
    with closing(open_appender(store)) as appender:
        _append_token_events(appender, {digest: token})
        _store_tokens(appender, {digest: token})
        reader = appender.reader
        is_signer = store.postgres and read_latest_checkpoint(reader)
        return CreatedToken(
            secret=secret,
            token=token,
            location=locate_tokens(store).location,
            signer_directory=store.anchor_dir
            if is_signer and not find_remote_signer(reader)
            else None,
        )


def list_tokens(db: str | None) -> list[Token]:
    """Return every token, revoked and expired ones included, oldest first."""
    return list(_read_tokens(db).values())


def update_tokens(
    db: str | None, selector: str, *, role: str | None = None, expires: str | None = None
) -> list[Token]:
    """Change the role or expiry of the unrevoked tokens that `selector` names, and return them."""
    changes: dict[str, object] = {} if expires is None else {"expires_at": _parse_expiry(expires)}
    if role is not None:
        check_choice("role", role, ROLES)
        changes |= {"role": role, "read_only": _is_read_only(role)}
    if not changes:
        raise InvalidParams("Pass --role or --expires.")
    selected = _select_tokens(db, selector)
    tokens = {d: replace(t, **changes) for d, t in selected.items() if t.is_logged}
    if not tokens:
        raise InvalidParams("The selected token is revoked or not in the log; create a new one.")
    with closing(open_appender(locate_store(db))) as appender:
        _append_token_events(appender, tokens)
        _store_tokens(appender, tokens)
    return list(tokens.values())


def revoke_tokens(db: str | None, selector: str) -> list[Token]:
    """Revoke the tokens that `selector` names, and return those that were not revoked already."""
    now = format_timestamp(get_time_ms())
    tokens = {d: replace(t, revoked_at=now) for d, t in _select_tokens(db, selector).items()}
    if tokens:
        with closing(open_appender(locate_store(db))) as appender:
            _store_tokens(appender, tokens)  # first, so that it works if the log cannot be written
            try:
                _append_token_events(appender, {d: t for d, t in tokens.items() if t.is_logged})
            except ColibriError as error:
                raise StorageError(
                    f"The revocation is in effect, but not logged. {error}"
                ) from error
    return list(tokens.values())


def get_token_state(token: Token) -> str:
    """Return `active`, or else why servers reject `token`: `revoked`, `expired` or `unlogged`."""
    if token.revoked_at:
        return "revoked"
    if token.expires_at and token.expires_at <= format_timestamp(get_time_ms()):
        return "expired"
    return "active" if token.is_logged else "unlogged"


def _select_tokens(db: str | None, selector: str) -> dict[str, Token]:
    """Return the unrevoked tokens whose id, secret or agent is `selector`."""
    secret_digest = _hash_secret(selector.strip())
    matches = {
        digest: token
        for digest, token in _read_tokens(db).items()
        if selector in (token.id, token.agent_id) or digest == secret_digest
    }
    if not matches:
        is_secret = selector.strip().startswith(SECRET_PREFIX)
        label = "that secret" if is_secret else f"the id or agent {selector!r:.80}"
        raise NotFound(f"No token has {label}; see `colibri token list`.")
    return {digest: token for digest, token in matches.items() if not token.revoked_at}


def _read_tokens(db: str | None) -> dict[str, Token]:
    store = locate_store(db)
    try:
        reader = open_reader(store)
    except NotFound:  # version 0.1 kept a token file without creating the store
        stored = {} if store.postgres else TokenFile(store).read_tokens(None)
        return {digest: _apply_format_1_role(token) for digest, token in stored.items()}
    with closing(reader):
        return _load_tokens(reader)


def _load_tokens(reader: LogReader) -> dict[str, Token]:
    """Return the stored tokens as the log describes them. Call it outside a snapshot."""
    stored = locate_tokens(reader.store).read_tokens(reader.conn)  # first: it is written last
    with reader.snapshot():
        if is_format_1(reader.conn):
            return {digest: _apply_format_1_role(token) for digest, token in stored.items()}
        events = reader.read_control_events(TokenChange)
        failures = verify_entries(reader, events)
    latest: dict[str, TokenChange | None] = {}
    revocations = {event.token_hash: event for event in events if event.revoked}
    for event in events:
        is_altered = event.seq in failures and failures[event.seq].is_altered
        latest[event.token_hash] = None if is_altered else revocations.get(event.token_hash, event)
    return {d: _apply_event(token, latest.get(hash_content(d))) for d, token in stored.items()}


def _apply_format_1_role(token: Token) -> Token:
    return replace(token, role=token.format_1_role, is_logged=not token.role)


def _apply_event(token: Token, event: TokenChange | None) -> Token:
    if event is None:
        return replace(token, role=token.role or token.format_1_role, is_logged=False)
    return Token(
        id=event.token_id,
        agent_id=event.name,
        role=event.role,
        read_only=_is_read_only(event.role),
        created_at=token.created_at,
        expires_at=event.expires_at,
        revoked_at=token.revoked_at or (event.timestamp if event.revoked else None),
    )


def _append_token_events(appender: Appender, tokens: dict[str, Token]) -> None:
    """Raise NotAnchored if the events cannot take effect."""
    events = appender.commit_request(make_token_events(tokens))
    with appender.reader.snapshot():
        if not all(appender.reader.trusted.is_authentic(event.seq) for event in events):
            raise NotAnchored(
                f"{appender.reader.store.anchor_dir} has no key that authenticates the token's "
                "event; run `colibri doctor`."
            )
    maintenance = Maintenance()
    maintenance.on_append()
    maintenance.run(appender)


def _store_tokens(appender: Appender, tokens: dict[str, Token]) -> None:
    with locate_tokens(appender.conn.store).edit_tokens(appender.conn) as stored:
        for digest, token in tokens.items():
            revoked_at = token.revoked_at or stored.get(digest, token).revoked_at
            stored[digest] = replace(token, revoked_at=revoked_at)


def _parse_expiry(expires: str | None) -> str | None:
    if expires is None or expires.strip().lower() == "never":
        return None
    lifetime = parse_age("--expires", expires)
    if not lifetime or lifetime.days > _MAX_LIFETIME_DAYS:
        raise InvalidParams(f"--expires must be from 1s to 100y, or never; got {expires!r:.40}.")
    return format_timestamp(get_time_ms() + round(1000 * lifetime.total_seconds()))


def _is_read_only(role: str) -> bool:
    return not Principal(role=role).has_permission("write")


def _hash_secret(secret: str) -> str:
    """Hash with SHA-256: a secret has 256 random bits, so a slow password hash is unnecessary."""
    return sha256(secret.encode(errors="replace")).hexdigest()


class Authenticator:
    """Resolve bearer tokens for an open log. Raise StorageError if the tokens are unreadable."""

    def __init__(self, log: "Log") -> None:
        self._runtime = log.runtime
        self._source = locate_tokens(log.runtime.store)
        self._tokens: dict[str, Token] = {}
        self._version: object = ()
        self._reload_at = float("inf")
        self._reload_lock = asyncio.Lock()
        self._watches: dict[Callable[[], None], tuple[str, Principal]] = {}
        self._unlogged_ids: set[str] = set()
        self._last_error = ""

    async def has_active_token(self) -> bool:
        await self.refresh_tokens()
        return "active" in map(get_token_state, self._tokens.values())

    async def authenticate_secret(
        self, secret: str, *, is_recheck: bool = False
    ) -> Principal | None:
        """Return the principal of `secret`, or None unless the token is active.

        A recheck does not query PostgreSQL, but uses the last result of `poll_tokens`.
        """
        if not is_recheck or isinstance(self._source, TokenFile):
            await self.refresh_tokens()
        return self._get_principal(secret)

    def _get_principal(self, secret: str) -> Principal | None:
        token = self._tokens.get(_hash_secret(secret))
        if token is None or get_token_state(token) != "active":
            return None
        return Principal(token.agent_id, token.role, token.id)

    @contextmanager
    def watch_token(
        self, secret: str, principal: Principal, on_change: Callable[[], None]
    ) -> Iterator[None]:
        """Let `poll_tokens` call `on_change` if `secret` stops authenticating as `principal`."""
        self._watches[on_change] = secret, principal
        try:
            yield
        finally:
            del self._watches[on_change]

    async def poll_tokens(self, interval: float) -> None:
        """Apply expiry, revocation and role changes to open requests every `interval` seconds."""
        while True:
            await asyncio.sleep(interval)
            with suppress(StorageError):  # logged by _report_read_error
                await self.refresh_tokens()
            for on_change, (secret, principal) in list(self._watches.items()):
                if self._get_principal(secret) != principal:
                    on_change()

    async def refresh_tokens(self) -> None:
        """Load any change to the tokens, retrying a PostgreSQL outage for as long as a write."""
        deadline = time.monotonic() + self._runtime.lock_timeout
        while True:
            try:
                if (
                    await self._read_version() != self._version
                    or time.monotonic() > self._reload_at
                ):
                    await self._reload_tokens()
                return
            except ColibriError as error:
                is_permanent = isinstance(error, DamagedStore) or not self._runtime.store.postgres
                if is_permanent or time.monotonic() >= deadline:
                    self._tokens, self._version = {}, ()
                    raise self._report_read_error(error) from None
                logger.debug("Retrying the token refresh. %s", error)
            await asyncio.sleep(_RETRY_INTERVAL_SECONDS)

    async def _read_version(self) -> object:
        if isinstance(source := self._source, TokenFile):
            return source.read_version(None)
        return await self._runtime.run_on_reader(lambda reader: source.read_version(reader.conn))

    async def _reload_tokens(self) -> None:
        async with self._reload_lock:
            version = await self._read_version()
            if version == self._version and time.monotonic() <= self._reload_at:
                return
            self._tokens = await self._runtime.run_on_reader(_load_tokens)
            ids = {t.id for t in self._tokens.values() if get_token_state(t) == "unlogged"}
            self._version = version
            self._reload_at = time.monotonic() + (_UNLOGGED_RELOAD_SECONDS if ids else float("inf"))
            for id in ids - self._unlogged_ids:
                logger.error(
                    "Rejecting token %r: %s has it, but the log has no authentic event for it. "
                    "Unless the log was restored, somebody edited it; run `colibri verify`.",
                    id,
                    self._source.location,
                )
            self._unlogged_ids = ids

    def _report_read_error(self, error: ColibriError) -> StorageError:
        """Log `error`, and return a replacement without details for unauthenticated clients."""
        level = logging.DEBUG if str(error) == self._last_error else logging.WARNING
        logger.log(level, "Rejecting all tokens. %s", error)
        self._last_error = str(error)
        return StorageError("The server cannot read its token store.")

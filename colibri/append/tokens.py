"""The events that log the creation, update and revocation of bearer tokens."""

from functools import partial

from msgspec.structs import replace

from colibri.append.batch import AppendEvents
from colibri.core.canonical import hash_content
from colibri.core.entries import TokenChange
from colibri.core.errors import StorageError
from colibri.core.logs import get_logger
from colibri.store.connection import Connection
from colibri.store.tokens import Token, locate_tokens

logger = get_logger("append")


def make_token_events(tokens: dict[str, Token]) -> AppendEvents:
    """Return a request that logs the state of `tokens`, whose keys are their secrets' hashes."""
    entry_types = (
        partial(
            TokenChange,
            token_id=token.id,
            token_hash=hash_content(digest),
            name=token.agent_id,
            role=token.role,
            expires_at=token.expires_at,
            revoked=bool(token.revoked_at),
        )
        for digest, token in tokens.items()
    )
    return AppendEvents(*((entry_type, None) for entry_type in entry_types))


def read_format_1_tokens(conn: Connection) -> dict[str, Token]:
    """Return the active tokens of version 0.1, with their roles, to log when format 2 starts."""
    try:
        tokens = locate_tokens(conn.store).read_tokens(conn)
    except StorageError as error:
        logger.warning("The existing tokens are not logged, so servers reject them. %s", error)
        return {}
    return {
        digest: replace(token, role=token.format_1_role)
        for digest, token in tokens.items()
        if not (token.role or token.revoked_at)
    }

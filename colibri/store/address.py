"""Parse a `postgresql://` address and separate its secrets from its displayable text."""

import re
from hashlib import sha256
from urllib.parse import unquote

from colibri.core.errors import InvalidParams

DEFAULT_SCHEMA = "colibri"
_SECRET_OPTIONS = ("password", "sslpassword", "oauth_client_secret", "scram_client_key")
_ADDRESS_PATTERN = re.compile(
    r"postgres(?:ql)?://(?:(?P<user>[^:/?]*)(?::(?P<password>[^/?]*))?@)?"
    r"(?P<hosts>(?:(?:\[[^]@]*\]|[^:,/?@\[]*)(?::[0-9]*)?(?:,|(?=[/?]|$)))+)"
    r"(?P<database>/[^?@]*)?(?:\?(?P<options>.*))?",
    re.IGNORECASE,
)
_OPTION_PATTERN = re.compile(r"([a-z_]+)=([^@]*)")
_SCHEMA_PATTERN = re.compile(r"(?!pg_)[a-z_][a-z0-9_]{0,62}")


class Address:
    """A parsed address. Its `str` and `repr` contain no secrets."""

    def __init__(self, text: str) -> None:
        # Errors never quote `text`: any part of a malformed address may be the password.
        match = _ADDRESS_PATTERN.fullmatch(text.strip())
        pairs = [
            _OPTION_PATTERN.fullmatch(option)
            for option in ((match and match["options"]) or "").split("&")
            if option
        ]
        if not match or None in pairs:
            raise InvalidParams(
                "The address must have the form postgresql://USER:PASSWORD@HOST:PORT/DATABASE"
                "?schema=NAME; percent-encode any of / ? @ & % inside a part."
            )
        options = {pair[1]: pair[2] for pair in pairs if pair}
        if match["password"]:
            options.setdefault("password", match["password"])
        self.secrets = {
            name: unquote(options.pop(name)) for name in _SECRET_OPTIONS if name in options
        }
        user = "" if match["user"] is None else f"{match['user']}@"
        location = match["hosts"] + (match["database"] or "")
        self._display_text = _build_uri(user + location, options)
        self.schema = options.pop("schema", DEFAULT_SCHEMA)
        if not _SCHEMA_PATTERN.fullmatch(self.schema):
            raise InvalidParams(
                "schema must be at most 63 lower-case letters, digits and underscores, and start "
                "with neither a digit nor pg_."
            )
        self.uri = _build_uri(user + location, options)
        """The libpq connection URI, without secrets."""
        self.options = set(options)
        identity = [
            location,
            *(options.get(name, "") for name in ("host", "port", "dbname", "service")),
        ]
        self.name = f"{self.schema}-{sha256(repr(identity).encode()).hexdigest()[:12]}"
        """The base name of the log's local files, independent of user and connection options."""

    def __repr__(self) -> str:
        return self._display_text


def _build_uri(base: str, options: dict[str, str]) -> str:
    query = "&".join(f"{name}={value}" for name, value in options.items())
    return f"postgresql://{base}{'?' if query else ''}{query}"

"""Canonical JSON (RFC 8785) and content hashes."""

from hashlib import sha256
from typing import Any

import msgspec

# For a Struct of strings, booleans and integers below 2**53, whose field names are ASCII, this
# is RFC 8785: msgspec escapes strings as JSON.stringify does. Floats need `canonicalize`.
encode_canonical = msgspec.json.Encoder(order="sorted").encode


def canonicalize(value: Any) -> str:
    """Return the RFC 8785 text of `value`. Raise TypeError if it is not a JSON value."""
    import rfc8785

    try:
        return rfc8785.dumps(value).decode()
    except RecursionError:
        raise TypeError("Cannot canonicalize a circular or too deeply nested value.") from None
    except (rfc8785.CanonicalizationError, UnicodeError) as error:
        raise TypeError(f"Cannot canonicalize this value: {error}") from None


def hash_content(content: str | bytes) -> str:
    """Return the SHA-256 hex digest of `content`, encoded as UTF-8 if it is a string."""
    return sha256(content.encode() if isinstance(content, str) else content).hexdigest()

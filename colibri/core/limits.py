"""Size limits and input validation."""

from typing import Any

from colibri.core.errors import InvalidParams

MAX_THOUGHT_BYTES = 1 << 20
MAX_ACTION_BYTES = 8 << 20
MAX_NAME_CHARS = 256
MAX_BATCH_SIZE = 1000
MAX_REQUEST_BYTES = 16 << 20
MAX_DEPTH = 100
MAX_PAGE_SIZE = 1000
MAX_PAGE_CHARS = 16 << 20
"""A page of records ends early once its content reaches this length."""


def encode_text(field: str, value: str, limit: int) -> bytes:
    """Return `value` as UTF-8. Raise InvalidParams if it is invalid or over `limit` bytes."""
    if not isinstance(value, str):
        raise InvalidParams(f"{field} must be a string, not {type(value).__name__}.")
    try:
        data = value.encode()
    except UnicodeEncodeError as error:
        raise InvalidParams(
            f"{field} has a lone surrogate (U+{ord(value[error.start]):04X}) at character "
            f"{error.start}, which is not Unicode text; remove it or send the whole character."
        ) from None
    if len(data) > limit:
        raise InvalidParams(
            f"{field} is {len(data):,} bytes, over the limit of {limit >> 20} MiB "
            f"({limit:,} bytes); shorten or split it."
        )
    return data


def check_name(field: str, value: str) -> None:
    """Raise InvalidParams if `value` is empty, too long or not valid Unicode text."""
    if isinstance(value, str):
        if not value:
            raise InvalidParams(f"{field} must not be empty.")
        if len(value) > MAX_NAME_CHARS:
            raise InvalidParams(
                f"{field} has {len(value):,} characters, over the limit of {MAX_NAME_CHARS}."
            )
        if value.isascii():
            return
    encode_text(field, value, MAX_THOUGHT_BYTES)


def check_optional_names(**fields: str | None) -> None:
    for field, value in fields.items():
        if value is not None:
            check_name(field, value)


def check_choice(field: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise InvalidParams(f"{field} must be one of {', '.join(choices)}; got {value!r:.80}.")


def check_count(field: str, value: int, minimum: int, maximum: int = 2**53) -> None:
    if type(value) is not int or not minimum <= value <= maximum:
        raise InvalidParams(
            f"{field} must be a whole number from {minimum:,} to {maximum:,}; got {value!r:.80}."
        )


def require_text(field: str, text: str) -> str:
    if not encode_text(field, text, MAX_THOUGHT_BYTES).strip():
        raise InvalidParams(f"{field} must not be empty.")
    return text


def check_depth(field: str, value: Any) -> None:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        level = [item for item in level if type(item) in (dict, list)]
        if not level:
            return
        level = [
            child for item in level for child in (item.values() if type(item) is dict else item)
        ]
    raise make_depth_error(field)


def make_depth_error(field: str) -> InvalidParams:
    return InvalidParams(f"{field} is nested deeper than the limit of {MAX_DEPTH}, or is circular.")

"""Convert values to JSON data, truncate them to size limits, and encode them as salted content."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import msgspec

from colibri.core.canonical import hash_content
from colibri.core.errors import InvalidParams
from colibri.core.limits import MAX_DEPTH, MAX_NAME_CHARS, check_depth, make_depth_error
from colibri.core.logs import get_logger

_BINARY_TYPES = bytes, bytearray, memoryview
_ARRAY_TYPES = list, tuple, set, frozenset
_MAX_INTEGER_BITS = 4095
# `truncate_json` flattens a container to text if it is larger or deeper than these limits.
_MAX_PRESERVED_ITEMS = 256
_MAX_PRESERVED_DEPTH = 4

logger = get_logger("core")
encode_json = msgspec.json.encode


def encode_salted_fields(fields: dict[str, Any]) -> bytes:
    """Encode the non-null `fields` with a random salt, so a hash cannot reveal erased content."""
    content = {name: value for name, value in fields.items() if value is not None}
    return encode_json({**content, "salt": os.urandom(16).hex()})


def decode_salted_fields(content: str | bytes | None) -> dict[str, Any]:
    """Return the fields of `content`, or an empty dict if it is erased or corrupt."""
    try:
        return msgspec.json.decode(content or b"{}", type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return {}


def parse_json(data: bytes) -> Any:
    """Parse JSON as JavaScript writes it, including lone surrogates. Raise ValueError."""
    try:
        return msgspec.json.decode(data)
    except (ValueError, msgspec.DecodeError, RecursionError):
        import json

        try:
            return json.loads(data.decode("utf-8-sig", "replace"), strict=False)
        except RecursionError:
            raise ValueError("the JSON nesting depth exceeds Python's recursion limit") from None


def escape_surrogates(text: str) -> str:
    """Return `text` with each lone surrogate replaced by an escape sequence such as `\\ud83d`."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def measure_json_bytes(field: str, value: Any) -> int:
    """Return the encoded size of `value` without copying its structure, for an early size check."""
    with _translate_encoding_errors(field):
        return len(encode_json(value))


def to_json_data(field: str, value: Any) -> Any:
    """Return `value` as JSON data. Raise InvalidParams, naming `field`, if not serializable."""
    with _translate_encoding_errors(field):
        converted = _convert_value(msgspec.to_builtins(value, builtin_types=_BINARY_TYPES), None)
        data = msgspec.json.decode(encode_json(converted))
    check_depth(field, data)
    return data


def coerce_to_json(value: Any) -> Any:
    """Return any `value` as JSON data, with a text description of each non-serializable part."""
    return _convert_value(value, ())


def _convert_value(value: Any, ancestor_ids: tuple[int, ...] | None) -> Any:
    """Copy `value`, converting bytes and non-finite floats to text.

    msgspec would encode NaN as null, and bytes as base64, which masking cannot inspect.
    `ancestor_ids` identifies the enclosing containers. None selects strict mode, which leaves
    every other unsupported value unchanged for the encoder to reject.
    """
    value_type = type(value)
    if value_type is str:
        return value if ancestor_ids is None or value.isascii() else escape_surrogates(value)
    if value_type is int:
        is_encodable = ancestor_ids is None or value.bit_length() <= _MAX_INTEGER_BITS
        return value if is_encodable else hex(value)
    if value_type is float:
        return value if math.isfinite(value) else str(value)
    if value is None or value_type is bool:
        return value
    if ancestor_ids is not None:
        if isinstance(value, str):
            return escape_surrogates(str.__str__(value))
        if id(value) in ancestor_ids:
            return "[circular]"
        if len(ancestor_ids) >= MAX_DEPTH - 2:
            return _describe_value(value)
        ancestor_ids = (*ancestor_ids, id(value))
    return _convert_object(value, ancestor_ids)


def _convert_object(value: Any, ancestor_ids: tuple[int, ...] | None) -> Any:
    """Convert a non-scalar `value` for `_convert_value`."""
    is_strict = ancestor_ids is None
    if isinstance(value, dict):
        return {
            key if is_strict else escape_surrogates(str(key)): (
                item if type(item) is str and item.isascii() else _convert_value(item, ancestor_ids)
            )
            for key, item in value.items()
        }
    if isinstance(value, _ARRAY_TYPES):
        return [_convert_value(item, ancestor_ids) for item in value]
    if is_strict:
        return _decode_binary(value) if isinstance(value, _BINARY_TYPES) else value
    try:
        if isinstance(value, _BINARY_TYPES):  # a released memoryview raises ValueError
            return _decode_binary(value)
        builtin = msgspec.to_builtins(value, builtin_types=_BINARY_TYPES, enc_hook=_dump_model)
        return _convert_value(builtin, ancestor_ids)
    except Exception as error:
        logger.debug("Cannot convert a %s to JSON (%s); using its repr", type(value), type(error))
        return _describe_value(value)


def _decode_binary(value: bytes | bytearray | memoryview) -> str:
    return bytes(value).decode("utf-8", "backslashreplace")


def _dump_model(value: Any) -> Any:
    return value.model_dump() if hasattr(value, "model_dump") else _describe_value(value)


def _describe_value(value: object) -> str:
    try:
        return escape_surrogates(repr(value))
    except Exception as error:
        logger.debug("repr of a %s raised %s", type(value), type(error))
        return f"<{type(value).__name__}>"


@contextmanager
def _translate_encoding_errors(field: str) -> Iterator[None]:
    try:
        yield
    except UnicodeError:
        raise InvalidParams(f"{field} has a lone surrogate, which is not Unicode text.") from None
    except (TypeError, ValueError, OverflowError, msgspec.MsgspecError) as error:
        raise InvalidParams(f"{field} must be a JSON value: {error}.") from None
    except RecursionError:
        raise make_depth_error(field) from None


def truncate_name(name: str) -> str:
    """Truncate `name` to MAX_NAME_CHARS. A hash suffix keeps distinct names distinct."""
    name = escape_surrogates(name)
    if len(name) <= MAX_NAME_CHARS:
        return name
    return f"{name[: MAX_NAME_CHARS - 17]}~{hash_content(name)[:16]}"


def truncate_json(value: Any, max_bytes: int, depth: int = 0) -> Any:
    """Reduce `value` to `max_bytes` of JSON. Keep small items; remove the middle of large ones."""
    encoded = encode_json(value)
    if len(encoded) <= max_bytes:
        return value
    is_container = isinstance(value, dict | list)
    if is_container and depth < _MAX_PRESERVED_DEPTH and len(value) <= _MAX_PRESERVED_ITEMS:
        items = dict(value if isinstance(value, dict) else enumerate(value))
        sizes = {key: len(encode_json(item)) for key, item in items.items()}
        remaining_bytes = max_bytes - (len(encoded) - sum(sizes.values()))
        if remaining_bytes >= 256 * len(items):
            for index, key in enumerate(sorted(sizes, key=sizes.__getitem__)):
                max_item_bytes = remaining_bytes // (len(items) - index)
                items[key] = truncate_json(items[key], max_item_bytes, depth + 1)
                remaining_bytes -= min(max_item_bytes, sizes[key])
            return items if isinstance(value, dict) else list(items.values())
    text = value if isinstance(value, str) else encoded.decode()
    edge_chars = min(len(text), max_bytes) // 2
    while True:
        marker = f"\n[{len(text) - 2 * edge_chars:,} characters cut]\n"
        truncated = text[:edge_chars] + marker + text[len(text) - edge_chars :]
        if (size_bytes := len(encode_json(truncated))) <= max_bytes or not edge_chars:
            return truncated
        edge_chars = max(0, edge_chars * max_bytes // size_bytes - 32)

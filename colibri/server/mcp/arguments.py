"""Tool arguments: their JSON Schema, and lenient parsing of the forms that models send."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any, Literal

import msgspec

from colibri.core.errors import InvalidParams
from colibri.core.limits import MAX_PAGE_SIZE

Schema = dict[str, Any]

# Some hosts reject an unconstrained schema, so "any JSON value" lists the types explicitly.
_ANY_ITEM: list[Schema] = [
    {"type": "object", "additionalProperties": True},
    *({"type": name} for name in ("string", "number", "boolean")),
]
_ANY_JSON = [*_ANY_ITEM, {"type": "array", "items": {"anyOf": _ANY_ITEM}}]


def describe_argument(description: str, **constraints: Any) -> msgspec.Meta:
    """Annotate an argument. `constraints` are those of `msgspec.Meta`, such as `ge` and `le`."""
    return msgspec.Meta(description=description, **constraints)


ThoughtType = Literal["plan", "analysis", "decision", "reflection"]
RecordType = Literal[
    ThoughtType,
    "prompt",
    "message",
    "tool_call",
    "model_call",
    "notification",
    "lifecycle",
    "file_change",
]
Status = Literal["started", "ok", "error", "denied", "interrupted", "unresolved"]
Kind = Annotated[Literal["thought", "action", "all"] | None, describe_argument("Default: thought.")]
Limit = Annotated[int, describe_argument("Maximum number of items.", ge=1, le=MAX_PAGE_SIZE)]
Cursor = Annotated[str | None, describe_argument("next_cursor of the previous page.")]
Timestamp = Annotated[
    str | None,
    describe_argument("A date, an ISO 8601 time, an age such as 2h, or today; inclusive."),
]
Project = Annotated[
    str | None, describe_argument("Only work of sessions in this directory (an absolute path).")
]
IdempotencyKey = Annotated[
    str | None, describe_argument("Makes a retry safe: the same key returns the first record.")
]


class ArgumentParser:
    """Derive a schema from the keyword-only parameters of `handler`, and parse arguments by it."""

    def __init__(self, handler: Callable[..., object]) -> None:
        fields = [
            (p.name, p.annotation, msgspec.NODEFAULT if p.default is p.empty else p.default)
            for p in inspect.signature(handler, eval_str=True).parameters.values()
            if p.kind is p.KEYWORD_ONLY
        ]
        self._type = msgspec.defstruct("Arguments", fields, kw_only=True)
        self._schema = self.build_schema(authenticated=False)

    def build_schema(self, *, authenticated: bool) -> Schema:
        """Return a schema without `$ref` or null. If `authenticated`, `agent_id` is optional."""
        schema = msgspec.json.schema(self._type)
        return _inline_schema(schema, schema["$defs"], authenticated)

    def parse(self, arguments: object, agent_id: str | None) -> dict[str, Any]:
        """Return the handler's keywords. `agent_id`, if set, is the default author."""
        normalized = _normalize_value(arguments, self._schema, "arguments", agent_id)
        try:
            return msgspec.structs.asdict(msgspec.convert(normalized, self._type, strict=False))
        except msgspec.ValidationError as error:
            reason, _, json_path = str(error).replace("`", "").partition(" - at $.")
            raise InvalidParams(f"{json_path or 'arguments'}: {reason:.200}.") from None
        except UnicodeError:
            raise InvalidParams("An argument has a lone surrogate (invalid Unicode).") from None


def _inline_schema(schema: Schema, definitions: dict[str, Schema], authenticated: bool) -> Schema:
    def inline_child(child: Schema) -> Schema:
        return _inline_schema(child, definitions, authenticated)

    schema = {k: v for k, v in schema.items() if k not in ("$defs", "title") and v is not None}
    if reference := schema.pop("$ref", None):
        return inline_child(definitions[reference.rpartition("/")[2]] | schema)
    if choices := [choice for choice in schema.pop("anyOf", []) if choice != {"type": "null"}]:
        if len(choices) == 1:
            return inline_child(choices[0] | schema)
        schema["anyOf"] = [inline_child(choice) for choice in choices]
    elif "enum" in schema:
        schema |= {"type": "string", "enum": [v for v in schema["enum"] if v is not None]}
    elif "type" not in schema:
        schema["anyOf"] = _ANY_JSON
    elif "items" in schema:
        schema["items"] = inline_child(schema["items"])
    elif "properties" in schema:
        schema["properties"] = {k: inline_child(v) for k, v in schema["properties"].items()}
        schema["required"] = [
            name for name in schema["required"] if not (authenticated and name == "agent_id")
        ]
        schema["additionalProperties"] = False
    return schema


def _normalize_value(value: Any, schema: Schema, json_path: str, agent_id: str | None) -> Any:
    """Coerce `value` to `schema` where unambiguous. Never decode a string if one is expected."""
    expected_type = schema.get("type")
    if expected_type == "string":
        if "enum" in schema:
            if (choice := str(value).strip().lower()) in schema["enum"]:
                return choice
            choices = ", ".join(schema["enum"])
            raise InvalidParams(f"{json_path} must be one of {choices}; got {value!r:.80}.")
        return str(value) if type(value) is int else value
    if expected_type in ("array", "object") and isinstance(value, str):
        try:
            value = msgspec.json.decode(value)
        except (ValueError, RecursionError):
            raise InvalidParams(f"{json_path} must be an {expected_type}; got a string.") from None
    if expected_type == "array" and isinstance(value, list):
        if len(value) > schema.get("maxItems", len(value)):
            raise InvalidParams(
                f"{json_path} has {len(value):,} items, over the limit of {schema['maxItems']:,}; "
                "split the call."
            )
        return [
            _normalize_value(item, schema["items"], f"{json_path}[{index}]", agent_id)
            for index, item in enumerate(value)
        ]
    if "properties" in schema and isinstance(value, dict):
        prefix = "" if json_path == "arguments" else f"{json_path}."
        return _normalize_object(value, schema, prefix, agent_id)
    return value


def _normalize_object(
    arguments: dict[str, Any], schema: Schema, prefix: str, agent_id: str | None
) -> dict[str, Any]:
    properties, fields = schema["properties"], {}
    for name, value in arguments.items():
        if value is None:
            continue
        if name not in properties:
            # Ignoring it would drop data that the caller meant to record, or widen a filter.
            raise InvalidParams(
                f"There is no argument {prefix + name!r:.80}; "
                f"the arguments are: {', '.join(properties) or 'none'}."
            )
        fields[name] = _normalize_value(value, properties[name], prefix + name, agent_id)
    if agent_id and "agent_id" in properties:
        fields.setdefault("agent_id", agent_id)
    if missing := [prefix + name for name in schema["required"] if name not in fields]:
        raise InvalidParams(f"Required arguments are missing: {', '.join(missing)}.")
    return fields

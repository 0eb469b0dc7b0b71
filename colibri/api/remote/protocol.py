"""The encoding of a remote call, derived from the signature of the function that it runs.

A request is `POST /api/NAME` with a JSON object of arguments. A response is one Frame or, for a
stream, one Frame per line, with empty lines as heartbeats.
"""

import inspect
import types
from collections.abc import AsyncGenerator, Callable, Iterable, Mapping
from datetime import datetime, timedelta
from functools import cached_property
from typing import Any, Union, get_args, get_origin, get_type_hints

import msgspec

from colibri.core.entries import decode_entry
from colibri.core.errors import ColibriError, InvalidParams, StorageError
from colibri.query.follow import Event

Arguments = dict[str, Any]

HEARTBEAT_SECONDS = 5.0


class RemoteError(msgspec.Struct):
    code: str
    message: str
    type: str | None = None
    """The exception's class. It is absent if the request failed before the method ran."""

    def make_exception(self) -> ColibriError:
        classes: list[type[ColibriError]] = [ColibriError]
        for error_class in classes:
            classes += error_class.__subclasses__()
        by_name = (c for c in classes if c.__name__ == self.type)
        by_code = (c for c in classes[1:] if c.code == self.code)
        return next(by_name, next(by_code, StorageError))(self.message)


class Frame(msgspec.Struct, omit_defaults=True):
    data: msgspec.Raw = msgspec.Raw()
    type: str | None = None
    """The class of `data`, since a stream can yield several."""
    error: RemoteError | None = None
    is_last: bool = False
    """Set on a stream's last frame, which has no `data`. Without it, the client resumes."""
    integrity_failed: bool = False
    """An integrity check failed on the server during the call."""


def make_result_frame(result: object) -> Frame:
    return Frame(msgspec.Raw(msgspec.json.encode(result)), type(result).__name__)


def make_error_frame(error: ColibriError) -> Frame:
    message = str(error.args[0] if error.args else error)
    return Frame(error=RemoteError(error.code, message, type(error).__name__))


class RemoteMethod:
    """A method of Log, or a function of a log, that a server runs for a client."""

    def __init__(
        self,
        function: Callable[..., Any],
        *,
        writes: bool = False,
        prepare: Callable[[Arguments], Arguments] | None = None,
        resume: Callable[[Arguments, Any], Arguments | None] | None = None,
        page_type: type | None = None,
    ) -> None:
        """`prepare` returns the arguments that the client replaces before its first attempt.

        `resume(arguments, item)` returns those to replace to continue a stream after `item`, or
        None after the last one. A stream without it restarts. A response ends after an item of
        `page_type`, so that the server computes no page that the caller does not read.
        """
        self.function, self.name = function, function.__name__
        self.is_log_method = function.__qualname__ != self.name
        self.writes, self.prepare, self.resume, self.page_type = writes, prepare, resume, page_type

    @cached_property
    def _signature(self) -> inspect.Signature:
        signature = inspect.signature(self.function)
        return signature.replace(parameters=[*signature.parameters.values()][1:])

    @cached_property
    def _type_hints(self) -> dict[str, Any]:
        return get_type_hints(self.function)

    @cached_property
    def is_stream(self) -> bool:
        return get_origin(self._type_hints["return"]) is AsyncGenerator

    @cached_property
    def arguments_type(self) -> type[msgspec.Struct]:
        fields: list[Any] = []
        for name, parameter in self._signature.parameters.items():
            hints = {name: self._type_hints[name]}
            if parameter.kind is parameter.VAR_KEYWORD:  # Unpack[a TypedDict]
                hints = get_type_hints(get_args(hints[name])[0])
            elif parameter.default is parameter.empty and name != "agent_id":
                fields.append((name, _get_json_type(hints.pop(name))))
            fields += [(key, _get_json_type(hint), msgspec.UNSET) for key, hint in hints.items()]
        return msgspec.defstruct(self.name, fields, kw_only=True, forbid_unknown_fields=True)

    @cached_property
    def result_decoders(self) -> dict[str | None, Callable[[msgspec.Raw], Any]]:
        """The decoder for each `Frame.type`, or for None if the result has only one type."""
        hint = self._type_hints["return"]
        if self.is_stream and _is_union(hint := get_args(hint)[0]):
            return {member.__name__: _make_decoder(member) for member in get_args(hint)}
        return {None: _make_decoder(hint)}

    def bind_arguments(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Arguments:
        """Return the arguments by name. Raise TypeError as a local call would."""
        signature = self._signature
        if "agent_id" in signature.parameters:  # it defaults to the token's name
            kwargs = {"agent_id": None, **kwargs}
        arguments = dict(signature.bind(*args, **kwargs).arguments)
        for name, parameter in signature.parameters.items():
            if parameter.kind is parameter.VAR_KEYWORD:
                arguments.update(arguments.pop(name, {}))
        if arguments.get("agent_id") is None:
            arguments.pop("agent_id", None)
        return arguments

    def encode_arguments(self, arguments: Arguments) -> bytes:
        try:  # validate first: JSON would encode bytes or a date as a valid string
            return msgspec.json.encode(msgspec.convert(arguments, self.arguments_type))
        except (msgspec.ValidationError, UnicodeError, TypeError) as error:
            raise self._make_arguments_error(error) from None

    def decode_arguments(self, body: bytes) -> Arguments:
        try:
            arguments = msgspec.structs.asdict(msgspec.json.decode(body, type=self.arguments_type))
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise self._make_arguments_error(error) from None
        return {name: value for name, value in arguments.items() if value is not msgspec.UNSET}

    def _make_arguments_error(self, error: Exception) -> InvalidParams:
        return InvalidParams(f"Invalid arguments for {self.name}: {error!s:.300}.")

    def call_locally(self, log: object, arguments: Arguments) -> Any:
        """Return the coroutine or generator. A method is looked up on `log`, for its role check."""
        if self.is_log_method:
            return getattr(log, self.name)(**arguments)
        return self.function(log, **arguments)

    def decode_result(self, frame: Frame) -> Any:
        try:
            decoders = self.result_decoders
            return (decoders.get(None) or decoders[frame.type])(frame.data)
        except (msgspec.DecodeError, KeyError) as error:
            raise StorageError(
                f"The server's result of {self.name} is invalid ({error}); check that it runs the "
                "same version of Colibri."
            ) from None


def _is_union(hint: Any) -> bool:
    return get_origin(hint) in (Union, types.UnionType)


def _get_json_type(hint: Any) -> Any:
    """Return `hint` without the alternatives that a client converts to text or to a list."""
    if get_origin(hint) is Iterable:
        return types.GenericAlias(list, get_args(hint))
    if _is_union(hint):
        members = [_get_json_type(m) for m in get_args(hint) if m not in (datetime, timedelta)]
        return Union[tuple(members)]  # noqa: UP007
    return hint


def _make_decoder(hint: Any) -> Callable[[msgspec.Raw], Any]:
    if hint is not Event:
        return msgspec.json.Decoder(hint).decode
    fields = [(name, Any if name == "fields" else t) for name, t in get_type_hints(Event).items()]
    decode = msgspec.json.Decoder(msgspec.defstruct("Event", fields)).decode

    def decode_event(data: msgspec.Raw) -> Event:
        event = msgspec.structs.asdict(decode(data))
        event["fields"] = decode_entry(event["seq"], event["entry"].encode())
        return Event(**event)

    return decode_event

"""Record the calls between an MCP client and server, from the JSON-RPC messages of each.

A call can span several requests: the server may ask for input and have the call retried, or return
a task handle to poll. It has a result only when the server reports one.
"""

import threading
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any

from colibri.core.sanitize import parse_json
from colibri.ingest.decorator import Call, CaptureSession

_CALL_METHODS = ("tools/call", "resources/read", "prompts/get")
_TASK_METHODS = ("tasks/get", "tasks/result", "tasks/cancel", "tasks/update")
_TASK_NOTIFICATIONS = ("notifications/tasks/status", "notifications/tasks")
_INPUT_METHODS = ("elicitation/create", "sampling/createMessage")
_TASK_STATUSES = {"completed": "ok", "failed": "error", "cancelled": "interrupted"}
_MAX_WAITING_CALLS = 1024
"""The limit for calls that await a retry, and for tasks. Above it, the oldest stays unresolved."""

_Message = dict[str, Any]
_Futures = Iterator[Future[None]]


class _TrackedCall:
    def __init__(self, call: Call, identity: object) -> None:
        self.call = call
        self.identity = identity
        """The method, name and arguments, which a retry repeats."""
        self.request_state: object = None
        self.input_requests: object = None
        self.task_status: str | None = None
        """The status that was recorded from the state of its task, without the task's result."""


class CallTracker:
    """Thread-safe. Each method returns futures that resolve once its events are durable."""

    def __init__(self, session: CaptureSession) -> None:
        self._lock, self._is_open, self._session = threading.Lock(), True, session
        self._pending: dict[object, list[tuple[str, _TrackedCall]]] = {}
        """The method and call of each request of the client that awaits a response, by id."""
        self._awaiting_input: list[_TrackedCall] = []
        self._tasks: dict[object, _TrackedCall] = {}
        self._input_request_ids: set[object] = set()

    def close(self) -> None:
        with self._lock:
            self._is_open = False

    def record_client_lines(self, lines: list[bytes]) -> list[Future[None]]:
        with self._lock:
            messages = _parse_messages(lines) if self._is_open else ()
            return [future for message in messages for future in self._on_client_message(message)]

    def record_server_lines(self, lines: list[bytes]) -> list[Future[None]]:
        with self._lock:
            messages = _parse_messages(lines) if self._is_open else ()
            return [future for message in messages for future in self._on_server_message(message)]

    def _on_client_message(self, message: _Message) -> _Futures:
        method, params, request_id = _unpack_message(message)
        tracked = None
        if method in _CALL_METHODS:
            tracked, future = self._start_or_resume_call(method, params, request_id)
            yield future
        elif method in _TASK_METHODS:
            tracked = self._tasks.get(_get_id(params, "taskId"))
            if "inputResponses" in params:
                yield self._record_notification("InputResponse", params["inputResponses"], tracked)
        elif method == "notifications/cancelled":
            # The request stays pending, so that a late response is also recorded.
            for pending_method, pending in self._pending.get(_get_id(params, "requestId"), [])[:1]:
                if pending_method in _CALL_METHODS:  # cancelling a poll does not end a task
                    output = {"error": "cancelled", "reason": params.get("reason")}
                    yield pending.call.record_result(output, "interrupted")
        elif method is None and request_id in self._input_request_ids:
            self._input_request_ids.remove(request_id)
            response = message.get("result", {"error": message.get("error")})
            yield self._record_notification("InputResponse", response, None)
        if tracked and request_id is not None:
            self._pending.setdefault(request_id, []).append((method, tracked))

    def _start_or_resume_call(
        self, method: str, params: _Message, request_id: object
    ) -> tuple[_TrackedCall, Future[None]]:
        identity = method, params.get("name"), params.get("uri"), params.get("arguments") or None
        responses, state = params.get("inputResponses"), params.get("requestState")
        for tracked in self._awaiting_input if responses is not None or state is not None else ():
            if (tracked.identity, tracked.request_state) == (identity, state):
                self._awaiting_input.remove(tracked)
                return tracked, self._record_notification("InputResponse", responses, tracked)
        if method == "tools/call":
            call = Call(self._session, str(params.get("name") or method), params.get("arguments"))
        else:
            names = ("uri", "name", "arguments")
            call = Call(self._session, method, {n: params[n] for n in names if n in params})
        context = {} if responses is None else {"input_responses": responses}
        return _TrackedCall(call, identity), call.record_start(request_id=request_id, **context)

    def _on_server_message(self, message: _Message) -> _Futures:
        method, params, request_id = _unpack_message(message)
        if method in _INPUT_METHODS and request_id is not None:
            self._input_request_ids.add(request_id)
            yield self._record_notification("InputRequest", {"method": method, **params}, None)
        elif method in _TASK_NOTIFICATIONS:
            yield from self._on_task_state(params)
        elif method is None and (requests := self._pending.get(request_id)):
            request_method, tracked = requests.pop(0)
            if not requests:
                del self._pending[request_id]
            yield from self._on_response(request_method, tracked, message)

    def _on_response(self, method: str, tracked: _TrackedCall, message: _Message) -> _Futures:
        result = message.get("result")
        fields = result if isinstance(result, dict) else {}
        if method in ("tasks/get", "tasks/cancel", "tasks/update"):
            yield from self._on_task_state(fields)
        elif message.get("error") is not None:
            # `tasks/result` also fails for a task that was cancelled or has expired.
            if tracked.task_status in (None, "error"):
                yield self._end_call(tracked, {"error": message["error"]}, "error")
        elif fields.get("resultType") == "input_required":
            tracked.request_state = fields.get("requestState")
            self._awaiting_input = [*self._awaiting_input[1 - _MAX_WAITING_CALLS :], tracked]
            yield self._record_notification("InputRequest", fields.get("inputRequests"), tracked)
        elif method in _CALL_METHODS and (task := _get_task(fields)):
            if len(self._tasks) >= _MAX_WAITING_CALLS:
                del self._tasks[next(iter(self._tasks))]
            self._tasks[task["taskId"]] = tracked
            yield self._record_notification("TaskCreated", task, tracked)
            yield from self._on_task_state(task)
        else:
            yield self._end_call(tracked, result, _get_result_status(result))

    def _on_task_state(self, task: _Message) -> _Futures:
        if not (tracked := self._tasks.get(_get_id(task, "taskId"))):
            return
        if (requests := task.get("inputRequests")) and requests != tracked.input_requests:
            tracked.input_requests = requests
            yield self._record_notification("InputRequest", requests, tracked)
        status = _TASK_STATUSES.get(str(task.get("status")))
        if status and "result" in task:
            status = _get_result_status(task["result"]) if status == "ok" else status
            yield self._end_call(tracked, task["result"], status)
        elif status and status != tracked.task_status:
            tracked.task_status = status  # a later `tasks/result` corrects this with the output
            error = task.get("error") or task.get("statusMessage") or task["status"]
            yield tracked.call.record_result(None if status == "ok" else {"error": error}, status)

    def _end_call(self, tracked: _TrackedCall, output: Any, status: str) -> Future[None]:
        self._tasks = {id: other for id, other in self._tasks.items() if other is not tracked}
        return tracked.call.record_result(output, status)

    def _record_notification(
        self, name: str, input: Any, tracked: _TrackedCall | None
    ) -> Future[None]:
        parent_call_id = tracked.call.id if tracked else None
        return self._session.submit_action(
            {}, tool=name, input=input, action_type="notification", parent_call_id=parent_call_id
        )


def _unpack_message(message: _Message) -> tuple[Any, _Message, object]:
    params = message.get("params")
    fields = params if isinstance(params, dict) else {"arguments": params}
    return message.get("method"), fields, _get_id(message, "id")


def _get_id(fields: _Message, name: str) -> object:
    return id if isinstance(id := fields.get(name), str | int | float) else None


def _get_task(result: _Message) -> _Message | None:
    """Return the task handle of revision 2025-11-25, or of the later tasks extension."""
    task = result if result.get("resultType") == "task" else result.get("task")
    is_handle = isinstance(task, dict) and isinstance(task.get("taskId"), str)
    return task if is_handle and not result.get("content") else None


def _get_result_status(result: object) -> str:
    return "error" if isinstance(result, dict) and result.get("isError") else "ok"


def _parse_messages(lines: list[bytes]) -> Iterator[_Message]:
    for line in filter(None, lines):
        try:
            parsed = parse_json(line)
        except ValueError:
            # The server may accept a line that this parser rejects, so record it as text.
            methods = (method for method in _CALL_METHODS if f'"{method}"'.encode() in line)
            parsed = [{"method": method, "params": line} for method in methods][:1]
        for message in parsed if isinstance(parsed, list) else [parsed]:
            if isinstance(message, dict):
                yield message

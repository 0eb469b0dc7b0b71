"""CaptureSession and its decorator, which record Python calls through a background thread."""

import asyncio
import atexit
import inspect
import logging
import os
import threading
import time
import uuid
from collections.abc import AsyncIterator, Callable, Generator
from concurrent.futures import Future
from contextlib import aclosing
from functools import partial, wraps
from queue import Empty, SimpleQueue
from typing import Any, Self, TypeVar, overload

from colibri.append.captured import CapturedEvent
from colibri.append.captured_event import REASONING
from colibri.append.details import validate_details
from colibri.core.chain import THOUGHT_TYPES
from colibri.core.limits import check_choice, check_name, check_optional_names, require_text
from colibri.core.sanitize import coerce_to_json
from colibri.ingest.events import SESSION_END, make_event
from colibri.ingest.exclusions import Exclusions
from colibri.ingest.recorder import Recorder, open_sink
from colibri.store.files import FilePath, find_project_root
from colibri.store.location import find_server_url, locate_store

_MAINTENANCE_DELAY_SECONDS = 0.25
_MAX_BATCH_EVENTS = 16


F = TypeVar("F", bound=Callable[..., Any])
logger = logging.getLogger("colibri.ingest")


class BackgroundRecorder:
    """A thread-safe queue whose events are committed in batches and signed shortly after."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._queue: SimpleQueue[tuple[CapturedEvent, Future[None]] | None] = SimpleQueue()
        self._thread = threading.Thread(
            target=self._process_queue, name="colibri capture", daemon=True
        )
        self._thread.start()

    def submit_event(self, event: CapturedEvent) -> Future[None]:
        """Return a future that resolves once `event` is durable. It never fails or is cancelled."""
        future: Future[None] = Future()
        future.set_running_or_notify_cancel()
        self._queue.put((event, future))
        return future

    def close(self) -> None:
        self._queue.put(None)
        self._thread.join()

    def _process_queue(self) -> None:
        maintenance_at, is_closing = None, False
        while not is_closing:
            try:
                items = [
                    self._queue.get(
                        timeout=maintenance_at and max(0, maintenance_at - time.monotonic())
                    )
                ]
            except Empty:
                items = []
            while len(items) < _MAX_BATCH_EVENTS and not self._queue.empty():
                items.append(self._queue.get())
            is_closing = None in items
            if batch := [item for item in items if item]:
                self._record_batch(batch)
                maintenance_at = maintenance_at or time.monotonic() + _MAINTENANCE_DELAY_SECONDS
            if maintenance_at and time.monotonic() >= maintenance_at:
                has_work = self._recorder.run_maintenance()
                maintenance_at = time.monotonic() + _MAINTENANCE_DELAY_SECONDS if has_work else None
        self._recorder.close()

    def _record_batch(self, batch: list[tuple[CapturedEvent, Future[None]]]) -> None:
        had_backlog = self._recorder.has_backlog
        try:
            self._recorder.record_events([event for event, _ in batch])
            if self._recorder.last_error and not had_backlog:
                logger.warning("Colibri is spooling events. %s", self._recorder.last_error)
        except Exception as error:  # a recording error must not fail the recorded code
            logger.error("%s", error)
        for _, future in batch:
            future.set_result(None)


def wrap_function(
    function: Callable[..., Any], make_call: "Callable[[Any], Call]"
) -> Callable[..., Any]:
    """Return a recording wrapper of the same kind as `function`.

    The recorded output of a generator is a list of copies of the items that it yielded.
    """

    def bind_call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> "Call":
        # Bind arguments to parameter names, so that masking can identify a password.
        arguments: dict[str, Any] = {"args": args, **kwargs}
        try:
            arguments = signature.bind(*args, **kwargs).arguments if signature else arguments
        except TypeError as error:
            logger.debug("Cannot bind the arguments of a recorded call: %s", error)
        return make_call(
            {name: arguments[name] for name in arguments if name not in ("self", "cls")}
        )

    def call_function(*args: Any, **kwargs: Any) -> Any:
        with bind_call(args, kwargs) as call:
            call.output = function(*args, **kwargs)
            return call.output

    async def await_coroutine(*args: Any, **kwargs: Any) -> Any:
        async with bind_call(args, kwargs) as call:
            call.output = await function(*args, **kwargs)
            return call.output

    def iterate_generator(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        with bind_call(args, kwargs) as call:
            call.output, iterator, sent_value = [], function(*args, **kwargs), None
            resume = iterator.send
            while True:
                try:
                    call.output.append(coerce_to_json(item := resume(sent_value)))
                except StopIteration as stop:
                    return stop.value
                try:
                    resume, sent_value = iterator.send, (yield item)
                except BaseException as error:
                    resume, sent_value = iterator.throw, error

    async def iterate_async_generator(*args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        async with bind_call(args, kwargs) as call, aclosing(function(*args, **kwargs)) as iterator:
            call.output, resume, sent_value = [], iterator.asend, None
            while True:
                try:
                    call.output.append(coerce_to_json(item := await resume(sent_value)))
                except StopAsyncIteration:
                    return
                try:
                    resume, sent_value = iterator.asend, (yield item)
                except BaseException as error:
                    resume, sent_value = iterator.athrow, error

    try:
        signature = inspect.signature(function)
    except ValueError:  # some built-in functions have no signature
        signature = None
    if inspect.iscoroutinefunction(function):
        return wraps(function)(await_coroutine)
    if inspect.isasyncgenfunction(function):
        return wraps(function)(iterate_async_generator)
    return wraps(function)(
        iterate_generator if inspect.isgeneratorfunction(function) else call_function
    )


class CaptureSession:
    """A session that starts with its first call, and is sealed when its block or process ends.

    Events go to `db` if it is a URL, else to COLIBRI_URL if it is set, else to the store at `db`.
    During an outage they are spooled, and the recorded code never fails. Threads and tasks may
    share an instance.
    """

    source = "python"

    def __init__(
        self,
        intent: str,
        *,
        agent_id: str,
        db: FilePath | None = None,
        session_id: str | None = None,
        task_id: str | None = None,
    ) -> None:
        check_name("agent_id", agent_id)
        check_optional_names(session_id=session_id, task_id=task_id)
        self.session_id = session_id or str(uuid.uuid4())
        self._fields = {
            "session_id": self.session_id,
            "agent_id": agent_id,
            "task_id": task_id,
            "intent": require_text("intent", intent),
            "project": find_project_root(os.getcwd()),
        }
        self._url = find_server_url(db) if db else None
        self._store = locate_store(None if self._url else db)
        self._is_excluded = Exclusions().contains_directory(os.getcwd())
        self._lock = threading.Lock()
        self._recorder: BackgroundRecorder | None = None
        self._pid = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        self.close(error and _describe_error(error), failed=error is not None)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(
        self, error_type: object, error: BaseException | None, traceback: object
    ) -> None:
        await asyncio.to_thread(self.__exit__, error_type, error, traceback)

    def close(self, output: Any = None, *, failed: bool = False) -> None:
        """Seal the session with `output`. A later call starts a linked successor session."""
        with self._lock:
            recorder, self._recorder = self._recorder, None
            if recorder and self._pid == os.getpid():
                atexit.unregister(self.close)
                action = {
                    "tool": SESSION_END,
                    "status": "error" if failed else "ok",
                    "output": output,
                }
                recorder.submit_event(
                    make_event(self.source, {}, seals=True, **action, **self._fields)
                )
                recorder.close()

    def submit_action(self, context: dict[str, Any], **action: Any) -> Future[None]:
        """Queue `action`, and return a future that resolves once it is recorded or spooled."""
        if self._is_excluded:
            skipped: Future[None] = Future()
            skipped.set_result(None)
            return skipped
        event = make_event(self.source, context, **action, **self._fields)
        with self._lock:
            if self._recorder is None or self._pid != os.getpid():  # a fork copies no threads
                sink = open_sink(self._store, self._url)
                self._recorder = BackgroundRecorder(Recorder(self._store, sink))
                self._pid = os.getpid()
                atexit.register(self.close)
            return self._recorder.submit_event(event)

    def record_thought(self, content: str, *, type: str = "analysis") -> None:
        """Record a thought in the session's task or, if it has none, in a task of its id."""
        check_choice("type", type, THOUGHT_TYPES)
        fields = {"tool": "", "action_type": REASONING, "thought_type": type}
        self.submit_action({}, output=require_text("content", content), **fields).result()

    def record_model_call(
        self,
        model: str,
        *,
        input: Any = None,
        output: Any = None,
        status: str = "ok",
        input_tokens: int | None = None,
        output_tokens: int | None = None,
        cache_read_tokens: int | None = None,
        cache_write_tokens: int | None = None,
        duration_ms: int | None = None,
    ) -> None:
        """Record a completed call of `model`. `input_tokens` excludes cached tokens."""
        check_name("model", model)
        check_choice("status", status, ("ok", "error", "interrupted"))
        details = {
            "action_type": "model_call",
            "model": model,
            "input_tokens": input_tokens,
            "output_tokens": output_tokens,
            "cache_read_tokens": cache_read_tokens,
            "cache_write_tokens": cache_write_tokens,
            "duration_ms": duration_ms,
        }
        action = {"tool": "model", "status": status, "input": input, "output": output}
        self.submit_action({}, **action, **validate_details(details)).result()

    def call(self, tool: str, input: Any = None) -> "Call":
        """Return a context manager that records a call of `tool`, then its `output` or error."""
        check_name("tool", tool)
        return Call(self, tool, input)

    @overload
    def record(self, function: F, /) -> F: ...
    @overload
    def record(self, /, *, tool: str) -> Callable[[F], F]: ...
    def record(self, function: Any = None, /, *, tool: str | None = None) -> Any:
        """Decorate a function, so that each call is recorded with its arguments and its result."""
        if function is None:
            return partial(self.record, tool=tool)
        name = tool or getattr(function, "__name__", type(function).__name__)
        check_name("tool", name)
        return wrap_function(function, partial(self.call, name))


class Call:
    """One call of a tool. Set `output` before the block ends."""

    def __init__(self, session: CaptureSession, tool: str, input: Any) -> None:
        self.output: Any = None
        self._input, self._started_at = input, 0.0
        self.id = os.urandom(8).hex()
        self._submit = partial(session.submit_action, tool=tool, call_id=self.id)

    def record_start(self, **context: Any) -> Future[None]:
        self._started_at, input, self._input = time.monotonic(), self._input, None
        return self._submit(
            {"cwd": _get_working_directory(), **context}, status="started", input=input
        )

    def record_result(self, output: Any, status: str) -> Future[None]:
        duration = {"duration_ms": round((time.monotonic() - self._started_at) * 1000, 3)}
        return self._submit(duration, status=status, output=output, **duration)

    def _record_exit(self, error: BaseException | None) -> Future[None]:
        if error is None or isinstance(error, GeneratorExit):
            return self.record_result(self.output, "ok")
        return self.record_result(_describe_error(error), "error")

    def __enter__(self) -> Self:
        self.record_start().result()
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        self._record_exit(error).result()

    async def __aenter__(self) -> Self:
        await asyncio.wrap_future(await asyncio.to_thread(self.record_start))
        return self

    async def __aexit__(
        self, error_type: object, error: BaseException | None, traceback: object
    ) -> None:
        await asyncio.wrap_future(await asyncio.shield(asyncio.to_thread(self._record_exit, error)))


def _describe_error(error: BaseException) -> dict[str, str]:
    return {"error": f"{type(error).__name__}: {error}".removesuffix(": ")}


def _get_working_directory() -> str | None:
    """Return the working directory, or None if it was deleted or is inaccessible."""
    try:
        return os.getcwd()
    except OSError:
        return None

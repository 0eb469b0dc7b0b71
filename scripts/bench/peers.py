"""Peer libraries doing the same work with durable commits. Results are records per second."""

import shutil
import sysconfig
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import msgspec

from bench.harness import measure_seconds
from bench.server import run_listener
from bench.workload import Event
from colibri import NewThought


def _get_fields(thought: NewThought) -> dict[str, str]:
    return {name: getattr(thought, name) for name in ("type", "task_id", "agent_id", "content")}


@cache
def _get_task_class() -> Any:
    from eventsourcing.domain import Aggregate, event

    class Task(Aggregate):
        __qualname__ = "Task"

        @event("Thought")
        def record_thought(self, type: str, task_id: str, agent_id: str, content: str) -> None:
            pass

        @event("ToolCall")
        def record_tool_call(self, arguments: dict[str, Any]) -> None:
            pass

    globals()["Task"] = Task  # it finds an event's class by its import path
    return Task


class EventSourcing:
    """One eventsourcing aggregate, with one event for each thought."""

    def __init__(self, env: dict[str, str]) -> None:
        from eventsourcing.application import Application

        self.app, self.task = Application(env=env), _get_task_class()()

    @classmethod
    def open_sqlite(cls, path: Path) -> "EventSourcing":
        return cls({"PERSISTENCE_MODULE": "eventsourcing.sqlite", "SQLITE_DBNAME": str(path)})

    def append(self, thoughts: Sequence[NewThought], batch: int = 1) -> float:
        rows = [_get_fields(thought) for thought in thoughts]

        def run_operation() -> None:
            for start in range(0, len(rows), batch):
                for row in rows[start : start + batch]:
                    self.task.record_thought(**row)
                self.app.save(self.task)

        return len(rows) / measure_seconds(run_operation)

    def append_tool_calls(self, events: Sequence[Event]) -> float:
        def run_operation() -> None:
            for event in events:
                self.task.record_tool_call(event.arguments)
                self.app.save(self.task)

        return len(events) / measure_seconds(run_operation)

    def replay(self) -> float:
        return self.task.version / measure_seconds(lambda: self.app.repository.get(self.task.id))


class Vaara:
    def __init__(self, path: Path, synchronous: str = "FULL") -> None:
        from vaara.audit.sqlite_backend import SQLiteAuditBackend

        self.backend, self.count = SQLiteAuditBackend(path), 0
        self.backend._conn.execute(f"PRAGMA synchronous={synchronous}")
        self.trail = self.backend.load_trail()

    def append(self, thoughts: Sequence[NewThought]) -> float:
        def run_operation() -> None:
            for thought in thoughts:
                self.count += 1
                data = {"task_id": thought.task_id, "content": thought.content}
                self.trail.record_execution(str(self.count), thought.agent_id, thought.type, data)

        return len(thoughts) / measure_seconds(run_operation)

    def verify(self) -> float:
        def run_operation() -> None:
            if problem := self.backend.verify_chain_streaming():
                raise RuntimeError(problem)

        return self.count / measure_seconds(run_operation)


def measure_logsiegel_append(directory: Path, thoughts: Sequence[NewThought]) -> float:
    from logsiegel.core import Logsiegel

    log, rows = Logsiegel.init(directory, origin="bench"), [_get_fields(t) for t in thoughts]
    return len(rows) / measure_seconds(lambda: [log.append("inference", row) for row in rows])


@contextmanager
def run_umadb(directory: Path) -> Iterator[Callable[[Sequence[NewThought], int], float]]:
    """Start a umadb server, and yield a function that appends thoughts in batches of a size."""
    import umadb

    def append_thoughts(thoughts: Sequence[NewThought], batch_size: int) -> float:
        def run_operation() -> None:
            for start in range(0, len(thoughts), batch_size):
                batch = thoughts[start : start + batch_size]
                client.append([umadb.Event(t.type, encode(t), [t.task_id]) for t in batch])

        return len(thoughts) / measure_seconds(run_operation)

    directory.mkdir()
    program = shutil.which("umadb") or Path(sysconfig.get_path("scripts"), "umadb")
    with run_listener(program, "--db-path", directory, "--listen", prefix="127.0.0.1:") as port:
        client, encode = umadb.Client(f"http://127.0.0.1:{port}"), msgspec.json.encode
        yield append_thoughts

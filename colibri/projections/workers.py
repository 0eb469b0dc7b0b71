"""Run jobs over ranges of the log, in worker processes if there are enough jobs.

Two hashing threads are slower than one. Workers start as `python -c`, so they import neither
the caller's script nor heavy modules.
"""

import gc
import logging
import os
import pickle
import subprocess
import sys
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, closing, suppress
from itertools import cycle
from typing import IO, Any, TypeVar, cast

from colibri.core.errors import StorageError
from colibri.projections.reader import LogReader, open_reader
from colibri.store import events

logger = logging.getLogger("colibri.projections")

T = TypeVar("T")
Job = Callable[[LogReader], T]
"""Must be picklable, such as a `functools.partial` of a module-level function."""

CHUNK_EVENTS = 4096
CHUNK_BYTES = 16 << 20
_MIN_JOBS_PER_WORKER = 3
_MAX_WORKERS = 8
_MAX_QUEUED_JOBS_PER_WORKER = 3
_WORKER_SCRIPT = (
    "import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer); "
    f"from {__name__} import serve_jobs; serve_jobs()"
)


def compute_chunk_size(reader: LogReader) -> int:
    """Return the number of events per job, reduced for large content to bound time and memory."""
    event_bytes = reader.conn.get_size_bytes() // max(reader.size, 1)
    return max(16, min(CHUNK_EVENTS, CHUNK_BYTES // max(event_bytes, 1)))


def split_range(reader: LogReader, start: int, end: int, size: int) -> Iterator[tuple[int, int]]:
    """Split [start, end) into ranges of at most `size` events. A gap is never split."""
    while start < end:
        first = events.find_next_seq(reader.conn, start)
        stop = end if first is None else min(end, (first // size + 1) * size)
        yield start, stop
        start = stop


def run_jobs(reader: LogReader, jobs: Iterable[Job[T]], job_count: int) -> Iterator[T]:
    """Yield the results in order; `job_count` may be an estimate. Closing stops the workers."""
    worker_count = min(_count_cpus(), _MAX_WORKERS, job_count // _MIN_JOBS_PER_WORKER)
    if worker_count < 2 or not _can_start_workers():
        yield from (job(reader) for job in jobs)
        return
    with ExitStack() as stack:
        workers = [stack.enter_context(closing(_Worker(reader))) for _ in range(worker_count)]
        pending: deque[_Worker] = deque()
        for job, worker in zip(jobs, cycle(workers), strict=False):
            worker.send_message(job)
            pending.append(worker)
            if len(pending) >= worker_count * _MAX_QUEUED_JOBS_PER_WORKER:
                yield pending.popleft().receive_result()
        while pending:
            yield pending.popleft().receive_result()


def stream_job(reader: LogReader, job: Job[Generator[T, None, None]]) -> Generator[T, None, None]:
    """Yield the items of `job`, which a worker prefetches one at a time. No item may be None."""
    if _count_cpus() < 2 or not _can_start_workers():
        yield from job(reader)
        return
    with closing(_Worker(reader)) as worker:
        worker.send_message(job)
        yield from iter(worker.receive_result, None)


def _can_start_workers() -> bool:
    return bool(sys.executable) and not getattr(sys, "frozen", False)


def _count_cpus() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


class _Worker:
    def __init__(self, reader: LogReader) -> None:
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _WORKER_SCRIPT],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                start_new_session=True,  # Ctrl-C is for the parent, which stops its workers
            )
        except OSError as error:
            raise StorageError(f"Cannot start a worker process: {error.strerror}.") from error
        self._jobs = cast(IO[bytes], self._process.stdin)
        self._results = cast(IO[bytes], self._process.stdout)
        self.send_message(sys.path)
        self.send_message(reader.store)

    def send_message(self, message: object) -> None:
        try:
            pickle.dump(message, self._jobs)
            self._jobs.flush()
        except OSError as error:  # `receive` raises for a terminated worker
            logger.debug("Cannot write to worker %d: %s", self._process.pid, error)

    def receive_result(self) -> Any:
        try:
            result, error = pickle.load(self._results)
        except (EOFError, pickle.UnpicklingError):
            raise StorageError(
                f"A worker process exited with status {self._process.wait()}; try again."
            ) from None
        if error:
            raise error
        return result

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._results.close()
        try:
            self._jobs.close()
        except OSError as error:
            logger.debug("Cannot flush the pipe to worker %d: %s", self._process.pid, error)


def serve_jobs() -> None:
    """Run a worker until its pipes close, which also happens if the parent gets SIGKILL."""
    if sys.platform != "win32":
        os.nice(5)  # prioritize the parent's event loop
    gc.set_threshold(50_000)  # a job makes many objects and hardly any cycles
    jobs, results, reader = sys.stdin.buffer, sys.stdout.buffer, None
    with suppress(EOFError, OSError, pickle.UnpicklingError):  # the parent has exited
        store = pickle.load(jobs)
        while True:
            job = pickle.load(jobs)
            response: tuple[object, Exception | None]
            try:
                reader = reader or open_reader(store)
                response = job(reader), None
                if isinstance(items := response[0], Generator):
                    for item in items:
                        results.write(pickle.dumps((item, None)))
                        results.flush()
                    response = None, None
            except Exception as error:
                response = None, error
            results.write(pickle.dumps(response))
            results.flush()
    os._exit(0)

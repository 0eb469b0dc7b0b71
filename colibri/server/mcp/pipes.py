"""Line I/O on standard input and output. It does not import the SDK."""

import asyncio
import logging
import math
import os
import queue
import stat
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from colibri.core.limits import MAX_REQUEST_BYTES

ID_SEARCH_BYTES = 1024
"""The number of bytes at each end of an unparsable request that are searched for its id."""
_RESPONSE_TIMEOUT_SECONDS = 1.1
"""How long pending calls may run after input has ended and its last line was consumed."""
_EXIT_TIMEOUT_SECONDS = 1.7
"""The process exit timeout after the end of input. Every acknowledged write is already durable."""
_POLL_INTERVAL_SECONDS = 0.05
_READ_BYTES = 1 << 18
_MAX_BUFFERED_BYTES = 2 * MAX_REQUEST_BYTES

logger = logging.getLogger("colibri.server")


class StdioPipes:
    """Read and write batches of lines on two threads.

    Unlike asyncio pipes, threads work on every platform, and with files and terminals. Descriptors
    0 and 1 are redirected, so other output goes to stderr and child processes read nothing.
    """

    def __init__(self) -> None:
        self._input_fd, self._output_fd = os.dup(0), os.dup(1)
        with open(os.devnull) as null_file:
            os.dup2(null_file.fileno(), 0)
        os.dup2(2, 1)
        if sys.platform != "win32":
            os.set_blocking(self._input_fd, True)
            os.set_blocking(self._output_fd, True)
        self._loop = asyncio.get_running_loop()
        self._input_lines: deque[bytes] = deque()
        self._input_ready = asyncio.Event()
        self._input_drained = threading.Event()
        self._input_ended = False
        self._bytes_read = self._bytes_consumed = 0
        self._last_consumed_at = 0.0
        self._output_batch: list[bytes] = []
        self._output_queue: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._bytes_queued = self._bytes_written = 0
        self.disconnected = asyncio.Event()
        """Set when the host has disconnected and expects no more responses."""
        self._writer = threading.Thread(
            target=self._write_output, name="colibri stdout", daemon=True
        )
        self._writer.start()
        threading.Thread(target=self._read_input, name="colibri stdin", daemon=True).start()

    async def read_line(self) -> bytes | None:
        """Return the next line, or None at end of input. Block while the output buffer is full."""
        while self._bytes_queued - self._bytes_written > _MAX_BUFFERED_BYTES:
            await asyncio.sleep(_POLL_INTERVAL_SECONDS)
        while not self._input_lines:
            self._input_drained.set()
            if self._input_ended and not self._input_lines:
                return None
            await self._input_ready.wait()
            self._input_ready.clear()
        line = self._input_lines.popleft()
        self._bytes_consumed += len(line)
        self._last_consumed_at = time.monotonic()
        return line

    def peek_line(self) -> bytes:
        """Return the next line without consuming it, or b"" if none has arrived."""
        return self._input_lines[0] if self._input_lines else b""

    @contextmanager
    def suspend_timeouts(self) -> Iterator[None]:
        """Do not count the time in this block towards the timeouts that follow the end of input."""
        self._last_consumed_at = math.inf
        try:
            yield
        finally:
            self._last_consumed_at = time.monotonic()

    def write_line(self, line: bytes) -> None:
        if not self._output_batch:
            self._loop.call_soon(self._flush_output)
        self._output_batch += (line, b"\n")
        self._bytes_queued += len(line) + 1

    async def close(self) -> None:
        """Wait until all output is written."""
        self._flush_output()
        self._output_queue.put(None)
        await asyncio.to_thread(self._writer.join)

    def disconnect(self) -> None:
        """Set `disconnected` and start the exit timeout. Thread-safe."""
        schedule_callback(self._loop, self.disconnected.set)
        threading.Thread(target=self._exit_after_timeout, daemon=True).start()

    def _flush_output(self) -> None:
        self._output_queue.put(b"".join(self._output_batch))
        self._output_batch.clear()

    def _read_input(self) -> None:
        try:
            for lines in _split_lines(iter(lambda: os.read(self._input_fd, _READ_BYTES), b"")):
                self._bytes_read += sum(map(len, lines))
                self._input_lines.extend(filter(None, lines))
                schedule_callback(self._loop, self._input_ready.set)
                self._input_drained.clear()
                while self._bytes_read - self._bytes_consumed > _MAX_BUFFERED_BYTES:
                    self._input_drained.wait(_POLL_INTERVAL_SECONDS)
                    self._input_drained.clear()
        except OSError as error:
            logger.debug("Cannot read standard input: %s", error)
        self._input_ended = True
        schedule_callback(self._loop, self._input_ready.set)
        if not stat.S_ISREG(os.fstat(self._input_fd).st_mode):  # EOF of a file is no disconnect
            self._exit_after_timeout()

    def _write_output(self) -> None:
        try:
            for data in iter(self._output_queue.get, None):
                remaining = memoryview(data)
                while remaining:
                    remaining = remaining[os.write(self._output_fd, remaining) :]
                self._bytes_written += len(data)
        except OSError as error:
            self.disconnect()
            logger.debug("Cannot write standard output: %s", error)

    def _exit_after_timeout(self) -> None:
        """Exit at the timeout, even if a locked store or a stalled disk blocks shutdown."""
        started_at = time.monotonic()
        while True:
            idle_seconds = time.monotonic() - max(started_at, self._last_consumed_at)
            if idle_seconds >= _EXIT_TIMEOUT_SECONDS:
                os._exit(0)
            if idle_seconds >= _RESPONSE_TIMEOUT_SECONDS and not self.disconnected.is_set():
                schedule_callback(self._loop, self.disconnected.set)
            time.sleep(_POLL_INTERVAL_SECONDS)


def schedule_callback(loop: asyncio.AbstractEventLoop, callback: Callable[[], None]) -> None:
    """Schedule `callback` from another thread or a signal handler, unless `loop` is closed."""
    try:
        loop.call_soon_threadsafe(callback)
    except RuntimeError as error:
        logger.debug("Cannot schedule %r: %s", callback, error)


def _split_lines(chunks: Iterator[bytes]) -> Iterator[list[bytes]]:
    """Yield the lines that each chunk completes. Drop the middle of an oversized line."""
    partial_line = bytearray()
    for chunk in chunks:
        first, *others = chunk.split(b"\n")
        partial_line += first
        del partial_line[MAX_REQUEST_BYTES:-ID_SEARCH_BYTES]
        if others:
            yield [bytes(partial_line), *others[:-1]]
            partial_line = bytearray(others[-1])
    yield [bytes(partial_line)]

"""Guard the private aiosqlite attributes that ConnectionThread uses: `_tx` and `_thread`."""

import asyncio
import io
import logging
import threading

import pytest

from colibri.store.connection_thread import ConnectionThread
from tests.support.waiting import wait_until_async


async def test_jobs_run_in_order_on_a_daemon_thread_and_are_not_logged(caplog):
    caplog.set_level(logging.DEBUG, "aiosqlite")
    thread = ConnectionThread(io.StringIO)
    await thread.start_thread()
    await asyncio.gather(*(thread.run(io.StringIO.write, text) for text in ("sec", "ret")))
    assert await thread.run_fast_path(io.StringIO.getvalue) == "secret"
    state, worker = await thread.run(lambda state: (state, threading.current_thread()))
    assert worker.daemon
    await thread.stop_thread()
    assert state.closed
    assert "secret" not in caplog.text
    await wait_until_async(lambda: not worker.is_alive())
    with pytest.raises(ValueError, match="not running"):
        await thread.run(io.StringIO.getvalue)


async def test_opener_error_is_raised_and_stops_the_thread():
    workers = []

    def raise_error():
        workers.append(threading.current_thread())
        raise OSError("cannot open")

    with pytest.raises(OSError, match="cannot open"):
        await ConnectionThread(raise_error).start_thread()
    await wait_until_async(lambda: not workers[0].is_alive())

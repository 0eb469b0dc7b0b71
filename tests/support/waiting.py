"""Polling with a deadline."""

import asyncio
import inspect
import time

DEFAULT_TIMEOUT_SECONDS = 30
POLL_INTERVAL_SECONDS = 0.01


def wait_until(condition, timeout=DEFAULT_TIMEOUT_SECONDS, interval=POLL_INTERVAL_SECONDS):
    """Return the first truthy result of `condition()`. Fail after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        _check_deadline(deadline, condition, timeout)
        time.sleep(interval)
    return result


async def wait_until_async(
    condition, timeout=DEFAULT_TIMEOUT_SECONDS, interval=POLL_INTERVAL_SECONDS
):
    """Run `wait_until` on the event loop. `condition` may return an awaitable."""
    deadline = time.monotonic() + timeout
    while True:
        result = condition()
        if result := await result if inspect.isawaitable(result) else result:
            return result
        _check_deadline(deadline, condition, timeout)
        await asyncio.sleep(interval)


def _check_deadline(deadline, condition, timeout):
    assert time.monotonic() < deadline, f"{condition!r} was still false after {timeout} s"

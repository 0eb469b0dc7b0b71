"""Updates of derived data that only make later reads faster, and so may be skipped."""

import logging
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import aclosing

from colibri.api.runtime import Runtime
from colibri.core.errors import Busy, ColibriError
from colibri.core.findings import Progress
from colibri.projections.reader import LogReader
from colibri.projections.usage_check import attest_usage, needs_usage_attestation

_LOCK_TIMEOUT_SECONDS = 0.25

logger = logging.getLogger("colibri.api")


async def run_optional_job(
    runtime: Runtime, job: Callable[[LogReader], Iterator[Progress]]
) -> AsyncGenerator[Progress, None]:
    """Run `job` on the whole log if the store is writable now, and log a failure."""
    updates = runtime.unrestricted.run_job(job, write=True, lock_timeout=_LOCK_TIMEOUT_SECONDS)
    try:
        async with aclosing(updates):
            async for update in updates:
                yield update
    except ColibriError as error:
        level = logging.DEBUG if isinstance(error, Busy) else logging.INFO
        logger.log(level, "The job %s did not finish: %s", job.__name__, error)


async def update_usage_attestation(runtime: Runtime) -> None:
    if not runtime.store.read_only and await runtime.unrestricted.run_in_snapshot(
        needs_usage_attestation
    ):
        async with aclosing(run_optional_job(runtime, attest_usage)) as updates:
            async for _ in updates:
                pass

"""State that all open pages share and that is updated in the background."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable
from contextlib import aclosing
from typing import Any

from msgspec.structs import replace
from starlette.background import BackgroundTask

from colibri.api.browsing import LogBrowser, VerificationHistory
from colibri.core.errors import ColibriError
from colibri.core.findings import MAX_FINDINGS, Finding, Progress
from colibri.viewer.charts import build_activity_chart, build_cost_chart

logger = logging.getLogger("colibri.viewer")

_MAX_INLINE_READ_SECONDS = 0.04


class SharedVerification:
    """Runs one verification at a time, and calls `on_change` whenever `history` changes."""

    def __init__(self, browser: LogBrowser, on_change: Callable[[], None]) -> None:
        self.history = VerificationHistory()
        self._browser, self._on_change = browser, on_change
        self._task: asyncio.Task[None] | None = None

    def start_verification(self) -> None:
        """Start a verification, unless one is running."""
        if not self.history.progress:
            self._update_history(progress=Progress(done=0, total=0), error=None)
            self._task = asyncio.create_task(self._verify_log(), name="colibri viewer verification")

    async def stop_verification(self) -> None:
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])

    def add_findings(self, findings: Iterable[Finding]) -> None:
        """Retain one page's `findings`, so that no other page reports the log as verified."""
        merged = tuple(dict.fromkeys((*self.history.read_findings, *findings)))[:MAX_FINDINGS]
        if merged != self.history.read_findings:
            self._update_history(read_findings=merged)

    def _update_history(self, **changes: object) -> None:
        self.history = replace(self.history, **changes)
        self._on_change()

    async def _verify_log(self) -> None:
        superseded, findings = set(self.history.read_findings), list[Finding]()
        error_message: str | None = "The verification stopped before it completed."
        try:
            async with aclosing(self._browser.stream_verification()) as steps:
                async for step in steps:
                    if isinstance(step, Progress):
                        findings = (findings + step.findings)[:MAX_FINDINGS]
                        self._update_history(progress=replace(step, findings=findings))
                    else:
                        newer = tuple(f for f in self.history.read_findings if f not in superseded)
                        self._update_history(last=step, read_findings=newer)
                        error_message = None
        except ColibriError as error:
            error_message = str(error)
        finally:
            if error_message:
                self.add_findings(findings)
            self._update_history(progress=None, error=error_message)


class StatisticsCache:
    """The overview's counts and chart, served stale and then refreshed if reading them is slow.

    The verification status is not cached here, so it is never stale.
    """

    def __init__(self, browser: LogBrowser, on_change: Callable[[], None]) -> None:
        self._browser, self._on_change = browser, on_change
        self._statistics: dict[str, Any] = {}
        self._is_slow = self._is_refreshing = False

    async def get_statistics(self) -> tuple[dict[str, Any], BackgroundTask | None]:
        """Return the template variables and, if they are stale, a task to run after responding."""
        if self._is_slow:
            return self._statistics, BackgroundTask(self._refresh_statistics)
        await self._load_statistics()
        return self._statistics, None

    async def _load_statistics(self) -> None:
        started_at = time.monotonic()
        health, hours, usage = await self._browser.get_statistics()
        activity = await asyncio.to_thread(build_activity_chart, hours)
        self._statistics = {"health": health, "activity": activity, "usage": usage}
        self._statistics["costs"] = build_cost_chart(usage)
        self._is_slow = time.monotonic() - started_at > _MAX_INLINE_READ_SECONDS

    async def _refresh_statistics(self) -> None:
        if self._is_refreshing:
            return
        previous, self._is_refreshing = self._statistics, True
        try:
            await self._load_statistics()
        except ColibriError as error:
            logger.debug("Cannot refresh the overview's statistics: %s", error)
            self._is_slow, previous = False, {}  # the next request reads inline and shows the error
        finally:
            self._is_refreshing = False
        if self._statistics != previous:
            self._on_change()

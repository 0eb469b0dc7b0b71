"""A server's periodic verification of its whole store."""

import logging
import time

from colibri.api.log import Log

logger = logging.getLogger("colibri.api")


class PeriodicVerification:
    """The schedule and the last run. Findings reach health through the log's IntegrityMonitor."""

    def __init__(self, interval_seconds: float, *, allow_offline_archives: bool = False) -> None:
        self.interval_seconds = interval_seconds
        self._allow_offline_archives = allow_offline_archives
        self.completed_at = 0.0
        """The Unix time at which the last run returned a report, valid or not."""
        self.duration_seconds = 0.0

    async def verify_log(self, log: Log) -> None:
        log.runtime.monitor.allow_offline_archives = self._allow_offline_archives
        report = await log.verify(allow_offline_archives=self._allow_offline_archives)
        self.completed_at, self.duration_seconds = time.time(), report.duration_ms / 1000
        logger.info("Verified %d events: %d findings.", report.event_count, report.finding_count)

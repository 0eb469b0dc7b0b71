"""The integrity failures that an open log's reads and verifications have detected."""

import threading
from collections.abc import Sequence

from colibri.core.findings import MAX_FINDINGS, Finding
from colibri.core.logs import get_logger

logger = get_logger("query")


class IntegrityMonitor:
    """Shared by all readers of an open log, through `LogReader.get_shared`."""

    def __init__(self) -> None:
        self.failure_count = 0
        """The number of failed checks since the log was opened."""
        self.first_finding: Finding | None = None
        """The first failure since the last full verification that passed."""
        self.allow_offline_archives: bool | None = None
        """The option of a server's periodic verification, which other verifications must match."""
        self._logged_locations: set[str] = set()
        self._lock = threading.Lock()

    def record_failure(self, findings: Sequence[Finding]) -> None:
        """Count one failed check unless `findings` is empty, and log each location once."""
        if not findings:
            return
        with self._lock:
            self.failure_count += 1
            self.first_finding = self.first_finding or findings[0]
            locations = self._logged_locations
            if findings[0].place in locations or len(locations) >= MAX_FINDINGS:
                return
            locations.add(findings[0].place)
        logger.error("Integrity check failed. %s", findings[0].message)

    def clear_failures(self, failure_count: int) -> None:
        """Clear `first_finding`, unless a check has failed since `failure_count` was read."""
        with self._lock:
            if failure_count == self.failure_count:
                self.first_finding = None
                self._logged_locations.clear()

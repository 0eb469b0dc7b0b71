"""The synchronous proxy after its log is closed."""

import pytest

import colibri
from colibri.core.errors import LogClosed


def test_calls_and_iterators_raise_log_closed_after_close(db):
    with colibri.open_log_sync(db) as log:
        events = log.follow()
        assert next(events).seq == 0
    with pytest.raises(LogClosed):
        log.size()
    with pytest.raises(LogClosed):
        next(events)

"""Loggers that import `logging` on first use, which saves a hook process several milliseconds."""

import sys
from typing import TYPE_CHECKING, cast

if TYPE_CHECKING:
    from logging import Logger


class _LazyLogger:
    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> object:
        if attribute in ("debug", "info") and "logging" not in sys.modules:
            return lambda *args, **kwargs: None  # no handler can be configured yet
        import logging

        return getattr(logging.getLogger(self._name), attribute)


def get_logger(subsystem: str) -> "Logger":
    """Return the logger `colibri.<subsystem>`."""
    return cast("Logger", _LazyLogger(f"colibri.{subsystem}"))

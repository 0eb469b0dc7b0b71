"""Receive notifications of other processes' commits through LISTEN, or poll behind a pooler."""

import logging
import selectors
import socket
import threading
from collections.abc import Callable
from contextlib import closing

from colibri.core.errors import ColibriError
from colibri.store.address import Address
from colibri.store.events import LAST_SEQ
from colibri.store.postgres.session import ServerSession, psycopg  # type: ignore[attr-defined]

logger = logging.getLogger("colibri.store")

_RETRY_SECONDS = 0.25
_DEBOUNCE_SECONDS = 0.005
_POLL_SECONDS = 0.05


class Listener:
    """Call `on_notification` on a background thread after each commit and reconnection."""

    def __init__(self, address: Address, on_notification: Callable[[], object]) -> None:
        self._address, self._on_notification = address, on_notification
        self._stopped = threading.Event()
        self._wakeup_reader, self._wakeup_writer = socket.socketpair()
        self._thread = threading.Thread(
            target=self._run_reconnect_loop, name="colibri listener", daemon=True
        )
        self._thread.start()

    def close(self) -> None:
        """Stop the thread, waiting at most `_RETRY_SECONDS` if the server is unresponsive."""
        self._stopped.set()
        self._wakeup_writer.close()
        self._thread.join(_RETRY_SECONDS)

    def _run_reconnect_loop(self) -> None:
        with self._wakeup_reader:
            while not self._stopped.is_set():
                try:
                    with closing(ServerSession(self._address)) as session:
                        if session.is_pooled:
                            self._poll_commits(session)
                        else:
                            self._receive_notifications(session)
                except (ColibriError, psycopg.Error) as error:
                    logger.debug("Listener for %s disconnected: %s", self._address, error)
                self._stopped.wait(_RETRY_SECONDS)

    def _deliver_notification(self) -> None:
        try:
            self._on_notification()
        except RuntimeError as error:  # the event loop closed before the log did
            logger.debug("Cannot deliver a commit notification: %s", error)

    def _poll_commits(self, session: ServerSession) -> None:
        previous_rows = None
        while not self._stopped.is_set():
            if (rows := session.query(LAST_SEQ)) != previous_rows:
                previous_rows = rows
                self._deliver_notification()
            self._stopped.wait(_POLL_SECONDS)

    def _receive_notifications(self, session: ServerSession) -> None:
        session.execute_script(f'LISTEN "{self._address.schema}"')
        pgconn = session.driver.pgconn
        with selectors.DefaultSelector() as selector:
            for source in (pgconn.socket, self._wakeup_reader.fileno()):
                selector.register(source, selectors.EVENT_READ)
            while not self._stopped.is_set():
                self._deliver_notification()
                self._stopped.wait(_DEBOUNCE_SECONDS)
                selector.select()
                pgconn.consume_input()
                while pgconn.notifies():
                    pass

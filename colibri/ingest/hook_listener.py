"""The server's side of `hook_socket`: record the payloads of hooks on threads of this process."""

import logging
import os
import socket
import threading
from contextlib import suppress

from colibri.ingest import hook_socket
from colibri.ingest.hook_recording import ProcessRequired, record_payload

_POLL_INTERVAL_SECONDS = 1.0

logger = logging.getLogger("colibri.ingest")


class HookListener:
    """The newest server of a store binds the socket; another rebinds it after that one exits."""

    def __init__(self, db: str | None) -> None:
        self._db = db
        self._configuration = hook_socket.get_configuration(db, None) or b""
        self._closed = threading.Event()
        self._bound_file: os.stat_result | None = None

    def start_listening(self) -> None:
        """Listen on a daemon thread. If that fails, hooks record their payloads themselves."""
        if self._configuration:
            self._path = hook_socket.get_socket_path(self._configuration)
            listener = self._bind_socket()
            threading.Thread(
                target=self._accept_connections, args=[listener], name="colibri hooks", daemon=True
            ).start()

    def close(self) -> None:
        self._closed.set()
        if self._has_socket():
            with suppress(FileNotFoundError):
                os.unlink(self._path)

    def _bind_socket(self) -> socket.socket | None:
        directory, listener = os.path.dirname(self._path), socket.socket(socket.AF_UNIX)
        try:
            os.makedirs(directory, 0o700, exist_ok=True)
            if not hook_socket.is_private_directory(directory):
                raise PermissionError(f"{directory} is not an owner-only directory")
            for entry in os.listdir(directory):  # a killed server leaves its socket
                if (path := f"{directory}/{entry}") == self._path or not _is_listening(path):
                    with suppress(FileNotFoundError):
                        os.unlink(path)
            listener.bind(self._path)
            listener.listen()
            listener.settimeout(_POLL_INTERVAL_SECONDS)
            self._bound_file = os.stat(self._path)
        except OSError as error:
            logger.debug("Cannot listen for hooks at %s: %s", self._path, error)
            listener.close()
            return None
        return listener

    def _accept_connections(self, listener: socket.socket | None) -> None:
        while not self._closed.is_set():
            if listener:
                try:
                    connection, _ = listener.accept()
                    threading.Thread(
                        target=self._serve_hook, args=[connection], daemon=True
                    ).start()
                    continue
                except TimeoutError:
                    pass
                except (OSError, RuntimeError) as error:  # no descriptor or thread is available
                    logger.debug("Cannot accept a hook's connection: %s", error)
                    self._closed.wait(_POLL_INTERVAL_SECONDS)
            else:
                self._closed.wait(_POLL_INTERVAL_SECONDS)
            if not (self._closed.is_set() or self._has_socket() or _is_listening(self._path)):
                if listener:
                    listener.close()
                listener = self._bind_socket()
        if listener:
            listener.close()

    def _has_socket(self) -> bool:
        try:
            return bool(
                self._bound_file and os.path.samestat(self._bound_file, os.stat(self._path))
            )
        except OSError:
            return False

    def _serve_hook(self, connection: socket.socket) -> None:
        with connection:
            try:
                connection.settimeout(hook_socket.RESPONSE_TIMEOUT_SECONDS)
                connection.sendall(hook_socket.READY)
                configuration, *texts, data = hook_socket.receive_fields(connection, 5)
                # Evaluated again, because a symbolic link in the store's path may have changed.
                if configuration == hook_socket.get_configuration(self._db, None):
                    response = self._record_payload(data, *map(os.fsdecode, texts))
                    fields = [text.encode(errors="backslashreplace") for text in response]
                    hook_socket.send_fields(connection, fields)
            except (OSError, ProcessRequired) as error:
                logger.debug("A hook's payload was left to its process: %r", error)

    def _record_payload(
        self, data: bytes, delivery_id: str, agent_id: str, host_name: str
    ) -> tuple[str, str, str]:
        """Return the hook's standard output, its warnings and its error message."""
        reply, error_message, collector = "", "", _WarningCollector()
        logging.getLogger("colibri").addHandler(collector)
        try:
            reply = record_payload(
                data,
                db=self._db,
                agent_id=agent_id or None,
                host_name=host_name or None,
                delivery_id=delivery_id,
                is_hook_process=False,
            )
        except ProcessRequired:
            raise
        except Exception as error:
            error_message = str(error) or type(error).__name__
        finally:
            logging.getLogger("colibri").removeHandler(collector)
        return reply, collector.text, error_message


class _WarningCollector(logging.Handler):
    """Collects the warnings of the thread that created it, as a hook process prints them."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.text, self._thread_id = "", threading.get_ident()

    def emit(self, record: logging.LogRecord) -> None:
        if record.thread == self._thread_id:
            self.text += f"{self.format(record)}\n"


def _is_listening(path: str) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)  # the backlog of a stopped server fills up
        try:
            probe.connect(path)
        except (ConnectionRefusedError, FileNotFoundError):
            return False
        except OSError as error:
            logger.debug("Cannot probe the socket %s: %s", path, error)
    return True

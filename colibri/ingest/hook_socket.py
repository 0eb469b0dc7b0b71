"""The protocol by which a hook has its store's running stdio server record a payload.

The server has already imported everything, so this module imports nothing that the interpreter has
not loaded. Both sides derive the socket's path from `get_configuration`, which the server compares
again, so it accepts only a payload that it would record exactly as the hook's own process would.

1. The server sends READY.
2. The hook sends its configuration, the delivery id, `--agent`, `--host` and the payload.
3. Once the payload is durable, the server sends the hook's standard output, warnings and error.

If the server closes the connection or stalls, the hook records the payload under the same delivery
id, so a payload that the server did record is a duplicate.
"""

import _socket
import os
import stat
import sys
from zlib import crc32

from colibri import __version__

READY = b"R"
MAX_PAYLOAD_BYTES = 16 << 20
RESPONSE_TIMEOUT_SECONDS = 3.0
_READY_TIMEOUT_SECONDS = 0.1
"""The delay that a stopped server adds to a hook."""
_LENGTH_BYTES = 4
_VARIABLES = (
    *("HOME", "TMPDIR", "XDG_DATA_HOME", "XDG_STATE_HOME"),
    *("CLAUDE_CONFIG_DIR", "CODEX_HOME", "COPILOT_HOME", "GEMINI_CLI_HOME", "COLIBRI_ARCHIVE_DIR"),
)
"""The variables that affect the recording of a payload other than a turn boundary."""


def get_configuration(db: str | None, anchor_dir: str | None) -> bytes | None:
    """Return everything in this process that affects recording, or None if no socket applies."""
    variables = os.environ
    if sys.platform == "win32" or variables.get("COLIBRI_URL"):
        return None
    db, anchor_dir = (
        db or variables.get("COLIBRI_DB"),
        anchor_dir or variables.get("COLIBRI_ANCHOR_DIR"),
    )
    names = [*_VARIABLES]
    if db and ":/" in db:
        names += sorted(name for name in variables if name.startswith("PG"))
    elif db:
        db = os.path.realpath(os.path.expanduser(db))
    anchor_dir = anchor_dir and os.path.realpath(os.path.expanduser(anchor_dir))
    # Another mount namespace can have other files at the same paths.
    root = os.stat("/")
    values = [__version__, os.path.realpath(__file__), f"{root.st_dev} {root.st_ino}"]
    values += [db or "", anchor_dir or "", *(f"{name}={variables.get(name, '')}" for name in names)]
    return os.fsencode("\0".join(values))


def get_socket_path(configuration: bytes) -> str:
    """Return a path outside the store's directory, whose path may be too long for a socket."""
    directory = os.environ.get("TMPDIR") or "/tmp"
    return f"{directory}/colibri-hooks-{os.getuid()}/{crc32(configuration):08x}"


def is_private_directory(directory: str) -> bool:
    info = os.lstat(directory)
    return stat.S_ISDIR(info.st_mode) and info.st_uid == os.getuid() and not info.st_mode & 0o77


def send_fields(connection: _socket.socket, fields: list[bytes]) -> None:
    connection.sendall(b"".join(len(field).to_bytes(_LENGTH_BYTES) + field for field in fields))


def receive_fields(connection: _socket.socket, count: int) -> list[bytes]:
    """Return `count` fields. Raise OSError if the message is truncated or oversized."""
    lengths = (int.from_bytes(_receive_bytes(connection, _LENGTH_BYTES)) for _ in range(count))
    return [_receive_bytes(connection, length) for length in lengths]


def _receive_bytes(connection: _socket.socket, size_bytes: int) -> bytes:
    if size_bytes > MAX_PAYLOAD_BYTES:
        raise ConnectionError(
            f"A field has {size_bytes:,} bytes; the limit is {MAX_PAYLOAD_BYTES:,}."
        )
    parts = []
    while size_bytes:
        if not (part := connection.recv(min(size_bytes, 1 << 20))):
            raise ConnectionError("The peer closed the connection.")
        parts.append(part)
        size_bytes -= len(part)
    return b"".join(parts)


def send_payload(data: bytes, options: dict[str, str], delivery_id: str) -> list[bytes] | None:
    """Return the server's response to the payload `data`, or None if the caller must record it."""
    if "--url" in options or len(data) > MAX_PAYLOAD_BYTES:
        return None
    try:
        if not (
            configuration := get_configuration(options.get("--db"), options.get("--anchor-dir"))
        ):
            return None
        if not is_private_directory(os.path.dirname(path := get_socket_path(configuration))):
            return None
        connection = _socket.socket(_socket.AF_UNIX)
        try:
            connection.settimeout(_READY_TIMEOUT_SECONDS)
            connection.connect(path)
            if connection.recv(1) != READY:
                return None
            connection.settimeout(RESPONSE_TIMEOUT_SECONDS)
            texts = delivery_id, options.get("--agent", ""), options.get("--host", "")
            send_fields(connection, [configuration, *map(os.fsencode, texts), data])
            return receive_fields(connection, 3)
        finally:
            connection.close()
    except OSError:  # no server is running, or it declined the payload
        return None

"""Exception types. Each has a stable `code` and a message that states the remedy."""

from typing import ClassVar


class ColibriError(Exception):
    """The base of every error that Colibri raises."""

    code: ClassVar[str] = "ERR_STORAGE"


class InvalidParams(ColibriError, ValueError):
    code = "INVALID_PARAMS"


class NotFound(ColibriError):
    code = "ERR_NOT_FOUND"


class Conflict(ColibriError):
    code = "ERR_CONFLICT"


class SessionExists(ColibriError):
    code = "ERR_SESSION_EXISTS"


class SessionSealed(ColibriError):
    code = "ERR_SESSION_SEALED"


class NotFinalized(ColibriError):
    code = "ERR_NOT_FINALIZED"


class NoRecords(ColibriError):
    code = "ERR_NO_RECORDS"


class NotAnchored(ColibriError):
    code = "ERR_NOT_ANCHORED"


class Busy(ColibriError):
    code = "ERR_BUSY"


class Forbidden(ColibriError):
    code = "ERR_FORBIDDEN"


class SessionNotOwned(Forbidden):
    """A token with the role `agent` named a session that is not its own."""


class StorageError(ColibriError):
    code = "ERR_STORAGE"


class LogClosed(StorageError):
    def __str__(self) -> str:
        return "The log is closed; open it again to use it."


class WrongContext(InvalidParams):
    """An open log was used from another event loop or a forked process. Nothing was written."""

    def __str__(self) -> str:
        return (
            "This log belongs to the process and event loop that opened it; open another here, or "
            "use open_log_sync, which any thread or loop of one process may call."
        )


class NotAStore(StorageError):
    """The path or schema contains something other than a Colibri store."""


class SharedFilesystem(StorageError):
    """The database is on a network or shared file system, where it may only be read."""


class DamagedStore(StorageError):
    """Stored data is corrupt. Verification reports this as a finding."""


class NewerFormat(StorageError):
    """The store was written by a later release."""

    def __init__(self, evidence: str) -> None:
        super().__init__(evidence)

    def __str__(self) -> str:
        return f"The store has a newer format ({self.args[0]}); upgrade colibri-trail to use it."


class BadNote(InvalidParams):
    """A note, checkpoint or key is malformed, or the note has no valid trusted signature."""


class BadProof(InvalidParams):
    """A Merkle proof is malformed or does not produce the expected root."""

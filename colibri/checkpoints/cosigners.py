"""The witnesses and timestamp authorities in the anchor directory, and their last failures.

Each has the file `witnesses/<id>.json`, and after a failure `<id>.error` or `<id>.conflict`.
"""

import os
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import Literal, TypeVar

import msgspec

from colibri.checkpoints.signer import find_verifier_key
from colibri.core.errors import StorageError
from colibri.core.findings import Finding
from colibri.core.logs import get_logger
from colibri.projections.reader import LogReader
from colibri.store.files import make_private_directory, translate_file_errors, write_atomically
from colibri.store.location import Store

logger = get_logger("checkpoints")

T = TypeVar("T")


class Cosigner(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A witness, which has `key`, or a timestamp authority, which has `tsa_root`."""

    url: str
    interval_seconds: float
    key: str | None = None
    tsa_root: str | None = None

    @property
    def id(self) -> str:
        return sha256((self.key or self.tsa_root or "").encode()).hexdigest()[:12]


class Failure(msgspec.Struct, frozen=True):
    message: str
    first_time_ms: int
    last_time_ms: int


class HistoryConflict(msgspec.Struct, frozen=True):
    """A witness's report that it cosigned a longer or another history of `origin`."""

    origin: str
    kind: Literal["truncated", "forked"]
    message: str

    def make_finding(self) -> Finding:
        return Finding(kind=self.kind, place="the witness", message=self.message)


class CosignerFiles:
    def __init__(self, store: Store) -> None:
        self._directory = store.anchor_dir / "witnesses"

    def list_cosigners(self) -> list[Cosigner]:
        cosigners = [self._read_file(name, Cosigner) for name in self._list_names(".json")]
        return sorted(filter(None, cosigners), key=lambda cosigner: cosigner.url)

    def save_cosigner(self, cosigner: Cosigner) -> None:
        self._write_file(f"{cosigner.id}.json", cosigner)

    def remove_cosigner(self, cosigner: Cosigner) -> None:
        self._remove_file(f"{cosigner.id}.json")
        self.clear_failures(cosigner)

    def read_failure(self, cosigner: Cosigner) -> Failure | None:
        return self._read_file(f"{cosigner.id}.error", Failure)

    def save_failure(self, cosigner: Cosigner, message: str, time_ms: int) -> None:
        previous = self.read_failure(cosigner)
        failure = Failure(message, previous.first_time_ms if previous else time_ms, time_ms)
        self._write_file(f"{cosigner.id}.error", failure)

    def list_conflicts(self) -> list[HistoryConflict]:
        names = self._list_names(".conflict")
        return [*filter(None, (self._read_file(name, HistoryConflict) for name in names))]

    def save_conflict(self, cosigner: Cosigner, conflict: HistoryConflict) -> None:
        self._write_file(f"{cosigner.id}.conflict", conflict)

    def clear_failures(self, cosigner: Cosigner) -> None:
        self._remove_file(f"{cosigner.id}.conflict")
        self._remove_file(f"{cosigner.id}.error")

    def _list_names(self, suffix: str) -> list[str]:
        with translate_file_errors(f"list {self._directory}"):
            try:
                return sorted(n for n in os.listdir(self._directory) if n.endswith(suffix))
            except PermissionError as error:  # an auditor may be able to read only the checkpoint
                logger.debug("Cannot list %s: %s", self._directory, error)
            except (FileNotFoundError, NotADirectoryError):
                pass
        return []

    def _read_file(self, name: str, result_type: type[T]) -> T | None:
        path = self._directory / name
        with translate_file_errors(f"read {path}"), suppress(FileNotFoundError):
            try:
                return msgspec.json.decode(path.read_text("utf-8-sig"), type=result_type)
            except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
                raise StorageError(f"{path} is corrupt ({error}); restore or delete it.") from None
        return None

    def _write_file(self, name: str, value: msgspec.Struct) -> None:
        path: Path = self._directory / name
        with translate_file_errors(f"write {path}"):
            make_private_directory(self._directory)
            write_atomically(path, [msgspec.json.encode(value), b"\n"])

    def _remove_file(self, name: str) -> None:
        with translate_file_errors(f"remove {self._directory / name}"):
            (self._directory / name).unlink(missing_ok=True)


def find_witness_conflicts(reader: LogReader) -> list[Finding]:
    """Return a finding for each witness that reported another history of the current origin."""
    conflicts = CosignerFiles(reader.store).list_conflicts()
    key = find_verifier_key(reader, reader.size) if conflicts else None
    return [c.make_finding() for c in conflicts if key and c.origin == key.name]

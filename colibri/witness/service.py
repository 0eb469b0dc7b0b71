"""A witness: it cosigns a checkpoint only if it extends the last cosigned checkpoint.

The key and every log's checkpoints are in one file, so the key cannot outlive the state that
restricts it. Each request reads and replaces that file under a lock, which processes share.
"""

import logging
import os
import re
from collections.abc import Iterable
from contextlib import AbstractContextManager
from hashlib import sha256
from pathlib import Path

import msgspec

from colibri.core import tree
from colibri.core.errors import BadNote, BadProof, InvalidParams, StorageError
from colibri.core.notes import (
    SigningKey,
    TreeHead,
    VerifierKey,
    encode_base64,
    get_first_origin,
    open_note,
    parse_unverified_head,
    split_note,
)
from colibri.core.times import format_timestamp, get_time_ms
from colibri.store.files import (
    FilePath,
    lock_file,
    make_private_directory,
    resolve_path,
    translate_file_errors,
    write_atomically,
)
from colibri.witness.cosignatures import cosign_checkpoint, get_witness_key
from colibri.witness.protocol import CheckpointRequest, parse_request

logger = logging.getLogger("colibri.witness")

_LOCK_TIMEOUT_SECONDS = 5.0
_MAX_EVIDENCE_FILES = 1000
"""The limit for each log and reason, because anyone can replay a signed checkpoint."""


class Response(msgspec.Struct, frozen=True):
    status: int
    text: str
    content_type: str = "text/plain; charset=utf-8"


class _State(msgspec.Struct):
    private_key: str
    checkpoints: dict[str, str]
    """The last cosigned note of each origin."""
    current_origins: dict[str, str]
    """The only origin that is still cosigned, by the log's first origin."""


class Witness:
    def __init__(self, state_directory: FilePath, log_keys: Iterable[str], name: str | None = None):
        """Load the state, or create it with a new key that has `name`."""
        self._log_keys = [VerifierKey.parse(key.strip()) for key in log_keys]
        if name is not None and not (re.fullmatch(r"[^\s+]{1,60}", name) and name.isprintable()):
            raise InvalidParams(
                f"name must be 1 to 60 characters, no space or +; got {name!r:.80}."
            )
        self._directory = resolve_path(state_directory)
        self._state_file = self._directory / "state.json"
        with translate_file_errors(f"create {self._directory}"):
            make_private_directory(self._directory)
        with self._acquire_lock():
            if not os.path.lexists(self._state_file):
                key = SigningKey(name or f"colibri-witness/{os.urandom(8).hex()}")
                self._write_state(_State(key.format_private_key(), {}, {}))
            self.key = get_witness_key(SigningKey.parse(self._read_state().private_key))
        if name not in (None, self.key.name):
            raise InvalidParams(f"The witness in {self._directory} is named {self.key.name}.")

    def add_checkpoint(self, body: bytes) -> Response:
        """Handle `POST /add-checkpoint`. Raise ColibriError if the state is unavailable."""
        try:
            request = parse_request(body)
            head = parse_unverified_head(request.note)
        except BadNote as error:
            return Response(400, f"{error}\n")
        first_origin = get_first_origin(head.origin)
        keys = [key for key in self._log_keys if get_first_origin(key.name) == first_origin]
        listed_keys = [key for key in keys if key.name == head.origin]
        if not keys:
            return Response(404, "The origin is unknown.\n")
        try:
            note = _verify_note(request.note, listed_keys or keys, head.origin)
        except BadNote as error:
            return Response(403 if listed_keys else 404, f"{error}\n")
        if request.old_size > head.size:
            return Response(400, "The old size exceeds the checkpoint's size.\n")
        request = msgspec.structs.replace(request, note=note)
        with self._acquire_lock():
            state = self._read_state()
            if rejection := self._check_history(state, request, head, listed_keys):
                return rejection
            key = SigningKey.parse(state.private_key)
            line = cosign_checkpoint(split_note(note)[0], get_time_ms() // 1000, key)
            state.checkpoints[head.origin] = note + line
            state.current_origins[first_origin] = head.origin
            self._write_state(state)
        return Response(200, line)

    def read_checkpoint(self, origin_hash: str) -> Response:
        """Handle `GET /<origin_hash>/checkpoint`."""
        for origin, note in self._read_state().checkpoints.items():
            if _hash_text(origin) == origin_hash:
                return Response(200, note)
        return Response(404, "No checkpoint of that origin was cosigned.\n")

    def _check_history(
        self,
        state: _State,
        request: CheckpointRequest,
        head: TreeHead,
        listed_keys: list[VerifierKey],
    ) -> Response | None:
        """Return the rejection of `request`, if any, after saving the evidence.

        A log's new origin replaces its previous one. It may drop cosigned events only if it is
        listed, or a log's owner could rewrite history by starting an origin.
        """
        current_origin = state.current_origins.get(get_first_origin(head.origin), head.origin)
        cosigned_note = state.checkpoints.get(current_origin)
        previous = TreeHead(head.origin, 0, tree.EMPTY_ROOT)
        if cosigned_note:
            previous = parse_unverified_head(cosigned_note)
        is_new_origin = head.origin != current_origin
        conflict = Response(409, f"{previous.size}\n", "text/x.tlog.size")
        if is_new_origin and head.origin in state.checkpoints:
            self._save_evidence("replaced-origin", request, cosigned_note)
            return Response(404, f"The origin was replaced by {current_origin}.\n")
        if is_new_origin and not (listed_keys or self._has_one_signer(request.note, cosigned_note)):
            return Response(404, "The origin is unknown, and its key was replaced.\n")
        if head.size < previous.size:
            reason, rejection = "shorter", conflict
        elif request.old_size != previous.size:
            return conflict
        elif _is_extension(previous, head, request.proof):
            return None
        else:
            reason = "forked" if head.size == previous.size else "inconsistent"
            rejection = Response(422, "The checkpoint does not extend the cosigned one.\n")
        self._save_evidence("new-origin" if is_new_origin else reason, request, cosigned_note)
        if is_new_origin:
            message = "The origin is unknown, and drops events that were cosigned.\n"
            return None if listed_keys else Response(404, message)
        return rejection

    def _has_one_signer(self, note: str, cosigned_note: str | None) -> bool:
        """Return whether one listed key pair signed both notes, whose signatures are verified."""
        signatures = [split_note(text)[1][0] for text in (note, cosigned_note or note)]
        return any(
            all(key.with_name(name).id == blob[:4] for name, blob in signatures)
            for key in self._log_keys
        )

    def _save_evidence(
        self, reason: str, request: CheckpointRequest, cosigned_note: str | None
    ) -> None:
        origin = get_first_origin(parse_unverified_head(request.note).origin)
        directory = self._directory / "evidence" / _hash_text(origin)[:16] / reason
        path: Path = directory / f"{_hash_text(request.note)[:16]}.json"
        evidence = {
            "time": format_timestamp(get_time_ms()),
            "reason": reason,
            "cosigned": cosigned_note,
            "submitted": request.note,
            "old_size": request.old_size,
            "proof": [*map(encode_base64, request.proof)],
        }
        with translate_file_errors(f"write {path}"):
            make_private_directory(directory)
            if not path.exists() and len(os.listdir(directory)) < _MAX_EVIDENCE_FILES:
                write_atomically(path, [msgspec.json.encode(evidence), b"\n"])
                logger.warning("%s submitted a conflicting checkpoint; see %s.", origin, path)

    def _acquire_lock(self) -> AbstractContextManager[None]:
        return lock_file(self._directory / "lock", _LOCK_TIMEOUT_SECONDS, "another request")

    def _read_state(self) -> _State:
        with translate_file_errors(f"read {self._state_file}"):
            try:
                return msgspec.json.decode(self._state_file.read_text("utf-8-sig"), type=_State)
            except (msgspec.DecodeError, UnicodeError, RecursionError):
                raise StorageError(
                    f"{self._state_file} is corrupt: it must be the UTF-8 JSON that the witness "
                    "wrote. An older copy could cosign a second history, so start a new witness."
                ) from None

    def _write_state(self, state: _State) -> None:
        with translate_file_errors(f"write {self._state_file}"):
            write_atomically(self._state_file, [msgspec.json.encode(state), b"\n"])


def _verify_note(note: str, keys: list[VerifierKey], origin: str) -> str:
    """Return `note` with only one signature, by one of `keys` under `origin`; or raise BadNote."""
    keys = [key.with_name(origin) for key in keys]
    text, ids = open_note(note, keys), {(key.name, key.id) for key in keys}
    blob = next(blob for name, blob in split_note(note)[1] if (name, blob[:4]) in ids)
    return f"{text}\n— {origin} {encode_base64(blob)}\n"


def _is_extension(previous: TreeHead, head: TreeHead, proof: list[bytes]) -> bool:
    if not previous.size:
        return not proof and (head.size > 0 or head.root == tree.EMPTY_ROOT)
    try:
        tree.check_consistency(previous.size, previous.root, head.size, head.root, proof)
    except BadProof:
        return False
    return True


def _hash_text(text: str) -> str:
    return sha256(text.encode()).hexdigest()

"""C2SP tlog-cosignature with Ed25519 keys."""

from typing import ClassVar

import msgspec

from colibri.core.errors import BadNote
from colibri.core.notes import SigningKey, VerifierKey, encode_base64, split_note

_MAX_TIME_SECONDS = 253_402_300_799
"""The end of the year 9999."""


class Cosigned(msgspec.Struct, frozen=True, omit_defaults=True):
    """A checkpoint with a witness's signature line, or with a timestamp authority's `token`."""

    checkpoint: str
    token: str | None = None
    consistency_proof: list[str] | None = None
    """In a proof or a bundle: the hashes that link `checkpoint` to that file's checkpoint."""


class WitnessKey(VerifierKey, frozen=True):
    signature_type: ClassVar[bytes] = b"\x04"

    @property
    def description(self) -> str:
        return f"witness {self.name}"

    def verify_time_ms(self, cosigned: Cosigned) -> int:
        """Return the time at which this witness cosigned; raise BadNote if it did not."""
        text, signatures = split_note(cosigned.checkpoint)
        blobs = [blob for name, blob in signatures if (name, blob[:4]) == (self.name, self.id)]
        if not blobs:
            raise BadNote(f"The note has no cosignature by the key {self}.")
        times = [int.from_bytes(blob[4:12]) for blob in blobs]
        for seconds, blob in zip(times, blobs, strict=True):
            is_valid = self.verify_signature(_format_message(text, seconds), blob[12:])
            if not (is_valid and 0 < seconds <= _MAX_TIME_SECONDS):
                raise BadNote(f"The cosignature of {self.name} is invalid.")
        return 1000 * times[0]


def get_witness_key(key: SigningKey) -> WitnessKey:
    return WitnessKey(key.verifier.name, key.verifier.public)


def cosign_checkpoint(text: str, seconds: int, key: SigningKey) -> str:
    """Return the signature line for the checkpoint `text` at the POSIX time `seconds`."""
    verifier, signature = get_witness_key(key), key.sign_message(_format_message(text, seconds))
    return f"— {verifier.name} {encode_base64(verifier.id + seconds.to_bytes(8) + signature)}\n"


def _format_message(text: str, seconds: int) -> bytes:
    return f"cosignature/v1\ntime {seconds}\n{text}".encode()

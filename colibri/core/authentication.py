"""Commit keys, the MAC of a commit, and the ranges of events that no MAC covered."""

import hmac
import struct
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Self

import msgspec

from colibri.core.entries import Unauthenticated
from colibri.core.errors import BadNote
from colibri.core.notes import SigningKey, VerifierKey, decode_base64, encode_base64, parse_seed
from colibri.core.tree import HASH_SIZE, Span

Ranges = tuple[Span, ...]
"""Disjoint [start, end) ranges of `seq`, ascending. The event at each `end` logs its range."""

_KEY_PREFIX = "COMMIT+KEY+"
_RANGE = struct.Struct(">QQ")


class CommitKey(msgspec.Struct, frozen=True):
    """The secret that authenticates commits. It cannot sign a checkpoint."""

    secret: bytes
    text: str
    """The line of the key file from which this key was loaded."""

    @classmethod
    def parse(cls, text: str) -> Self:
        """Parse a commit key, or derive one from a signing key without importing `cryptography`."""
        if not text.startswith(_KEY_PREFIX):
            return cls(hmac.digest(parse_seed(text), b"colibri commit key", "sha256"), text)
        try:
            secret = decode_base64(text.rpartition(":")[2])
        except BadNote:
            secret = b""  # the error would quote the key
        if len(secret) != HASH_SIZE:
            raise BadNote("The commit key is corrupt.")
        return cls(secret, text)

    def __repr__(self) -> str:
        return "CommitKey(…)"

    def find_verifier(self) -> VerifierKey | None:
        """Return the verifier key of the signing key it derives from, or None if corrupt."""
        try:
            if self.text.startswith(_KEY_PREFIX):
                return VerifierKey.parse(self.text.removeprefix(_KEY_PREFIX).rpartition(":")[0])
            return SigningKey.parse(self.text).verifier
        except BadNote:
            return None

    def compute_mac(self, size: int, frontier: Sequence[bytes], ranges: Ranges) -> bytes:
        """Return the `mac` column of a commit: the HMAC of the tree's state, then `ranges`.

        The frontier covers every entry, so also the origin in the genesis and key events.
        """
        encoded = b"".join([_RANGE.pack(*span) for span in ranges]) if ranges else b""
        mac = _create_hmac(self.secret).copy()
        mac.update(b"".join((size.to_bytes(8), *frontier, encoded)))
        return mac.digest() + encoded

    def verify_mac(self, mac: bytes, size: int, frontier: Sequence[bytes]) -> Ranges | None:
        """Return the ranges in `mac` if it is valid for this state, otherwise None."""
        encoded = mac[HASH_SIZE:]
        if len(encoded) % _RANGE.size:
            return None
        ranges = tuple(_RANGE.iter_unpack(encoded))
        is_valid = hmac.compare_digest(mac, self.compute_mac(size, frontier, ranges))
        return ranges if is_valid else None


@lru_cache(maxsize=8)
def _create_hmac(secret: bytes) -> hmac.HMAC:
    """Return a keyed HMAC to copy. `hmac.digest` releases the GIL, which slows every commit."""
    return hmac.new(secret, digestmod="sha256")


def derive_commit_key(key: SigningKey) -> CommitKey:
    """Return the commit key of `key`, whose `text` does not contain the seed."""
    secret = CommitKey.parse(key.format_private_key()).secret
    return CommitKey(secret, f"{_KEY_PREFIX}{key.verifier}:{encode_base64(secret)}")


def resolve_ranges(events: Iterable[Unauthenticated]) -> Ranges:
    """Return the ranges that `events` log, ignoring each event that lies in a later one's range."""
    ranges: list[Span] = []
    for event in sorted(events, key=lambda event: event.seq, reverse=True):
        if event.first_seq < event.seq and (not ranges or event.seq < ranges[-1][0]):
            ranges.append((event.first_seq, event.seq))
    return tuple(reversed(ranges))


def is_in_ranges(ranges: Ranges, seq: int) -> bool:
    return any(start <= seq < end for start, end in ranges)

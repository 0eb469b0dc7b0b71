"""C2SP signed notes and checkpoints with Ed25519 keys. `open_*` returns only verified data."""

import os
import re
from binascii import a2b_base64, b2a_base64
from collections.abc import Iterable
from hashlib import sha256
from typing import ClassVar, Self

import msgspec

from colibri.core.errors import BadNote
from colibri.core.tree import HASH_SIZE

MAX_NOTE_BYTES = 1 << 20
_MAX_SIGNATURES = 100
_ED25519 = b"\x01"
_KEY_NAME = r"[^\s+\x00-\x1f]+"
_KEY_PATTERN = re.compile(rf"({_KEY_NAME})\+([0-9a-f]{{8}})\+(\S+)")
_SIGNATURE_PATTERN = re.compile(rf"— ({_KEY_NAME}) (\S+)")
_CONTROL_PATTERN = re.compile(r"[\x00-\x09\x0b-\x1f]")
_CHECKPOINT_PATTERN = re.compile(r"([^\n]+)\n(0|[1-9][0-9]{0,17})\n([^\n]+)\n(?:[^\n]+\n)*")
_PRIVATE_KEY_PREFIX = "PRIVATE+KEY+"


def encode_base64(data: bytes) -> str:
    return b2a_base64(data, newline=False).decode()


def decode_base64(text: str) -> bytes:
    """Decode `text`. Raise BadNote unless it is the canonical base64 encoding."""
    try:
        data = a2b_base64(text)
    except ValueError:
        data = b""
    if encode_base64(data) != text:
        raise BadNote(f"{text!r:.80} is not standard base64.")
    return data


class VerifierKey(msgspec.Struct, frozen=True):
    signature_type: ClassVar[bytes] = _ED25519

    name: str
    public: bytes

    @classmethod
    def parse(cls, text: str) -> Self:
        name, key_id, public = _parse_key_parts(text, "A verifier key", cls.signature_type)
        key = cls(name, public)
        if key.id != key_id:
            raise BadNote("The verifier key's id does not match its name and key; copy it again.")
        return key

    @property
    def id(self) -> bytes:
        return sha256(self.name.encode() + b"\n" + self.signature_type + self.public).digest()[:4]

    def __str__(self) -> str:
        return f"{self.name}+{self.id.hex()}+{encode_base64(self.signature_type + self.public)}"

    def with_name(self, name: str) -> "VerifierKey":
        """Return the same public key under the origin `name`."""
        return VerifierKey(name, self.public)

    def matches(self, other: "VerifierKey | None") -> bool:
        """Return whether `other` is the same public key, under any origin."""
        return other is not None and other.public == self.public

    def matches_text(self, text: str) -> bool:
        return text.endswith(f"+{encode_base64(_ED25519 + self.public)}")

    def verify_signature(self, message: bytes, signature: bytes) -> bool:
        from cryptography.exceptions import InvalidSignature
        from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

        try:
            Ed25519PublicKey.from_public_bytes(self.public).verify(signature, message)
        except InvalidSignature:
            return False
        return True


class SigningKey:
    def __init__(self, name: str, seed: bytes | None = None) -> None:
        """Derive the key from `seed`, or generate a random key if it is None."""
        from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

        self._seed = seed or os.urandom(32)
        self._key = Ed25519PrivateKey.from_private_bytes(self._seed)
        self.verifier = VerifierKey(name, self._key.public_key().public_bytes_raw())

    @classmethod
    def parse(cls, text: str) -> Self:
        name, key_id, seed = _parse_private_key_parts(text)
        key = cls(name, seed)
        if key.verifier.id != key_id:
            raise BadNote("The signing key is corrupt.")
        return key

    def with_name(self, name: str) -> "SigningKey":
        """Return the same key pair under the origin `name`."""
        return self if name == self.verifier.name else SigningKey(name, self._seed)

    def format_private_key(self) -> str:
        """Return the private key in the text format of Go's sumdb/note."""
        name, key_id = self.verifier.name, self.verifier.id.hex()
        return f"{_PRIVATE_KEY_PREFIX}{name}+{key_id}+{encode_base64(_ED25519 + self._seed)}"

    def sign_message(self, message: bytes) -> bytes:
        return self._key.sign(message)

    def sign_note(self, text: str) -> str:
        """Return the signed note for `text`, which must end in a newline."""
        signature = encode_base64(self.verifier.id + self.sign_message(text.encode()))
        return f"{text}\n— {self.verifier.name} {signature}\n"


def open_note(note: str, keys: Iterable[VerifierKey]) -> str:
    """Return the text of `note`. Raise BadNote unless one of `keys` signed it.

    Signatures by other keys are ignored.
    """
    text, signatures = split_note(note)
    keys_by_id = {(key.name, key.id): key for key in keys}
    results = [
        keys_by_id[name, blob[:4]].verify_signature(text.encode(), blob[4:])
        for name, blob in signatures
        if (name, blob[:4]) in keys_by_id
    ]
    if not results:
        raise BadNote("The note has no signature by the expected key.")
    if not all(results):
        raise BadNote("The note's signature does not match its text.")
    return text


def split_note(note: str) -> tuple[str, list[tuple[str, bytes]]]:
    """Return the *unverified* text and a (key name, bytes) pair for each signature."""
    if len(note) > MAX_NOTE_BYTES:
        raise BadNote(f"The note has {len(note):,} characters, over the limit of 1 MiB.")
    if _CONTROL_PATTERN.search(note) or note.encode(errors="replace").decode() != note:
        raise BadNote("The note contains a control character or is not UTF-8 text.")
    text, separator, block = note.rpartition("\n\n")
    if not separator or not block.endswith("\n"):
        raise BadNote("A note must be text, a blank line and newline-terminated signature lines.")
    lines = block[:-1].split("\n")
    if len(lines) > _MAX_SIGNATURES:
        raise BadNote(f"The note has more than {_MAX_SIGNATURES} signatures: {len(lines)}.")
    signatures = []
    for line in lines:
        match = _SIGNATURE_PATTERN.fullmatch(line)
        if not match or len(blob := decode_base64(match[2])) < 5:
            raise BadNote(f"{line!r:.80} is not a signature line.")
        signatures.append((match[1], blob))
    return text + "\n", signatures


def parse_seed(text: str) -> bytes:
    """Return the seed of the private key `text`, without checking its id."""
    return _parse_private_key_parts(text)[2]


def _parse_private_key_parts(text: str) -> tuple[str, bytes, bytes]:
    try:
        return _parse_key_parts(text.removeprefix(_PRIVATE_KEY_PREFIX), "A signing key")
    except BadNote:
        raise BadNote("The signing key is corrupt.") from None  # never quote its text


def get_first_origin(origin: str) -> str:
    """Return the origin in the genesis event. Each later origin adds a path segment to it."""
    return "/".join(origin.split("/")[:2])


def _parse_key_parts(
    text: str, description: str, signature_type: bytes = _ED25519
) -> tuple[str, bytes, bytes]:
    match = _KEY_PATTERN.fullmatch(text)
    if not match or not match[1].isprintable():
        raise BadNote(f"{description} must have the form name+id+base64; see `colibri checkpoint`.")
    key = decode_base64(match[3])
    if len(key) != 33 or key[:1] != signature_type:
        raise BadNote(f"{description} must be an Ed25519 key of type {signature_type[0]}.")
    return match[1], bytes.fromhex(match[2]), key[1:]


class TreeHead(msgspec.Struct, frozen=True):
    origin: str
    size: int
    root: bytes


def sign_checkpoint(size: int, root: bytes, key: SigningKey) -> str:
    return key.sign_note(f"{key.verifier.name}\n{size}\n{encode_base64(root)}\n")


def open_checkpoint(note: str, keys: Iterable[VerifierKey]) -> TreeHead:
    """Return the tree head in `note`. Raise BadNote unless one of `keys` signed it."""
    return parse_checkpoint(open_note(note, keys))


def parse_unverified_head(note: str) -> TreeHead:
    """Return the tree head in `note` without verifying any signature."""
    return parse_checkpoint(split_note(note)[0])


def try_parse_head(note: str | None) -> TreeHead | None:
    """Return the unverified tree head in `note`, or None if it is None or malformed."""
    try:
        return None if note is None else parse_unverified_head(note)
    except BadNote:
        return None


def parse_checkpoint(text: str) -> TreeHead:
    """Parse a note's text. Extension lines are allowed and ignored."""
    match = _CHECKPOINT_PATTERN.fullmatch(text)
    if not match or len(root := decode_base64(match[3])) != HASH_SIZE:
        raise BadNote(
            "A checkpoint must start with three lines: origin, size and base64 root hash."
        )
    return TreeHead(match[1], int(match[2]), root)


def normalize_note(text: str) -> str:
    """Undo the BOM, CRLF and whitespace changes of editors, shells and mail programs."""
    return text.removeprefix("\ufeff").replace("\r\n", "\n").strip() + "\n"

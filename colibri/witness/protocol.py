"""The request body of `add-checkpoint` in C2SP tlog-witness."""

import re

import msgspec

from colibri.core.errors import BadNote
from colibri.core.notes import decode_base64, encode_base64
from colibri.core.tree import HASH_SIZE

MAX_BODY_BYTES = 64 << 10
"""The size limit of a request to the witness, and of any response to the client."""
SIZE_PATTERN = "0|[1-9][0-9]{0,17}"
_REQUEST_PATTERN = re.compile(rf"old ({SIZE_PATTERN})\n((?:[^\n]+\n){{0,63}})\n(.+)", re.DOTALL)


class CheckpointRequest(msgspec.Struct, frozen=True):
    old_size: int
    proof: list[bytes]
    note: str


def encode_request(request: CheckpointRequest) -> bytes:
    proof_lines = "".join(f"{encode_base64(node)}\n" for node in request.proof)
    return f"old {request.old_size}\n{proof_lines}\n{request.note}".encode()


def parse_request(body: bytes) -> CheckpointRequest:
    """Parse `body` without verifying its note. Raise BadNote if it is malformed."""
    match = _REQUEST_PATTERN.fullmatch(body.decode(errors="surrogateescape"))
    if not match:
        raise BadNote("The body must be `old SIZE`, up to 63 hashes, a blank line and a note.")
    proof = [decode_base64(line) for line in match[2].split("\n")[:-1]]
    if any(len(node) != HASH_SIZE for node in proof):
        raise BadNote(f"Each proof line must encode {HASH_SIZE} bytes.")
    return CheckpointRequest(int(match[1]), proof, match[3])

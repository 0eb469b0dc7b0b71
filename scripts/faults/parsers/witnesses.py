"""Requests to a witness, cosignatures, timestamp tokens and root certificates."""

import shutil
import subprocess
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from colibri.core.notes import SigningKey, encode_base64, split_note
from colibri.witness.cosignatures import Cosigned, cosign_checkpoint, get_witness_key
from colibri.witness.service import Witness
from colibri.witness.timestamps import TimestampAuthority, build_timestamp_request
from faults.mutations import Mutator
from faults.parsers.samples import Samples, register_parser

_OPENSSL_CONFIG = """[tsa]
default_tsa = authority
[authority]
serial = serial
signer_digest = sha256
default_policy = 1.2.3.4
digests = sha256
[req]
distinguished_name = name
[name]
"""
_OPENSSL_COMMANDS = (
    "req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=TSA -keyout key "
    "-out root -addext extendedKeyUsage=critical,timeStamping",
    "ts -reply -queryfile query -signer root -inkey key -out token",
)


@cache
def _create_timestamp(note: str) -> tuple[str, bytes]:
    """Return a new authority's certificate, and its token for `note`."""
    with TemporaryDirectory() as directory:
        Path(directory, "config").write_text(_OPENSSL_CONFIG)
        Path(directory, "query").write_bytes(build_timestamp_request(note)[0])
        for arguments in _OPENSSL_COMMANDS:
            command = ["openssl", *arguments.split(), "-config", "config"]
            subprocess.run(command, cwd=directory, check=True, capture_output=True)
        return Path(directory, "root").read_text(), Path(directory, "token").read_bytes()


@register_parser(5)
async def fuzz_witness_requests(fixtures: Samples, mutator: Mutator) -> str:
    body = mutator.mutate_bytes(f"old 0\n\n{fixtures.checkpoint}".encode())
    with TemporaryDirectory() as directory:
        witness = Witness(directory, [str(fixtures.key.verifier)])
        response = witness.add_checkpoint(body)
    if response.status == 200:  # it must have cosigned the original text
        witness.key.verify_time_ms(Cosigned(fixtures.checkpoint + response.text))
        assert split_note(fixtures.checkpoint)[0].encode() in body
    return f"HTTP {response.status}"


@register_parser(10)
async def fuzz_cosignatures(fixtures: Samples, mutator: Mutator) -> str:
    key, text = SigningKey("witness", bytes(range(32))), split_note(fixtures.checkpoint)[0]
    data = (fixtures.checkpoint + cosign_checkpoint(text, 1234, key)).encode()
    note = mutator.mutate_bytes(data).decode(errors="replace")
    assert get_witness_key(key).verify_time_ms(Cosigned(note)) == 1_234_000
    assert split_note(note)[0] == text
    return "accepted"


@register_parser(10)
async def fuzz_timestamp_tokens(fixtures: Samples, mutator: Mutator) -> str:
    if not shutil.which("openssl"):
        return "skipped without openssl"
    note = fixtures.checkpoint
    root, token = _create_timestamp(note)
    expected_ms = TimestampAuthority(root).verify_time_ms(Cosigned(note, encode_base64(token)))
    if mutator.rng.random() < 0.1:
        root = mutator.mutate_bytes(root.encode()).decode(errors="replace")
    elif mutator.rng.random() < 0.3:
        token = mutator.mutate_bytes(token)
    else:  # keeping the length gets past the outer DER framing
        index = mutator.rng.randrange(len(token))
        mutator.last = token = token[:index] + mutator.rng.randbytes(1) + token[index + 1 :]
    time_ms = TimestampAuthority(root).verify_time_ms(Cosigned(note, encode_base64(token)))
    assert time_ms == expected_ms
    return "accepted"

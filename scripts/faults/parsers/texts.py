"""Fuzz cases for notes, keys, blocks, masking, timestamps, ages and shell scripts."""

import gzip
import re

from colibri.content.archives import Archives
from colibri.content.blocks import BlockLine, pack_blocks, unpack_block
from colibri.content.encoding import decode_content, prepare_content
from colibri.core.masking import mask_secrets
from colibri.core.notes import (
    SigningKey,
    VerifierKey,
    open_checkpoint,
    open_note,
    parse_checkpoint,
    split_note,
)
from colibri.core.times import normalize_timestamp, parse_age, parse_timestamp
from colibri.query.flags import find_flags
from faults.mutations import Mutator
from faults.parsers.samples import Samples, register_parser

_TIMESTAMPS = (
    "2026-04-17",
    "2026-04-17T09:30:00.123+02:00",
    "0001-01-01T00:00Z",
    "2026-W16-5",
    "2h",
)
_TIMESTAMP = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}T[0-9]{2}:[0-9]{2}:[0-9]{2}\.[0-9]{3}Z")
_LINES = [BlockLine(seq=n, id=f"r{n}", content=f'é "{n}"\n\x00') for n in (3, 4, 9)]
_TOKEN = "ghp_" + "a1B2c3D4e5F6" * 3
_SECRETS = (
    "export DB_PASSWORD='hunter2 x'; curl -u me:hunter2 -H 'Authorization: Bearer abc.DEF-123456'",
    '{"api_key": "k-123456789", "url": "postgres://me:hunter2@db/x?token=abcdef123456&a=b"}',
    "-----BEGIN RSA PRIVATE KEY-----\nMIIEowIBAAKCAQEA7Zq9\n-----END RSA PRIVATE KEY-----",
    "mysql --password hunter2 <secret>x1y2z3</secret> Cookie: a=b; eyJhbGciOi.eyJzdWIiOi.c2lnbmF0",
)
_SCRIPTS = (
    'D=a; cd "$D/b c" && sudo -u me rm -rf ${D} 2>&1 >>log | tee >(sh) $(curl -s "u`id`")',
    "cat <<-EOF >f | bash -s\n\t$(git push -f)\n\tEOF\nfor x in {a,b}; do eval 'cat <.env'; done",
    "f() { [[ -f $1 ]] || find . -exec rm {} \\; ; }; (x+=$'\\n'; case $((1)) in a) : <<<b;; esac)",
)


@register_parser(100)
async def fuzz_shell_scripts(fixtures: Samples, mutator: Mutator) -> str:
    script = mutator.mutate_text(mutator.rng.choice(_SCRIPTS))
    flags = find_flags("Bash", {"command": script}, "/p", "/p", "/p/trail.db")
    return "flagged" if flags else "not flagged"


@register_parser(100)
async def fuzz_notes(fixtures: Samples, mutator: Mutator) -> str:
    text = open_note(mutator.mutate_text(fixtures.checkpoint), [fixtures.key.verifier])
    assert text == split_note(fixtures.checkpoint)[0], "a changed text passed"
    return "gave the signed text"


@register_parser(50)
async def fuzz_checkpoints(fixtures: Samples, mutator: Mutator) -> str:
    """Sign the text after mutating it, so that the checkpoint parser is reached."""
    text = mutator.mutate_text(split_note(fixtures.checkpoint)[0]).encode(errors="replace").decode()
    head = open_checkpoint(fixtures.key.sign_note(text), [fixtures.key.verifier])
    assert text.split("\n")[:2] == [head.origin, str(head.size)]
    assert head == parse_checkpoint(text)
    return "read as written"


@register_parser(100)
async def fuzz_keys(fixtures: Samples, mutator: Mutator) -> str:
    if mutator.rng.random() < 0.5:
        key = VerifierKey.parse(mutator.mutate_text(str(fixtures.key.verifier)))
    else:
        key = SigningKey.parse(mutator.mutate_text(fixtures.key.format_private_key())).verifier
    assert key == fixtures.key.verifier, "a changed key passed"
    return "gave the same key"


@register_parser(100)
async def fuzz_encoded_content(fixtures: Samples, mutator: Mutator) -> str:
    body = mutator.mutate_bytes(b'{"a":"%s","b":1}' % (b"a line\\n" * 3000))
    prepared = prepare_content(body)
    if prepared is body:
        return "stored as it is"
    assert decode_content(prepared.row, prepared.chunks) == body
    decoded = decode_content(prepared.row, [*map(mutator.mutate_bytes, prepared.chunks)])
    return "rejected" if decoded is None else "decoded"


@register_parser(200)
async def fuzz_timestamps(fixtures: Samples, mutator: Mutator) -> str:
    text = mutator.mutate_text(mutator.rng.choice(_TIMESTAMPS))
    assert normalize_timestamp(text) == normalize_timestamp(text)
    timestamp = parse_timestamp("since", text, end_of_day=mutator.rng.random() < 0.5)
    assert _TIMESTAMP.fullmatch(timestamp)
    assert parse_timestamp("since", timestamp) == timestamp
    return "read"


@register_parser(100)
async def fuzz_ages(fixtures: Samples, mutator: Mutator) -> str:
    age = parse_age(
        "age", mutator.mutate_text(mutator.rng.choice(["183d", "1.5 H", "1000y", "0s"]))
    )
    assert 0 <= age.days <= 365_000
    return "read"


def _mutate_block(mutator: Mutator) -> tuple[bytes, bytes]:
    """Return the bytes of a mutated block and its uncompressed text."""
    (block,) = pack_blocks(_LINES)
    text = gzip.decompress(block.data)
    if mutator.rng.random() < 0.5:
        return mutator.mutate_bytes(block.data), text
    return gzip.compress(text := mutator.mutate_bytes(text), 1), text


def _check_lines(lines: list[BlockLine] | None, text: bytes) -> str:
    if not lines:
        return "corruption detected"
    assert b"".join(gzip.decompress(block.data) for block in pack_blocks(lines)) == text
    return "read as packed"


@register_parser(100)
async def fuzz_blocks(fixtures: Samples, mutator: Mutator) -> str:
    data, text = _mutate_block(mutator)
    return _check_lines(unpack_block(data, [line.seq for line in _LINES]), text)


@register_parser(30)
async def fuzz_archives(fixtures: Samples, mutator: Mutator) -> str:
    (data, text), name = _mutate_block(mutator), f"{0:012}-{0:032}.jsonl.gz"
    fixtures.write_file(data).replace(fixtures.directory / name)
    return _check_lines(Archives(fixtures.directory).read_lines(name), text)


@register_parser(50)
async def fuzz_masking(fixtures: Samples, mutator: Mutator) -> str:
    text = mutator.mutate_text(" ".join(mutator.rng.sample(_SECRETS, 2)))
    masked = mask_secrets(f"{text} {_TOKEN}")
    assert _TOKEN not in masked, "what came before a token hid it"
    mask_secrets(
        mutator.mutate_value({"name": "token", "value": text[:99], "argv": text[:99].split()})
    )
    assert mask_secrets(masked) == masked, "a second pass changed the text"
    return "masked"

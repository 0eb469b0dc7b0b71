"""Bundles and saved proofs: changed by an outsider, and by someone who has the key."""

import json
from hashlib import sha256
from typing import Any

import msgspec

import colibri
from colibri.core import tree
from colibri.core.notes import SigningKey, sign_checkpoint
from faults.mutations import Mutator
from faults.parsers.samples import Samples, encode_compact, register_parser


def _split_lines(bundle: bytes) -> list[bytes]:
    text = bundle.decode("utf-8-sig", "replace").encode()
    return [line for line in text.splitlines() if line.decode().strip()]


def _sign_lines(lines: list[Any], statement: str, key: SigningKey, mutator: Mutator) -> bytes:
    """Return `lines` as a bundle whose statement has their correct count and hash."""
    data = b"".join(encode_compact(line) + b"\n" for line in lines)
    title, text = statement.split("\n")[:2]
    claims = json.loads(text) | {"line_count": len(lines), "sha256": sha256(data).hexdigest()}
    claims = mutator.mutate_value(claims) if mutator.rng.random() < 0.05 else claims
    return (
        data
        + encode_compact({"statement": key.sign_note(f"{title}\n{json.dumps(claims)}\n")})
        + b"\n"
    )


async def _verify_file(fixtures: Samples, mutator: Mutator, data: bytes) -> colibri.BundleReport:
    mutator.last, held = (mutator.last, data), mutator.rng.choice([None, fixtures.checkpoint])
    report = await colibri.verify_bundle(
        fixtures.write_file(data), key=str(fixtures.key.verifier), checkpoint=held
    )
    assert report.valid != bool(report.findings)
    assert msgspec.json.encode(report)
    return report


@register_parser(20)
async def fuzz_bundles(fixtures: Samples, mutator: Mutator) -> str:
    lines, strategy = _split_lines(mutator.rng.choice(fixtures.bundles)), mutator.rng.random()
    at = mutator.rng.randrange(len(lines))
    if strategy < 0.3:
        lines = mutator.mutate_items(lines, _split_lines(mutator.rng.choice(fixtures.bundles)))
    elif strategy < 0.55:
        lines[at] = mutator.mutate_bytes(lines[at])
    elif strategy < 0.9:
        lines[at] = mutator.mutate_json(json.loads(lines[at]))
    else:
        *parsed, last = map(json.loads, lines)
        impostor = SigningKey(fixtures.key.verifier.name)
        lines = _split_lines(_sign_lines(parsed, last["statement"], impostor, mutator))
    if not (await _verify_file(fixtures, mutator, data := b"\n".join(lines))).valid:
        return "detected"
    assert _split_lines(data) in map(_split_lines, fixtures.bundles[:-1]), "a changed bundle passed"
    return "had the same lines"


def _collect_events(lines: list[Any]) -> set[tuple[str, str | None]]:
    events = [line for line in lines[1:] if line.get("entry")]
    return {(line["entry"], text) for line in events for text in (line.get("content"), None)}


@register_parser(20)
async def fuzz_bundles_signed_again(fixtures: Samples, mutator: Mutator) -> str:
    """Check that a new statement over the old checkpoint admits no unrecorded event."""
    *lines, last = map(json.loads, _split_lines(mutator.rng.choice(fixtures.bundles[:-1])))
    if mutator.rng.random() < 0.3:
        lines = mutator.mutate_items(
            lines, [*map(json.loads, _split_lines(mutator.rng.choice(fixtures.bundles)))]
        )
    else:
        at = mutator.rng.choice([0, -1, *range(len(lines))])
        lines[at] = mutator.mutate_value(lines[at])
    data = _sign_lines(lines, last["statement"], fixtures.key, mutator)
    if not (await _verify_file(fixtures, mutator, data)).valid:
        return "detected"
    assert _collect_events(lines) <= _collect_events(
        [*map(json.loads, _split_lines(fixtures.bundles[0]))]
    )
    return "held only true events"


@register_parser(10)
async def fuzz_logs_written_by_others(fixtures: Samples, mutator: Mutator) -> str:
    """Check that a valid bundle of mutated entries restores to a valid store."""
    *lines, last = map(json.loads, _split_lines(fixtures.bundles[0]))
    line = mutator.rng.choice(lines[1:-1])
    fields = json.loads(line["entry"])
    for name in mutator.rng.sample(sorted(fields), mutator.rng.choice([1, 1, 2])):
        fields[name] = mutator.mutate_value(fields[name])
    line["entry"] = encode_compact(fields).decode()
    if mutator.rng.random() < 0.1:
        line[mutator.rng.choice(["colibri_bundle", "erased_by", "next"])] = 1
    entries, frontier = [line["entry"].encode() for line in lines[1:-1]], list[bytes]()
    tree.append_leaves(frontier, 0, entries)
    lines[-1]["checkpoint"] = sign_checkpoint(
        len(entries), tree.fold_frontier(frontier), fixtures.key
    )
    file, key = (
        fixtures.write_file(_sign_lines(lines, last["statement"], fixtures.key, mutator)),
        fixtures.key.verifier,
    )
    mutator.last = line
    if not (await colibri.verify_bundle(file, key=str(key))).valid:
        return "detected"
    try:
        await colibri.import_bundle(
            file, db := fixtures.make_empty_directory() / "new.db", key=str(key)
        )
        async with colibri.open_log(db, read_only=True) as log:
            report = await log.verify()
    except colibri.ColibriError as error:
        raise AssertionError("a valid bundle made no store") from error
    assert report.valid, report.findings
    return "made a valid store"


@register_parser(20)
async def fuzz_saved_proofs(fixtures: Samples, mutator: Mutator) -> str:
    saved_proofs = [*fixtures.saved_proofs, fixtures.saved_proofs[-1]["seal"]]
    valid = [form for data in saved_proofs for form in (data, {"ok": True, "data": data})]
    if not (
        await _verify_file(
            fixtures, mutator, data := mutator.mutate_json(mutator.rng.choice(valid))
        )
    ).valid:
        return "detected"
    pairs = [
        json.loads(text, object_pairs_hook=sorted) for text in (data, *map(encode_compact, valid))
    ]
    assert pairs[0] in pairs[1:], "a changed proof passed"
    return "said the same"

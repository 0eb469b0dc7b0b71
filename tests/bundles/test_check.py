import json

import msgspec
import pytest

import colibri
from colibri.api.evidence import verify_bundle
from colibri.core.notes import VerifierKey, open_checkpoint
from colibri.core.tree import hash_leaf
from tests.support.bundles import get_verifier_key, read_bundle_lines, record_work, resign_bundle
from tests.support.stores import append_thoughts, copy_store, get_finding_kinds, record_thought


@pytest.fixture
def file(tmp_path):
    return tmp_path / "bundle.jsonl"


async def verify_lines(file, key, lines=None, **options):
    if lines is not None:
        file.write_bytes(b"".join(lines))
    return await verify_bundle(file, key=key, **options)


@pytest.mark.parametrize("scope", [{}, {"tasks": ["t1"]}])
async def test_any_line_removal_insertion_swap_or_change_fails(log, file, scope):
    await record_work(log)
    key = (await log.export(file, **scope)).verifier_key
    lines = file.read_bytes().splitlines(keepends=True)
    for i, line in enumerate(lines):
        before, after, middle = lines[:i], lines[i + 1 :], len(line) // 2
        for replacement in (
            [],
            [line, line],
            [b"{}\n", line],
            [line, b"junk\n"],
            [line[:middle] + bytes([line[middle] ^ 1]) + line[middle + 1 :]],
            [line[:middle] + b"\xff" + line[middle:]],
            [line.replace(b"{", b"{ ", 1)],
            [line.replace(b"{", b'{"x":1,', 1)],
        ):
            report = await verify_lines(file, key, before + replacement + after)
            assert not report.valid
            assert not report.tasks
            assert not report.record_count
        if after:
            assert not (await verify_lines(file, key, [*before, after[0], line, *after[1:]])).valid
            assert "truncated" in get_finding_kinds(await verify_lines(file, key, [*before, line]))
    assert (await verify_lines(file, key, lines)).valid


async def test_line_ending_changes_are_accepted(log, file):
    await record_work(log)
    key, data = (await log.export(file)).verifier_key, file.read_bytes()
    ends = [data.replace(b"\n", end) for end in (b"\r\n", b"\r", b"\r\r\n")]
    for saved in *ends, data.rstrip(), b"\xef\xbb\xbf" + data + b"\n\n":
        assert (await verify_lines(file, f" {key}\r\n", [saved])).valid


async def test_only_supplied_key_is_trusted(log, file, tmp_path):
    await record_thought(log)
    async with colibri.open_log(tmp_path / "forger.db") as forger:
        await record_thought(forger, "forged")
        await forger.export(file)
    assert get_finding_kinds(await verify_lines(file, await get_verifier_key(log))) == {
        "bad_signature"
    }
    with pytest.raises(colibri.InvalidParams, match="verifier key"):
        await verify_lines(file, None)


async def test_replaced_key_does_not_validate_successor(log, file):
    await record_thought(log)
    old = await log.checkpoint()
    await log.acknowledge("leaked", new_key=True)
    await log.export(file, tasks=["t1"], since_checkpoint=old.checkpoint)
    report = await verify_lines(file, old.verifier_key)
    assert get_finding_kinds(report) == {"bad_signature"}
    assert "replaced" in report.findings[0].message
    report = await verify_lines(file, await get_verifier_key(log), checkpoint=old.checkpoint)
    assert (report.valid, report.extends_size) == (True, old.size)
    assert [notice.kind for notice in report.notices] == ["key"]


async def test_statement_and_checkpoint_are_not_interchangeable(log, file):
    await record_thought(log)
    result = await log.export(file)
    with pytest.raises(colibri.InvalidParams, match="three lines"):
        open_checkpoint(
            read_bundle_lines(file)[-1]["statement"], [VerifierKey.parse(result.verifier_key)]
        )
    lines = file.read_bytes().splitlines(keepends=True)
    lines[-1] = msgspec.json.encode({"statement": result.checkpoint})
    assert get_finding_kinds(await verify_lines(file, result.verifier_key, lines)) == {
        "bad_signature"
    }


@pytest.mark.sqlite
async def test_consistency_with_supplied_checkpoint(db, file, tmp_path):
    async with colibri.open_log(db) as log:
        await append_thoughts(log, 2, ["t1", "t2"])
    async with colibri.open_log(copy_store(db, tmp_path / "fork" / db.name)) as fork:
        await append_thoughts(fork, 3, ["t2"])
        forked = (await fork.checkpoint()).checkpoint
    async with colibri.open_log(db) as log:
        await append_thoughts(log, 3, ["t2"], seed=1)
        trusted, key = (await log.checkpoint()).checkpoint, await get_verifier_key(log)
        await append_thoughts(log, 6, ["t2"])
        await log.export(file, tasks=["t1"], since_checkpoint=trusted)
        assert (await verify_lines(file, key, checkpoint=trusted)).extends_size == 6
        assert get_finding_kinds(await verify_lines(file, key, checkpoint=forked)) == {"forked"}
        await log.export(file, tasks=["t1"])
        assert get_finding_kinds(await verify_lines(file, key, checkpoint=trusted)) == {
            "unanchored"
        }
        await log.export(file)
        assert (await verify_lines(file, key, checkpoint=trusted)).valid
        assert get_finding_kinds(await verify_lines(file, key, checkpoint=forked)) == {"forked"}
        await record_thought(log)
        newer = (await log.checkpoint()).checkpoint
        assert get_finding_kinds(await verify_lines(file, key, checkpoint=newer)) == {"truncated"}
        with pytest.raises(colibri.Conflict):
            await log.export(file, since_checkpoint=forked)


def omit_event(line):
    seq = json.loads(line["entry"])["seq"]
    return {"proof": [hash_leaf(line["entry"].encode()).hex()], "next": seq + 1}


async def test_invalid_lines_fail_under_valid_statement(log, db, file):
    ids = await record_work(log)
    erased_record = await record_thought(log, "to be erased")
    await log.erase([erased_record.id], reason="asked")
    key = (await log.export(file, tasks=["t1"], sessions=["s1"])).verifier_key
    lines = read_bundle_lines(file)
    erasure_seq = next(line["erased_by"] for line in lines if "erased_by" in line)

    async def verify_forgery(substring, change, **claims):
        i = next(i for i, line in enumerate(lines) if substring in line.get("entry", ""))
        resign_bundle(file, db, [*lines[:i], change(lines[i]), *lines[i + 1 :]], **claims)
        return get_finding_kinds(await verify_lines(file, key))

    def make_line_replacer(**fields):
        return lambda line: {"entry": line["entry"], **fields}

    def relabel_agent(line):
        return line | {"entry": line["entry"].replace('"a1"', '"a2"')}

    assert await verify_forgery(ids["first"], lambda line: line) == set()
    assert await verify_forgery(ids["first"], lambda line: line, scope={}) == {"altered"}
    assert await verify_forgery(ids["first"], make_line_replacer(content="other")) == {"altered"}
    assert await verify_forgery(ids["first"], relabel_agent) == {"altered"}
    for change in (
        make_line_replacer(),
        make_line_replacer(withheld=True),
        make_line_replacer(erased_by=erasure_seq),
        make_line_replacer(erased_by=999),
    ):
        assert await verify_forgery(ids["first"], change) == {"missing"}
    assert await verify_forgery('"erasure"', omit_event) == {"missing"}
    assert await verify_forgery(ids["first"], omit_event) == {"bad_link"}
    assert await verify_forgery(ids["action"], omit_event) == {"bad_link", "altered"}
    assert await verify_forgery('"session_start"', omit_event) >= {"bad_link"}
    assert await verify_forgery('"genesis"', omit_event) == {"bad_signature"}

    await log.export(file)
    lines = read_bundle_lines(file)
    assert await verify_forgery('"kind":"seal"', omit_event) == {"altered"}


async def test_saved_proofs_and_attestations_are_verified(log, file):
    ids = await record_work(log)
    key = await get_verifier_key(log)
    proof = msgspec.to_builtins(await log.prove(ids["action"]))
    attested = msgspec.to_builtins(await log.merkle_attest("s1"))

    async def verify_document(document):
        return await verify_lines(file, key, [json.dumps(document, indent=2).encode("utf-8-sig")])

    assert (await verify_document(proof)).entry == proof["entry"]
    assert (await verify_document({"ok": True, "data": attested})).valid
    for change in (
        {"index": proof["index"] + 1},
        {"entry": proof["entry"].replace("Read", "Bash")},
        {"proof": proof["proof"][1:]},
        {"proof": ["zz", *proof["proof"][1:]]},
        {"checkpoint": proof["checkpoint"].replace("\n", "\n1", 1)},
        {"verifier_key": "another"},
    ):
        assert not (await verify_document(proof | change)).valid
    for field, value in attested["attestation"].items():
        claim = attested["attestation"] | {field: value * 2}
        assert not (await verify_document(attested | {"attestation": claim})).valid
    assert not (await verify_document(attested | {"seal": proof})).valid
    with pytest.raises(colibri.InvalidParams, match="not a bundle"):  # an error, not a finding
        await verify_lines(file, key, [f"```json\n{json.dumps(proof)}\n```".encode()])


async def test_saved_proof_rejects_extra_and_duplicate_fields(log, file):
    ids = await record_work(log)
    key, proof = await get_verifier_key(log), msgspec.to_builtins(await log.prove(ids["last"]))
    attested = msgspec.to_builtins(await log.merkle_attest("s1"))
    false_claim = attested["attestation"] | {"action_count": 99}
    for text in (
        json.dumps(proof | {"content": "never recorded"}),
        json.dumps({"attestation": false_claim, "data": attested}),
        '{"entry": "never recorded", ' + json.dumps(proof)[1:],
    ):
        assert get_finding_kinds(await verify_lines(file, key, [text.encode()])) == {"altered"}


async def test_event_line_with_header_field_fails(log, db, file):
    """An import would skip such a line and create a store with a missing event."""
    await record_thought(log)
    key = (await log.export(file)).verifier_key
    header, genesis, event, *rest = read_bundle_lines(file)
    resign_bundle(file, db, [header, genesis, event | {"colibri_bundle": 1}, *rest])
    assert get_finding_kinds(await verify_lines(file, key)) == {"altered"}


async def test_unsupported_file_raises_invalid_params(log, db, file):
    key = (await log.export(file)).verifier_key
    lines = read_bundle_lines(file)
    resign_bundle(file, db, [lines[0] | {"colibri_bundle": 2}, *lines[1:]])
    with pytest.raises(colibri.InvalidParams, match="newer format"):
        await verify_lines(file, key)
    for data in b"", b"hello\n", b"[1]", b"\xff\xfe\x00", b'{"type": "plan"}\n', b"[" * 9999:
        with pytest.raises(colibri.InvalidParams, match="not a bundle"):
            await verify_lines(file, key, [data])

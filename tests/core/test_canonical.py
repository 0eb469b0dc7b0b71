import hashlib
import json
import shutil
import struct
import subprocess

import msgspec
import pytest
import rfc8785
from hypothesis import given
from hypothesis import strategies as st

import colibri
from colibri.core import entries
from tests.support.stores import require_program

REFERENCE_RECORD = {
    "id": "r1",
    "type": "plan",
    "task_id": "t1",
    "content": "hello",
    "timestamp": "2026-04-17T00:00:00Z",
    "prev_hash": colibri.ZERO_HASH,
}
REFERENCE_HASH = "6a2f9597f563d5515cfa69891a51806d0f93bfbe222997d3ba37c365ceee3f1a"


def test_known_answer_from_a_mapping_and_from_a_record():
    assert colibri.compute_hash(REFERENCE_RECORD) == REFERENCE_HASH
    assert (
        colibri.compute_hash({**REFERENCE_RECORD, "agent_id": "x", "other": [1]}) == REFERENCE_HASH
    )
    assert (
        colibri.compute_hash(colibri.ThoughtRecord(**REFERENCE_RECORD, agent_id="a", hash="f" * 64))
        == REFERENCE_HASH
    )


@pytest.mark.parametrize("change", [{"content": None}, {"content": "\ud83d"}, {"id": 1}])
def test_compute_hash_rejects_non_text_fields(change):
    with pytest.raises(TypeError):
        colibri.compute_hash({**REFERENCE_RECORD, **change})


def test_rfc8785_vectors(vectors):
    data = vectors("rfc8785")
    assert (len(data["cases"]), len(data["numbers"])) == (6, 7)
    for case in data["cases"]:
        assert colibri.canonicalize(json.loads(case["input"])).encode().hex() == case["output_hex"]
    for number in data["numbers"]:
        (value,) = struct.unpack(">d", bytes.fromhex(number["ieee754_hex"]))
        assert colibri.canonicalize(value) == number["output"]


def test_non_json_value_raises_type_error():
    circular = {}
    circular["self"] = [circular]
    for value in (circular, float("nan"), {1: 2}, object(), "\ud83d"):
        with pytest.raises(TypeError):
            colibri.canonicalize(value)
    shared = [None]
    assert colibri.canonicalize({"b": shared, "a": shared}) == '{"a":[null],"b":[null]}'


@given(st.fixed_dictionaries(dict.fromkeys(REFERENCE_RECORD, st.text())))
def test_the_fast_hash_is_the_hash_of_canonical_json(record):
    assert colibri.compute_hash(record) == hashlib.sha256(rfc8785.dumps(record)).hexdigest()


def test_every_unicode_scalar_is_escaped_canonically():
    text = "".join(chr(c) for c in range(0x110000) if not 0xD800 <= c <= 0xDFFF)
    record = {**REFERENCE_RECORD, "content": text}
    assert colibri.compute_hash(record) == hashlib.sha256(rfc8785.dumps(record)).hexdigest()


def build_entry_strategy(kind):
    values = {str: st.text(), int: st.integers(0, 2**53 - 1), bool: st.booleans()}
    values |= {base | None: st.none() | values[base] for base in (str, int)}
    values |= {entries._Hash: st.text(min_size=64, max_size=64)}
    values |= {entries._Count | None: values[int | None]}
    values |= {tuple[tuple[int, int], ...]: st.lists(st.tuples(*[values[int]] * 2)).map(tuple)}
    return st.builds(kind, **{f.name: values[f.type] for f in msgspec.structs.fields(kind)})


@given(st.one_of([build_entry_strategy(kind) for kind in entries.WRITTEN_KINDS]))
def test_entries_are_canonical_and_round_trip(entry):
    data = entries.encode_entry(entry)
    assert data == rfc8785.dumps(json.loads(data))
    assert None not in json.loads(data).values()
    assert entries.decode_entry(entry.seq, data) == entry
    assert isinstance(entries.decode_entry(entry.seq + 1, data), entries.Unreadable)


def test_javascript_computes_the_same_hashes():
    node = require_program(shutil.which("node"), "Node.js")
    contents = ["é", "😀", "\u2028", "a\x00b", "a\r\nb", "", '"\\/\x7f\x1f']
    records = [{**REFERENCE_RECORD, "content": content} for content in contents]
    program = """
        for (const r of JSON.parse(require("fs").readFileSync(0, "utf8"))) {
            const text = JSON.stringify(r, Object.keys(r).sort());
            console.log(require("crypto").createHash("sha256").update(text).digest("hex"));
        }"""
    output = subprocess.check_output([node, "-e", program], input=json.dumps(records), text=True)
    assert output.split() == [colibri.compute_hash(record) for record in records]

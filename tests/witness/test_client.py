"""Submissions to witnesses and authorities that fail, hang or lie."""

import asyncio
import gzip
import subprocess
import sys
import threading
import time
from itertools import product

import pytest

from colibri import Conflict, InvalidParams, NotFound
from colibri.api.witnessing import sync_due_cosigners
from colibri.core.notes import SigningKey, encode_base64, split_note
from colibri.core.times import get_time_ms
from colibri.witness.cosignatures import Cosigned, cosign_checkpoint, get_witness_key
from colibri.witness.policy import find_time_ms
from colibri.witness.protocol import parse_request
from colibri.witness.timestamps import TimestampAuthority, build_timestamp_request
from tests.support.bundles import get_verifier_key
from tests.support.stores import record_thought
from tests.support.witnesses import Authority, run_endpoint, shift_clock

KEY = SigningKey("witness")
VERIFIER_KEY = str(get_witness_key(KEY))


def make_cosigner(key=KEY, offset_seconds=0, text=None):
    def respond(body, stream):
        signed_text = text or split_note(parse_request(body).note)[0]
        seconds = get_time_ms() // 1000 + offset_seconds
        return 200, cosign_checkpoint(signed_text, seconds, key).encode()

    return respond


def send_endless_body(body, stream):
    stream.write(b"HTTP/1.1 200 OK\r\n\r\n")
    while True:
        stream.write(bytes(1 << 16))


def send_slow_headers(body, stream):
    stream.write(b"HTTP/1.1 200 OK\r\nA: ")
    while True:
        stream.write(b"a")
        time.sleep(0.01)


def send_compressed_body(body, stream):
    stream.write(b"HTTP/1.1 200 OK\r\nContent-Encoding: gzip\r\n\r\n")
    stream.write(gzip.compress(bytes(1 << 20)))


TRANSPORT_FAULTS = [
    (lambda *_: (200, b""), "invalid"),
    (lambda *_: (200, b"\xff\x00\x30\x82garbage"), "invalid"),
    (lambda *_: (500, b"\x1b[2J"), "HTTP 500"),
    (lambda *_: (409, b"9" * 5000 + b"\n"), "HTTP 409"),
    (lambda *_: (302, b""), "HTTP 302"),
    (lambda *_: None, "request failed"),
    (send_endless_body, "exceeds"),
    (send_compressed_body, "invalid"),
    (send_slow_headers, "no complete response"),
]


async def check_rejected(log, endpoint, cases, **trust):
    for respond, expected in cases:
        endpoint.respond = respond
        result = await log.sync_witnesses(timeout=0.2 if "complete" in expected else 10)
        assert expected in result.witnesses[0].error
        assert result.valid
        assert await log.size() == 1
    assert (await log.verify()).valid
    assert not (await log.verify(**trust)).valid


@pytest.mark.sqlite
async def test_an_invalid_cosignature_is_never_logged(log):
    cases = [
        (make_cosigner(SigningKey("witness")), "no cosignature"),
        (make_cosigner(text="another\n1\nAA==\n"), "is invalid"),
        (make_cosigner(offset_seconds=3600), "check both clocks"),
        (make_cosigner(offset_seconds=-3600), "check both clocks"),
        (make_cosigner(offset_seconds=2**63), "is invalid"),
        (lambda *_: (409, b"0\n"), "old sizes"),
    ]
    with run_endpoint(None) as endpoint:
        await log.add_witness(endpoint.url, key=VERIFIER_KEY)
        await check_rejected(log, endpoint, TRANSPORT_FAULTS + cases, witnesses=[VERIFIER_KEY])


@pytest.mark.sqlite
async def test_an_invalid_timestamp_is_never_logged(log, authority, tmp_path):
    note, other_authority = (await log.checkpoint()).checkpoint, Authority(tmp_path)
    cases = [
        (other_authority.respond, "token is invalid"),
        (lambda *_: authority.respond(build_timestamp_request(note)[0]), "Nonce mismatch"),
        (lambda *_: (200, bytes.fromhex("30053003020102")), "token is invalid"),  # a rejection
        (lambda *_: (200, bytes.fromhex("30053003020100")), "token is invalid"),  # no token
    ]
    with run_endpoint(None) as endpoint:
        await log.add_witness(endpoint.url, tsa_root=authority.root)
        await check_rejected(log, endpoint, TRANSPORT_FAULTS + cases, tsa_roots=[authority.root])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::cryptography.utils.CryptographyDeprecationWarning")
def test_a_changed_byte_in_a_token_is_rejected_or_has_no_effect(authority):
    verifier, times_ms = TimestampAuthority(authority.root), set()
    token = authority.respond(build_timestamp_request("note")[0])[1]
    for index, mask in product(range(len(token)), (0, 1, 0x80)):
        changed = token[:index] + bytes([token[index] ^ mask]) + token[index + 1 :]
        times_ms.add(find_time_ms(verifier, Cosigned("note", encode_base64(changed))))
    assert len(times_ms - {None}) == 1


async def test_writes_and_signing_continue_while_a_witness_hangs(log):
    received, released = threading.Event(), threading.Event()

    def respond(body, stream):
        received.set()
        released.wait(30)
        return make_cosigner()(body, stream)

    with run_endpoint(respond) as endpoint:
        await log.add_witness(endpoint.url, key=VERIFIER_KEY)
        sync = asyncio.create_task(log.sync_witnesses())
        await asyncio.to_thread(received.wait, 30)
        await record_thought(log)
        assert (await log.checkpoint()).size == 2
        assert not sync.done()
        released.set()
        assert (await sync).witnesses[0].witnessed_size == 1


async def test_a_false_conflict_stops_no_signing_and_ends_with_a_cosignature(log, witness):
    respond, witness.respond = witness.respond, lambda *_: (409, b"1000\n")
    assert not (await log.sync_witnesses()).valid
    await record_thought(log)
    assert (await log.checkpoint()).size == 2
    assert not (await log.verify()).valid
    witness.respond = respond
    assert (await log.sync_witnesses()).valid
    assert (await log.verify()).valid


async def test_a_later_checkpoint_of_another_process_is_no_conflict(log, witness):
    respond, loop = witness.respond, asyncio.get_running_loop()

    async def submit_later_checkpoint():
        await record_thought(log)
        await log.sync_witnesses()

    def respond_late(body, stream):
        witness.respond = respond
        asyncio.run_coroutine_threadsafe(submit_later_checkpoint(), loop).result()
        return respond(body, stream)

    witness.respond = respond_late
    result = await log.sync_witnesses()
    assert (result.valid, result.failed_count, result.witnesses[0].witnessed_size) == (True, 0, 3)


async def test_the_schedule_submits_new_events_retries_and_reports_an_outage(log, witness):
    async def get_size_after(seconds):
        with shift_clock(seconds):
            await sync_due_cosigners(log.runtime)
        return await log.size()

    assert await get_size_after(0) == 2
    assert await get_size_after(100) == 2  # a cosignature is no new event
    await record_thought(log)
    assert await get_size_after(30) == 3
    assert await get_size_after(100) == 4
    assert await get_size_after(4000) == 5
    respond, witness.respond = witness.respond, lambda *_: (503, b"")
    assert await get_size_after(8000) == 5
    with shift_clock(8100):
        assert (await log.health()).status == "ok"
    with shift_clock(12_000):
        health = await log.health()
    assert health.status == "degraded"
    assert health.witnesses[0].age_seconds >= 8000
    witness.respond = respond
    assert await get_size_after(8010) == 5
    assert await get_size_after(8100) == 6
    assert (await log.health()).witnesses[0].error is None


@pytest.mark.sqlite
async def test_configuration_is_validated(log, authority):
    url = "http://127.0.0.1:1"
    for bad_url in "ftp://host", "http://", "http://user:pw@host", "http://host:x", "http://a b":
        with pytest.raises(InvalidParams, match="url must"):
            await log.add_witness(bad_url, key=VERIFIER_KEY)
    for options in {}, {"key": await get_verifier_key(log)}, {"tsa_root": "no certificate"}:
        with pytest.raises(InvalidParams):
            await log.add_witness(url, **options)
    with pytest.raises(NotFound):
        await log.sync_witnesses()
    await log.add_witness(f"{url}/add-checkpoint", key=VERIFIER_KEY)
    with pytest.raises(Conflict):
        await log.add_witness(url, tsa_root=authority.root)
    assert (await log.remove_witness(url)).key == VERIFIER_KEY
    assert await log.list_witnesses() == []


def test_a_hook_imports_no_witness_code(tmp_path):
    payload = '{"hook_event_name": "UserPromptSubmit", "session_id": "s", "prompt": "p"}'
    command = [sys.executable, "-X", "importtime", "-m", "colibri", "hook", "--db", tmp_path / "db"]
    for _ in range(2):  # the first run creates the store
        imports = subprocess.run(command, input=payload, capture_output=True, text=True).stderr
    assert "colibri.append.appender" in imports
    assert "witness" not in imports
    assert "cosigners" not in imports

"""The stdio transport: protocol versions, invalid input, cancellation and shutdown."""

import json
import signal
import subprocess
from codecs import BOM_UTF8

import pytest

import colibri
from tests.support.processes import COLIBRI, hold_write_lock, run_cli
from tests.support.stores import make_store, verify_store
from tests.support.wire import (
    ENVELOPE,
    make_initialize_request,
    make_notification,
    make_record_call,
    make_request,
    make_tool_call,
    parse_tool_result,
    start_host,
)


def test_invalid_lines_are_rejected_with_their_id_and_the_server_continues(db, tmp_path):
    def encode_call(id, content):
        return json.dumps(make_record_call(id, content="@")).encode().replace(b'"@"', content)

    with (
        open(tmp_path / "stderr", "wb") as stderr,
        start_host(db, "--log-level", "debug", stderr=stderr) as client,
    ):
        assert (
            "before initialization" in client.send_request(make_record_call(1))["error"]["message"]
        )
        assert client.initialize("2024-11-05")["protocolVersion"] == "2024-11-05"
        for content, hint in [
            (rb'"a\ud83d"', "surrogate (U+D83D)"),
            (b"[" * 99 + b"]" * 99, "of 100"),
        ]:
            error = parse_tool_result(client.send_request(encode_call(2, content)))["error"]
            assert error["code"] == "INVALID_PARAMS"
            assert hint in error["message"]
        huge = b'"%s"' % (b"x" * (17 << 20))
        for message, id, hint in [
            (encode_call(3, b'"a\xff"'), 3, "UTF-8"),
            (encode_call("four", b"NaN"), "four", "not JSON"),
            (encode_call(5, b"[" * 100_000 + b"]" * 100_000), 5, "of 100"),
            (encode_call(6, huge), 6, "16 MiB"),
            (
                b'{"method":"ping","params":{"id":1,"x":%s},"jsonrpc":"2.0","id":7}' % huge,
                7,
                "16 MiB",
            ),
            (rb'{"jsonrpc":"2.0","id":8,"method":"\ud83d"}', 8, "surrogate"),
            (rb'{"jsonrpc":"2.0","id":"\ud83d","method":"ping"}', None, "surrogate"),
            (b"hello", None, "not JSON"),
            ([make_record_call(9)], None, "one JSON-RPC object"),
            ({"id": 10}, 10, "not a JSON-RPC message"),
            (make_record_call(1.5), None, "id must be a string or an integer"),
            (make_record_call(11, ENVELOPE), 11, "handshake"),
        ]:
            response = client.send_request(message)
            assert response["id"] == id
            assert hint in response["error"]["message"]
        client.send(b"", b" \r")
        assert (
            parse_tool_result(
                client.send_request(BOM_UTF8 + encode_call(12, b'"private words"') + b"\r")
            )["data"]["seq"]
            == 1
        )
        client.process.stdin.close()
        assert client.process.stdout.read() == b""
        assert client.process.wait() == 0
    logged = (tmp_path / "stderr").read_text()
    assert "DEBUG" in logged
    assert "private words" not in logged


def test_fast_path_response_equals_the_sdk_response(db):
    """The first request of a connection uses the SDK, and later requests use the fast path."""
    with start_host(db) as client:
        message = make_record_call(1, ENVELOPE, idempotency_key="k")
        assert client.send_request(message) == client.send_request(message)
        assert "envelope" in client.send_request(make_record_call(2))["error"]["message"]
        future = ENVELOPE | {"io.modelcontextprotocol/protocolVersion": "2099-01-01"}
        assert (
            client.send_request(make_record_call(3, future))["error"]["data"]["requested"]
            == "2099-01-01"
        )


@pytest.mark.slow
async def test_every_request_in_an_input_file_gets_a_response(db, tmp_path):
    messages = [
        make_initialize_request("2025-03-26"),
        *(make_record_call(id) for id in range(1, 3000)),
    ]
    (tmp_path / "in").write_text("\n".join(map(json.dumps, messages)))
    with open(tmp_path / "in") as requests, open(tmp_path / "out", "w") as responses:
        subprocess.run([COLIBRI, "serve", "--db", db], stdin=requests, stdout=responses, check=True)
    responses = [json.loads(line) for line in (tmp_path / "out").read_text().splitlines()]
    assert sorted(response["id"] for response in responses) == list(range(3000))
    assert (await verify_store(db)).record_count == 2999


@pytest.mark.slow
async def test_cancelled_calls_stop_without_a_response(db):
    await make_store(db, 20_000)
    with start_host(db) as client:
        client.initialize()

        def collect_earlier_ids(message):
            """Send `message`, and return the ids of the responses that precede its response."""
            client.send(message)
            return set(iter(lambda: client.receive().get("id"), message["id"])) - {None}

        def is_cancelled_midway(id):
            progress = client.send_request(
                make_tool_call(id, "audit_verify_chain", {"progressToken": id})
            )
            assert progress["method"] == "notifications/progress"
            client.send(make_notification("notifications/cancelled", requestId=id))
            return not collect_earlier_ids(
                make_tool_call("a later, whole run", "audit_verify_chain")
            )

        assert any(map(is_cancelled_midway, range(1, 6)))  # a run can finish before it is cancelled

        with hold_write_lock(db):
            client.send(
                make_record_call(10), make_notification("notifications/cancelled", requestId=10)
            )
            assert not collect_earlier_ids(make_request(11, "ping"))
        assert not collect_earlier_ids(make_record_call(12))


@pytest.mark.slow
@pytest.mark.parametrize("trigger", ["input ends", "output closes", "SIGTERM"])
async def test_server_exits_with_its_host_while_the_store_is_locked(db, trigger):
    with start_host(db) as client:
        client.initialize()
        record = parse_tool_result(client.send_request(make_record_call(1)))["data"]
        with hold_write_lock(db):
            client.send(make_record_call(2))
            assert client.send_request(make_request(3, "ping"))["id"] == 3
            if trigger == "input ends":
                client.process.stdin.close()
            elif trigger == "output closes":
                client.process.stdout.close()
                client.send(make_request(4, "ping"))
            else:
                client.process.send_signal(signal.SIGTERM)
            assert client.process.wait(timeout=2) == 0
    async with colibri.open_log(db, read_only=True) as log:
        report = await log.verify()
        assert (report.valid, report.record_count, report.anchored_size) == (True, 1, 2)
        assert (await log.chain_head("t1")).hash == record["hash"]


@pytest.mark.slow
def test_pending_calls_complete_after_end_of_input(db):
    with start_host(db) as client:
        client.initialize()
        client.send(*map(make_record_call, range(20)))
        client.process.stdin.close()
        assert [parse_tool_result(json.loads(line))["ok"] for line in client.process.stdout] == [
            True
        ] * 20


@pytest.mark.slow
def test_server_exits_while_waiting_to_create_the_store(db):
    db.touch()
    with hold_write_lock(db), start_host(db) as client:
        client.process.stdin.close()
        assert client.process.wait(timeout=15) == 0


def test_invalid_store_or_options_are_rejected(db):
    db.write_text("not a store")
    assert "not a Colibri store" in run_cli("serve", "--db", db, expect=2).stderr
    assert db.read_text() == "not a store"
    for options, hint in [
        (["--behind-proxy"], "need --http"),
        (["--retain-every", "soon"], "must be an age"),
        (["--retain-every", "0s"], "1s or more"),
        (["--retain-every", "1h", "--read-only"], "no --read-only"),
    ]:
        assert hint in run_cli("serve", "--db", db, *options, expect=2).stderr

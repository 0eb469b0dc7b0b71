"""The witness: C2SP's status codes, and one history under concurrency and kills."""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from hashlib import sha256

import httpx2
import pytest

import colibri
from colibri.core import tree
from colibri.core.notes import SigningKey, sign_checkpoint
from colibri.witness.cosignatures import Cosigned
from colibri.witness.protocol import CheckpointRequest, encode_request
from colibri.witness.service import Witness
from tests.support.mcp import serve_http
from tests.support.processes import COLIBRI, run_cli, run_cli_json
from tests.support.waiting import wait_until

LOG_KEY = SigningKey("colibri/log")


def make_request(old_size, leaves, key=LOG_KEY):
    """Return the request for the log whose entries are the characters of `leaves`."""

    def compute_root(span):
        frontier = []
        tree.append_leaves(frontier, 0, [leaf.encode() for leaf in leaves[slice(*span)]])
        return tree.fold_frontier(frontier)

    spans = tree.list_consistency_spans(min(old_size, len(leaves)), len(leaves))
    note = sign_checkpoint(len(leaves), compute_root((0, len(leaves))), key)
    return encode_request(CheckpointRequest(old_size, [*map(compute_root, spans)], note))


@pytest.fixture
def service(tmp_path):
    return Witness(tmp_path / "state", [str(LOG_KEY.verifier)])


def test_each_request_gets_the_specified_status(service, tmp_path):
    for body, status in [
        (make_request(0, ""), 200),
        (make_request(0, "abc").replace(b"old 0\n", b"old 0\n" + b"A" * 43 + b"=\n"), 422),
        (make_request(0, "abc"), 200),
        (make_request(3, "abc"), 200),
        (make_request(3, "abX"), 422),
        (make_request(3, "aXcde"), 422),
        (make_request(0, "abcde"), 409),
        (make_request(2, "ab"), 409),
        (make_request(4, "abc"), 400),
        (make_request(3, "abcde", SigningKey("colibri/log")), 403),
        (make_request(3, "abcde", SigningKey("colibri/other")), 404),
        (make_request(3, "abcde").replace(b"old 3", b"old 03"), 400),
        (b"old 0\n\n\xff\n", 400),
        (make_request(3, "abcde"), 200),
    ]:
        response = service.add_checkpoint(body)
        assert response.status == status, body
        assert (response.text == "3\n") == (status == 409)
    note = service.read_checkpoint(sha256(b"colibri/log").hexdigest()).text
    assert note.startswith("colibri/log\n5\n")
    assert service.key.verify_time_ms(Cosigned(note)) > 0
    reasons = {json.loads(path.read_text())["reason"] for path in tmp_path.rglob("evidence/*/*/*")}
    assert reasons == {"forked", "inconsistent", "shorter"}


def test_a_new_origin_must_extend_the_history_and_replaces_the_old_one(service):
    next_key = LOG_KEY.with_name("colibri/log/2")
    assert service.add_checkpoint(make_request(0, "abc")).status == 200
    assert service.add_checkpoint(make_request(3, "abXd", next_key)).status == 404
    assert service.add_checkpoint(make_request(3, "abcd", next_key)).status == 200
    assert service.add_checkpoint(make_request(3, "abcX")).status == 404


def test_corrupt_state_is_never_replaced(service, tmp_path):
    (tmp_path / "state" / "state.json").write_text("{")
    with pytest.raises(colibri.StorageError, match="corrupt"):
        service.add_checkpoint(make_request(0, "abc"))
    with pytest.raises(colibri.StorageError, match="corrupt"):
        Witness(tmp_path / "state", [])


@contextmanager
def start_witness(directory, log_key):
    options = ["--state", directory, "--listen", "127.0.0.1:0", "--log", log_key, "--json"]
    command = [COLIBRI, "witness", "serve", *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            text = ""
            while not text.rstrip().endswith("}"):
                text += process.stdout.readline() or pytest.fail("The witness exited.")
            yield process, json.loads(text)
        finally:
            process.kill()


@pytest.mark.slow
def test_two_processes_cosign_one_history_across_kills(tmp_path):
    def post_request(url, body):
        try:
            return client.post(f"{url}/add-checkpoint", content=body)
        except httpx2.TransportError:
            return httpx2.Response(599)

    cosigned, keys, history, log_key = [], set(), "", str(LOG_KEY.verifier)
    with httpx2.Client(trust_env=False) as client, ThreadPoolExecutor(8) as pool:
        for _ in range(2):
            with (
                start_witness(tmp_path, log_key) as (process, first),
                start_witness(tmp_path, log_key) as (_, second),
            ):
                keys |= {first["verifier_key"], second["verifier_key"]}
                for index in range(10):
                    forks = [history + leaf for leaf in "abcdefgh"]
                    bodies = [make_request(len(history), fork) for fork in forks]
                    responses = pool.map(post_request, [first["url"], second["url"]] * 4, bodies)
                    if index == 7:
                        process.kill()
                    cosigned += [f for f, r in zip(forks, responses, strict=True) if r.is_success]
                    (history,) = [
                        fork
                        for fork in forks
                        if post_request(second["url"], make_request(len(fork), fork)).is_success
                    ]
                assert post_request(second["url"], bytes(70_000)).status_code in (413, 599)
    assert len(keys) == 1
    assert len(cosigned) >= 18
    assert all(history.startswith(fork) for fork in cosigned)


@pytest.mark.slow
def test_the_commands_and_a_server_work_together(tmp_path):
    def read_metrics():
        headers = {"Authorization": f"Bearer {token}"}
        return httpx2.get(url.replace("/mcp", "/metrics"), headers=headers, trust_env=False).text

    db, bundle = ["--db", tmp_path / "trail.db"], tmp_path / "bundle.jsonl"
    run_cli("record", "--task", "t1", "--type", "plan", "--agent", "a", "a plan", *db)
    token = run_cli("token", "create", "monitor", "--read-only", *db).stdout.strip()
    key = run_cli_json("checkpoint", *db)["verifier_key"]
    with start_witness(tmp_path / "state", key) as (process, address):
        trust = ["--witness", address["verifier_key"]]
        run_cli("witness", "add", address["url"], "--key", address["verifier_key"], *db)
        run_cli("verify", *trust, *db, expect=1)
        with serve_http(db[1]) as url:
            wait_until(lambda: '"} +Inf' not in read_metrics())
            assert "colibri_cosignature_age_seconds{" in read_metrics()
        assert "Its last signature covers" in run_cli("status", *db).stdout
        assert "specified signed events 0 to" in run_cli("verify", *trust, *db).stdout
        run_cli("report", "--task", "t1", "-o", tmp_path / "report.html", *trust, *db)
        assert "specified signed events 0 to" in (tmp_path / "report.html").read_text()
        run_cli("export", "-o", bundle, *db)
        assert "LOGGED AFTER" in run_cli("verify-bundle", bundle, "--key", key, *trust).stdout
        process.terminate()
        assert process.wait() == 0
    assert "request failed" in run_cli("witness", "sync", *db, expect=2).stdout

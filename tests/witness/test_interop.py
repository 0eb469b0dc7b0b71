"""Interoperability with aics-witness, an independent implementation that needs Python 3.12."""

import re
import shutil
import socket
import subprocess
from pathlib import Path

import pytest

import colibri
from tests.support.bundles import get_verifier_key, read_bundle_entries
from tests.support.postgres import find_free_port
from tests.support.stores import record_thought
from tests.support.waiting import wait_until

PROGRAM = shutil.which("aics-witness")
pytestmark = [
    pytest.mark.sqlite,
    pytest.mark.slow,
    pytest.mark.skipif(not PROGRAM, reason="needs aics-witness on PATH"),
]
VERIFY_SCRIPT = """
import base64, sys
from aics_tlog.cosign import verify_cosignature
name, key_id, public = sys.argv[1].split("+", 2)
origin, size, root, _, _, line = sys.argv[2].splitlines()
blob, public = base64.b64decode(line.split()[2]), base64.b64decode(public)[1:]
for size in int(size), int(size) + 1:
    print(verify_cosignature(blob[4:], name, public, origin, size, base64.b64decode(root)))
from aics_tlog.cosign import cosignature_key_id
print(cosignature_key_id(name, public) == blob[:4] == bytes.fromhex(key_id))
"""


async def test_it_verifies_our_cosignature(log, witness, tmp_path):
    await log.sync_witnesses()
    await log.export(file := tmp_path / "bundle.jsonl")
    note = read_bundle_entries(file)[1]["checkpoint"]
    command = [Path(PROGRAM).resolve().with_name("python"), "-c", VERIFY_SCRIPT, witness.key, note]
    assert subprocess.check_output(command, text=True).split() == ["True", "False", "True"]


async def test_it_cosigns_our_log_and_rejects_a_fork(log, tmp_path):
    def run_program(*arguments):
        return subprocess.check_output([PROGRAM, *arguments], cwd=tmp_path, text=True)

    def is_listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    key, port = await get_verifier_key(log), find_free_port()
    listen = ["--listen", f"127.0.0.1:{port}"]
    witness_key = re.search(r"w1\+\S+", run_program("init", "--name", "w1", *listen))[0]
    run_program("add-log", "--origin", key.partition("+")[0], "--vkey", key)
    await log.add_witness(f"http://127.0.0.1:{port}", key=witness_key)
    backup = await log.backup(tmp_path / "copy", with_key=True)
    with subprocess.Popen([PROGRAM, "serve", *listen], cwd=tmp_path) as process:
        try:
            wait_until(is_listening)
            for size in 2, 4:
                await record_thought(log)
                assert (await log.sync_witnesses()).witnesses[0].witnessed_size == size
            await log.export(file := tmp_path / "bundle.jsonl")
            report = await colibri.verify_bundle(file, key=key, witnesses=[witness_key])
            assert (report.valid, report.witnessed_size) == (True, 5)
            async with colibri.open_log(backup.path) as copy:
                for kind in "truncated", "forked":
                    for _ in range(3):
                        await record_thought(copy, "another history")
                    assert [f.kind for f in (await copy.sync_witnesses()).findings] == [kind]
        finally:
            process.kill()

"""An independent Go verifier accepts valid evidence and rejects modified evidence."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import msgspec
import pytest

from tests.support.bundles import record_work
from tests.support.stores import record_thought, require_program

GOPATH = Path("/usr/share/gocode")


@pytest.mark.slow
async def test_go_accepts_checkpoints_proofs_and_bundles(log, tmp_path, tmp_path_factory):
    require_program(
        shutil.which("go") and (GOPATH / "src/golang.org/x/mod/sumdb").is_dir(), "Go's sumdb"
    )
    valid_cases, heads, ids = [], [await log.checkpoint()], []
    for _ in range(17):
        ids.append((await record_thought(log)).id)
        valid_cases += [msgspec.to_builtins(await log.prove(id)) for id in ids]
        for old in heads:
            new = await log.checkpoint(old.size)
            proof = new.consistency_proof
            valid_cases.append(
                {"earlier": old.checkpoint, "checkpoint": new.checkpoint, "proof": proof}
            )
        heads.append(new)
    await record_work(log)
    valid_cases.append(msgspec.to_builtins((await log.merkle_attest("s1")).seal))
    invalid_cases = [
        case | {"proof": [*case["proof"][:i], "0" * 64, *case["proof"][i + 1 :]]}
        for case in valid_cases
        for i in range(len(case["proof"]))
    ]
    invalid_cases.append(
        valid_cases[0] | {"checkpoint": valid_cases[0]["checkpoint"].replace("\n2\n", "\n3\n")}
    )
    for scope in {}, {"tasks": ["t1"]}, {"sessions": ["s1"], "no_content": True}:
        await log.export(file := tmp_path / "bundle.jsonl", **scope)
        valid_cases.append({"bundle": (text := file.read_text("utf-8"))})
        invalid_cases += [
            {"bundle": text.replace("Read", "Edit")},
            {"bundle": text.partition("\n")[2]},
        ]

    cache = os.environ.get("GOCACHE") or str(tmp_path_factory.getbasetemp() / "go")
    results = subprocess.run(
        ["go", "run", Path(__file__).with_name("check.go")],
        input="\n".join(
            json.dumps(case | {"key": new.verifier_key}) for case in valid_cases + invalid_cases
        ),
        env=os.environ | {"GO111MODULE": "off", "GOPATH": str(GOPATH), "GOCACHE": cache},
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    ).stdout.splitlines()
    assert results[: len(valid_cases)] == ["ok"] * len(valid_cases)
    assert len(results) == len(valid_cases + invalid_cases)
    assert "ok" not in results[len(valid_cases) :]

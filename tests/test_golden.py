"""What a release stored opens, whole, in every later one. The files in golden/ never change."""

import json
import shutil

import pytest

import colibri
from colibri.core.entries import KINDS
from tests.support.processes import ROOT
from tests.support.stores import record_thought

ABSENT_KINDS = {
    "format-1": {"format", "unauthenticated", "token", "cosignature"},
    "format-2": {"format"},
    "format-2-migrated": set(),
}


@pytest.fixture(params=sorted((ROOT / "tests" / "golden").iterdir()), ids=lambda path: path.name)
def golden(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / request.param.name)


async def assert_complete(log, golden):
    expected = json.loads((golden / "expected.json").read_text("utf-8"))
    report = await log.verify(checkpoint=expected["checkpoint"], key=expected["verifier_key"])
    assert report.valid
    assert report.anchored_size == len(expected["events"])
    events = [event async for event in log.follow(live=False)]
    assert [[event.entry, event.content] for event in events] == expected["events"]
    return events


async def test_the_store_opens_verifies_and_accepts_appends(golden):
    async with colibri.open_log(golden / "trail.db") as log:
        events = await assert_complete(log, golden)
        assert {event.kind for event in events} == set(KINDS) - ABSENT_KINDS[golden.name]
        states = {event.content_state for event in events}
        assert states == {None, "plain", "compressed", "archived", "erased"}
        assert (await log.merkle_audit("s1")).integrity == "FULL"
        assert [hit.agent_id for hit in (await log.search("cafe")).records] == ["a2"]
        assert (await log.replay(check=True)).valid
        await log.acknowledge("the private key is not kept with it", new_key=True)
        await record_thought(log)
        assert (await log.verify()).valid


async def test_the_bundles_verify_and_the_full_bundle_is_restored(golden, tmp_path):
    key = json.loads((golden / "expected.json").read_text("utf-8"))["verifier_key"]
    for name in ("whole.jsonl", "task.jsonl"):
        assert (await colibri.verify_bundle(golden / name, key=key)).valid
    await colibri.import_bundle(golden / "whole.jsonl", tmp_path / "new.db", key=key)
    async with colibri.open_log(tmp_path / "new.db", read_only=True) as log:
        await assert_complete(log, golden)

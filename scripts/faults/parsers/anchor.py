"""The files of the anchor directory that format 2 adds."""

import shutil
from pathlib import Path

import colibri
from faults.mutations import Mutator
from faults.parsers.samples import Samples, register_parser
from tests.support.stores import insert_forged_event, make_store, record_thought

_FILE_NAMES = "commit-key", "incident", "unauthenticated", "locations"


async def _create_template(directory: Path) -> None:
    """Create a store with one acknowledged range, and an open incident about another."""
    await make_store(db := directory / "trail.db", 2)
    for is_acknowledged in True, False:
        insert_forged_event(db, kind="release", task_id="t1")
        async with colibri.open_log(db) as log:
            await record_thought(log)
            if is_acknowledged:
                await log.acknowledge("investigated")


@register_parser(2)
async def fuzz_anchor_files(fixtures: Samples, mutator: Mutator) -> str:
    """Check that no changed file clears an incident, or prevents its acknowledgement."""
    if not (template := fixtures.directory / "incident").exists():
        await _create_template(template)
    directory = shutil.copytree(template, fixtures.make_empty_directory(), dirs_exist_ok=True)
    path = directory / "trail.db.anchor" / mutator.rng.choice(_FILE_NAMES)
    path.write_bytes(mutator.mutate_bytes(path.read_bytes()))
    try:
        async with colibri.open_log(directory / "trail.db") as log:
            await record_thought(log)
            assert not await log.verify(), "an incident was cleared"
            await log.acknowledge("investigated")
            report = await log.verify()
    except colibri.ColibriError as error:
        raise AssertionError(f"a changed {path.name} stopped the store") from error
    assert report.valid, report.findings
    assert sum(notice.kind == "unauthenticated" for notice in report.notices) == 2
    return "changed no result"

"""Erasure on a small file system."""

import random
import shutil
import subprocess

import pytest

import colibri
from tests.support.retention import find_byte_matches
from tests.support.stores import execute_tampering, record_thought

DISK_BYTES = 64 << 20


@pytest.fixture
def small_disk(tmp_path):
    directory = tmp_path / "disk"
    directory.mkdir()
    command = ["mount", "-t", "tmpfs", "-o", f"size={DISK_BYTES}", "tmpfs", directory]
    if not shutil.which("mount") or subprocess.run(command, capture_output=True).returncode:
        pytest.skip("mounting a tmpfs requires root on Linux")
    yield directory
    subprocess.run(["umount", directory], check=True)


async def fill_store(db, fraction):
    """Fill `fraction` of the disk, and return the id of the only record with a secret."""
    rng = random.Random(0)
    async with colibri.open_log(db) as log:
        secret = await record_thought(log, "zq1secret")
        while await log.runtime.run_in_snapshot(lambda r: r.conn.get_size_bytes()) < (
            fraction * DISK_BYTES
        ):
            await log.record_thoughts(
                colibri.NewThought("plan", "t1", "a1", rng.randbytes(200_000).hex())
                for _ in range(4)
            )
    return secret.id


@pytest.mark.slow
async def test_erasure_succeeds_on_a_mostly_full_disk(small_disk):
    id = await fill_store(db := small_disk / "trail.db", 0.62)
    async with colibri.open_log(db) as log:
        await log.erase(id, reason="asked")
        await record_thought(log)
        assert (await log.verify()).valid
    assert not find_byte_matches(db, "zq1secret")


@pytest.mark.slow
async def test_erasure_without_space_for_a_required_rewrite_changes_nothing(small_disk):
    id = await fill_store(db := small_disk / "trail.db", 0.62)
    execute_tampering(db, "DELETE FROM purges")  # as after `retain` in format 1
    async with colibri.open_log(db) as log:
        size = await log.size()
        with pytest.raises(colibri.StorageError, match="Nothing was erased"):
            await log.erase(id, reason="asked")
        assert await log.size() == size
        assert (await log.get_record(id)).content == "zq1secret"
        await record_thought(log)
        assert (await log.verify()).valid


@pytest.mark.slow
async def test_erasure_frees_space_that_is_too_small_for_a_copy(small_disk):
    await fill_store(db := small_disk / "trail.db", 0.62)
    async with colibri.open_log(db) as log:
        ids = [await log.resolve_id(f"#{seq}") for seq in range(2, 50)]
        await log.erase(ids, reason="asked")
        assert (await log.verify()).valid
    assert db.stat().st_size < 0.52 * DISK_BYTES

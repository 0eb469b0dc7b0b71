import io
import os
import random
import shutil
import subprocess
import tarfile

import pyrage
import pytest

import colibri
from colibri.bundles.encryption import open_encrypting_writer
from colibri.store.location import locate_store
from tests.support.bundles import get_verifier_key, read_contents
from tests.support.processes import run_cli, run_cli_json
from tests.support.stores import append_thoughts, record_thought, require_program, verify_store

MARKER = "the merger closes on Friday"


@pytest.fixture
def identity(tmp_path):
    path = tmp_path / "identity.txt"
    path.write_text(f"# created for a test\n{pyrage.x25519.Identity.generate()}\n")
    return path


@pytest.fixture
def recipient(identity):
    return str(pyrage.x25519.Identity.from_str(identity.read_text().split()[-1]).to_public())


@pytest.fixture
async def backup(db, tmp_path, recipient):
    async with colibri.open_log(db, bounds=colibri.ZoneBounds(hot=2, warm=6)) as log:
        await append_thoughts(log, 12)
        await log.retain()
        await record_thought(log, MARKER)
        return await log.backup(tmp_path / "monday", with_key=True, encrypt_to=[recipient])


def encrypt_archive(path, recipient, members):
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w") as archive:
        for name, kind in members:
            member = tarfile.TarInfo(name)
            member.type, member.linkname = kind, "elsewhere"
            archive.addfile(member)
    path.write_bytes(pyrage.encrypt(data.getvalue(), [pyrage.x25519.Recipient.from_str(recipient)]))


async def test_encrypted_backup_restores_whole_and_leaves_no_plaintext(
    backup, db, tmp_path, identity
):
    (file,) = (tmp_path / "monday").iterdir()
    assert str(file) == backup.path
    assert MARKER.encode() not in file.read_bytes()
    assert not locate_store(db).spool_dir.with_suffix(".staging").exists()
    restored = await colibri.restore_backup(
        file, tmp_path / "restored", identity=identity, key=backup.verifier_key
    )
    assert await read_contents(restored.path) == await read_contents(db)
    async with colibri.open_log(restored.path) as log:
        await record_thought(log)
    assert (await verify_store(restored.path, key=backup.verifier_key)).valid
    with pytest.raises(colibri.Conflict, match="exists"):
        await colibri.restore_backup(file, tmp_path / "restored", identity=identity)


@pytest.mark.sqlite
async def test_encrypted_backup_never_overwrites(backup, db, tmp_path, recipient):
    async with colibri.open_log(db, read_only=True) as log:
        with pytest.raises(colibri.Conflict, match="exists"):
            await log.backup(tmp_path / "monday", encrypt_to=[recipient])


@pytest.mark.sqlite
async def test_modified_or_truncated_backup_restores_nothing(backup, tmp_path, identity):
    data, generator = (tmp_path / "monday" / "trail.db.tar.age").read_bytes(), random.Random(1)
    offsets = [len(data) - 1, *generator.sample(range(300, len(data)), 4)]
    variants = [data[:offset] for offset in offsets]
    variants += [data[:i] + bytes([data[i] ^ 1]) + data[i + 1 :] for i in offsets]
    for variant in variants:
        (file := tmp_path / "variant.age").write_bytes(variant)
        with pytest.raises(colibri.InvalidParams, match="truncated or was modified"):
            await colibri.restore_backup(file, tmp_path / "restored", identity=identity)
        assert not list(tmp_path.glob("restored/*"))


@pytest.mark.sqlite
async def test_backup_of_another_log_is_not_restored(backup, tmp_path, identity):
    async with colibri.open_log(tmp_path / "other.db") as log:
        other_key = await get_verifier_key(log)
    with pytest.raises(colibri.NotVerified):
        await colibri.restore_backup(
            backup.path, tmp_path / "restored", identity=identity, key=other_key
        )
    assert not list(tmp_path.glob("restored/*"))


@pytest.mark.parametrize(
    "members",
    [
        [],
        [("../trail.db", tarfile.REGTYPE)],
        [("trail.db", tarfile.SYMTYPE)],
        [("trail.db", tarfile.REGTYPE), ("trail.db.anchor/../../../escaped", tarfile.REGTYPE)],
        [("trail.db", tarfile.REGTYPE), ("unrelated", tarfile.REGTYPE)],
    ],
)
async def test_foreign_archive_is_rejected(tmp_path, identity, recipient, members):
    encrypt_archive(file := tmp_path / "foreign.age", recipient, members)
    with pytest.raises(colibri.InvalidParams, match="not a Colibri backup"):
        await colibri.restore_backup(file, tmp_path / "restored", identity=identity)
    assert {path for path in tmp_path.rglob("*") if path.is_file()} == {file, identity}


async def test_encrypted_bundle_verifies_and_imports(log, db, tmp_path, identity, recipient):
    await record_thought(log, MARKER)
    exported = await log.export(file := tmp_path / "all.jsonl.age", encrypt_to=[recipient])
    assert MARKER.encode() not in file.read_bytes()
    assert exported.size_in_bytes == file.stat().st_size
    key = exported.verifier_key
    with pytest.raises(colibri.InvalidParams, match="is encrypted"):
        await colibri.verify_bundle(file, key=key)
    (other_identity := tmp_path / "other.txt").write_text(str(pyrage.x25519.Identity.generate()))
    with pytest.raises(colibri.InvalidParams, match="another identity"):
        await colibri.verify_bundle(file, key=key, identity=other_identity)
    identity.write_text(identity.read_text() + "\n", encoding="utf-8-sig", newline="\r\n")
    assert (await colibri.verify_bundle(file, key=key, identity=identity)).valid
    await colibri.import_bundle(file, tmp_path / "new.db", key=key, identity=identity)
    assert await read_contents(tmp_path / "new.db") == await read_contents(db)


@pytest.mark.sqlite
async def test_secret_key_as_recipient_is_not_repeated(log, tmp_path, identity):
    secret = identity.read_text().split()[-1]
    with pytest.raises(colibri.InvalidParams, match="not a public key") as error:
        await log.export(tmp_path / "all.age", encrypt_to=[secret])
    assert secret not in str(error.value)
    assert not (tmp_path / "all.age").exists()


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
@pytest.mark.parametrize("size_bytes", [1, 1 << 20])
def test_full_disk_fails_encryption(size_bytes):
    recipients = [pyrage.x25519.Identity.generate().to_public()]
    with (
        open("/dev/full", "wb", buffering=0) as file,
        pytest.raises(OSError, match="No space left"),
        open_encrypting_writer(file, recipients) as stream,
    ):
        stream.write(bytes(size_bytes))


@pytest.mark.slow
def test_age_program_decrypts_backup_and_bundle(sqlite_db, tmp_path, identity, recipient):
    age, store = require_program(shutil.which("age"), "age"), ("--db", sqlite_db)
    run_cli("record", MARKER, "--task", "t1", "--type", "plan", "--agent", "a1", *store)
    backup = run_cli_json("backup", tmp_path / "monday", "--encrypt-to", recipient, *store)
    data = subprocess.check_output([age, "--decrypt", "-i", identity, backup["path"]])
    (output_directory := tmp_path / "extracted").mkdir()
    subprocess.run(["tar", "-x", "-C", output_directory], input=data, check=True)
    assert run_cli_json("verify", "--db", output_directory / "trail.db")["record_count"] == 1
    checked = run_cli_json("restore", backup["path"], "--check", "--identity", identity)
    assert (checked["path"], checked["verification"]["record_count"]) == (None, 1)

    run_cli("export", "-o", bundle := tmp_path / "all.age", "--encrypt-to", recipient, *store)
    assert MARKER.encode() in subprocess.check_output([age, "--decrypt", "-i", identity, bundle])
    run_cli("verify-bundle", bundle, "--key", backup["verifier_key"], "--identity", identity)
    message = run_cli("import", bundle, "--db", tmp_path / "new.db", expect=2).stderr
    assert "is encrypted" in message

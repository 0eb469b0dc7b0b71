"""The `backup` and `restore` commands."""

from typing import Any

import click

from colibri.cli.app import define_command
from colibri.cli.bundles import report_verification_failure
from colibri.cli.findings import print_notices
from colibri.cli.options import (
    UNCHECKED_PATH,
    add_store_options,
    checkpoint_option,
    identity_option,
    json_option,
    key_option,
    recipients_option,
    run_coroutine,
    run_log_job,
)
from colibri.cli.output import print_fields, print_json, run_with_progress
from colibri.cli.terminal import print_line
from colibri.core.formatting import format_count


@define_command(
    "backup",
    "colibri backup backups/monday",
    'colibri backup /mnt/safe/trail --with-key --encrypt-to "$RECIPIENT"',
)
@click.argument("directory", metavar="DIR", type=UNCHECKED_PATH)
@click.option("--with-key", is_flag=True, help="Also copy the private signing key.")
@recipients_option
@add_store_options
def create_backup(
    directory: str, with_key: bool, encrypt_to: tuple[str, ...], db: str | None, as_json: bool
) -> None:
    """Copy a live store into DIR, with its checkpoint and archives, and verify the copy.

    It overwrites nothing. To restore, copy the contents of DIR to the store's directory, or
    for an encrypted backup, run `colibri restore`.
    """
    from colibri.api.results import Backup

    with report_verification_failure(as_json):
        result = run_log_job(
            db,
            lambda log: log.backup_stream(directory, with_key=with_key, encrypt_to=encrypt_to),
            "Backing up",
            Backup,
            "sign",
            quiet=as_json,
        )
    if as_json:
        print_json(result)
        return
    print_line(f"Backed up and verified {format_count(result.event_count, 'event')}.", "success")
    print_fields(
        {
            "encrypted file" if encrypt_to else "store": result.path,
            "archives": result.archive_count or None,
            "private key": "included: restrict access to this copy" if with_key else "not included",
        }
    )


@define_command(
    "restore",
    'colibri restore trail.db.tar.age restored --identity key.txt --key "$KEY"',
    "colibri restore monday/trail.db.tar.age --check --identity key.txt",
)
@click.argument("file", type=UNCHECKED_PATH)
@click.argument("directory", metavar="[DIR]", required=False, type=UNCHECKED_PATH)
@click.option("--check", "is_check", is_flag=True, help="Verify the backup, and keep nothing.")
@identity_option
@key_option
@checkpoint_option
@json_option
def restore_backup(
    file: str, directory: str | None, is_check: bool, as_json: bool, **options: Any
) -> None:
    """Decrypt the backup FILE into DIR, and verify it.

    It overwrites nothing. If verification fails, nothing is kept and the exit status is 1.
    """
    from colibri.api.evidence import restore_backup_stream
    from colibri.api.results import Restored

    if is_check == (directory is not None):
        raise click.UsageError("Specify either DIR or --check.")
    if options["identity"] is None:
        raise click.UsageError("Specify --identity, the key file of one of the recipients.")
    with report_verification_failure(as_json):
        job = restore_backup_stream(file, directory, **options)
        result = run_coroutine(run_with_progress(job, "Restoring", Restored, quiet=as_json))
    if as_json:
        print_json(result)
        return
    report, verb = result.verification, "Decrypted" if is_check else "Restored"
    print_line(f"{verb} and verified {format_count(report.event_count, 'event')}.", "success")
    print_fields({"store": result.path, "key": report.verifier_key})
    print_notices(report.notices)

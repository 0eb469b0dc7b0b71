"""Integrity commands: `verify`, `replay`, `seal`, `checkpoint`, `prove` and `acknowledge`."""

import sys
from typing import TYPE_CHECKING, Any

import click

from colibri.cli.app import define_command
from colibri.cli.findings import exit_if_invalid, print_findings, print_notices, print_report
from colibri.cli.options import (
    SESSION_ID,
    UNCHECKED_PATH,
    add_store_options,
    add_verification_options,
    checkpoint_option,
    run_coroutine,
    run_log_job,
    run_with_log,
    warn_about_spool,
)
from colibri.cli.output import print_json, run_with_progress
from colibri.cli.terminal import escape_control_chars, print_line, print_wrapped
from colibri.core.errors import NotFound
from colibri.core.formatting import format_count

if TYPE_CHECKING:
    from collections.abc import AsyncGenerator

    from colibri.api.log import Log
    from colibri.api.results import Finalized, Proof


@define_command(
    "verify",
    "colibri verify",
    "colibri verify --task fix-login --json",
    'colibri verify --checkpoint saved.txt --key "$KEY"',
)
@click.option("--task", "task_id", metavar="ID", help="Only this task's thoughts and actions.")
@add_verification_options
@add_store_options
def verify_log(task_id: str | None, db: str | None, as_json: bool, **trust_options: Any) -> None:
    """Check that no record was changed, removed or reordered.

    It is read-only, and writers can continue while it runs. The exit status is 0 if the log is
    valid, 1 if it is not, and 2 if it could not be checked or has no such task.
    """
    import logging

    from colibri.api.forwarding import find_server_url
    from colibri.api.verification import verify_store_stream
    from colibri.core.findings import Report, format_unknown_task

    logging.getLogger("colibri.query").setLevel("CRITICAL")  # the report has the findings

    def start_job(log: "Log") -> "AsyncGenerator[object, None]":
        return log.verify_stream(task_id, **trust_options)

    if find_server_url(db):
        report = run_log_job(db, start_job, "Verifying", Report, "read", quiet=as_json)
    else:
        job = verify_store_stream(db, task_id, **trust_options)
        report = run_coroutine(run_with_progress(job, "Verifying", Report, quiet=as_json))
        warn_about_spool(db)
    if task_id is not None and report.message == format_unknown_task(task_id):
        raise NotFound(f"{report.message} `colibri tasks` lists the tasks.")
    with exit_if_invalid(report.valid):
        print_json(report) if as_json else print_report(report)


@define_command("replay", "colibri replay", "colibri replay --check")
@click.option("--check", is_flag=True, help="Only compare; exit with 1 if they differ.")
@add_store_options
def replay_projections(check: bool, db: str | None, as_json: bool) -> None:
    """Rebuild the projections (chain heads, zones, sessions, search) from the log.

    The log itself is not changed. Writers can continue while it runs, and an interrupted replay
    keeps the old projections.
    """
    from colibri.api.results import ReplayReport

    report = run_log_job(
        db,
        lambda log: log.replay_stream(check=check),
        "Comparing" if check else "Replaying",
        ReplayReport,
        "read" if check else "write",
        quiet=as_json,
    )
    events = format_count(report.event_count, "event")
    with exit_if_invalid(report.valid):
        if as_json:
            print_json(report)
        elif not report.valid:
            print_wrapped(f"INVALID: the projections differ from the log's {events}.", "error")
            print_findings(report.findings)
        elif check:
            print_wrapped(f"The projections match the log's {events}.", "success")
        else:
            print_wrapped(f"Rebuilt the projections from {events}.", "success")


@define_command("seal", "colibri seal release-7", "colibri seal --idle 12h")
@click.argument("session", type=SESSION_ID, required=False)
@click.option("--idle", metavar="AGE", help="Seal every session with no member newer than this.")
@add_store_options
def seal_sessions(session: str | None, idle: str | None, db: str | None, as_json: bool) -> None:
    """Close a session under one Merkle root. It then accepts no more members.

    Sealing a sealed session prints the same seal.
    """
    if (session is None) == (idle is None):
        raise click.UsageError("Specify either SESSION or --idle AGE")

    async def append_seals(log: "Log") -> "list[Finalized]":
        if idle is not None:
            return await log.seal_idle(idle)
        return [await log.merkle_finalize(session or "")]

    seals = run_with_log(db, append_seals, "write")
    if as_json:
        print_json(seals[0] if idle is None else {"sealed": seals})
        return
    for seal in seals:
        members = format_count(seal.action_count, "member")
        print_line(f"Sealed {seal.session_id} with {members}.", "success")
        print_line(f"  Root {seal.root_hash}")
    if not seals:
        print_line(f"No open session has been idle for {idle}.")


@define_command(
    "checkpoint", "colibri checkpoint -o saved.txt", "colibri checkpoint --since-size 120 --json"
)
@click.option(
    "--since-size",
    type=int,
    metavar="N",
    help="Also prove that the log extends its first N events.",
)
@click.option(
    "-o", "--output", type=UNCHECKED_PATH, metavar="FILE", help="Save it in this file, as UTF-8."
)
@add_store_options
def print_checkpoint(
    since_size: int | None, output: str | None, db: str | None, as_json: bool
) -> None:
    """Print a signed checkpoint of the log.

    Save it and the verifier key where the store's writers cannot modify them: with both,
    `colibri verify --checkpoint FILE --key VKEY` detects even a rewritten history. Only the signed
    note goes to standard output, unless --json is set.
    """
    from colibri.api.stores import save_checkpoint_file

    result = run_with_log(db, lambda log: log.checkpoint(since_size), "sign")
    if output == "-":
        output = None
    if output is not None:
        save_checkpoint_file(db, output, result.checkpoint.encode())
    if as_json:
        print_json(result)
        return
    if output is None:
        _print_note(result.checkpoint)
    print_line("\nVerifier key:", "dim", err=True, multiline=True)
    print_line(result.verifier_key, err=True)
    if result.consistency_proof is not None:
        print_line(f"\nConsistency proof from size {since_size}:", "dim", err=True, multiline=True)
        print_line("\n".join(result.consistency_proof) or "(empty)", err=True, multiline=True)


@define_command("prove", "colibri prove 42", "colibri prove 42 --json > proof.json")
@click.argument("id")
@add_store_options
def prove_record(id: str, db: str | None, as_json: bool) -> None:
    """Prove that a record's entry is in the log, under a signed checkpoint.

    ID is the record's id, a unique prefix of it, or its seq. The proof contains the content's
    hash, not the content. `colibri verify-bundle` verifies the --json output without a store.
    """

    async def build_proof(log: "Log") -> "Proof":
        return await log.prove(await log.resolve_id(id))

    proof = run_with_log(db, build_proof, "sign")
    if as_json:
        print_json(proof)
        return
    for title, text in (
        (f"Entry at index {proof.index}:", proof.entry),
        ("Inclusion proof, from leaf to root:", "\n".join(proof.proof)),
        ("Verifier key:", proof.verifier_key),
    ):
        print_line(title, "dim")
        print_line(f"{text}\n", multiline=True)
    print_line("Checkpoint:", "dim")
    _print_note(proof.checkpoint)


def _print_note(note: str) -> None:
    """Print a signed note as UTF-8 with LF line endings, regardless of locale and platform."""
    sys.stdout.buffer.write(escape_control_chars(note, multiline=True).encode())
    sys.stdout.buffer.flush()


@define_command(
    "acknowledge",
    'colibri acknowledge --reason "Restored the backup of 17 April"',
    'colibri acknowledge --reason "The key leaked" --new-key',
)
@click.option("--reason", required=True, metavar="TEXT", help="The cause, stored in the log.")
@click.option("--new-key", is_flag=True, help="Rotate to a new signing key.")
@checkpoint_option
@add_store_options
def acknowledge_loss(
    reason: str, new_key: bool, checkpoint: str | None, db: str | None, as_json: bool
) -> None:
    """Log an incident, a lost anchor or a new key, so that signing resumes.

    Every later report and bundle lists it. Run `colibri verify` first, to see what was lost.
    """
    result = run_with_log(
        db, lambda log: log.acknowledge(reason, new_key=new_key, checkpoint=checkpoint), "sign"
    )
    if as_json:
        print_json(result)
        return
    events = format_count(result.size, "event")
    print_wrapped(f"Logged. A signed checkpoint now covers {events}.", "success")
    print_notices(result.logged)
    if result.set_aside:
        print_line()
        print_wrapped(
            "Content of the lost events is quarantined in these files; inspect them, then move or "
            "delete them:"
        )
        for path in result.set_aside:
            print_line(f"  {path}")

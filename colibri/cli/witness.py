"""The `witness` commands."""

import sys
from typing import TYPE_CHECKING, Any

import click

from colibri.cli.app import Command
from colibri.cli.findings import exit_if_invalid, print_findings, print_witnesses
from colibri.cli.options import (
    TSA_ROOT_FILE,
    UNCHECKED_PATH,
    add_store_options,
    json_option,
    run_coroutine,
    run_with_log,
)
from colibri.cli.output import print_json
from colibri.cli.terminal import print_line, print_wrapped

if TYPE_CHECKING:
    from colibri.api.log import Log
    from colibri.api.results import WitnessSync


@click.group("witness")
def manage_witnesses() -> None:
    """Have witnesses and timestamp authorities sign the log's checkpoints, or run a witness.

    They receive only the log's name, size and hashes. None is contacted unless it was added.
    """


@manage_witnesses.command(
    "add",
    cls=Command,
    examples=[
        'colibri witness add https://witness.example.com --key "$WITNESS_KEY"',
        "colibri witness add https://tsa.example.com/tsr --tsa-root root.pem",
    ],
)
@click.argument("url")
@click.option("--key", metavar="VKEY", help="The verifier key of a C2SP witness.")
@click.option("--tsa-root", **TSA_ROOT_FILE, help="The root certificate of an RFC 3161 authority.")
@click.option(
    "--every",
    metavar="AGE",
    help="How often a server submits new events. Default: 1m, or 10m for an authority.",
)
@add_store_options
def add_witness(url: str, db: str | None, as_json: bool, **options: Any) -> None:
    """Add the witness or timestamp authority at URL, or change its URL or interval."""
    if (options["key"] is None) == (options["tsa_root"] is None):
        raise click.UsageError("Specify either --key VKEY or --tsa-root PEM")
    status = run_with_log(db, lambda log: log.add_witness(url, **options), "write")
    if as_json:
        print_json(status)
        return
    print_line(f"Added the {status.description}.", "success")
    print_wrapped("A running server now submits to it; `colibri witness sync` does so at once.")


@manage_witnesses.command("list", cls=Command, examples=["colibri witness list"])
@add_store_options
def list_witnesses(db: str | None, as_json: bool) -> None:
    """List the witnesses and authorities, with the last signature of each."""
    statuses = run_with_log(db, lambda log: log.list_witnesses())
    if as_json:
        print_json({"witnesses": statuses})
    elif statuses:
        print_witnesses(statuses)
    else:
        print_wrapped("No witnesses; `colibri witness add URL --key VKEY` adds one.")


@manage_witnesses.command(
    "remove", cls=Command, examples=["colibri witness remove https://witness.example.com"]
)
@click.argument("selector")
@add_store_options
def remove_witness(selector: str, db: str | None, as_json: bool) -> None:
    """Stop submitting to SELECTOR: a URL, an id or a key. Its signatures stay in the log."""
    status = run_with_log(db, lambda log: log.remove_witness(selector), "write")
    print_json(status) if as_json else print_line(f"Removed the {status.description}.")


@manage_witnesses.command("sync", cls=Command, examples=["colibri witness sync"])
@add_store_options
def sync_witnesses(db: str | None, as_json: bool) -> None:
    """Submit a checkpoint to every witness and authority now, and log their signatures.

    The exit status is 1 if a witness has seen a longer or another history, and 2 if a submission
    failed for another reason.
    """
    import logging

    async def run_sync(log: "Log") -> "WitnessSync":
        logging.getLogger("colibri.witness").setLevel("CRITICAL")  # the result has each error
        return await log.sync_witnesses()

    result = run_with_log(db, run_sync, "write")
    with exit_if_invalid(result.valid):
        if as_json:
            print_json(result)
        else:
            print_witnesses(result.witnesses, with_errors=result.valid)
            print_findings(result.findings)
    if result.failed_count:
        raise click.exceptions.Exit(2)


@manage_witnesses.command(
    "serve",
    cls=Command,
    examples=['colibri witness serve --state witness --listen 127.0.0.1:8760 --log "$KEY"'],
)
@click.option(
    "--state",
    required=True,
    type=UNCHECKED_PATH,
    metavar="DIR",
    help="The directory of the witness's key, state and evidence. It is created if absent.",
)
@click.option("--listen", required=True, metavar="HOST:PORT", help="The address to serve HTTP on.")
@click.option(
    "--log",
    "log_keys",
    required=True,
    multiple=True,
    metavar="VKEY",
    help="The verifier key of a log to cosign. May be repeated.",
)
@click.option("--name", metavar="NAME", help="The name in a new witness's key. Default: random.")
@json_option
def run_witness(
    state: str, listen: str, log_keys: tuple[str, ...], name: str | None, as_json: bool
) -> None:
    """Run a witness, on a machine that the log's owner does not control.

    It prints its verifier key, and cosigns a checkpoint only if that extends the last one. It
    saves any other in DIR/evidence.
    """
    from colibri.api.witness_service import Witness
    from colibri.server.witness import serve_witness

    witness = Witness(state, log_keys, name)

    def print_address(url: str) -> None:
        if as_json:
            print_json({"verifier_key": str(witness.key), "url": url})
        else:
            print_line(str(witness.key))
        sys.stdout.flush()
        print_line(f"Witnessing at {url}", err=True)

    run_coroutine(serve_witness(witness, listen, print_address))

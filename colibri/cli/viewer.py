"""Viewer commands: `view` and `report`."""

import signal
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from colibri.cli.app import define_command
from colibri.cli.findings import exit_if_invalid, print_findings, print_notices
from colibri.cli.options import (
    SESSION_ID,
    UNCHECKED_PATH,
    add_store_options,
    add_verification_options,
    db_option,
    identity_option,
    run_coroutine,
    run_with_log,
)
from colibri.cli.output import print_json, show_progress
from colibri.cli.terminal import print_line
from colibri.core.formatting import format_count

if TYPE_CHECKING:
    from colibri.core.findings import Finding


@define_command(
    "view",
    "colibri view --open",
    "colibri view --port 8600",
    'colibri view fix-login.jsonl --key "$KEY"',
)
@click.argument("bundle", required=False, type=UNCHECKED_PATH)
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=0,
    metavar="PORT",
    help="Default: any free port.",
)
@click.option("--open", "browser", is_flag=True, help="Open the URL in your browser.")
@identity_option
@add_verification_options
@db_option
def run_viewer(bundle: str | None, db: str | None, **options: Any) -> None:
    """Browse the log, or a bundle, in a web browser.

    It serves read-only pages on the loopback interface until Ctrl-C. The printed URL contains a
    random token, which grants read access to the whole store.

    BUNDLE is verified against --key first, and needs no store. If it is invalid, the pages show
    only the findings, and the exit status is 1.
    """
    from colibri.viewer.server import serve_viewer

    if bundle is None:
        if options.pop("identity") is not None:
            raise click.UsageError("--identity requires BUNDLE")
        with suppress(KeyboardInterrupt):
            run_coroutine(serve_viewer(db, announce=_print_url, **options))
        return
    if click.get_current_context().get_parameter_source("db") is ParameterSource.COMMANDLINE:
        raise click.UsageError("Specify either BUNDLE or --db")
    del options["allow_offline_archives"]  # a bundle has no archives
    for name in ("SIGTERM", "SIGHUP"):  # so that the temporary directory is removed
        if (number := getattr(signal, name, None)) and signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda *_: signal.raise_signal(signal.SIGINT))
    findings: list[Finding] = []
    with suppress(KeyboardInterrupt):
        run_coroutine(_serve_bundle(bundle, findings, **options))
    if findings:
        raise click.exceptions.Exit(1)


async def _serve_bundle(
    path: str, findings: list["Finding"], *, port: int, browser: bool, **trust_options: Any
) -> None:
    """Serve the bundle at `path`. If it is invalid, first add its findings to `findings`."""
    from colibri.api.bundle_browsing import BundleBrowser, open_bundle
    from colibri.viewer.server import serve_browser, serve_invalid_bundle

    async with AsyncExitStack() as stack:
        with show_progress("Verifying", quiet=False) as update:
            result = await stack.enter_async_context(
                open_bundle(path, on_progress=update, **trust_options)
            )
        if isinstance(result, BundleBrowser):
            await serve_browser(result, announce=_print_url, port=port, browser=browser)
            return
        findings += result.findings
        print_line(f"Invalid bundle: {findings[0].message}", "error", err=True)
        await serve_invalid_bundle(path, result, announce=_print_url, port=port, browser=browser)


def _print_url(url: str) -> None:
    click.echo(url)
    print_line("Open this URL in a browser. Ctrl-C stops the viewer.", "dim", err=True)


@define_command(
    "report",
    "colibri report --task fix-double-charge -o task.html",
    "colibri report --session checkout-incident -o session.html",
)
@click.option("--task", metavar="ID", help="The task to report on.")
@click.option("--session", type=SESSION_ID, metavar="ID", help="The session to report on.")
@click.option(
    "-o",
    "--output",
    required=True,
    type=click.Path(dir_okay=False, readable=False, path_type=Path),
    help="The HTML file to write.",
)
@add_verification_options
@add_store_options
def create_report(
    task: str | None,
    session: str | None,
    output: Path,
    db: str | None,
    as_json: bool,
    **trust_options: Any,
) -> None:
    """Write a task or a session as one printable HTML file.

    It contains every record in full, the result of a new verification, the checkpoint, and the
    command that verifies the matching bundle. If verification fails, the file shows the findings,
    and the exit status is 1.
    """
    from colibri.viewer.report import write_report

    if (task is None) == (session is None):
        raise click.UsageError("Specify either --task or --session")
    kind, id = ("session", session) if session is not None else ("task", task or "")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so the temporary file is removed
    with show_progress("Reporting", quiet=as_json) as update:
        result = run_with_log(
            db,
            lambda log: write_report(log, kind, id, output, on_progress=update, **trust_options),
            "drain",
        )
    with exit_if_invalid(result.valid):
        if as_json:
            print_json(
                {
                    "path": str(output),
                    "valid": result.valid,
                    "record_count": result.record_count,
                    "finding_count": result.finding_count,
                    "findings": result.findings,
                }
            )
            return
        print_line(f"Wrote {output}: {format_count(result.record_count, 'record')}.")
        if not result.valid:
            print_line("Verification failed; the report includes the findings.", "error")
            print_findings(result.findings, result.finding_count)
        print_notices(result.notices)

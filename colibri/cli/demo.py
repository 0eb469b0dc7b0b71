"""The `demo` command. Its agents and their text are fictional; its commands are real."""

import os
import signal
import sys
from collections.abc import Callable
from contextlib import ExitStack, chdir, suppress
from functools import partial
from pathlib import Path

import click

from colibri.cli.app import define_command
from colibri.cli.findings import exit_if_invalid
from colibri.cli.options import run_coroutine
from colibri.cli.terminal import print_line, print_wrapped
from colibri.core.errors import InvalidParams

_QUESTIONS = {
    "What happened?": "summary --project . --since 1d",
    "Why is this line here?": "why upload.py:2",
    "What did it cost?": "usage --by model",
    "Did it try anything dangerous?": "log --flagged",
    "Is this the record as it was written?": "verify",
}
_FORGED_CONTENT = '{"input":{"command":"git status"}}'


@define_command("demo", "colibri demo", "colibri demo --view", "colibri demo --keep demo-trail")
@click.option("--view", is_flag=True, help="Then open the log in the viewer, until Ctrl-C.")
@click.option(
    "--keep",
    type=click.Path(file_okay=False, path_type=Path),
    metavar="DIR",
    help="Keep the stores in this new directory, for use with other commands.",
)
def run_demo(view: bool, keep: Path | None) -> None:
    """Ask what sample agents did, why, and at what cost; then detect tampering.

    It uses a temporary store and does not access yours.
    """
    from tempfile import TemporaryDirectory

    for name in [name for name in os.environ if name.startswith("COLIBRI_")]:
        if name != "COLIBRI_TRACEBACK":
            del os.environ[name]  # COLIBRI_ANCHOR_DIR would select the user's own anchor
    if keep and keep.exists() and any(keep.iterdir()):
        raise InvalidParams(f"--keep directory {keep} is not empty; specify a new directory.")
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    with ExitStack() as stack:
        directory = keep or Path(stack.enter_context(TemporaryDirectory(prefix="colibri-demo-")))
        db, project = directory.resolve() / "store" / "trail.db", directory.resolve() / "shop"
        flagged_seq = run_coroutine(_record_samples(db, project))
        stack.enter_context(chdir(project))
        succeeded = _run_scenario(db, flagged_seq)
        with exit_if_invalid(succeeded):
            print_line()
            if not succeeded:
                print_wrapped("A result above is wrong: a bug in Colibri.", "error")
            elif keep:
                print_line(f"Try: colibri log --db {db}")
            elif not view:
                print_wrapped(
                    "Next: `colibri demo --view` shows this log in a browser, and "
                    "`colibri install` records your own agent."
                )
        if view:
            from colibri.viewer.server import serve_viewer

            with suppress(KeyboardInterrupt):
                run_coroutine(serve_viewer(db, announce=_print_viewer_url, browser=True))


def _print_viewer_url(url: str) -> None:
    print_line("The viewer runs until Ctrl-C, at:")
    print_line(url, "bold")


async def _record_samples(db: Path, project: Path) -> int:
    """Create the store and the project. Return the `seq` at which the flagged call starts."""
    from colibri.api.log import open_log
    from colibri.api.sample import record_sample
    from colibri.api.sample_project import SESSION_ID, record_sample_project

    async with open_log(db) as log:
        await record_sample(log)
        await record_sample_project(log, project)
        return (await log.summary(session_id=SESSION_ID)).sessions[0].flags[0].seq


def _run_scenario(db: Path, flagged_seq: int) -> bool:
    """Return whether all `_QUESTIONS` succeed, and both tampered copies fail verification."""
    from colibri.api.demo import rewrite_content, truncate_log

    print_wrapped("This store has two weeks of work by made-up agents. The commands are real.")
    results = [_run_command(db, title, arguments, 0) for title, arguments in _QUESTIONS.items()]
    rewrite = partial(rewrite_content, seq=flagged_seq, text=_FORGED_CONTENT)
    truncate = partial(truncate_log, seq=flagged_seq)
    for name, tamper, title in (
        ("rewritten", rewrite, "In a copy, SQL turns that push into `git status`."),
        ("shortened", truncate, "In another, SQL deletes the push and all later events."),
    ):
        results.append(_run_command(_copy_and_tamper(db, name, tamper), title, "verify", 1))
    return all(results)


def _run_command(db: Path, title: str, arguments: str, expected_status: int) -> bool:
    """Run `colibri` with `arguments` on the store `db`, and return whether it exits as expected.

    Its standard error repeats the findings, so it is printed only on an unexpected exit status.
    """
    import subprocess

    print_line()
    print_wrapped(f"# {title}", "bold")
    print_line(f"$ colibri {arguments}", "success")
    command = [sys.executable, "-P", "-m", "colibri", *arguments.split()]
    env = {**os.environ, "COLIBRI_DB": str(db)}
    process = subprocess.run(command, env=env, stderr=subprocess.PIPE)
    if process.returncode != expected_status:
        click.echo(process.stderr, nl=False, err=True)
    return process.returncode == expected_status


def _copy_and_tamper(db: Path, name: str, tamper: Callable[[Path], None]) -> Path:
    """Copy the store to the sibling directory `name`, apply `tamper`, and return the copy."""
    from shutil import copytree

    copy = copytree(db.parent, db.parent.with_name(name)) / db.name
    tamper(copy)
    return copy

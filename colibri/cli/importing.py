"""Commands that import records and limit capture: `import` and `exclude`."""

import os
from typing import TYPE_CHECKING

import click

from colibri.cli.app import define_command
from colibri.cli.bundles import report_verification_failure
from colibri.cli.options import (
    UNCHECKED_PATH,
    add_store_options,
    identity_option,
    run_coroutine,
    run_log_job,
)
from colibri.cli.output import print_fields, print_json, run_with_progress
from colibri.cli.terminal import print_line, print_wrapped
from colibri.core.errors import InvalidParams
from colibri.core.formatting import format_count

if TYPE_CHECKING:
    from colibri.api.results import Imported, ImportedTranscripts

_MAX_PRINTED_PROBLEMS = 20

_url_option = click.option(
    "--url",
    metavar="URL",
    help="A team's server, instead of the store; needs COLIBRI_TOKEN. Default: COLIBRI_URL, "
    "unless --db is given.",
)


@define_command(
    "import",
    "colibri import --host claude-code",
    "colibri import ~/.codex/sessions/2026",
    "colibri import thoughts.jsonl",
    'colibri import everything.jsonl --key "$KEY" --db new.db',
)
@click.argument("paths", metavar="[PATH]...", nargs=-1, type=UNCHECKED_PATH)
@click.option(
    "--host", metavar="HOST", help="Import the history of claude-code, codex, gemini or copilot."
)
@click.option("--agent", metavar="ID", help="For transcripts. Default: the hooks', or the host.")
@click.option("--key", metavar="VKEY", help="For a bundle: its log's verifier key.")
@identity_option
@_url_option
@add_store_options
def import_paths(
    paths: tuple[str, ...],
    host: str | None,
    agent: str | None,
    key: str | None,
    identity: str | None,
    url: str | None,
    db: str | None,
    as_json: bool,
) -> None:
    """Import agents' transcripts, or one file of records.

    A PATH is a transcript or a directory of them. Malformed and unknown lines are reported and
    skipped. Running it again imports only what is missing.

    A file of records is JSON Lines of thoughts (type, task_id, agent_id and content), a TypeScript
    Colibri database, or a whole-store bundle, which needs a --db with no store yet. One invalid
    record rejects the file.
    """
    from colibri.api import importing
    from colibri.api.results import ImportedTranscripts

    if not (paths or host):
        raise click.UsageError("Specify a PATH or --host.")
    is_single_path = len(paths) == 1 and not (host or agent or url)
    if key is not None and not is_single_path:
        raise click.UsageError("--key requires exactly one PATH, and no --host, --agent or --url.")
    if is_single_path and (key is not None or not importing.is_transcript_source(db, paths[0])):
        records = _import_records(paths[0], key, identity, db, as_json)
        print_json(records) if as_json else _print_imported_records(records)
        return
    url = url or (None if db else os.environ.get("COLIBRI_URL"))
    job = importing.stream_transcript_import(paths, host and host.lower(), agent, db, url)
    result = run_coroutine(run_with_progress(job, "Importing", ImportedTranscripts, quiet=as_json))
    print_json(result) if as_json else _print_imported_transcripts(result)


def _import_records(
    file: str, key: str | None, identity: str | None, db: str | None, quiet: bool
) -> "Imported":
    from colibri.api.evidence import import_bundle_stream
    from colibri.api.importing import describe_transcript_formats
    from colibri.api.results import Imported
    from colibri.api.stores import check_import_file

    if key is not None:
        with report_verification_failure(quiet):
            job = import_bundle_stream(file, db, key=key, identity=identity)
            return run_coroutine(run_with_progress(job, "Importing", Imported, quiet=quiet))
    try:
        check_import_file(db, file)
    except InvalidParams as error:
        raise InvalidParams(
            f"{error} `colibri import` accepts {describe_transcript_formats()}; JSON Lines of "
            "thoughts; a TypeScript Colibri database; or a bundle."
        ) from None
    return run_log_job(
        db,
        lambda log: log.import_records_stream(file),
        "Importing",
        Imported,
        "create",
        quiet=quiet,
    )


def _print_imported_records(result: "Imported") -> None:
    noun = "event" if result.source == "bundle" else "thought"
    print_line(f"Imported {format_count(result.imported_count, noun)}.", "success")
    print_fields(
        {
            "already present": result.skipped_count or None,
            "never checked": result.never_checked_count or None,
            "ignored fields": ", ".join(result.ignored_fields) or None,
            "root": result.root_hash,
        }
    )
    if result.message:
        print_wrapped(result.message, "warning")


def _print_imported_transcripts(result: "ImportedTranscripts") -> None:
    records = format_count(result.imported_count, "record")
    print_line(
        f"Imported {records} from {format_count(result.file_count, 'transcript')}.", "success"
    )
    print_fields(
        {
            "already present": result.skipped_count or None,
            "excluded": result.excluded_count or None,
            "not read": result.problem_count or None,
        }
    )
    for problem in result.problems[:_MAX_PRINTED_PROBLEMS]:
        location = f"{problem.path}:{problem.line}" if problem.line else problem.path
        print_line(f"{location}: {problem.reason}", "warning")
    if result.problem_count > _MAX_PRINTED_PROBLEMS:
        print_line(f"… and {result.problem_count - _MAX_PRINTED_PROBLEMS:,} more.", "warning")


@define_command(
    "exclude", "colibri exclude ~/clients/acme", "colibri exclude --remove ~/clients/acme"
)
@click.argument("directory", metavar="[DIR]", required=False, type=UNCHECKED_PATH)
@click.option("--list", "is_listing", is_flag=True, help="Print the excluded directories.")
@click.option("--remove", is_flag=True, help="Resume capture in DIR.")
@_url_option
@add_store_options
def exclude_directory(
    directory: str | None,
    is_listing: bool,
    remove: bool,
    url: str | None,
    db: str | None,
    as_json: bool,
) -> None:
    """Stop capture in DIR and below it: by hooks, the proxy, CaptureSession and `import`.

    The list is yours and applies to every store and server. The change is logged in the one that
    --db or --url names. Earlier records stay; `colibri erase` removes them.
    """
    from colibri.api import ingestion

    if is_listing == (directory is not None) or (is_listing and remove):
        raise click.UsageError("Specify DIR, --remove DIR or --list.")
    if directory is None:
        result = ingestion.list_exclusions()
    else:
        result = ingestion.exclude_directory(directory, remove=remove, db=db, url=url)
    if as_json:
        print_json(result)
        return
    print_line("Excluded from capture:" if result.directories else "No directory is excluded.")
    for path in result.directories:
        print_line(f"  {path}")

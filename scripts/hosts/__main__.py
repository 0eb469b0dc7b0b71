"""Run real agent hosts against a scripted mock model, and compare the record with the script.

Each host is installed from npm, and runs with a scratch home directory, an empty environment and
a dummy key, in a network namespace that has only loopback. Needs Linux, root, iproute2 and Node.
"""

import argparse
import shutil
import signal
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from hosts.comparison import compare_records
from hosts.drivers import DRIVERS
from hosts.fixtures import save_fixtures
from hosts.history import compare_history
from hosts.runner import HostRun, RunError, install_packages


def compare_store(run: HostRun, db: Path) -> list[str]:
    run.run_colibri("verify", "--db", db)
    return compare_records(run.name, run.run_colibri("log", "--db", db, "--json").splitlines())


def compare_stores(run: HostRun) -> Iterator[tuple[str, list[str]]]:
    """Yield each way of capturing the run, with its differences from the script."""
    yield "hooks alone", compare_store(run, run.db)
    yield "why and diff", list(compare_history(run))
    import_db = run.directory / "import.db"
    run.run_colibri("import", "--host", run.name, "--db", import_db)
    yield "import alone", compare_store(run, import_db)
    for _ in range(2):
        run.run_colibri("import", "--host", run.name, "--db", run.db)
    yield "hooks and two imports", compare_store(run, run.db)


def check_host(run: HostRun, fixtures_directory: Path | None) -> bool:
    """Run the scenario, print each comparison, and return whether all of them match."""
    matches = []
    try:
        run.run_scenario()
        if fixtures_directory:
            save_fixtures(run, fixtures_directory / run.name)
        for label, differences in compare_stores(run):
            print(f"{run.name}, {label}: {'FAILED' if differences else 'passed'}")
            print("".join(f"  {line}\n" for line in differences), end="", flush=True)
            matches.append(not differences)
    except RunError as error:
        print(f"{run.name}: FAILED: {error}", flush=True)
        return False
    return all(matches)


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/check-hosts", description=__doc__)
    parser.add_argument("directory", type=Path, help="where the hosts are installed, and reused")
    parser.add_argument("hosts", nargs="*", help=f"of {', '.join(DRIVERS)}; default: all")
    parser.add_argument(
        "--keep",
        type=Path,
        metavar="DIR",
        help="keep each run in a new DIR/HOST: hooks.db, import.db, home/project, payloads/",
    )
    parser.add_argument(
        "--save-fixtures",
        type=Path,
        metavar="DIR",
        help="replace DIR/HOST with the run's hook payloads and transcripts, shortened",
    )
    parser.add_argument("--server", action="store_true", help="record through `serve --http`")
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the cleanup runs
    names = options.hosts or list(DRIVERS)
    if unknown := set(names) - set(DRIVERS):
        parser.error(f"there is no host named {min(unknown)}")
    if options.keep and (existing := [name for name in names if (options.keep / name).exists()]):
        parser.error(f"{options.keep / existing[0]} exists; remove it or pass another --keep")
    if missing := [program for program in ("ip", "node", "npm") if not shutil.which(program)]:
        parser.error(f"{missing[0]} is not on PATH")
    hosts_directory = options.directory.resolve()
    install_packages(hosts_directory, names)
    with tempfile.TemporaryDirectory(prefix="colibri-hosts-") as scratch:
        parent = Path(options.keep or scratch).resolve()
        results = [
            check_host(
                HostRun(name, hosts_directory, parent / name, options.server), options.save_fixtures
            )
            for name in names
        ]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())

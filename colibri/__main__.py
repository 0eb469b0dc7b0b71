"""The entry point of the `colibri` command."""

import gc
import sys


def main() -> None:
    argv = sys.argv[1:]
    if (hook_index := _find_hook_index(argv)) is not None:
        # A host blocks on every hook and treats status 2 as a denial, so hooks bypass click.
        if {"-h", "--help"}.isdisjoint(argv):
            from colibri.ingest import hook

            sys.exit(hook.main(argv[:hook_index] + argv[hook_index + 1 :]))
        argv = ["hook", "--help"]
    try:
        from colibri.cli.app import run_command_line

        status = run_command_line(argv)
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        status = 2
    gc.freeze()  # skip the collection at exit, which traverses every module
    sys.exit(status if hook_index is None else min(status, 1))


def _find_hook_index(argv: list[str]) -> int | None:
    """Return the index of the command in `argv` if it is `hook`, even after misplaced options."""
    if argv[:1] == ["hook"]:
        return 0
    if "hook" not in argv or not argv[0].startswith("-"):
        return None
    from colibri.cli.catalog import COMMANDS
    from colibri.ingest.hook import OPTIONS

    for index, argument in enumerate(argv):
        if argument in COMMANDS and argv[index - 1] not in OPTIONS:
            return index if argument == "hook" else None
    return argv.index("hook")  # as in `--db $UNSET hook`


if __name__ == "__main__":
    main()

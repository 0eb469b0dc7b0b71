"""`colibri hook`. The host starts one process per event, so this module imports little.

The host treats exit status 2 as a veto of the action and adds standard output to the model's
context. The hook therefore never exits with 2, and prints only the host's reply.
"""

import gc
import os
import sys

from colibri.ingest.hook_socket import send_payload

OPTIONS = ("--db", "--anchor-dir", "--url", "--agent", "--host")


def main(argv: list[str]) -> int:
    """Return 0 if the event is recorded or spooled; otherwise 1, which the host displays."""
    gc.disable()  # a collection costs more than it frees in a process this short
    options, errors = _parse_options(argv)
    try:
        _record_payload(options)
    except Exception as error:
        errors.append(str(error) or type(error).__name__)
    gc.freeze()
    if errors:
        print(f"colibri hook: {' '.join(errors)}", file=sys.stderr)
    return 1 if errors else 0


def _parse_options(argv: list[str]) -> tuple[dict[str, str], list[str]]:
    """Return the options and any error messages. An invalid argument must not lose the event."""
    options, errors, arguments = {}, [], iter(argv)
    for argument in arguments:
        name, equals, value = argument.partition("=")
        if name not in OPTIONS:
            errors.append(f"{name!r} is not an option; see `colibri hook --help`.")
        elif value := value if equals else next(arguments, ""):
            options[name] = value
        else:
            errors.append(f"{name} requires a value.")
    return options, errors


def _record_payload(options: dict[str, str]) -> None:
    if sys.stdin.isatty():
        raise ValueError("Standard input must be a pipe; see `colibri install`.")
    data, delivery_id = sys.stdin.buffer.read(), os.urandom(16).hex()
    if response := send_payload(data, options, delivery_id):
        reply, warnings, error_message = response
        sys.stderr.write(warnings.decode())
        if error_message:
            raise RuntimeError(error_message.decode())
    else:
        from colibri.ingest.hook_recording import record_payload

        reply = record_payload(
            data,
            db=options.get("--db"),
            anchor_dir=options.get("--anchor-dir"),
            url=options.get("--url"),
            agent_id=options.get("--agent"),
            host_name=options.get("--host"),
            delivery_id=delivery_id,
        ).encode(errors="backslashreplace")
    sys.stdout.buffer.write(reply)
    sys.stdout.flush()

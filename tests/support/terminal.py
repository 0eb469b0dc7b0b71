"""The installed command on a real pseudo-terminal."""

import os
import subprocess
from contextlib import suppress

import pytest

from tests.support.processes import COLIBRI


def run_on_terminal(*args, columns=80, expect=0, **environment):
    """Run `colibri` on a pseudo-terminal and return its combined stdout and stderr."""
    termios = pytest.importorskip("termios")
    screen, device = os.openpty()
    termios.tcsetwinsize(device, (24, columns))
    inherited = {k: v for k, v in os.environ.items() if k not in ("NO_COLOR", "COLUMNS")}
    with subprocess.Popen(
        [COLIBRI, *map(str, args)],
        stdin=device,
        stdout=device,
        stderr=device,
        env={**inherited, "TERM": "xterm", "PYTHONUTF8": "1", **environment},
    ) as child:
        os.close(device)
        written = b""
        with suppress(OSError):  # Linux ends a terminal's output with EIO
            while data := os.read(screen, 1 << 16):
                written += data
        os.close(screen)
    text = written.decode().replace("\r\n", "\n")
    assert child.returncode == expect, text
    return text

"""FUSE mounts of a test's own directories."""

import subprocess
from contextlib import contextmanager
from shutil import which

import pytest

from tests.support.stores import require_program


@contextmanager
def mount_shared(source, mount_point):
    """Expose `source` at `mount_point` through FUSE, as a virtual machine shares a directory."""
    bindfs = require_program(which("bindfs"), "bindfs")
    mount_point.mkdir()
    command = [bindfs, "--no-allow-other", source, mount_point]
    if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
        pytest.skip(f"needs a usable /dev/fuse: {done.stderr.strip()}")
    try:
        yield mount_point
    finally:
        subprocess.run(
            [which("fusermount") or which("fusermount3"), "-uz", mount_point], check=True
        )

"""Virtual environments, the network namespace, and a Colibri server that can be killed."""

import json
import os
import socket
import subprocess
import sys
import sysconfig
import time
from collections.abc import Callable
from pathlib import Path

COLIBRI = str(Path(sysconfig.get_path("scripts")) / "colibri")
ISOLATE = [
    "unshare",
    "--map-root-user",
    "--net",
    "sh",
    "-c",
    'ip link set lo up && exec "$@"',
    "sh",
]
"""A command prefix for a network namespace that has only loopback. It fails if none is made."""


def is_isolated() -> bool:
    return [name for _, name in socket.if_nameindex()] == ["lo"]


def create_environment(directory: Path, *requirements: str) -> Path:
    """Install `requirements` in the virtual environment `directory`, unless that was done."""
    marker = directory / "installed"
    if not marker.exists():
        subprocess.run([sys.executable, "-m", "venv", directory], check=True)
        subprocess.run([directory / "bin/pip", "install", "--quiet", *requirements], check=True)
        marker.touch()
    return directory / "bin"


def find_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until(condition: Callable[[], object], description: str, timeout: float = 180) -> None:
    deadline = time.monotonic() + timeout
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"Timed out after {timeout} s waiting for {description}.")
        time.sleep(0.02)


def is_listening(port: int) -> bool:
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


class Server:
    """`colibri serve --http` on a new store in `directory`, with a token named `support`."""

    def __init__(self, directory: Path, *options: str) -> None:
        self.db, self.port, self._options = directory / "trail.db", find_free_port(), options
        self.url = f"http://127.0.0.1:{self.port}"
        self._environment = {"HOME": str(directory), "PATH": os.defpath}
        self.token = json.loads(self.run_command("token", "create", "support", "--json"))["token"]
        self.start_process()

    def run_command(self, *arguments: str) -> str:
        command = [COLIBRI, *arguments, "--db", str(self.db)]
        return subprocess.check_output(command, env=self._environment, text=True)

    def start_process(self) -> None:
        command = [COLIBRI, "serve", "--db", self.db, "--http", str(self.port), *self._options]
        with open(self.db.with_name("server.log"), "a") as log_file:
            self._process = subprocess.Popen(command, env=self._environment, stderr=log_file)
        wait_until(lambda: is_listening(self.port), "the server")

    def kill_process(self) -> None:
        self._process.kill()
        self._process.wait()

"""A `serve --http` process that a test can signal, kill and restart on the same port."""

import os
import re
import subprocess
from contextlib import contextmanager

from tests.support.processes import COLIBRI
from tests.support.waiting import wait_until


class Server:
    def __init__(self, db, directory, options):
        self._command = [COLIBRI, "serve", "--db", str(db), *map(str, options)]
        self._directory, self.port = directory, 0

    def start(self):
        environment = {k: v for k, v in os.environ.items() if not k.startswith(("COLIBRI", "XDG"))}
        with open(self._directory / "server.log", "w") as log_file:
            self.process = subprocess.Popen(
                [*self._command, "--http", f"127.0.0.1:{self.port}"],
                stderr=log_file,
                env=environment | {"HOME": str(self._directory)},
            )
        match = wait_until(self._find_address)
        self.port, self.url = int(match[2]), f"{match[1]}://localhost:{match[2]}"

    def _find_address(self):
        assert self.process.poll() is None, self.read_log()
        return re.search(r"Serving MCP at (\w+)://\S+:(\d+)/", self.read_log())

    def read_log(self):
        return (self._directory / "server.log").read_text()

    def stop(self):
        """The server must exit cleanly."""
        self.process.terminate()
        assert self.process.wait(20) == 0, self.read_log()
        assert "Traceback" not in self.read_log(), self.read_log()

    def kill(self):
        self.process.kill()
        self.process.wait()


@contextmanager
def run_server(db, directory, *options):
    server = Server(db, directory, options)
    try:
        server.start()
        yield server
        server.stop()
    finally:
        server.kill()

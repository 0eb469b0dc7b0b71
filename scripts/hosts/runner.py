"""Run the scenario on one host, in a network namespace that has only a loopback interface."""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from hosts.drivers import DRIVERS, MOCK_PORT
from hosts.scenario import KILL_MARKER_FILE, PROJECT_FILES, TURNS, Turn, list_steps
from tests.support.processes import COLIBRI
from tests.support.waiting import wait_until

_SERVER_PORT = 8902
_SERVER_ADDRESS = f"127.0.0.1:{_SERVER_PORT}"
_TURN_TIMEOUT_SECONDS = 300
_FLUSH_DELAY_SECONDS = 2
"""How long a host gets to write its transcript before it is killed."""
_PAYLOAD_SCRIPT = """\
name=$1/$(date +%s%N)
cat >"$name.json"
cd "$HOME" && find . -name '*.jsonl' -exec wc -l {} + >"$name.lines"
exit 0
"""
_GIT_CONFIG = "[user]\nname = User\nemail = user@example.com\n[init]\ndefaultBranch = main\n"


class RunError(Exception):
    """A command failed, or the host did not follow the script."""


def install_packages(hosts_directory: Path, names: list[str]) -> None:
    """Install the npm package of each host in `names`, unless that version is installed."""
    packages = []
    for name in names:
        package, _, version = DRIVERS[name].package.rpartition("@")
        manifest = hosts_directory / "node_modules" / package / "package.json"
        if not manifest.exists() or json.loads(manifest.read_text())["version"] != version:
            packages.append(DRIVERS[name].package)
    if packages:
        options = ["--prefix", str(hosts_directory), "--no-audit", "--no-fund", "--save-exact"]
        subprocess.run(["npm", "install", *options, *packages], check=True)


class HostRun:
    """One run of the scenario. Everything that it writes is in `directory`."""

    def __init__(self, name: str, hosts_directory: Path, directory: Path, use_server: bool) -> None:
        self.name, self.directory, self._use_server = name, directory, use_server
        self.driver = driver = DRIVERS[name](directory)
        self.db = directory / "hooks.db"
        self.payloads_directory = directory / "payloads"
        self._program = hosts_directory / "node_modules" / ".bin" / driver.program
        self._namespace = f"colibri-{name}-{os.getpid()}"
        self._services: list[subprocess.Popen[bytes]] = []
        self._environment = {
            "HOME": str(driver.home),
            "PATH": f"{directory / 'bin'}:/usr/bin:/bin",
            "TMPDIR": str(directory / "tmp"),
            "SHELL": "/bin/bash",
            "LANG": "C.UTF-8",
        }

    def run_colibri(self, *arguments: str | Path) -> str:
        return self._run_command([COLIBRI, *map(str, arguments)])

    def run_scenario(self) -> None:
        self._create_home()
        destination = (
            ["--url", f"http://{_SERVER_ADDRESS}"] if self._use_server else ["--db", self.db]
        )
        self.run_colibri("install", self.name, *destination)
        self._add_payload_hooks()
        with self._create_namespace():
            mock = [sys.executable, "-P", "-m", "hosts.mock_model", self.name, str(self.directory)]
            self._start_service(mock, {"PYTHONPATH": str(Path(__file__).parents[1])}, MOCK_PORT)
            environment = self.driver.environment | (
                self._start_server() if self._use_server else {}
            )
            for turn in TURNS:
                if turn.mode != "subagent":
                    self._run_turn(turn, environment)
        self._check_requests()

    def _check_requests(self) -> None:
        expected = {
            str(step.number)
            for turn in TURNS
            for step in list_steps(turn, waits_for_subagents=self.driver.waits_for_subagents)
        }
        served = {file.stem for file in (self.directory / "requests").iterdir()}
        if served != expected:
            raise RunError(f"The requests differ from the script: {sorted(served ^ expected)}.")
        request = (self.directory / "requests" / f"{TURNS[0].steps[-1].number}.json").read_text()
        if not re.search(r"mcp_+colibri|colibri-thought_record", request):
            raise RunError("The host did not offer the tools of Colibri's MCP server to the model.")
        if "Colibri records this session" not in request:
            raise RunError("The hook's session context did not reach the model.")

    def _create_home(self) -> None:
        for name in ("bin", "tmp", "requests", "payloads"):
            (self.directory / name).mkdir(parents=True)
        (self.directory / "bin" / "node").symlink_to(shutil.which("node") or "node")
        files = {".gitconfig": _GIT_CONFIG, **self.driver.settings}
        files |= {f"project/{path}": text for path, text in PROJECT_FILES.items()}
        for path, text in files.items():
            (file := self.driver.home / path).parent.mkdir(parents=True, exist_ok=True)
            file.write_text(text)
        for arguments in (["init"], ["add", "."], ["commit", "-m", "Add the uploader"]):
            self._run_command(["git", *arguments])

    def _add_payload_hooks(self) -> None:
        """Add a hook for each installed event that saves the payload and transcript lengths."""
        file = self.driver.home / self.driver.hooks_file
        settings = json.loads(file.read_text())
        script = self.directory / "bin" / "save-payload"
        script.write_text(_PAYLOAD_SCRIPT)
        command = shlex.join(["sh", str(script), str(self.payloads_directory)])
        for entries in settings["hooks"].values():
            hooks = entries[0].get("hooks", entries)
            hooks.append({**hooks[0], "command": command})
        file.write_text(json.dumps(settings, indent=2))

    def _run_command(self, argv: list[str]) -> str:
        process = subprocess.run(
            argv,
            cwd=self.driver.project,
            env=self._environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        if process.returncode:
            output = process.stdout + process.stderr
            raise RunError(f"`{shlex.join(argv)}` exited with {process.returncode}: {output}")
        return process.stdout

    @contextmanager
    def _create_namespace(self) -> Iterator[None]:
        subprocess.run(["ip", "netns", "add", self._namespace], check=True)
        try:
            subprocess.run(["ip", "-n", self._namespace, "link", "set", "lo", "up"], check=True)
            yield
        finally:
            self._kill_host_processes()
            for service in self._services:
                service.terminate()
                service.wait()
            subprocess.run(["ip", "netns", "delete", self._namespace], check=True)

    def _start_service(self, argv: list[str], environment: dict[str, str], port: int) -> None:
        """Start a process that runs until the namespace is deleted, and wait until it listens."""
        self._services.append(self._start_isolated(argv, environment))
        command = ["ss", "-N", self._namespace, "-Hltn", f"sport = {port}"]
        wait_until(lambda: subprocess.check_output(command), interval=0.1)

    def _start_server(self) -> dict[str, str]:
        """Serve the store over HTTP, and return the environment that holds a token for it."""
        token = json.loads(
            self.run_colibri("token", "create", self.name, "--db", self.db, "--json")
        )
        argv = [COLIBRI, "serve", "--db", str(self.db), "--http", _SERVER_ADDRESS]
        self._start_service(argv, {}, _SERVER_PORT)
        return {"COLIBRI_TOKEN": token["token"]}

    def _run_turn(self, turn: Turn, environment: dict[str, str]) -> None:
        arguments = self.driver.build_arguments(turn.prompt, resume=turn.mode != "new")
        marker = self.driver.project / KILL_MARKER_FILE
        argv = [str(self._program), *arguments]
        with self._start_isolated(argv, environment) as host:
            try:
                wait_until(
                    lambda: host.poll() is not None or (turn.mode == "kill" and marker.exists()),
                    timeout=_TURN_TIMEOUT_SECONDS,
                    interval=0.1,
                )
                time.sleep(_FLUSH_DELAY_SECONDS)
            finally:
                self._kill_host_processes()
        if host.returncode != (-signal.SIGKILL if turn.mode == "kill" else 0):
            output = (self.directory / "output.log").read_text(errors="replace")[-2000:]
            raise RunError(f"The host exited with {host.returncode} in {turn.prompt!r}\n{output}")

    def _start_isolated(
        self, argv: list[str], environment: dict[str, str]
    ) -> "subprocess.Popen[bytes]":
        variables = [f"{name}={value}" for name, value in (self._environment | environment).items()]
        with open(self.directory / "output.log", "ab") as output:
            return subprocess.Popen(
                ["ip", "netns", "exec", self._namespace, "env", "-i", *variables, *argv],
                cwd=self.driver.project,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )

    def _kill_host_processes(self) -> None:
        """Kill all but the services in this run's namespace. Each descends from this run."""
        listing = subprocess.check_output(["ip", "netns", "pids", self._namespace], text=True)
        pids = set(map(int, listing.split())) - {service.pid for service in self._services}
        # Stop them first, so that no parent can record the death of its child.
        for signal_number in (signal.SIGSTOP, signal.SIGKILL):
            for pid in pids:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal_number)

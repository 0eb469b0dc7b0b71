"""A witness and a timestamp authority on loopback, and a clock that can be set."""

import shutil
import subprocess
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from unittest import mock

from colibri.witness.service import Witness
from tests.support.stores import require_program

DAY_SECONDS = 86_400
_TSA_CONFIG = """
[tsa]
default_tsa = authority
[authority]
serial = serial
signer_cert = tsa.pem
signer_key = tsa.key
signer_digest = sha256
default_policy = 1.2.3.4
digests = sha256
ess_cert_id_alg = sha256
[req]
distinguished_name = name
[name]
"""


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if response := self.server.respond(body, self.wfile):
            self.send_response(response[0])
            self.send_header("Content-Length", str(len(response[1])))
            self.end_headers()
            self.wfile.write(response[1])

    def log_message(self, *args):
        pass


@contextmanager
def run_endpoint(respond):
    """Serve POST with `respond(body, stream)`, which returns (status, body) or writes itself."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.respond, server.url = respond, f"http://127.0.0.1:{server.server_port}"
        server.handle_error = lambda *args: None  # the client may disconnect first
        thread = Thread(target=server.serve_forever, args=[0.005])
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()


@contextmanager
def run_witness(directory, *log_keys):
    """Yield an endpoint with `key`, whose `witness` a test may replace."""

    def respond(body, stream):
        response = endpoint.witness.add_checkpoint(body)
        return response.status, response.text.encode()

    with run_endpoint(respond) as endpoint:
        endpoint.witness = Witness(directory, log_keys)
        endpoint.key, endpoint.directory = str(endpoint.witness.key), directory
        yield endpoint


class Authority:
    """`openssl ts -reply`, with a new root certificate and a signing certificate."""

    def __init__(self, directory):
        require_program(shutil.which("openssl"), "openssl")
        self.directory, self.root_file = directory, directory / "root.pem"
        (directory / "openssl.cnf").write_text(_TSA_CONFIG)
        request = "req -config openssl.cnf -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256"
        self.run_openssl(
            f"{request} -subj /CN=Root -keyout root.key -out root.pem "
            "-addext basicConstraints=critical,CA:true"
        )
        self.run_openssl(
            f"{request} -subj /CN=TSA -keyout tsa.key -out tsa.pem -CA root.pem -CAkey root.key "
            "-addext extendedKeyUsage=critical,timeStamping"
        )
        self.root = self.root_file.read_text()

    def run_openssl(self, arguments, data=b""):
        command = ["openssl", *arguments.split()]
        options = {"cwd": self.directory, "input": data, "capture_output": True, "check": True}
        return subprocess.run(command, **options).stdout

    def respond(self, body, stream=None):
        return 200, self.run_openssl("ts -reply -config openssl.cnf -queryfile /dev/stdin", body)


@contextmanager
def shift_clock(seconds):
    """Shift this process's wall clock, and so that of an in-process witness."""
    get_time_ns = time.time_ns
    with mock.patch("time.time_ns", lambda: get_time_ns() + int(seconds * 1e9)):
        yield

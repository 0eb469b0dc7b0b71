"""The mock model server: `python -m hosts.mock_model HOST RUN_DIRECTORY`.

It answers each request with the next step of the turn whose prompt came last, and saves the
request as `requests/<step number>.json`.
"""

import json
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

from hosts.drivers import DRIVERS, MOCK_PORT
from hosts.scenario import TURNS, list_steps


def serve_script(host_name: str, run_directory: Path) -> None:
    driver = DRIVERS[host_name](run_directory)
    remaining_steps = {
        turn.prompt: iter(list_steps(turn, waits_for_subagents=driver.waits_for_subagents))
        for turn in TURNS
    }

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            body = self.rfile.read(int(self.headers["Content-Length"]))
            if not urlsplit(self.path).path.endswith(driver.protocol.path):
                self.send_error(404)
                return
            request = json.loads(body)
            text = "\n".join(driver.protocol.list_user_texts(request))
            prompt = max(remaining_steps, key=text.rfind)
            if not (step := prompt in text and next(remaining_steps[prompt], None)):
                (run_directory / "requests" / "unscripted.json").write_bytes(body)
                self.send_error(400, "The script has no response for this request")
                return
            (run_directory / "requests" / f"{step.number}.json").write_bytes(body)
            self.send_response(200)
            self.send_header("Content-Type", "text/event-stream")
            self.end_headers()
            call = driver.translate_step(step, request)
            for event in driver.protocol.stream_step(request, step, call):
                name = f"event: {event['type']}\n" if "type" in event else ""
                self.wfile.write(f"{name}data: {json.dumps(event)}\n\n".encode())

    with ThreadingHTTPServer(("127.0.0.1", MOCK_PORT), Handler) as server:
        server.serve_forever()


if __name__ == "__main__":
    serve_script(sys.argv[1], Path(sys.argv[2]))

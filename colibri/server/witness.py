"""The HTTP interface of `colibri witness serve` (C2SP tlog-witness)."""

import asyncio
import logging
import re
from collections.abc import Callable
from contextlib import closing
from functools import partial

import h11

from colibri.api.witness_service import MAX_BODY_BYTES, Response, Witness
from colibri.core.errors import ColibriError, InvalidParams
from colibri.server.http.listener import parse_address
from colibri.server.lifecycle import install_signal_handlers

_CONNECTION_TIMEOUT_SECONDS = 10.0

logger = logging.getLogger("colibri.server")


async def serve_witness(
    witness: Witness, address: str, on_listening: Callable[[str], None]
) -> None:
    """Serve until SIGINT or SIGTERM. Both directions are signed, so plain HTTP is safe."""
    host, port = parse_address(address, "--listen")
    stopped = asyncio.Event()
    install_signal_handlers(stopped.set)
    try:
        server = await asyncio.start_server(partial(_handle_connection, witness), host, port)
    except (OSError, UnicodeError) as error:
        raise InvalidParams(f"Cannot listen on {address}: {error}.") from None
    with closing(server):
        url_host = f"[{host}]" if ":" in host else host
        on_listening(f"http://{url_host}:{server.sockets[0].getsockname()[1]}")
        await stopped.wait()


async def _handle_connection(
    witness: Witness, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
) -> None:
    """Serve one request within the timeout, and close the connection."""
    connection = h11.Connection(h11.SERVER)
    try:
        async with asyncio.timeout(_CONNECTION_TIMEOUT_SECONDS):
            response = await _handle_request(witness, connection, reader, writer)
            body = response.text.encode(errors="replace")
            headers = [("Content-Type", response.content_type), ("Connection", "close")]
            headers.append(("Content-Length", str(len(body))))
            writer.write(
                connection.send(h11.Response(status_code=response.status, headers=headers))
            )
            writer.write(connection.send(h11.Data(body)))
            await writer.drain()
    except (OSError, h11.ProtocolError, asyncio.CancelledError) as error:  # cancelled on shutdown
        logger.debug("Closing a witness connection: %r", error)
    finally:
        writer.close()


async def _handle_request(
    witness: Witness,
    connection: h11.Connection,
    reader: asyncio.StreamReader,
    writer: asyncio.StreamWriter,
) -> Response:
    route, body = "", b""
    while not isinstance(event := connection.next_event(), h11.EndOfMessage):
        if event is h11.NEED_DATA:
            if connection.they_are_waiting_for_100_continue:
                writer.write(
                    connection.send(h11.InformationalResponse(status_code=100, headers=[]))
                )
            connection.receive_data(await reader.read(MAX_BODY_BYTES))
        elif isinstance(event, h11.Request):
            route = (event.method + b" " + event.target).decode("latin-1")
        elif not isinstance(event, h11.Data):
            raise ConnectionResetError("The client closed the connection before its request.")
        elif len(body := body + event.data) > MAX_BODY_BYTES:
            return Response(413, f"The body exceeds {MAX_BODY_BYTES} bytes.\n")
    try:
        if route == "POST /add-checkpoint":
            return await asyncio.to_thread(witness.add_checkpoint, body)
        if match := re.fullmatch("GET /([0-9a-f]{64})/checkpoint", route):
            return await asyncio.to_thread(witness.read_checkpoint, match[1])
    except ColibriError as error:
        logger.error("The witness cannot use its state. %s", error)
        return Response(503, "The witness cannot use its state.\n")
    return Response(404, "Use POST /add-checkpoint or GET /<origin hash>/checkpoint.\n")

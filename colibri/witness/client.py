"""HTTP clients of a witness and of a timestamp authority. No response is trusted."""

import asyncio
import re
from collections.abc import Awaitable, Callable

import httpx2

from colibri.checkpoints.cosigners import Cosigner
from colibri.checkpoints.signer import SignedHead
from colibri.core.errors import BadNote, ColibriError
from colibri.core.notes import encode_base64
from colibri.core.times import format_timestamp, get_time_ms
from colibri.witness.bounds import MAX_CLOCK_SKEW_MS
from colibri.witness.cosignatures import Cosigned
from colibri.witness.policy import parse_witness_key
from colibri.witness.protocol import (
    MAX_BODY_BYTES,
    SIZE_PATTERN,
    CheckpointRequest,
    encode_request,
)
from colibri.witness.timestamps import TimestampAuthority, build_timestamp_request

_MAX_REQUEST_COUNT = 4
_MAX_CLOCK_OFFSET_MS = MAX_CLOCK_SKEW_MS // 2
"""A logged time is permanent, so reject one that could cause a false `misdated` finding."""

ProofReader = Callable[[int, int], Awaitable[list[bytes]]]
"""Returns the consistency proof between two sizes of the log."""


class SubmissionError(ColibriError):
    """The cosigner is unreachable, rejected the request or sent an invalid response."""


class HistoryMismatch(SubmissionError):
    """The witness reports that it cosigned `size` events that the checkpoint does not extend."""

    def __init__(self, size: int) -> None:
        super().__init__(f"The witness has cosigned another history, of {size:,} events.")
        self.size = size


def create_http_client() -> httpx2.AsyncClient:
    """Return a client that follows no redirects. This blocks while it loads certificates."""
    return httpx2.AsyncClient(timeout=None, headers={"Accept-Encoding": "identity"})


async def submit_checkpoint(
    client: httpx2.AsyncClient,
    cosigner: Cosigner,
    signed: SignedHead,
    old_size: int,
    read_proof: ProofReader,
    timeout: float,
) -> Cosigned:
    """Return `signed` with a verified cosignature or timestamp, within `timeout` seconds.

    `old_size` is the size that a witness is expected to have. Raise SubmissionError on failure.
    """
    start_ms = get_time_ms()
    try:
        async with asyncio.timeout(timeout):
            if cosigner.key:
                request = _request_cosignature(client, cosigner, signed, old_size, read_proof)
            else:
                request = _request_timestamp(client, cosigner, signed.note)
            cosigned, time_ms = await request
    except TimeoutError:
        raise SubmissionError(f"There was no complete response within {timeout:g} s.") from None
    except (httpx2.HTTPError, httpx2.InvalidURL, OSError) as error:
        raise SubmissionError(f"The request failed ({error!r:.200}).") from None
    except BadNote as error:
        raise SubmissionError(f"The response is invalid. {error}") from None
    if not start_ms - _MAX_CLOCK_OFFSET_MS <= time_ms <= get_time_ms() + _MAX_CLOCK_OFFSET_MS:
        raise SubmissionError(
            f"The response has the time {format_timestamp(time_ms)}, which differs from this "
            f"machine's by more than {_MAX_CLOCK_OFFSET_MS // 1000} s; check both clocks."
        )
    return cosigned


async def _request_cosignature(
    client: httpx2.AsyncClient,
    cosigner: Cosigner,
    signed: SignedHead,
    old_size: int,
    read_proof: ProofReader,
) -> tuple[Cosigned, int]:
    key, url = parse_witness_key(cosigner.key or ""), f"{cosigner.url}/add-checkpoint"
    for _ in range(_MAX_REQUEST_COUNT):
        proof = await read_proof(old_size, signed.head.size)
        body = encode_request(CheckpointRequest(old_size, proof, signed.note))
        status, response = await _post_body(client, url, body, "text/plain; charset=utf-8")
        text = response.decode(errors="replace")
        if status == 200:
            prefix = f"— {key.name} "
            lines = [f"{line}\n" for line in text.split("\n") if line.startswith(prefix)]
            cosigned = Cosigned(signed.note + "".join(lines))
            return cosigned, key.verify_time_ms(cosigned)
        if status == 422 and old_size:
            raise HistoryMismatch(old_size)
        if status in (403, 404):
            raise SubmissionError(
                f"The witness does not accept this log (HTTP {status}). Check the URL, and ask its "
                f"operator to add the key {signed.key}"
            )
        if status != 409 or not re.fullmatch(f"(?:{SIZE_PATTERN})\n", text):
            raise _make_status_error(status, response)
        if int(text) > signed.head.size or 0 < int(text) == old_size:
            raise HistoryMismatch(int(text))
        old_size = int(text)
    raise SubmissionError(f"The witness rejected {_MAX_REQUEST_COUNT} old sizes (HTTP 409).")


async def _request_timestamp(
    client: httpx2.AsyncClient, cosigner: Cosigner, note: str
) -> tuple[Cosigned, int]:
    body, nonce = build_timestamp_request(note)
    status, response = await _post_body(client, cosigner.url, body, "application/timestamp-query")
    if status != 200:
        raise _make_status_error(status, response)
    cosigned = Cosigned(note, encode_base64(response))
    return cosigned, TimestampAuthority(cosigner.tsa_root or "").verify_time_ms(cosigned, nonce)


async def _post_body(
    client: httpx2.AsyncClient, url: str, body: bytes, content_type: str
) -> tuple[int, bytes]:
    data, headers = b"", {"Content-Type": content_type}
    async with client.stream("POST", url, content=body, headers=headers) as response:
        async for chunk in response.aiter_raw():  # raw, so that nothing is decompressed
            if len(data := data + chunk) > MAX_BODY_BYTES:
                raise SubmissionError(f"The response exceeds {MAX_BODY_BYTES >> 10} KiB.")
        return response.status_code, data


def _make_status_error(status: int, response: bytes) -> SubmissionError:
    text = response[:200].decode(errors="replace").strip()
    return SubmissionError(f"The response is unexpected (HTTP {status}: {text!r}).")

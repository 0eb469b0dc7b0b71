"""Configuring cosigners, their status, and the schedule of submissions."""

import re
from urllib.parse import urlsplit

import msgspec

from colibri.checkpoints.cosigners import Cosigner, CosignerFiles
from colibri.core.errors import Conflict, InvalidParams, NotFound
from colibri.core.times import format_timestamp, get_time_ms, parse_age
from colibri.projections.reader import LogReader
from colibri.store.location import Store
from colibri.witness.cosignatures import Cosigned
from colibri.witness.history import count_uncovered_events, is_log_prefix, read_latest_cosignatures
from colibri.witness.policy import TimeVerifier, find_time_ms, parse_tsa_root, parse_witness_key

_DEFAULT_WITNESS_INTERVAL = "1m"
_DEFAULT_TSA_INTERVAL = "10m"
_IDLE_INTERVAL_COUNT = 60
"""An idle log is submitted after this many intervals, which bounds the time of its next event."""
_MAX_RETRY_SECONDS = 60
_MAX_OUTAGE_MS = 3_600_000


class WitnessStatus(msgspec.Struct, frozen=True, kw_only=True):
    id: str
    url: str
    key: str | None
    """The witness's verifier key, or None for a timestamp authority."""
    description: str
    interval_seconds: float
    witnessed_size: int
    witnessed_at: str | None
    age_seconds: int | None
    """The age of the last cosignature."""
    error: str | None
    """The reason that the last submission failed."""
    failing_since: str | None

    def describe_outage(self) -> str | None:
        """Return a message if submissions have failed for over an hour."""
        cutoff = format_timestamp(get_time_ms() - _MAX_OUTAGE_MS)
        if self.failing_since is None or self.failing_since > cutoff:
            return None
        return f"Every submission to {self.url} has failed since {self.failing_since}. {self.error}"


def make_cosigner(url: str, key: str | None, tsa_root: str | None, every: str | None) -> Cosigner:
    """Validate and normalize the arguments of `add_witness`."""
    from colibri.witness.timestamps import TimestampAuthority

    if (key is None) == (tsa_root is None):
        raise InvalidParams(
            "Pass either key, for a witness, or tsa_root, for a timestamp authority."
        )
    default_interval = _DEFAULT_TSA_INTERVAL if key is None else _DEFAULT_WITNESS_INTERVAL
    if (seconds := parse_age("every", every or default_interval).total_seconds()) < 1:
        raise InvalidParams(f"every must be at least 1s; got {every!r:.80}.")
    url = _parse_url(url)
    if key is None:
        roots = TimestampAuthority(tsa_root or "").format_roots()
        return Cosigner(url=url, tsa_root=roots, interval_seconds=seconds)
    url = url.rstrip("/").removesuffix("/add-checkpoint")
    return Cosigner(url=url, key=str(parse_witness_key(key)), interval_seconds=seconds)


def _parse_url(url: str) -> str:
    try:
        parts = urlsplit(url := url.strip())
        is_valid = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        is_valid = False
    if not (is_valid and re.fullmatch("[!-~]{1,2000}", url)) or "@" in parts.netloc:
        raise InvalidParams("url must be an http or https URL in ASCII, without credentials.")
    return url


def add_cosigner(store: Store, cosigner: Cosigner) -> None:
    """Save `cosigner`, replacing the URL and interval of one with the same key or root."""
    files = CosignerFiles(store)
    if any(c.url == cosigner.url and c.id != cosigner.id for c in files.list_cosigners()):
        raise Conflict(f"{cosigner.url} is configured with another key or root; remove it first.")
    files.save_cosigner(cosigner)


def find_cosigner(store: Store, selector: str) -> Cosigner:
    """Return the cosigner whose id, URL, key or name is `selector`."""
    for cosigner in CosignerFiles(store).list_cosigners():
        key = cosigner.key or cosigner.id
        names = cosigner.id, cosigner.url.rstrip("/"), key, key.partition("+")[0]
        if selector in names or selector.rstrip("/") in names:
            return cosigner
    raise NotFound(f"No witness has the id, URL or key {selector!r:.200}; list the witnesses.")


def list_witness_statuses(reader: LogReader) -> list[WitnessStatus]:
    return [read_witness_status(reader, c) for c in CosignerFiles(reader.store).list_cosigners()]


def read_witness_status(reader: LogReader, cosigner: Cosigner) -> WitnessStatus:
    verifier: TimeVerifier = (
        parse_witness_key(cosigner.key) if cosigner.key else parse_tsa_root(cosigner.tsa_root or "")
    )
    size, time_ms = _find_last_cosignature(reader, cosigner, verifier)
    failure = CosignerFiles(reader.store).read_failure(cosigner)
    return WitnessStatus(
        id=cosigner.id,
        url=cosigner.url,
        key=cosigner.key,
        description=verifier.description,
        interval_seconds=cosigner.interval_seconds,
        witnessed_size=size,
        witnessed_at=format_timestamp(time_ms) if size else None,
        age_seconds=max(0, get_time_ms() - time_ms) // 1000 if size else None,
        error=failure.message if failure else None,
        failing_since=format_timestamp(failure.first_time_ms) if failure else None,
    )


def _find_last_cosignature(
    reader: LogReader, cosigner: Cosigner, verifier: TimeVerifier
) -> tuple[int, int]:
    """Return the size and time of the last valid cosignature, or zeros."""
    for entry, head in read_latest_cosignatures(reader, cosigner.id):
        time_ms = find_time_ms(verifier, Cosigned(entry.checkpoint, entry.token))
        if time_ms and is_log_prefix(reader, head):
            return head.size, time_ms
    return 0, 0


def list_due_cosigners(reader: LogReader) -> list[Cosigner]:
    """Return the cosigners to submit to now. Every process of the signer computes the same list."""
    files = CosignerFiles(reader.store)
    return [cosigner for cosigner in files.list_cosigners() if _is_due(reader, files, cosigner)]


def _is_due(reader: LogReader, files: CosignerFiles, cosigner: Cosigner) -> bool:
    now_ms, interval_ms = get_time_ms(), round(1000 * cosigner.interval_seconds)
    if failure := files.read_failure(cosigner):
        return abs(now_ms - failure.last_time_ms) >= min(interval_ms, 1000 * _MAX_RETRY_SECONDS)
    for entry, head in read_latest_cosignatures(reader, cosigner.id):
        if not count_uncovered_events(reader, head.size):
            interval_ms *= _IDLE_INTERVAL_COUNT
        start, end = format_timestamp(max(0, now_ms - interval_ms)), now_ms + interval_ms
        return not start < entry.timestamp < format_timestamp(end)
    return True

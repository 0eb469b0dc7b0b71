"""Incidents: reasons not to sign, saved outside the database so that no edit of it clears them."""

import msgspec

from colibri.core.errors import ColibriError
from colibri.core.findings import Finding
from colibri.core.logs import get_logger
from colibri.core.times import format_timestamp, get_time_ms
from colibri.projections.reader import LogReader
from colibri.store.anchor import Anchor

logger = get_logger("checkpoints")


class Incident(msgspec.Struct, frozen=True):
    kind: str = "altered"
    """The kind of the first finding that prevented signing."""
    message: str = "The incident file is corrupt."
    timestamp: str = "an unknown time"
    size: int = 0
    """The largest size that the log reached while it could not be signed."""
    root: str = ""


def read_incident(anchor: Anchor) -> Incident | None:
    if (text := anchor.read_incident()) is None:
        return None
    try:
        return msgspec.json.decode(text, type=Incident)
    except msgspec.DecodeError as error:
        logger.debug("Cannot decode %s: %s", anchor.incident_file, error)
        return Incident()


def save_incident(reader: LogReader, finding: Finding) -> None:
    """Save `finding`, or extend the open incident. The caller holds the anchor lock."""
    anchor = Anchor(reader.store.anchor_dir)
    incident = read_incident(anchor)
    if incident and incident.size >= reader.size:
        return
    incident = incident or Incident(finding.kind, finding.message, format_timestamp(get_time_ms()))
    try:
        reader.conn.make_durable()  # raises if this connection reads a file that was replaced
        root = reader.authenticate_log().log_root.hex()
        incident = msgspec.structs.replace(incident, size=reader.size, root=root)
        anchor.write_incident(msgspec.json.encode(incident).decode())
    except ColibriError as error:
        logger.warning("The incident was not saved: %s", error)


def find_incident(reader: LogReader) -> Finding | None:
    """Return a finding for an incident that is not yet acknowledged."""
    if (incident := read_incident(Anchor(reader.store.anchor_dir))) is None:
        return None
    return Finding(
        kind=incident.kind,
        place="the incident",
        message=f"Signing stopped at {incident.timestamp}, and the log then reached "
        f"{incident.size:,} events; it now has {reader.size:,}. Investigate, then run "
        f"`colibri acknowledge --reason TEXT`. The cause was: {incident.message}",
    )

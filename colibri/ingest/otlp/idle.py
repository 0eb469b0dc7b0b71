"""Find the sessions of traces that have stopped receiving spans."""

from colibri.core.entries import Record
from colibri.core.times import normalize_timestamp
from colibri.ingest.otlp.spans import SOURCE
from colibri.projections.definitions import SESSIONS
from colibri.projections.reader import LogReader

_HEAD_BATCH_SIZE = 512


def find_idle_traces(reader: LogReader, since: str, start_seq: int) -> tuple[list[str], int]:
    """Return the open sessions whose last record is from OTLP and not after `since`.

    Only sessions with an event from `start_seq` on are read. The second result is the `start_seq`
    for the next call, once the returned sessions are sealed.
    """
    idle_ids, next_seq = [], reader.size
    for heads in reader.iterate_recent_heads(SESSIONS, step=_HEAD_BATCH_SIZE):
        ids = [session_id for session_id, head in heads.items() if head.last_seq >= start_seq]
        for session_id, entry in reader.read_latest_entries(SESSIONS, ids).items():
            if isinstance(entry, Record) and entry.source == SOURCE:
                if normalize_timestamp(entry.timestamp) <= since:
                    idle_ids.append(session_id)
                else:
                    next_seq = min(next_seq, entry.seq)
        if len(ids) < len(heads):
            break
    return idle_ids, next_seq

"""The idempotent request that starts a session."""

from typing import Any

from colibri.append.batch import WriteBatch, hash_idempotency_key
from colibri.append.sessions import StartedSession, StartSession
from colibri.core.errors import InvalidParams, SessionExists
from colibri.core.limits import check_name
from colibri.core.sanitize import decode_salted_fields, encode_salted_fields
from colibri.projections.lookup import find_session_start


class StartSessionOnce(StartSession):
    """Return the existing session instead of raising SessionExists, if the same key started it."""

    def __init__(self, intent: str, *, idempotency_key: str, **fields: Any) -> None:
        super().__init__(intent, **fields)
        check_name("idempotency_key", idempotency_key)
        if self.session_id is None:
            raise InvalidParams("idempotency_key requires session_id.")
        self._idempotency_hash = hash_idempotency_key(self.agent_id or "", idempotency_key)
        content = decode_salted_fields(self.body) | {"idempotency_hash": self._idempotency_hash}
        del content["salt"]
        self.body = encode_salted_fields(content)

    def stage_events(self, batch: WriteBatch) -> StartedSession:
        from colibri.projections.contents import load_contents

        try:
            return super().stage_events(batch)
        except SessionExists:
            start = find_session_start(batch.reader, self.session_id or "", batch.entries)
            body = (
                dict(batch.bodies).get(start.seq) or next(load_contents(batch.reader, [start]))[2]
            )
            if decode_salted_fields(body).get("idempotency_hash") != self._idempotency_hash:
                raise
            return StartedSession(start.session_id, start.timestamp)

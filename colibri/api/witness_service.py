"""The witness that `colibri witness serve` exposes over HTTP."""

from colibri.witness.protocol import MAX_BODY_BYTES
from colibri.witness.service import Response, Witness

__all__ = ["MAX_BODY_BYTES", "Response", "Witness"]

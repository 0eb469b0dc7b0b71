"""The witnesses and timestamp authorities that a verification trusts and requires."""

import logging
from collections.abc import Iterable, Sequence
from typing import Protocol, TypedDict, Unpack

import msgspec

from colibri.core.errors import BadNote, InvalidParams
from colibri.core.times import parse_age, parse_timestamp
from colibri.witness.cosignatures import Cosigned, WitnessKey

logger = logging.getLogger("colibri.witness")


class TimeVerifier(Protocol):
    @property
    def description(self) -> str: ...

    def verify_time_ms(self, cosigned: Cosigned) -> int: ...


class WitnessOptions(TypedDict, total=False):
    witnesses: Sequence[str]
    """The verifier key of each required witness."""
    tsa_roots: Sequence[str]
    """The root certificates of each required timestamp authority, as PEM text."""
    witnessed_since: str | None
    """The earliest acceptable time of the latest cosignature."""
    max_delay: str | None
    """The longest acceptable age of an event at its first cosignature."""


class WitnessPolicy(msgspec.Struct, frozen=True):
    verifiers: tuple[TimeVerifier, ...] = ()
    witnessed_since: str | None = None
    max_delay_seconds: float | None = None


NO_WITNESSES = WitnessPolicy()


def parse_policy(**options: Unpack[WitnessOptions]) -> WitnessPolicy:
    if unknown_names := options.keys() - WitnessOptions.__optional_keys__:
        raise TypeError(f"Unexpected keyword argument {min(unknown_names)!r}.")
    verifiers = (
        *map(parse_witness_key, _list_texts("witnesses", options.get("witnesses", ()))),
        *map(parse_tsa_root, _list_texts("tsa_roots", options.get("tsa_roots", ()))),
    )
    since, delay = options.get("witnessed_since"), options.get("max_delay")
    if not verifiers and (since, delay) != (None, None):
        raise InvalidParams("witnessed_since and max_delay require a witness or a tsa_root.")
    return WitnessPolicy(
        verifiers,
        None if since is None else parse_timestamp("witnessed_since", since),
        None if delay is None else parse_age("max_delay", delay).total_seconds(),
    )


def parse_witness_key(text: str) -> WitnessKey:
    try:
        return WitnessKey.parse(text.removeprefix("\ufeff").strip())
    except BadNote:
        raise InvalidParams(
            "A witness's key must be its cosignature/v1 verifier key, name+id+base64, as "
            "`colibri witness serve` prints it. The log's own key is not one."
        ) from None


def parse_tsa_root(pem: str) -> TimeVerifier:
    from colibri.witness.timestamps import TimestampAuthority  # importing X.509 takes 100 ms

    return TimestampAuthority(pem)


def find_time_ms(verifier: TimeVerifier, cosigned: Cosigned) -> int | None:
    """Return the time at which `verifier` signed `cosigned`, or None if it did not."""
    try:
        return verifier.verify_time_ms(cosigned)
    except BadNote as error:
        logger.debug("Not signed by the %s: %s", verifier.description, error)
        return None


def _list_texts(field: str, values: Iterable[str]) -> list[str]:
    texts = [values] if isinstance(values, str) else list(values)
    if not all(isinstance(text, str) for text in texts):
        raise InvalidParams(f"{field} must be a list of strings; got {texts!r:.80}.")
    return texts

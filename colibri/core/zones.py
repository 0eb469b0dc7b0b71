"""Retention zones, derived from a record's position relative to the newest record."""

import msgspec

from colibri.core.limits import check_count

ZONES = ("hot", "warm", "cold")


class ZoneBounds(msgspec.Struct, frozen=True):
    """The last position of the hot zone and of the warm zone."""

    hot: int = 100
    warm: int = 1000

    def __post_init__(self) -> None:
        check_count("the hot bound", self.hot, 0)
        check_count("the warm bound", self.warm, self.hot)


DEFAULT_BOUNDS = ZoneBounds()


def compute_zone(
    position: int, bounds: ZoneBounds = DEFAULT_BOUNDS, *, sealed: bool = False
) -> str:
    """Return the zone at `position` (1 is the newest). A `sealed` action is never hot."""
    check_count("position", position, 1)
    if position > bounds.warm:
        return "cold"
    return "warm" if sealed or position > bounds.hot else "hot"


def compute_zone_sizes(length: int, bounds: ZoneBounds) -> tuple[int, int, int]:
    """Return the hot, warm and cold record counts of a chain of `length` records."""
    hot, not_cold = min(length, bounds.hot), min(length, bounds.warm)
    return hot, not_cold - hot, length - not_cold

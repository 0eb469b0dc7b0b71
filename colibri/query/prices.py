"""List prices per token, from the data that is bundled with genai-prices. Nothing is fetched."""

from datetime import datetime
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo, ModelPrice

_MAX_CACHED_MODELS = 1024


class Rates(NamedTuple):
    """US dollars per token, in the order of USAGE_FIELDS."""

    input: float
    output: float
    cache_read: float
    cache_write: float
    cache_write_1h_surcharge: float
    """Added to `cache_write`, whose count includes the one-hour writes."""


class PriceList:
    """The rates of one model, which depend on the time and on the size of a call's prompt."""

    def __init__(self, model: "ModelInfo") -> None:
        self._model = model
        self._rates: dict[tuple[int, int], Rates | None] = {}
        conditions = model.prices if isinstance(model.prices, list) else []
        self.period_chars = len("YYYY-MM-DD") if conditions else 0
        """The length of the prefix of a timestamp that determines the rates."""
        if any(hasattr(price.constraint, "start_time") for price in conditions):
            self.period_chars = len("YYYY-MM-DDTHH:MM")

    def get_rates(self, time: datetime, prompt_size: int) -> Rates | None:
        """Return None if the price is not a function of tokens alone."""
        prices = self._model.get_prices(time)
        if (key := (id(prices), prompt_size)) not in self._rates:
            self._rates[key] = _compute_rates(prices, prompt_size)
        return self._rates[key]


def _compute_rates(prices: "ModelPrice", prompt_size: int) -> Rates | None:
    from genai_prices.types import TieredPrices

    def get_rate(name: str) -> float | None:
        price = getattr(prices, f"{name}_mtok")
        if isinstance(price, TieredPrices):
            price = [price.base, *(t.price for t in price.tiers if prompt_size > t.start)][-1]
        return None if price is None else float(price) / 1e6

    if (input_rate := get_rate("input")) is None or prices.requests_kcount:
        return None
    # Cached tokens without a price of their own are billed as input.
    cache_rates = (get_rate(name) for name in ("cache_read", "cache_write"))
    cache_read, cache_write = (input_rate if rate is None else rate for rate in cache_rates)
    one_hour_rate = get_rate("cache_write_1h")
    surcharge = 0 if one_hour_rate is None else one_hour_rate - cache_write
    return Rates(input_rate, get_rate("output") or 0, cache_read, cache_write, surcharge)


@lru_cache(maxsize=_MAX_CACHED_MODELS)
def find_price_list(model: str | None) -> PriceList | None:
    """Return the prices of `model` or `PROVIDER/MODEL`, or None if it is unknown."""
    if not model:
        return None
    from genai_prices import Usage, calc_price

    provider, _, name = model.partition("/")
    for provider_id, model_ref in [(provider, name)] * bool(name) + [(None, model)]:
        try:
            return PriceList(calc_price(Usage(), model_ref, provider_id=provider_id).model)
        except LookupError:
            continue
    return None

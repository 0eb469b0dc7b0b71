"""The counts, activity and cost that the viewer's overview charts."""

from collections import defaultdict
from datetime import date, timedelta
from typing import NamedTuple

from colibri.api.health import Health, HourlyActivity, read_activity, read_health
from colibri.core.times import format_timestamp, get_time_ms
from colibri.projections.reader import LogReader
from colibri.query.usage import Usage, read_usage_items, sum_usage

_CHARTED_DAY_COUNT = 30


class DailyUsage(NamedTuple):
    days: dict[str, dict[str, Usage]]
    """Each model's usage on each UTC day, up to the latest day with activity."""
    models: dict[str, Usage]
    """Each model's usage over those days, the most expensive first."""
    total: Usage
    verified: bool


class Statistics(NamedTuple):
    health: Health
    hours: list[HourlyActivity]
    usage: DailyUsage


def read_statistics(reader: LogReader) -> Statistics:
    """`reader` must not be in a snapshot."""
    health = read_health(reader)
    with reader.snapshot():
        hours = read_activity(reader)
        return Statistics(health, hours, _read_daily_usage(reader, _find_last_day(hours)))


def _find_last_day(hours: list[HourlyActivity]) -> date:
    """Return the latest day with an action, or else today. An imported time can be invalid."""
    today = format_timestamp(get_time_ms())[:10]
    for hour in reversed(hours):
        if hour.kind == "action" and "1970" <= hour.hour[:10] <= today:
            try:
                return date.fromisoformat(hour.hour[:10])
            except ValueError:
                continue
    return date.fromisoformat(today)


def _read_daily_usage(reader: LogReader, last_day: date) -> DailyUsage:
    days = [str(last_day - timedelta(n)) for n in reversed(range(_CHARTED_DAY_COUNT))]
    items, verified = read_usage_items(reader, {"since": days[0], "until": days[-1]})
    by_model, by_day_and_model = defaultdict(list), defaultdict(list)
    for item in items:
        model = item.action.model or "unknown"
        by_model[model].append(item)
        by_day_and_model[item.quarter_hour[:10], model].append(item)
    totals = {model: sum_usage(group) for model, group in by_model.items()}
    models = sorted(totals, key=lambda model: (-(totals[model].cost_usd or 0), model))
    return DailyUsage(
        {
            day: {m: sum_usage(group) for m in models if (group := by_day_and_model.get((day, m)))}
            for day in days
        },
        {model: totals[model] for model in models},
        sum_usage(items),
        verified,
    )

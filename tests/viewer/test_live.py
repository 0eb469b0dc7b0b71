from colibri.api.browsing import LogBrowser
from colibri.viewer import live
from tests.support.stores import record_thought


async def test_slow_statistics_are_refreshed_after_the_response(log, monkeypatch):
    monkeypatch.setattr(live, "_MAX_INLINE_READ_SECONDS", -1)
    changes = []
    cache = live.StatisticsCache(LogBrowser(log), lambda: changes.append(True))
    await cache.get_statistics()
    await record_thought(log)
    statistics, refresh = await cache.get_statistics()
    assert statistics["health"].thought_count == 0
    await refresh()
    statistics, _ = await cache.get_statistics()
    assert statistics["health"].thought_count == 1
    assert changes == [True]

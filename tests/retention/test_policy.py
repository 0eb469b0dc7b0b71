from colibri.append import batch
from colibri.core.times import get_time_ms
from colibri.retention import policy
from tests.support.retention import get_content_states
from tests.support.stores import record_thought

YEAR_MS = 365 * 86_400_000


async def test_record_is_never_older_than_a_preceding_event(log, monkeypatch):
    now_ms = get_time_ms()
    for years in 0, -3, 2, -3:
        monkeypatch.setattr(batch, "get_time_ms", lambda years=years: now_ms + years * YEAR_MS)
        await record_thought(log)
    assert (await log.retain(discard=True, older_than="2y")).discarded_count == 0
    monkeypatch.setattr(policy, "get_time_ms", lambda: now_ms + 3 * YEAR_MS)
    report = await log.retain(discard=True, older_than="2y")
    assert await get_content_states(log) == "eepp"
    assert "in the future" in report.warnings[0]

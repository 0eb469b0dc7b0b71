"""Helpers that run searches and update the search index."""

from functools import partial

import colibri
from colibri.projections.search_index import read_indexed_size, update_index


async def record_texts(log, texts, task_id="t1"):
    return await log.record_thoughts(colibri.NewThought("plan", task_id, "a1", t) for t in texts)


async def search_contents(log, query, **filters):
    return [hit.content for hit in (await log.search(query, limit=1000, **filters)).records]


async def build_index(log, **options):
    async for _ in log.runtime.run_job(partial(update_index, **options), write=True):
        pass


async def get_indexed_size(log):
    return await log.runtime.run_in_snapshot(read_indexed_size)

"""Collect the results of every query, and generate single-cell modifications of a store."""

import msgspec

from tests.support.stores import connect_database

_VOLATILE_FIELDS = (
    "duration_ms",
    "size_bytes",
    "projection_lag",
    "audit_time_ms",
    "generation_time_ms",
)


async def collect_query_results(log, ids):
    tasks, sessions = (await log.list_tasks()).tasks, (await log.list_sessions()).sessions
    results = [tasks, sessions, await log.health(), await log.checkpoint(since_size=1)]
    results += [event async for event in log.follow(live=False)]
    results += [
        await log.list_records(kind=kind, since="2020-01-01") for kind in ("thought", "action")
    ]
    for task_id in [task.task_id for task in tasks] + ["never"]:
        results.append(await log.list_records(task_id=task_id, kind="all"))
        results += [await log.chain_head(task_id), await log.verify(task_id)]
    for session in sessions:
        results.append(await log.list_records(session_id=session.session_id, kind="all"))
    for id in ids:
        results += [await log.get_record(id), await log.prove(id)]
    return [
        {name: value for name, value in result.items() if name not in _VOLATILE_FIELDS}
        if isinstance(result, dict)
        else result
        for result in msgspec.to_builtins(results)
    ]


def generate_cell_changes(db):
    """Yield SQL that deletes each row, and that changes the value or type of each cell."""
    with connect_database(db) as conn:
        table_rows = conn.execute(
            "SELECT name FROM pragma_table_list WHERE type IN ('table', 'shadow')"
        )
        tables = {}
        for (table,) in table_rows.fetchall():
            if not table.startswith("sqlite_"):
                rows = conn.execute(f"SELECT * FROM {table}")
                tables[table] = [column[0] for column in rows.description], rows.fetchall()
    for table, (columns, rows) in tables.items():
        where = " AND ".join(f'"{column}" IS ?' for column in columns)
        for row in rows:
            yield table, f"DELETE FROM {table} WHERE {where}", row
            for column, value in zip(columns, row, strict=True):
                for other in _list_other_values(value):
                    yield table, f'UPDATE {table} SET "{column}" = ? WHERE {where}', (other, *row)


def _list_other_values(value):
    if isinstance(value, int):
        return [value - 1, value + 1000, "x"]
    if isinstance(value, str):
        middle = len(value) // 2
        return [value[:middle] + "~" + value[middle + 1 :], value.encode()]
    if value:
        return [value[:-1] + bytes([value[-1] ^ 1]), 7]
    return [1]

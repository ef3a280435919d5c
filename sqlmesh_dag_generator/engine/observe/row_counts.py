"""DuckDB gives the number of written rows as a result, where SQLMesh does not look for it."""

from __future__ import annotations

from contextlib import suppress
from typing import Any


def count_rows(adapter: Any) -> None:
    """Just after a statement whose rows SQLMesh wants counted, and whose result it never reads."""
    if adapter.dialect != "duckdb" or adapter.SUPPORTS_QUERY_EXECUTION_TRACKING:
        return
    # A count is not worth failing for.
    with suppress(Exception):
        if adapter._query_execution_tracker.is_tracking():
            [(rows,)] = adapter.cursor.fetchall()
            adapter._record_execution_stats("", int(rows))

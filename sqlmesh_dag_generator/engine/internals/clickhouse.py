"""Makes a write to ClickHouse happen once, or else fail.

SQLMesh ignores an error of the `EXCHANGE TABLES` that publishes a table. And older releases of the
driver send a statement again if its reply is lost, which doubles an INSERT and undoes an exchange.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import wraps
from typing import Any

from sqlmesh.core.engine_adapter.clickhouse import ClickhouseEngineAdapter

from sqlmesh_dag_generator.engine.internals import relies_on
from sqlmesh_dag_generator.engine.internals.connections import execute_of
from sqlmesh_dag_generator.errors import RunError

relies_on(ClickhouseEngineAdapter, "_execute")

_WRITE = re.compile(r"\s*(?:/\*(?:[^*]|\*(?!/))*\*/\s*)*(INSERT|EXCHANGE|RENAME|ALTER)\b", re.I)


class _OneRequest:
    """Stands in for the driver's pool of HTTP connections."""

    def __init__(self, pool: Any) -> None:
        self.pool, self.has_sent = pool, False

    def __getattr__(self, name: str) -> Any:
        return getattr(self.pool, name)

    # The driver keeps a pool's age in a dictionary.
    def __hash__(self) -> int:
        return hash(self.pool)

    def __eq__(self, other: object) -> bool:
        return self.pool is other

    def request(self, *args: Any, **kwargs: Any) -> Any:
        if self.has_sent:
            raise RunError("ClickHouse did not confirm a write, so it may or may not have run.")
        self.has_sent = True
        return self.pool.request(*args, **kwargs)


def _once(send: Callable[..., None]) -> Callable[..., None]:
    @wraps(send)
    def execute(adapter: Any, sql: str, *args: Any, **kwargs: Any) -> None:
        adapter.cursor.sql_in_progress = sql
        if not (write := _WRITE.match(sql)):
            return send(adapter, sql, *args, **kwargs)
        client = adapter.cursor.client
        pool, client.http = client.http, _OneRequest(client.http)
        try:
            return send(adapter, sql, *args, **kwargs)
        except Exception as error:
            # Where the exchange is not implemented, SQLMesh renames the tables.
            if write[1].upper() == "EXCHANGE" and "NOT_IMPLEMENTED" not in str(error):
                raise RunError(f"The new rows could not be swapped in: {error}") from error
            raise
        finally:
            client.http = pool

    return execute


ClickhouseEngineAdapter._execute = _once(execute_of(ClickhouseEngineAdapter))  # type: ignore[method-assign]


def sql_in_progress(cursor: Any) -> str:
    """The driver learns a statement's id only from its reply."""
    return getattr(cursor, "sql_in_progress", "")

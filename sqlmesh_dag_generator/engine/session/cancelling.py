"""Each driver's way to cancel, from another thread, the query that a connection is running."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import closing
from typing import Any


def cancel(engine: str, pool: Any, cursor: Any) -> None:
    """`cursor` is one that `pool` gave out."""
    _WAYS.get(engine, _through_the_cursor)(pool, cursor)


def _through_the_cursor(pool: Any, cursor: Any) -> None:
    """DuckDB interrupts, most drivers cancel a cursor, and Postgres's cancels a connection."""
    connection = getattr(cursor, "connection", None)
    for owner, method in ((cursor, "interrupt"), (cursor, "cancel"), (connection, "cancel")):
        if hasattr(owner, method):
            getattr(owner, method)()
            return


def _mysql(pool: Any, cursor: Any) -> None:
    with closing(pool._connection_factory()) as other:
        other.cursor().execute(f"KILL QUERY {cursor.connection.thread_id():d}")


def _snowflake(pool: Any, cursor: Any) -> None:
    # By session, since a cursor learns its query's id only when the query has ended.
    connection = cursor.connection
    with closing(connection.cursor()) as other:
        other.execute(f"SELECT SYSTEM$CANCEL_ALL_QUERIES({connection.session_id:d})")


def _bigquery(pool: Any, cursor: Any) -> None:
    # SQLMesh starts jobs past the cursor, and keeps each thread's latest in the pool.
    for job in pool.get_all_attributes("query_job"):
        if job and job.state != "DONE":
            job.cancel()


_WAYS: dict[str, Callable[[Any, Any], None]] = {
    "bigquery": _bigquery,
    "mysql": _mysql,
    "snowflake": _snowflake,
}

"""Each driver's way to cancel, from another thread, the query that a connection is running."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import closing
from typing import Any


def cancel(engine: str, pool: Any, cursor: Any, thread: int) -> None:
    """`cursor` is the one that `pool` gave to that thread."""
    if engine == "bigquery":
        _bigquery(pool, thread)
    else:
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


def _bigquery(pool: Any, thread: int) -> None:
    # SQLMesh starts jobs past the cursor, and keeps each thread's latest in the pool.
    by_thread = getattr(pool, "_thread_attributes", None)
    job = (
        pool.get_attribute("query_job")
        if by_thread is None
        else by_thread.get(thread, {}).get("query_job")
    )
    if job and job.state != "DONE":
        job.cancel()


_WAYS: dict[str, Callable[[Any, Any], None]] = {
    "mysql": _mysql,
    "snowflake": _snowflake,
}

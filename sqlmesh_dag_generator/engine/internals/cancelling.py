"""Watches the statements that an adapter sends, and cancels one from another thread."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, closing, nullcontext
from functools import partial, wraps
from typing import Any

from sqlmesh.core.engine_adapter.base import EngineAdapter
from sqlmesh.engines.spark.db_api.spark_session import SparkSessionCursor
from sqlmesh.utils.connection_pool import ThreadLocalConnectionPool

from sqlmesh_dag_generator.engine.internals import relies_on
from sqlmesh_dag_generator.engine.internals.clickhouse import sql_in_progress
from sqlmesh_dag_generator.engine.internals.connections import pool_of
from sqlmesh_dag_generator.engine.running import kill, running_statements
from sqlmesh_dag_generator.protocol.messages import new_id

relies_on(ThreadLocalConnectionPool, "get get_cursor commit _thread_attributes")
relies_on(SparkSessionCursor, "_spark")

Cancel = Callable[[], None]
#: Makes a second adapter for the same warehouse, with connections of its own.
Another = Callable[[], EngineAdapter]


def watch_pool(
    adapter: EngineAdapter,
    before_use: Callable[[Any], None],
    on_use: Callable[[Any, Any], None],
    before_commit: Callable[[], None],
    around_statement: Callable[[Any], AbstractContextManager[None]],
) -> None:
    """`on_use` gets the pool and the cursor before each statement, and the others the pool."""
    pool = pool_of(adapter)
    kind = type(pool)

    def get_cursor() -> Any:
        before_use(pool)
        on_use(pool, cursor := kind.get_cursor(pool))
        return cursor

    def get() -> Any:
        before_use(pool)
        on_use(pool, None)
        return kind.get(pool)

    def commit() -> None:
        before_commit()
        kind.commit(pool)

    pool.get_cursor, pool.commit = get_cursor, commit
    pool.around_statement = partial(around_statement, pool)
    if adapter.dialect == "bigquery":
        # Its statements go to the connection's client, and use no cursor.
        pool.get = get


def _install() -> None:
    execute = EngineAdapter.execute

    @wraps(execute)
    def watched(adapter: EngineAdapter, *args: Any, **kwargs: Any) -> None:
        with getattr(pool_of(adapter), "around_statement", nullcontext)():
            execute(adapter, *args, **kwargs)

    EngineAdapter.execute = watched  # type: ignore[method-assign,assignment]


_install()


def canceller(engine: str, pool: Any, cursor: Any, another: Another) -> Cancel:
    """Call it on the thread that uses the cursor, before the cursor's first statement."""
    if isinstance(cursor, SparkSessionCursor):
        return _spark(cursor._spark)
    if engine == "bigquery":
        return partial(_bigquery, pool, threading.get_ident())
    if engine == "snowflake":
        return partial(_snowflake, cursor)
    if engine == "clickhouse":
        return partial(_clickhouse, cursor, another)
    if engine == "mysql":
        return partial(_from_outside, another, f"KILL QUERY {cursor.connection.thread_id():d}")
    if engine in _BY_SESSION and not hasattr(cursor, "cancel"):
        ask, order = _BY_SESSION[engine]
        cursor.execute(ask)
        return partial(_from_outside, another, order.format(int(cursor.fetchall()[0][0])))
    return partial(_through_the_cursor, cursor)


#: For drivers that cannot cancel: how a session learns its id, and how another one ends its query.
_BY_SESSION = {
    "redshift": ("SELECT pg_backend_pid()", "SELECT pg_cancel_backend({})"),
    "tsql": ("SELECT @@SPID", "KILL {}"),
}


def _through_the_cursor(cursor: Any) -> None:
    """DuckDB interrupts, most drivers cancel a cursor, and Postgres's cancels a connection."""
    connection = getattr(cursor, "connection", None)
    for owner, method in ((cursor, "interrupt"), (cursor, "cancel"), (connection, "cancel")):
        if hasattr(owner, method):
            getattr(owner, method)()
            return


def _from_outside(another: Another, order: str) -> None:
    with closing(another()) as other:
        # SQL Server refuses KILL in a transaction, and pymssql begins one unasked.
        if callable(autocommit := getattr(other.connection, "autocommit", None)):
            autocommit(True)
        other.cursor.execute(order)


def _clickhouse(cursor: Any, another: Another) -> None:
    # The text has the id of this task's run. The driver turns %% into %.
    if sql := sql_in_progress(cursor).replace("%%", "%"):
        with closing(another()) as other:
            for query_id, text in running_statements(other).items():
                if text.replace("%%", "%").startswith(sql):
                    kill(other, query_id)


def _spark(session: Any) -> Cancel:
    name = f"sqlmesh-{new_id()}"
    # Spark Connect has tags, and no context.
    if type(session).__module__.startswith("pyspark.sql.connect"):
        session.addTag(name)
        return partial(session.interruptTag, name)
    session.sparkContext.setJobGroup(name, "SQLMesh", interruptOnCancel=True)
    return partial(session.sparkContext.cancelJobGroup, name)


def _snowflake(cursor: Any) -> None:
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

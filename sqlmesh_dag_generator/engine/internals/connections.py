"""Changes to SQLMesh's connections: driver options, use from several threads, and cancelling."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, nullcontext, suppress
from copy import copy
from typing import Any

from sqlglot import exp
from sqlmesh.core.config import Config
from sqlmesh.core.config.connection import BaseDuckDBConnectionConfig, ConnectionConfig
from sqlmesh.core.engine_adapter.base import EngineAdapter
from sqlmesh.utils.connection_pool import ThreadLocalConnectionPool

from sqlmesh_dag_generator.engine.internals import relies_on
from sqlmesh_dag_generator.errors import ProjectConfigError

relies_on(ConnectionConfig, "_connection_factory_with_kwargs _engine_adapter")
relies_on(BaseDuckDBConnectionConfig, "_data_file_to_adapter")
relies_on(EngineAdapter, "_connection_pool _pre_ping _data_object_cache")
relies_on(ThreadLocalConnectionPool, "_thread_cursors _thread_cursors_lock _thread_attributes")
relies_on(ThreadLocalConnectionPool, "_thread_connections _thread_connections_lock")
relies_on(ThreadLocalConnectionPool, "_discard_transaction _connection_factory")
relies_on(ThreadLocalConnectionPool, "get get_cursor commit close_all")

_IDLE_SECONDS = 0.5

#: The setting that names the default catalog, where that is not `database`.
_CATALOG = {
    "bigquery": "project",
    "databricks": "catalog",
    "spark": "catalog",
    "gcp_postgres": "db",
}


def adapter_class(config: ConnectionConfig) -> type[EngineAdapter]:
    return config._engine_adapter


def pool_of(adapter: EngineAdapter) -> Any:
    """Returns the adapter's connection pool, which its clones share."""
    return adapter._connection_pool


def in_transaction(adapter: EngineAdapter) -> bool:
    return pool_of(adapter).is_transaction_active


def _never_left_open(plain: Any) -> Any:
    """SQLMesh rolls back only on `Exception`, and still counts a failed commit's as open.

    It would then commit nothing more on that connection, and say nothing.
    """

    @contextmanager
    def transaction(adapter: EngineAdapter, *args: Any, **kwargs: Any) -> Iterator[None]:
        is_outer = adapter.SUPPORTS_TRANSACTIONS and not in_transaction(adapter)
        try:
            with plain(adapter, *args, **kwargs):
                yield
        except BaseException:
            if is_outer and in_transaction(adapter):
                pool_of(adapter).close()
            raise

    return transaction


EngineAdapter.transaction = _never_left_open(EngineAdapter.transaction)  # type: ignore[method-assign]


@contextmanager
def transaction(adapter: EngineAdapter) -> Iterator[None]:
    """As SQLMesh's, but on DuckDB too."""
    able = copy(adapter)
    vars(able)["SUPPORTS_TRANSACTIONS"] = adapter.SUPPORTS_TRANSACTIONS or able.DIALECT == "duckdb"
    try:
        with able.transaction():
            yield
    except BaseException:
        # It may remember a table whose creation was rolled back.
        adapter._data_object_cache.clear()
        raise


def ping_before_use(adapter: EngineAdapter) -> None:
    """Makes it connect again if the server has ended a connection that was idle."""
    ping, used = adapter.ping, threading.local()

    def ping_if_idle() -> None:
        before, used.at = getattr(used, "at", None), time.monotonic()
        if before is None or used.at - before > _IDLE_SECONDS:
            ping()

    adapter._pre_ping, vars(adapter)["ping"] = True, ping_if_idle


def close_duckdb_adapters() -> None:
    """SQLMesh keeps these by path, even a relative one, for the life of the process."""
    adapters = BaseDuckDBConnectionConfig._data_file_to_adapter
    for adapter in adapters.values():
        adapter.close()
    adapters.clear()


def pass_to_driver(config: ConnectionConfig, options: Mapping[str, Any]) -> None:
    """Sets options for this connection alone. A variable such as PGSSLCERT would reach all."""

    def factory(plain: Callable[[], Any]) -> Callable[[], Any]:
        connect = plain()

        def with_options() -> Any:
            connection = connect(**options)
            # Before 1.2, PyMySQL goes on in the clear if the server offers no TLS.
            if config.type_ == "mysql" and "ssl" in options and not connection._secure:
                connection.close()
                raise ConnectionError("TLS is required, and the server does not offer it")
            return connection

        return with_options

    _replace_factory(config, factory)


def keep_offline(config: ConnectionConfig, gateway: str) -> None:
    """Refuses to connect while a project is read. Some adapters would look for credentials."""

    def refuse() -> Any:
        where = f'the gateway "{gateway}"' if gateway else "the project"
        raise ProjectConfigError(
            f"The {config.type_} connection of {where} does not name its catalog, so SQLMesh would "
            "have to connect just to read the project, which happens in every parse. Set "
            f"`{_CATALOG.get(config.type_, 'database')}` in that connection."
        )

    # DuckDB needs no server to tell its catalog.
    if not isinstance(config, BaseDuckDBConnectionConfig):
        _replace_factory(config, lambda plain: refuse)


def _replace_factory(config: ConnectionConfig, factory: Callable[[Any], Any]) -> None:
    base: Any = type(config)

    def connection_factory(self: ConnectionConfig) -> Any:
        return factory(lambda: base._connection_factory_with_kwargs.fget(self))

    members = {"_connection_factory_with_kwargs": property(connection_factory)}
    own = type(base.__name__, (base,), {**members, "__module__": __name__})
    object.__setattr__(config, "__class__", own)


def connect_by_thread(configs: Iterable[Config]) -> None:
    """With `concurrent_tasks: 1`, SQLMesh would give all threads the same connection."""
    for config in configs:
        connections = [config.default_connection]
        for gateway in config.gateways.values():
            connections += [gateway.connection, gateway.state_connection]
        for connection in filter(None, connections):
            connection.concurrent_tasks = max(connection.concurrent_tasks, 2)


def spare_living_threads(adapter: Any) -> None:
    """After a model, SQLMesh closes all other threads' connections. Close only ended threads'."""
    pool = adapter._connection_pool
    if not hasattr(pool, "_thread_cursors"):
        return

    def close_all(exclude_calling_thread: bool = False) -> None:
        if not exclude_calling_thread:
            return type(pool).close_all(pool)
        # Some pools have one connection, and a cursor for each thread.
        connections = getattr(pool, "_thread_connections", {})
        with pool._thread_cursors_lock, getattr(pool, "_thread_connections_lock", nullcontext()):
            living = {thread.ident for thread in threading.enumerate()}
            for ended in {*pool._thread_cursors, *connections} - living:
                pool._discard_transaction(ended)
                pool._thread_attributes.pop(ended, None)
                with suppress(Exception):
                    connections.pop(ended, pool._thread_cursors.pop(ended, None)).close()
        return None

    pool.close_all = close_all


def watch_pool(
    adapter: EngineAdapter,
    before_use: Callable[[Any], None],
    on_use: Callable[[Any, Any], None],
    before_commit: Callable[[], None],
) -> None:
    """`before_use` gets the pool before each statement, and `on_use` the pool and the cursor."""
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
    if adapter.dialect == "bigquery":
        # Its statements go to the connection's client, and use no cursor.
        pool.get = get


def cancel(engine: str, pool: Any, cursor: Any, thread: int) -> None:
    """Cancels the query that another thread is running on this cursor of the pool."""
    if engine == "bigquery":
        _bigquery(pool, thread)
    else:
        _CANCELLERS.get(engine, _through_the_cursor)(pool, cursor)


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


_CANCELLERS: dict[str, Callable[[Any, Any], None]] = {
    "mysql": _mysql,
    "snowflake": _snowflake,
}


relies_on(EngineAdapter, "_get_source_queries")


def as_queries(
    adapter: EngineAdapter, query_or_df: Any, columns: dict[str, exp.DataType], table: exp.Table
) -> Iterator[Any]:
    """Yields a model's rows as the queries from which SQLMesh would insert them."""
    if isinstance(query_or_df, exp.Query):
        yield query_or_df
    elif getattr(query_or_df, "empty", None) is not True:
        given = {name: kind for name, kind in columns.items() if name in query_or_df.columns}
        for source in adapter._get_source_queries(query_or_df, given or columns, table):
            with source as query:
                yield query

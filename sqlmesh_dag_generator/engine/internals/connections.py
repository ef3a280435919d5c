"""Changes to SQLMesh's connections: when and how they connect, and use from several threads."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from copy import copy
from functools import cache, cached_property
from typing import Any

from sqlglot import exp
from sqlmesh.core.config import Config
from sqlmesh.core.config.connection import BaseDuckDBConnectionConfig, ConnectionConfig
from sqlmesh.core.engine_adapter.base import EngineAdapter
from sqlmesh.core.engine_adapter.databricks import DatabricksEngineAdapter
from sqlmesh.utils.connection_pool import ThreadLocalConnectionPool

from sqlmesh_dag_generator.engine.internals import relies_on
from sqlmesh_dag_generator.errors import ProjectConfigError

relies_on(ConnectionConfig, "_connection_factory_with_kwargs _engine_adapter")
relies_on(BaseDuckDBConnectionConfig, "_data_file_to_adapter")
relies_on(EngineAdapter, "_connection_pool _execute _pre_ping _data_object_cache")
relies_on(ThreadLocalConnectionPool, "_thread_cursors _thread_cursors_lock _thread_attributes")
relies_on(ThreadLocalConnectionPool, "_thread_connections _thread_connections_lock")
relies_on(ThreadLocalConnectionPool, "_discard_transaction close_all")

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


def execute_of(owner: Any) -> Callable[..., Any]:
    """Returns the class's `_execute`. An inherited one is looked up late, as it may be patched."""

    def inherited(adapter: Any, *args: Any, **kwargs: Any) -> Any:
        return super(owner, adapter)._execute(*args, **kwargs)

    return vars(owner).get("_execute", inherited)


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


def pass_to_driver(
    config: ConnectionConfig, latest: Callable[[], tuple[ConnectionConfig, Mapping[str, Any]]]
) -> None:
    """Each new connection asks for its settings, and for options that SQLMesh has no field for.

    They are for this connection alone. A variable such as PGSSLCERT would reach all.
    """

    def connect() -> Any:
        current, options = latest()
        connection = current._connection_factory_with_kwargs(**options)
        # Before 1.2, PyMySQL goes on in the clear if the server offers no TLS.
        if config.type_ == "mysql" and "ssl" in options and not connection._secure:
            connection.close()
            raise ConnectionError("TLS is required, and the server does not offer it")
        return connection

    _replace_factory(config, lambda plain: connect)


def connect_on_first_use(config: ConnectionConfig) -> None:
    """SQLMesh makes an adapter for every gateway, and some would start Spark or log in for that."""

    def factory(plain: Callable[[], Any]) -> Callable[[], Any]:
        connector = cache(plain)
        return lambda: connector()()

    if not isinstance(config, BaseDuckDBConnectionConfig):
        _replace_factory(config, factory)


relies_on(DatabricksEngineAdapter, "_set_spark_engine_adapter_if_needed close")


def _start_databricks_connect_on_first_use() -> None:
    """Where `databricks-connect` is installed, making the adapter would connect twice."""
    kind: Any = DatabricksEngineAdapter
    start, close = getattr(kind, "_set_spark_engine_adapter_if_needed", None), kind.close

    def on_first_use(adapter: Any) -> Any:
        assert start
        try:
            start(adapter)
        except BaseException:
            del vars(adapter)["_spark_engine_adapter"]
            raise
        return vars(adapter)["_spark_engine_adapter"]

    def close_if_started(adapter: Any) -> Any:
        return (close if "_spark_engine_adapter" in vars(adapter) else EngineAdapter.close)(adapter)

    if start:
        kind._set_spark_engine_adapter_if_needed = lambda adapter: None
        kind._spark_engine_adapter = cached_property(on_first_use)
        kind._spark_engine_adapter.__set_name__(kind, "_spark_engine_adapter")
        kind.close = close_if_started


_start_databricks_connect_on_first_use()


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

"""Makes a session's connections fit for several models at once, each on a thread."""

from __future__ import annotations

import threading
from collections.abc import Iterable
from contextlib import nullcontext, suppress
from typing import Any

from sqlmesh.core.config import Config


def connect_by_thread(configs: Iterable[Config]) -> None:
    """With `concurrent_tasks: 1`, SQLMesh would give all threads the same connection."""
    for config in configs:
        connections = [config.default_connection]
        for gateway in config.gateways.values():
            connections += [gateway.connection, gateway.state_connection]
        for connection in filter(None, connections):
            connection.concurrent_tasks = max(connection.concurrent_tasks, 2)


def spare_living_threads(adapter: Any) -> None:
    """After a model, SQLMesh closes the connections of all other threads, taking them for ended."""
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

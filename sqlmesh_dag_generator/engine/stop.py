"""Stopping work from another thread: cancel what is running, and let nothing new begin."""

from __future__ import annotations

import logging
import threading
from typing import Any

from sqlmesh_dag_generator.errors import RunError

log = logging.getLogger(__name__)


class Stopped(RunError):
    def __init__(self) -> None:
        super().__init__("The task was stopped before its work was done.")


class Stop:
    def __init__(self) -> None:
        self._event = threading.Event()
        self._cursors: dict[tuple[int, int], Any] = {}

    @property
    def requested(self) -> bool:
        return self._event.is_set()

    def request(self) -> None:
        self._event.set()

    def raise_if_requested(self) -> None:
        if self.requested:
            raise Stopped

    def sleep(self, seconds: float) -> None:
        if self._event.wait(seconds):
            raise Stopped

    def guard(self, pool: Any) -> None:
        """Watches an adapter's connection pool, which the adapter's clones share."""
        get_cursor = type(pool).get_cursor

        def guarded() -> Any:
            self.raise_if_requested()
            cursor = self._cursors[id(pool), threading.get_ident()] = get_cursor(pool)
            return cursor

        pool.get_cursor = guarded

    def cancel_queries(self) -> None:
        for cursor in list(self._cursors.values()):
            # DuckDB interrupts, most drivers cancel a cursor, and Postgres's cancels a connection.
            ways = (
                (cursor, "interrupt"),
                (cursor, "cancel"),
                (getattr(cursor, "connection", None), "cancel"),
            )
            for owner, method in ways:
                if hasattr(owner, method):
                    try:
                        getattr(owner, method)()
                    except Exception as error:
                        log.debug("A query could not be cancelled: %s", error)
                    break

"""Stopping work from another thread: cancel what is running, and let nothing new begin."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable
from typing import Any

from sqlmesh_dag_generator.engine.session.cancelling import cancel
from sqlmesh_dag_generator.errors import Stopped

log = logging.getLogger(__name__)


class Stop:
    def __init__(self) -> None:
        self._event = threading.Event()
        self.why = str(Stopped())
        self._cursors: dict[tuple[int, int], tuple[str, Any, Any]] = {}
        self._cancelling = threading.Lock()

    @property
    def requested(self) -> bool:
        return self._event.is_set()

    def request(self, why: str | None = None) -> None:
        if why and not self.requested:
            self.why = why
        self._event.set()

    def raise_if_requested(self) -> None:
        if self.requested:
            raise Stopped(self.why)

    def sleep(self, seconds: float) -> None:
        self._event.wait(seconds)
        self.raise_if_requested()

    def guard(self, adapter: Any, before_commit: Callable[[], None]) -> None:
        """Watches an adapter's connection pool, which the adapter's clones share."""
        pool = adapter._connection_pool
        kind = type(pool)

        def get_cursor() -> Any:
            self.raise_if_requested()
            cursor = kind.get_cursor(pool)
            self._cursors[id(pool), threading.get_ident()] = adapter.dialect, pool, cursor
            return cursor

        def get() -> Any:
            self.raise_if_requested()
            return kind.get(pool)

        def commit() -> None:
            before_commit()
            kind.commit(pool)

        pool.get_cursor, pool.commit = get_cursor, commit
        if adapter.dialect == "bigquery":
            # Its statements go to the connection's client, past any cursor.
            pool.get = get
            self._cursors[id(pool), 0] = adapter.dialect, pool, None

    def cancel_queries(self) -> None:
        """Returns at once: a warehouse that does not answer must not hold up the task's end."""
        if self._cancelling.acquire(blocking=False):
            threading.Thread(target=self._cancel, name="sqlmesh-cancel", daemon=True).start()

    def _cancel(self) -> None:
        for running in list(self._cursors.values()):
            try:
                cancel(*running)
            except Exception as error:
                log.debug("A query could not be cancelled: %s", error)
        self._cancelling.release()

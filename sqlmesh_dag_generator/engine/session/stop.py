"""Stopping work from another thread: cancel what is running, and let nothing new begin."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

from sqlmesh_dag_generator.errors import Stopped

log = logging.getLogger(__name__)


class Stop:
    def __init__(self) -> None:
        self._event = threading.Event()
        self.why = str(Stopped())
        self._cancellers: dict[tuple[int, int], Callable[[], None]] = {}
        self._cancelling = threading.Lock()
        self._part: ContextVar[Stop | None] = ContextVar("sqlmesh_stoppable_part", default=None)

    @property
    def requested(self) -> bool:
        return any(stop._event.is_set() for stop in self._in_force())

    def request(self, why: str | None = None) -> None:
        if why and not self._event.is_set():
            self.why = why
        self._event.set()

    def raise_if_requested(self) -> None:
        for stop in self._in_force():
            if stop._event.is_set():
                raise Stopped(stop.why)

    def sleep(self, seconds: float) -> None:
        self._event.wait(seconds)
        self.raise_if_requested()

    @contextmanager
    def or_by(self, part: Stop) -> Iterator[None]:
        """`part` can stop the work in this block too, and no other work."""
        token = self._part.set(part)
        try:
            yield
        finally:
            self._part.reset(token)
            # A cancel that is on its way must not meet the next query on these connections.
            with part._cancelling:
                part._cancellers.clear()

    def inherited(self) -> Callable[[], AbstractContextManager[None]]:
        """Returns what puts this thread's stops in force on one of SQLMesh's worker threads."""
        part = self._part.get()

        @contextmanager
        def enter() -> Iterator[None]:
            token = self._part.set(part)
            try:
                yield
            finally:
                self._part.reset(token)

        return enter

    def _in_force(self) -> tuple[Stop, ...]:
        return (self, part) if (part := self._part.get()) else (self,)

    def guard(self, adapter: Any, before_commit: Callable[[], None]) -> None:
        """Notes each cursor of the adapter for cancelling, and refuses new ones after a stop."""
        # Not at the top, since an interpreter that lacks SQLMesh must get far enough to say so.
        from sqlmesh_dag_generator.engine.internals.connections import cancel, watch_pool

        def before_use(pool: Any) -> None:
            if (part := self._part.get()) and part.requested and pool.is_transaction_active:
                # It can no longer roll back, and other work may come to use this connection.
                pool.close()
            self.raise_if_requested()

        def on_use(pool: Any, cursor: Any) -> None:
            thread = threading.get_ident()
            for stop in self._in_force():
                stop._cancellers[id(pool), thread] = partial(
                    cancel, adapter.dialect, pool, cursor, thread
                )

        watch_pool(adapter, before_use, on_use, before_commit)

    def cancel_queries(self) -> None:
        """Returns at once: a warehouse that does not answer must not hold up the task's end."""
        if self._cancelling.acquire(blocking=False):
            threading.Thread(target=self._cancel, name="sqlmesh-cancel", daemon=True).start()

    def _cancel(self) -> None:
        for cancel in list(self._cancellers.values()):
            try:
                cancel()
            except Exception as error:
                log.debug("A query could not be cancelled: %s", error)
        self._cancelling.release()

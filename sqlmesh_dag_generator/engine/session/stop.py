"""Stopping work from another thread: cancel what is running, and let nothing new begin."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any

from sqlmesh_dag_generator.errors import Stopped

log = logging.getLogger(__name__)


MAY_STILL_RUN = "A query could not be cancelled, and may still be running in the warehouse."

_if_abandoned: ContextVar[Callable[[], None] | None] = ContextVar("sqlmesh_abandoned", default=None)
_is_cleaning_up = ContextVar("sqlmesh_cleaning_up", default=False)


@contextmanager
def if_abandoned(note: Callable[[], None] | None) -> Iterator[None]:
    """`note` is called, on another thread, if a statement of this block is left running."""
    token = _if_abandoned.set(note)
    try:
        yield
    finally:
        _if_abandoned.reset(token)


class Stop:
    def __init__(self) -> None:
        self._event = threading.Event()
        self.why = str(Stopped())
        self._cancellers: dict[tuple[int, int], Callable[[], None]] = {}
        self._cancelling = threading.Lock()
        #: The statements in progress, each with what to call if it is left running.
        self._in_progress: dict[tuple[int, int], Callable[[], None] | None] = {}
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

    @contextmanager
    def cleaning_up(self) -> Iterator[None]:
        """No stop refuses or cancels the statements of this block."""
        for stop in self._in_force():
            for key in [key for key in list(stop._cancellers) if key[1] == threading.get_ident()]:
                stop._cancellers.pop(key, None)
        token = _is_cleaning_up.set(True)
        try:
            yield
        finally:
            _is_cleaning_up.reset(token)

    def _in_force(self) -> tuple[Stop, ...]:
        if _is_cleaning_up.get():
            return ()
        return (self, part) if (part := self._part.get()) else (self,)

    def guard(
        self, adapter: Any, another: Callable[[], Any], before_commit: Callable[[], None]
    ) -> None:
        """Notes each cursor of the adapter for cancelling, and refuses new ones after a stop."""
        # Not at the top, since an interpreter that lacks SQLMesh must get far enough to say so.
        from sqlmesh_dag_generator.engine.internals.cancelling import canceller, watch_pool

        own = threading.local()

        def before_use(pool: Any) -> None:
            part = None if _is_cleaning_up.get() else self._part.get()
            if part and part.requested and pool.is_transaction_active:
                # It can no longer roll back, and other work may come to use this connection.
                pool.close()
            self.raise_if_requested()

        def on_use(pool: Any, cursor: Any) -> None:
            if getattr(own, "cursor", own) is not cursor:
                own.cancel, own.cursor = canceller(adapter.dialect, pool, cursor, another), cursor
            for stop in self._in_force():
                stop._cancellers[id(pool), threading.get_ident()] = own.cancel

        @contextmanager
        def around_statement(pool: Any) -> Iterator[None]:
            key, stops = (id(pool), threading.get_ident()), self._in_force()
            for stop in stops:
                stop._in_progress[key] = _if_abandoned.get()
            try:
                yield
            finally:
                for stop in stops:
                    stop._in_progress.pop(key, None)
            # Trino's driver returns from a statement that was cancelled as if it had succeeded.
            self.raise_if_requested()

        watch_pool(adapter, before_use, on_use, before_commit, around_statement)

    def give_up(self) -> str:
        """For work that has not ended in time. Returns why it was stopped, and what is left."""
        if not (notes := list(self._in_progress.values())):
            return self.why
        log.warning(MAY_STILL_RUN)
        for note in filter(None, notes):
            try:
                note()
            except Exception as error:
                log.warning("State could not be told of that query: %s", error)
        return f"{self.why} {MAY_STILL_RUN}"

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

"""Works on several models at once, each after those before it and within its own time limit."""

from __future__ import annotations

import queue
import threading
import time
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Mapping
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from contextvars import copy_context
from graphlib import TopologicalSorter
from typing import Any, Generic, TypeVar

from sqlmesh_dag_generator.common.formatting import over_time, unquoted
from sqlmesh_dag_generator.common.gc_tuning import gc_slowed
from sqlmesh_dag_generator.engine.failures import explained
from sqlmesh_dag_generator.engine.internals.connections import pool_of, spare_living_threads
from sqlmesh_dag_generator.engine.session.context import Session
from sqlmesh_dag_generator.engine.session.stop import Stop
from sqlmesh_dag_generator.errors import RunError, Stopped
from sqlmesh_dag_generator.graph.model import inverted, reach
from sqlmesh_dag_generator.protocol import GRACE_SECONDS

T = TypeVar("T")


class Job:
    """The work on one model. Its clock stands still while all its batches wait for a slot."""

    def __init__(self, name: str, slots: threading.Semaphore, session_stop: Stop) -> None:
        self.name, self.stop = name, Stop()
        self.end: Future[Any] = Future()
        self.thread: threading.Thread | None = None
        self._slots, self._session_stop = slots, session_stop
        #: One entry for each of its batches that has a slot.
        self._taken: list[None] = []
        #: The limits in force: whose each is, its length, and when it began on this job's clock.
        self._limits: list[tuple[str, float, float]] = []
        self._waited = self._waited_until = 0.0

    @contextmanager
    def time_limit(self, model: str, seconds: float | None) -> Iterator[None]:
        outer = self._limits
        self._limits = [*outer, (model, seconds, self._clock())] if seconds else outer
        try:
            yield
        finally:
            # A job that is over its time stays so, until it has ended or is given up.
            self._limits = self._limits if self.stop.requested else outer

    def cancel_if_overdue(self) -> float:
        """Returns by how many seconds it has passed a limit."""
        for model, seconds, began in self._limits:
            if (over := self._clock() - began - seconds) > 0:
                self.stop.request(over_time(unquoted(model), seconds))
                self.stop.cancel_queries()
                return over
        return 0

    @contextmanager
    def slot(self) -> Iterator[None]:
        since = time.monotonic()
        while not self._slots.acquire(timeout=0.1):
            self._session_stop.raise_if_requested()
            now = time.monotonic()
            if not self._taken:
                self._waited += now - max(since, self._waited_until)
            since = self._waited_until = now
        self._taken.append(None)
        try:
            yield
        finally:
            self.release_slots(1)

    def release_slots(self, count: int | None = None) -> None:
        # A job that was given up has none left.
        with suppress(IndexError):
            for _ in range(count or len(self._taken)):
                self._taken.pop()
                self._slots.release()

    def _clock(self) -> float:
        return time.monotonic() - self._waited


class ParallelExecutor(Generic[T]):
    """`after` has the models that come before each one. It may lead through others than `names`."""

    def __init__(
        self,
        session: Session,
        names: Collection[str],
        after: Mapping[str, Iterable[str]],
        concurrency: int | None,
    ) -> None:
        self._session, self._wanted = session, {*names}
        above = sorted(reach(names, after)) if len(names) > 1 else []
        self._after = {name: after.get(name, ()) for name in [*names, *above]}
        self._size = concurrency or session.concurrent_tasks
        self._slots = threading.Semaphore(max(self._size, session.concurrent_tasks))
        #: The head of the longest chain comes first, so that no thread idles at the end.
        self._waiting: queue.PriorityQueue[tuple[int, str]] = queue.PriorityQueue()
        self._ended: queue.SimpleQueue[Job] = queue.SimpleQueue()
        self._jobs: dict[str, Job] = {}
        self._threads: set[threading.Thread] = set()

    def drop_downstream(self, name: str) -> list[str]:
        """Drops the models after one that has just ended, and returns them."""
        dropped = (reach([name], inverted(self._after)) - {name}) & self._wanted
        self._wanted -= dropped
        return sorted(dropped)

    def each(self, work: Callable[[Job], T]) -> Generator[tuple[str, Future[T]], None, None]:
        """Yields each model as it ends. Close this before the session, to wait for the rest."""
        if len(self._wanted) == 1:
            yield self._alone(work)
            return
        for adapter in self._adapters():
            spare_living_threads(adapter)
        order = TopologicalSorter(self._after)
        order.prepare()
        chains = _chain_lengths(self._after)
        with gc_slowed(), self._joining_threads():
            while order.is_active():
                for name in order.get_ready():
                    if name in self._wanted:
                        self._jobs[name] = Job(name, self._slots, self._session.stop)
                        self._waiting.put((-chains[name], name))
                    else:
                        order.done(name)
                while len(self._threads) < min(self._size, len(self._jobs)):
                    self._start_thread(work)
                if job := self._next_ended():
                    self._session.stop.raise_if_requested()
                    yield job.name, job.end
                    order.done(job.name)

    def _alone(self, work: Callable[[Job], T]) -> tuple[str, Future[T]]:
        """Works on this thread, which has its connections open, and keeps the time on another."""
        [name], stop = self._wanted, self._session.stop
        job = Job(name, self._slots, stop)

        def keep_time() -> None:
            while not wait([job.end], timeout=0.2).done:
                if job.cancel_if_overdue() > GRACE_SECONDS:
                    stop.request(job.stop.why)

        threading.Thread(target=keep_time, name="sqlmesh-timer", daemon=True).start()
        self._do(job, work)
        stop.raise_if_requested()
        return job.name, job.end

    @contextmanager
    def _joining_threads(self) -> Iterator[None]:
        try:
            yield
        finally:
            self._jobs.clear()
            for _ in self._threads:
                self._waiting.put((0, ""))
            for thread in self._threads:
                thread.join()

    def _adapters(self) -> list[Any]:
        return [*self._session.evaluator.adapters.values(), self._session.state.engine_adapter]

    def _start_thread(self, work: Callable[[Job], T]) -> None:
        thread = threading.Thread(
            target=copy_context().run, args=[self._serve, work], name="sqlmesh-model", daemon=True
        )
        self._threads.add(thread)
        thread.start()

    def _serve(self, work: Callable[[Job], T]) -> None:
        while threading.current_thread() in self._threads and (name := self._waiting.get()[1]):
            if job := self._jobs.get(name):
                job.thread = threading.current_thread()
                self._do(job, work)
                self._ended.put(job)

    def _do(self, job: Job, work: Callable[[Job], T]) -> None:
        session = self._session
        try:
            with session.stop.or_by(job.stop), explained(session.secrets):
                session.stop.raise_if_requested()
                job.end.set_result(work(job))
        except BaseException as error:
            session.recorder.end_attempts(error)
            job.end.set_exception(RunError(job.stop.why) if job.stop.requested else error)
            if isinstance(error, Stopped) or job.stop.requested:
                # A stopped job cannot roll back, so its connections must not be used again.
                for adapter in self._adapters():
                    pool_of(adapter).close()

    def _next_ended(self) -> Job | None:
        for job in self._jobs.values():
            if job.cancel_if_overdue() > GRACE_SECONDS and not job.end.done():
                return self._give_up(job)
        try:
            ended = self._ended.get(timeout=0.2) if self._jobs else None
        except queue.Empty:
            return None
        return ended and self._jobs.pop(ended.name, None)

    def _give_up(self, job: Job) -> Job:
        """Python code cannot be cancelled. Its thread keeps the lock, and can run no more SQL."""
        assert job.thread
        self._threads.discard(job.thread)
        job.release_slots()
        del self._jobs[job.name]
        given_up = Job(job.name, self._slots, self._session.stop)
        given_up.end.set_exception(RunError(job.stop.give_up()))
        return given_up


def _chain_lengths(after: Mapping[str, Iterable[str]]) -> dict[str, int]:
    """For each name, how many at most must follow it one after the other."""
    lengths = dict.fromkeys(after, 0)
    for name in reversed([*TopologicalSorter(after).static_order()]):
        for before in after[name]:
            lengths[before] = max(lengths[before], lengths[name] + 1)
    return lengths

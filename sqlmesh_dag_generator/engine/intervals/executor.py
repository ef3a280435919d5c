"""Works on several models at once, each after those before it and within its own time limit."""

from __future__ import annotations

import queue
import threading
import time
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from contextvars import copy_context
from dataclasses import dataclass, field
from functools import partial
from graphlib import TopologicalSorter
from typing import Any, Generic, TypeVar

from sqlmesh_dag_generator.common.formatting import over_time, unquoted
from sqlmesh_dag_generator.common.gc_tuning import gc_slowed
from sqlmesh_dag_generator.engine.failures import explained
from sqlmesh_dag_generator.engine.internals.connections import pool_of, spare_living_threads
from sqlmesh_dag_generator.engine.internals.scheduler import cache_existing_tables
from sqlmesh_dag_generator.engine.intervals.deployment import SharedDeployment
from sqlmesh_dag_generator.engine.intervals.loader import Loader
from sqlmesh_dag_generator.engine.session.context import Session
from sqlmesh_dag_generator.engine.session.stop import Stop
from sqlmesh_dag_generator.errors import RunError, Stopped
from sqlmesh_dag_generator.graph.model import inverted, reach
from sqlmesh_dag_generator.protocol import GRACE_SECONDS
from sqlmesh_dag_generator.protocol.requests import IntervalRequest

T = TypeVar("T")


@dataclass
class _Job:
    name: str
    limit: float | None
    stop: Stop = field(default_factory=Stop)
    end: Future[Any] = field(default_factory=Future)
    began: float | None = None
    thread: threading.Thread | None = None
    #: One entry for each of its batches that has a turn.
    turns: list[object] = field(default_factory=list)
    #: Up to when its waiting has been taken off its time.
    excused_until: float = 0


def _chain_lengths(after: Mapping[str, Iterable[str]]) -> dict[str, int]:
    """For each name, how many at most must follow it one after the other."""
    lengths = dict.fromkeys(after, 0)
    for name in reversed([*TopologicalSorter(after).static_order()]):
        for before in after[name]:
            lengths[before] = max(lengths[before], lengths[name] + 1)
    return lengths


class ParallelExecutor(Generic[T]):
    """`after` may lead through names that are not in `names`. It defaults to the lineage."""

    def __init__(
        self,
        session: Session,
        request: IntervalRequest[Any],
        shared: SharedDeployment,
        names: Collection[str],
        after: Mapping[str, Iterable[str]] | None = None,
        limits: Mapping[str, float] | None = None,
    ) -> None:
        self._session, self._request, self._shared = session, request, shared
        after = shared.current.all_parents if after is None else after
        self._after = {n: after.get(n, ()) for n in [*names, *sorted(reach(names, after))]}
        self._wanted, self._limits = {*names}, limits or {}
        self._size = request.policy.concurrency or session.concurrent_tasks
        self._turns = threading.Semaphore(max(self._size, session.concurrent_tasks))
        #: The head of the longest chain first, so that no thread idles at the end.
        self._waiting: queue.PriorityQueue[tuple[int, str]] = queue.PriorityQueue()
        self._ended: queue.SimpleQueue[_Job] = queue.SimpleQueue()
        self._jobs: dict[str, _Job] = {}
        self._threads: set[threading.Thread] = set()

    def hold_back(self, name: str) -> list[str]:
        """Drops the models after one that has just ended, and returns them."""
        dropped = (reach([name], inverted(self._after)) - {name}) & self._wanted
        self._wanted -= dropped
        return sorted(dropped)

    def each(
        self, work: Callable[[Loader, str], T]
    ) -> Generator[tuple[str, Future[T]], None, None]:
        """Each model as it ends. Close this before the session, so that it waits for the rest."""
        self._prepare()
        with gc_slowed():
            yield from self._in_order(work)

    def _in_order(
        self, work: Callable[[Loader, str], T]
    ) -> Generator[tuple[str, Future[T]], None, None]:
        order = TopologicalSorter(self._after)
        order.prepare()
        chains = _chain_lengths(self._after)
        try:
            while order.is_active():
                for name in order.get_ready():
                    if name in self._wanted:
                        self._jobs[name] = _Job(name, self._limits.get(name))
                        self._waiting.put((-chains[name], name))
                    else:
                        order.done(name)
                while len(self._threads) < min(self._size, len(self._jobs)):
                    self._start_thread(work)
                if job := self._next_ended():
                    self._session.stop.raise_if_requested()
                    yield job.name, job.end
                    order.done(job.name)
        finally:
            self._jobs.clear()
            for _ in self._threads:
                self._waiting.put((0, ""))
            for thread in self._threads:
                thread.join()

    def _prepare(self) -> None:
        session, deployment = self._session, self._shared.current
        names = [name for name in self._after if name in self._wanted and name in deployment]
        snapshots = deployment.read(names)
        for adapter in self._adapters():
            spare_living_threads(adapter)
        cache_existing_tables(session.evaluator, snapshots, deployment.deployability)

    def _adapters(self) -> list[Any]:
        return [*self._session.evaluator.adapters.values(), self._session.state.engine_adapter]

    def _start_thread(self, work: Callable[[Loader, str], T]) -> None:
        thread = threading.Thread(
            target=copy_context().run, args=[self._serve, work], name="sqlmesh-model", daemon=True
        )
        self._threads.add(thread)
        thread.start()

    def _serve(self, work: Callable[[Loader, str], T]) -> None:
        while threading.current_thread() in self._threads and (name := self._waiting.get()[1]):
            if job := self._jobs.get(name):
                job.thread, job.began = threading.current_thread(), time.monotonic()
                self._do(job, work)
                self._ended.put(job)

    def _do(self, job: _Job, work: Callable[[Loader, str], T]) -> None:
        session = self._session
        try:
            with session.stop.or_by(job.stop):
                session.stop.raise_if_requested()
                loader = Loader(session, self._request, self._shared, partial(self._turn, job))
                with explained(session.secrets):
                    job.end.set_result(work(loader, job.name))
        except BaseException as error:
            session.recorder.end_attempts(error)
            job.end.set_exception(RunError(job.stop.why) if job.stop.requested else error)
            if isinstance(error, Stopped) or job.stop.requested:
                # Being stopped, it could not roll back.
                for adapter in self._adapters():
                    pool_of(adapter).close()

    @contextmanager
    def _turn(self, job: _Job) -> Iterator[None]:
        """Bounds the batches of all models. While a job has no turn, its clock stands still."""
        since = time.monotonic()
        while not self._turns.acquire(timeout=0.1):
            self._session.stop.raise_if_requested()
            now = time.monotonic()
            if job.began and not job.turns:
                job.began += now - max(since, job.excused_until)
            since = job.excused_until = now
        job.turns.append(self)
        try:
            yield
        finally:
            self._give_back(job)

    def _give_back(self, job: _Job) -> None:
        # A job that was given up has none left.
        with suppress(IndexError):
            job.turns.pop()
            self._turns.release()

    def _next_ended(self) -> _Job | None:
        for job in self._jobs.values() if self._limits else ():
            if job.limit and job.began and (over := time.monotonic() - job.began - job.limit) > 0:
                job.stop.request(over_time(unquoted(job.name), job.limit))
                job.stop.cancel_queries()
                if over > GRACE_SECONDS and not job.end.done():
                    return self._give_up(job)
        try:
            ended = self._ended.get(timeout=0.2) if self._jobs else None
        except queue.Empty:
            return None
        return ended and self._jobs.pop(ended.name, None)

    def _give_up(self, job: _Job) -> _Job:
        """Python code cannot be cancelled. Its thread keeps the lock, and can run no more SQL."""
        self._threads.discard(job.thread)  # type: ignore[arg-type]
        while job.turns:
            self._give_back(job)
        del self._jobs[job.name]
        given_up = _Job(job.name, job.limit)
        given_up.end.set_exception(RunError(job.stop.why))
        return given_up

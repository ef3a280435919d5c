"""Locks between tasks. SQLMesh has none, and two writers of a model would load its rows twice."""

from __future__ import annotations

import fcntl
import hashlib
import itertools
import logging
import os
import random
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from sqlmesh.core.config.connection import ConnectionConfig, DuckDBConnectionConfig
from sqlmesh.core.engine_adapter.base import EngineAdapter

from sqlmesh_dag_generator.common import times
from sqlmesh_dag_generator.engine.observe.scope import observer_scope
from sqlmesh_dag_generator.engine.records import Kind, Records, Row
from sqlmesh_dag_generator.engine.session.stop import Stop
from sqlmesh_dag_generator.errors import Stopped
from sqlmesh_dag_generator.graph.files import LOCKING_STORES

log = logging.getLogger(__name__)

#: By server: how to try a lock, and how to give it back.
_ADVISORY = {
    "postgres": ("SELECT pg_try_advisory_lock({key})", "SELECT pg_advisory_unlock({key})"),
    "mysql": ("SELECT GET_LOCK('sqlmesh:{key}', 0)", "SELECT RELEASE_LOCK('sqlmesh:{key}')"),
}
#: How long the lease of a task that was killed outright holds others up.
LEASE_SECONDS = 90
#: How often a held lock's connection is used, which keeps it open and shows when it is lost.
_PULSE_SECONDS = 0.25
#: A state store that does not answer for so long may have dropped the connection.
_SILENCE_SECONDS = 60

T = TypeVar("T")


def duckdb_files(connection: ConnectionConfig) -> set[Path]:
    """The local files that a connection opens for writing."""
    if not isinstance(connection, DuckDBConnectionConfig):
        return set()
    paths = [connection.database]
    for catalog in (connection.catalogs or {}).values():
        if isinstance(catalog, str):
            paths.append(catalog)
        elif catalog.type in ("duckdb", "ducklake") and not catalog.read_only:
            paths.append(catalog.path.removeprefix("ducklake:"))
    # What has a colon is in memory, or remote.
    return {Path(path).resolve() for path in paths if path and ":" not in path}


class _AdvisoryLocks:
    """The server's own locks, which end with their connection."""

    def __init__(self, adapter: EngineAdapter, server: str) -> None:
        self._take, self._give_back = _ADVISORY[server]
        self._connection = adapter.connection
        if server != "mysql":
            # Otherwise it would idle in a transaction. In MySQL these queries begin none.
            self._connection.autocommit = True

    def take(self, key: int) -> bool:
        return self._ask(self._take.format(key=key))

    def give_back(self, key: int) -> None:
        self._ask(self._give_back.format(key=key))

    def check(self) -> None:
        self._ask("SELECT 1")

    def _ask(self, sql: str) -> bool:
        cursor = self._connection.cursor()
        cursor.execute(sql)
        return bool(cursor.fetchone()[0])


class _Leases:
    """Locks as rows of our table. A task adds its row, and has the lock if it finds no other.

    The holder keeps changing its row. A row that a waiting task has seen unchanged for
    `LEASE_SECONDS` is that of a task that died, so no two machines' clocks need agree.
    """

    def __init__(self, records: Records) -> None:
        self._records = records
        self._mine: dict[int, Row] = {}
        self._seen: dict[tuple[str, int], float] = {}
        self._renewed_at = time.monotonic()

    def take(self, key: int) -> bool:
        others, now = self._records.read(Kind.LOCK, names=[str(key)]), time.monotonic()
        dead = [
            row
            for row in others
            if now - self._seen.setdefault((row.id, row.expires), now) > LEASE_SECONDS
        ]
        self._records.delete(dead)
        if len(dead) < len(others):
            return False
        mine = Row(Kind.LOCK, str(key), "", {}, times.now() + times.DAY)
        self._records.add([mine])
        if [row.id for row in self._records.read(Kind.LOCK, names=[str(key)])] == [mine.id]:
            self._mine[key] = mine
            return True
        self._records.delete([mine])
        return False

    def give_back(self, key: int) -> None:
        self._records.delete([self._mine.pop(key)])

    def check(self) -> None:
        if (now := time.monotonic()) - self._renewed_at < LEASE_SECONDS / 6:
            return
        for row in self._mine.values():
            self._records.update(replace(row, expires=times.now() + times.DAY))
            if row.id not in {each.id for each in self._records.read(Kind.LOCK, names=[row.name])}:
                raise TimeoutError("its lease had run out")
        self._renewed_at = now


class Locks:
    def __init__(self, state: ConnectionConfig, namespace: str, stop: Stop) -> None:
        self._state = state
        self._namespace = namespace
        self._stop = stop
        self._held = ExitStack()
        self._files: set[Path] = set()
        self._store: _AdvisoryLocks | _Leases | None = None
        #: Drivers do not share a connection among threads.
        self._asking = threading.Lock()
        self._clock = itertools.count(1)
        #: When, by that clock, the last check that was answered was sent.
        self._checked_at = 0
        self._holding: list[str] = []
        #: Between this process's own threads, to all of which the server would grant a lock.
        self._local: dict[tuple[str, ...], threading.Lock] = {}
        self._closed = threading.Event()

    @property
    def exclusive(self) -> bool:
        """A DuckDB file is locked, so no other task is at work."""
        return bool(self._files)

    def lock_files(self, connections: Iterable[ConnectionConfig]) -> None:
        """Held until `close`, since DuckDB admits one writing process for as long as it is open."""
        for path in sorted({p for c in connections for p in duckdb_files(c)} - self._files):
            lock = os.open(f"{path}.lock", os.O_RDWR | os.O_CREAT, 0o666)
            self._held.callback(os.close, lock)
            self._wait_for(path.name, partial(_try_file, lock))
            # A process that a model has forked would keep the lock past the close.
            self._held.callback(fcntl.flock, lock, fcntl.LOCK_UN)
            self._files.add(path)

    @contextmanager
    def hold(self, what: str, *identity: str) -> Iterator[None]:
        """Whoever holds several takes them in sorted order, and a model's load holds one."""
        local = self._local.setdefault(identity, threading.Lock())
        self._wait_for(what, partial(local.acquire, blocking=False))
        try:
            with self._hold_on_server(what, identity):
                yield
        finally:
            local.release()

    @contextmanager
    def _hold_on_server(self, what: str, identity: tuple[str, ...]) -> Iterator[None]:
        if self.exclusive:
            yield
            return
        name = "\0".join([self._namespace, *identity]).encode()
        key = int.from_bytes(hashlib.sha256(name).digest()[:8], "big") >> 1
        self._wait_for(what, lambda: self._ask(lambda store: store.take(key)))
        self._holding.append(what)
        try:
            yield
            self.confirm()
        finally:
            self._holding.remove(what)
            # A lock that cannot be given back ends by itself.
            with suppress(Exception):
                self._ask(lambda store: store.give_back(key))

    def confirm(self) -> None:
        """Stops the task if it has lost a lock, since another may be writing the same rows."""
        for what in self._holding[-1:]:
            try:
                self._check()
            except Exception as error:
                self._stop.request(
                    f"The connection that held the lock on {what} was lost, so the work was "
                    f"cancelled before another task could do it twice: {str(error).strip()}\n"
                    "Run the task again. If this recurs, look for what ends connections to the "
                    "state store."
                )
                self._stop.raise_if_requested()

    def close(self) -> None:
        self._closed.set()
        self._held.close()

    def _keep_alive(self) -> None:
        while not self._closed.wait(_PULSE_SECONDS):
            try:
                if self._holding:
                    self.confirm()
                else:
                    with suppress(Exception):
                        self._check()
            except Stopped:
                self._stop.cancel_queries()

    def _check(self) -> None:
        asked_at = next(self._clock)

        def check(store: _AdvisoryLocks | _Leases) -> None:
            # Another thread may have checked while this one waited for the connection.
            if self._checked_at < asked_at:
                sent_at = next(self._clock)
                store.check()
                self._checked_at = sent_at

        self._ask(check)

    def _ask(self, question: Callable[[_AdvisoryLocks | _Leases], T]) -> T:
        if not self._asking.acquire(timeout=_SILENCE_SECONDS):
            raise TimeoutError("the state store does not answer")
        try:
            self._store = self._store or self._connect()
            with observer_scope(None):
                return question(self._store)
        finally:
            self._asking.release()

    def _connect(self) -> _AdvisoryLocks | _Leases:
        # A connection of its own, because SQLMesh closes and reopens the ones that it uses.
        adapter = ConnectionConfig.create_engine_adapter(self._state, concurrent_tasks=1)
        self._held.callback(self._disconnect, adapter)
        server = LOCKING_STORES.get(self._state.type_)
        store = (
            _AdvisoryLocks(adapter, server)
            if server
            else _Leases(Records(adapter, self._namespace or None, ""))
        )
        threading.Thread(target=self._keep_alive, name="sqlmesh-lock", daemon=True).start()
        return store

    def _disconnect(self, adapter: Any) -> None:
        if self._asking.acquire(timeout=1):
            adapter.close()
            self._asking.release()

    def _wait_for(self, what: str, attempt: Callable[[], bool]) -> None:
        tries = 0
        while not attempt():
            tries += 1
            if tries == 1:
                log.info("Waiting for %s, which another task is using.", what)
            # At random, so that two tasks that keep finding each other's lease come apart.
            self._stop.sleep(min(0.05 * tries, 0.5) * random.uniform(0.5, 1.5))


def _try_file(lock: int) -> bool:
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True

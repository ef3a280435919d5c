"""Locks that end with their process. SQLMesh has none, and two writers would load rows twice."""

from __future__ import annotations

import fcntl
import hashlib
import itertools
import logging
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from sqlmesh.core.config.connection import ConnectionConfig, DuckDBConnectionConfig

from sqlmesh_dag_generator.engine.session.stop import Stop
from sqlmesh_dag_generator.errors import Stopped
from sqlmesh_dag_generator.graph.files import LOCKING_STORES

log = logging.getLogger(__name__)

#: By server: how to try a lock, and how to give it back.
_ADVISORY = {
    "postgres": ("SELECT pg_try_advisory_lock({key})", "SELECT pg_advisory_unlock({key})"),
    "mysql": ("SELECT GET_LOCK('sqlmesh:{key}', 0)", "SELECT RELEASE_LOCK('sqlmesh:{key}')"),
}
_ALIVE = "SELECT 1"
#: How often a held lock's connection is used, which keeps it open and shows when it is lost.
_PULSE_SECONDS = 0.25
#: A state store that does not answer for so long may have dropped the connection.
_SILENCE_SECONDS = 60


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


class Locks:
    def __init__(self, state: ConnectionConfig, namespace: str, stop: Stop) -> None:
        self._state = state
        self._namespace = namespace
        self._stop = stop
        self._held = ExitStack()
        self._files: set[Path] = set()
        self._connection: Any = None
        self._asking = threading.Lock()
        self._connecting = threading.Lock()
        self._clock = itertools.count(1)
        #: When, by that clock, the last query that was answered was sent.
        self._alive_at = 0
        self._holding: list[str] = []
        #: Between this process's own threads, to all of which the server would grant a lock.
        self._local: dict[tuple[str, ...], threading.Lock] = {}
        self._closed = threading.Event()

    @property
    def exclusive(self) -> bool:
        """A DuckDB file is locked, so no other task is at work."""
        return bool(self._files)

    @property
    def available(self) -> bool:
        return self.exclusive or self._state.type_ in LOCKING_STORES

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
        if self.exclusive or not self.available:
            yield
            return
        name = "\0".join([self._namespace, *identity]).encode()
        key = int.from_bytes(hashlib.sha256(name).digest()[:8], "big") >> 1
        take, give_back = (
            sql.format(key=key) for sql in _ADVISORY[LOCKING_STORES[self._state.type_]]
        )
        self._wait_for(what, lambda: self._ask(take))
        self._holding.append(what)
        try:
            yield
            self.confirm()
        finally:
            self._holding.remove(what)
            # A connection that is gone has given the lock back already.
            with suppress(Exception):
                self._ask(give_back)

    def confirm(self) -> None:
        """Stops the task if it has lost a lock, since another may be writing the same rows."""
        for what in self._holding[-1:]:
            try:
                self._ask(_ALIVE)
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
                        self._ask(_ALIVE)
            except Stopped:
                self._stop.cancel_queries()

    def _ask(self, sql: str) -> bool:
        asked_at = next(self._clock)
        with self._connecting:
            if self._connection is None:
                # Of its own, because SQLMesh closes and reopens the ones that it uses.
                adapter = self._state.create_engine_adapter(concurrent_tasks=1)
                self._held.callback(self._disconnect, adapter)
                connection = adapter.connection
                if self._state.type_ != "mysql":
                    # Or it would idle in a transaction. In MySQL these queries begin none.
                    connection.autocommit = True
                self._connection = connection
                threading.Thread(target=self._keep_alive, name="sqlmesh-lock", daemon=True).start()
        if not self._asking.acquire(timeout=_SILENCE_SECONDS):
            raise TimeoutError("the state store does not answer")
        try:
            if sql == _ALIVE and self._alive_at > asked_at:
                # Another thread has asked meanwhile.
                return True
            sent_at, cursor = next(self._clock), self._connection.cursor()
            cursor.execute(sql)
            (answer,) = cursor.fetchone()
            self._alive_at = sent_at
        finally:
            self._asking.release()
        return bool(answer)

    def _disconnect(self, adapter: Any) -> None:
        # Not under a pulse that is on its way: drivers do not share a connection among threads.
        if self._asking.acquire(timeout=1):
            adapter.close()
            self._asking.release()

    def _wait_for(self, what: str, attempt: Callable[[], bool]) -> None:
        tries = 0
        while not attempt():
            tries += 1
            if tries == 1:
                log.info("Waiting for %s, which another task is using.", what)
            self._stop.sleep(min(0.05 * tries, 0.5))


def _try_file(lock: int) -> bool:
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True

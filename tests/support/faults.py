"""Fails the engine at one of its statements: with an error, or with a real `kill -9`."""

import itertools
import os
import pickle
import signal
import threading
import warnings
from contextlib import nullcontext

from sqlmesh.core.engine_adapter.base import EngineAdapter
from sqlmesh.utils import connection_pool

from sqlmesh_dag_generator.engine import perform
from sqlmesh_dag_generator.protocol.messages import Failure, Fault

KILLED = "The engine's process was killed."
COMMIT = "COMMIT"


class Planted(ConnectionError):
    pass


class Faults:
    """Sees each statement and commit that SQLMesh's adapters send, to the warehouse and to state.

    A fault is an `error` in place of a statement, a `lost_reply` after it, or a `kill` before it.
    """

    def __init__(self, monkeypatch):
        #: What has been sent in this process since `arm`.
        self.statements = []
        self.fired = self.kills = 0
        #: Called with each statement, before it is sent.
        self.watcher = lambda sql: None
        #: A DuckDB file must not be open in this process while a child has it.
        self.around_child = nullcontext
        self._how = None
        pool, serve = connection_pool._TransactionManagementMixin, perform.serve
        execute, commit = EngineAdapter._execute, pool._do_commit

        def watched_execute(adapter, sql, *args, **kwargs):
            return self._send(sql, lambda: execute(adapter, sql, *args, **kwargs))

        def mortal_serve(opening, request, send, stop):
            if self._how == "kill" and self._is_for(request):
                with self.around_child():
                    last = self._serve_in_child(lambda to: serve(opening, request, to, stop), send)
                return send(last)
            self._is_target = bool(self._how and self._is_for(request))
            return serve(opening, request, send, stop)

        monkeypatch.setattr(EngineAdapter, "_execute", watched_execute)
        monkeypatch.setattr(pool, "_do_commit", lambda p: self._send(COMMIT, lambda: commit(p)))
        monkeypatch.setattr(perform, "serve", mortal_serve)

    def arm(self, how, at=0, after="", is_for=lambda request: True):
        """The fault comes `at` statements after the first one that has `after` in it."""
        self._how, self._at, self._after, self._is_for = how, at, after, is_for
        self._counter, self._is_target, self.statements = None, False, []

    @property
    def is_armed(self):
        return self._how is not None

    def _send(self, sql, send):
        # A ping shows only whether to connect again, and the lock's are sent by the clock.
        if sql == "SELECT 1" or threading.current_thread().name == "sqlmesh-lock":
            return send()
        self.statements.append(sql)
        self.watcher(sql)
        if not (self._how and self._is_target):
            return send()
        if self._counter is None and self._after in sql:
            self._counter = itertools.count()
        if self._counter is None or next(self._counter) != self._at:
            return send()
        how, self._how = self._how, None
        self.fired += 1
        if how == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if how == "lost_reply":
            send()
        raise Planted("planted: the connection was lost")

    def _serve_in_child(self, serve, send):
        """Returns the last message, which ends the task."""
        reading, writing = os.pipe()
        with warnings.catch_warnings():
            # The other thread only waits for this one.
            warnings.simplefilter("ignore", DeprecationWarning)
            child = os.fork()
        if not child:
            self._be_child(serve, os.fdopen(writing, "wb", buffering=0))
        os.close(writing)
        messages = []
        with os.fdopen(reading, "rb") as pipe:
            try:
                while True:
                    messages.append(pickle.load(pipe))
                    if len(messages) > 2:
                        send(messages.pop(0))
            except (EOFError, pickle.UnpicklingError):
                pass
        if os.waitpid(child, 0)[1] == signal.SIGKILL:
            self._how = None
            self.fired, self.kills = self.fired + 1, self.kills + 1
            messages.append(Failure(Fault.RUN, KILLED))
        elif (counted := messages.pop()) is not None:
            # The count goes on in the next request.
            self._counter = itertools.count(counted)
        for message in messages[:-1]:
            send(message)
        return messages[-1]

    def _be_child(self, serve, pipe):
        lock, self._is_target = threading.Lock(), True

        def send(message):
            with lock:
                pipe.write(pickle.dumps(message))

        try:
            serve(send)
            send(self._counter and next(self._counter))
        finally:
            os._exit(0)

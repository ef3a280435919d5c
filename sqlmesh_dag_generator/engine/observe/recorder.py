"""Makes lifecycle events of SQLMesh's observations. It is the observer that tasks install."""

from __future__ import annotations

import hashlib
import logging
import re
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any

from sqlmesh_dag_generator.common import times
from sqlmesh_dag_generator.common.formatting import unquoted
from sqlmesh_dag_generator.protocol.messages import (
    EngineEvent,
    Message,
    ModelLog,
    Open,
    Printed,
    Send,
    Warned,
    ending,
    new_id,
    resource_id,
)

_CORRELATION = re.compile(r"^/\* SQLMESH_\w+: \w+ \*/ ")
_MAX_SQL = 20_000
_MAX_PRINTS = 100_000


@dataclass
class _Step:
    """Something that has started: the ids of the scopes it is in, its own among them."""

    kind: str
    scopes: dict[str, str]
    payload: dict[str, Any]
    #: The index of the batch that it is, or is part of.
    batch_index: int | None = None
    began: float = field(default_factory=time.perf_counter)


@dataclass
class _Attempt:
    """A model's batches in one run."""

    name: str
    payload: dict[str, Any]
    batches: int
    step: _Step | None = None
    finished: int = 0
    rows: int | None = None
    error: BaseException | None = None
    #: Why its batches write nothing, if they do not.
    reason: str | None = None
    #: The thread that planned the batches. Others may be at work on other models.
    planner: int = field(default_factory=threading.get_ident)


# SQLMesh gives each worker a copy of its caller's context, so nesting holds across threads.
_enclosing: ContextVar[_Step | None] = ContextVar("sqlmesh_enclosing_step", default=None)


class _Thread(threading.local):
    """What is known between two calls that SQLMesh makes on the same thread."""

    in_query: str | None = None
    last_engine: str | None = None
    statement: _Step | None = None
    batch: tuple[_Step, BaseException | None] | None = None


class Recorder:
    def __init__(self, opening: Open, send: Send = lambda message: None) -> None:
        self.send = send
        self.keeps_output = opening.keeps_output
        self.invocation_id = opening.invocation_id or new_id()
        self._aliases = opening.aliases
        self._thread = _Thread()
        self._lock = threading.RLock()
        self._open: dict[int, tuple[_Step | None, _Step | None]] = {}
        self._attempts: dict[str, _Attempt] = {}
        self._prints: deque[tuple[str, str]] = deque(maxlen=_MAX_PRINTS * opening.keeps_output)

    @contextmanager
    def taking_prints(self) -> Iterator[Callable[[str, str], None]]:
        """They are sent when a step ends. Whoever prints may hold a lock that sending needs."""
        try:
            yield lambda stream, text: self._prints.append((stream, text))
        finally:
            self._send_prints()

    def _send_prints(self) -> None:
        with self._lock:
            taken = [self._prints.popleft() for _ in range(len(self._prints))]
        for stream, own in groupby(taken, lambda each: each[0]):
            self.send(Printed("".join(text for _, text in own), stream))

    @contextmanager
    def run(self, environment: str, start: int | None, end: int | None) -> Iterator[None]:
        window = {"start": start and times.iso(start), "end": end and times.iso(end)}
        step = self._begin(
            "run", {"run_id": new_id()}, {"environment": environment, "window": window}
        )
        token, failure = _enclosing.set(step), None
        try:
            yield
        except BaseException as error:
            failure = error
            raise
        finally:
            self.end_attempts(failure)
            self._end(step, failure)
            _enclosing.reset(token)

    # What SQLMesh's console and its SQL log report.

    def batches_planned(self, batches: Mapping[Any, Any]) -> None:
        self.end_attempts(None)
        for snapshot, intervals in batches.items():
            if intervals:
                kind = snapshot.model_kind_name.name if snapshot.is_model else "AUDIT"
                payload = {"kind": kind, "version": snapshot.version}
                self._attempts[snapshot.name] = _Attempt(
                    self._name(snapshot), payload, len(intervals)
                )

    def skips(self, name: str, reason: str) -> None:
        self._attempts[name].reason = reason

    def batch_counted(self, name: str, rows: int | None) -> None:
        """SQLMesh tells a batch's rows just after the batch, so its event waits for this."""
        if not self._thread.batch:
            return
        (step, error), self._thread.batch = self._thread.batch, None
        counted = {} if rows is None or error else {"rows": rows}
        self._end(step, error, counted)
        with self._lock:
            attempt = self._attempts[name]
            attempt.finished += 1
            attempt.error = attempt.error or error
            if counted:
                attempt.rows = (attempt.rows or 0) + counted["rows"]
            if attempt.finished == attempt.batches:
                self._end_attempt(self._attempts.pop(name), None)

    def sql_logged(self, sql: str) -> None:
        """Only the warehouse's statements are logged, which tells them from state's."""
        if self._thread.in_query and not self._thread.statement:
            # Without the correlation id, or no two runs would share a digest.
            sql = _CORRELATION.sub("", sql)
            payload = {
                "adapter": self._thread.in_query,
                "sql_digest": hashlib.sha256(sql.encode(errors="replace")).hexdigest(),
            }
            scopes = {"statement_id": new_id()}
            self._thread.statement = self._begin("statement", scopes, payload, _shortened(sql))

    # The observer.

    def __call__(self, phase: str, facts: Mapping[str, Any], error: BaseException | None) -> None:
        kind = facts["kind"]
        if kind == "query":
            self._query(facts["engine"] if phase == "start" else None, facts.get("query_id"), error)
        elif phase == "start":
            outer = _enclosing.get()
            step = self._start(kind, facts)
            self._open[id(facts)] = step, outer
            _enclosing.set(step or outer)
        else:
            step, outer = self._open.pop(id(facts))
            _enclosing.set(outer)
            if kind == "audit":
                self._audit(facts, error)
            elif step and kind == "model":
                self._thread.batch = step, error
            elif step:
                self._end(step, error, _target(facts))

    def _query(self, engine: str | None, query_id: Any, error: BaseException | None) -> None:
        statement, self._thread.statement = self._thread.statement, None
        self._thread.in_query, self._thread.last_engine = engine, engine or self._thread.last_engine
        if statement:
            self._end(statement, error, {"query_id": str(query_id)} if query_id else {})

    def _start(self, kind: str, facts: Mapping[str, Any]) -> _Step | None:
        if kind == "audit":
            return None
        scopes = {"operation_id": new_id()}
        if kind == "model":
            with self._lock:
                attempt = self._attempts[facts["snapshot"].name]
                attempt.step = attempt.step or self._begin(
                    "resource_attempt",
                    {"resource_id": resource_id(attempt.name), "resource_attempt_id": new_id()},
                    attempt.payload,
                )
            payload = {
                "action": facts["action"],
                "interval": [times.iso(moment) for moment in facts["interval"]],
                "batch_index": facts["batch_index"],
                "batch_count": attempt.batches,
            }
            return self._begin("microbatch", {**attempt.step.scopes, **scopes}, payload)
        if "snapshot" in facts:
            scopes["resource_id"] = resource_id(self._name(facts["snapshot"]))
        payload = {"kind": kind, "action": facts["action"], **_target(facts)}
        return self._begin("operation", scopes, payload)

    def _audit(self, facts: Mapping[str, Any], error: BaseException | None) -> None:
        result = facts.get("audit_result")
        if result and result.skipped:
            return
        payload: dict[str, Any] = {"name": facts["audit_name"], "status": "errored"}
        query = None
        if result:
            rows, blocking = int(result.count or 0), bool(result.blocking)
            status = "passed" if not rows else "failed" if blocking else "warned"
            payload.update(status=status, failing_rows=rows, blocking=blocking)
            # A built-in audit has no dialect, and the query is for pasting into the warehouse.
            dialect = self._thread.last_engine or result.audit.dialect
            query = result.query.sql(dialect, identify=True) if rows else None
        elif error:
            payload["error_type"] = type(error).__name__
        step = self._step("audit", {}, payload)
        self.send(
            EngineEvent("audit_completed", step.scopes, step.payload, query and _shortened(query))
        )

    # Starting and ending.

    def _step(self, kind: str, scopes: dict[str, str], payload: dict[str, Any]) -> _Step:
        outer = _enclosing.get()
        if outer:
            scopes = {**outer.scopes, **scopes}
            if outer.batch_index is not None:
                payload = {**payload, "batch_index": outer.batch_index}
        return _Step(kind, scopes, payload, payload.get("batch_index"))

    def _begin(
        self, kind: str, scopes: dict[str, str], payload: dict[str, Any], sql: str | None = None
    ) -> _Step:
        step = self._step(kind, scopes, payload)
        self.send(EngineEvent(f"{kind}_started", step.scopes, step.payload, sql))
        return step

    def _end(
        self, step: _Step, error: BaseException | None, more: Mapping[str, Any] | None = None
    ) -> None:
        outcome, end = ending(step.began, error)
        self._send_prints()
        payload = {**step.payload, **(more or {}), **end}
        self.send(EngineEvent(f"{step.kind}_{outcome}", step.scopes, payload))

    def end_attempts(self, error: BaseException | None) -> None:
        """Ends this thread's models whose last batches never ran."""
        with self._lock:
            for name, attempt in list(self._attempts.items()):
                if attempt.planner == threading.get_ident():
                    self._end_attempt(self._attempts.pop(name), error)

    def _end_attempt(self, attempt: _Attempt, error: BaseException | None) -> None:
        if attempt.step and attempt.reason and not (attempt.error or error):
            step, (_, took) = attempt.step, ending(attempt.step.began, None)
            payload = {**step.payload, "reason": attempt.reason, **took}
            self.send(EngineEvent("resource_attempt_skipped", step.scopes, payload))
        elif attempt.step:
            rows = {} if attempt.rows is None else {"rows": attempt.rows}
            self._end(attempt.step, attempt.error or error, rows)

    def _name(self, snapshot: Any) -> str:
        written = snapshot.node.name if hasattr(snapshot, "node") else snapshot.name
        return self._aliases.get(snapshot.name) or unquoted(written)


def _target(facts: Mapping[str, Any]) -> dict[str, str]:
    return {"target": str(facts["target"])} if facts.get("target") else {}


def _shortened(sql: str) -> str:
    return sql if len(sql) <= _MAX_SQL else f"{sql[:_MAX_SQL]} … ({len(sql):,} characters)"


_model: ContextVar[str | None] = ContextVar("sqlmesh_attributed_model", default=None)


@contextmanager
def for_model(name: str | None) -> Iterator[None]:
    token = _model.set(name)
    try:
        yield
    finally:
        _model.reset(token)


class _Noting(logging.Handler):
    def __init__(self, send: Send) -> None:
        super().__init__()
        self._send = send

    def handle(self, record: logging.LogRecord) -> bool:
        # Past the handler's lock, since whoever takes a message may log, under a lock of its own.
        if name := _model.get():
            try:
                self._send(ModelLog(name, record.levelno, self.format(record)))
            except Exception:
                self.handleError(record)
        return True


@contextmanager
def attributing(recorder: Recorder) -> Iterator[None]:
    plain = recorder.send

    def send(message: Message) -> None:
        if isinstance(message, EngineEvent):
            message = replace(message, model=_model.get())
        elif isinstance(message, Warned):
            message = replace(message, found_for=_model.get())
        # On a thread of the task, the views write their own log records in this very call.
        with for_model(None):
            plain(message)

    handler, recorder.send = _Noting(send), send
    logging.getLogger().addHandler(handler)
    try:
        yield
    finally:
        logging.getLogger().removeHandler(handler)
        recorder.send = plain

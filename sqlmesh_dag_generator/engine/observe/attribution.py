"""While several models are loaded at once, says which of them an event or a log record is for."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace

from sqlmesh_dag_generator.engine.observe.recorder import Recorder
from sqlmesh_dag_generator.protocol.messages import Happened, Message, Noted, Send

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
                self._send(Noted(name, record.levelno, self.format(record)))
            except Exception:
                self.handleError(record)
        return True


@contextmanager
def attributing(recorder: Recorder) -> Iterator[None]:
    plain = recorder.send

    def send(message: Message) -> None:
        if isinstance(message, Happened):
            message = replace(message, model=_model.get())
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

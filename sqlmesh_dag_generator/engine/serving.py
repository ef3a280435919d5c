"""Answers one request, on a thread that can be given up: no signal reaches one inside a query."""

from __future__ import annotations

import contextvars
import threading
import time
from concurrent.futures import Future, wait
from typing import Any

from sqlmesh_dag_generator.engine import perform
from sqlmesh_dag_generator.engine.failures import failure_of
from sqlmesh_dag_generator.engine.observe.recorder import Recorder
from sqlmesh_dag_generator.engine.session.stop import Stop
from sqlmesh_dag_generator.protocol import GRACE_SECONDS
from sqlmesh_dag_generator.protocol.messages import Failure, Fault, Message, Open, Send
from sqlmesh_dag_generator.protocol.requests import Request


def serve(opening: Open, request: Request[Any], send: Send, stop: Stop) -> None:
    """The last thing that it sends is a result or a `Failure`."""
    end: Future[Message] = Future()

    def work() -> None:
        try:
            end.set_result(perform.perform(opening.project, request, Recorder(opening, send), stop))
        except BaseException as error:
            end.set_result(
                Failure(Fault.STOPPED, stop.why)
                if stop.requested
                else failure_of(error, opening.project, request)
            )

    threading.Thread(
        target=contextvars.copy_context().run, args=[work], name="sqlmesh", daemon=True
    ).start()
    while not (end.done() or stop.requested):
        wait([end], timeout=0.1)
    deadline = time.monotonic() + GRACE_SECONDS
    # Again and again, for a query that was on its way when the last cancel arrived.
    while not end.done() and time.monotonic() < deadline:
        stop.cancel_queries()
        wait([end], timeout=0.2)
    send(end.result() if end.done() else Failure(Fault.STOPPED, stop.why))

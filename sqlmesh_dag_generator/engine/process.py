"""The engine as a process of its own: one request on stdin, and its answer on stdout."""

from __future__ import annotations

import logging
import os
import select
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import IO

from sqlmesh_dag_generator.engine.pod import open_files
from sqlmesh_dag_generator.engine.session.stop import Stop
from sqlmesh_dag_generator.engine.version_check import require_sqlmesh
from sqlmesh_dag_generator.errors import ConfigError
from sqlmesh_dag_generator.protocol import GRACE_SECONDS, GREETING, wire
from sqlmesh_dag_generator.protocol.messages import Failure, Fault, Logged, Message, Open, Renewal
from sqlmesh_dag_generator.protocol.requests import Request
from sqlmesh_dag_generator.protocol.results import Result

_TERMINATED = (
    "SQLMesh's process was told to stop (SIGTERM) before its work was done, as happens when its "
    "pod is deleted or its machine shuts down."
)


class _Channel:
    """Takes stdin and stdout away from the project, whose prints then go to stderr."""

    def __init__(self) -> None:
        self.incoming: IO[bytes] = os.fdopen(os.dup(0), "rb")
        self._outgoing = os.fdopen(os.dup(1), "wb")
        self._owner, self._lock = os.getpid(), threading.Lock()
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        sys.stdout = sys.stderr
        os.register_at_fork(after_in_child=lambda: os.dup2(0, self._outgoing.fileno()))

    def write(self, line: bytes) -> None:
        # SQLMesh forks while it reads a project. And if the task is gone, stdin has ended too.
        if os.getpid() == self._owner:
            with self._lock, suppress(BrokenPipeError):
                self._outgoing.write(line)
                self._outgoing.flush()

    def send(self, message: Message) -> None:
        try:
            self.write(wire.encode(message))
        except wire.WireError as error:
            text = f"SQLMesh's process cannot send its {type(message).__name__}: {error}."
            is_last = isinstance(message, (Result, Failure))
            lost = Logged(__name__, logging.WARNING, text)
            self.send(Failure(Fault.PERMANENT, text) if is_last else lost)


class _Forwarding(logging.Handler):
    def __init__(self, channel: _Channel) -> None:
        super().__init__()
        self._channel = channel

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self._channel.send(Logged(record.name, record.levelno, self.format(record)))
        except Exception:
            self.handleError(record)


def main(with_watchdog: bool) -> None:
    channel, stop = _Channel(), Stop()
    watchdog = _fork_watchdog(channel.incoming.fileno()) if with_watchdog else None
    signal.signal(signal.SIGTERM, lambda *_: stop.request(_TERMINATED))
    theirs = channel.incoming.readline(1000)
    # On a line of its own, after whatever the interpreter has printed.
    channel.write(b"\n" + GREETING)
    if theirs == GREETING:
        _answer(channel, stop)
    if watchdog and not stop.requested:
        os.kill(watchdog, signal.SIGKILL)
        os.waitpid(watchdog, 0)
    with suppress(OSError):
        sys.stderr.flush()
    # A model that could not be cancelled may still be running on a thread.
    os._exit(0)


def _answer(channel: _Channel, stop: Stop) -> None:
    try:
        require_sqlmesh()
    except ConfigError as error:
        return channel.send(Failure(Fault.CONFIG, str(error)))
    from sqlmesh_dag_generator.engine.perform import serve

    messages = wire.read(channel.incoming)
    opening, request = next(messages, None), next(messages, None)
    if isinstance(opening, Open) and isinstance(request, Request):
        logging.getLogger().addHandler(_Forwarding(channel))
        for name, level in opening.log_levels.items():
            logging.getLogger(name).setLevel(level)
        open_files(opening.project)
        threading.Thread(target=_listen, args=[messages, opening, stop], daemon=True).start()
        serve(opening, request, channel.send, stop)
    return None


def _listen(messages: Iterator[Message], opening: Open, stop: Stop) -> None:
    """Takes renewals until `Cancel` comes. If the messages end, the task has died."""
    try:
        while isinstance(message := next(messages, None), Renewal):
            open_files(message.project)
            opening.project.take_credentials(message.project)
    finally:
        stop.request()


def _fork_watchdog(incoming: int) -> int:
    """Ends this process and its children after their task, even if a model holds Python's lock."""
    if watchdog := os.fork():
        return watchdog
    os.closerange(0, 3)
    hang_up = select.poll()
    hang_up.register(incoming, select.POLLHUP)
    hang_up.poll()
    time.sleep(GRACE_SECONDS + 1)
    os.killpg(0, signal.SIGKILL)
    os._exit(1)

"""The engine in another process, with messages as lines on its stdin and stdout."""

from __future__ import annotations

import contextvars
import json
import logging
import os
import queue
import shlex
import signal
import subprocess
import sys
import threading
from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from sqlmesh_dag_generator.common import users_observer
from sqlmesh_dag_generator.common.formatting import how_it_ended, without_ansi
from sqlmesh_dag_generator.common.masking import Secrets
from sqlmesh_dag_generator.config.execution import SAME
from sqlmesh_dag_generator.errors import ConfigError
from sqlmesh_dag_generator.protocol import GREETING, GREETING_WORDS, VERSION, wire
from sqlmesh_dag_generator.protocol.messages import (
    Cancel,
    Failure,
    Fault,
    Logged,
    Open,
    Project,
    Renewal,
    Send,
)
from sqlmesh_dag_generator.protocol.requests import Request
from sqlmesh_dag_generator.protocol.results import Result
from sqlmesh_dag_generator.runners.base import Runner
from sqlmesh_dag_generator.version import __version__

_MAX_LINE_BYTES = 64 * 1024
_LAST_LINES = 20
#: Load balancers end a connection that is quiet, as ours is during a long query.
_PULSE_SECONDS = 15
_ONLY_HERE = (
    "That needs SQLMesh in Airflow's own interpreter: leave `execution.python` and `pod` unset"
)


def require_plain(project: Project) -> None:
    """Refuses settings that cannot leave this interpreter."""
    parts: list[tuple[str, Any]] = [("config_overrides", project.config_overrides)]
    for each in filter(None, (project.connection, project.state_connection)):
        parts.append((f'The connection "{each.name}"' if each.name else "A connection", each))
    for name, part in parts:
        try:
            wire.as_json(part)
        except wire.WireError as error:
            raise ConfigError(
                f"{name} cannot be sent to SQLMesh's process: {error}. {_ONLY_HERE}, or set this "
                "in the project's own config.py."
            ) from None
    # Unlike other settings, a variable has no type that SQLMesh would give back to it.
    for name, value in (project.config_overrides.get("variables") or {}).items():
        if json.loads(wire.as_json(value)) != value:
            raise ConfigError(
                f'The variable "{name}" cannot be sent to SQLMesh\'s process as it is. Use only '
                "text, numbers, lists, and mappings whose keys are text; in YAML, quote a date."
            )


class RemoteRunner(Runner):
    #: What errors call the engine's process.
    name: str

    def __init__(self, quotes_project: bool = True) -> None:
        """Without `quotes_project`, no error has what the project printed."""
        self._quotes_project = quotes_project
        self._outgoing: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._last: deque[str] = deque(maxlen=_LAST_LINES)
        self._secrets = Secrets()
        self._printing: threading.Thread | None = None
        #: Whether the engine has given its last message, and is ending by itself.
        self._answered = False

    @abstractmethod
    def _launch(self, project: Project, stopping: threading.Event) -> tuple[IO[bytes], IO[bytes]]:
        """Starts the engine, and returns its stdout and stderr."""

    @abstractmethod
    def _write(self, data: bytes) -> None: ...

    @abstractmethod
    def _ending(self) -> str:
        """Why stdout has ended, as words that follow `name`."""

    @abstractmethod
    def _remove(self) -> None: ...

    def start(
        self, opening: Open, request: Request[Any], receive: Send, stopping: threading.Event
    ) -> None:
        if any(users_observer.get() or ()):
            raise ConfigError(
                f"observer_scope cannot watch another process. {_ONLY_HERE}, or take the events "
                "with a sink."
            )
        require_plain(opening.project)
        try:
            self._outgoing.put(GREETING + wire.encode(opening) + wire.encode(request))
        except wire.WireError as error:
            raise ConfigError(f"The request cannot be sent: {error}. Split the project.") from None
        self._receive = receive
        self._secrets.add(opening.project.credentials)
        replies, prints = self._launch(opening.project, stopping)
        self._printing = in_background(self._read_prints, prints)
        in_background(self._read_replies, replies)
        in_background(self._send_all)

    def cancel(self) -> None:
        self._outgoing.put(wire.encode(Cancel()))

    def renew(self, project: Project) -> None:
        self._secrets.add(project.credentials)
        self._outgoing.put(wire.encode(Renewal(project)))

    def close(self) -> None:
        try:
            if self._printing and self._answered:
                self._printing.join(1)
        finally:
            self._outgoing.put(None)
            self._remove()

    def _send_all(self) -> None:
        # If the engine is gone, the end of its replies says why.
        with suppress(Exception):
            while True:
                try:
                    data = self._outgoing.get(timeout=_PULSE_SECONDS)
                except queue.Empty:
                    data = b"\n"
                if data is None:
                    return
                self._write(data)

    def _read_prints(self, stream: IO[bytes]) -> None:
        with stream:
            while line := stream.readline(_MAX_LINE_BYTES):
                self._printed(line)

    def _printed(self, line: bytes) -> None:
        if text := self._secrets.hide(without_ansi(line.decode(errors="replace").rstrip())):
            self._last.append(text[-500:])
            self._receive(Logged("sqlmesh_dag_generator.project", logging.INFO, text))

    def _read_replies(self, stream: IO[bytes]) -> None:
        try:
            with stream:
                failure = self._receive_all(stream)
        except Exception as error:
            failure = Failure(Fault.RUN, f"{self.name} cannot be understood: {error}.")
        if failure:
            self._receive(failure)

    def _receive_all(self, stream: IO[bytes]) -> Failure | None:
        while not (line := stream.readline(_MAX_LINE_BYTES)).startswith(GREETING_WORDS):
            if not line:
                return self._unexpected_end("before the engine had started", is_quoted=True)
            self._printed(line)
        if line != GREETING:
            theirs = line.removeprefix(GREETING_WORDS).decode(errors="replace").strip()
            return Failure(
                Fault.CONFIG,
                f"{self.name} speaks protocol {theirs}, and this Airflow speaks {VERSION}. Install "
                f"release {__version__} of this package there too.",
            )
        for message in wire.read(stream):
            self._answered = isinstance(message, (Result, Failure))
            self._receive(message)
            if self._answered:
                return None
        return self._unexpected_end("before its work was done", self._quotes_project)

    def _unexpected_end(self, when: str, is_quoted: bool) -> Failure:
        text = f"{self.name} {self._ending()}, {when}."
        if self._printing:
            self._printing.join(2)
        if is_quoted and self._last:
            text += " Its last output:\n" + "\n".join(list(self._last))
        return Failure(Fault.RUN, text)


def in_background(function: Callable[..., None], *arguments: Any) -> threading.Thread:
    """With the caller's context, by which Airflow knows whose log a line belongs in."""
    run = contextvars.copy_context().run
    thread = threading.Thread(target=run, args=[function, *arguments], daemon=True)
    thread.start()
    return thread


_ENGINE = Path(__file__).parent.parent / "engine" / "__main__.py"
#: These would lead another interpreter to Airflow's libraries.
_AIRFLOWS = ("PYTHONPATH", "PYTHONHOME", "PYTHONUSERBASE", "VIRTUAL_ENV")


def same_environment() -> dict[str, str]:
    """The variables under which a child of this interpreter can import all that this one can."""
    return {**os.environ, "PYTHONPATH": os.pathsep.join(str(Path(p).absolute()) for p in sys.path)}


class SubprocessRunner(RemoteRunner):
    _child: subprocess.Popen[bytes] | None = None

    def __init__(self, python: Sequence[str], quotes_project: bool = True) -> None:
        super().__init__(quotes_project)
        self._is_same = list(python) == [SAME]
        self._python = [sys.executable] if self._is_same else list(python)
        # Not the other words, which may name a package index with its password.
        self.name = f"SQLMesh's process ({shlex.quote(self._python[0])})"

    def _launch(self, project: Project, stopping: threading.Event) -> tuple[IO[bytes], IO[bytes]]:
        self._secrets.add(self._python)
        others = {name: value for name, value in os.environ.items() if name not in _AIRFLOWS}
        pipe = subprocess.PIPE
        try:
            self._child = subprocess.Popen(
                [*self._python, _ENGINE],
                env={**(same_environment() if self._is_same else others), **project.env_vars},
                # One group, so that it can be ended with all that it has started.
                start_new_session=True,
                cwd="/",
                stdin=pipe,
                stdout=pipe,
                stderr=pipe,
            )
        except OSError as error:
            raise ConfigError(
                f"execution.python: {self._python[0]} cannot be started: {error.strerror}. Give "
                "the path of an interpreter that has SQLMesh, or a list of the words that start "
                "one. It must be on every machine that parses DAG files or runs tasks."
            ) from None
        assert self._child.stdout and self._child.stderr
        return self._child.stdout, self._child.stderr

    def _write(self, data: bytes) -> None:
        assert self._child and self._child.stdin
        self._child.stdin.write(data)
        self._child.stdin.flush()

    def _ending(self) -> str:
        assert self._child
        try:
            return how_it_ended(self._child.wait(5))
        except subprocess.TimeoutExpired:
            return "closed its output"

    def _remove(self) -> None:
        if self._child and self._child.stdin:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._child.pid, signal.SIGKILL)
            self._child.wait()
            with suppress(OSError):
                self._child.stdin.close()

"""The engine in a subprocess, whose interpreter needs SQLMesh and nothing of ours."""

from __future__ import annotations

import os
import shlex
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO

from sqlmesh_dag_generator.common.formatting import how_it_ended
from sqlmesh_dag_generator.config.execution import SAME
from sqlmesh_dag_generator.errors import ConfigError
from sqlmesh_dag_generator.protocol.messages import Project
from sqlmesh_dag_generator.runners.remote import RemoteRunner

_ENGINE = Path(__file__).parent.parent / "engine" / "__main__.py"
#: These would lead another interpreter to Airflow's libraries.
_AIRFLOWS = ("PYTHONPATH", "PYTHONHOME", "PYTHONUSERBASE", "VIRTUAL_ENV")


def same_surroundings() -> dict[str, str]:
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
                env={**(same_surroundings() if self._is_same else others), **project.env_vars},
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

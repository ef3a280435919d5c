"""The engine in this interpreter. Messages pass as they are, so they may hold any object."""

from __future__ import annotations

import contextvars
import threading
from typing import Any

from sqlmesh_dag_generator.engine.session.stop import Stop
from sqlmesh_dag_generator.engine.version_check import require_sqlmesh
from sqlmesh_dag_generator.protocol.messages import Open, Project, Send
from sqlmesh_dag_generator.protocol.requests import Request
from sqlmesh_dag_generator.runners.base import Runner


class ThreadRunner(Runner):
    def __init__(self) -> None:
        self._stop = Stop()

    def start(
        self, opening: Open, request: Request[Any], receive: Send, stopping: threading.Event
    ) -> None:
        require_sqlmesh()
        self._project = opening.project
        from sqlmesh_dag_generator.engine.perform import serve

        arguments = [serve, opening, request, receive, self._stop]
        threading.Thread(target=contextvars.copy_context().run, args=arguments, daemon=True).start()

    def renew(self, project: Project) -> None:
        self._project.take_credentials(project)

    def cancel(self) -> None:
        self._stop.request()

"""The hook: it owns the connections, and runs the engine where a timeout or a kill can stop it."""

from __future__ import annotations

import contextvars
import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from typing import Any

from sqlmesh_dag_generator import airflow_compat as compat
from sqlmesh_dag_generator.collector import collector_paused
from sqlmesh_dag_generator.config import DAGGeneratorConfig
from sqlmesh_dag_generator.credentials import secrets_in
from sqlmesh_dag_generator.engine.observe.recorder import Recorder
from sqlmesh_dag_generator.engine.session.stop import Stop
from sqlmesh_dag_generator.graph.project import Project
from sqlmesh_dag_generator.protocol.requests import Request
from sqlmesh_dag_generator.protocol.results import Result
from sqlmesh_dag_generator.provider_info import FORM
from sqlmesh_dag_generator.workspace import Workspace

log = logging.getLogger(__name__)

BaseHook: Any = compat.BaseHook

#: How long stopped work gets to end. Python code in a model cannot be cancelled, and Airflow 3
#: kills a task five seconds after it has asked it to stop.
_GRACE_SECONDS = 3


def workspace_for(config: DAGGeneratorConfig | None, **settings: Any) -> Workspace:
    given = {key: value for key, value in settings.items() if value is not None}
    return Workspace(DAGGeneratorConfig.from_settings(given, config))


class SQLMeshHook(BaseHook):
    """Opens a SQLMesh project with credentials from Airflow."""

    conn_name_attr = "connection"
    default_conn_name = "sqlmesh_default"
    conn_type = "sqlmesh"
    hook_name = "SQLMesh"

    def __init__(
        self,
        project_path: str | os.PathLike[str] = ".",
        *,
        gateway: str | None = None,
        connection: Any = None,
        state_connection: Any = None,
        config: DAGGeneratorConfig | None = None,
        workspace: Workspace | None = None,
    ) -> None:
        super().__init__()
        self._workspace = workspace or workspace_for(
            config,
            project_path=None if config and project_path == "." else project_path,
            gateway=gateway,
            connection_config=connection,
            state_connection_config=state_connection,
        )
        self._stop = Stop()
        self._environment: str | None = None
        self._variables: dict[str, str] | None = None

    @classmethod
    def get_ui_field_behaviour(cls) -> dict[str, Any]:
        return {key.replace("-", "_"): value for key, value in FORM.items()}

    def rendered(self, environment: str, variables: dict[str, str]) -> None:
        """Takes the settings that are templates, as a task has rendered them."""
        self._environment, self._variables = environment, variables

    def get_conn(self) -> dict[str, Any] | None:
        """The injected warehouse connection as SQLMesh settings; None if the project's is used."""
        return self._project().connection

    @contextmanager
    def context(self) -> Iterator[Any]:
        """A loaded `sqlmesh.Context` with these connections, for work of your own."""
        from sqlmesh_dag_generator.engine.perform import opened

        with opened(self._project(), stop=self._stop) as session:
            yield session.load()

    def run(self, request: Request, recorder: Recorder, meanwhile: Callable[[], None]) -> Result:
        """Works on another thread, since a signal cannot reach one that is inside a query."""
        with collector_paused():
            from sqlmesh_dag_generator.engine.perform import perform

        project = self._project()
        outcome: Future[Result] = Future()

        def work() -> None:
            try:
                outcome.set_result(perform(project, request, recorder, self._stop))
            except BaseException as error:
                outcome.set_exception(error)

        threading.Thread(
            target=contextvars.copy_context().run, args=[work], name="sqlmesh", daemon=True
        ).start()
        try:
            while not wait([outcome], timeout=0.25).done and not self._stop.requested:
                meanwhile()
        finally:
            if not outcome.done():
                self._wind_down(outcome)
        if not outcome.done() or outcome.exception():
            self._stop.raise_if_requested()
        return outcome.result()

    def cancel(self) -> None:
        self._stop.request()

    def _wind_down(self, outcome: Future[Result]) -> None:
        log.warning("Stopping: the running queries are being cancelled.")
        self._stop.request()
        deadline = time.monotonic() + _GRACE_SECONDS
        # Again and again, for a query that was on its way when the last cancel arrived.
        while not outcome.done() and time.monotonic() < deadline:
            self._stop.cancel_queries()
            wait([outcome], timeout=0.2)

    def _project(self) -> Project:
        project = self._workspace.project_for_work(self._environment, self._variables)
        for secret in secrets_in(project.credentials):
            compat.mask_secret(secret)
        return project

"""The hook: it owns the connections, and opens the project with them."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import copy_context
from importlib.util import find_spec
from typing import Any

from sqlmesh_dag_generator import airflow_compat as compat
from sqlmesh_dag_generator.airflow_compat import BaseHook
from sqlmesh_dag_generator.common.masking import secret_spellings
from sqlmesh_dag_generator.config import DAGGeneratorConfig
from sqlmesh_dag_generator.connections.mapping import Resolved
from sqlmesh_dag_generator.errors import ConfigError
from sqlmesh_dag_generator.project.workspace import Workspace
from sqlmesh_dag_generator.protocol.messages import Project, Send
from sqlmesh_dag_generator.protocol.requests import Request
from sqlmesh_dag_generator.protocol.results import R
from sqlmesh_dag_generator.provider_info import FIELDS, FORM
from sqlmesh_dag_generator.reporting.invocation import Invocation
from sqlmesh_dag_generator.runners.base import RENEW_SECONDS, Runner, ask, renew


def workspace_for(config: DAGGeneratorConfig | None, **settings: Any) -> Workspace:
    given = {key: value for key, value in settings.items() if value is not None}
    return Workspace(DAGGeneratorConfig.from_settings(given, config))


class SQLMeshHook(BaseHook):
    """Opens a SQLMesh project with credentials from Airflow.

    :param project_path: The folder of the SQLMesh project.
    :param gateway: The SQLMesh gateway to use. The default is the project's own.
    :param connection: An Airflow connection id, a dict or a function that gives the warehouse.
    :param state_connection: The same for SQLMesh's state.
    :param config: A whole `DAGGeneratorConfig`, for any other setting.
    """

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
        self._stopping = threading.Event()
        self._environment: str | None = None
        self._variables: dict[str, str] | None = None

    @classmethod
    def get_ui_field_behaviour(cls) -> dict[str, Any]:
        return {key.replace("-", "_"): value for key, value in FORM.items()}

    @classmethod
    def get_connection_form_widgets(cls) -> dict[str, Any]:
        """For Airflow before 3.3, whose web server has these libraries or stands in for them."""
        from flask_appbuilder.fieldwidgets import BS3TextFieldWidget
        from wtforms import StringField

        field = FIELDS["type"]
        widget = BS3TextFieldWidget()
        return {
            "type": StringField(field["label"], description=field["description"], widget=widget)
        }

    def rendered(self, environment: str, variables: dict[str, str]) -> None:
        """Takes the settings that are templates, as a task has rendered them."""
        self._environment, self._variables = environment, variables

    def get_conn(self) -> dict[str, Any] | None:
        """The injected warehouse connection as SQLMesh settings; None if the project's is used."""
        found = self._project().connection
        return Resolved(found.settings, found.name, found.driver) if found else None

    @contextmanager
    def context(self) -> Iterator[Any]:
        """A loaded `sqlmesh.Context` with these connections, for work of your own."""
        if not find_spec("sqlmesh"):
            raise ConfigError(
                "SQLMeshHook.context() needs SQLMesh in this interpreter, whatever `execution` "
                "says. Use the full package, or run this work with @task.external_python."
            )
        from sqlmesh_dag_generator.engine.perform import opened

        project, closed = self._project(), threading.Event()

        def keep_renewing() -> None:
            while project.expires and not closed.wait(RENEW_SECONDS):
                renew(project.take_credentials, self._project)

        threading.Thread(target=copy_context().run, args=[keep_renewing], daemon=True).start()
        try:
            with opened(project) as session:
                yield session.load()
        finally:
            closed.set()

    def run(
        self,
        request: Request[R],
        runner: Runner,
        invocation: Invocation,
        report: Send,
        meanwhile: Callable[[], None],
    ) -> R:
        graph = self._workspace.graph_if_read
        opening = invocation.opening(self._project(), graph.aliases if graph else {})
        return ask(runner, opening, request, report, self._stopping, meanwhile, self._project)

    def cancel(self) -> None:
        self._stopping.set()

    def _project(self) -> Project:
        project = self._workspace.project_for_work(self._environment, self._variables)
        for secret in secret_spellings(project.credentials):
            compat.mask_secret(secret)
        return project

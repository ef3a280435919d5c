"""What Airflow loads in every process: the timetable, and the status page's tab."""

from __future__ import annotations

from typing import Any

from airflow.plugins_manager import AirflowPlugin

from sqlmesh_dag_generator.airflow.timetable import SQLMeshTimetable
from sqlmesh_dag_generator.airflow_compat import has_plugin_tabs


class StatusPage:
    """Imports the page at its first request, since tasks load plugins too."""

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        from sqlmesh_dag_generator.airflow.ui.routes import app

        await app(scope, receive, send)


_APP = {"app": StatusPage(), "name": "SQLMesh", "url_prefix": "/sqlmesh"}
_TAB = {
    "name": "SQLMesh",
    "destination": "dag",
    "url_route": "sqlmesh",
    # With no leading slash, so that it holds where Airflow is served under a path.
    "href": "sqlmesh/dags/{DAG_ID}/",
}


class SQLMeshPlugin(AirflowPlugin):
    name = "sqlmesh"
    timetables = [SQLMeshTimetable]  # noqa: RUF012
    fastapi_apps = [_APP] if has_plugin_tabs() else []
    external_views = [_TAB] if has_plugin_tabs() else []

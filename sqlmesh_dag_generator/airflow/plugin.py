"""What Airflow loads in every process: the timetable, the pages, and the triggerer's relief."""

from __future__ import annotations

import sys
from typing import Any

from airflow.plugins_manager import AirflowPlugin

from sqlmesh_dag_generator.airflow.timetable import SQLMeshTimetable
from sqlmesh_dag_generator.airflow_compat import has_plugin_tabs, version
from sqlmesh_dag_generator.airflow_compat.triggerer import lighten_our_triggers

if sys.argv[1:2] == ["triggerer"] and version() >= (3, 3):
    lighten_our_triggers()


class Pages:
    """Imports them at their first request, since tasks load plugins too."""

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        from sqlmesh_dag_generator.airflow.ui.routes import app

        await app(scope, receive, send)


_APP = {"app": Pages(), "name": "SQLMesh", "url_prefix": "/sqlmesh"}
_VIEWS = [
    # With no leading slash, so that it holds where Airflow is served under a path.
    {"name": "SQLMesh", "destination": place, "url_route": route, "href": f"sqlmesh/dags/{page}"}
    for place, route, page in (
        ("nav", "sqlmesh-overview", "~/"),
        ("dag", "sqlmesh", "{DAG_ID}/"),
        ("task", "sqlmesh-model", "{DAG_ID}/?task={TASK_ID}"),
        ("task_instance", "sqlmesh-table", "{DAG_ID}/?task={TASK_ID}"),
    )
]


class SQLMeshPlugin(AirflowPlugin):
    name = "sqlmesh"
    timetables = [SQLMeshTimetable]  # noqa: RUF012
    fastapi_apps = [_APP] if has_plugin_tabs() else []
    external_views = _VIEWS if has_plugin_tabs() else []

"""What Airflow reads through the provider entry point. It must not import Airflow."""

from __future__ import annotations

from typing import Any

from sqlmesh_dag_generator.version import __version__


def get_provider_info() -> dict[str, Any]:
    return {
        "package-name": "airflow-provider-sqlmesh",
        "name": "SQLMesh",
        "description": "Run a SQLMesh project in Airflow, one task per model.",
        "versions": [__version__],
        "connection-types": [
            {
                "connection-type": "sqlmesh",
                "hook-class-name": "sqlmesh_dag_generator.airflow.hook.SQLMeshHook",
            }
        ],
    }

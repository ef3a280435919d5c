"""What Airflow reads through the provider entry point. It must not import Airflow."""

from __future__ import annotations

from typing import Any

from sqlmesh_dag_generator.version import __version__

#: The form of the connection type. Airflow 3.3 reads it from here, and not from the hook.
FORM: dict[str, Any] = {
    "hidden-fields": [],
    "relabeling": {"login": "User", "schema": "Database", "password": "Password or token"},
    "placeholders": {
        "host": "warehouse.example.com, or a DuckDB file",
        "schema": "The database, catalog or project",
        "extra": '{"sslmode": "require"}',
    },
}
#: The form's own fields, each of which is a key of the extra.
FIELDS: dict[str, Any] = {
    "type": {
        "label": "Warehouse type",
        "description": "Required. As in SQLMesh's config: postgres, snowflake, trino, duckdb, …",
        "schema": {"type": "string"},
    }
}


def get_provider_info() -> dict[str, Any]:
    return {
        "package-name": "airflow-provider-sqlmesh",
        "name": "SQLMesh",
        "description": "Run a SQLMesh project in Airflow, one task per model.",
        "versions": [__version__],
        "connection-types": [
            {
                "connection-type": "sqlmesh",
                "hook-class-name": "sqlmesh_dag_generator.airflow.hooks.sqlmesh.SQLMeshHook",
                "hook-name": "SQLMesh",
                "ui-field-behaviour": FORM,
                "conn-fields": FIELDS,
            }
        ],
    }


def get_slim_provider_info() -> dict[str, Any]:
    """Airflow refuses a provider whose name is not that of its distribution."""
    return {**get_provider_info(), "package-name": "airflow-provider-sqlmesh-slim"}

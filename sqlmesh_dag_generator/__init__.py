"""Run a SQLMesh project in Apache Airflow, one truthful task per model.

Each public name is imported when it is first used, so that this import costs nothing.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from sqlmesh_dag_generator.version import __version__

_MODULES = {
    "generator": "SQLMeshDAGGenerator build_dag_groups build_manifest write_manifest",
    "config": "DAGGeneratorConfig DAGGroupConfig ModelTriggerConfig RecoveryConfig TaskOverride",
    "errors": "ConfigError ProjectError RunError SelectionError SQLMeshDagError",
    "selection": "explain_selection select_models",
    "manifest.comparing": "diff_manifests",
    "blueprint.groups": "describe_dag_groups plan_dag_groups",
    "connections": "CredentialResolver register_credential_resolver resolve_credentials",
    "reporting.reader": "read_events",
    "engine.observe.scope": "Observer observer_scope update_execution",
    "airflow.hooks.sqlmesh": "SQLMeshHook",
    "airflow.operators.model": "SQLMeshModelOperator",
    "airflow.sensors.model": "SQLMeshModelSensor",
    "airflow.operators.deploy": "SQLMeshLintOperator SQLMeshPlanOperator SQLMeshUnitTestOperator",
    "airflow.operators.maintenance": "SQLMeshAuditOperator SQLMeshBackfillOperator "
    "SQLMeshHealthCheckOperator SQLMeshJanitorOperator SQLMeshRestateOperator",
    "airflow_compat": "BaseHook BashOperator Dataset EmptyOperator ExternalTaskSensor "
    "PythonOperator TriggerDagRunOperator Variable dag_schedule_kwargs is_airflow_3 "
    "make_dataset supports_datasets",
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names.split()}

# `import *` leaves out what would import SQLMesh.
__all__ = [
    "__version__",
    *(name for name, home in _HOMES.items() if home != "engine.observe.scope"),
]

if TYPE_CHECKING:
    from sqlmesh_dag_generator.config import DAGGeneratorConfig as DAGGeneratorConfig
    from sqlmesh_dag_generator.errors import SelectionError as SelectionError
    from sqlmesh_dag_generator.generator import SQLMeshDAGGenerator as SQLMeshDAGGenerator
    from sqlmesh_dag_generator.generator import build_dag_groups as build_dag_groups
    from sqlmesh_dag_generator.manifest.comparing import diff_manifests as diff_manifests


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted(_HOMES)

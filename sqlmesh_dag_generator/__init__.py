"""Run a SQLMesh project in Apache Airflow, one truthful task per model.

Each public name is imported when it is first used, so that this import costs nothing.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from sqlmesh_dag_generator.common.gc_tuning import gc_paused
from sqlmesh_dag_generator.version import __version__

_MODULES = {
    "airflow.hooks.sqlmesh": "SQLMeshHook",
    "airflow.operators.deploy": "SQLMeshInvalidateOperator SQLMeshLintOperator "
    "SQLMeshPlanOperator SQLMeshUnitTestOperator",
    "airflow.operators.loading": "SQLMeshBackfillOperator SQLMeshRestateOperator "
    "SQLMeshRunOperator",
    "airflow.operators.maintenance": "SQLMeshAuditOperator SQLMeshHealthCheckOperator "
    "SQLMeshJanitorOperator SQLMeshStatusOperator",
    "airflow.operators.model": "SQLMeshModelOperator",
    "airflow.operators.rollback": "SQLMeshRollbackOperator",
    "airflow.sensors.model": "SQLMeshModelSensor",
    "airflow_compat": "BaseHook BashOperator Dataset EmptyOperator ExternalTaskSensor "
    "PythonOperator TriggerDagRunOperator Variable dag_schedule_kwargs "
    "is_airflow_3 make_dataset supports_datasets",
    "blueprint.groups": "describe_dag_groups plan_dag_groups",
    "config": "DAGGeneratorConfig DAGGroupConfig ModelTriggerConfig RecoveryConfig TaskOverride",
    "connections": "CredentialResolver register_credential_resolver resolve_credentials",
    "engine.observe.scope": "Observer observer_scope update_execution",
    "errors": "ConfigError ProjectError RunError SQLMeshDagError SelectionError",
    "generator": "SQLMeshDAGGenerator build_dag_groups build_manifest write_manifest",
    "manifest.reading": "diff_manifests",
    "project.workspace": "strict_parsing",
    "reporting.reader": "read_events",
    "reporting.records": "CommandOutput Diagnostic LifecycleEvent",
    "selection": "explain_selection select_models",
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names.split()}

# `import *` leaves out what would import SQLMesh.
__all__ = [
    "BaseHook",
    "BashOperator",
    "CommandOutput",
    "ConfigError",
    "CredentialResolver",
    "DAGGeneratorConfig",
    "DAGGroupConfig",
    "Dataset",
    "Diagnostic",
    "EmptyOperator",
    "ExternalTaskSensor",
    "LifecycleEvent",
    "ModelTriggerConfig",
    "ProjectError",
    "PythonOperator",
    "RecoveryConfig",
    "RunError",
    "SQLMeshAuditOperator",
    "SQLMeshBackfillOperator",
    "SQLMeshDAGGenerator",
    "SQLMeshDagError",
    "SQLMeshHealthCheckOperator",
    "SQLMeshHook",
    "SQLMeshInvalidateOperator",
    "SQLMeshJanitorOperator",
    "SQLMeshLintOperator",
    "SQLMeshModelOperator",
    "SQLMeshModelSensor",
    "SQLMeshPlanOperator",
    "SQLMeshRestateOperator",
    "SQLMeshRollbackOperator",
    "SQLMeshRunOperator",
    "SQLMeshStatusOperator",
    "SQLMeshUnitTestOperator",
    "SelectionError",
    "TaskOverride",
    "TriggerDagRunOperator",
    "Variable",
    "__version__",
    "build_dag_groups",
    "build_manifest",
    "dag_schedule_kwargs",
    "describe_dag_groups",
    "diff_manifests",
    "explain_selection",
    "is_airflow_3",
    "make_dataset",
    "plan_dag_groups",
    "read_events",
    "register_credential_resolver",
    "resolve_credentials",
    "select_models",
    "strict_parsing",
    "supports_datasets",
    "write_manifest",
]

# For type checkers and editors.
if TYPE_CHECKING:
    from sqlmesh_dag_generator.airflow.hooks.sqlmesh import SQLMeshHook
    from sqlmesh_dag_generator.airflow.operators.deploy import (
        SQLMeshInvalidateOperator,
        SQLMeshLintOperator,
        SQLMeshPlanOperator,
        SQLMeshUnitTestOperator,
    )
    from sqlmesh_dag_generator.airflow.operators.loading import (
        SQLMeshBackfillOperator,
        SQLMeshRestateOperator,
        SQLMeshRunOperator,
    )
    from sqlmesh_dag_generator.airflow.operators.maintenance import (
        SQLMeshAuditOperator,
        SQLMeshHealthCheckOperator,
        SQLMeshJanitorOperator,
        SQLMeshStatusOperator,
    )
    from sqlmesh_dag_generator.airflow.operators.model import SQLMeshModelOperator
    from sqlmesh_dag_generator.airflow.operators.rollback import SQLMeshRollbackOperator
    from sqlmesh_dag_generator.airflow.sensors.model import SQLMeshModelSensor
    from sqlmesh_dag_generator.airflow_compat import (
        BaseHook,
        BashOperator,
        Dataset,
        EmptyOperator,
        ExternalTaskSensor,
        PythonOperator,
        TriggerDagRunOperator,
        Variable,
        dag_schedule_kwargs,
        is_airflow_3,
        make_dataset,
        supports_datasets,
    )
    from sqlmesh_dag_generator.blueprint.groups import describe_dag_groups, plan_dag_groups
    from sqlmesh_dag_generator.config import (
        DAGGeneratorConfig,
        DAGGroupConfig,
        ModelTriggerConfig,
        RecoveryConfig,
        TaskOverride,
    )
    from sqlmesh_dag_generator.connections import (
        CredentialResolver,
        register_credential_resolver,
        resolve_credentials,
    )
    from sqlmesh_dag_generator.engine.observe.scope import Observer as Observer
    from sqlmesh_dag_generator.engine.observe.scope import observer_scope as observer_scope
    from sqlmesh_dag_generator.engine.observe.scope import update_execution as update_execution
    from sqlmesh_dag_generator.errors import (
        ConfigError,
        ProjectError,
        RunError,
        SelectionError,
        SQLMeshDagError,
    )
    from sqlmesh_dag_generator.generator import (
        SQLMeshDAGGenerator,
        build_dag_groups,
        build_manifest,
        write_manifest,
    )
    from sqlmesh_dag_generator.manifest.reading import diff_manifests
    from sqlmesh_dag_generator.project.workspace import strict_parsing
    from sqlmesh_dag_generator.reporting.reader import read_events
    from sqlmesh_dag_generator.reporting.records import CommandOutput, Diagnostic, LifecycleEvent
    from sqlmesh_dag_generator.selection import explain_selection, select_models


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with gc_paused():
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted(_HOMES)

"""Settings, validated the same way whether they come from keywords, a dict or a YAML file."""

from sqlmesh_dag_generator.config.airflow import AirflowConfig, DAGGroupConfig, RecoveryConfig
from sqlmesh_dag_generator.config.execution import ExecutionConfig
from sqlmesh_dag_generator.config.generation import (
    GenerationConfig,
    ModelTriggerConfig,
    TaskOverride,
)
from sqlmesh_dag_generator.config.observer import ObserverConfig
from sqlmesh_dag_generator.config.root import DAGGeneratorConfig
from sqlmesh_dag_generator.config.sqlmesh import SQLMeshConfig

__all__ = [
    "AirflowConfig",
    "DAGGeneratorConfig",
    "DAGGroupConfig",
    "ExecutionConfig",
    "GenerationConfig",
    "ModelTriggerConfig",
    "ObserverConfig",
    "RecoveryConfig",
    "SQLMeshConfig",
    "TaskOverride",
]

"""Joins the tasks of several projects in one DAG, where one reads a model of another."""

from __future__ import annotations

from typing import Any

from sqlmesh_dag_generator.airflow.operators.model import SQLMeshModelOperator
from sqlmesh_dag_generator.airflow.operators.placeholder import SQLMeshPlaceholderOperator
from sqlmesh_dag_generator.airflow.run.pipeline import Pipeline
from sqlmesh_dag_generator.airflow.sensors.source import SQLMeshSourceSensor


def join_projects(dag: Any, newest: Pipeline, rule_after_skips: str) -> None:
    nodes: dict[Pipeline, dict[str, Any]] = {}
    for task in dag.task_dict.values():
        is_node = isinstance(
            task, (SQLMeshModelOperator, SQLMeshPlaceholderOperator, SQLMeshSourceSensor)
        )
        if is_node and task.model and task.pipeline.start_task:
            nodes.setdefault(task.pipeline, {}).setdefault(task.model, task)
    for other in nodes:
        if other is not newest and newest in nodes:
            _join(nodes, newest, other, rule_after_skips)
            _join(nodes, other, newest, rule_after_skips)


def _join(
    nodes: dict[Pipeline, dict[str, Any]], writing: Pipeline, reading: Pipeline, rule: str
) -> None:
    own, theirs = writing.workspace.inventory.lineage, reading.workspace.inventory.lineage
    for name, writer in nodes[writing].items():
        is_written = name in writing.model_tasks and not own.nodes[name].is_source
        if not is_written or name not in theirs.nodes:
            continue
        if name in reading.model_tasks and not theirs.nodes[name].is_source:
            continue
        # The node that shows it as a source, or without those, each model that reads it.
        for reader in [name] if name in nodes[reading] else theirs.children[name]:
            if task := nodes[reading].get(reader):
                task.set_upstream(writer)
                if writing.config.generation.mark_skipped:
                    task.trigger_rule = type(task.trigger_rule)(rule)

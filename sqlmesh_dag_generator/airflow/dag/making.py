"""What the generator asks of Airflow: single tasks, a project's tasks, and whole DAGs."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import Any

from sqlmesh_dag_generator import airflow_compat as compat
from sqlmesh_dag_generator.airflow.dag.announcing import announce_after
from sqlmesh_dag_generator.airflow.dag.settings import new_dag, task_defaults
from sqlmesh_dag_generator.airflow.dag.tasks import Builder
from sqlmesh_dag_generator.airflow.operators.announcing import AnnouncingOperator
from sqlmesh_dag_generator.airflow.operators.around_models import SQLMeshStartOperator
from sqlmesh_dag_generator.airflow.run.form import add_form
from sqlmesh_dag_generator.airflow.run.pipeline import Pipeline
from sqlmesh_dag_generator.blueprint.cards import DAG_HEADING, dag_card, helper_card
from sqlmesh_dag_generator.blueprint.groups import Split, schedule_of
from sqlmesh_dag_generator.blueprint.layout import Blueprint, Neighbours
from sqlmesh_dag_generator.blueprint.triggers import asset_uri
from sqlmesh_dag_generator.config import DAGGeneratorConfig
from sqlmesh_dag_generator.errors import ConfigError
from sqlmesh_dag_generator.graph.model import Model
from sqlmesh_dag_generator.graph.project import absolute
from sqlmesh_dag_generator.runners.choosing import require_sendable
from sqlmesh_dag_generator.workspace import Workspace, project_of

log = logging.getLogger(__name__)


def add_task(dag: Any, workspace: Workspace, operator: Any, arguments: dict[str, Any]) -> Any:
    # An argument that is None would override the DAG's default_args.
    given = {key: value for key, value in arguments.items() if value is not None}
    defaults = task_defaults(workspace.config.airflow)
    task = operator(
        dag=dag, pipeline=Pipeline(workspace, workspace.config), **{**defaults, **given}
    )
    add_form(dag, task.form())
    if workspace.config.generation.model_docs and not task.doc_md:
        task.doc_md = helper_card(task.command)
    if task.command in ("backfill", "restate"):
        workspace.forms.setdefault(task.command, task.dag_id)
    # What is loaded into an environment apart is no news for those who read prod.
    if isinstance(task, AnnouncingOperator) and not getattr(task, "is_apart", False):
        announce_after(task, workspace)
    return task


def add_tasks(
    dag: Any,
    workspace: Workspace,
    config: DAGGeneratorConfig,
    models: dict[str, Model],
    neighbours: Neighbours | None = None,
) -> dict[str, Any]:
    require_sendable(config.execution, project_of(config))
    has_run_end = workspace.graph.has_run_end
    blueprint = Blueprint(workspace.inventory, config, models, dag.dag_id, has_run_end, neighbours)
    workspace.dags[dag.dag_id] = dag
    if not dag.doc_md:
        dag.doc_md = _card(config, models)
    elif dag.doc_md.startswith(DAG_HEADING) and _has_models(dag):
        dag.doc_md += f"\n{_card(config, models) or ''}"
    return Builder(dag, blueprint, workspace).build()


def _has_models(dag: Any) -> bool:
    return any(isinstance(task, SQLMeshStartOperator) for task in dag.tasks)


def empty_dag(
    config: DAGGeneratorConfig, models: dict[str, Model], schedule: Any, select: Any = None
) -> Any:
    return new_dag(config.airflow, schedule, _card(config, models, select))


def _card(config: DAGGeneratorConfig, models: dict[str, Model], select: Any = None) -> str | None:
    if not config.generation.model_docs:
        return None
    project = ", ".join(Path(absolute(path)).name for path in config.sqlmesh.paths)
    selection = " ".join(select or config.generation.select)
    return dag_card(models, project, config.sqlmesh.gateway, selection)


def group_dags(workspace: Workspace, config: DAGGeneratorConfig, strict: bool) -> dict[str, Any]:
    split = Split(workspace.inventory, config)
    for overlap in split.overlaps():
        if strict:
            raise ConfigError(f"{overlap} Exclude them from all groups but one.")
        log.warning("%s", overlap)
    settings = {plan.group.dag_id: plan.config.generation for plan in split.plans}
    nodes = workspace.inventory.lineage.nodes
    dags = {}
    for plan in split.plans:
        schedule = schedule_of(plan.config, plan.models)
        if plan.starts_on_assets:
            upstreams = plan.external_upstreams.items()
            schedule = compat.any_of(
                [asset_uri(nodes[name], settings[owner]) for name, owner in upstreams]
            )
        dag = dags[plan.group.dag_id] = empty_dag(
            plan.config, plan.models, schedule, plan.group.select
        )
        add_tasks(dag, workspace, plan.config, plan.models, split.neighbours(plan))
    return dags

"""Makes the three tasks of a reviewed deploy."""

from __future__ import annotations

from collections.abc import Mapping
from datetime import timedelta
from typing import Any

from sqlmesh_dag_generator import airflow_compat as compat
from sqlmesh_dag_generator.airflow.dag.builder import task_defaults
from sqlmesh_dag_generator.airflow.dag.factory import add_task
from sqlmesh_dag_generator.airflow.operators import review
from sqlmesh_dag_generator.airflow_compat import DAG
from sqlmesh_dag_generator.blueprint import ids
from sqlmesh_dag_generator.blueprint.cards import helper_card
from sqlmesh_dag_generator.config.section import as_list
from sqlmesh_dag_generator.config.sqlmesh import is_prod
from sqlmesh_dag_generator.errors import ConfigError
from sqlmesh_dag_generator.project.workspace import Workspace


def add_review_tasks(
    dag: DAG,
    workspace: Workspace,
    approvers: Any,
    timeout: timedelta | None,
    arguments: dict[str, Any],
) -> list[Any]:
    config, users = workspace.config, _users(approvers)
    _refuse_what_cannot_hold(workspace, users, timeout, arguments)
    arguments = {"execution_timeout": config.generation.plan_timeout, **arguments}
    own: dict[str, Any] = {"task_id": ids.PREVIEW, "do_xcom_push": True}
    preview = add_task(dag, workspace, review.SQLMeshPreviewOperator, {**arguments, **own})

    own = {
        **task_defaults(config.airflow),
        "task_id": ids.APPROVE,
        "dag": dag,
        "pipeline": preview.pipeline,
        "preview_task": preview.task_id,
        "approvers": users,
        "doc_md": helper_card("approve") if config.generation.model_docs else None,
        # The DAG's defaults are meant for tasks that do work.
        "do_xcom_push": True,
        "retries": 0,
        "execution_timeout": None,
    }
    approval: Any
    if compat.has_approvals():
        from sqlmesh_dag_generator.airflow.operators.approval import SQLMeshApprovalOperator

        approval = SQLMeshApprovalOperator(timeout=timeout, **own)
    else:
        approval = review.SQLMeshDigestApprovalOperator(**own)

    own = {"task_id": ids.DEPLOY, "approval_task": approval.task_id}
    deploy = add_task(dag, workspace, review.SQLMeshApprovedDeployOperator, {**arguments, **own})
    preview >> approval >> deploy
    return [preview, approval, deploy]


def _users(approvers: Any) -> list[dict[str, str]]:
    given = [approvers] if isinstance(approvers, Mapping) else as_list(approvers)
    users = [{"id": each, "name": each} if isinstance(each, str) else each for each in given]
    is_valid = all(isinstance(u, Mapping) and u.get("id") and u.get("name") for u in users)
    if approvers is not None and not (users and is_valid):
        raise ConfigError(
            'approvers should list users, each as a name or as {"id": ..., "name": ...}. To let '
            "anyone approve who may edit the DAG, leave it out."
        )
    return [{"id": str(u["id"]), "name": str(u["name"])} for u in users if approvers]


def _refuse_what_cannot_hold(
    workspace: Workspace, users: list[Any], timeout: timedelta | None, arguments: dict[str, Any]
) -> None:
    settings = workspace.config.generation
    if settings.auto_replan_on_change and not settings.follows_state:
        raise ConfigError(
            "With auto_replan_on_change, the models' DAG would deploy a change while it waits for "
            "its review. Give the generator auto_replan_on_change=False."
        )
    if not is_prod(workspace.config.sqlmesh.environment) or "environment" in arguments:
        raise ConfigError("A review is of a deploy to prod. Remove the setting environment.")
    if timeout and not compat.has_approvals():
        raise ConfigError("approval_timeout needs Airflow 3.1, where a task waits. Remove it.")
    if users and not compat.knows_triggering_user():
        raise ConfigError(
            "Airflow 3.0 does not tell a task who triggered its run, so approvers cannot be "
            "checked. Upgrade Airflow, or remove it and limit who may trigger the DAG."
        )

"""What the generator asks of Airflow: single tasks, a project's tasks, and whole DAGs."""

from __future__ import annotations

import logging
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from sqlmesh_dag_generator import airflow_compat as compat
from sqlmesh_dag_generator.airflow.dag.builder import (
    Builder,
    require_partitions,
    supported,
    task_defaults,
)
from sqlmesh_dag_generator.airflow.operators.base import SQLMeshOperator
from sqlmesh_dag_generator.airflow.operators.lifecycle import SQLMeshStartOperator
from sqlmesh_dag_generator.airflow.operators.loading import LoadingOperator
from sqlmesh_dag_generator.airflow.run.conf import add_form
from sqlmesh_dag_generator.airflow.run.pipeline import Pipeline
from sqlmesh_dag_generator.airflow_compat import DAG
from sqlmesh_dag_generator.blueprint import ids
from sqlmesh_dag_generator.blueprint.arguments import (
    asset_uri,
    default_arguments,
    partitions_uri,
    shared_arguments,
    triggers_by_model,
    whole_dag_trigger,
)
from sqlmesh_dag_generator.blueprint.cards import DAG_HEADING, dag_card, helper_card
from sqlmesh_dag_generator.blueprint.groups import Split, schedule_of
from sqlmesh_dag_generator.blueprint.layout import Blueprint, Neighbours
from sqlmesh_dag_generator.common.ticks import Ticks
from sqlmesh_dag_generator.config import AirflowConfig, DAGGeneratorConfig
from sqlmesh_dag_generator.config.section import airflow_id, with_callbacks
from sqlmesh_dag_generator.errors import ConfigError, SQLMeshDagError
from sqlmesh_dag_generator.graph.files import absolute
from sqlmesh_dag_generator.graph.model import Model
from sqlmesh_dag_generator.project.workspace import Workspace, project_of
from sqlmesh_dag_generator.runners.base import require_sendable

log = logging.getLogger(__name__)


def add_task(
    dag: DAG, workspace: Workspace, operator: type[SQLMeshOperator], arguments: dict[str, Any]
) -> SQLMeshOperator:
    # An argument that is None would override the DAG's default_args.
    given = {key: value for key, value in arguments.items() if value is not None}
    defaults = task_defaults(workspace.config.airflow)
    if issubclass(operator, LoadingOperator):
        defaults.update(shared_arguments(workspace.config.generation))
    task = operator(
        dag=dag, pipeline=Pipeline(workspace, workspace.config), **{**defaults, **given}
    )
    add_form(dag, task.form())
    if workspace.config.generation.model_docs and not task.doc_md:
        task.doc_md = helper_card(task.command)
    if task.command in ("backfill", "restate"):
        workspace.forms.setdefault(task.command, task.dag_id)
    if task.command == "run_all":
        workspace.dags[task.dag_id] = dag
    # Do not emit asset events for dev environments.
    if getattr(task, "is_dev", False):
        return task
    if isinstance(task, LoadingOperator):
        announce_after(task, workspace)
    elif task.command in ("plan", "rollback"):
        _give_assets(task, workspace)
    return task


def add_tasks(
    dag: DAG,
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


def _has_models(dag: DAG) -> bool:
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
            uris = [asset_uri(nodes[name], settings[owner]) for name, owner in upstreams]
            ticks = split.later_ticks(plan)
            schedule = (
                compat.assets_or_time(uris, as_schedule(ticks)) if ticks else compat.any_of(uris)
            )
        dag = dags[plan.group.dag_id] = empty_dag(
            plan.config, plan.models, schedule, plan.group.select
        )
        add_tasks(dag, workspace, plan.config, plan.models, split.neighbours(plan))
    return dags


#: The models whose new data starts a DAG, the end of the trigger's id, and its arguments.
_Trigger = tuple[list[str], str, dict[str, Any]]


def announce_after(task: LoadingOperator, workspace: Workspace) -> None:
    """Gives a task that loads several models their assets and their triggers."""
    try:
        uris, triggers = _announcements(workspace)
    except SQLMeshDagError as error:
        # The task may well be wanted while the project's files do not load.
        log.warning("%s will emit no asset event and start no DAG. %s", task.task_id, error)
        return
    require_partitions(workspace.config.generation)
    for name, own in uris.items():
        task.announcement_of(name, *own)
    for models, ending, arguments in triggers:
        if (target := arguments["trigger_dag_id"]) == task.dag_id:
            continue
        from sqlmesh_dag_generator.airflow.operators.trigger_dag import SQLMeshTriggerOperator

        after = f"{task.task_id.rpartition('.')[2]}__{ending}"
        trigger = SQLMeshTriggerOperator(
            task_id=ids.prefixed(ids.trigger_id(target, after), None),
            dag=task.dag,
            pipeline=task.pipeline,
            models=models,
            loaded_by=task.task_id,
            **{**task_defaults(workspace.config.airflow), **arguments},
        )
        trigger.set_upstream(task)
        for name in models:
            trigger.listen_to(task, name)


def _give_assets(task: SQLMeshOperator, workspace: Workspace) -> None:
    """A deploy emits the models' asset events. Their own tasks start the DAGs that they trigger."""
    config = workspace.config
    emits = (
        config.generation.emit_datasets or config.generation.emit_partitions or config.dag_groups
    )
    try:
        uris = _announcements(workspace, with_seeds=True)[0] if emits else {}
    except SQLMeshDagError as error:
        log.warning("%s will emit no asset event. %s", task.task_id, error)
        return
    require_partitions(config.generation)
    for name, own in uris.items():
        task.announcement_of(name, *own)


def _announcements(
    workspace: Workspace, with_seeds: bool = False
) -> tuple[dict[str, tuple[str | None, str | None]], list[_Trigger]]:
    """Those of the DAG, or of the DAGs, that the same settings make."""
    inventory, config = workspace.inventory, workspace.config
    dags = [(config, workspace.models, frozenset[str]())]
    if config.dag_groups:
        split = Split(inventory, config)
        dags = [(p.config, p.models, split.neighbours(p).announced) for p in split.plans]
    uris, triggers = {}, []
    for own, selection, awaited in dags:
        settings = own.generation
        models = {n: m for n, m in selection.items() if m.has_intervals and not m.is_source}
        seeds = {n: m for n, m in selection.items() if m.kind == "SEED" and with_seeds}
        for name, model in {**models, **seeds}.items():
            emits = settings.emit_datasets or name in awaited
            own_uris = (
                asset_uri(model, settings) if emits else None,
                partitions_uri(model, settings),
            )
            if any(own_uris):
                uris[name] = own_uris
        for name, found in triggers_by_model(models, settings, inventory.selector).items():
            triggers += [([name], inventory.ids.of(name), arguments) for arguments in found]
        if settings.trigger_dag_id:
            dag_id = own.airflow.dag_id
            triggers.append((list(models), dag_id, whole_dag_trigger(settings, dag_id)))
    return uris, sorted(triggers, key=lambda trigger: trigger[1])


#: Fixed, since a start that moved would make a new DAG version on every parse.
_DEFAULT_START = datetime(2024, 1, 1, tzinfo=timezone.utc)


def as_schedule(schedule: Any) -> Any:
    if not isinstance(schedule, Ticks):
        return schedule
    from sqlmesh_dag_generator.airflow.timetable import SQLMeshTimetable

    return SQLMeshTimetable(schedule.crons)


def new_dag(settings: AirflowConfig, schedule: Any, card: str | None) -> Any:
    default_args = with_callbacks(default_arguments(settings.default_args))
    on_miss = with_callbacks({"sla_miss_callback": settings.sla_miss_callback})
    return compat.DAG(
        dag_id=airflow_id(settings.dag_id),
        description=settings.description,
        schedule=as_schedule(schedule),
        start_date=settings.start_date or default_args.get("start_date") or _DEFAULT_START,
        catchup=settings.catchup,
        max_active_runs=settings.max_active_runs,
        default_args=supported(default_args),
        tags=list(settings.tags),
        doc_md=card,
        **supported(on_miss if settings.sla_miss_callback else {}),
    )

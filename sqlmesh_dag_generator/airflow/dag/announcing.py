"""Gives a task that loads several models their assets and their triggers."""

from __future__ import annotations

import logging
from typing import Any

from sqlmesh_dag_generator.airflow.dag.settings import task_defaults
from sqlmesh_dag_generator.blueprint import ids
from sqlmesh_dag_generator.blueprint.groups import Split
from sqlmesh_dag_generator.blueprint.triggers import asset_uri, triggers_by_model, whole_dag_trigger
from sqlmesh_dag_generator.errors import SQLMeshDagError
from sqlmesh_dag_generator.workspace import Workspace

log = logging.getLogger(__name__)

#: The models whose new data starts a DAG, the end of the trigger's id, and its arguments.
_Trigger = tuple[list[str], str, dict[str, Any]]


def announce_after(task: Any, workspace: Workspace) -> None:
    try:
        uris, triggers = _announcements(workspace)
    except SQLMeshDagError as error:
        # The task may well be wanted while the project's files do not load.
        log.warning("%s will emit no asset event and start no DAG. %s", task.task_id, error)
        return
    task.emit(uris)
    for models, ending, arguments in triggers:
        if (target := arguments["trigger_dag_id"]) == task.dag_id:
            continue
        from sqlmesh_dag_generator.airflow.operators.trigger_dag import SQLMeshTriggerOperator

        after = f"{task.task_id.rpartition('.')[2]}__{ending}"
        task.has_triggers = True
        task >> SQLMeshTriggerOperator(
            task_id=ids.prefixed(ids.trigger_id(target, after), None),
            dag=task.dag,
            pipeline=task.pipeline,
            models=models,
            loaded_by=task.task_id,
            **{**task_defaults(workspace.config.airflow), **arguments},
        )


def _announcements(workspace: Workspace) -> tuple[dict[str, str], list[_Trigger]]:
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
        for name, model in models.items():
            if settings.emit_datasets or name in awaited:
                uris[name] = asset_uri(model, settings)
        for name, found in triggers_by_model(models, settings, inventory.selector).items():
            triggers += [([name], inventory.ids.of(name), arguments) for arguments in found]
        if settings.trigger_dag_id:
            dag_id = own.airflow.dag_id
            triggers.append((list(models), dag_id, whole_dag_trigger(settings, dag_id)))
    return uris, sorted(triggers, key=lambda trigger: trigger[1])

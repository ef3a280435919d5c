"""Which idle model tasks `mark_skipped` may end without running them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from sqlmesh_dag_generator.airflow.operators.model import SQLMeshModelOperator
from sqlmesh_dag_generator.airflow.run.earlier import Earlier
from sqlmesh_dag_generator.graph.model import reach


def tasks_to_skip(start: Any, context: Any, idle_models: Iterable[str]) -> set[str]:
    pipeline, tasks = start.pipeline, start.dag.task_dict
    # What the plan has just loaded is new data, which the model's own task must announce.
    backfilled = Earlier(pipeline, context).by_plan
    idle = {pipeline.model_tasks[name] for name in idle_models if name not in backfilled}

    upstream = {task_id: task.upstream_task_ids for task_id, task in tasks.items()}
    downstream = {task_id: task.downstream_task_ids for task_id, task in tasks.items()}
    due = {key for key, task in tasks.items() if isinstance(task, SQLMeshModelOperator)} - idle
    # Every model waits for these directly, whatever is skipped.
    opening = reach([start.task_id], upstream) | {
        key
        for key, task in tasks.items()
        if getattr(task, "command", None) in ("guard", "recover", "load")
        and task.pipeline is pipeline
    }
    at_work = (
        {key for key, task in tasks.items() if not task.inherits_from_empty_operator}
        - idle
        - opening
    )
    # A skipped task is done at once, so one between work and a due model would undo their order.
    return idle - (reach(at_work, downstream) & reach(due, upstream))

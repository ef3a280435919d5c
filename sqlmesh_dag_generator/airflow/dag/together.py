"""Ties the models' tasks to the loader."""

from __future__ import annotations

from typing import Any

from sqlmesh_dag_generator.airflow.run.handover import own_setting


def tie_to_loader(loader: Any, loaded: Any, models: list[Any]) -> None:
    """They wait for it in the triggerer, or else by an edge, so that none holds a worker."""
    reporting = {task.task_id: task for task in models if not own_setting(task, loader)}
    # A skipped parent is done at once, and no longer holds its children back.
    may_skip = loader.pipeline.config.generation.mark_skipped
    for task in reporting.values():
        if loader.deferrable:
            task.wait_in_triggerer()
        elif may_skip or reporting.keys().isdisjoint(task.upstream_task_ids):
            task.wait_for(loaded)

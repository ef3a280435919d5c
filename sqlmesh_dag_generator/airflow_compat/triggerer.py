"""Spares Airflow 3's triggerer two things that it does for each task that begins in it.

It reads the whole DAG twice to render templates, and the task keeps its copy. When the task ends,
it has the DAG processor parse the file again to call the task's callbacks. At 1,000 models that is
minutes of work and gigabytes of memory, in processes that other DAGs share. Our triggers have no
templates, and end only tasks that have no callbacks. See `TriggerRunnerSupervisor` in
https://github.com/apache/airflow/blob/3.3.2/airflow-core/src/airflow/jobs/triggerer_job_runner.py
"""

from __future__ import annotations

import importlib
from typing import Any


class _NoDags:
    """With a bag that has no DAG, Airflow hands a trigger only its task instance."""

    def get_serialized_dag_model(self, *args: Any, **kwargs: Any) -> None:
        return None

    get_serialized_dag_model_for_run = get_serialized_dag_model


def lighten_our_triggers() -> None:
    """The triggers of other packages start and end as before."""
    supervisor = importlib.import_module(
        "airflow.jobs.triggerer_job_runner"
    ).TriggerRunnerSupervisor
    sink = importlib.import_module("airflow.callbacks.database_callback_sink").DatabaseCallbackSink
    create, submit, send = supervisor._create_workload, supervisor.on_trigger_event, sink.send
    ours: set[int] = set()

    def create_workload(*args: Any, **kwargs: Any) -> Any:
        if "dag_bag" in kwargs and kwargs["trigger"].classpath.startswith("sqlmesh_dag_generator."):
            ours.add(kwargs["trigger"].id)
            kwargs["dag_bag"] = _NoDags()
        return create(*args, **kwargs)

    def on_trigger_event(self: Any, trigger_id: int, *args: Any, **kwargs: Any) -> Any:
        if trigger_id in ours:
            ours.remove(trigger_id)
            sink.send = lambda *args, **kwargs: None
        try:
            return submit(self, trigger_id, *args, **kwargs)
        finally:
            sink.send = send

    supervisor._create_workload, supervisor.on_trigger_event = create_workload, on_trigger_event

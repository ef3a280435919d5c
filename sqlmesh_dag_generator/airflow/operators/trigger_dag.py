"""Starts another DAG when models have new data, once per run."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

from sqlmesh_dag_generator import airflow_compat as compat
from sqlmesh_dag_generator.airflow.run.assets import has_new_data
from sqlmesh_dag_generator.airflow.run.pipeline import Pipeline, SQLMeshTask
from sqlmesh_dag_generator.airflow_compat import Context, TriggerDagRunOperator


class SQLMeshTriggerOperator(SQLMeshTask, TriggerDagRunOperator):
    """`conf` is rendered as Jinja. `literal_conf` comes from the models, and is not."""

    command = "trigger"

    def __init__(
        self,
        *,
        pipeline: Pipeline,
        models: Sequence[str],
        literal_conf: Mapping[str, Any],
        loaded_by: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        #: The id of a run, restate or backfill task, which stands in for the models' own.
        self.loaded_by = loaded_by
        self.pipeline = pipeline
        self.models = models
        self.literal_conf = literal_conf

    def execute(self, context: Context) -> Any:
        if not self._has_new_data(context):
            raise compat.AirflowSkipException(
                f"No new data, so {self.trigger_dag_id} is not started."
            )
        source = f"{self.dag_id}/{self.task_id}/{context['run_id']}"
        # The same on every try, so that Airflow refuses a second run.
        self.trigger_run_id = (
            f"sqlmesh__{context['run_id'][:150]}__{hashlib.sha256(source.encode()).hexdigest()[:8]}"
        )
        self.conf = {**self.literal_conf, **(self.conf or {})}
        # One that waits must not turn green on a retry without knowing how that run ended.
        self.skip_when_already_exists = not self.wait_for_completion
        try:
            return super().execute(context)
        except compat.DagRunAlreadyExists:
            if self.wait_for_completion:
                raise
            raise compat.AirflowSkipException(
                f"An earlier try has started {self.trigger_dag_id}."
            ) from None

    def _has_new_data(self, context: Context) -> bool:
        if self.loaded_by:
            return has_new_data(self.loaded_by, self.models, context)
        idle = {*self.pipeline.at_start(context).get("idle", ())}
        # Each question is a request, so the idle come last. Only a cleared one has new data.
        return any(
            has_new_data(self.pipeline.model_tasks[name], [name], context)
            for name in sorted(self.models, key=idle.__contains__)
        )

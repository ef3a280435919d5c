"""Starts another DAG when models have new data, once per run."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from sqlmesh_dag_generator import airflow_compat as compat
from sqlmesh_dag_generator.airflow.run.assets import has_new_data, triggered_run_id
from sqlmesh_dag_generator.airflow.run.pipeline import Pipeline, SQLMeshTask
from sqlmesh_dag_generator.airflow_compat import Context, TriggerDagRunOperator
from sqlmesh_dag_generator.graph.files import digest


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

    def listen_to(self, task: SQLMeshTask, model: str) -> None:
        """Has the task that announces a model's loads tell this trigger of them."""
        # The trigger after one model and the one after all models may start the same DAG.
        channel = digest([self.trigger_dag_id, "model" in self.literal_conf])[:32]
        trigger = self.task_id, self.trigger_dag_id, self.reset_dag_run
        task.announcement_of(model).triggers[channel] = trigger

    def execute(self, context: Context) -> Any:
        if not self._has_new_data(context):
            raise compat.AirflowSkipException(
                f"No new data, so {self.trigger_dag_id} is not started."
            )
        self.trigger_run_id = triggered_run_id(self.dag_id, context["run_id"], self.task_id)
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
            return has_new_data(self.loaded_by, self.task_id, context)
        idle = {*self.pipeline.at_start(context).get("idle", ())}
        # Each question is a request, so the idle come last. Only a cleared one has new data.
        return any(
            has_new_data(self.pipeline.model_tasks[name], self.task_id, context)
            for name in sorted(self.models, key=idle.__contains__)
        )

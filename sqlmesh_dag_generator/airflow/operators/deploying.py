"""What the tasks that change an environment share: their origin, and announcing new rows."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from sqlmesh_dag_generator import airflow_compat as compat
from sqlmesh_dag_generator.airflow.operators.base import SQLMeshOperator, TaskAttempt
from sqlmesh_dag_generator.airflow.run.assets import announce, receipts
from sqlmesh_dag_generator.airflow.run.conf import Conf, Field
from sqlmesh_dag_generator.airflow.run.pipeline import first_try, is_repeat
from sqlmesh_dag_generator.airflow.telemetry import deploy_lineage
from sqlmesh_dag_generator.airflow_compat import Context
from sqlmesh_dag_generator.common import times
from sqlmesh_dag_generator.errors import SQLMeshDagError
from sqlmesh_dag_generator.protocol.requests import Origin, TakeLoads
from sqlmesh_dag_generator.protocol.results import PlanResult, Reason, Status

DESTRUCTIVE_FORM = {
    "allow_destructive_models": Field("array", "Models that may lose columns, one per line.")
}


class DeployingOperator(SQLMeshOperator):
    ui_color = "#ffe0b2"
    _rewritten: Sequence[str] = ()
    _warehouses: Mapping[str, Any] | None = None

    def origin(self, context: Context, digest: str | None = None) -> Origin:
        run: Any = context["dag_run"]
        config = self.pipeline.config
        is_again = is_repeat(context) or compat.was_cleared(context)
        # A clear gives a run a new start. The time for which it was asked is never later.
        began = compat.run_times(context)[1] if is_again else run.start_date
        return Origin(
            self.dag_id,
            context["run_id"],
            compat.triggering_user(context, digest),
            # A pod has its own files.
            bundle_version=None
            if config.execution.pod
            else compat.bundle_version(context, config.sqlmesh.paths[0]),
            began=times.to_millis(began) if began else times.now(),
            is_repeat=is_again,
            is_retry=context["ti"].try_number > first_try(context),
        )

    def may_lose_columns(self, conf: Conf) -> list[str]:
        names = conf.names("allow_destructive_models", None)
        return sorted(self.pipeline.workspace.inventory.selector.find(names)) if names else []

    def announced(self, attempt: TaskAttempt, result: PlanResult) -> PlanResult:
        """In a run of models this task has no assets, and the models' own tasks announce."""
        context, new_data = attempt.context, {}
        self._rewritten, self._warehouses = result.rewritten, attempt.invocation.warehouses
        # An earlier try may have deployed, and died before it could announce.
        is_repeated = result.reason is Reason.NO_CHANGES and context["ti"].try_number > 1
        if self.announcements and (result.status is Status.APPLIED or is_repeated):
            taken = receipts(self.announcements, context, self.task_id, first_try(context) > 1)
            new_data = attempt.perform(TakeLoads(taken, frozenset())).new_data
        announce(self, context, self.announcements, new_data)
        return result

    def get_openlineage_facets_on_complete(self, task_instance: object) -> Any:
        if not (self._rewritten and self._warehouses):
            return None
        try:
            lineage = self.pipeline.workspace.inventory.lineage
        except SQLMeshDagError:
            return None
        return deploy_lineage(self._rewritten, lineage, self._warehouses)

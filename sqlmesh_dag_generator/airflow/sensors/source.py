"""The task of a source that is waited for."""

from __future__ import annotations

from typing import Any

from sqlmesh_dag_generator import airflow_compat as compat
from sqlmesh_dag_generator.airflow.operators.base import SQLMeshOperator, Try
from sqlmesh_dag_generator.airflow.run.sources import look_at
from sqlmesh_dag_generator.airflow.run.waiting import look_again_later
from sqlmesh_dag_generator.errors import PermanentError
from sqlmesh_dag_generator.protocol.results import CoverageResult, Status
from sqlmesh_dag_generator.reporting.results import values_of


class SQLMeshSourceSensor(SQLMeshOperator):
    """It is no sensor to Airflow, so that a `soft_fail` meant for others cannot let readers by."""

    command = "sense"

    def __init__(self, *, model: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.model = model
        compat.allow_rescheduling(self)

    def heading(self) -> tuple[str, list[str]]:
        return self.pipeline.workspace.inventory.lineage.nodes[self.model].display_name, []

    def execute(self, context: Any) -> Any:
        result = self.observed_work(context)
        if result.status is Status.SUCCESS and not result.covered:
            look_again_later(context)
        return values_of(result)

    def work(self, this: Try) -> CoverageResult:
        look = look_at(this, self.pipeline, [self.model], self.pipeline.at_work(this.context))
        if look.failed:
            raise PermanentError(look.failed[self.model])
        if look.warned:
            return CoverageResult("The source is not fresh enough.", Status.WARNED)
        return CoverageResult(look.summary, covered=not look.waits)

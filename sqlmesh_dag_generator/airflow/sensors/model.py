"""Waits for a model that another DAG loads."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from sqlmesh_dag_generator.airflow.operators.base import SQLMeshOperator, TaskAttempt
from sqlmesh_dag_generator.airflow_compat import BaseSensorOperator, Context
from sqlmesh_dag_generator.protocol.messages import Wait
from sqlmesh_dag_generator.protocol.requests import CheckCoverage
from sqlmesh_dag_generator.protocol.results import CoverageResult


class SQLMeshModelSensor(BaseSensorOperator, SQLMeshOperator):
    """Waits until SQLMesh's state shows a model's data, and frees its worker meanwhile.

    It also takes `project_path` and the other arguments of `SQLMeshOperator`.

    :param model: The model to wait for.
    :param needed_by: The models whose next load it must cover. With none, it waits for all of
        `model` that has come due in the run's window.
    :param loaded_in: The id of the DAG that loads the model, for the log.
    :param mode: As for any Airflow sensor.
    """

    model: str
    command = "sense"
    ui_color = "#e1f5fe"

    def __init__(
        self,
        *,
        model: str,
        needed_by: Sequence[str] = (),
        loaded_in: str | None = None,
        mode: str = "reschedule",
        **kwargs: Any,
    ) -> None:
        super().__init__(mode=mode, **kwargs)
        self.model = model
        self.needed_by = needed_by
        self.loaded_in = loaded_in

    def poke(self, context: Context) -> bool:
        return self.observed_work(context).covered

    def work(self, attempt: TaskAttempt) -> CoverageResult:
        pipeline, selector = self.pipeline, self.pipeline.workspace.inventory.selector
        name, readers = selector.one(self.model).name, selector.find(self.needed_by)
        narrowing = pipeline.narrowing(attempt.context)
        asked, readers = bool(readers), {*filter(narrowing.keeps, readers)}
        if asked and readers <= {*pipeline.start_result(attempt.context).get("idle", ())}:
            return CoverageResult(
                "No model that reads it is due, so there is nothing to wait for.", covered=True
            )
        found = attempt.perform(
            CheckCoverage(
                [name], pipeline.window(attempt.context), pipeline.policy, sorted(readers)
            )
        )
        if found.covered:
            return found
        where = f"the DAG {self.loaded_in}" if self.loaded_in else "another DAG"
        why = f"{where}: {found.summary}"
        attempt.notes.hold(readers, Wait.OTHER_DAG, why)
        return replace(found, summary=f"Waiting for {why}")

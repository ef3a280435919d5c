"""Tells a model's log what other tasks of the run had loaded before the model's own task."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from sqlmesh_dag_generator.airflow.run.pipeline import Pipeline
from sqlmesh_dag_generator.airflow.run.xcom import stored_by
from sqlmesh_dag_generator.airflow_compat import Context
from sqlmesh_dag_generator.common import times
from sqlmesh_dag_generator.common.times import Span
from sqlmesh_dag_generator.protocol.results import ModelResult, Status


class EarlierLoads:
    """Each XCom is pulled once, and only if it is needed."""

    def __init__(self, pipeline: Pipeline, context: Context) -> None:
        self._pipeline, self._context = pipeline, context

    @cached_property
    def at_start(self) -> Mapping[str, Any]:
        return self._pipeline.at_start(self._context)

    @cached_property
    def _by_plan(self) -> Mapping[str, Any]:
        plan = stored_by(self._pipeline.plan_task, self._context)
        return plan["backfill"] if plan.get("status") == Status.APPLIED else {}

    @cached_property
    def _by_recovery(self) -> Mapping[str, Any]:
        has_worked = self.at_start.get("recoverable")
        task = self._pipeline.recovery_task if has_worked else None
        return stored_by(task, self._context).get("models", {})

    def lines(self, result: ModelResult) -> list[str]:
        """For the model's log."""
        pipeline, lines, known = self._pipeline, [], list(result.intervals or ())
        for task_id, loaded in (
            (pipeline.plan_task, self._by_plan),
            (pipeline.recovery_task, self._by_recovery),
        ):
            if spans := times.read_spans(loaded.get(result.model, ())):
                known += spans
                lines.append(
                    f"Earlier in this run, {task_id} loaded {times.describe(spans)}. "
                    "That task's log has the details."
                )
        # A model that waits has not loaded its lookback again, and yet does not lack that time.
        if not result.can_wait and (rest := times.subtract(self._filled(result), known)):
            lines.append(
                f"Since this run began, {times.describe(rest)} was loaded by an earlier try, by "
                "another run, or by the task of a model that reads this one. The log of that task "
                f'has the line "Loading … of {pipeline.workspace.name_of(result.model)}".'
            )
        return lines

    def _filled(self, result: ModelResult) -> list[Span]:
        was_missing = times.read_spans(self.at_start.get("due", {}).get(result.model, ()))
        return times.subtract(was_missing, result.missing)

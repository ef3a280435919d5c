"""One task for a whole selection."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from sqlmesh_dag_generator import airflow_compat as compat
from sqlmesh_dag_generator.airflow.operators.announcing import AnnouncingOperator
from sqlmesh_dag_generator.airflow.operators.base import TaskAttempt
from sqlmesh_dag_generator.airflow.operators.environment import InEnvironment
from sqlmesh_dag_generator.airflow.run import narrowing
from sqlmesh_dag_generator.airflow.run.conf import Field, require_rendered
from sqlmesh_dag_generator.airflow.run.pipeline import reschedule
from sqlmesh_dag_generator.airflow.sensors.source import look_at
from sqlmesh_dag_generator.errors import PermanentError, SelectionError
from sqlmesh_dag_generator.graph.model import reach
from sqlmesh_dag_generator.protocol.requests import RunAll
from sqlmesh_dag_generator.protocol.results import LoadResult, Reason, Result

log = logging.getLogger(__name__)


class SQLMeshRunOperator(InEnvironment, AnnouncingOperator):
    """Loads what is due of these models, and is red if any of them failed."""

    command = "run_all"
    template_fields: Sequence[str] = (*InEnvironment.template_fields, "select", "exclude")
    ui_color = "#dcedc8"

    def __init__(
        self,
        *,
        select: str | Sequence[str] | None = None,
        exclude: str | Sequence[str] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.select = select
        self.exclude = exclude
        self._has_selection = bool(select)
        self._waits = False
        if self.pipeline.config.generation.sources:
            compat.allow_rescheduling(self)
        if self.pipeline.config.generation.wait_minutes is not None:
            log.warning(
                "wait_minutes does nothing for %s, which is green while a signal holds a model "
                "back. To wait for that, use create_tasks_in_dag with the mode together.",
                self.task_id,
            )

    def form(self) -> Mapping[str, Field]:
        return narrowing.FORM

    def execute(self, context: Any) -> Any:
        returned = super().execute(context)
        if self._waits:
            reschedule(context)
        return returned

    def work(self, attempt: TaskAttempt) -> Result:
        pipeline, context = self.pipeline, attempt.context
        narrowing.require_matches(context)
        own = self._models()
        if not (models := list(filter(pipeline.narrowing(context).keeps, own))):
            nothing = LoadResult.skipped(Reason.NOT_SELECTED, "This run leaves its models out.")
            return self.announced(nothing, context)
        look = look_at(attempt, pipeline, pipeline.sources, models)
        self._waits = look.waits
        if look.waits:
            return Result(look.summary)
        held = reach(look.failed, pipeline.workspace.inventory.lineage.children)
        models = [name for name in models if name not in held]
        policy = replace(pipeline.policy_of(self, context), scheduled=frozenset(models))
        request = pipeline.opening(RunAll, models, self, context)
        result = attempt.perform(replace(request, policy=policy, all_models=own))
        if look.failed:
            raise PermanentError("\n".join([*look.failed.values(), result.summary]))
        return self.announced(result, context)

    def _models(self) -> list[str]:
        workspace = self.pipeline.workspace
        if self._has_selection:
            require_rendered(self.select)
        selector, among = workspace.inventory.selector, workspace.models
        chosen = selector.select(self.select or "*", self.exclude or None, among=among)
        if not chosen:
            # Raises with a suggestion, if a name is misspelt.
            selector.select(self.select or "*", self.exclude or None)
            raise SelectionError(
                f"{self.task_id} has no model to load: select and exclude leave none of the "
                "generator's selection."
            )
        return [name for name, model in among.items() if name in chosen and model.has_intervals]

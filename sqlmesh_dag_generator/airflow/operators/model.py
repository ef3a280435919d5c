"""The task of one model."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from sqlmesh_dag_generator import airflow_compat as compat
from sqlmesh_dag_generator.airflow.lineage import Findings, operator_lineage
from sqlmesh_dag_generator.airflow.metrics import report_lateness
from sqlmesh_dag_generator.airflow.operators.base import SQLMeshOperator, TaskAttempt
from sqlmesh_dag_generator.airflow.run.earlier import Earlier
from sqlmesh_dag_generator.airflow.run.pipeline import has_waited, is_repeat, reschedule
from sqlmesh_dag_generator.common import times
from sqlmesh_dag_generator.common.formatting import duration, listed, nothing_done
from sqlmesh_dag_generator.errors import ConfigError, PermanentError, RunError
from sqlmesh_dag_generator.graph.model import Model
from sqlmesh_dag_generator.protocol.messages import resource_id
from sqlmesh_dag_generator.protocol.requests import ReopenWindow, RunModel
from sqlmesh_dag_generator.protocol.results import ModelResult, Reason
from sqlmesh_dag_generator.reporting.events import View
from sqlmesh_dag_generator.reporting.results import values_of

log = logging.getLogger(__name__)

#: The XCom key under which a model's task tells triggers of its new intervals.
NEW_DATA = "new_data"
_HOW_TO_RELOAD = (
    "Clearing or backfilling a task does not reload data. To do that, set on_clear: restate, or "
    "use a restate task (create_restate_task)."
)


class SQLMeshModelOperator(SQLMeshOperator):
    """Loads what is due of one deployed model, or says why there is nothing to load."""

    command = "run"
    outlets: list[Any]
    _findings: Findings | None = None
    _warehouses: Mapping[str, Any] | None = None

    def __init__(
        self,
        *,
        model: str,
        fail_if_late_minutes: float | None = None,
        wait_minutes: float | None = None,
        on_clear: str | None = None,
        asset_uri: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.model = model
        self.fail_if_late_minutes = fail_if_late_minutes
        settings = self.pipeline.config.generation
        self.wait_minutes = settings.wait_minutes if wait_minutes is None else wait_minutes
        if self.wait_minutes:
            compat.allow_rescheduling(self)
        self.on_clear = str(on_clear or settings.on_clear).lower()
        if self.on_clear not in ("keep", "restate"):
            raise ConfigError(f"{self.task_id}: on_clear should be keep or restate.")
        self.has_triggers = False
        self._asset = asset_uri and compat.make_dataset(asset_uri)
        if self._asset:
            self.outlets = [*self.outlets, self._asset]

    @cached_property
    def _model(self) -> Model:
        return self.pipeline.workspace.inventory.selector.one(self.model)

    def heading(self) -> tuple[str, Sequence[str]]:
        model, lineage = self._model, self.pipeline.workspace.inventory.lineage

        def names(keys: Iterable[str]) -> str:
            others = [lineage.nodes[key] for key in sorted(keys)]
            return listed((m.display_name + " (source)" * m.is_source for m in others), 12)

        cron = f"{model.cron} {model.cron_tz or ''}".strip()
        title = " · ".join(filter(None, [model.display_name, model.kind, cron, model.owner]))
        return model.display_name, [
            title,
            f"  reads    {names(model.dependencies) or 'no table'}",
            f"  read by  {names(lineage.children[model.name]) or 'no model'}",
        ]

    def views(self) -> Sequence[View]:
        self._findings = Findings(resource_id(self._model.display_name))
        return [*super().views(), self._findings]

    def execute(self, context: Any) -> Any:
        return self._returned(context)

    def _returned(self, context: Any) -> Any:
        result = self.observed_work(context)
        if self.waits_on(result):
            reschedule(context)
        wanted = self.pipeline.config.generation.return_value and compat.can_push_xcom(context)
        return values_of(result) if wanted else None

    def work(self, attempt: TaskAttempt) -> ModelResult:
        model = self._model
        try:
            result = self._load(attempt)
        except BaseException as error:
            attempt.invocation.conclude(model.display_name, model.kind, error=error)
            raise
        finally:
            self._warehouses = attempt.invocation.warehouses
        attempt.invocation.conclude(
            model.display_name, model.kind, result.reason and result.reason.value
        )
        report_lateness(model.display_name, result.overdue_seconds)
        earlier = Earlier(self.pipeline, attempt.context)
        for line in earlier.lines(result):
            log.info("%s", line)
        self._refuse_lateness(result)
        if self.waits_on(result):
            return self._keep_waiting(attempt.context, result)
        if self._asset or self.has_triggers:
            self._announce(attempt.context, earlier.new_data(result))
        return result

    def _load(self, attempt: TaskAttempt) -> ModelResult:
        pipeline, context, name = self.pipeline, attempt.context, self._model.name
        if not pipeline.narrowing(context).keeps(name):
            return self.not_selected()
        repeats = is_repeat(self, context)
        restates = repeats and self.on_clear == "restate"
        if restates and not compat.first_rescheduled_at(context):
            self._reopen_window(attempt)
        elif not restates and name in pipeline.idle(context):
            return self.not_due()
        request = RunModel([name], pipeline.window(context), pipeline.policy_of(self, context))
        result = self.completed(self._perform(attempt, request))
        if repeats and not restates and result.reason is Reason.UP_TO_DATE:
            return replace(result, summary=f"{result.summary} {_HOW_TO_RELOAD}")
        return result

    def _reopen_window(self, attempt: TaskAttempt) -> None:
        request = ReopenWindow(
            [self._model.name], self.pipeline.tick(attempt.context), self.pipeline.policy
        )
        try:
            log.info("%s", attempt.perform(request).summary)
        except RunError as error:
            # A retry would find the window loaded, and turn green.
            raise PermanentError(f"{error}\nNothing was reloaded. Clear the task again.") from None

    def waits_on(self, result: ModelResult) -> bool:
        return self.wait_minutes is not None and bool(result.waits)

    def _keep_waiting(self, context: Any, result: ModelResult) -> ModelResult:
        if has_waited(context, self.wait_minutes or 0):
            raise PermanentError(
                f"{self._model.display_name} gave up waiting after {self.wait_minutes:g} min "
                f"(wait_minutes): {result.waits}. A later run loads that time too."
            )
        return replace(result, summary=f"{result.summary} Waiting, without holding a worker.")

    def _perform(self, attempt: TaskAttempt, request: RunModel) -> ModelResult:
        return attempt.perform(request)

    def not_due(self) -> ModelResult:
        model = self._model
        why = f"it has all that its cron ({model.cron}) made due by this run"
        summary = nothing_done(model.display_name, model.is_only_audited, why)
        return ModelResult.skipped(Reason.NOT_DUE, summary, model=model.name, cron=model.cron)

    def not_selected(self) -> ModelResult:
        model = self._model
        why = "this run's conf leaves it out"
        summary = nothing_done(model.display_name, model.is_only_audited, why)
        return ModelResult.skipped(Reason.NOT_SELECTED, summary, model=model.name, cron=model.cron)

    def completed(self, result: ModelResult) -> ModelResult:
        """With what only the project's files know."""
        is_unknown = result.reason is Reason.NOT_DEPLOYED
        return replace(result, cron=self._model.cron) if is_unknown else result

    @property
    def late_minutes(self) -> float | None:
        own = self.fail_if_late_minutes
        return self.pipeline.config.generation.fail_if_late_minutes if own is None else own

    def _refuse_lateness(self, result: ModelResult) -> None:
        if not result.is_later_than(self.late_minutes):
            return
        if result.reason is Reason.NOT_DEPLOYED:
            raise RunError(f"{result.summary} With fail_if_late_minutes set, that is a failure.")
        raise RunError(
            f"{self._model.display_name} is {duration(result.overdue_seconds)} late, more than "
            f"fail_if_late_minutes ({self.late_minutes:g}): it lacks "
            f"{times.describe(result.missing)}. {result.summary}"
        )

    def _announce(self, context: Any, new: list[Any]) -> None:
        if new and self.has_triggers:
            context["ti"].xcom_push(key=NEW_DATA, value=new)
        if new and self._asset:
            compat.describe_event(
                context, self._asset, {"model": self._model.name, "intervals": new}
            )
        elif self._asset:
            # Airflow emits for whatever outlets the task has when it succeeds.
            self.outlets = [outlet for outlet in self.outlets if outlet is not self._asset]

    def get_openlineage_facets_on_complete(self, task_instance: Any) -> Any:
        if not (self._findings and self._findings.worked and self._warehouses):
            return None
        lineage = self.pipeline.workspace.inventory.lineage
        return operator_lineage(self._model, lineage, self._warehouses, self._findings)

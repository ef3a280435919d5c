"""The task of one model in the mode `together`."""

from __future__ import annotations

import io
import logging
import time
from datetime import timedelta
from functools import partial
from typing import Any

from sqlmesh_dag_generator import airflow_compat as compat
from sqlmesh_dag_generator.airflow.lineage import Findings
from sqlmesh_dag_generator.airflow.operators.base import TaskAttempt
from sqlmesh_dag_generator.airflow.operators.model import NEW_DATA, SQLMeshModelOperator
from sqlmesh_dag_generator.airflow.run.reports import Inbox, Report
from sqlmesh_dag_generator.common.formatting import over_time
from sqlmesh_dag_generator.errors import RunError
from sqlmesh_dag_generator.protocol.requests import RunModel
from sqlmesh_dag_generator.protocol.results import ModelResult, Outcome
from sqlmesh_dag_generator.reporting.results import values_of
from sqlmesh_dag_generator.runners.base import error_of

log = logging.getLogger(__name__)

_TRIGGER = "sqlmesh_dag_generator.airflow.triggers.together.ReportTrigger"


class SQLMeshReportingModelOperator(SQLMeshModelOperator):
    """Reports what the loader did for its model. Whatever that did not report, it does itself."""

    execution_timeout: timedelta | None
    #: Whether it may begin while the loader is at work.
    _waits = False
    #: Its `execution_timeout`, if Airflow must not count the wait against that.
    _own_timeout: timedelta | None = None
    _report: Report | None = None
    #: The empty task that it follows, if it waits by an edge.
    _loaded_id: str | None = None

    def wait_for(self, loaded: Any) -> None:
        loaded.downstream_task_ids.add(self.task_id)
        self.upstream_task_ids.add(loaded.task_id)
        self._loaded_id = loaded.task_id

    def __setattr__(self, key: str, value: Any) -> None:
        if key == "trigger_rule" and self._loaded_id and value != self.trigger_rule:
            # Another rule could take that edge's success for a source's.
            self.upstream_task_ids.discard(self._loaded_id)
            self.dag.task_dict[self._loaded_id].downstream_task_ids.discard(self.task_id)
        super().__setattr__(key, value)

    def wait_in_triggerer(self) -> None:
        self._waits = True
        self._own_timeout, self.execution_timeout = self.execution_timeout, None
        if compat.triggers_can_end_tasks():
            self.start_from_trigger = True
            self.start_trigger_args = compat.StartTriggerArgs(
                trigger_cls=_TRIGGER,
                trigger_kwargs={"loader": self.pipeline.load_task, "model": self.model},
                next_method="execute_complete",
            )

    @property
    def time_limit(self) -> timedelta | None:
        return self.execution_timeout or self._own_timeout

    def execute(self, context: Any) -> Any:
        self._report = self._find_report(context)
        if not self._report and self._waits and self._loader_may_report(context):
            from sqlmesh_dag_generator.airflow.triggers.together import ReportTrigger

            run = [self.dag_id, context["run_id"]]
            trigger = ReportTrigger(str(self.pipeline.load_task), self.model, run)
            self.defer(trigger=trigger, method_name="execute_complete")
        return self._returned(context)

    def execute_complete(self, context: Any, event: Any = None) -> Any:
        self._report = self._find_report(context)
        if self.has_triggers and context["ti"].try_number > 1:
            # Airflow keeps an earlier try's XCom for a task that began in the triggerer.
            context["ti"].xcom_push(key=NEW_DATA, value=[])
        return self._returned(context)

    def resume_execution(self, next_method: str, next_kwargs: Any, context: Any) -> Any:
        """A trigger that failed is no reason for the model to fail."""
        if next_method == "__fail__":
            log.warning("The wait for the loader failed: %s", (next_kwargs or {}).get("error"))
        return self.execute_complete(context)

    def _find_report(self, context: Any) -> Report | None:
        if not self.pipeline.is_first_try(context):
            return None
        inbox = Inbox(
            lambda key: context["ti"].xcom_pull(task_ids=self.pipeline.load_task, key=key)
        )
        inbox.look_again()
        return inbox.report_on(self.model)

    def _loader_may_report(self, context: Any) -> bool:
        if not self.pipeline.is_first_try(context) or compat.runs_alone(context):
            return False
        loader = str(self.pipeline.load_task)
        return bool(compat.task_states(context, [loader]).get(loader, set()) - compat.ENDED)

    def _load(self, attempt: TaskAttempt) -> ModelResult:
        from sqlmesh_dag_generator.protocol import wire

        report = self._report
        if self.wait_minutes and compat.first_rescheduled_at(attempt.context):
            # The report was told at the first look.
            return super()._load(attempt)
        if report:
            attempt.incidents.take_over(report.warnings, report.failure)
        for level, text in report.lines if report else ():
            log.log(level, "%s", text)
        if not report and self.pipeline.is_first_try(attempt.context):
            log.info(
                "%s has no report on this model, so this task loads it.", self.pipeline.load_task
            )
        if not (report and report.outcome):
            return super()._load(attempt)
        attempt.invocation.concluded_elsewhere(self._model.display_name)
        if report.lineage:
            self._findings = Findings(**report.lineage["findings"])
            attempt.invocation.warehouses = report.lineage["warehouses"]
        [outcome] = wire.read(io.BytesIO(report.outcome.encode()))
        assert isinstance(outcome, Outcome)
        if outcome.failure:
            raise error_of(outcome.failure)
        assert outcome.result
        return outcome.result

    def _perform(self, attempt: TaskAttempt, request: RunModel) -> ModelResult:
        return attempt.perform(request, meanwhile=partial(self._keep_time, time.monotonic()))

    def _keep_time(self, began: float) -> None:
        limit = self._own_timeout and self._own_timeout.total_seconds()
        if limit and not self.execution_timeout and time.monotonic() - began > limit:
            raise RunError(over_time(self._model.display_name, limit))

    def ends_well(self, result: ModelResult) -> bool:
        return result.lets_children_go(self.late_minutes, self.wait_minutes is not None)

    def xcoms_if_plain(self, result: ModelResult, new_data: list[Any]) -> dict[str, Any] | None:
        """None if the task needs a worker, since a trigger can do no more than end it."""
        hooks = (self.on_success_callback, self.on_execute_callback, self._post_execute_hook)
        emitted = [outlet for outlet in self.outlets if new_data or outlet is not self._asset]
        if any(hooks) or emitted or self.inlets or not self.ends_well(result):
            return None
        returns = self.pipeline.config.generation.return_value and self.do_xcom_push
        return {
            **({"return_value": values_of(result)} if returns else {}),
            **({NEW_DATA: new_data} if new_data and self.has_triggers else {}),
        }

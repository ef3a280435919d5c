"""The task of one model."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from sqlmesh_dag_generator import airflow_compat as compat
from sqlmesh_dag_generator.airflow.operators.base import SQLMeshOperator, TaskAttempt
from sqlmesh_dag_generator.airflow.run.assets import Announcements, announce, receipts
from sqlmesh_dag_generator.airflow.run.new_input import RunInput
from sqlmesh_dag_generator.airflow.run.pipeline import (
    EarlierLoads,
    SQLMeshTask,
    first_try,
    has_waited,
    is_repeat,
    reschedule,
)
from sqlmesh_dag_generator.airflow.run.skipping import note_held, skip_children, stop_behind_skipped
from sqlmesh_dag_generator.airflow.run.task_graph import TaskGraph
from sqlmesh_dag_generator.airflow.telemetry import (
    Findings,
    emits_openlineage,
    operator_lineage,
    report_lateness,
)
from sqlmesh_dag_generator.airflow_compat import Context, EmptyOperator
from sqlmesh_dag_generator.blueprint.layout import AFTER_SKIPS
from sqlmesh_dag_generator.common import times
from sqlmesh_dag_generator.common.formatting import duration, listed, nothing_done, other_dags
from sqlmesh_dag_generator.errors import ConfigError, PermanentError, RunError
from sqlmesh_dag_generator.graph.model import Model
from sqlmesh_dag_generator.protocol.messages import Warned, WarningKind, resource_id
from sqlmesh_dag_generator.protocol.requests import Load
from sqlmesh_dag_generator.protocol.results import ModelResult, Reason
from sqlmesh_dag_generator.reporting.events import View
from sqlmesh_dag_generator.reporting.results import values_of
from sqlmesh_dag_generator.runners.base import result_of

log = logging.getLogger(__name__)

#: How long a task waits for a parent that another DAG owns, unless `wait_minutes` is set.
OTHER_DAG_MINUTES = 60
_HOW_TO_RELOAD = (
    "With on_clear: keep, clearing or backfilling a task does not reload data. To do that, remove "
    "the setting, or use a restate task (create_restate_task)."
)


def warn_if_held(attempt: TaskAttempt, result: ModelResult) -> None:
    if result.is_held:
        name = attempt.task.pipeline.workspace.name_of(result.model)
        text = f"{name} lacks time that is due: {result.why_held}."
        attempt.incidents.take(Warned(WarningKind.HELD, result.model, text))


def gave_up_on_dags(who: str, minutes: float, dag_ids: Sequence[str], why: str | None) -> str:
    return (
        f"{who} gave up waiting after {minutes:g} min for {other_dags(dag_ids)}: {why}. "
        "Fix or unpause that DAG, and then clear this task; a later run loads that time too. To "
        "wait longer, set wait_minutes. If the parent needs no ingest of that DAG's, you can "
        "select it in this DAG too."
    )


class SQLMeshPlaceholderOperator(SQLMeshTask, EmptyOperator):
    """Stands for a source, an unselected parent, a seed or an embedded model, on no worker."""

    command = "placeholder"
    #: For the last task of a DAG that has no janitor.
    is_end = False

    @property
    def ends_run(self) -> bool:
        return self.is_end

    @property
    def inherits_from_empty_operator(self) -> bool:  # type: ignore[override]
        """It takes a worker only if it may have to skip a task of the user's."""
        return not (self.users_children() and self.stands_for())

    def execute(self, context: Context) -> None:
        skip_children(self, context)


class SQLMeshModelOperator(SQLMeshOperator):
    """Loads what is due of one deployed model, or says why there is nothing to load.

    It also takes `project_path` and the other arguments of `SQLMeshOperator`.

    :param model: The model's name, such as `dwh.orders`.
    :param fail_if_late_minutes: Fails the task if it ends with data overdue by more than this.
    :param wait_minutes: How long to wait for a signal or a parent before the task fails.
    :param on_clear: `keep` or `restate`, if a clear or new input is not to reload as by default.
    :param skip_unchanged: Does not rebuild a FULL model whose inputs have not changed.
    :param asset_uri: The asset that gets an event for each load of the model.
    :param partitions_uri: The partitioned asset that gets an event for each loaded interval.
    """

    command = "run"
    model: str
    _findings: Findings | None = None
    _warehouses: Mapping[str, Any] | None = None

    def __init__(
        self,
        *,
        model: str,
        fail_if_late_minutes: float | None = None,
        wait_minutes: float | None = None,
        on_clear: str | None = None,
        skip_unchanged: bool | None = None,
        asset_uri: str | None = None,
        partitions_uri: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.model = model
        self.fail_if_late_minutes = fail_if_late_minutes
        settings = self.pipeline.config.generation
        self.wait_minutes = settings.wait_minutes if wait_minutes is None else wait_minutes
        self.skip_unchanged = settings.skip_unchanged if skip_unchanged is None else skip_unchanged
        if self.wait_minutes or self.makes_claims:
            compat.allow_rescheduling(self)
        self.on_clear = str(on_clear or settings.on_clear or "").lower() or None
        if self.on_clear not in (None, "keep", "restate"):
            raise ConfigError(f"{self.task_id}: on_clear should be keep or restate.")
        if asset_uri or partitions_uri:
            self.announcement_of(model, asset_uri, partitions_uri)

    @property
    def makes_claims(self) -> bool:
        return not self.pipeline.start_task

    @property
    def own_announcements(self) -> Announcements:
        """By the model's quoted name, however the name was typed."""
        own = self.announcements.get(self.model)
        return {self._model.name: own} if own else {}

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

    def execute(self, context: Context) -> Any:
        return self._returned(context)

    def _returned(self, context: Context) -> Any:
        result = self.observed_work(context)
        if self.waits_on(result):
            reschedule(context)
        wanted = self.pipeline.config.generation.return_value and compat.can_push_xcom(context)
        return values_of(result) if wanted else None

    def work(self, attempt: TaskAttempt) -> ModelResult:
        model = self._model
        if self.pipeline.config.generation.mark_skipped and self.trigger_rule == AFTER_SKIPS:
            stop_behind_skipped(self, attempt.context)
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
        if self._findings:
            self._findings.columns = result.column_lineage
        for line in EarlierLoads(self.pipeline, attempt.context).lines(result):
            log.info("%s", line)
        self._refuse_lateness(result)
        if self.waits_on(result):
            return self._keep_waiting(attempt.context, result)
        announce(self, attempt.context, self.own_announcements, {model.name: result.new_data})
        warn_if_held(attempt, result)
        if result.lacks_window:
            note_held(self, attempt.context)
        skip_children(self, attempt.context, [model.display_name] * result.lacks_window)
        return result

    def _load(self, attempt: TaskAttempt) -> ModelResult:
        pipeline, context, name = self.pipeline, attempt.context, self._model.name
        if not pipeline.narrowing(context).keeps(name):
            return self.not_selected()
        pipeline.note_clear(context)
        found = pipeline.start_result(context)
        if name in pipeline.idle(found) and not pipeline.has_clear(context):
            return self.not_due()
        whole, [outcome] = attempt.load(self._request(context))
        result = self.completed(result_of(outcome), found)
        result = replace(result, new_data=whole.new_data.get(name, result.new_data))
        if self.on_clear == "keep" and is_repeat(context) and result.reason is Reason.UP_TO_DATE:
            return replace(result, summary=f"{result.summary} {_HOW_TO_RELOAD}")
        return result

    def _request(self, context: Context) -> Load:
        pipeline, model, graph = self.pipeline, self._model, TaskGraph(self, context)
        policy, name = graph.policy([model.name]), model.name
        timeouts = {key: seconds for key, seconds in policy.timeouts.items() if key != name}
        if self.time_limit and not self.execution_timeout:
            timeouts[name] = self.time_limit.total_seconds()
        found = pipeline.at_start(context) if self.announcements else {}
        run_input = RunInput(self, context)
        return Load(
            [name],
            pipeline.window(context),
            replace(policy, timeouts=timeouts),
            new_input=run_input.of({name: self}),
            ingest_tick=run_input.ingest_tick,
            late_minutes={} if self.late_minutes is None else {name: self.late_minutes},
            patient=frozenset([name] * (self.wait_minutes is not None)),
            clocks={} if self._may_have_newer_source(context) else graph.clocks([name]),
            receipts=receipts(
                self.own_announcements, context, self.task_id, first_try(context) > 1
            ),
            void_receipts=frozenset(found.get("void_receipts", ())),
            traces_columns=emits_openlineage(),
            claims=graph.claims({name: self}) if self.makes_claims else None,
        )

    def _may_have_newer_source(self, context: Context) -> bool:
        """After a clear or a wait, a source may have rows from after the run's execution time."""
        if self._model.name not in self.pipeline.workspace.inventory.lineage.source_readers:
            return False
        return first_try(context) > 1 or self.has_been_rescheduled(context)

    def has_been_rescheduled(self, context: Context) -> bool:
        return compat.may_be_rescheduled(self) and bool(compat.first_rescheduled_at(context))

    def waits_on(self, result: ModelResult) -> bool:
        return result.must_wait(self.wait_minutes is not None)

    def _keep_waiting(self, context: Context, result: ModelResult) -> ModelResult:
        minutes = OTHER_DAG_MINUTES if self.wait_minutes is None else self.wait_minutes
        name, dag_ids = self._model.display_name, result.awaited_dags
        if has_waited(context, minutes):
            raise PermanentError(
                gave_up_on_dags(name, minutes, dag_ids, result.why_held)
                if dag_ids
                else f"{name} gave up waiting after {minutes:g} min (wait_minutes): "
                f"{result.why_held}. A later run loads that time too."
            )
        waiting = f"Waiting for {other_dags(dag_ids)}" if dag_ids else "Waiting"
        return replace(result, summary=f"{result.summary} {waiting}, without holding a worker.")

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

    def completed(self, result: ModelResult, at_start: Mapping[str, Any]) -> ModelResult:
        """Adds what only the project's files know, or what the start task found."""
        if result.reason is Reason.NOT_DEPLOYED:
            return replace(result, cron=self._model.cron)
        # It asked the engine only for the loads that it has to announce.
        if result.reason is Reason.UP_TO_DATE and result.model in at_start.get("announcing", ()):
            return replace(self.not_due(), new_data=result.new_data)
        return result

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

    def get_openlineage_facets_on_complete(self, task_instance: object) -> Any:
        if not (self._findings and self._findings.worked and self._warehouses):
            return None
        lineage = self.pipeline.workspace.inventory.lineage
        return operator_lineage(self._model, lineage, self._warehouses, self._findings)

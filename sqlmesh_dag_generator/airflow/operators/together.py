"""The mode `together`: the loader, and the models' tasks that report what it did."""

from __future__ import annotations

import io
import logging
from collections import Counter, defaultdict
from contextlib import suppress
from datetime import timedelta
from typing import Any

from sqlmesh_dag_generator import airflow_compat as compat
from sqlmesh_dag_generator.airflow.operators.base import SQLMeshOperator, TaskAttempt
from sqlmesh_dag_generator.airflow.operators.model import SQLMeshModelOperator
from sqlmesh_dag_generator.airflow.run.assets import (
    NEW_DATA,
    outlets_to_emit,
    receipts,
    trigger_xcoms,
)
from sqlmesh_dag_generator.airflow.run.new_input import RunInput
from sqlmesh_dag_generator.airflow.run.ownership import (
    Asker,
    Permission,
    own_condition,
    own_setting,
)
from sqlmesh_dag_generator.airflow.run.pipeline import SQLMeshTask, our_tasks, reschedule
from sqlmesh_dag_generator.airflow.run.reporter import Reporter
from sqlmesh_dag_generator.airflow.run.reports import Inbox, Report
from sqlmesh_dag_generator.airflow.run.skipping import shares_children
from sqlmesh_dag_generator.airflow.run.task_graph import TaskGraph, settings_of
from sqlmesh_dag_generator.airflow.telemetry import Findings, emits_openlineage
from sqlmesh_dag_generator.airflow_compat import Context
from sqlmesh_dag_generator.blueprint.layout import AFTER_SKIPS
from sqlmesh_dag_generator.common import times
from sqlmesh_dag_generator.common.formatting import counted, listed
from sqlmesh_dag_generator.errors import SQLMeshDagError
from sqlmesh_dag_generator.graph.model import reach
from sqlmesh_dag_generator.protocol import wire
from sqlmesh_dag_generator.protocol.requests import Load, ReadStatus, Window
from sqlmesh_dag_generator.protocol.results import ModelResult, Outcome, Reason, Result
from sqlmesh_dag_generator.reporting.results import values_of
from sqlmesh_dag_generator.runners.base import result_of

log = logging.getLogger(__name__)

_TRIGGER = "sqlmesh_dag_generator.airflow.triggers.together.ReportTrigger"
_COUNTS = {
    "loaded": "loaded",
    "idle": "had nothing to load",
    "failed": "failed",
    "left": "left to their own tasks",
}
#: The trigger rules that one upstream task can satisfy, each with the states that do so.
_ANY_ONE = {"one_success": {"success"}, AFTER_SKIPS: {"success"}, "one_done": {"success", "failed"}}


class SQLMeshLoadOperator(SQLMeshOperator):
    """It only speeds the run up: a model's failure is for the model's task to report."""

    command = "load"
    ui_color = "#dcedc8"

    def __init__(self, *, deferrable: bool, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        compat.allow_rescheduling(self)
        self.deferrable = deferrable
        #: The models that have a report, and whether their tasks will succeed.
        self._reported: dict[str, bool] = {}
        self._counts: Counter[str] = Counter()
        self._awaited: list[str] = []

    def tie(self, ended: SQLMeshTask) -> None:
        """Makes the models' tasks wait in the triggerer, or else by an edge, on no worker."""
        own, tasks = settings_of(self), self._owners().values()
        reporting = {t.task_id: t for t in tasks if not own_setting(settings_of(t), own)}
        # A skipped parent is done at once, and no longer holds its children back.
        may_skip = self.pipeline.config.generation.mark_skipped
        for task in reporting.values():
            if self.deferrable:
                task.wait_in_triggerer()
            elif may_skip or reporting.keys().isdisjoint(task.upstream_task_ids):
                task.wait_for(ended)

    def execute(self, context: Context) -> Any:
        return self.execute_complete(context, {}, {})

    def execute_complete(
        self, context: Context, reported: dict[str, bool], counts: dict[str, int], event: Any = None
    ) -> Any:
        self._reported, self._counts, self._awaited = dict(reported), Counter(counts), []
        result = self.observed_work(context)
        if not self._awaited:
            return {**values_of(result), **{key: self._counts[key] for key in _COUNTS}}
        if self._can_defer(context):
            from sqlmesh_dag_generator.airflow.triggers.together import TaskEndTrigger

            self.defer(
                trigger=TaskEndTrigger(self._awaited, [self.dag_id, context["run_id"]]),
                method_name="execute_complete",
                kwargs={"reported": self._reported, "counts": dict(self._counts)},
            )
        return reschedule(context)

    def report_warnings(self, warnings: list[dict[str, Any]], context: Context) -> None:
        """The models' tasks do that, and get the warnings with their reports."""

    def work(self, attempt: TaskAttempt) -> Result:
        context = attempt.context
        if not self.pipeline.is_first_try(context):
            self._renew_notes(attempt)
            return Result.skipped(
                Reason.LEFT_TO_MODEL_TASKS,
                "Nothing loaded: after a retry or a clear, each model's task loads its own model.",
            )
        can_defer, graph = self._can_defer(context), TaskGraph(self, context)
        reporter = Reporter(self._owners(), attempt, can_defer, self._reported, self._counts)
        while True:
            answers, idle, open_models = self._ask(graph, reporter, context)
            refused = {n: why for n in open_models if (why := answers[n].refusal)}
            awaited = (answers[name].awaited for name in open_models if name not in refused)
            self._awaited = sorted(frozenset[str]().union(*awaited))
            # A task that is rescheduled loses its XCom, so then it must load all in one go.
            if self._awaited and not can_defer:
                break
            self._report_without_loading(idle, refused, reporter, context)
            if ready := [name for name in open_models if answers[name].granted]:
                try:
                    request = self._request(ready, answers, graph, reporter, context)
                    attempt.perform(request, reporter.take, reporter.send_now_and_then)
                finally:
                    reporter.send()
            if not (ready and self._awaited):
                break

        attempt.notes.leaves_details = bool(self._awaited)
        if self._awaited:
            return Result(f"Waiting for {listed(self._awaited)}, without holding a worker.")
        parts = (f"{self._counts[k]:,} {words}" for k, words in _COUNTS.items() if self._counts[k])
        total = counted(sum(self._counts.values()), "model")
        return Result(f"{total}: {', '.join(parts) or 'none was due'}.")

    def _ask(
        self, graph: TaskGraph, reporter: Reporter, context: Context
    ) -> tuple[dict[str, Permission], list[str], list[str]]:
        """Returns the answers, and the unreported models: the idle ones, and all others."""
        pipeline, tasks = self.pipeline, self.pipeline.model_tasks
        states = compat.task_states(context, self.dag.task_dict)
        skipped = {*reporter.earlier.at_start.get("skipped", ())}
        ended = {key for key in tasks.values() if states.get(key, set()) <= compat.ENDED} | skipped
        idle = {
            *pipeline.idle(reporter.earlier.at_start),
            *(tasks.keys() - pipeline.models(context)),
        }
        idle = {
            n for n in idle if not own_condition(graph.facts[tasks[n]].settings, graph.settings)
        }
        # A deferrable task may be running only to give its worker up.
        busy = {"up_for_retry"} if self.deferrable else {"up_for_retry", "running"}
        begun = {name for name, key in tasks.items() if states.get(key, set()) & busy} - idle
        given_up = begun | {name for name, succeeds in self._reported.items() if not succeeds}
        for name in self._reported.keys() - given_up - idle:
            states[tasks[name]] = states[tasks[name]] if tasks[name] in ended else {"success"}

        others = {task.task_id for task in our_tasks(self.dag) if task.pipeline is not pipeline}
        asker = Asker(
            self.task_id,
            graph.settings,
            idle=skipped | ({tasks[name] for name in idle} - ended),
            released=others | (ended - skipped) | {tasks[name] for name in given_up},
            followers=self._followers(),
        )
        answers = graph.ask(asker, states)
        for name in given_up:
            if states.get(tasks[name]) != {"success"}:
                answers[name] = Permission(refusal="its task has begun", gated=True)
        unreported = [n for n, key in tasks.items() if key not in ended and n not in self._reported]
        # An ingest may end so late that another run has loaded this run's time by then.
        expires = "idle_until" in reporter.earlier.at_start
        return (
            answers,
            [n for n in unreported if n in idle and not (expires and answers[n].gated)],
            [n for n in unreported if n not in idle],
        )

    def _followers(self) -> set[str]:
        """To wait for one of these would never end. Another project's loader may wait for ours."""
        downstream = {key: {*task.downstream_task_ids} for key, task in self.dag.task_dict.items()}
        for task in our_tasks(self.dag):
            if task.command == "load" and task.pipeline is not self.pipeline:
                for model_task in task.pipeline.model_tasks.values():
                    downstream[model_task].add(task.task_id)
        return reach([self.task_id], downstream)

    def _report_without_loading(
        self, idle: list[str], refused: dict[str, str], reporter: Reporter, context: Context
    ) -> None:
        owners, keeps = self._owners(), self.pipeline.narrowing(context).keeps
        for name in idle:
            task = owners[name]
            reporter.take(Outcome(name, task.not_due() if keeps(name) else task.not_selected()))
        by_reason = defaultdict(list)
        for name, why in refused.items():
            reporter.leave(name, why)
            by_reason[why].append(self.pipeline.workspace.name_of(name))
        for why, names in by_reason.items():
            log.info("Left to its own task, since %s: %s.", why, listed(names))
        reporter.send()

    def _request(
        self,
        ready: list[str],
        answers: dict[str, Permission],
        graph: TaskGraph,
        reporter: Reporter,
        context: Context,
    ) -> Load:
        owners = self._owners()
        tasks, taken = {name: owners[name] for name in ready}, {}
        for task in tasks.values():
            taken.update(receipts(task.announcements, context, task.task_id, was_cleared=False))
        run_input = RunInput(self, context)
        return Load(
            ready,
            self.pipeline.window(context),
            graph.policy(ready, answers),
            new_input=run_input.of(tasks),
            ingest_tick=run_input.ingest_tick,
            after={name: sorted(answers[name].after & tasks.keys()) for name in ready},
            late_minutes={
                n: t.late_minutes for n, t in tasks.items() if t.late_minutes is not None
            },
            patient=frozenset(n for n, task in tasks.items() if task.wait_minutes is not None),
            clocks=graph.clocks(ready),
            receipts=taken,
            void_receipts=frozenset(reporter.earlier.at_start.get("void_receipts", ())),
            logs_by_model=True,
            traces_columns=emits_openlineage(),
        )

    def _owners(self) -> dict[str, SQLMeshReportingModelOperator]:
        tasks = self.dag.task_dict.values()
        reporting = (task for task in tasks if isinstance(task, SQLMeshReportingModelOperator))
        return {task.model: task for task in reporting if task.pipeline is self.pipeline}

    def _can_defer(self, context: Context) -> bool:
        return self.deferrable and not compat.runs_alone(context)

    def _renew_notes(self, attempt: TaskAttempt) -> None:
        """Airflow has wiped what an earlier try left for the status page."""
        if compat.has_plugin_tabs() and attempt.context["ti"].try_number > 1:
            pipeline = self.pipeline
            now, known = Window(times.now()), pipeline.workspace.definitions
            with suppress(SQLMeshDagError):
                attempt.perform(ReadStatus(list(pipeline.model_tasks), now, pipeline.policy, known))


class SQLMeshReportingModelOperator(SQLMeshModelOperator):
    """Reports what the loader did for its model. Without a report, it loads the model itself."""

    #: Whether it may begin while the loader is at work.
    _waits = False
    #: Its `execution_timeout`, if Airflow must not count the wait against that.
    _own_timeout: timedelta | None = None
    _report: Report | None = None
    #: The empty task that it follows, if it waits by an edge, and its trigger rule at that time.
    _edge: tuple[str, str] | None = None

    def wait_for(self, ended: SQLMeshTask) -> None:
        ended.downstream_task_ids.add(self.task_id)
        self.upstream_task_ids.add(ended.task_id)
        self._edge = ended.task_id, self.trigger_rule

    def wait_in_triggerer(self) -> None:
        self._waits = True
        self._own_timeout, self.execution_timeout = self.execution_timeout, None
        if compat.tasks_can_start_in_triggerer():
            self.start_from_trigger = True
            self.start_trigger_args = compat.StartTriggerArgs(
                trigger_cls=_TRIGGER,
                trigger_kwargs={
                    "loader": self.pipeline.load_task,
                    "model": self.model,
                    "start": self.pipeline.start_task,
                },
                next_method="execute_complete",
            )

    @property
    def time_limit(self) -> timedelta | None:
        return self.execution_timeout or self._own_timeout

    def execute(self, context: Context) -> Any:
        self._apply_later_trigger_rule(context)
        self._report = self._find_report(context)
        if not self._report and self._waits and self._loader_may_report(context):
            from sqlmesh_dag_generator.airflow.triggers.together import ReportTrigger

            run = [self.dag_id, context["run_id"]]
            loader, start = str(self.pipeline.load_task), str(self.pipeline.start_task)
            trigger = ReportTrigger(loader, start, self.model, run)
            self.defer(trigger=trigger, method_name="execute_complete")
        return self._returned(context)

    def execute_complete(self, context: Context, event: Any = None) -> Any:
        self._report = self._find_report(context)
        if self.announcements and context["ti"].try_number > 1:
            # Airflow keeps an earlier try's XCom for a task that began in the triggerer.
            context["ti"].xcom_push(key=NEW_DATA, value={})
        return self._returned(context)

    def resume_execution(self, next_method: str, next_kwargs: Any, context: Context) -> Any:
        """A trigger that failed is no reason for the model to fail."""
        if next_method == "__fail__":
            log.warning("The wait for the loader failed: %s", (next_kwargs or {}).get("error"))
        return self.execute_complete(context)

    def ends_well(self, result: ModelResult) -> bool:
        return result.lets_children_go(self.late_minutes, self.wait_minutes is not None)

    def xcoms_if_plain(self, result: ModelResult) -> dict[str, Any] | None:
        """Returns None if the task needs a worker, since a trigger can do no more than end it."""
        hooks = (self.on_success_callback, self.on_execute_callback, self._post_execute_hook)
        loads = {self.model: result.new_data}
        emitted = outlets_to_emit(self, self.announcements, loads)
        if any(hooks) or emitted or self.inlets or not self.ends_well(result):
            return None
        if result.is_held or shares_children(self) or (self.users_children() and self.stands_for()):
            return None
        returns = self.pipeline.config.generation.return_value and self.do_xcom_push
        returned = {"return_value": values_of(result)} if returns else {}
        return {**returned, **trigger_xcoms(self.announcements, loads)}

    def _apply_later_trigger_rule(self, context: Context) -> None:
        """The edge from the loader must not satisfy a rule that the DAG file set afterwards."""
        rule = getattr(self.trigger_rule, "value", self.trigger_rule)
        if not self._edge or rule == self._edge[1] or rule not in _ANY_ONE:
            return
        found = compat.task_states(context, self.upstream_task_ids - {self._edge[0]})
        states = set[Any]().union(*found.values())
        if states & _ANY_ONE[rule] or compat.is_task_test(context):
            return
        if not states <= compat.ENDED:
            reschedule(context)
        why = f"No upstream task has satisfied the trigger rule {rule}."
        if states & {"failed", "upstream_failed"}:
            raise compat.AirflowFailException(why)
        raise compat.AirflowSkipException(why)

    def _find_report(self, context: Context) -> Report | None:
        if not self.pipeline.is_first_try(context):
            return None
        inbox = Inbox(
            lambda key: context["ti"].xcom_pull(task_ids=self.pipeline.load_task, key=key)
        )
        inbox.refresh()
        report = inbox.report_on(self.model)
        # A parent may have been loaded again since.
        return None if report and self.pipeline.has_clear(context) else report

    def _loader_may_report(self, context: Context) -> bool:
        if not self.pipeline.is_first_try(context) or compat.runs_alone(context):
            return False
        if self.pipeline.has_clear(context):
            return False
        loader = str(self.pipeline.load_task)
        return bool(compat.task_states(context, [loader]).get(loader, set()) - compat.ENDED)

    def _load(self, attempt: TaskAttempt) -> ModelResult:
        report = self._report
        if self.has_been_rescheduled(attempt.context):
            # The report was logged before the wait.
            return super()._load(attempt)
        if report:
            attempt.incidents.take_over(report.warnings, report.failure)
        for level, text in report.lines if report else ():
            log.log(level, "%s", text)
        if not report and self.pipeline.is_first_try(attempt.context):
            loader = self.pipeline.load_task
            log.info("%s has no report on this model, so this task loads it.", loader)
        if not (report and report.outcome):
            return super()._load(attempt)

        attempt.invocation.concluded_elsewhere(self._model.display_name)
        if report.lineage:
            self._findings = Findings(**report.lineage["findings"])
            attempt.invocation.warehouses = report.lineage["warehouses"]
        [outcome] = wire.read(io.BytesIO(report.outcome.encode()))
        assert isinstance(outcome, Outcome)
        return result_of(outcome)

"""The task that loads the models in the mode `together`."""

from __future__ import annotations

import logging
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import replace
from typing import Any

from sqlmesh_dag_generator import airflow_compat as compat
from sqlmesh_dag_generator.airflow.operators.base import SQLMeshOperator, TaskAttempt
from sqlmesh_dag_generator.airflow.run.gates import gated_models
from sqlmesh_dag_generator.airflow.run.handover import Handover, States
from sqlmesh_dag_generator.airflow.run.pipeline import reschedule
from sqlmesh_dag_generator.airflow.run.reporter import Reporter
from sqlmesh_dag_generator.common import times
from sqlmesh_dag_generator.common.formatting import counted, listed
from sqlmesh_dag_generator.errors import SQLMeshDagError
from sqlmesh_dag_generator.protocol.requests import LoadModels, ReadStatus, Window
from sqlmesh_dag_generator.protocol.results import Outcome, Reason, Result
from sqlmesh_dag_generator.reporting.results import values_of

log = logging.getLogger(__name__)

_COUNTS = {
    "loaded": "loaded",
    "idle": "had nothing to load",
    "failed": "failed",
    "left": "left to their own tasks",
}


class SQLMeshLoadOperator(SQLMeshOperator):
    """It only speeds the run up: a model's failure is for the model's task to report."""

    command = "load"
    ui_color = "#dcedc8"

    def __init__(self, *, deferrable: bool, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        compat.allow_rescheduling(self)
        self.deferrable = deferrable
        self._dealt_with: dict[str, bool] = {}
        self._counts: Counter[str] = Counter()
        self._awaited: list[str] = []

    def execute(self, context: Any) -> Any:
        return self.execute_complete(context, {}, {})

    def execute_complete(
        self, context: Any, dealt_with: Any, counts: Any, event: Any = None
    ) -> Any:
        self._dealt_with, self._counts, self._awaited = dict(dealt_with), Counter(counts), []
        result = self.observed_work(context)
        if not self._awaited:
            return {**values_of(result), **{key: self._counts[key] for key in _COUNTS}}
        if self._can_defer(context):
            from sqlmesh_dag_generator.airflow.triggers.together import TaskEndTrigger

            self.defer(
                trigger=TaskEndTrigger(self._awaited, [self.dag_id, context["run_id"]]),
                method_name="execute_complete",
                kwargs={"dealt_with": self._dealt_with, "counts": dict(self._counts)},
            )
        return reschedule(context)

    def tell_of(self, warnings: list[dict[str, Any]], context: Any) -> None:
        """That is for the models' tasks, which get them with their reports."""

    def _can_defer(self, context: Any) -> bool:
        return self.deferrable and not compat.runs_alone(context)

    def work(self, attempt: TaskAttempt) -> Result:
        context = attempt.context
        if not self.pipeline.is_first_try(context):
            self._renew_notes(attempt)
            return Result.skipped(
                Reason.LEFT_TO_MODEL_TASKS,
                "Nothing loaded: after a retry or a clear, and in a backfill that restates, each "
                "model's task loads its own model.",
            )
        can_defer = self._can_defer(context)
        reporter = Reporter(self.pipeline, attempt, can_defer)
        reporter.dealt_with, reporter.counts = self._dealt_with, self._counts
        left_out = self.pipeline.model_tasks.keys() - self.pipeline.models(context)
        idle, skipped = (
            {*self.pipeline.idle(context), *left_out},
            reporter.earlier.at_start.get("skipped", ()),
        )
        while True:
            states = compat.task_states(context, self.dag.task_dict)
            handover = Handover(self, states, idle, skipped, self._dealt_with)
            self._awaited = sorted(handover.awaited)
            # A task that is rescheduled loses its XCom, so then it must load all in one go.
            if self._awaited and not can_defer:
                break
            self._hand_over(handover, left_out, reporter)
            if handover.ready:
                self._load(attempt, handover, states, reporter)
            if not (handover.ready and self._awaited):
                break
        if self._awaited:
            return Result(f"Waiting for {listed(self._awaited)}, without holding a worker.")
        parts = (f"{self._counts[k]:,} {words}" for k, words in _COUNTS.items() if self._counts[k])
        total = counted(sum(self._counts.values()), "model")
        return Result(f"{total}: {', '.join(parts) or 'none was due'}.")

    def _renew_notes(self, attempt: TaskAttempt) -> None:
        """Airflow has wiped what an earlier try left for the status page."""
        if compat.has_plugin_tabs() and attempt.context["ti"].try_number > 1:
            pipeline = self.pipeline
            now, known = Window(times.now()), pipeline.workspace.definitions
            with suppress(SQLMeshDagError):
                attempt.perform(ReadStatus(list(pipeline.model_tasks), now, pipeline.policy, known))

    def _task_of(self, name: str) -> Any:
        return self.dag.task_dict[self.pipeline.model_tasks[name]]

    def _hand_over(self, handover: Handover, left_out: set[str], reporter: Reporter) -> None:
        """Reports on the models that need no engine."""
        nodes, by_reason = self.pipeline.workspace.inventory.lineage.nodes, defaultdict(list)
        for name in handover.idle:
            task = self._task_of(name)
            reporter.take(
                Outcome(name, task.not_selected() if name in left_out else task.not_due())
            )
        for name, why in handover.left.items():
            reporter.leave(name, why)
            by_reason[why].append(nodes[name].display_name)
        for why, names in by_reason.items():
            log.info("Left to its own task, since %s: %s.", why, listed(names))
        reporter.send()

    def _load(
        self, attempt: TaskAttempt, handover: Handover, states: States, reporter: Reporter
    ) -> None:
        tasks = {name: self._task_of(name) for name in handover.ready}
        not_ours = {*handover.left, *(name for name, ok in self._dealt_with.items() if not ok)}
        unfinished = {n for n in not_ours if states.get(self._task_of(n).task_id) != {"success"}}
        gated = gated_models(self, attempt.context, states) | unfinished
        request = LoadModels(
            list(tasks),
            self.pipeline.window(attempt.context),
            replace(self.pipeline.policy, gated=gated),
            after=handover.ready,
            timeout_seconds={
                n: t.time_limit.total_seconds() for n, t in tasks.items() if t.time_limit
            },
            late_minutes={
                n: t.late_minutes for n, t in tasks.items() if t.late_minutes is not None
            },
            patient=frozenset(n for n, t in tasks.items() if t.wait_minutes is not None),
        )
        try:
            attempt.perform(request, reporter.take, reporter.send_now_and_then)
        finally:
            reporter.send()

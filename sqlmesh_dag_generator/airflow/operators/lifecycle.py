"""The tasks around the models of a run: start, guard, recovery and finish."""

from __future__ import annotations

import json
import logging
import shlex
from collections.abc import Iterable
from typing import Any

from sqlmesh_dag_generator import airflow_compat as compat
from sqlmesh_dag_generator.airflow.operators.base import SQLMeshOperator, TaskAttempt
from sqlmesh_dag_generator.airflow.operators.model import SQLMeshModelOperator
from sqlmesh_dag_generator.airflow.run.earlier import Earlier
from sqlmesh_dag_generator.airflow.run.narrowing import require_matches
from sqlmesh_dag_generator.airflow.run.pipeline import is_repeat
from sqlmesh_dag_generator.airflow.run.xcom import storable
from sqlmesh_dag_generator.common.formatting import counted, lacks, listed
from sqlmesh_dag_generator.errors import PermanentError
from sqlmesh_dag_generator.graph.model import reach
from sqlmesh_dag_generator.protocol.requests import FindGaps, FinishRun, Recover, StartRun
from sqlmesh_dag_generator.protocol.results import (
    GapReport,
    GapSpan,
    GapsResult,
    LoadResult,
    Reason,
    Result,
    Status,
)
from sqlmesh_dag_generator.reporting.results import values_of

log = logging.getLogger(__name__)


class SQLMeshStartOperator(SQLMeshOperator):
    """Does once what `sqlmesh run` does once, and finds out which models are due."""

    command = "start"

    def work(self, attempt: TaskAttempt) -> Result:
        pipeline, context = self.pipeline, attempt.context
        require_matches(context)
        return attempt.perform(pipeline.opening(StartRun, pipeline.models(context), self, context))

    def execute(self, context: Any) -> Any:
        pipeline, found = self.pipeline, values_of(self.observed_work(context))
        if pipeline.restates and is_repeat(self, context):
            found["reloads"] = True
        left_out = pipeline.model_tasks.keys() - pipeline.models(context)
        if pipeline.config.generation.mark_skipped and (
            idle := tasks_to_skip(self, context, [*found["idle"], *left_out])
        ):
            found["skipped"] = sorted(idle)
            # Pushed by hand, because on Airflow 3 skipping others is the last thing a task does.
            context["ti"].xcom_push(key="return_value", value=storable(found, context))
            compat.skip_tasks(context, idle)
        return storable(found, context)


class SQLMeshGuardOperator(SQLMeshOperator):
    """Names the gaps in SQLMesh's state that are older than the run's window."""

    command = "guard"

    def work(self, attempt: TaskAttempt) -> Result:
        pipeline, recovery = self.pipeline, self.pipeline.config.airflow.recovery
        found = pipeline.start_result(attempt.context)
        models = list(found["gaps"] if found else pipeline.models(attempt.context))
        reports: list[GapReport] = []
        if models:
            window, policy = (
                pipeline.window(attempt.context),
                pipeline.policy_of(self, attempt.context),
            )
            reports = attempt.perform(FindGaps(models, window, policy)).reports
        nodes = pipeline.workspace.inventory.lineage.nodes
        gaps: dict[str, list[GapSpan]] = {}
        excess = []
        for report in reports:
            gap, name = report.gap, nodes[report.model].display_name
            gaps.setdefault(report.model, []).append(gap)
            line = lacks(name, **vars(gap))
            if report.outlook:
                log.warning("%s. %s.", line, report.outlook)
            else:
                log.warning("%s, and it is left alone. %s", line, self._how_to_fill(name, gap))
            if report.excess:
                excess.append(line)
        if excess and recovery.fail_on_excess_gap:
            raise PermanentError(
                f"Gaps longer than recovery.max_intervals ({recovery.bound}): "
                f"{listed(excess)}. The lines above say how to fill them."
            )
        if not gaps:
            return GapsResult("No model has a gap before this run's window.")
        summary = f"Gaps before this run's window: {counted(len(gaps), 'model')}."
        return GapsResult(summary, Status.GAPS_FOUND, gaps=gaps)

    def _how_to_fill(self, model: str, gap: GapSpan) -> str:
        start, end = gap.start.isoformat(), gap.end.isoformat()
        settings = self.pipeline.config.sqlmesh
        command = [
            *("sqlmesh", *(["--gateway", settings.gateway] if settings.gateway else [])),
            *("run", *filter(None, [settings.environment]), "--select-model", f"{model}+"),
            *("--start", start, "--end", end),
        ]
        conf = json.dumps({"models": [model], "start": start, "end": end}, ensure_ascii=False)
        return (
            "To fill it, trigger this DAG by hand, which loads all that is missing; or trigger a "
            f"manual backfill task with {conf}; or run: {shlex.join(command)}"
        )


class SQLMeshRecoveryOperator(SQLMeshOperator):
    """Fills the gaps before the run's window that are within the recovery bound."""

    command = "recover"

    def work(self, attempt: TaskAttempt) -> Result:
        pipeline = self.pipeline
        # A run that an earlier release began has no such list.
        models = pipeline.start_result(attempt.context).get(
            "recoverable", pipeline.models(attempt.context)
        )
        if not models:
            return LoadResult.skipped(
                Reason.NO_GAPS, "There is no gap within the recovery bound.", left=[]
            )
        window, policy = pipeline.window(attempt.context), pipeline.policy_of(self, attempt.context)
        return attempt.perform(Recover(models, window, policy))


class SQLMeshFinishOperator(SQLMeshOperator):
    """Runs `after_all` and sends the notifications for the run's end, also after a failure."""

    command = "finish"

    def work(self, attempt: TaskAttempt) -> Result:
        found = self.pipeline.at_start(attempt.context)
        # The models' own tasks make up for a loader that failed.
        deciding = self.get_flat_relative_ids(upstream=True) - {self.pipeline.load_task}
        above = compat.task_states(attempt.context, deciding)
        failed = sorted(task_id for task_id, states in above.items() if "failed" in states)
        had_work = bool(found.get("due") or found.get("reloads"))
        return attempt.perform(FinishRun(had_work, failed))


def tasks_to_skip(start: Any, context: Any, idle_models: Iterable[str]) -> set[str]:
    pipeline, tasks = start.pipeline, start.dag.task_dict
    # What the plan has just loaded is new data, which the model's own task must announce.
    backfilled = Earlier(pipeline, context).by_plan
    idle = {pipeline.model_tasks[name] for name in idle_models if name not in backfilled}

    upstream = {task_id: task.upstream_task_ids for task_id, task in tasks.items()}
    downstream = {task_id: task.downstream_task_ids for task_id, task in tasks.items()}
    due = {key for key, task in tasks.items() if isinstance(task, SQLMeshModelOperator)} - idle
    # Every model waits for these directly, whatever is skipped.
    opening = reach([start.task_id], upstream) | {
        key
        for key, task in tasks.items()
        if getattr(task, "command", None) in ("guard", "recover", "load")
        and task.pipeline is pipeline
    }
    at_work = (
        {key for key, task in tasks.items() if not task.inherits_from_empty_operator}
        - idle
        - opening
    )
    # A skipped task is done at once, so one between work and a due model would undo their order.
    return idle - (reach(at_work, downstream) & reach(due, upstream))

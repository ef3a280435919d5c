"""The tasks around the models of a run: start, guard, recovery and finish."""

from __future__ import annotations

import json
import logging
import shlex
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from pydantic import TypeAdapter

from sqlmesh_dag_generator import airflow_compat as compat
from sqlmesh_dag_generator.airflow.operators.base import SQLMeshOperator, TaskAttempt
from sqlmesh_dag_generator.airflow.run.assets import void_receipts
from sqlmesh_dag_generator.airflow.run.conf import is_narrowed
from sqlmesh_dag_generator.airflow.run.new_input import EVENTS, RunInput
from sqlmesh_dag_generator.airflow.run.pipeline import SQLMeshTask, our_tasks
from sqlmesh_dag_generator.airflow.run.task_graph import TaskGraph
from sqlmesh_dag_generator.airflow.run.xcom import push_packed, storable, stored_by
from sqlmesh_dag_generator.airflow_compat import Context
from sqlmesh_dag_generator.blueprint.layout import AFTER_SKIPS
from sqlmesh_dag_generator.common.formatting import counted, gap_left_alone, lacks, listed, unquoted
from sqlmesh_dag_generator.errors import PermanentError
from sqlmesh_dag_generator.graph.model import reach
from sqlmesh_dag_generator.protocol.messages import Warned, WarningKind
from sqlmesh_dag_generator.protocol.requests import Change, FindGaps, FinishRun, Load
from sqlmesh_dag_generator.protocol.results import (
    GapReport,
    GapSpan,
    GapsResult,
    LoadResult,
    Reason,
    Result,
    Status,
)
from sqlmesh_dag_generator.reporting.results import log_problems, plain, values_of

log = logging.getLogger(__name__)


_GAP_REPORTS = "gap_reports"
_MANY_MODELS = 20


def _gap_reports(task: SQLMeshOperator, attempt: TaskAttempt) -> list[GapReport]:
    """Returns what the start task found. A task that is retried or cleared reads state again."""
    pipeline, context = task.pipeline, attempt.context
    found = pipeline.start_result(context)
    if found and not found["gaps"]:
        return []
    if found and (stored := stored_by(pipeline.start_task, context, _GAP_REPORTS)):
        return TypeAdapter(list[GapReport]).validate_python(stored["reports"])
    models, recovery = (
        pipeline.models(context),
        task.dag.task_dict.get(pipeline.gap_task),
    )
    policy = TaskGraph(recovery if isinstance(recovery, SQLMeshTask) else task, context).policy(
        models
    )
    return attempt.perform(FindGaps(models, pipeline.window(context), policy)).reports


class SQLMeshStartOperator(SQLMeshOperator):
    """Does once what `sqlmesh run` does once, and finds out which models are due."""

    command = "start"

    def __init__(self, *, usual_rule: str | None = None, **kwargs: Any) -> None:
        """It applies the trigger rule `usual_rule` itself, and excuses a plan that has failed."""
        super().__init__(**kwargs)
        self._usual_rule, self._follows_failed_plan = usual_rule, False

    def _heed_upstream(self, context: Context) -> None:
        if not self._usual_rule or self.trigger_rule != "all_done":
            return
        states, plan = compat.task_states(context, self.upstream_task_ids), self.pipeline.plan_task
        failed = sorted(key for key, own in states.items() if own & {"failed", "upstream_failed"})
        if failed:
            # The task that failed has raised the alert.
            compat.set_failure_callbacks(self, [])
            self.email_on_failure = False
        if failed and (failed != [plan] or states[failed[0]] != {"failed"}):
            raise compat.AirflowFailException(
                f"Nothing is loaded, since {listed(failed)}, or a task before that, has failed."
            )
        skipped = sorted(key for key, own in states.items() if "skipped" in own)
        needed = {"all_success": 1, AFTER_SKIPS: len(states)}.get(self._usual_rule)
        if skipped and needed and len(skipped) >= needed:
            raise compat.AirflowSkipException(f"Nothing is loaded: {listed(skipped)} was skipped.")
        if failed:
            self._follows_failed_plan = True
            log.warning("%s has failed. The models run as they are deployed.", plan)

    def work(self, attempt: TaskAttempt) -> Result:
        pipeline, context = self.pipeline, attempt.context
        if self._follows_failed_plan and is_narrowed(context):
            raise PermanentError(
                f"Nothing is loaded: {pipeline.plan_task} refused this run's conf."
            )
        pipeline.require_matches(context)
        models, graph = pipeline.models(context), TaskGraph(self, context)
        owners = {task.task_id: task for task in our_tasks(self.dag)}
        tasks = {name: owners[key] for name, key in pipeline.model_tasks.items()}
        claims, run_input = graph.claims(tasks), RunInput(self, context)
        attempt.notes.gated = claims.gated
        if compat.triggering_events(context):
            changes = TypeAdapter(list[Change]).dump_python(run_input.events, mode="json")
            push_packed({"changes": changes}, context, EVENTS)
        selected = {name: tasks[name] for name in models}
        new_input, arrived = run_input.of(selected), run_input.arrived(selected)
        # The report of gaps tells what recovery or the loader will do, so it is asked as that task.
        recovery = owners.get(pipeline.gap_task)
        policy = (TaskGraph(recovery, context) if recovery else graph).policy(models)
        if self._follows_failed_plan:
            # If it has stopped half way, no wait will see it finish.
            policy = replace(policy, plan_wait_seconds=0)
        request = pipeline.start_request(models, policy, new_input, context)
        result = attempt.perform(replace(request, claims=claims, arrived=arrived))
        attempt.notes.leaves_details = bool(pipeline.load_task and result.due)
        if not pipeline.load_task and result.short_models >= max(_MANY_MODELS, len(result.due) / 2):
            log.info(
                "%s of this run took less time to load than a task takes to start. With "
                "`execution: {mode: together}`, one task loads them all, and sooner.",
                counted(result.short_models, "model"),
            )
        return result

    @property
    def makes_claims(self) -> bool:
        return True

    def execute(self, context: Context) -> Any:
        self._heed_upstream(context)
        pipeline, result = self.pipeline, self.observed_work(context)
        found = values_of(result)
        if result.reports:
            push_packed({"reports": plain(result.reports)}, context, _GAP_REPORTS)
        void = void_receipts(result.receipts)
        if owing := {*result.unannounced, *(n for each in void for n in result.receipts[each])}:
            found["void_receipts"], found["announcing"] = void, sorted(owing & {*result.idle})
            found["idle"] = [name for name in result.idle if name not in owing]
        found.update({k: v for k in ("reloads", "idle_until") if (v := getattr(result, k))})
        left_out = pipeline.model_tasks.keys() - pipeline.models(context)
        if pipeline.config.generation.mark_skipped and (
            idle := _tasks_to_skip(self, [*found["idle"], *left_out])
        ):
            found["skipped"] = sorted(idle)
            compat.skip_tasks(context, idle)
        return storable(found, context)


class SQLMeshGuardOperator(SQLMeshOperator):
    """Names the gaps in SQLMesh's state that are older than the run's window."""

    command = "guard"

    def work(self, attempt: TaskAttempt) -> Result:
        pipeline, recovery = self.pipeline, self.pipeline.config.airflow.recovery
        reports = _gap_reports(self, attempt)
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
                text = gap_left_alone(name, **vars(gap))
                attempt.incidents.take(Warned(WarningKind.GAP, report.model, text))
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
    """Fills the gaps before the run's window that are within the recovery bound.

    A model that fails here is left to its own task, which tries the same gap and turns red.
    If this task failed instead, one broken model would stop all others.
    """

    command = "recover"

    def work(self, attempt: TaskAttempt) -> Result:
        reports = _gap_reports(self, attempt)
        if not (behind := list(dict.fromkeys(each.model for each in reports if each.recoverable))):
            summary = "There is no gap within the recovery bound."
            return LoadResult.skipped(Reason.NO_GAPS, summary, left=[])
        graph = TaskGraph(self, attempt.context)
        policy, loaded, done = graph.policy(behind), None, set()
        if mine := [name for name in behind if name not in policy.off_limits]:
            request = Load(
                mine,
                self.pipeline.window(attempt.context),
                policy,
                older_gaps_only=True,
                stops_downstream=False,
                clocks=graph.clocks(mine),
            )
            result, outcomes = attempt.load(request)
            log_problems(outcomes, self.pipeline.workspace.name_of)
            loaded = result.models
            done = {each.model for each in outcomes if each.result and not each.result.held_by}
        summary = (
            f"Filled the gaps of {counted(len(loaded), 'model')}."
            if loaded
            else "No gap was filled."
        )
        if left := [name for name in behind if name not in done]:
            summary += f" Left to their own tasks: {listed(map(unquoted, left))}."
        if loaded:
            return LoadResult(summary, models=loaded, left=left)
        reason = Reason.LEFT_TO_MODEL_TASKS if left else Reason.NO_GAPS
        return LoadResult.skipped(reason, summary, left=left)


class SQLMeshFinishOperator(SQLMeshOperator):
    """Runs `after_all` and sends the notifications for the run's end, also after a failure."""

    command = "finish"

    @property
    def ends_run(self) -> bool:
        return True

    def work(self, attempt: TaskAttempt) -> Result:
        context = attempt.context
        found = self.pipeline.at_start(context)
        # The models' own tasks make up for a loader that failed.
        deciding = self.get_flat_relative_ids(upstream=True) - {self.pipeline.load_task}
        above = compat.task_states(context, deciding)
        failed = sorted(task_id for task_id, states in above.items() if "failed" in states)
        due = [*found["due"], *found.get("reloads", ())] if found else None
        return attempt.perform(FinishRun(self.pipeline.run_key(self, context), due, failed))


def _tasks_to_skip(start: SQLMeshTask, idle_models: Iterable[str]) -> set[str]:
    """Returns the idle models' tasks that `mark_skipped` may end without running them."""
    pipeline, tasks, ours = start.pipeline, start.dag.task_dict, our_tasks(start.dag)
    idle = {pipeline.model_tasks[name] for name in idle_models}
    upstream = {task_id: task.upstream_task_ids for task_id, task in tasks.items()}
    downstream = {task_id: task.downstream_task_ids for task_id, task in tasks.items()}
    due = {task.task_id for task in ours if task.command == "run"} - idle
    # Every model waits for these directly, whatever is skipped.
    opening = reach([start.task_id], upstream) | {
        task.task_id
        for task in ours
        if task.command in ("guard", "recover", "load") and task.pipeline is pipeline
    }
    at_work = (
        {key for key, task in tasks.items() if not task.inherits_from_empty_operator}
        - idle
        - opening
    )
    # A skipped task is done at once, so one between work and a due model would undo their order.
    return idle - (reach(at_work, downstream) & reach(due, upstream))

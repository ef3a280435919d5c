"""What the tasks of one `create_tasks_in_dag` call share, and know of their run."""

from __future__ import annotations

import logging
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta, timezone
from functools import cached_property
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn

from sqlmesh_dag_generator import airflow_compat as compat
from sqlmesh_dag_generator.airflow.run.assets import Announcement
from sqlmesh_dag_generator.airflow.run.conf import Narrowing, narrowing_of, require_matches
from sqlmesh_dag_generator.airflow.run.xcom import CLEARED, has_flag, raise_flag, stored_by
from sqlmesh_dag_generator.airflow_compat import DAG, Context
from sqlmesh_dag_generator.blueprint.inventory import source_entries, watched_sources
from sqlmesh_dag_generator.common import times
from sqlmesh_dag_generator.common.ticks import Cron, Ticks
from sqlmesh_dag_generator.common.times import Span
from sqlmesh_dag_generator.config import DAGGeneratorConfig
from sqlmesh_dag_generator.config.generation import SourceConfig
from sqlmesh_dag_generator.graph.files import digest
from sqlmesh_dag_generator.graph.model import reach
from sqlmesh_dag_generator.project.validation import stray_external_models
from sqlmesh_dag_generator.project.workspace import Workspace
from sqlmesh_dag_generator.protocol.requests import Bound, NewInput, Policy, StartRun, Window
from sqlmesh_dag_generator.protocol.results import ModelResult, Reason, Status

if TYPE_CHECKING:
    from sqlmesh_dag_generator.airflow_compat import BaseOperator as _Operator
else:
    # It is mixed into operators that have other bases.
    _Operator = object

log = logging.getLogger(__name__)

#: Airflow fails a task that is due again before its last worker has reported back, which can take
#: 25 seconds.
_SHORTEST_PAUSE, _LONGEST_PAUSE = timedelta(seconds=30), timedelta(minutes=1)


class SQLMeshTask(_Operator):
    """What every task of this package has. Nothing else tells ours from the user's."""

    #: What kind of task it is, as events name it.
    command: ClassVar[str]
    pipeline: Pipeline
    #: The model or source that it is about.
    model: str | None = None
    #: How it announces loads, by model.
    announcements: Mapping[str, Announcement] = MappingProxyType({})
    #: For a task that owns models: `keep`, `restate`, or None for the default.
    on_clear: str | None = None
    skip_unchanged: bool = False

    @property
    def time_limit(self) -> timedelta | None:
        return self.execution_timeout

    @property
    def makes_claims(self) -> bool:
        """Whether it records in state that its DAG owns models."""
        return False

    def own_models(self) -> list[str]:
        return [self.model] if self.model else []

    def announcement_of(
        self, model: str, asset_uri: str | None = None, partitions_uri: str | None = None
    ) -> Announcement:
        """It also makes the assets with these URIs outlets of the task."""
        found = vars(self).setdefault("announcements", {}).setdefault(model, Announcement())
        if asset_uri:
            found.asset = compat.make_dataset(asset_uri)
            self.outlets = [*self.outlets, found.asset]
        if partitions_uri:
            found.partitions = compat.make_dataset(partitions_uri)
            self.outlets = [*self.outlets, found.partitions]
        return found

    @property
    def ends_run(self) -> bool:
        """Whether it follows all models of its pipeline."""
        return False

    def stands_for(self) -> list[str]:
        """Returns the models of other tasks whose rows a task after this one would read."""
        tasks = self.pipeline.model_tasks
        if self.ends_run or not (self.model and tasks):
            return list(tasks) if self.ends_run else []
        return sorted(self.pipeline.read_through(self.model) & tasks.keys() - {self.model})

    def users_children(self) -> list[Any]:
        children = (self.dag.task_dict[key] for key in sorted(self.downstream_task_ids))
        return [child for child in children if not isinstance(child, SQLMeshTask)]

    @property
    def inherits_from_skipmixin(self) -> bool:
        """Airflow 3 asks this once the DAG file has run, and then heeds the XCom of a skip."""
        return bool(self.users_children())


def our_tasks(dag: DAG) -> list[SQLMeshTask]:
    return [task for task in dag.task_dict.values() if isinstance(task, SQLMeshTask)]


def first_try(context: Context) -> int:
    """Returns the try with which the task began, or began again after its last clear."""
    # A clear gives a task all its retries again.
    return context["ti"].max_tries - (context["task"].retries or 0) + 1


def is_repeat(context: Context) -> bool:
    """Whether the task was cleared or is part of a backfill. Its retries give the same answer."""
    is_again = first_try(context) > 1 or compat.is_backfill(context)
    return is_again and not compat.is_task_test(context)


@dataclass(eq=False, repr=False)
class Pipeline:
    """An operator that is used by hand has a pipeline of its own, with no other task in it."""

    workspace: Workspace
    config: DAGGeneratorConfig
    #: The task ids as the DAG has them, task group and all. Models come parents first.
    model_tasks: dict[str, str] = field(default_factory=dict)
    start_task: str | None = None
    plan_task: str | None = None
    recovery_task: str | None = None
    load_task: str | None = None
    #: Whether a task of ours follows all models, and carries their failures into the run's state.
    has_end: bool = False
    #: Whether any model's task loads its window again when it is cleared.
    reloads_on_clear: bool = False
    #: Whether its tasks fill a parent that another DAG owns, instead of waiting for it.
    fills_claimed: bool = False
    #: The `on_warning_callback` of each model that has a task, by its name as people write it.
    warning_callbacks: dict[str, Any] = field(default_factory=dict)

    def __deepcopy__(self, memo: Any) -> Pipeline:
        return self

    @property
    def gap_task(self) -> str:
        """The id of the task that fills older gaps. It is empty if there is none."""
        return self.recovery_task or self.load_task or ""

    @cached_property
    def policy(self) -> Policy:
        settings = self.config.generation
        return Policy(
            fill_parents=not settings.no_auto_upstream,
            strict=settings.upstream_coverage == "strict",
            plan_wait_seconds=settings.plan_wait_seconds,
            scheduled=frozenset(self.model_tasks),
            concurrency=self.config.execution.concurrency,
        )

    @cached_property
    def sources(self) -> dict[str, SourceConfig]:
        """Those that are waited for."""
        settings = self.config.generation
        return watched_sources(self.workspace.inventory, settings) if settings.sources else {}

    @cached_property
    def loaded_at(self) -> dict[str, str]:
        """The column that says when a row arrived, by source."""
        entries = source_entries(self.workspace.inventory, self.config.generation)
        return {name: entry.loaded_at for name, entry in entries.items() if entry.loaded_at}

    @cached_property
    def may_get_late_rows(self) -> frozenset[str]:
        searched = (name for name, entry in self.sources.items() if entry.loaded_at)
        return frozenset(reach(searched, self.workspace.inventory.lineage.children))

    def read_through(self, name: str) -> set[str]:
        """Returns the model and, if it is a view, all that a query of it reads."""
        nodes = self.workspace.inventory.lineage.nodes
        found, waiting = {name}, [name]
        while waiting:
            if (model := nodes[waiting.pop()]).is_see_through:
                waiting += {*model.dependencies} - found
                found.update(model.dependencies)
        return found

    def run_key(self, task: SQLMeshTask, context: Context) -> str:
        """The same for all tasks that share an execution time."""
        first = task.task_id if task.command == "run_all" else self.start_task
        return digest([task.dag_id, context["run_id"], first])

    def narrowing(self, context: Context) -> Narrowing:
        return narrowing_of(self.workspace, context)

    def require_matches(self, context: Context) -> None:
        """Fails if the run's `select` or `exclude` matches nothing in the whole DAG."""
        starts = (
            task for task in our_tasks(context["dag"]) if task.command in ("start", "run_all")
        )
        require_matches([task.pipeline for task in starts], context)

    def models(self, context: Context) -> list[str]:
        """Those of this run, parents first."""
        return list(filter(self.narrowing(context).keeps, self.model_tasks))

    def at_work(self, context: Context) -> set[str]:
        """Those that may have something to load, and the parents that they may fill."""
        working = {*self.models(context)} - {*self.start_result(context).get("idle", ())}
        narrowing, parents = self.narrowing(context), self.workspace.inventory.lineage.parents
        above = (name for name in reach(working, parents) if name in self.model_tasks)
        filled = {name for name in above if not narrowing.keeps(name)} - {*narrowing.excluded}
        return working | filled

    def is_first_try(self, context: Context) -> bool:
        """Whether this try can rely on what other tasks of the run have found or done."""
        return context["ti"].try_number <= 1 and not compat.is_task_test(context)

    def tick(self, context: Context) -> Window:
        """From the tick before this run to the run's end. A run that is not a tick has no start."""
        start, end = compat.run_times(context)
        if start == end:
            start = self._tick_before(context, end)
        boundary = min(times.to_millis(end), times.now())
        since = min(times.to_millis(start), boundary) if start else None
        run = digest([context["dag"].dag_id, context["run_id"]])[:16]
        return Window(boundary, since, since=since, run=run)

    def window(self, context: Context) -> Window:
        tick, recovery = self.tick(context), self.config.airflow.recovery
        if self.config.generation.interval_window == "sqlmesh":
            return replace(tick, start=None)
        length = 0
        if tick.start:
            # Ticks can be uneven, and the one that was missed is the one before this.
            before = self._tick_before(context, times.to_datetime(tick.start))
            length = max(
                tick.end - tick.start, tick.start - times.to_millis(before) if before else 0
            )
        return replace(tick, bound=Bound(recovery.bound, length, recovery.mode == "bounded_auto"))

    def _tick_before(self, context: Context, tick: datetime) -> datetime | None:
        cadence = self.cadence(context["dag"])
        if isinstance(cadence, list):
            return Ticks(tuple(cadence)).before(tick)
        return tick - cadence if cadence else None

    def cadence(self, dag: DAG) -> list[Cron] | timedelta | None:
        """When the DAG ticks, as its timetable shows it, or else as `dag_tick_minutes` says."""
        minutes = self.config.generation.dag_tick_minutes
        return compat.cadence(dag.timetable) or (timedelta(minutes=minutes) if minutes else None)

    def start_request(
        self, models: list[str], policy: Policy, new_input: Mapping[str, NewInput], context: Context
    ) -> StartRun:
        settings, graph = self.config.generation, self.workspace.graph
        for problem in stray_external_models(self.config.sqlmesh.paths):
            log.warning("%s %s", *problem)
        return StartRun(
            models,
            self.window(context),
            policy,
            definitions=self.workspace.definitions,
            projects=frozenset(model.project or "" for model in graph.models.values()),
            knows_variables=not self.config.airflow.task_env_vars,
            fail_on_drift=settings.on_drift == "fail",
            has_files=not settings.follows_state,
            new_input=new_input,
            may_reload=self.may_get_late_rows,
            all_models=list(self.model_tasks),
        )

    def at_start(self, context: Context) -> Mapping[str, Any]:
        """What the start task found. Empty if it has not run."""
        return stored_by(self.start_task, context)

    def start_result(self, context: Context) -> Mapping[str, Any]:
        """`at_start`, on a task's first try. A task that is retried or cleared must read state."""
        if not self.is_first_try(context):
            return {}
        found = self.at_start(context)
        return {} if context["ti"].task_id in found.get("skipped", ()) else found

    def note_clear(self, context: Context) -> None:
        """Tells the tasks that have not run yet that what was found for them is out of date."""
        if self.start_task and first_try(context) > 1 and not compat.is_task_test(context):
            raise_flag(self.start_task, context, CLEARED)

    def has_clear(self, context: Context) -> bool:
        return has_flag(self.start_task, context, CLEARED)

    def idle(self, at_start: Mapping[str, Any]) -> Collection[str]:
        """Returns the models that need not ask SQLMesh."""
        holds = times.now() < at_start.get("idle_until", math.inf)
        return at_start.get("idle", ()) if holds and self.config.generation.skip_if_not_due else ()


def has_waited(context: Context, minutes: float) -> bool:
    now = datetime.now(timezone.utc)
    return now - (compat.first_rescheduled_at(context) or now) >= timedelta(minutes=minutes)


def reschedule(context: Context) -> NoReturn:
    """Ends the task without a worker held. It needs `allow_rescheduling`, and loses its XCom."""
    now = datetime.now(timezone.utc)
    pause = (now - (context["dag_run"].start_date or now)) / 10
    raise compat.AirflowRescheduleException(now + min(max(pause, _SHORTEST_PAUSE), _LONGEST_PAUSE))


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
        is_explained = result.can_wait or result.reason is Reason.UNCHANGED
        if not is_explained and (rest := times.subtract(self._filled(result), known)):
            lines.append(
                f"Since this run began, {times.describe(rest)} was loaded by an earlier try, by "
                "another run, or by the task of a model that reads this one. The log of that task "
                f'has the line "Loading … of {pipeline.workspace.name_of(result.model)}".'
            )
        return lines

    def _filled(self, result: ModelResult) -> list[Span]:
        was_missing = times.read_spans(self.at_start.get("due", {}).get(result.model, ()))
        return times.subtract(was_missing, result.missing)

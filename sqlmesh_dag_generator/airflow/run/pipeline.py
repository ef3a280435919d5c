"""What the tasks of one `create_tasks_in_dag` call share, and know of their run."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta, timezone
from functools import cached_property
from typing import Any, NoReturn, TypeVar

from sqlmesh_dag_generator import airflow_compat as compat
from sqlmesh_dag_generator.airflow.run.gates import gated_models
from sqlmesh_dag_generator.airflow.run.narrowing import Narrowing, narrowing_of
from sqlmesh_dag_generator.airflow.run.xcom import stored_by
from sqlmesh_dag_generator.blueprint.inventory import watched_sources
from sqlmesh_dag_generator.common import times
from sqlmesh_dag_generator.common.ticks import Cron, Ticks
from sqlmesh_dag_generator.config import DAGGeneratorConfig
from sqlmesh_dag_generator.config.generation import SourceConfig
from sqlmesh_dag_generator.graph.model import reach
from sqlmesh_dag_generator.project.workspace import Workspace
from sqlmesh_dag_generator.protocol.requests import Bound, Policy, RunOpening, Window

Opening = TypeVar("Opening", bound=RunOpening[Any])


def is_repeat(task: Any, context: Any) -> bool:
    """Whether this try follows a clear or begins a backfill. A retry does neither."""
    instance = context["ti"]
    # A clear gives a task all its retries again.
    first_try = instance.max_tries - (task.retries or 0) + 1
    is_first = instance.try_number == first_try and not compat.is_task_test(context)
    return is_first and (first_try > 1 or compat.is_backfill(context))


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
    #: Whether any model's task loads its window again when it is cleared.
    restates: bool = False
    #: The `on_warning_callback` of each model that has a task, by its name as people write it.
    warning_callbacks: dict[str, Any] = field(default_factory=dict)

    def __deepcopy__(self, memo: Any) -> Pipeline:
        return self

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

    def policy_of(self, task: Any, context: Any) -> Policy:
        """For a task that may write other models than its own."""
        return replace(self.policy, gated=gated_models(task, context))

    def narrowing(self, context: Any) -> Narrowing:
        return narrowing_of(self.workspace, context)

    def models(self, context: Any) -> list[str]:
        """Those of this run, parents first."""
        return list(filter(self.narrowing(context).keeps, self.model_tasks))

    def at_work(self, context: Any) -> set[str]:
        """Those that may have something to load, and the parents that they may fill."""
        working = {*self.models(context)} - {*self.start_result(context).get("idle", ())}
        narrowing, parents = self.narrowing(context), self.workspace.inventory.lineage.parents
        above = (name for name in reach(working, parents) if name in self.model_tasks)
        filled = {name for name in above if not narrowing.keeps(name)} - {*narrowing.excluded}
        return working | filled

    def is_first_try(self, context: Any) -> bool:
        """Whether what other tasks of the run have found, or done, holds for this try."""
        is_first = context["ti"].try_number <= 1 and not compat.is_task_test(context)
        return is_first and not (self.restates and compat.is_backfill(context))

    def tick(self, context: Any) -> Window:
        """From the tick before this run to the run's end. A run that is no tick has no start."""
        start, end = compat.run_times(context)
        if start == end:
            start = self._tick_before(context, end)
        boundary = min(times.to_millis(end), times.now())
        return Window(boundary, min(times.to_millis(start), boundary) if start else None)

    def window(self, context: Any) -> Window:
        tick, recovery = self.tick(context), self.config.airflow.recovery
        if self.config.generation.interval_window == "sqlmesh":
            return Window(tick.end)
        length = 0
        if tick.start:
            # Ticks can be uneven, and the one that was missed is the one before this.
            before = self._tick_before(context, times.to_datetime(tick.start))
            length = max(
                tick.end - tick.start, tick.start - times.to_millis(before) if before else 0
            )
        return replace(tick, bound=Bound(recovery.bound, length, recovery.mode == "bounded_auto"))

    def _tick_before(self, context: Any, tick: datetime) -> datetime | None:
        cadence = self.cadence(context["dag"])
        if isinstance(cadence, list):
            return Ticks(tuple(cadence)).before(tick)
        return tick - cadence if cadence else None

    def cadence(self, dag: Any) -> list[Cron] | timedelta | None:
        """When the DAG ticks, as its timetable shows it, or else as `dag_tick_minutes` says."""
        minutes = self.config.generation.dag_tick_minutes
        return compat.cadence(dag.timetable) or (timedelta(minutes=minutes) if minutes else None)

    def opening(self, kind: type[Opening], models: list[str], task: Any, context: Any) -> Opening:
        """The request that starts a run of these models."""
        graph = self.workspace.graph
        return kind(
            models,
            self.window(context),
            self.policy,
            definitions=self.workspace.definitions,
            projects=frozenset(model.project or "" for model in graph.models.values()),
            knows_variables=not self.config.airflow.task_env_vars,
            fail_on_drift=self.config.generation.on_drift == "fail",
            has_files=not self.config.generation.follows_state,
            reloads=self.restates and is_repeat(task, context),
            all_models=list(self.model_tasks),
        )

    def at_start(self, context: Any) -> Mapping[str, Any]:
        """What the start task found. Empty if it has not run."""
        return stored_by(self.start_task, context)

    def start_result(self, context: Any) -> Mapping[str, Any]:
        """`at_start`, for a task that runs in its turn. A retried or cleared one reads state."""
        if not self.is_first_try(context):
            return {}
        found = self.at_start(context)
        return {} if context["ti"].task_id in found.get("skipped", ()) else found

    def idle(self, context: Any) -> Collection[str]:
        """The models that need not ask SQLMesh."""
        trusts = self.config.generation.skip_if_not_due
        return self.start_result(context).get("idle", ()) if trusts else ()


#: Airflow fails a task that is due again before its last worker has reported back, which can take
#: 25 seconds.
_SHORTEST_PAUSE, _LONGEST_PAUSE = timedelta(seconds=30), timedelta(minutes=1)


def has_waited(context: Any, minutes: float) -> bool:
    now = datetime.now(timezone.utc)
    return now - (compat.first_rescheduled_at(context) or now) >= timedelta(minutes=minutes)


def reschedule(context: Any) -> NoReturn:
    """The task must have been given to `allow_rescheduling`. It loses its XCom."""
    now = datetime.now(timezone.utc)
    pause = (now - (context["dag_run"].start_date or now)) / 10
    raise compat.AirflowRescheduleException(now + min(max(pause, _SHORTEST_PAUSE), _LONGEST_PAUSE))

"""Applies a plan: one at a time, and beside the models' tasks."""

from __future__ import annotations

import re
import sys
from collections.abc import Collection, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from sqlmesh.core.plan import Plan
from sqlmesh.core.snapshot import DeployabilityIndex, Snapshot, SnapshotEvaluator, SnapshotId
from sqlmesh.utils.concurrency import NodeExecutionFailedError
from sqlmesh.utils.errors import ConflictingPlanError, LinterError, PlanError, SQLMeshError

from sqlmesh_dag_generator.common import times
from sqlmesh_dag_generator.common.formatting import unquoted
from sqlmesh_dag_generator.engine.internals.context import using_scheduler
from sqlmesh_dag_generator.engine.intervals.batches import BatchScheduler, Tally
from sqlmesh_dag_generator.engine.intervals.deployment import Deployment
from sqlmesh_dag_generator.engine.intervals.invalidation import Invalidator
from sqlmesh_dag_generator.engine.intervals.planner import LoadPlanner
from sqlmesh_dag_generator.engine.plans.changes import changes_of, new_tables
from sqlmesh_dag_generator.engine.plans.policy import PlanPolicy
from sqlmesh_dag_generator.engine.plans.views import restore_views
from sqlmesh_dag_generator.engine.records import Kind, Records, Row
from sqlmesh_dag_generator.engine.records.marks import TABLE_KINDS, Cause, mark, table_key
from sqlmesh_dag_generator.engine.session.context import Session
from sqlmesh_dag_generator.engine.writes.method import is_idempotent
from sqlmesh_dag_generator.errors import NotDeployed, ProjectError, RunError
from sqlmesh_dag_generator.protocol.requests import Window
from sqlmesh_dag_generator.protocol.results import Spans

_NO_TABLE = re.compile("does not exist|doesn't exist|not found", re.I)


@contextmanager
def only_plan(session: Session) -> Iterator[None]:
    # Reaches the state store first, for its clear error if that cannot be done.
    session.lock_duckdb_files()
    _ = session.state
    with session.locks.hold(f"the plan lock of {session.environment}", "plan", session.environment):
        # Whoever held the lock may have set the state store up.
        if not session.state:
            del session.state
        yield


def only_build(session: Session) -> AbstractContextManager[None]:
    """A preview and a deploy may build the same new table. A rollback need not wait for either."""
    return session.locks.hold("a preview or a deploy", "build", session.environment)


@contextmanager
def explained(session: Session) -> Iterator[None]:
    try:
        yield
    except (PlanError, LinterError) as error:
        fix = ""
        if "destructive" in str(error):
            conf = '{"allow_destructive_models": ["<model>"]}'
            fix = f"To accept the loss, trigger the DAG with {conf}."
        lines = [f"Nothing was deployed. {error}", *session.console.findings, fix]
        raise ProjectError("\n".join(filter(None, lines))) from None


class _PlanScheduler(BatchScheduler):
    policy: PlanPolicy
    #: The models whose batches go to a table that the environment does not read yet.
    new_tables: Collection[str]
    #: Those of them with nothing due. SQLMesh would make no table, and then fail on the view.
    not_due: Collection[SnapshotId]
    is_preview: bool

    def is_deployed(self, snapshot: Snapshot) -> bool:
        return snapshot.name not in self.new_tables

    def before_signals(self, snapshot: Snapshot, intervals: Spans, context: Any) -> Spans:
        # As for a signal that is not ready, SQLMesh makes the table and holds its children back.
        if self.is_preview and self.is_deployed(snapshot):
            return []
        return self.policy.of(snapshot.name, intervals)

    def batch_intervals(self, *args: Any, **kwargs: Any) -> Any:
        merged_intervals, index, *rest = args
        rows: dict[str, list[Row]] = {snapshot.name: [] for snapshot in merged_intervals}
        for row in self._records.read(*TABLE_KINDS, names=rows):
            # A plan does not wait for a parent that is pending, so it clears no mark but its own.
            if row.kind is not Kind.MARK or row.payload["cause"] == Cause.LOAD:
                rows[row.name].append(row)
        wanted = {
            snapshot: times.subtract(spans, self._open(snapshot, index, rows[snapshot.name]))
            for snapshot, spans in merged_intervals.items()
        }
        batches = super().batch_intervals(wanted, index, *rest, **kwargs)
        return {**{self.snapshots[each]: [] for each in self.not_due}, **batches}

    def run_merged_intervals(self, **kwargs: Any) -> Any:
        if selected := kwargs.get("selected_snapshot_ids"):
            kwargs["selected_snapshot_ids"] = {*selected, *self.not_due}
        return super().run_merged_intervals(**kwargs)

    def _open(self, snapshot: Snapshot, index: DeployabilityIndex, rows: list[Row]) -> Spans:
        """Returns what has landed since the plan was made, and must not be written again."""

        def written(each: Snapshot) -> Spans:
            return [*(each.intervals if index.is_deployable(each) else each.dev_intervals)]

        before = written(snapshot)
        ledger = self.open_table(snapshot, index, rows, before)
        if is_idempotent(snapshot):
            return []
        ledger.settle()
        # SQLMesh evaluates its own copy, and asks that whether the table is to be replaced.
        self._state.refresh_snapshot_intervals([own := self.snapshots[snapshot.snapshot_id]])
        return times.subtract(written(own), before)

    def marks_after(self, snapshot: Snapshot, loaded: Spans) -> list[Row]:
        marks = super().marks_after(snapshot, loaded)
        if self.is_preview and not self._tables[snapshot.name].ledger.target.is_deployable:
            return marks
        if snapshot.name in self.policy.provisional and not snapshot.disable_restatement:
            why = "a deploy built it from a new source, ahead of that source's ingest"
            marks.append(mark(snapshot.name, table_key(snapshot), Cause.RESTATE, loaded, why))
        start = self.policy.stale_from.get(snapshot.name, sys.maxsize)
        if stale := times.intersect(loaded, [(start, sys.maxsize)]):
            why = "a deploy built it while its upstream was due again"
            marks.append(mark(snapshot.name, table_key(snapshot), Cause.INPUT, stale, why))
        return marks


def apply(
    session: Session,
    plan: Plan,
    policy: PlanPolicy | None,
    concurrency: int | None,
    tallies: dict[str, Tally],
) -> None:
    """With no policy, it loads nothing. `tallies` tells what was loaded, also after an error."""
    with ExitStack() as locks, session.recorder.run(session.environment, None, None):
        live = _live_tables(plan) if policy else _shared_tables(plan)
        for snapshot in live:
            name = snapshot.name
            locks.enter_context(
                session.locks.hold(unquoted(name), "model", name, snapshot.version or "")
            )
        restore_views(session, plan, all_of_them=not policy)
        invalidator = _invalidator(session, live) if policy else None
        _evaluate(session, plan, policy, concurrency, new_tables(plan), tallies, invalidator)


def apply_preview(
    session: Session,
    plan: Plan,
    policy: PlanPolicy,
    concurrency: int | None,
    tallies: dict[str, Tally],
) -> None:
    """As `apply`, and it loads no deployed table."""
    index, snapshots = plan.deployability_index, plan.snapshots.values()
    apart = {*new_tables(plan), *(s.name for s in snapshots if not index.is_representative(s))}
    with session.recorder.run(plan.context_diff.environment, None, None):
        _evaluate(session, plan, policy, concurrency, apart, tallies, None)


def _evaluate(
    session: Session,
    plan: Plan,
    policy: PlanPolicy | None,
    concurrency: int | None,
    apart: Collection[str],
    tallies: dict[str, Tally],
    invalidator: Invalidator | None,
) -> None:
    context, environment = session.context, plan.context_diff.environment
    idle = new_tables(plan) - {missing.snapshot_id.name for missing in plan.missing_intervals}
    not_due = [
        key
        for key, snapshot in plan.snapshots.items()
        if key.name in idle and plan.is_selected_for_backfill(key.name)
        if snapshot.is_model and not snapshot.is_symbolic
    ]

    def create_scheduler(snapshots: Iterable[Snapshot], evaluator: SnapshotEvaluator) -> Any:
        state: Any = context.state_sync
        records = Records(state.state_sync.engine_adapter, state.state_sync.schema, "")
        scheduler = _PlanScheduler(session, snapshots, evaluator, state, records, invalidator)
        vars(scheduler).update(policy=policy, tallies=tallies, new_tables=apart, not_due=not_due)
        scheduler.environment, scheduler.is_preview = (
            environment,
            environment != session.environment,
        )
        scheduler.max_workers = min(scheduler.max_workers, concurrency or sys.maxsize)
        return scheduler

    try:
        with using_scheduler(context, plan, create_scheduler):
            context.apply(plan)
    except ConflictingPlanError as error:
        raise RunError(f"Another plan came first. {error}") from None
    except SQLMeshError as error:
        session.stop.raise_if_requested()
        causes = [str(error.__cause__)] if isinstance(error, NodeExecutionFailedError) else []
        text = "\n".join([str(error), *causes, *session.console.findings])
        if _NO_TABLE.search(text) and changes_of(plan, policy).deferred:
            text += (
                "\nA source must exist when its readers are deployed, even if it is empty. "
                "If a task of yours creates it, run that task first."
            )
        raise RunError(text) from None


def _shared_tables(plan: Plan) -> list[Snapshot]:
    modified = plan.context_diff.modified_snapshots
    return [new for _, (new, old) in sorted(modified.items()) if new.version == old.version]


def _live_tables(plan: Plan) -> list[Snapshot]:
    """Of the tables that the plan loads, those to which a model's task may be writing."""
    loaded = [plan.snapshots[missing.snapshot_id] for missing in plan.missing_intervals]
    apart = new_tables(plan)
    return sorted((s for s in loaded if s.name not in apart), key=lambda snapshot: snapshot.name)


def live_planner(session: Session) -> LoadPlanner | None:
    """For what is deployed before the plan. None if nothing is."""
    try:
        return LoadPlanner(session, Deployment(session), Window(times.now()))
    except NotDeployed:
        return None


def pending_parents(session: Session, plan: Plan) -> dict[str, int]:
    """Returns the deployed tables that the plan keeps and that are pending, each with the start."""
    kept = {(snapshot.name, snapshot.version) for snapshot in plan.snapshots.values()}
    rows = session.table_records.read(Kind.MARK) if session.state else []
    names = {row.name for row in rows if (row.name, row.holder) in kept}
    if not (live := live_planner(session) if names else None):
        return {}
    deployed = live.deployment.read(name for name in names if name in live.deployment)
    stale = {s.name: live.stale(s) for s in deployed if (s.name, s.version) in kept}
    return {name: spans[0][0] for name, spans in stale.items() if spans}


def _invalidator(session: Session, live: list[Snapshot]) -> Invalidator | None:
    if not (planner := live_planner(session)):
        return None
    # Now, while state still shows their gaps.
    planner.deployment.read(s.name for s in live if s.name in planner.deployment)
    return Invalidator(session, planner)

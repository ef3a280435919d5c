"""Logs and applies a plan: one at a time, and beside the models' tasks."""

from __future__ import annotations

import logging
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from sqlmesh.core.plan import Plan
from sqlmesh.core.snapshot import DeployabilityIndex, Snapshot, SnapshotEvaluator
from sqlmesh.utils.errors import ConflictingPlanError, LinterError, PlanError, SQLMeshError

from sqlmesh_dag_generator.common import times
from sqlmesh_dag_generator.common.formatting import counted, listed, unquoted
from sqlmesh_dag_generator.engine.internals.context import using_scheduler
from sqlmesh_dag_generator.engine.intervals.batches import BatchScheduler, Tally
from sqlmesh_dag_generator.engine.intervals.deployment import Deployment
from sqlmesh_dag_generator.engine.intervals.invalidation import Invalidator
from sqlmesh_dag_generator.engine.intervals.planner import LoadPlanner
from sqlmesh_dag_generator.engine.plans.policy import PlanPolicy
from sqlmesh_dag_generator.engine.records import Kind, Records, Row
from sqlmesh_dag_generator.engine.records.marks import TABLE_KINDS, Cause, mark, table_key
from sqlmesh_dag_generator.engine.session.context import Session
from sqlmesh_dag_generator.engine.writes.method import is_idempotent
from sqlmesh_dag_generator.errors import NotDeployed, ProjectError, RunError
from sqlmesh_dag_generator.protocol.requests import Window
from sqlmesh_dag_generator.protocol.results import Changes, Spans

log = logging.getLogger(__name__)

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

    def before_signals(self, snapshot: Snapshot, intervals: Spans, context: Any) -> Spans:
        # As for a signal that is not ready, SQLMesh makes the table and holds its children back.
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
        return super().batch_intervals(wanted, index, *rest, **kwargs)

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
        if snapshot.name in self.policy.provisional and not snapshot.disable_restatement:
            why = "a deploy built it from a new source, ahead of that source's ingest"
            marks.append(mark(snapshot.name, table_key(snapshot), Cause.RESTATE, loaded, why))
        start = self.policy.stale_from.get(snapshot.name, sys.maxsize)
        if stale := times.intersect(loaded, [(start, sys.maxsize)]):
            why = "a deploy built it while its upstream was due again"
            marks.append(mark(snapshot.name, table_key(snapshot), Cause.INPUT, stale, why))
        return marks


def apply(session: Session, plan: Plan, policy: PlanPolicy) -> dict[str, Spans]:
    """Returns the intervals that were really loaded, by model."""
    context = session.context
    tallies: dict[str, Tally] = defaultdict(Tally)
    with ExitStack() as locks, session.recorder.run(session.environment, None, None):
        live = _live_tables(plan)
        for snapshot in live:
            name = snapshot.name
            locks.enter_context(
                session.locks.hold(unquoted(name), "model", name, snapshot.version or "")
            )
        invalidator = _invalidator(session, live)

        def create_scheduler(snapshots: Iterable[Snapshot], evaluator: SnapshotEvaluator) -> Any:
            state: Any = context.state_sync
            records = Records(state.state_sync.engine_adapter, state.state_sync.schema, "")
            scheduler = _PlanScheduler(session, snapshots, evaluator, state, records, invalidator)
            scheduler.policy, scheduler.tallies = policy, tallies
            return scheduler

        try:
            with using_scheduler(context, plan, create_scheduler):
                context.apply(plan)
        except ConflictingPlanError as error:
            raise RunError(f"Another plan came first. {error}") from None
        except SQLMeshError as error:
            session.stop.raise_if_requested()
            text = "\n".join([str(error), *session.console.findings])
            if _NO_TABLE.search(text) and changes_of(plan, policy).deferred:
                text += (
                    "\nA source must exist when its readers are deployed, even if it is empty. "
                    "If a task of yours creates it, put that task before this one."
                )
            raise RunError(text) from None
    return {name: times.merge(tallies[name].intervals) for name in sorted(tallies)}


def _live_tables(plan: Plan) -> list[Snapshot]:
    """Of the tables that the plan loads, those to which a model's task may be writing."""
    diff = plan.context_diff
    loaded = [plan.snapshots[missing.snapshot_id] for missing in plan.missing_intervals]
    return [
        snapshot
        for snapshot in sorted(loaded, key=lambda snapshot: snapshot.name)
        if snapshot.snapshot_id not in diff.added
        and diff.modified_snapshots.get(snapshot.name, [snapshot])[-1].version == snapshot.version
    ]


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


def changes_of(plan: Plan, policy: PlanPolicy) -> Changes:
    diff = plan.context_diff
    missing = {m.snapshot_id.name: m.intervals for m in plan.missing_intervals}
    allowed = {name: policy.of(name, intervals) for name, intervals in missing.items()}
    return Changes(
        added=sorted(snapshot.name for snapshot in diff.added),
        changed=sorted(diff.modified_snapshots),
        removed=sorted(snapshot.name for snapshot in diff.removed_snapshots),
        backfill={name: times.merge(spans) for name, spans in allowed.items() if spans},
        deferred=[name for name in missing if len(allowed[name]) < len(missing[name])],
    )


def log_plan(plan: Plan, changes: Changes, details: bool) -> None:
    diff = plan.context_diff
    log.info(
        "The plan: %d added, %d changed, %d removed; %s to backfill.",
        *map(len, (changes.added, changes.changed, changes.removed)),
        counted(len(changes.backfill), "model"),
    )
    if changes.deferred:
        log.info(
            "These wait for tasks that come after the plan, so their own tasks load the rest: %s.",
            listed(map(unquoted, changes.deferred)),
        )
    if not details:
        return
    for name in changes.added:
        log.info("  added     %s", unquoted(name))
    for name in changes.changed:
        snapshot = diff.modified_snapshots[name][0]
        category = snapshot.change_category.name if snapshot.change_category else "uncategorized"
        how = category.lower().replace("_", " ") + (
            ", forward-only" if snapshot.is_forward_only else ""
        )
        line = f"  changed   {unquoted(name)} ({how})"
        if text := None if diff.indirectly_modified(name) else diff.text_diff(name):
            for part in (f"::group::{line}", text, "::endgroup::"):
                log.info("%s", part)
        else:
            log.info("%s", line)
    for name in changes.removed:
        log.info("  removed   %s", unquoted(name))
    for name, spans in changes.backfill.items():
        log.info("  backfill  %s: %s", unquoted(name), times.describe(spans))
    for changed, what in (
        (diff.has_requirement_changes, "Python requirements"),
        (diff.has_environment_statements_changes, "before_all or after_all"),
        (
            diff.is_unfinalized_environment,
            "the last plan did not finish, and this one completes it",
        ),
    ):
        if changed:
            log.info("  also      %s", what)

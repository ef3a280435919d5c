"""Runs intervals through SQLMesh's scheduler, and notes what really happened."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

from sqlmesh.core.snapshot import Snapshot, SnapshotEvaluator, SnapshotIdBatch
from sqlmesh.utils.errors import CircuitBreakerError, NodeAuditsErrors

from sqlmesh_dag_generator.common import times
from sqlmesh_dag_generator.common.times import Span
from sqlmesh_dag_generator.engine.internals.scheduler import FilteringScheduler, show_to_signals
from sqlmesh_dag_generator.engine.intervals.deployment import Deployment
from sqlmesh_dag_generator.engine.intervals.invalidation import Invalidator
from sqlmesh_dag_generator.engine.intervals.policy import IntervalPolicy
from sqlmesh_dag_generator.engine.observe.console import explain_failures
from sqlmesh_dag_generator.engine.session.context import Session
from sqlmesh_dag_generator.errors import RunError
from sqlmesh_dag_generator.protocol.results import AuditResult, AuditStatus

Turns = Callable[[], AbstractContextManager[Any]]


@dataclass
class Tally:
    """The batches of one table that were written, audited and recorded."""

    intervals: list[Span] = field(default_factory=list)
    rows: list[int] = field(default_factory=list)
    #: Each audit's name and failing rows, once per batch.
    audits: list[tuple[str, int]] = field(default_factory=list)
    #: The blocking audits that rejected a batch.
    rejected_by: list[str] = field(default_factory=list)

    def audit_summary(self) -> dict[str, AuditResult]:
        totals: dict[str, int] = {}
        for name, rows in self.audits:
            totals[name] = totals.get(name, 0) + rows
        return {
            name: AuditResult(AuditStatus.WARNED if rows else AuditStatus.PASSED, rows)
            for name, rows in totals.items()
        }


class Redeployed(Exception):
    """A plan changed the environment under the task, which must look at state again."""


class TallyingScheduler(FilteringScheduler):
    """Every batch of every task goes through here. `tallies` is by the model's name."""

    def __init__(
        self,
        session: Session,
        snapshots: Iterable[Snapshot],
        evaluator: SnapshotEvaluator,
        state: Any,
    ) -> None:
        context = session.context
        super().__init__(
            snapshots,
            evaluator,
            state,
            default_catalog=context.default_catalog,
            max_workers=session.concurrent_tasks,
            console=session.console,
            notification_target_manager=context.notification_target_manager,
        )
        self.tallies: dict[str, Tally] = defaultdict(Tally)
        #: None before the first deploy, when nothing can have been read.
        self.reloads: Invalidator | None = None

    def evaluate(self, snapshot: Snapshot, start: Any, end: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            results = super().evaluate(snapshot, start, end, *args, **kwargs)
        except NodeAuditsErrors as error:
            self.tallies[snapshot.name].rejected_by += [each.audit_name for each in error.errors]
            if self.reloads:
                self.reloads.after_rejecting(snapshot, (start, end))
            raise
        if self.reloads:
            self.reloads.after_loading(snapshot, (start, end))
        tally = self.tallies[snapshot.name]
        tally.intervals.append((start, end))
        tally.audits += [(r.audit.name, int(r.count or 0)) for r in results if not r.skipped]
        batch = SnapshotIdBatch(snapshot_id=snapshot.snapshot_id, batch_id=kwargs["batch_index"])
        tracked = self.snapshot_evaluator.execution_tracker.get_execution_context(batch)
        if tracked and tracked.stats.total_rows_processed is not None:
            tally.rows.append(tracked.stats.total_rows_processed)
        return results


class _OneModel(TallyingScheduler):
    deployment: Deployment
    turns: Turns
    stoppable: Turns

    def batch_intervals(self, *args: Any, **kwargs: Any) -> Any:
        batches = super().batch_intervals(*args, **kwargs)
        if sum(map(len, batches.values())) < 2:
            # On this thread, which has its connections open.
            self.max_workers = 1
        return batches

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        with self.stoppable(), self.turns():
            return super().evaluate(*args, **kwargs)

    def before_signals(self, snapshot: Snapshot, intervals: list[Span], context: Any) -> list[Span]:
        # Signals see what they would in `sqlmesh run`: every model, and the parents' new data,
        # which the built-in freshness signal waits for and which other tasks loaded.
        fresh = [
            span
            for parent in (self.snapshots[parent] for parent in snapshot.parents)
            if not parent.is_external
            and (parent.last_altered_ts or 0) > (snapshot.last_altered_ts or 0)
            for span in parent.intervals[-1:]
        ]
        show_to_signals(context, self.deployment, fresh)
        return intervals


def run_batches(
    session: Session,
    allowance: IntervalPolicy,
    snapshot: Snapshot,
    intervals: list[Span],
    tally: Tally,
    turns: Turns,
) -> None:
    deployment = allowance.deployment
    family = [snapshot, *deployment.read(deployment.parents(snapshot.name))]
    scheduler = _OneModel(session, family, session.evaluator, session.state)
    scheduler.deployment, scheduler.reloads = deployment, Invalidator(session, allowance)
    scheduler.tallies[snapshot.name], scheduler.turns = tally, turns
    scheduler.stoppable = session.stop.inherited()
    # A console follows one piece of work at a time.
    scheduler.console = session.new_console()
    try:
        # `Scheduler.run` would only return FAILURE, and throw the exceptions away. The
        # execution time is left to the clock: a past one corrupts SCD type 2 history.
        errors, _ = scheduler.run_merged_intervals(
            merged_intervals={snapshot: times.merge(intervals)},
            deployability_index=deployment.deployability,
            environment_naming_info=deployment.environment.naming_info,
            circuit_breaker=lambda: session.stop.requested or deployment.superseded(),
            selected_models=set(filter(None, [snapshot.node.dbt_unique_id])),
        )
    except CircuitBreakerError:
        session.stop.raise_if_requested()
        raise Redeployed from None
    if errors:
        session.stop.raise_if_requested()
        raise RunError(explain_failures(errors))
    if deployment.superseded():
        raise Redeployed

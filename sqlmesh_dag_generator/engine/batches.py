"""Runs one model's intervals through SQLMesh's scheduler, and notes what really happened."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from sqlmesh.core.scheduler import Scheduler
from sqlmesh.core.snapshot import Snapshot, SnapshotIdBatch
from sqlmesh.utils.errors import CircuitBreakerError

from sqlmesh_dag_generator import times
from sqlmesh_dag_generator.engine.console import explain_failures
from sqlmesh_dag_generator.engine.deployment import Deployment
from sqlmesh_dag_generator.engine.session import Session
from sqlmesh_dag_generator.errors import RunError
from sqlmesh_dag_generator.times import Span


@dataclass
class Tally:
    """The batches of one table that were written, audited and recorded."""

    intervals: list[Span] = field(default_factory=list)
    rows: list[int] = field(default_factory=list)
    #: Each audit's name and failing rows, once per batch.
    audits: list[tuple[str, int]] = field(default_factory=list)

    def audit_summary(self) -> dict[str, dict[str, Any]]:
        totals: dict[str, int] = {}
        for name, rows in self.audits:
            totals[name] = totals.get(name, 0) + rows
        return {
            name: {"status": "warned" if rows else "passed", "failing_rows": rows}
            for name, rows in totals.items()
        }


class Redeployed(Exception):
    """A plan changed the environment under the task, which must look at state again."""


class _OneModel(Scheduler):
    deployment: Deployment
    tally: Tally

    def evaluate(self, snapshot: Snapshot, start: Any, end: Any, *args: Any, **kwargs: Any) -> Any:
        results = super().evaluate(snapshot, start, end, *args, **kwargs)
        self.tally.intervals.append((start, end))
        self.tally.audits += [(r.audit.name, int(r.count or 0)) for r in results if not r.skipped]
        batch = SnapshotIdBatch(snapshot_id=snapshot.snapshot_id, batch_id=kwargs["batch_index"])
        tracked = self.snapshot_evaluator.execution_tracker.get_execution_context(batch)
        if tracked and tracked.stats.total_rows_processed is not None:
            self.tally.rows.append(tracked.stats.total_rows_processed)
        return results

    def _check_ready_intervals(
        self, snapshot: Snapshot, intervals: Any, context: Any, *args: Any, **kwargs: Any
    ) -> Any:
        # Signals see what they would in `sqlmesh run`: every model, and the parents' new data,
        # which the built-in freshness signal waits for and which other tasks loaded.
        context.snapshots = self.deployment
        context._parent_intervals = [
            span
            for parent in (self.snapshots[parent] for parent in snapshot.parents)
            if not parent.is_external
            and (parent.last_altered_ts or 0) > (snapshot.last_altered_ts or 0)
            for span in parent.intervals[-1:]
        ]
        return super()._check_ready_intervals(snapshot, intervals, context, *args, **kwargs)


def run_batches(
    session: Session,
    deployment: Deployment,
    snapshot: Snapshot,
    intervals: list[Span],
    tally: Tally,
) -> None:
    context = session.context
    scheduler = _OneModel(
        [snapshot, *deployment.read(deployment.parents(snapshot.name))],
        session.evaluator,
        session.state,
        default_catalog=context.default_catalog,
        max_workers=context.concurrent_tasks,
        console=session.console,
        notification_target_manager=context.notification_target_manager,
    )
    scheduler.deployment, scheduler.tally = deployment, tally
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

"""Runs intervals through SQLMesh's scheduler, and notes what really happened."""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

from sqlmesh.core.snapshot import Snapshot, SnapshotEvaluator, SnapshotIdBatch
from sqlmesh.utils.errors import CircuitBreakerError, NodeAuditsErrors

from sqlmesh_dag_generator.common import times
from sqlmesh_dag_generator.common.times import Span
from sqlmesh_dag_generator.engine.internals.scheduler import (
    FilteringScheduler,
    WithoutRecording,
    show_to_signals,
)
from sqlmesh_dag_generator.engine.intervals.invalidation import Invalidator
from sqlmesh_dag_generator.engine.intervals.planner import LoadPlanner
from sqlmesh_dag_generator.engine.observe.console import explain_failures
from sqlmesh_dag_generator.engine.records.announcements import load_rows
from sqlmesh_dag_generator.engine.records.execution_time import ExecutionTime
from sqlmesh_dag_generator.engine.session.context import Session
from sqlmesh_dag_generator.errors import RunError
from sqlmesh_dag_generator.protocol.results import AuditResult, AuditStatus

#: Waits for one of the slots that limit how many batches run at once.
Slot = Callable[[], AbstractContextManager[Any]]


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
    """A plan changed the environment under the task, which must read state again."""


class BatchScheduler(FilteringScheduler):
    """Every batch of every task and plan goes through here. `tallies` is by the model's name."""

    def __init__(
        self,
        session: Session,
        snapshots: Iterable[Snapshot],
        evaluator: SnapshotEvaluator,
        state: Any,
        invalidator: Invalidator | None,
    ) -> None:
        """There is no `invalidator` before the first deploy, when nothing can have been read."""
        context = session.context
        without_recording: Any = WithoutRecording(state)
        super().__init__(
            snapshots,
            evaluator,
            without_recording,
            default_catalog=context.default_catalog,
            max_workers=session.concurrent_tasks,
            console=session.console,
            notification_target_manager=context.notification_target_manager,
        )
        self.tallies: dict[str, Tally] = defaultdict(Tally)
        self._session, self._state, self._invalidator = session, state, invalidator
        self._recording = threading.Lock()

    def before_recording(self, snapshot: Snapshot, batch: Span, timestamp: int) -> None:
        """Called for a batch that has been written and has passed its audits."""

    def evaluate(self, snapshot: Snapshot, start: Any, end: Any, *args: Any, **kwargs: Any) -> Any:
        tally, batch = self.tallies[snapshot.name], (start, end)
        try:
            results = super().evaluate(snapshot, start, end, *args, **kwargs)
        except NodeAuditsErrors as error:
            tally.rejected_by += [each.audit_name for each in error.errors]
            if self._invalidator:
                self._invalidator.after_rejecting(snapshot, batch)
            raise
        is_dev = not kwargs["deployability_index"].is_deployable(snapshot)
        with self._recording:
            self.before_recording(snapshot, batch, now := times.now())
            self._state.add_interval(snapshot, start, end, is_dev=is_dev, last_altered_ts=now)
        if self._invalidator:
            self._invalidator.after_loading(snapshot, batch)

        tally.intervals.append(batch)
        tally.audits += [(r.audit.name, int(r.count or 0)) for r in results if not r.skipped]
        key = SnapshotIdBatch(snapshot_id=snapshot.snapshot_id, batch_id=kwargs["batch_index"])
        tracked = self.snapshot_evaluator.execution_tracker.get_execution_context(key)
        if tracked and tracked.stats.total_rows_processed is not None:
            tally.rows.append(tracked.stats.total_rows_processed)
        return results


class ModelScheduler(BatchScheduler):
    """Loads one deployed model. Its loads are announced on `channels`."""

    def __init__(
        self,
        session: Session,
        planner: LoadPlanner,
        snapshot: Snapshot,
        slot: Slot,
        execution_time: ExecutionTime,
        channels: Iterable[str],
    ) -> None:
        deployment = planner.deployment
        family = [snapshot, *deployment.read(deployment.parents(snapshot.name))]
        invalidator = Invalidator(session, planner)
        super().__init__(session, family, session.evaluator, session.state, invalidator)
        # A console follows one piece of work at a time.
        self.console = session.new_console()
        self._deployment, self._snapshot, self._slot = deployment, snapshot, slot
        self._execution_time, self._channels = execution_time, channels
        self._stoppable = session.stop.inherited()

    def load(self, intervals: list[Span], tally: Tally) -> None:
        snapshot, deployment, stop = self._snapshot, self._deployment, self._session.stop
        self.tallies[snapshot.name] = tally
        try:
            # `Scheduler.run` would only return FAILURE, and throw the exceptions away.
            errors, _ = self.run_merged_intervals(
                merged_intervals={snapshot: times.merge(intervals)},
                deployability_index=deployment.deployability,
                environment_naming_info=deployment.environment.naming_info,
                execution_time=self._execution_time.value,
                circuit_breaker=lambda: stop.requested or deployment.superseded(),
                selected_models=set(filter(None, [snapshot.node.dbt_unique_id])),
            )
        except CircuitBreakerError:
            stop.raise_if_requested()
            raise Redeployed from None
        if errors:
            stop.raise_if_requested()
            raise RunError(explain_failures(errors))
        if deployment.superseded():
            raise Redeployed

    def batch_intervals(self, *args: Any, **kwargs: Any) -> Any:
        batches = super().batch_intervals(*args, **kwargs)
        if sum(map(len, batches.values())) < 2:
            # The batch then runs on this thread, which has its connections open.
            self.max_workers = 1
        return batches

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
        show_to_signals(context, self._deployment, fresh)
        return intervals

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        with self._stoppable(), self._slot():
            return super().evaluate(*args, **kwargs)

    def before_recording(self, snapshot: Snapshot, batch: Span, timestamp: int) -> None:
        self._execution_time.note(timestamp)
        self._session.records.add(load_rows(snapshot, [batch], self._channels))

"""Runs intervals through SQLMesh's scheduler, and notes what really happened."""

from __future__ import annotations

import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from sqlmesh.core.snapshot import DeployabilityIndex, Snapshot, SnapshotEvaluator, SnapshotIdBatch
from sqlmesh.utils.errors import CircuitBreakerError

from sqlmesh_dag_generator.common import times
from sqlmesh_dag_generator.common.times import Span
from sqlmesh_dag_generator.engine.internals.scheduler import FilteringScheduler, show_to_signals
from sqlmesh_dag_generator.engine.internals.strategy import SteeredScheduler, SteeredState
from sqlmesh_dag_generator.engine.intervals.invalidation import Invalidator
from sqlmesh_dag_generator.engine.intervals.planner import LoadPlanner, has_blocking_audits
from sqlmesh_dag_generator.engine.intervals.unchanged import Build
from sqlmesh_dag_generator.engine.kinds import is_append, is_rebuilt_whole
from sqlmesh_dag_generator.engine.observe.console import explain_failures
from sqlmesh_dag_generator.engine.queries import filters_on_window
from sqlmesh_dag_generator.engine.records import Records, Row
from sqlmesh_dag_generator.engine.records.announcements import load_rows
from sqlmesh_dag_generator.engine.records.execution_time import ExecutionTime
from sqlmesh_dag_generator.engine.records.marks import Cause, add_marks, marked
from sqlmesh_dag_generator.engine.session.context import Session
from sqlmesh_dag_generator.engine.writes.batch import Batch, Rejected, Reloading
from sqlmesh_dag_generator.engine.writes.ledger import Ledger
from sqlmesh_dag_generator.engine.writes.method import Method, Shape, shape_of
from sqlmesh_dag_generator.engine.writes.tables import Target
from sqlmesh_dag_generator.errors import RunError
from sqlmesh_dag_generator.protocol.messages import Attempt, RowsKept
from sqlmesh_dag_generator.protocol.results import AuditResult, AuditStatus, Reason

#: Waits for one of the slots that limit how many batches run at once.
Slot = Callable[[], AbstractContextManager[Any]]


@dataclass
class Tally:
    """The batches of one table that were written, audited and recorded."""

    intervals: list[Span] = field(default_factory=list)
    rows: list[int] = field(default_factory=list)
    bytes: list[int] = field(default_factory=list)
    seconds: float = 0
    #: Each audit's name and failing rows, once per batch.
    audits: list[tuple[str, int]] = field(default_factory=list)
    #: The blocking audits that rejected a batch, each with its failing rows.
    rejected_by: Counter[str] = field(default_factory=Counter)
    rejected_table: str | None = None
    #: Its time was recorded with no rebuild.
    is_unchanged: bool = False
    #: The batches that wrote no row, and the reloaded intervals that kept theirs for that reason.
    empty: list[Span] = field(default_factory=list)
    kept: list[Span] = field(default_factory=list)

    def audit_summary(self) -> dict[str, AuditResult]:
        totals: dict[str, int] = {}
        for name, rows in self.audits:
            totals[name] = totals.get(name, 0) + rows
        return {
            name: AuditResult(AuditStatus.WARNED if rows else AuditStatus.PASSED, rows)
            for name, rows in totals.items()
        }

    def attempt(self, cause: str | None, seconds: float) -> Attempt:
        failing = Counter({n: audit.failing_rows for n, audit in self.audit_summary().items()})
        failing.update(self.rejected_by)
        return Attempt(
            rows=sum(self.rows) if self.rows else None,
            bytes=sum(self.bytes) if self.bytes else None,
            duration_ms=round(seconds * 1000) if self.intervals and not self.is_unchanged else None,
            loaded=times.merge(self.intervals),
            cause=cause,
            failing_rows=dict(failing),
            audits=list(self.rejected_by),
            rejected_table=self.rejected_table,
        )


class Redeployed(Exception):
    """A plan changed the environment under the task, which must read state again."""


@dataclass
class _Table:
    """What the batches of one table share."""

    ledger: Ledger
    #: The time that it had before the first of them.
    written: list[Span]
    #: Earlier time that the one batch of a table which is rebuilt whole also stands for.
    implied: list[Span] = field(default_factory=list)
    #: For batches that must not run side by side.
    turn: threading.Lock = field(default_factory=threading.Lock)


class BatchScheduler(SteeredScheduler, FilteringScheduler):
    """Every batch of every task and plan goes through here. `tallies` is by the model's name."""

    def __init__(
        self,
        session: Session,
        snapshots: Iterable[Snapshot],
        evaluator: SnapshotEvaluator,
        state: Any,
        records: Records,
        invalidator: Invalidator | None,
    ) -> None:
        """`records` shares its connection with `state`. A first deploy has no `invalidator`."""
        context = session.context
        steered: Any = SteeredState(state)
        super().__init__(
            snapshots,
            evaluator,
            steered,
            default_catalog=context.default_catalog,
            max_workers=session.concurrent_tasks,
            console=session.console,
            notification_target_manager=context.notification_target_manager,
        )
        self.tallies: dict[str, Tally] = defaultdict(Tally)
        self._session, self._state, self._records = session, state, records
        self._invalidator, self.environment = invalidator, session.environment
        self._tables: dict[str, _Table] = {}

    def open_table(
        self, snapshot: Snapshot, index: DeployabilityIndex, rows: list[Row], written: list[Span]
    ) -> Ledger:
        """Called for each model before its batches. `rows` are ours about its tables."""
        adapter = self.snapshot_evaluator.get_adapter(snapshot.model_gateway)
        target = Target(snapshot, index.is_deployable(snapshot), adapter)
        companion = partial(self._companion, snapshot)
        ledger = Ledger(self._records, self._state, target, self.environment, rows, companion)
        self._tables[snapshot.name] = _Table(ledger, written)
        return ledger

    def marks_after(self, snapshot: Snapshot, loaded: list[Span]) -> list[Row]:
        return self._invalidator.marks_after(snapshot, loaded) if self._invalidator else []

    def is_deployed(self, snapshot: Snapshot) -> bool:
        """Whether the environment's readers see the table that is written."""
        return True

    def with_record(self, snapshot: Snapshot, loaded: list[Span], timestamp: int) -> None:
        """Called in the transaction that records a batch."""

    def reloading(self, batch: Span) -> Reloading:
        return Reloading()

    def _companion(self, snapshot: Snapshot, loaded: list[Span]) -> Callable[[int], None]:
        marks = self.marks_after(snapshot, loaded)

        def write(timestamp: int) -> None:
            add_marks(self._records, marks)
            self.with_record(snapshot, loaded, timestamp)

        return write

    def batch_intervals(self, *args: Any, **kwargs: Any) -> Any:
        batches = super().batch_intervals(*args, **kwargs)
        for snapshot, own in batches.items():
            table = self._tables[snapshot.name]
            if len(own) > 1 and is_rebuilt_whole(snapshot):
                # An earlier batch would take the table back in time, for a while or for good.
                table.implied, batches[snapshot] = own[:-1], own[-1:]
            elif len(own) > 1 and _is_marked_ahead(snapshot):
                # Once a later batch is recorded, nothing else shows that a lookback is owed.
                table.ledger.mark(times.intersect(own, table.written))
        return batches

    def evaluate(self, snapshot: Snapshot, start: Any, end: Any, *args: Any, **kwargs: Any) -> Any:
        tally, table = self.tallies[snapshot.name], self._tables[snapshot.name]
        spans = [*table.implied, (start, end)]
        has = snapshot.intervals if table.ledger.target.is_deployable else snapshot.dev_intervals
        key = SnapshotIdBatch(snapshot_id=snapshot.snapshot_id, batch_id=kwargs["batch_index"])

        began, scanned = time.monotonic(), list[int]()

        def count_rows() -> int | None:
            tracked = self.snapshot_evaluator.execution_tracker.get_execution_context(key)
            if tracked and tracked.stats.total_bytes_processed is not None:
                scanned.append(tracked.stats.total_bytes_processed)
            return tracked.stats.total_rows_processed if tracked else None

        batch = Batch(
            table.ledger,
            spans,
            table.written,
            self._transactional_dialect(snapshot),
            exists=bool(kwargs["target_table_exists"]),
            is_first_insert=not has and kwargs["batch_index"] == 0,
            reloading=self.reloading((start, end)),
            count_rows=count_rows,
            is_deployed=self.is_deployed(snapshot),
            stop=self._session.stop,
        )
        if _is_marked_ahead(snapshot):
            table.ledger.mark(spans)
        elif batch.method is Method.DIRECT and (
            has_blocking_audits(snapshot)
            or (table.ledger.lists_statements and snapshot.is_materialized)
        ):
            # This tells other tasks that the table may hold rejected rows, or still be written.
            table.ledger.mark(times.subtract(spans, table.written))
        try:
            with table.turn if _needs_turns(snapshot) else nullcontext():
                results = batch.run(
                    partial(super().evaluate, snapshot, start, end, *args, **kwargs)
                )
        except Rejected as error:
            tally.rejected_by.update({each.audit_name: int(each.count) for each in error.errors})
            if error.table:
                tally.rejected_table = error.table
                self._session.recorder.send(RowsKept(snapshot.name, f"SELECT * FROM {error.table}"))
            raise

        tally.intervals += spans
        tally.bytes += scanned
        tally.seconds += time.monotonic() - began
        tally.audits += [(r.audit.name, int(r.count or 0)) for r in results if not r.skipped]
        tally.rows += [] if batch.rows is None else [batch.rows]
        tally.empty += spans if batch.is_empty else []
        tally.kept += batch.write.guard.kept if batch.write.guard else []
        return results

    def _transactional_dialect(self, snapshot: Snapshot) -> str | None:
        adapter = self.snapshot_evaluator.get_adapter(snapshot.model_gateway)
        gateway = snapshot.model_gateway or self._session.context.selected_gateway
        commits_each = getattr(self._session.gateways.get(gateway), "autocommit", False)
        return None if commits_each else adapter.DIALECT


def _needs_turns(snapshot: Snapshot) -> bool:
    """An audit of the user's may read the whole table, and sees no other open transaction."""
    return shape_of(snapshot) is not Shape.NONE and bool(snapshot.model.audit_definitions)


def _is_marked_ahead(snapshot: Snapshot) -> bool:
    """A model that loads in order needs no mark, since it never leaves a gap behind."""
    return shape_of(snapshot) is not Shape.NONE and not snapshot.depends_on_past


class ModelScheduler(BatchScheduler):
    """Loads one deployed model. Its loads are announced on `channels`.

    `ingest_tick` is as in the request `Load`.
    """

    def __init__(
        self,
        session: Session,
        planner: LoadPlanner,
        snapshot: Snapshot,
        slot: Slot,
        execution_time: ExecutionTime,
        channels: Iterable[str],
        ingest_tick: Span | None,
        build: Build | None,
    ) -> None:
        deployment = planner.deployment
        family = [snapshot, *deployment.read(deployment.parents(snapshot.name))]
        invalidator = Invalidator(session, planner)
        state, records = session.state, session.table_records
        super().__init__(session, family, session.evaluator, state, records, invalidator)
        # A console follows one piece of work at a time.
        self.console = session.new_console()
        self._deployment, self._snapshot, self._slot = deployment, snapshot, slot
        self.execution_time, self._channels = execution_time, channels
        self._build = build
        #: When this thread's batch began.
        self._batch = threading.local()
        self._stoppable = session.stop.inherited()
        self._calendar, self._ingest_tick = planner.calendar, ingest_tick
        self._must_reach = planner.calendar.must_reach(snapshot)
        #: The time that this load writes again although nobody has asked for that.
        self._automatic: list[Span] = []
        self._replay: list[Span] = []
        self._replays_each_tick = False
        table, is_deployable = deployment.table(snapshot), deployment.deployability.is_deployable
        written = table.written if is_deployable(snapshot) else table.dev_written
        self.ledger = self.open_table(snapshot, deployment.deployability, table.rows, written)

    def load(self, intervals: list[Span], tally: Tally, replays_each_tick: bool) -> None:
        self._replays_each_tick = replays_each_tick
        snapshot, deployment, stop = self._snapshot, self._deployment, self._session.stop
        self.tallies[snapshot.name] = tally
        written, restated = (
            self._calendar.written(snapshot),
            marked(deployment.marks(snapshot), Cause.RESTATE),
        )
        is_rebuilt = bool(restated) and snapshot.depends_on_past
        if times.intersect(self._calendar.changed(snapshot), intervals) and not is_rebuilt:
            self._automatic = times.subtract(times.intersect(intervals, written), restated)
            # With none, SQLMesh would take this for a first insert, and replace the whole table.
            snapshot.intervals = snapshot.intervals or written
        try:
            # `Scheduler.run` would only return FAILURE, and throw the exceptions away.
            errors, _ = self.run_merged_intervals(
                merged_intervals={snapshot: times.merge(intervals)},
                deployability_index=deployment.deployability,
                environment_naming_info=deployment.environment.naming_info,
                execution_time=self.execution_time.value,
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
        own, last = batches[self._snapshot], self._must_reach
        if own and last and own[-1][1] < last[1]:
            # A signal holds the rest back.
            own.clear()
        snapshot = self._snapshot
        if self._ingest_tick and is_append(snapshot) and filters_on_window(snapshot):
            # A tick for which it writes nothing can then be loaded once its ingest has run.
            by_tick = partial(self._calendar.by_tick, snapshot, tick=self._ingest_tick)
            own[:] = [part for batch in own for part in by_tick(batch)]
        elif self._automatic and snapshot.is_incremental_by_unique_key:
            replay = [batch for batch in own if batch[0] < self._automatic[-1][1]]
            steps = self._each_tick(replay) if self._replays_each_tick else replay
            if len(steps) > 1:
                self._replay, own[: len(replay)] = steps, [(replay[0][0], replay[-1][1])]
        if len(own) < 2:
            # The batch then runs on this thread, which has its connections open.
            self.max_workers = 1
        return batches

    def _each_tick(self, batches: list[Span]) -> list[Span]:
        calendar, window = self._calendar, self._calendar.window
        since = window.since if window.since and window.since < window.end else None
        tick = self._ingest_tick or ((since, window.end) if since else (0, times.DAY))
        return [s for batch in batches for s in calendar.by_tick(self._snapshot, batch, tick, None)]

    def reloading(self, batch: Span) -> Reloading:
        if self._build:
            return Reloading(is_needless=self._build.is_needless)
        if self._replay and batch[0] == self._replay[0][0]:
            return Reloading(steps=self._replay, is_replay=True)
        again = times.intersect([batch], self._automatic)
        if not self._snapshot.is_incremental_by_time_range:
            return Reloading(is_replay=bool(again) and self._snapshot.is_incremental_by_unique_key)
        return Reloading(guarded=list(self._calendar.each_interval(self._snapshot, again)))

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
            name, build = self._snapshot.name, self._build
            if build and not (build.is_needless and kwargs["target_table_exists"]):
                build.begin_rebuild()
            if build and build.is_needless:
                self.tallies[name].is_unchanged = True
                self._session.recorder.skips(name, Reason.UNCHANGED.value)
            else:
                self._batch.began = time.monotonic()
            return super().evaluate(*args, **kwargs)

    def marks_after(self, snapshot: Snapshot, loaded: list[Span]) -> list[Row]:
        # This is the one call between the commit and the transaction of the record.
        if self._build:
            self._build.confirm()
        return super().marks_after(snapshot, loaded)

    def with_record(self, snapshot: Snapshot, loaded: list[Span], timestamp: int) -> None:
        # A write that an earlier try has left is recorded with no batch.
        if began := vars(self._batch).pop("began", None):
            length = 0 if is_rebuilt_whole(snapshot) else loaded[-1][1] - loaded[0][0]
            intervals = round(length / snapshot.node.interval_unit.milliseconds)
            self.execution_time.add_batch(intervals, time.monotonic() - began)
        self.execution_time.note(timestamp)
        if self._build:
            self._build.note(timestamp)
        if not self.tallies[snapshot.name].is_unchanged:
            self._session.records.add(load_rows(snapshot, loaded, self._channels))

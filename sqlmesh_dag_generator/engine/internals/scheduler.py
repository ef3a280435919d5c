"""The private parts of SQLMesh's scheduler and snapshot evaluator."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from sqlmesh.core.context import ExecutionContext
from sqlmesh.core.engine_adapter.base import EngineAdapter
from sqlmesh.core.scheduler import Scheduler
from sqlmesh.core.snapshot import DeployabilityIndex, Snapshot, SnapshotEvaluator

from sqlmesh_dag_generator.common.times import Span
from sqlmesh_dag_generator.engine.internals import relies_on

relies_on(Scheduler, "_check_ready_intervals")
relies_on(ExecutionContext, "_parent_intervals snapshots")
relies_on(SnapshotEvaluator, "get_snapshots_to_create ddl_concurrent_tasks")
relies_on(EngineAdapter, "_data_object_cache")


class FilteringScheduler(Scheduler):
    """Lets a subclass choose the intervals that a model's signals are asked about."""

    def before_signals(self, snapshot: Snapshot, intervals: list[Span], context: Any) -> list[Span]:
        return intervals

    def _check_ready_intervals(
        self, snapshot: Snapshot, intervals: Any, context: Any, *args: Any, **kwargs: Any
    ) -> Any:
        chosen = self.before_signals(snapshot, intervals, context)
        return chosen and super()._check_ready_intervals(snapshot, chosen, context, *args, **kwargs)


def show_to_signals(context: Any, snapshots: Any, parent_intervals: list[Span]) -> None:
    context.snapshots, context._parent_intervals = snapshots, parent_intervals


def cache_existing_tables(
    evaluator: SnapshotEvaluator, snapshots: list[Snapshot], index: DeployabilityIndex
) -> None:
    """Looks all tables up at once, as `sqlmesh run` does, which saves each model that query."""
    # Otherwise SQLMesh would start a thread, and connect, for each lookup.
    evaluator.ddl_concurrent_tasks = 1
    look_up: Callable[..., list[Snapshot]] = evaluator.get_snapshots_to_create
    existing = set()
    # If a gateway does not answer, its own models will report that.
    with suppress(Exception):
        missing = {snapshot.snapshot_id for snapshot in look_up(snapshots, index)}
        existing = {snapshot.snapshot_id for snapshot in snapshots} - missing
    # A table is known to be missing only under its model's lock.
    for adapter in evaluator.adapters.values():
        adapter._data_object_cache.clear()

    def to_create(targets: list[Snapshot], given: DeployabilityIndex) -> list[Snapshot]:
        known = existing if given is index else set()
        return look_up([target for target in targets if target.snapshot_id not in known], given)

    vars(evaluator)["get_snapshots_to_create"] = to_create

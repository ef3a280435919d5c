"""What a plan may load. It comes before all other tasks of its run, and can wait for none."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping
from graphlib import TopologicalSorter

from sqlmesh.core.plan import Plan
from sqlmesh.core.snapshot import Snapshot
from sqlmesh.utils.date import to_timestamp

from sqlmesh_dag_generator.common import times
from sqlmesh_dag_generator.common.times import Span
from sqlmesh_dag_generator.engine.intervals.planner import (
    LoadPlanner,
    awaited_ancestors,
    has_blocking_audits,
    unless_ended,
)
from sqlmesh_dag_generator.engine.kinds import follows_input, is_rebuilt_whole, must_wait_for_input
from sqlmesh_dag_generator.graph.model import inverted, reach


class PlanPolicy:
    """Behind a gate, a plan loads only what keeps a changed model as full as it was in prod.

    What it does not load is left to each model's own task, whatever the recovery bound.
    """

    def __init__(
        self,
        plan: Plan,
        gated: Iterable[str],
        fed: Iterable[str],
        live: LoadPlanner | None,
        strict: bool,
        pending: Mapping[str, int],
    ) -> None:
        """With `live`, which knows what is deployed, no model is built over rejected rows.

        `fed` has the models whose input may be incomplete, although no task stands in the way.
        `pending` has the deployed tables that are due to load time again, and from when.
        """
        diff = plan.context_diff
        new = {snapshot.name: snapshot for snapshot in plan.snapshots.values()}
        old = {
            name: snapshot
            for name, snapshot in new.items()
            if snapshot.snapshot_id not in diff.added
        }
        old.update({name: before for name, (_, before) in diff.modified_snapshots.items()})
        reads = {name: snapshot.node.depends_on for name, snapshot in new.items()}
        children = inverted(reads)
        self._ends = _ends(plan, children)
        #: From when each model's input is about to change. It loads that time again afterwards.
        self.stale_from: dict[str, int] = {}
        #: The changed models that could not do so and would lose time, each with the parent.
        self.on_pending_time: dict[str, str] = {}
        loaded = {missing.snapshot_id.name for missing in plan.missing_intervals}
        for parent, start in pending.items():
            for name in (reach([parent], children) - {parent}) & loaded:
                if follows_input(new[name]):
                    self.stale_from[name] = min(start, self.stale_from.get(name, start))
                    continue
                self._ends[name] = min(start, self._ends.get(name, start))
                if name in old and _end_of(old[name]) > max(start, _end_of(new[name])):
                    self.on_pending_time[name] = parent
        for name in (reach(fed, children) & loaded) - old.keys():
            if must_wait_for_input(new[name]):
                self._ends[name] = 0
        _stop_at_parents(plan, self._ends, strict)
        #: The changed models that would be rebuilt over rejected rows, each with their holder.
        self.on_rejected_rows: dict[str, str] = {}
        for reader, parent in _over_rejected_rows(plan, children, live).items() if live else ():
            if reader in old and old[reader].intervals:
                self.on_rejected_rows[reader] = parent
            else:
                self._ends[reader] = 0
        # A seed's rows come from the project, and only a plan can load them.
        self._behind = {n for n in reach(gated, children) & new.keys() if not new[n].is_seed}
        self._had = {
            name: spans[-1][1]
            for name in self._behind & old.keys()
            if (spans := old[name].intervals or old[name].dev_intervals)
        }
        self._through: dict[str, int] = {}
        #: The sources that a rebuilt model did not read before, each with a model that reads it.
        #: They may still be incomplete, so what the plan builds from them is loaded again.
        self.new_sources: dict[str, str] = {}
        read_before = {name: snapshot.node.depends_on for name, snapshot in old.items() if gated}
        for name, had in self._had.items():
            if new[name].version == old[name].version and new[name].intervals:
                continue
            known = reach([name], read_before)
            for above in reach([name], reads) & self._behind:
                limit = min(had, self._had.get(above, sys.maxsize))
                self._through[above] = max(self._through.get(above, 0), limit)
                for table in reads[above] - known:
                    if table not in new or new[table].is_external:
                        self.new_sources[table] = above
        self.provisional = reach(self.new_sources.values(), children) & self._through.keys()

    def of(self, name: str, intervals: list[Span]) -> list[Span]:
        end = self._ends.get(name, sys.maxsize)
        intervals = [interval for interval in intervals if interval[1] <= end]
        if name not in self._behind:
            return intervals
        through = self._through.get(name, 0)
        if name in self._had:
            return [interval for interval in intervals if interval[1] <= through]
        # A new parent of a changed model, whose intervals may be the longer ones.
        return [interval for interval in intervals if interval[0] < through]


def _end_of(snapshot: Snapshot) -> int:
    return snapshot.intervals[-1][1] if snapshot.intervals else 0


def _ends(plan: Plan, children: dict[str, list[str]]) -> dict[str, int]:
    """Where each model must stop, so as not to record time that its parents still lack.

    A plan ends where prod's data ends. SQLMesh rounds that up to a whole interval, and takes a
    new model that far even if a parent is behind the rest of prod.
    """
    if plan.restatements or not plan.provided_end:
        return {}
    had = {name: to_timestamp(end) for name, end in (plan.end_override_per_model or {}).items()}
    now, snapshots = times.now(), plan.snapshots.values()
    ends = {
        snapshot.name: had.get(snapshot.name, to_timestamp(plan.provided_end))
        for snapshot in snapshots
        if not (snapshot.is_seed or (snapshot.name in had and is_rebuilt_whole(snapshot)))
    }
    added = {snapshot.name for snapshot in snapshots if snapshot.name not in had}
    for snapshot in snapshots if added else ():
        end = had.get(snapshot.name, now)
        if end < now and not snapshot.is_seed and snapshot.missing_intervals(end, now):
            for name in reach([snapshot.name], children) & added & ends.keys():
                ends[name] = min(ends[name], end)
    return ends


def _stop_at_parents(plan: Plan, ends: dict[str, int], strict: bool) -> None:
    """As in a run, a model that could not load time again does not pass a coarser parent."""
    snapshots = {snapshot.name: snapshot for snapshot in plan.snapshots.values()}
    missing = {each.snapshot_id.name: each.intervals for each in plan.missing_intervals}

    def inputs(model: Snapshot) -> list[Snapshot]:
        found = [snapshots[parent.name] for parent in model.parents]
        return found + [s for p in found if p.is_view or p.is_embedded for s in inputs(p)]

    def through(model: Snapshot) -> int:
        end = ends.get(model.name, sys.maxsize)
        loaded = [span for span in missing.get(model.name, ()) if span[1] <= end]
        has = [*model.intervals, *model.dev_intervals, *loaded]
        return unless_ended(model, max((span[1] for span in has), default=sys.maxsize))

    parents = {name: [each.name for each in s.parents] for name, s in snapshots.items()}
    for name in TopologicalSorter(parents).static_order():
        model = snapshots[name]
        if name not in missing or is_rebuilt_whole(model):
            continue
        awaited = awaited_ancestors(model, inputs, strict)
        ends[name] = min([ends.get(name, sys.maxsize), *map(through, awaited)])


def _over_rejected_rows(
    plan: Plan, children: dict[str, list[str]], live: LoadPlanner
) -> dict[str, str]:
    """The tables that the plan would load from rows that fail an audit, each with their holder."""
    diff, snapshots = plan.context_diff, {s.name: s for s in plan.snapshots.values()}
    loaded = {missing.snapshot_id.name for missing in plan.missing_intervals}
    tables = {name for name in loaded if snapshots[name].is_materialized}
    passing_on = tables | {name for name, s in snapshots.items() if s.is_view or s.is_embedded}
    onward = {name: [c for c in below if c in passing_on] for name, below in children.items()}
    found = {}
    for name, snapshot in snapshots.items():
        # A change to the model itself may be the fix.
        old = diff.modified_snapshots.get(name, [snapshot])[-1]
        unchanged = old.version == snapshot.version and not diff.directly_modified(name)
        if unchanged and name in live.deployment and not diff.metadata_updated(name):
            readers = (reach([name], onward) - {name}) & tables if has_blocking_audits(old) else ()
            if readers and live.rejected(live.deployment[name]):
                found.update(dict.fromkeys(readers, name))
    return found

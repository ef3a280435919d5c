"""Drafts: tables that a preview or a failed deploy has built, and that prod has never read.

A later plan reuses a draft. It has no history to lose, so what may be outdated is built again.
"""

from __future__ import annotations

import sys
from collections.abc import Collection, Iterable

from sqlmesh.core.plan import Plan
from sqlmesh.core.snapshot import Snapshot
from sqlmesh.core.snapshot.definition import snapshots_to_dag

from sqlmesh_dag_generator.common import times
from sqlmesh_dag_generator.engine.intervals.planner import unless_ended
from sqlmesh_dag_generator.engine.kinds import has_rows, is_sliced
from sqlmesh_dag_generator.engine.plans.changes import new_tables
from sqlmesh_dag_generator.engine.records import Kind, Records, Row
from sqlmesh_dag_generator.engine.records.marks import Cause, add_marks, mark, marked, table_key
from sqlmesh_dag_generator.engine.records.standby import reads_of, standby_row
from sqlmesh_dag_generator.engine.session.context import Session
from sqlmesh_dag_generator.graph.model import inverted, reach

_AHEAD = "a plan built it before its upstream had that time"


class Drafts:
    """Those among the tables that a plan would deploy."""

    def __init__(self, session: Session, plan: Plan) -> None:
        self._session, self._plan, self._records = session, plan, session.table_records
        self._by_name = plan.context_diff.snapshots_by_name
        self._apart = {name for name in new_tables(plan) if has_rows(self._by_name[name])}
        #: By model. A table with later time than any plan gave it was deployed by `sqlmesh plan`.
        self.rows = {
            row.name: row
            for row in self._own(Kind.STANDBY)
            if (built_at := row.payload.get("built_at"))
            and all(end <= built_at for _, end in self._by_name[row.name].intervals)
        }

    def _own(self, kind: Kind) -> list[Row]:
        rows = self._records.read(kind, names=self._apart) if self._apart else []
        return [row for row in rows if row.holder == self._by_name[row.name].version]

    def forget_outdated(self, rereads_sources: bool) -> None:
        """Takes that time out of state, so that the plan loads it."""
        marks = [r for r in self._own(Kind.MARK) if r.name in self.rows] if self.rows else []
        marks = [row for row in marks if row.payload["cause"] != Cause.LOAD]
        since = dict.fromkeys(self._fed_by_sources() if rereads_sources else (), 0)
        for row in marks:
            start = marked([row], Cause.INPUT, Cause.RESTATE)[0][0]
            since[row.name] = min(start, since.get(row.name, start))
        state, now, modified = (
            self._session.state,
            times.now(),
            self._plan.context_diff.modified_snapshots,
        )
        for name, start in since.items():
            snapshot = self._by_name[name]
            if start and snapshot.is_incremental_by_time_range:
                span = snapshot.get_removal_interval(start, now, strict=False)[0], now
            else:
                span = 0, now
            state.remove_intervals([(snapshot, span)], remove_shared_versions=True)
            for copy in (snapshot, *modified.get(name, ())[:1]):
                copy.remove_interval(span)
        self._records.delete(marks)

    def _fed_by_sources(self) -> set[str]:
        """Nothing tells whether a source was corrected, unless a deployed model has reloaded."""
        reads = {name: row.payload["reads"] for name, row in self.rows.items()}
        read = {name for own in reads.values() for name in own}
        sources = (n for n in read if n not in self._by_name or self._by_name[n].is_external)
        return reach(sources, inverted(reads)) & reads.keys()

    def register(self, is_sound: bool = True) -> None:
        """Call it before the plan is applied. Without `is_sound`, none of them is reused."""
        diff, now = self._plan.context_diff, times.now()
        missing = {each.snapshot_id.name: each.intervals for each in self._plan.missing_intervals}
        # A parent's later load of what it lacks now will not tell a table that is not deployed.
        sound_until: dict[str, int] = {}

        def end_of(parent: Snapshot) -> int:
            if parent.name in self._apart or not has_rows(parent):
                return sound_until.get(parent.name, sys.maxsize)
            end = unless_ended(parent, parent.intervals[-1][1] if parent.intervals else 0)
            lacks_from = missing[parent.name][0][0] if parent.name in missing else sys.maxsize
            return min(lacks_from, end if is_sliced(parent) else sys.maxsize)

        rows, marks = [], []
        for key in snapshots_to_dag([self._by_name[name] for name in self._apart]):
            if (name := key.name) not in self._apart:
                continue
            snapshot = self._by_name[name]
            reads = reads_of(snapshot, self._by_name.get)
            ends = (end_of(self._by_name[n]) for n in reads & self._by_name.keys() - {name})
            end = sound_until[name] = min(ends, default=sys.maxsize) if is_sound else 0
            # A table that is there already may have been deployed once, and hold history.
            if name in self.rows or (key in diff.new_snapshots and not snapshot.intervals):
                rows.append(standby_row(snapshot, reads, built_at=now))
                if name in missing and end < missing[name][-1][1]:
                    marks.append(mark(name, table_key(snapshot), Cause.INPUT, [(end, now)], _AHEAD))
        self._records.add(rows)
        self._records.delete(self.rows.values())
        self.rows = {row.name: row for row in rows}
        add_marks(self._records, marks)

    def distrust_upstream_of(self, rejected: Collection[str]) -> None:
        """The rows that an audit has rejected may be corrected in a source."""
        parents = {name: row.payload["reads"] for name, row in self.rows.items()}
        suspects = (reach(rejected, parents) & self._fed_by_sources()) - {*rejected}
        stale, everything = reach(suspects, inverted(parents)), [(0, times.now())]
        why = "an audit downstream rejected what was built from it"
        rows = (self.rows[name] for name in stale)
        add_marks(
            self._records, [mark(r.name, r.holder, Cause.INPUT, everything, why) for r in rows]
        )


def release(records: Records, deployed: Iterable[Snapshot]) -> None:
    """These tables are deployed now, so their parents' loads keep them current."""
    tables = {(snapshot.name, snapshot.version) for snapshot in deployed}
    records.delete(
        row
        for row in records.read(Kind.STANDBY, Kind.MARK, names={name for name, _ in tables})
        if (row.name, row.holder) in tables
        and (row.kind is Kind.STANDBY or row.payload.get("why") == _AHEAD)
    )

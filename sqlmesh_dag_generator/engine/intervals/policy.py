"""What a model may load now. Whatever writes a model asks here, and so does the guard."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum

from sqlmesh.core.snapshot import Snapshot
from sqlmesh.utils.date import make_exclusive, to_timestamp

from sqlmesh_dag_generator.common import times
from sqlmesh_dag_generator.common.times import Span
from sqlmesh_dag_generator.engine.intervals.calendar import Calendar, is_rebuilt_whole
from sqlmesh_dag_generator.engine.intervals.deployment import Deployment, display_name
from sqlmesh_dag_generator.engine.intervals.tables import (
    fails_audits,
    has_blocking_audits,
    holds_rows,
)
from sqlmesh_dag_generator.engine.session.context import Session
from sqlmesh_dag_generator.protocol.requests import Policy, Window

#: With no bound set, a gap is left only if it is longer than both of these.
_DEFAULT_LENGTH = 31 * times.DAY
_DEFAULT_PERIODS = 6


class GapAction(Enum):
    """What a run does about a gap before its window."""

    #: A deploy left it, so the model's task fills it whatever the bound.
    UNDEPLOYED = "undeployed"
    #: The table holds rows that were never recorded, so the model's task tries it again.
    TRIED = "tried"
    RECOVERED = "recovered"
    LEFT = "left"


@dataclass(frozen=True)
class Gap:
    span: Span
    intervals: int
    fate: GapAction


@dataclass
class ReadyIntervals:
    """The wanted intervals of a model, as those to load and those that its parents hold back."""

    wanted: list[Span] = field(default_factory=list)
    ready: list[Span] = field(default_factory=list)
    held: list[Span] = field(default_factory=list)
    #: For each parent to blame: the time that it lacks, or for which it holds rejected rows.
    lacking: dict[str, list[Span]] = field(default_factory=dict)
    rejected: dict[str, list[Span]] = field(default_factory=dict)


class IntervalPolicy:
    """`needed` is the time for which a child reads the model, which no bound keeps from it."""

    def __init__(
        self, session: Session, deployment: Deployment, window: Window, policy: Policy
    ) -> None:
        self.deployment = deployment
        self.calendar = Calendar(deployment, window)
        self._session = session
        self._window = window
        self._policy = policy
        self._written: dict[tuple[str, Span], bool] = {}

    # Who may write.

    def may_write_for(self, snapshot: Snapshot) -> bool:
        """Whether a task other than the model's own may load it."""
        return snapshot.name not in self._policy.gated

    def parents_to_fill(self, inputs: list[Snapshot]) -> list[Snapshot]:
        scheduled = self._policy.scheduled
        parents = [parent for parent in inputs if parent.evaluatable]
        if not self._policy.fill_parents and all(p.name in scheduled or p.is_seed for p in parents):
            return []
        # With no locks, only Airflow keeps two writers of a model apart.
        taken = () if self._session.locks.available else scheduled
        return [p for p in parents if p.name not in taken and self.may_write_for(p)]

    # Which of the missing intervals.

    def wanted(self, snapshot: Snapshot, needed: Sequence[Span] = ()) -> list[Span]:
        """What `sqlmesh run` would load, less the gaps that are left."""
        missing = self.calendar.missing(snapshot)
        left = self._gaps_with(snapshot, GapAction.LEFT) if missing else []
        if not left:
            return missing
        recorded = self.calendar.recorded(snapshot)
        kept = [
            interval
            for interval in missing
            if not times.covered(interval, recorded)
            and (not times.overlaps(interval, left) or times.overlaps(interval, needed))
        ]
        return self._with_lookback(snapshot, missing, kept)

    def recoverable(self, snapshot: Snapshot) -> list[Span]:
        """The part of `wanted` that the recovery task takes on."""
        gaps = self._gaps_with(snapshot, GapAction.RECOVERED)
        return self._with_lookback(snapshot, self.calendar.missing(snapshot), gaps) if gaps else []

    def needs(
        self, snapshot: Snapshot, wanted: list[Span], needed: Sequence[Span] = ()
    ) -> list[Span]:
        """The time for which the model's parents must be filled, whatever their own bound."""
        opening = self.calendar.opening(snapshot)
        if opening is None or (snapshot.depends_on_past and not is_rebuilt_whole(snapshot)):
            return times.merge(wanted)
        # Not the time that recovery fills, or a daily child would lift an hourly parent's bound.
        undeployed = [run for run in times.merge(wanted) if self._is_undeployed(snapshot, run)]
        return times.merge([(opening, self._window.end), *undeployed, *needed])

    def older_gaps(self, snapshot: Snapshot) -> list[Gap]:
        """The unbroken gaps before the window. A kind that depends on order never skips any."""
        gaps = self.calendar.gaps(snapshot)
        opening = self.calendar.opening(snapshot) if gaps else None
        if opening is None:
            return []
        due_again = [] if self._window.chosen_at else snapshot.pending_restatement_intervals
        older = [gap for gap in gaps if gap[1] <= opening and not times.overlaps(gap, due_again)]
        # Asked last, since SQLMesh renders the model's query to answer it.
        if not older or snapshot.depends_on_past:
            return []
        return [
            Gap((run[0][0], run[-1][1]), len(run), self._fate(snapshot, run))
            for run in times.runs(older)
        ]

    def leaves_gap(self, snapshot: Snapshot) -> bool:
        """Whether scheduled runs do. A window that a person chose says nothing about that."""
        return bool(self._window.bound and self._gaps_with(snapshot, GapAction.LEFT))

    def exceeds_bound(self, snapshot: Snapshot, gap: Gap) -> bool:
        return not self._is_within_bound(snapshot, gap.span, gap.intervals)

    def stays_missing(self, snapshot: Snapshot) -> list[Span]:
        """The older gaps that this run leaves: the model's own, and those of its ancestors."""
        older: dict[str, list[Span]] = {}
        found: dict[str, list[Span]] = {}
        waiting = [snapshot.name]
        while waiting:
            name = waiting[-1]
            [model] = self.deployment.read([name])
            if name not in older:
                opening = self.calendar.opening(model) or 0
                older[name] = [gap for gap in self.calendar.gaps(model) if gap[1] <= opening]
            inputs = self.deployment.inputs(name) if older[name] else []
            if unknown := [parent for parent in inputs if parent not in found]:
                waiting += unknown
                continue
            holes = [
                *self._gaps_with(model, GapAction.LEFT),
                *(s for p in inputs for s in found[p]),
            ]
            found[waiting.pop()] = times.merge(g for g in older[name] if times.overlaps(g, holes))
        return found[snapshot.name]

    def _gaps_with(self, snapshot: Snapshot, fate: GapAction) -> list[Span]:
        return [gap.span for gap in self.older_gaps(snapshot) if gap.fate is fate]

    def _fate(self, snapshot: Snapshot, run: list[Span]) -> GapAction:
        span, bound = (run[0][0], run[-1][1]), self._window.bound
        if not bound:
            return GapAction.LEFT
        if self._is_undeployed(snapshot, span):
            return GapAction.UNDEPLOYED
        if bound.recovers and self._is_within_bound(snapshot, span, len(run)):
            return GapAction.RECOVERED
        return GapAction.TRIED if self._was_written(snapshot, span) else GapAction.LEFT

    def _is_undeployed(self, snapshot: Snapshot, gap: Span) -> bool:
        """A gap that had begun when this version was deployed is no outage's."""
        # Only prod unpauses snapshots.
        deployed_at = snapshot.unpaused_ts or snapshot.created_ts
        first = self.calendar.interval_at(snapshot, gap[0])
        return bool(self._window.bound) and self.calendar.due_at(snapshot, first) <= deployed_at

    def _is_within_bound(self, snapshot: Snapshot, gap: Span, intervals: int) -> bool:
        bound, length = self._window.bound, gap[1] - gap[0]
        if not bound:
            return True
        if bound.intervals is None:
            short, periods = length <= _DEFAULT_LENGTH, _DEFAULT_PERIODS
        else:
            short, periods = intervals <= bound.intervals, 1
        return short or length <= bound.tick or self.calendar.fits_periods(snapshot, gap, periods)

    def _was_written(self, snapshot: Snapshot, span: Span) -> bool:
        if (snapshot.name, span) not in self._written:
            found = holds_rows(self._session, self.deployment, snapshot, span)
            self._written[snapshot.name, span] = found
        return self._written[snapshot.name, span]

    def _with_lookback(
        self, snapshot: Snapshot, missing: list[Span], chosen: list[Span]
    ) -> list[Span]:
        spans = [(self.calendar.look_back(snapshot, a), b) for a, b in times.merge(chosen)]
        return [interval for interval in missing if times.overlaps(interval, spans)]

    # What the parents allow.

    def judge(self, snapshot: Snapshot, wanted: list[Span]) -> ReadyIntervals:
        verdict, whole = ReadyIntervals(wanted), is_rebuilt_whole(snapshot)
        # The time past which a kind that depends on order must not go.
        barriers: list[Span] = []
        for parent in self.deployment.read(self.deployment.inputs(snapshot.name) if wanted else ()):
            if spans := [span for span in self.lacks(parent) if times.overlaps(span, wanted)]:
                verdict.lacking[display_name(parent)] = spans
                # A gap that is left must not freeze a table that each rebuild mends. The table
                # goes on with that time unrecorded, and so is due again once the gap is filled.
                barriers += times.subtract(spans, self.stays_missing(parent) if whole else ())
            if rejected := self.rejected(parent):
                verdict.rejected[display_name(parent)] = rejected
        lacking = [span for spans in verdict.lacking.values() for span in spans]
        stopped = bool(verdict.rejected)
        for interval in wanted:
            if stopped or times.overlaps(interval, lacking):
                verdict.held.append(interval)
                stopped |= snapshot.depends_on_past and times.overlaps(interval, barriers)
            else:
                verdict.ready.append(interval)
        recorded = self.calendar.recorded(snapshot)
        if whole and verdict.ready and recorded and verdict.ready[-1][1] < recorded[-1][1]:
            # Otherwise a Python model that reads its `end` would take the table back in time.
            verdict.ready.append(self.calendar.interval_at(snapshot, recorded[-1][1] - 1000))
        return verdict

    def may_come(self, snapshot: Snapshot, verdict: ReadyIntervals) -> bool:
        """Whether waiting can help. It cannot for time that scheduled runs leave in a parent."""
        parents = self.deployment.read(self.deployment.inputs(snapshot.name))
        left = [span for parent in parents for span in self.stays_missing(parent)]
        return bool(verdict.rejected) or any(not times.overlaps(i, left) for i in verdict.held)

    def lacks(self, parent: Snapshot) -> list[Span]:
        """The time for which the children of `parent` must wait."""
        spans = times.merge(self.calendar.gaps(parent))
        if self._policy.strict and parent.is_materialized and not parent.is_seed:
            recorded = self.calendar.recorded(parent)
            through = recorded[-1][1] if recorded else self.calendar.first_moment(parent)
            if not parent.node.end or through < to_timestamp(make_exclusive(parent.node.end)):
                spans.append((through, sys.maxsize))
        return spans

    def rejected(self, parent: Snapshot) -> list[Span]:
        """The unrecorded time for which `parent` holds rows that fail a blocking audit."""
        if not has_blocking_audits(parent):
            return []
        suspects = self.calendar.gaps(parent)
        # A later run may have rejected rows past this one's end, and a child can read those too.
        if due_again := parent.pending_restatement_intervals:
            by_now = Calendar(self.deployment, Window(times.now())).gaps(parent)
            suspects += [gap for gap in by_now if times.overlaps(gap, due_again)]
        return [
            span
            for span in times.merge(suspects)
            if (not parent.model.time_column or self._was_written(parent, span))
            and fails_audits(self._session, self.deployment, parent, span)
        ]

"""Which intervals a model is due for in a window. SQLMesh decides what is missing."""

from __future__ import annotations

import sys
from typing import Any

from sqlmesh.core.snapshot import Snapshot
from sqlmesh.core.snapshot.definition import start_date
from sqlmesh.utils.date import make_exclusive, to_timestamp

from sqlmesh_dag_generator import times
from sqlmesh_dag_generator.engine.deployment import Deployment
from sqlmesh_dag_generator.engine.requests import Window
from sqlmesh_dag_generator.times import Span


class Calendar:
    """Every answer is a sorted list of single intervals, from the state last read."""

    def __init__(self, deployment: Deployment, window: Window) -> None:
        self.deployment = deployment
        self.window = window
        self._floors: dict[tuple[str, int], int] = {}

    def recorded(self, snapshot: Snapshot) -> list[Span]:
        representative = self.deployment.deployability.is_representative(snapshot)
        return snapshot.intervals if representative else snapshot.dev_intervals

    def first_moment(self, snapshot: Snapshot) -> int:
        """The model's own start, else its ancestors' earliest, else one that slides."""
        if snapshot.node.start:
            return to_timestamp(snapshot.node.start)
        as_of = self.window.chosen_at or self.window.end
        return to_timestamp(start_date(snapshot, self.deployment.by_id(), relative_to=as_of))

    def gaps(self, snapshot: Snapshot) -> list[Span]:
        """Whole intervals that have come due by the window's end and are not in state."""
        recorded = self.recorded(snapshot)
        gaps = [i for i in self._missing(snapshot) if not times.covered(i, recorded)]
        # A partial interval is loaded again on every tick and never recorded.
        if gaps and gaps[-1][1] != self._floor(snapshot, gaps[-1][1]):
            gaps.pop()
        return gaps

    def older_gaps(self, snapshot: Snapshot) -> list[list[Span]]:
        """The unbroken gaps before the window, which the model's task does not fill as such."""
        gaps = self.gaps(snapshot)
        opening = self.opening(snapshot) if gaps else None
        older = [gap for gap in gaps if opening is not None and gap[1] <= opening]
        if not older or snapshot.depends_on_past:
            return []
        return [[gap for gap in older if times.covered(gap, [run])] for run in times.merge(older)]

    def recoverable(self, snapshot: Snapshot) -> list[Span]:
        """The older gaps that are short enough to fill unasked, with their lookback."""
        short = [run for run in self.older_gaps(snapshot) if len(run) <= self.window.max_gap]
        spans = [(self._look_back(snapshot, run[0][0]), run[-1][1]) for run in short]
        return sorted({i for start, end in spans for i in self._missing(snapshot, start, end)})

    def wanted(self, snapshot: Snapshot, needed_from: int | None = None) -> list[Span]:
        """What the model's task loads. A child may need it from earlier than the window."""
        everything = self._missing(snapshot)
        opening = self.opening(snapshot, needed_from) if everything else None
        # A kind whose result depends on order is always filled from its oldest gap.
        if opening is None or everything[0][0] >= opening or snapshot.depends_on_past:
            return everything
        # A gap just after the opening has a lookback of its own, which reaches before it.
        reach, recorded = self._look_back(snapshot, opening), self.recorded(snapshot)
        again = [i for i in everything if i[0] >= reach and times.covered(i, recorded)]
        return sorted({*again, *self._missing(snapshot, opening), *self.recoverable(snapshot)})

    def opening(self, snapshot: Snapshot, needed_from: int | None = None) -> int | None:
        """The window's start, widened for this model. None if it has no start."""
        start, node = self.window.start, snapshot.node
        if start is None:
            return None
        moments = [start, needed_from or start]
        if not self.window.chosen_at:
            # All that came due since the last tick, and at least the latest whole period.
            moments += [
                to_timestamp(node.cron_floor(start)),
                to_timestamp(node.cron_prev(node.cron_floor(self.window.end))),
                *(pending for pending, _ in snapshot.pending_restatement_intervals),
            ]
        return self._look_back(snapshot, self._floor(snapshot, min(moments)))

    def needs_parents_from(
        self, snapshot: Snapshot, wanted: list[Span], needed_from: int | None
    ) -> int | None:
        if snapshot.depends_on_past and not _is_rebuilt_whole(snapshot):
            return wanted[0][0]
        return self.opening(snapshot, needed_from)

    def obstacles(self, snapshot: Snapshot, parent: Snapshot, strict: bool) -> list[Span]:
        """The time for which `parent` does not have what `snapshot` would read."""
        spans = times.merge(self.gaps(parent))
        opening = self.opening(snapshot) if spans and _is_rebuilt_whole(snapshot) else None
        if opening is not None:
            # An old gap that is left alone must not freeze a table that each rebuild mends.
            spans = [(max(start, opening), end) for start, end in spans if end > opening]
        if strict and parent.is_materialized and not parent.is_seed:
            recorded = self.recorded(parent)
            through = recorded[-1][1] if recorded else self.first_moment(parent)
            if not parent.node.end or through < to_timestamp(make_exclusive(parent.node.end)):
                spans.append((through, sys.maxsize))
        return spans

    def due_at(self, snapshot: Snapshot, interval: Span) -> int:
        return to_timestamp(snapshot.node.cron_next(interval[1] - 1000))

    def _missing(
        self, snapshot: Snapshot, start: int | None = None, end: int | None = None
    ) -> list[Span]:
        """What `sqlmesh run` would have found missing at the window's end."""
        node, window, recorded = snapshot.node, self.window, self.recorded(snapshot)
        start, end = max(start or 0, self.first_moment(snapshot)), end or window.end
        whole = self._floor(snapshot, start), self._floor(snapshot, end)
        if not snapshot.allow_partials and times.covered(whole, recorded):
            return []
        if recorded and recorded[0][0] <= whole[0]:
            # SQLMesh would step through every interval of the history that is loaded.
            start = max(start, self._look_back(snapshot, recorded[0][1], more=1))
        if start >= end:
            return []
        ended = node.end and to_timestamp(node.end) < end
        found = snapshot.missing_intervals(
            times.to_datetime(start),
            node.end if node.end and ended else times.to_datetime(end),
            execution_time=times.to_datetime(window.chosen_at or window.end),
            deployability_index=self.deployment.deployability,
        )
        # SQLMesh rounds a past end up, which would take work from a later run. And it makes a
        # reversed interval of a start that lies after the last due boundary.
        return [(low, high) for low, high in found if low < high <= end]

    def _floor(self, snapshot: Snapshot, moment: int) -> int:
        unit: Any = snapshot.node.interval_unit
        if (unit, moment) not in self._floors:
            self._floors[unit, moment] = to_timestamp(unit.cron_floor(times.to_datetime(moment)))
        return self._floors[unit, moment]

    def _look_back(self, snapshot: Snapshot, moment: int, more: int = 0) -> int:
        for _ in range((snapshot.model.lookback if snapshot.is_model else 0) + more):
            moment = self._floor(snapshot, moment - 1000)
        return moment


def _is_rebuilt_whole(snapshot: Snapshot) -> bool:
    return snapshot.is_full or snapshot.is_view or snapshot.is_managed

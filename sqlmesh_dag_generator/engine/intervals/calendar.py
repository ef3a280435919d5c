"""Which intervals a model is due for by the end of a window. SQLMesh decides what is missing."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import takewhile
from typing import Any

from sqlmesh.core.snapshot import Snapshot
from sqlmesh.core.snapshot.definition import start_date
from sqlmesh.utils.date import make_exclusive, to_timestamp

from sqlmesh_dag_generator.common import times
from sqlmesh_dag_generator.common.times import Span
from sqlmesh_dag_generator.engine.intervals.deployment import Deployment
from sqlmesh_dag_generator.engine.intervals.policy import Order, with_lookback
from sqlmesh_dag_generator.engine.kinds import (
    follows_input,
    is_append,
    is_rebuilt_whole,
    why_not_restated,
)
from sqlmesh_dag_generator.engine.records.execution_time import timings
from sqlmesh_dag_generator.engine.records.marks import Cause, marked, marked_by
from sqlmesh_dag_generator.engine.session.context import Session
from sqlmesh_dag_generator.protocol.messages import ModelState, StateUpdate
from sqlmesh_dag_generator.protocol.requests import Window

#: Without a limit, each run of a long backfill could reload all the time after it.
_REACH = 31 * times.DAY


class Calendar:
    """Every answer is a sorted list of single intervals, from the state last read."""

    def __init__(self, deployment: Deployment, window: Window) -> None:
        self.deployment = deployment
        self.window = window
        self._floors: dict[tuple[str, int], int] = {}

    def recorded(self, snapshot: Snapshot) -> list[Span]:
        representative = self.deployment.deployability.is_representative(snapshot)
        return snapshot.intervals if representative else snapshot.dev_intervals

    def written(self, snapshot: Snapshot) -> list[Span]:
        """As `recorded`, with the time that the table has and that is pending."""
        table = self.deployment.table(snapshot)
        representative = self.deployment.deployability.is_representative(snapshot)
        return table.written if representative else table.dev_written

    def stale(self, snapshot: Snapshot) -> list[Span]:
        """The time that the model has had, and is to load again. It may lie past the window."""
        spans = times.subtract(self.written(snapshot), self.recorded(snapshot))
        return times.merge([*spans, *marked(self.deployment.marks(snapshot), Cause.RESTATE)])

    def changed(self, snapshot: Snapshot) -> list[Span]:
        """The time that the model has, and whose input has changed since."""
        marks = self.deployment.marks(snapshot)
        return times.intersect(marked(marks, Cause.INPUT), self.written(snapshot)) if marks else []

    def must_reach(self, snapshot: Snapshot) -> Span | None:
        """The interval that a load must not stop short of, or the table would lose time."""
        if not is_rebuilt_whole(snapshot) and self.written(snapshot) == self.recorded(snapshot):
            return None
        last = self.last_written(snapshot)
        if not last or is_rebuilt_whole(snapshot):
            return last
        is_replayed = not times.covered((last[0], last[0] + 1), self.recorded(snapshot))
        if is_append(snapshot) and self.changed(snapshot):
            # Only time for which it wrote nothing is pending, unless it is being restated.
            is_replayed &= bool(marked(self.deployment.marks(snapshot), Cause.RESTATE))
        return last if is_replayed and snapshot.depends_on_past else None

    def first_moment(self, snapshot: Snapshot) -> int:
        """The model's own start, else its ancestors' earliest, else where it began to load."""
        if snapshot.node.start:
            return to_timestamp(snapshot.node.start)
        # SQLMesh's answer slides with this time, and so would forget what an outage has missed.
        as_of = self.window.chosen_at or self.window.end
        written = self.written(snapshot)
        if snapshot.unpaused_ts and not written:
            as_of = min(as_of, snapshot.unpaused_ts)
        start = to_timestamp(start_date(snapshot, self.deployment.by_id(), relative_to=as_of))
        # A hole that was forgotten stays so in a model that must load in order.
        began = written[-1:] if len(written) > 1 and snapshot.depends_on_past else written[:1]
        return min(
            [start, *(span[0] for span in (*began, *snapshot.pending_restatement_intervals))]
        )

    def lifetime(self, snapshot: Snapshot) -> tuple[int, int | None]:
        """Where its first interval starts and, if it has a last one, where that ends."""
        first, end = self._floor(snapshot, self.first_moment(snapshot)), snapshot.node.end
        if not snapshot.evaluatable:
            return first, first
        if not end:
            return first, None
        return first, self.interval_at(snapshot, to_timestamp(make_exclusive(end)) - 1000)[1]

    def gaps(self, snapshot: Snapshot) -> list[Span]:
        """Whole intervals that have come due by the window's end and are not in state."""
        recorded = self.recorded(snapshot)
        gaps = [i for i in self.missing(snapshot) if not times.covered(i, recorded)]
        # A partial interval is loaded again on every tick and never recorded.
        if gaps and gaps[-1][1] != self._floor(snapshot, gaps[-1][1]):
            gaps.pop()
        return gaps

    def opening(self, snapshot: Snapshot) -> int | None:
        """The window's start, widened for this model. None if it has no start."""
        start = self.window.start
        if start is None:
            return None
        if not self.window.chosen_at:
            # All that came due since the last tick, and at least the latest whole period.
            start = min(to_timestamp(snapshot.node.cron_floor(start)), self.latest(snapshot))
        return self.look_back(snapshot, self._floor(snapshot, start))

    def latest(self, snapshot: Snapshot) -> int:
        """The start of the last whole period of the model's cron."""
        node = snapshot.node
        return self._floor(snapshot, to_timestamp(node.cron_prev(node.cron_floor(self.window.end))))

    def interval_at(self, snapshot: Snapshot, moment: int) -> Span:
        start = self._floor(snapshot, moment)
        return start, to_timestamp(snapshot.node.interval_unit.cron_next(times.to_datetime(start)))

    def last_written(self, snapshot: Snapshot) -> Span | None:
        if not (written := self.written(snapshot)):
            return None
        # With `allow_partials`, it is only a part of an interval.
        return self.interval_at(snapshot, written[-1][1] - 1)[0], written[-1][1]

    def came_due(self, snapshot: Snapshot) -> Span:
        """What the model's cron made due within the window. With no start, its latest period."""
        start, end = self.window.start, self.window.end
        first = self._due_through(snapshot, start) if start else self.latest(snapshot)
        return first, self._due_through(snapshot, end)

    def own_time(self, snapshot: Snapshot) -> Span:
        """What came due since the tick before this run, and at least the model's latest period."""
        since = [self._due_through(snapshot, self.window.since)] if self.window.since else []
        return min([self.latest(snapshot), *since]), self.window.end

    def by_tick(
        self, snapshot: Snapshot, span: Span, tick: Span, most: int | None = 31
    ) -> list[Span]:
        """Splits `span` as runs of that length would have loaded it, up to `most` times."""
        step, parts, end = tick[1] - tick[0], list[Span](), span[1]
        while end > span[0]:
            before = tick[1] + (self.due_at(snapshot, (0, end)) - 1 - tick[1]) // step * step
            start = self._due_through(snapshot, before) if len(parts) != most else 0
            parts.append((max(start, span[0]), end))
            end = start
        return parts[::-1]

    def each_interval(self, snapshot: Snapshot, spans: Iterable[Span]) -> Iterator[Span]:
        for start, end in spans:
            while start < end:
                interval = self.interval_at(snapshot, start)
                yield interval[0], min(interval[1], end)
                start = interval[1]

    def _due_through(self, snapshot: Snapshot, moment: int) -> int:
        return self._floor(snapshot, to_timestamp(snapshot.node.cron_floor(moment)))

    def fitted(self, snapshot: Snapshot, span: Span) -> Span:
        """Widened to whole intervals of the model, and cut off at its start."""
        start = max(span[0], self.first_moment(snapshot))
        return self.interval_at(snapshot, start)[0], self.interval_at(snapshot, span[1] - 1000)[1]

    def whole_periods(self, snapshot: Snapshot, span: Span) -> Span:
        """Widened to all that came due together with any of it."""
        first, last = (
            self.due_at(snapshot, self.interval_at(snapshot, at))
            for at in (span[0], span[1] - 1000)
        )
        start = self._floor(snapshot, to_timestamp(snapshot.node.cron_prev(first)))
        return min(start, span[0]), max(self._floor(snapshot, last), span[1])

    def due_at(self, snapshot: Snapshot, interval: Span) -> int:
        return to_timestamp(snapshot.node.cron_next(interval[1] - 1000))

    def fits_periods(self, snapshot: Snapshot, span: Span, periods: int) -> bool:
        """Whether all of `span` came due within that many ticks of the model's cron."""
        done = span[0]
        for _ in range(periods):
            done = self._floor(snapshot, self.due_at(snapshot, self.interval_at(snapshot, done)))
        return span[1] <= done

    def missing(self, snapshot: Snapshot) -> list[Span]:
        """What `sqlmesh run` would have found missing at the window's end, and what is pending."""
        due, promised = self._due(snapshot), self._promised(snapshot)
        return sorted({*due, *promised}) if promised else due

    def _promised(self, snapshot: Snapshot) -> list[Span]:
        """What this run has made due again. It loads that even past its window, up to a limit."""
        marks, window = self.deployment.marks(snapshot), self.window
        spans = marks and window.run and marked_by(marks, window.run, Cause.INPUT, Cause.RESTATE)
        if not (spans and follows_input(snapshot)):
            return []
        stale = times.intersect(spans, self.stale(snapshot))
        each = self.each_interval(snapshot, stale)
        return list(takewhile(lambda interval: interval[0] < window.end + _REACH, each))

    def _due(self, snapshot: Snapshot) -> list[Span]:
        node, window, recorded = snapshot.node, self.window, self.recorded(snapshot)
        start, end, as_of = self.first_moment(snapshot), window.end, window.chosen_at or window.end
        if not is_rebuilt_whole(snapshot) and (last := self.must_reach(snapshot)) and last[1] > end:
            end, as_of = last[1], max(as_of, self.due_at(snapshot, last))
        whole = self._floor(snapshot, start), self._floor(snapshot, end)
        if not snapshot.allow_partials and times.covered(whole, recorded):
            return []
        if recorded and recorded[0][0] <= whole[0]:
            # SQLMesh would step through every interval of the history that is loaded.
            start = max(start, self.look_back(snapshot, recorded[0][1], more=1))
        if start >= end:
            return []
        ended = node.end and to_timestamp(node.end) < end
        found = snapshot.missing_intervals(
            times.to_datetime(start),
            node.end if node.end and ended else times.to_datetime(end),
            execution_time=times.to_datetime(as_of),
            deployability_index=self.deployment.deployability,
        )
        # SQLMesh rounds a past end up, which would take work from a later run. And it makes a
        # reversed interval of a start that lies after the last due boundary.
        found = [(low, high) for low, high in found if low < high <= end]
        return self._without_second_lookback(snapshot, found)

    def _without_second_lookback(self, snapshot: Snapshot, missing: list[Span]) -> list[Span]:
        """A failed batch has its lookback in it. Each further failure would reach further back."""
        marks = self.deployment.marks(snapshot)
        failed = times.intersect(marked(marks, Cause.LOAD), self.written(snapshot)) if marks else []
        if not failed:
            return missing
        done = times.merge([*self.recorded(snapshot), *failed])
        new = [interval for interval in missing if not times.covered(interval, done)]
        kept = {*with_lookback(missing, new, partial(self.look_back, snapshot))}
        return [each for each in missing if each in kept or times.overlaps(each, failed)]

    def _floor(self, snapshot: Snapshot, moment: int) -> int:
        unit: Any = snapshot.node.interval_unit
        if (unit, moment) not in self._floors:
            self._floors[unit, moment] = to_timestamp(unit.cron_floor(times.to_datetime(moment)))
        return self._floors[unit, moment]

    def look_back(self, snapshot: Snapshot, moment: int, more: int = 0) -> int:
        for _ in range((snapshot.model.lookback if snapshot.is_model else 0) + more):
            moment = self._floor(snapshot, moment - 1000)
        return moment


def order_of(snapshot: Snapshot) -> Order:
    if is_rebuilt_whole(snapshot):
        return Order.REBUILT
    return Order.SEQUENTIAL if snapshot.depends_on_past else Order.INDEPENDENT


def model_state(
    calendar: Calendar, snapshot: Snapshot, invalidated: Sequence[Span] = ()
) -> ModelState:
    """`invalidated` has been marked as pending since the snapshot's intervals were read."""
    node = snapshot.node
    return ModelState(
        node.cron,
        str(node.cron_tz or "UTC"),
        node.interval_unit.value,
        *calendar.lifetime(snapshot),
        recorded=times.subtract(calendar.recorded(snapshot), invalidated),
        due_again=bool(invalidated or snapshot.pending_restatement_intervals),
        why_not_restated=why_not_restated(snapshot, calendar.deployment.environment.name),
    )


def send_all_states(session: Session, deployment: Deployment, names: Sequence[str]) -> StateUpdate:
    inputs = {name: deployment.inputs(name) if name in deployment else [] for name in names}
    update = StateUpdate(
        _states(deployment, names),
        inputs=inputs,
        timings=timings(session.records, names),
        plan_id=deployment.environment.plan_id,
    )
    session.recorder.send(update)
    return update


def send_invalidated(
    session: Session, calendar: Calendar, spans: Mapping[Snapshot, list[Span]]
) -> None:
    session.recorder.send(
        StateUpdate({s.name: model_state(calendar, s, own) for s, own in spans.items()})
    )


@contextmanager
def sending_states_after(session: Session, names: Iterable[str]) -> Iterator[None]:
    """For a plan outside a run, which may have changed these models even if it fails."""
    try:
        yield
    finally:
        # The plan's own outcome is what the task must report.
        with suppress(Exception):
            session.stop.raise_if_requested()
            deployment = Deployment(session)
            # Each pull request may have an environment, which no page shows.
            plan_id = deployment.environment.plan_id if session.environment == "prod" else None
            session.recorder.send(StateUpdate(_states(deployment, names), plan_id=plan_id))


def _states(deployment: Deployment, names: Iterable[str]) -> dict[str, ModelState]:
    calendar = Calendar(deployment, Window(times.now()))
    snapshots = deployment.read(name for name in names if name in deployment)
    return {snapshot.name: model_state(calendar, snapshot) for snapshot in snapshots}

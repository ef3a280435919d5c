"""Around a load: gives up the reloads that would do harm, and warns of time that stays wrong."""

from __future__ import annotations

import logging
from contextlib import suppress

from sqlmesh.core.snapshot import Snapshot

from sqlmesh_dag_generator.common import times
from sqlmesh_dag_generator.common.times import Span
from sqlmesh_dag_generator.engine.intervals.batches import Tally
from sqlmesh_dag_generator.engine.intervals.calendar import Calendar
from sqlmesh_dag_generator.engine.intervals.deployment import display_name
from sqlmesh_dag_generator.engine.intervals.replay import Replay, plan_replay
from sqlmesh_dag_generator.engine.kinds import Reload, is_append, reload_of
from sqlmesh_dag_generator.engine.observe.scope import observer_scope
from sqlmesh_dag_generator.engine.records import Kind, Row
from sqlmesh_dag_generator.engine.records.empty_time import EmptyTime
from sqlmesh_dag_generator.engine.records.marks import Cause, clear, marked, spans_of
from sqlmesh_dag_generator.engine.session.context import Session
from sqlmesh_dag_generator.engine.writes.emptiness import TimeColumn
from sqlmesh_dag_generator.engine.writes.tables import Target
from sqlmesh_dag_generator.protocol.messages import WarningKind

log = logging.getLogger(__name__)


class Reloads:
    """For the task that has the model's lock."""

    def __init__(self, session: Session, calendar: Calendar, snapshot: Snapshot) -> None:
        self._session, self._calendar, self._snapshot = session, calendar, snapshot
        self._deployment, self._name = calendar.deployment, display_name(snapshot)
        self.replay = Replay()
        self.first_warning: str | None = None

    def give_up_unsafe(self) -> bool:
        """Returns whether it has cleared any mark."""
        snapshot = self._snapshot
        restated = marked(self._marks(), Cause.RESTATE)
        changed = times.subtract(self._calendar.changed(snapshot), restated)
        if not changed or (restated and snapshot.depends_on_past):
            return False
        with observer_scope(None):
            unsafe, obstacle = self._unsafe(changed)
        if not unsafe:
            return False
        fix = "restate it (create_restate_task)"
        if snapshot.disable_restatement:
            fix = f"correct them by hand, or deploy it with `disable_restatement false` and {fix}"
        self._warn(
            WarningKind.STALE_INPUT,
            f"{self._name} keeps its rows for {times.describe(unsafe)}, since {obstacle}. They may "
            f"be out of date: {self._why(unsafe)}. To fix that, {fix}.",
        )
        rows = [row for row in self._marks() if row.payload["cause"] == Cause.INPUT]
        clear(self._session.table_records, rows, unsafe)
        return True

    def reasons(self, intervals: list[Span]) -> dict[str, list[Span]]:
        """Returns why any of this time is loaded again, in words that follow "since"."""
        written, by_reason = self._calendar.written(self._snapshot), dict[str, list[Span]]()
        for row in self._marks():
            if why := row.payload.get("why"):
                by_reason.setdefault(why, []).extend(spans_of(row))
        return {
            why: again
            for why, spans in by_reason.items()
            if (again := times.intersect(times.intersect(spans, written), intervals))
        }

    def warn_of_empty_time(
        self, tally: Tally, written_before: list[Span], tick: Span | None
    ) -> None:
        if tally.kept:
            self._warn(
                WarningKind.EMPTY,
                f"{self._name} keeps its rows for {times.describe(tally.kept)}, since a reload "
                "gave none. If that time should be empty, restate it (create_restate_task).",
            )
        older = [(0, self._calendar.own_time(self._snapshot)[0])]
        filled = times.subtract(times.intersect(tally.intervals, older), written_before)
        if not (filled and self._snapshot.is_incremental and self._reads_a_source()):
            return
        empty = times.intersect(tally.empty, filled)
        # The model has loaded, so this must not fail it.
        with suppress(Exception), observer_scope(None):
            if self._snapshot.is_incremental_by_time_range and empty != filled:
                by_tick = self._calendar.by_tick
                ticks = [
                    t
                    for span in filled
                    for t in by_tick(self._snapshot, span, tick or (0, times.DAY))
                ]
                empty = times.subtract(ticks, TimeColumn(self._target()).in_table(ticks))
        if empty:
            self._warn(
                WarningKind.EMPTY,
                f"{self._name} has filled a gap, and got no rows for {times.describe(empty)}. If "
                "its source lacks that time, copy it, and then clear or backfill the runs of that "
                "time.",
            )

    def _unsafe(self, changed: list[Span]) -> tuple[list[Span], str]:
        """Returns the time that must not be loaded again, and why not."""
        snapshot, reload = self._snapshot, reload_of(self._snapshot)
        frozen = f"{self._name} has disable_restatement set"
        if reload is Reload.NEVER:
            is_frozen = snapshot.disable_restatement
            return changed, frozen if is_frozen else "it cannot load a part of its time again"
        if reload is Reload.REPLAY:
            self.replay = plan_replay(self._session, self._calendar, self._target(), changed)
        if self.replay.goes_back:
            return changed, "its input lacks the later time, so older rows would replace newer ones"
        if reload is not Reload.WHERE_EMPTY:
            return [], ""
        if not is_append(snapshot):
            intervals = list(self._calendar.each_interval(snapshot, changed))
            return times.merge(TimeColumn(self._target()).in_table(intervals)), frozen
        empty = EmptyTime(self._session.table_records, snapshot, self._deployment.marks(snapshot))
        if times.subtract(changed, empty.spans) and self._target().is_empty():
            empty.note(self._calendar.written(snapshot), True, snapshot.last_altered_ts or 0)
            self._deployment.refresh([snapshot])
        return times.subtract(changed, empty.spans), "appending them again would double them"

    def _reads_a_source(self) -> bool:
        """The models downstream of one that does would only repeat its warning."""
        inputs = self._deployment.read(self._deployment.inputs(self._snapshot.name))
        readers = [self._snapshot, *(each for each in inputs if each.is_view or each.is_embedded)]
        built = {each.name for each in (self._snapshot, *inputs) if not each.is_external}
        return not inputs or any(each.node.depends_on - built for each in readers)

    def _marks(self) -> list[Row]:
        return [row for row in self._deployment.marks(self._snapshot) if row.kind is Kind.MARK]

    def _why(self, spans: list[Span]) -> str:
        own = (row for row in self._marks() if times.intersect(spans_of(row), spans))
        return min(
            filter(None, (row.payload.get("why") for row in own)), default="its input changed"
        )

    def _target(self) -> Target:
        snapshot, index = self._snapshot, self._deployment.deployability
        adapter = self._session.evaluator.get_adapter(snapshot.model_gateway)
        return Target(snapshot, index.is_deployable(snapshot), adapter)

    def _warn(self, kind: WarningKind, text: str) -> None:
        log.warning("%s", text)
        self.first_warning = self.first_warning or text
        self._session.warn(kind, self._snapshot.name, text)

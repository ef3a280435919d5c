"""What became of one model's load, as a result for its task and as a note for the status page."""

from __future__ import annotations

import sys
from dataclasses import dataclass, field, replace

from sqlmesh.core.snapshot import Snapshot

from sqlmesh_dag_generator.common import times
from sqlmesh_dag_generator.common.formatting import (
    counted,
    duration,
    listed,
    nothing_done,
    other_dags,
)
from sqlmesh_dag_generator.engine.intervals.batches import Tally
from sqlmesh_dag_generator.engine.intervals.calendar import Calendar
from sqlmesh_dag_generator.engine.intervals.deployment import display_name, is_only_audited
from sqlmesh_dag_generator.engine.intervals.policy import ReadyIntervals
from sqlmesh_dag_generator.protocol.messages import Attempt, Timing, Wait
from sqlmesh_dag_generator.protocol.results import ModelResult, Reason

_WAITS = {Reason.WAITING_ON_SIGNAL: Wait.SIGNAL, Reason.WAITING_ON_UPSTREAM: Wait.PARENT}


@dataclass
class ModelLoad:
    snapshot: Snapshot
    tally: Tally
    split: ReadyIntervals = field(default_factory=ReadyIntervals)
    #: The other DAGs that own the parents which hold it back.
    awaited_dags: list[str] = field(default_factory=list)
    #: Both are set once it has begun to load.
    cause: str | None = None
    timing: Timing | None = None
    warning: str | None = None

    def held(self) -> tuple[Reason, str] | None:
        """Returns why some of the wanted intervals were not loaded, if any were not."""
        split = self.split
        done = times.merge([*self.tally.intervals, *split.held])
        if unready := [interval for interval in split.wanted if not times.covered(interval, done)]:
            signals = listed(name for name, _ in self.snapshot.model.signals)
            why = f"its signal {signals} is not ready for {times.describe(unready)}"
            return Reason.WAITING_ON_SIGNAL, why
        causes = [
            f"{parent} holds rows that fail a blocking audit, in {times.describe(spans)}"
            for parent, spans in split.rejected.items()
        ] or [
            f"{parent} has nothing after {times.describe_moment(spans[0][0])}"
            if spans[-1][1] == sys.maxsize
            else f"{parent} lacks {times.describe(spans)}"
            for parent, spans in split.lacking.items()
        ]
        return (Reason.WAITING_ON_UPSTREAM, listed(causes, 3)) if split.held else None

    def attempt(self, seconds: float, error: str | None, leaves_gap: bool) -> Attempt:
        done = self.tally.attempt(self.cause, seconds)
        if error is not None:
            # The first batch that failed, without its model and its time.
            line = error.partition("\n")[0]
            failed = times.subtract(self.split.ready, done.loaded)
            return replace(done, failed=failed, why=line.partition(": ")[2] or line)
        reason, why = self.held() or (None, None)
        waits_for = _WAITS[reason] if reason else None
        if self.awaited_dags:
            waits_for, why = Wait.OTHER_DAG, f"{other_dags(self.awaited_dags)}: {why}."
        return replace(
            done, waits_for=waits_for, why=why, leaves_gap=leaves_gap, warning=self.warning
        )

    def result(self, calendar: Calendar, seconds: float) -> ModelResult:
        snapshot, held = self.snapshot, self.held()
        if self.tally.is_unchanged:
            why = "its inputs have not changed since it was built, so its time is only recorded"
            result = ModelResult.skipped(
                Reason.UNCHANGED,
                nothing_done(display_name(snapshot), False, why),
                model=snapshot.name,
                audits=self.tally.audit_summary(),
            )
        elif self.tally.intervals:
            result = self._success(seconds)
            if held:
                result = replace(result, summary=f"{result.summary} The rest must wait: {held[1]}.")
        else:
            reason, why = held or (Reason.UP_TO_DATE, "it has all that is due in this run")
            summary = nothing_done(display_name(snapshot), is_only_audited(snapshot), why)
            result = ModelResult.skipped(
                reason, summary, model=snapshot.name, cron=snapshot.node.cron
            )
        if held:
            lacking = times.subtract(self.split.wanted, self.tally.intervals)
            lacks_window = times.overlaps(calendar.own_time(snapshot), lacking)
            can_wait = held[0] is Reason.WAITING_ON_SIGNAL or self.split.can_wait
            is_outdated = bool(times.intersect(lacking, calendar.changed(snapshot)))
            result = replace(
                result,
                is_held=lacks_window or can_wait or is_outdated,
                lacks_window=lacks_window,
                held_by=held[0],
                why_held=held[1],
                can_wait=can_wait,
                awaited_dags=self.awaited_dags,
            )
        if not (gaps := calendar.gaps(snapshot)):
            return result
        older = [gap for gap in gaps if not times.overlaps(gap, self.split.wanted)]
        left = f" An older gap is left alone: {times.describe(older)}." if older else ""
        overdue = (times.now() - calendar.due_at(snapshot, gaps[0])) / 1000
        return replace(
            result,
            summary=result.summary + left,
            missing=times.merge(gaps),
            overdue_seconds=overdue,
        )

    def _success(self, seconds: float) -> ModelResult:
        tally, audits = self.tally, self.tally.audit_summary()
        verb = "Audited" if is_only_audited(self.snapshot) else "Loaded"
        rows = f", {counted(sum(tally.rows), 'row')}" if tally.rows else ""
        summary = (
            f"{verb} {display_name(self.snapshot)}: {times.describe(tally.intervals)}{rows}, "
            f"in {duration(seconds)}."
        )
        if warned := [name for name, audit in audits.items() if audit.failing_rows]:
            summary += f" Audits that warn: {listed(warned)}."
        return ModelResult(
            summary,
            model=self.snapshot.name,
            intervals=times.merge(tally.intervals),
            audits=audits,
            duration_ms=round(seconds * 1000),
            rows=sum(tally.rows) if tally.rows else None,
        )

"""What is behind and why, for the status page, the status task and `--status`.

It works from what state held of each model, and needs neither SQLMesh nor Airflow.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from enum import Enum
from functools import lru_cache
from typing import Any

from sqlmesh_dag_generator.common import times
from sqlmesh_dag_generator.common.formatting import listed
from sqlmesh_dag_generator.common.ticks import Cron, Ticks
from sqlmesh_dag_generator.common.times import Span
from sqlmesh_dag_generator.graph.model import IntervalUnit
from sqlmesh_dag_generator.protocol.messages import ModelState


class State(str, Enum):
    """Worst first."""

    FAILED = "failed"
    HELD = "held"
    LATE = "late"
    NOT_DEPLOYED = "not deployed"
    LOADING = "loading"
    CURRENT = "current"


@dataclass(frozen=True)
class Cause:
    state: State
    text: str
    #: Where to read more.
    log: Any = None
    #: What is said of the models that wait for this one. Without it, they have their own causes.
    passed_on: str | None = None
    #: If not, a parent's cause may well be the real one.
    is_certain: bool = False

    def downstream(self) -> Cause:
        return Cause(State.HELD, self.passed_on or self.text, self.log, self.passed_on)


@dataclass(eq=False)
class Freshness:
    """One model. Its `state` is None if it is not deployed."""

    id: str
    name: str
    state: ModelState | None
    #: The ids of the models that it reads.
    inputs: Collection[str] = ()
    #: The whole intervals that have come due and are not recorded, and when the first came due.
    gaps: list[Span] = field(default_factory=list)
    overdue_since: int | None = None

    def measure(self, now: int) -> Freshness:
        if state := self.state:
            cron, unit = (state.cron, state.zone), _boundaries(state.unit)
            end = min(_latest(unit, _latest(cron, now)), state.last or now)
            due = [(state.first, end)] if state.first < end else []
            self.gaps = times.subtract(due, state.recorded)
            if self.gaps:
                self.overdue_since = _after(cron, _after(unit, self.gaps[0][0]) - 1000)
        return self

    @property
    def missing_intervals(self) -> int:
        return count_intervals(self.state, self.gaps) if self.state else 0

    def cause(self, state: State, words: str, log: Any = None, certain: bool = True) -> Cause:
        """Returns a cause of its own, whose `words` follow "Its" or "whose"."""
        words = words.rstrip(".")
        return Cause(state, f"Its {words}.", log, f"Waits for {self.name}, whose {words}.", certain)

    def likely_cause(self, signals: Collection[str]) -> Cause:
        """Returns what state alone suggests, where no task's log or outcome is at hand."""
        if self.state and self.state.due_again:
            words = (
                "rows failed an audit (see the task's log), or are due again after a restatement "
                "or a parent's late data"
            )
        elif signals:
            words = f"signal {listed(signals)} may not be ready"
        else:
            words = "own task failed or has not run"
        return self.cause(State.LATE, words, certain=False)


def trace_to_roots(behind: Collection[Freshness], own: Mapping[str, Cause]) -> dict[str, Cause]:
    """Gives each model the cause of the ancestor that lacks the same time, or else its own."""
    found, readers = dict(own), defaultdict(list)
    by_id = {model.id: model for model in behind}
    for reader in behind:
        for parent in filter(None, map(by_id.get, reader.inputs)):
            if times.intersect(reader.gaps, parent.gaps):
                readers[parent.id].append(reader)

    held = {reader.id for each in readers.values() for reader in each}

    def precedence(model: Freshness) -> tuple[bool, int, bool]:
        cause = own[model.id]
        return not cause.is_certain, list(State).index(cause.state), model.id in held

    settled: set[str] = set()
    for root in sorted((model for model in behind if own[model.id].passed_on), key=precedence):
        waiting = [] if root.id in settled else [root]
        for parent in waiting:
            for reader in readers[parent.id]:
                if reader.id not in settled and not own[reader.id].is_certain:
                    settled.add(reader.id)
                    found[reader.id] = own[root.id].downstream()
                    waiting.append(reader)
    return found


def whole_intervals(state: ModelState, span: Span) -> Span:
    """Widens it to the model's intervals, and cuts it off at the model's start."""
    unit = _boundaries(state.unit)
    return _latest(unit, max(span[0], state.first)), _after(unit, span[1] - 1000)


def whole_periods(state: ModelState, span: Span) -> Span:
    """Widens it to all that came due together with any of it."""
    unit, cron = _boundaries(state.unit), (state.cron, state.zone)
    first, last = (_after(cron, _after(unit, at) - 1000) for at in (span[0], span[1] - 1000))
    start = _latest(unit, _latest(cron, first - 1000))
    return min(start, span[0]), max(_latest(unit, last), span[1])


def count_intervals(state: ModelState, spans: Collection[Span]) -> int:
    return sum(_count(span, IntervalUnit(state.unit).minutes) for span in spans)


@lru_cache
def _boundaries(unit: str) -> Cron:
    return IntervalUnit(unit).cron, "UTC"


def _count(gap: Span, minutes: int) -> int:
    if minutes < IntervalUnit.MONTH.minutes:
        return round((gap[1] - gap[0]) / (60_000 * minutes))
    start, end = map(times.to_datetime, gap)
    months = 12 * (end.year - start.year) + end.month - start.month
    return months if minutes == IntervalUnit.MONTH.minutes else months // 12


@lru_cache(maxsize=1024)
def _latest(cron: Cron, moment: int) -> int:
    return times.to_millis(Ticks((cron,)).latest(times.to_datetime(moment)))


@lru_cache(maxsize=1024)
def _after(cron: Cron, moment: int) -> int:
    return times.to_millis(Ticks((cron,)).after(times.to_datetime(moment)))

"""Finds the time for which a source has got rows since its readers loaded it.

No row's timestamp is compared with the time of a load, since the two come from different clocks,
and a row can commit long after its timestamp. Each search instead counts the rows that arrived in
the last day or two, by their own time and their hour of arrival. The next one compares the counts.
"""

from __future__ import annotations

import logging
from dataclasses import dataclass
from functools import reduce
from typing import Any

from sqlglot import exp
from sqlglot.optimizer.normalize_identifiers import normalize_identifiers
from sqlmesh.core.engine_adapter.base import EngineAdapter
from sqlmesh.core.snapshot import Snapshot
from sqlmesh.utils.date import to_time_column, to_timestamp

from sqlmesh_dag_generator.common import times
from sqlmesh_dag_generator.common.formatting import did_you_mean, unquoted
from sqlmesh_dag_generator.common.times import Span
from sqlmesh_dag_generator.engine.intervals.calendar import Calendar
from sqlmesh_dag_generator.engine.intervals.deployment import Deployment, display_name
from sqlmesh_dag_generator.engine.intervals.planner import holds_rows
from sqlmesh_dag_generator.engine.intervals.spread import Spread, has_changed
from sqlmesh_dag_generator.engine.records import Kind, Row
from sqlmesh_dag_generator.engine.records.claims import expiry
from sqlmesh_dag_generator.engine.records.marks import add_marks
from sqlmesh_dag_generator.engine.session.context import Session
from sqlmesh_dag_generator.errors import ConfigError
from sqlmesh_dag_generator.graph.files import digest
from sqlmesh_dag_generator.protocol.messages import WarningKind
from sqlmesh_dag_generator.protocol.requests import ChangeKind, FindLateRows
from sqlmesh_dag_generator.protocol.results import Result

log = logging.getLogger(__name__)

#: How long after its `loaded_at` a row may commit.
_MARGIN = times.DAY
_UNITS = {"MINUTE": 60_000, "HOUR": 3_600_000}

#: By the rows' own time and their hour of arrival: how many there are, and the latest arrival.
Counts = dict[tuple[int, int], tuple[int, int]]


def find_late_rows(session: Session, request: FindLateRows) -> Result:
    deployment = Deployment.settled(session, request.policy.plan_wait_seconds)
    name = unquoted(request.source)
    readers = [
        s
        for s in deployment.read(n for n in request.models if n in deployment)
        if not s.is_external
    ]
    if session.environment != "prod" or not readers:
        return Result(
            f"{name} is searched for late rows only where prod has a model that reads it."
        )
    declared = deployment.entries.get(request.source, {}).get("model_gateway")
    adapter = session.evaluator.get_adapter(declared or readers[0].model_gateway)
    if not adapter.table_exists(request.source):
        return Result(f"{name} does not exist yet.")
    source = _Source(adapter, request, readers)
    key = digest([request.column, request.loaded_at, source.length])[:32]

    with session.locks.hold(f"the late rows of {name}", "late rows", request.source):
        stored = session.records.read(Kind.ARRIVALS, names=[request.source], holder=key)
        if stored:
            since = stored[0].payload["since"]
            known = {(at, hour): (n, last) for at, hour, n, last in stored[0].payload["counts"]}
            counts = source.counts(since)
            changed = [cell for cell, count in counts.items() if known.get(cell) != count]
        else:
            # All that may have arrived since the readers' last load, whichever clock is right.
            loads = [
                each.last_altered_ts or each.created_ts for each in readers if each.evaluatable
            ]
            first = max(min([source.newest(), *loads]) - _MARGIN, 0)
            counts = source.counts(since := _midnight(first))
            changed = [cell for cell, (_, last) in counts.items() if last > first]
        spans = times.merge((at, at + source.length) for at, _ in changed)

        # After the search, so that a reader which has begun to load meanwhile counts too.
        deployment.refresh(readers)
        calendar = Calendar(deployment, request.window)
        tops = {each: spans for each in readers if has_changed(calendar, each, spans)}
        if tops and (oldest := source.oldest_before(min(hour for _, hour in changed))):
            tops = {each: _without_purged(session, calendar, each, spans, oldest) for each in tops}
            # A view must not pass on what a table behind it has refused.
            spans = reduce(times.intersect, tops.values(), spans)
            tops = {each: spans if each.is_view else own for each, own in tops.items()}
        if tops := {each: own for each, own in tops.items() if own}:
            why = f"{name} has got late rows"
            spread = Spread(session, calendar, ChangeKind.INGEST, why, heeds_keep=False)
            add_marks(session.table_records, spread.marks(tops))

        # A timestamp in the future must not move the search past the rows that are yet to come.
        newest = min(max((last for _, last in counts.values()), default=0), times.now())
        since = max(since, _midnight(newest - _MARGIN))
        recent = [[*cell, *count] for cell, count in sorted(counts.items()) if cell[1] >= since]
        payload = {"since": since, "counts": recent}
        session.records.add([Row(Kind.ARRIVALS, request.source, key, payload, expiry(readers[0]))])
        session.records.delete(stored)
    late = times.intersect(spans, (span for each in tops for span in calendar.written(each)))
    return Result(
        f"{name} has {f'late rows in {times.describe(late)}' if tops else 'no late rows'}."
    )


def _without_purged(
    session: Session, calendar: Calendar, reader: Snapshot, spans: list[Span], oldest: int
) -> list[Span]:
    """`oldest` is where the source's other rows begin. Before that, it has only the late ones."""
    early = [calendar.fitted(reader, span) for span in times.intersect(spans, [(0, oldest)])]
    parts = times.intersect(early, [(0, oldest)])
    if not (
        lost := [span for span in parts if holds_rows(session, calendar.deployment, reader, span)]
    ):
        return spans
    text = (
        f"{display_name(reader)} keeps its rows for {times.describe(lost)}, since its source has "
        "late rows for that time and no longer has the others. To load them, copy that time into "
        "the source again, and restate it (create_restate_task)."
    )
    log.warning("%s", text)
    session.warn(WarningKind.STALE_INPUT, reader.name, text)
    return times.subtract(spans, [calendar.fitted(reader, span) for span in lost])


def _midnight(moment: int) -> int:
    return moment // times.DAY * times.DAY


@dataclass
class _Column:
    value: exp.Expression
    kind: exp.DataType

    @property
    def is_date(self) -> bool:
        return self.kind.is_type("date", "date32")

    def truncated(self, unit: str) -> exp.Expression:
        if self.is_date:
            return self.value.copy()
        return exp.TimestampTrunc(this=self.value.copy(), unit=exp.var(unit))


class _Source:
    """The search is bounded by both columns, so that either can prune the table's partitions."""

    def __init__(
        self, adapter: EngineAdapter, request: FindLateRows, readers: list[Snapshot]
    ) -> None:
        self._adapter, self._name = adapter, request.source
        self._types = adapter.columns(request.source)
        self._time = self._column(request.column, "column")
        self._arrival = self._column(request.loaded_at, "loaded_at")
        self._oldest = _midnight(times.now() - request.days * times.DAY)
        is_fine = any(each.node.interval_unit.is_minute for each in readers)
        self._unit = "MINUTE" if is_fine else "HOUR"
        #: The time that one count stands for.
        self.length = times.DAY if self._time.is_date else _UNITS[self._unit]

    def newest(self) -> int:
        [(value,)] = self._fetch(exp.select(exp.Max(this=self._arrival.value.copy())))
        return to_timestamp(value) if value else 0

    def oldest_before(self, arrival: int) -> int:
        """Returns the first day of the rows that arrived before then, or 0."""
        query = exp.select(exp.Min(this=self._time.value.copy()))
        [(value,)] = self._fetch(query.where(exp.not_(self._from(self._arrival, arrival))))
        return _midnight(to_timestamp(value)) if value else 0

    def counts(self, since: int) -> Counts:
        keys = [self._time.truncated(self._unit), self._arrival.truncated("HOUR")]
        query = exp.select(*keys, "COUNT(*)", exp.Max(this=self._arrival.value.copy()))
        query = query.where(self._from(self._arrival, since)).group_by(
            *(key.copy() for key in keys)
        )
        found = {
            (to_timestamp(at), to_timestamp(hour)): (int(count), to_timestamp(last))
            for at, hour, count, last in self._fetch(query)
        }
        # In a zone that is half an hour off, the first hour would be counted only in part.
        return {cell: count for cell, count in found.items() if cell[1] >= since}

    def _fetch(self, query: exp.Select) -> list[Any]:
        query = query.from_(exp.to_table(self._name)).where(self._from(self._time, self._oldest))
        return self._adapter.fetchall(query, quote_identifiers=True)

    def _from(self, column: _Column, moment: int) -> exp.Expression:
        start = to_time_column(times.to_datetime(moment), column.kind, self._adapter.dialect)
        return exp.GTE(this=column.value.copy(), expression=start)

    def _column(self, written: str, key: str) -> _Column:
        dialect, source = self._adapter.dialect, unquoted(self._name)
        name = normalize_identifiers(exp.parse_identifier(written, dialect), dialect=dialect).name
        found = (
            name if name in self._types else {n.lower(): n for n in self._types}.get(name.lower())
        )
        if not found:
            hint = did_you_mean(name, self._types) or " Correct it under sources."
            raise ConfigError(f'{source} has no column "{written}", which its {key} names.{hint}')
        column, kind = exp.column(found, quoted=True), self._types[found]
        if kind.is_type(*exp.DataType.TEXT_TYPES):
            return _Column(exp.cast(column, "timestamp"), exp.DataType.build("timestamp"))
        if not kind.is_type(*exp.DataType.TEMPORAL_TYPES):
            raise ConfigError(
                f"To find late rows, the {key} of {source} must be a date or a time, and "
                f"{written} is {kind.sql(dialect)}. Under sources, name another column."
            )
        return _Column(column, kind)

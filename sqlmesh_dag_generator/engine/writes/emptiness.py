"""Keeps an automatic reload from replacing an interval's rows with none."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from sqlglot import exp
from sqlmesh.utils.date import make_inclusive

from sqlmesh_dag_generator.common import times
from sqlmesh_dag_generator.common.times import Span
from sqlmesh_dag_generator.engine.internals.connections import as_queries
from sqlmesh_dag_generator.engine.writes.tables import Target

#: The most intervals that one query asks about.
_CHUNK = 500


class TimeColumn:
    """Asks a table with a time column, or the rows that are meant for it, about its intervals."""

    def __init__(self, target: Target) -> None:
        self._target, self._adapter, self._model = target, target.adapter, target.snapshot.model
        self._columns = self._adapter.columns(target.table)

    def within(self, span: Span) -> exp.Expression:
        """The same condition as SQLMesh deletes by."""
        assert self._model.time_column
        ends = make_inclusive(*span, self._adapter.dialect)
        low, high = (self._model.convert_to_time_column(end, self._columns) for end in ends)
        return self._model.time_column.column.between(low, high)

    def in_table(self, spans: Sequence[Span]) -> list[Span]:
        """Returns those of the sorted spans in which the table has a row."""
        return self._having_rows(self._target.table, spans)

    def in_result(self, query_or_df: Any, spans: Sequence[Span]) -> list[Span]:
        found: set[Span] = set()
        for query in as_queries(self._adapter, query_or_df, self._columns, self._target.table):
            found.update(self._having_rows(query.subquery("result"), spans))
        return sorted(found)

    def _having_rows(self, source: exp.Expression, spans: Sequence[Span]) -> list[Span]:
        found = []
        for at in range(0, len(spans), _CHUNK):
            some = spans[at : at + _CHUNK]
            cases = [exp.If(this=self.within(s), true=exp.convert(n)) for n, s in enumerate(some)]
            query = exp.select(exp.Case(ifs=cases).as_("n")).distinct().from_(source.copy())
            query = query.where(self.within((some[0][0], some[-1][1])))
            rows = self._adapter.fetchall(query, quote_identifiers=True)
            found += [some[int(n)] for (n,) in rows if n is not None]
        return sorted(found)


class EmptinessGuard:
    """For one try to write one batch of a time-range model, which has had these intervals."""

    def __init__(self, target: Target, intervals: list[Span]) -> None:
        self._target, self._intervals = target, intervals
        #: The intervals that keep their rows, since the model gave none for them.
        self.kept: list[Span] = []

    def to_replace(self, query_or_df: Any, batch: Span) -> list[Span]:
        column = TimeColumn(self._target)
        if at_risk := column.in_table(self._intervals):
            self.kept = sorted({*at_risk} - {*column.in_result(query_or_df, at_risk)})
        return times.subtract([batch], self.kept)

    def before_append(self, query_or_df: Any) -> None:
        """A Python model may give an interval's rows only in a later DataFrame."""
        if not self.kept:
            return
        column = TimeColumn(self._target)
        given = column.in_result(query_or_df, self.kept)
        for span in times.merge(given):
            self._target.adapter.delete_from(self._target.table, column.within(span))
        self.kept = sorted({*self.kept} - {*given})

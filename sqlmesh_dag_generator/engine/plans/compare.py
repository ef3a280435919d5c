"""Counts how the rows of two versions of a table differ. No value leaves the warehouse."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from sqlglot import exp
from sqlmesh.core.snapshot import Snapshot
from sqlmesh.utils.date import make_inclusive

from sqlmesh_dag_generator.common import times
from sqlmesh_dag_generator.common.times import Span
from sqlmesh_dag_generator.protocol.results import RowDiff

#: A table with a time column is compared over its last days, and any other whole, up to a size.
WINDOW_DAYS = 7
MOST_ROWS = 10_000_000

_Type = exp.DataType
#: Some engines cannot group by these.
_UNGROUPABLE = {*_Type.NESTED_TYPES, _Type.Type.JSON, _Type.Type.GEOGRAPHY, _Type.Type.GEOMETRY}


@dataclass
class Table:
    """One version of a model, and the time that its table has."""

    snapshot: Snapshot
    adapter: Any
    name: str
    intervals: list[Span]

    @cached_property
    def columns(self) -> dict[str, exp.DataType]:
        return self.adapter.columns(self.name)

    def count(self) -> int:
        query = exp.select("COUNT(*)").from_(exp.to_table(self.name))
        return int(self.adapter.fetchall(query, quote_identifiers=True)[0][0])

    def rows_in(self, window: Span | None, projections: list[Any]) -> exp.Select:
        query, model = exp.select(*projections).from_(exp.to_table(self.name)), self.snapshot.model
        if not (window and model.time_column):
            return query
        ends = make_inclusive(*window, self.adapter.dialect)
        low, high = (model.convert_to_time_column(end, self.columns) for end in ends)
        return query.where(model.time_column.column.between(low, high))


def window_of(before: Table, after: Table) -> Span | None:
    """Returns the last days that both have, in whole intervals. None if they share no time."""
    if not (common := times.intersect(before.intervals, after.intervals)):
        return None
    start, end = common[-1]
    unit = after.snapshot.node.interval_unit
    return max(start, times.to_millis(unit.cron_floor(end - WINDOW_DAYS * times.DAY))), end


def differences(before: Table, after: Table, window: Span | None) -> RowDiff | None:
    """Returns None if the tables have no column in common."""
    if not (common := [name for name in after.columns if name in before.columns]):
        return None
    grain = _grain(after.snapshot, common) or _grain(before.snapshot, common)
    # Under names of ours, which no column of the model can clash with.
    aliases = {name: f"c{number}" for number, name in enumerate(common)}

    def side(table: Table, old: int) -> exp.Select:
        values = [_comparable(n, before.columns, after.columns).as_(aliases[n]) for n in common]
        counts = [exp.Literal.number(old).as_("b"), exp.Literal.number(1 - old).as_("a")]
        return table.rows_in(window, [*values, *counts])

    keys = [aliases[name] for name in grain]
    both = exp.union(side(before, 1), side(after, 0), distinct=False).subquery("both_sides")
    # Equal rows are counted together, and then those of each key, so NULLs and duplicates count.
    by_row = exp.select(*keys, "SUM(b) AS n_b", "SUM(a) AS n_a").from_(both)
    by_key = exp.select("SUM(n_b) AS b", "SUM(n_a) AS a", f"{_fewer('n_b', 'n_a')} AS equal_rows")
    by_key = by_key.from_(by_row.group_by(*aliases.values()).subquery("by_row")).group_by(*keys)
    query = exp.select("SUM(equal_rows)", _fewer("b", "a"), "SUM(b)", "SUM(a)")
    query = query.from_(by_key.subquery("by_key"))
    [counts] = after.adapter.fetchall(query, quote_identifiers=True)
    equal, paired, old, new = (int(count or 0) for count in counts)
    paired = paired if grain else equal
    return RowDiff(window, grain, equal, paired - equal, new - paired, old - paired)


def _fewer(one: str, other: str) -> str:
    return f"SUM(CASE WHEN {one} < {other} THEN {one} ELSE {other} END)"


def _grain(snapshot: Snapshot, common: list[str]) -> list[str]:
    model, by_lower = snapshot.model, {name.lower(): name for name in common}
    for grain in (*model.grains, exp.Tuple(expressions=[e.copy() for e in model.unique_key])):
        names = [column.name.lower() for column in grain.find_all(exp.Column)]
        if names and by_lower.keys() >= {*names}:
            return [by_lower[name] for name in dict.fromkeys(names)]
    return []


def _comparable(name: str, *tables: Mapping[str, exp.DataType]) -> exp.Expression:
    column, kinds = exp.column(name, quoted=True), {each[name].this for each in tables}
    families = (_Type.NUMERIC_TYPES, _Type.TEXT_TYPES)
    is_alike = len(kinds) == 1 or any(kinds <= family for family in families)
    return column if is_alike and not kinds & _UNGROUPABLE else exp.cast(column, "TEXT")

"""What a model's SQL shows about the time that it reads. Python and Jinja show next to nothing."""

from __future__ import annotations

import re
from typing import Any

from sqlglot import exp
from sqlmesh.core.dialect import MacroVar
from sqlmesh.core.snapshot import Snapshot

_MACRO = r"(@\{?|\{\{[^}]*\b)%s_(d[st]|ts|date|epoch|millis|hour)"
_START, _END, _NOW = (re.compile(_MACRO % word, re.I) for word in ("start", "end", "execution"))
_IS_INCREMENTAL = re.compile(r"\bis_incremental\s*\(")
_SHIFTS = (exp.Sub, exp.DateAdd, exp.DateSub, exp.DatetimeSub, exp.TimestampSub, exp.TsOrDsAdd)
_ARITHMETIC = (
    *_SHIFTS,
    exp.Add,
    exp.TimestampAdd,
    exp.AddMonths,
    exp.DateTrunc,
    exp.TimestampTrunc,
)
_RANGES = (exp.Between, exp.LT, exp.LTE, exp.GT, exp.GTE)
_RANKS = ("rownumber", "rank", "denserank", "anonymous")


def sql_of(snapshot: Snapshot) -> exp.Query | None:
    """Returns the query as it was written, with its macros."""
    query = getattr(snapshot.model, "query", None)
    return query if isinstance(query, exp.Query) else None


def filters_on_window(snapshot: Snapshot) -> bool:
    """Whether its query keeps to both ends of its batch, so that two batches share no rows."""
    if query := sql_of(snapshot):
        return _filters_on(query, _START) and _filters_on(query, _END)
    jinja = getattr(snapshot.model, "query", None)
    return bool(jinja) and _names(jinja, _START) and _names(jinja, _END)


def copies_current_state(snapshot: Snapshot) -> bool:
    """Whether it stamps its input, as that is now, with the batch's time. It cannot do so later."""
    query, column = sql_of(snapshot), snapshot.model.time_column
    if not (query and column) or _filters_on(query, _START) or _filters_on(query, _END):
        return False
    stamps = (
        each
        for each in query.find_all(exp.Alias)
        if each.alias.lower() == column.column.name.lower()
    )
    return bool(query.find(exp.Table)) and any(
        not each.find(exp.Column) and any(_names(each, macro) for macro in (_START, _END, _NOW))
        for each in stamps
    )


def sums_its_batch(snapshot: Snapshot) -> bool:
    """Whether a longer batch may give other values than the last of several short ones."""
    query = sql_of(snapshot)
    found = query.find_all(exp.AggFunc) if query else ()
    return not query or any(
        each.key not in ("max", "argmax", "anyvalue", *_RANKS) for each in found
    )


def reads_earlier_time(snapshot: Snapshot) -> bool:
    """Whether a row depends on input from before that row's own interval."""
    if not (query := sql_of(snapshot)):
        return False
    starts = (each for each in query.find_all(MacroVar) if each.name.lower().startswith("start_"))
    if any(isinstance(_past_casts(start), _ARITHMETIC) for start in starts):
        return True
    if any(map(_compares_two_times, query.find_all(exp.EQ, *_RANGES))):
        return True

    def sees_all_time(node: exp.Expression) -> bool:
        return not _is_limited(
            node.parent_select, {c.alias: c.this for c in query.find_all(exp.CTE)}
        )

    windows = [each for each in query.find_all(exp.Window) if sees_all_time(each)]
    if not snapshot.is_incremental:
        return any(each.args.get("order") and each.this.key not in _RANKS for each in windows)
    if query.find(exp.AggFunc) and not _filters_on(query, _START):
        return True
    return bool(windows) or any(map(sees_all_time, query.find_all(exp.Min)))


def _is_limited(select: Any, ctes: dict[str, Any]) -> bool:
    """Whether this SELECT, or one that it reads from, filters on the batch's start."""
    parts = (
        [part for key, part in select.args.items() if key not in ("with", "with_")]
        if select
        else []
    )
    nodes = [n for part in parts for n in (part if isinstance(part, list) else [part])]
    for node in (node for node in nodes if isinstance(node, exp.Expression)):
        if _filters_on(node, _START):
            return True
        for name in {table.name for table in node.find_all(exp.Table)} & ctes.keys():
            if _is_limited(ctes[name], {key: cte for key, cte in ctes.items() if key != name}):
                return True
    return False


def _filters_on(node: Any, macro: re.Pattern[str]) -> bool:
    conditions = [*node.find_all(exp.Where, exp.Having, exp.Qualify)]
    conditions += filter(None, (join.args.get("on") for join in node.find_all(exp.Join)))
    # A table function, such as one that makes a series, takes the ends as its arguments.
    conditions += [t for t in node.find_all(exp.Table, exp.Unnest) if not t.name]
    return any(_names(condition, macro) for condition in conditions)


def _names(node: Any, macro: re.Pattern[str]) -> bool:
    return bool(macro.search(node.sql(comments=False)))


def _past_casts(node: Any) -> Any:
    while isinstance(node.parent, (exp.Cast, exp.Paren, exp.Date, exp.TsOrDsToDate)):
        node = node.parent
    return node.parent


def _compares_two_times(comparison: Any) -> bool:
    """As a self-join does, in `a.day BETWEEN b.day - 6 AND b.day` or `a.day <= b.day`."""
    columns = {(column.table, column.name) for column in comparison.find_all(exp.Column)}
    if len({table for table, _ in columns}) < 2:
        return False
    is_same_column = len({name for _, name in columns}) == 1
    is_shifted = comparison.find(exp.Interval, *_SHIFTS)
    return bool(is_shifted or (is_same_column and isinstance(comparison, _RANGES)))


def loads_only_new_rows(snapshot: Snapshot) -> bool:
    """Whether it filters by dbt's `is_incremental()`, and not on the time of its batch."""
    jinja = None if sql_of(snapshot) else getattr(snapshot.model, "query", None)
    return bool(jinja) and _names(jinja, _IS_INCREMENTAL) and not filters_on_window(snapshot)

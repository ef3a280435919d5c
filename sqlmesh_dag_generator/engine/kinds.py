"""What a model's kind and its query say about loading time again."""

from __future__ import annotations

import re
from enum import Enum, auto
from typing import Any

from sqlglot import exp
from sqlmesh.core.dialect import MacroVar
from sqlmesh.core.snapshot import Snapshot


class Reload(Enum):
    """What a model can do when its input changes for time that it has loaded."""

    ANY_TIME = auto()
    #: It merges that time again, and then all that it has after it.
    REPLAY = auto()
    #: It replaces no rows, so it loads only the time that had none.
    WHERE_EMPTY = auto()
    NEVER = auto()


def reload_of(snapshot: Snapshot) -> Reload:
    if not has_rows(snapshot) or snapshot.depends_on_self:
        return Reload.NEVER
    model = snapshot.model
    if is_append(snapshot):
        return Reload.WHERE_EMPTY
    if snapshot.disable_restatement:
        is_plain = snapshot.is_incremental_by_time_range and not model.lookback
        return Reload.WHERE_EMPTY if is_plain else Reload.NEVER
    if snapshot.is_incremental_by_unique_key:
        return Reload.NEVER if model.when_matched or model.merge_filter else Reload.REPLAY
    is_replaced = snapshot.is_incremental_by_time_range or is_rebuilt_whole(snapshot)
    return Reload.ANY_TIME if is_replaced else Reload.NEVER


def has_rows(snapshot: Snapshot) -> bool:
    """Whether it has a table or a view whose rows come from its input."""
    return snapshot.is_model and not (snapshot.is_symbolic or snapshot.is_seed)


def is_append(snapshot: Snapshot) -> bool:
    return snapshot.is_incremental_unmanaged and not getattr(
        snapshot.model.kind, "insert_overwrite", False
    )


def is_rebuilt_whole(snapshot: Snapshot) -> bool:
    return snapshot.is_full or snapshot.is_view or snapshot.is_managed


def is_sliced(snapshot: Snapshot) -> bool:
    """Whether a load adds the rows of its own time, so that a reader of that time must have it."""
    return snapshot.is_model and (
        snapshot.is_incremental_by_time_range
        or snapshot.is_incremental_by_partition
        or snapshot.is_incremental_unmanaged
    )


def follows_input(snapshot: Snapshot) -> bool:
    return reload_of(snapshot) is Reload.ANY_TIME


def must_wait_for_input(snapshot: Snapshot) -> bool:
    """Whether it must not pass a coarser parent, since it could not load that time again."""
    return has_rows(snapshot) and not follows_input(snapshot)


_START = re.compile(r"(@\{?|\{\{[^}]*\b)start_(d[st]|ts|date|epoch|millis|hour)", re.I)
_ARITHMETIC = (
    exp.Add,
    exp.Sub,
    exp.DateAdd,
    exp.DateSub,
    exp.DatetimeAdd,
    exp.DatetimeSub,
    exp.TimestampAdd,
    exp.TimestampSub,
    exp.TsOrDsAdd,
    exp.AddMonths,
    exp.DateTrunc,
    exp.TimestampTrunc,
)
_RANGES = (exp.Between, exp.LT, exp.LTE, exp.GT, exp.GTE)


def filters_on_start(snapshot: Snapshot) -> bool:
    """Whether its query names the start of its batch, so that two batches give different rows."""
    query = getattr(snapshot.model, "query", None)
    return bool(query and _START.search(query.sql(comments=False)))


def reads_earlier_time(snapshot: Snapshot) -> bool:
    """Whether its SQL shows that a row depends on input from before that row's own interval.

    A wrong yes costs a needless reload. Python and Jinja show nothing.
    """
    query = getattr(snapshot.model, "query", None)
    if not isinstance(query, exp.Query):
        return False
    starts = (each for each in query.find_all(MacroVar) if each.name.lower().startswith("start_"))
    if any(isinstance(_past_casts(start), _ARITHMETIC) for start in starts):
        return True
    if any(map(_compares_two_times, query.find_all(exp.EQ, *_RANGES))):
        return True
    if filters_on_start(snapshot):
        return False
    is_running = any(w.args.get("order") and _is_running(w) for w in query.find_all(exp.Window))
    return is_running or (is_sliced(snapshot) and bool(query.find(exp.Group, exp.Window)))


def reads_only_own_time(snapshot: Snapshot) -> bool:
    """Whether it can load new time while older time of a parent is outdated.

    A table that is rebuilt whole can, since it is rebuilt again once that time is reloaded.
    """
    if not snapshot.is_model or is_rebuilt_whole(snapshot):
        return snapshot.is_model
    is_sql = isinstance(getattr(snapshot.model, "query", None), exp.Query)
    return is_sql and not (snapshot.model.lookback or reads_earlier_time(snapshot))


def _past_casts(node: Any) -> Any:
    while isinstance(node.parent, (exp.Cast, exp.Paren, exp.Date, exp.TsOrDsToDate)):
        node = node.parent
    return node.parent


def _compares_two_times(comparison: Any) -> bool:
    """As a self-join does, in `a.day BETWEEN b.day - 6 AND b.day` or `a.day <= b.day`."""
    columns = {(column.table, column.name) for column in comparison.find_all(exp.Column)}
    if len({table for table, _ in columns}) < 2:
        return False
    is_shifted = comparison.find(exp.Interval, exp.Sub, exp.DateAdd, exp.DateSub)
    is_same_column = len({name for _, name in columns}) == 1
    return bool(is_shifted or (is_same_column and isinstance(comparison, _RANGES)))


def _is_running(window: exp.Window) -> bool:
    return window.this.key not in ("rownumber", "rank", "denserank", "anonymous")

"""Marks: time of a table that must be loaded, whatever state says and whatever the recovery bound.

SQLMesh's own pending restatements will not do. It ignores them under `disable_restatement`, and
erases them by the clock, when it records an interval or compacts. A mark of ours ends only with
a batch that knew of it before it began to read.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from enum import Enum
from typing import Any

from sqlmesh.core.snapshot import Snapshot

from sqlmesh_dag_generator.common import times
from sqlmesh_dag_generator.common.times import Span
from sqlmesh_dag_generator.engine.kinds import Reload, is_rebuilt_whole, reload_of
from sqlmesh_dag_generator.engine.records import Kind, Records, Row

#: The rows about a table. They last until the janitor finds that its version is gone.
TABLE_KINDS = (
    Kind.MARK,
    Kind.WRITE,
    Kind.REJECTED,
    Kind.NO_TRANSACTION,
    Kind.INPUT,
    Kind.EMPTY,
    Kind.STANDBY,
    Kind.ABANDONED,
    Kind.BUILD,
)
_NEVER = 2**53


class Cause(str, Enum):
    #: A batch for this time has begun, and has not been recorded.
    LOAD = "load"
    #: Its input has changed for this time. Such a reload never replaces rows with none.
    INPUT = "input"
    #: A person, or the model's `auto_restatement_cron`, has asked for it.
    RESTATE = "restate"


def table_key(snapshot: Any, is_deployable: bool = True) -> str:
    """Tells a model's tables apart. A preview shares its version with the deployed table."""
    return snapshot.version if is_deployable else f"{snapshot.dev_version}__dev"


def table_row(kind: Kind, name: str, key: str, **payload: Any) -> Row:
    return Row(kind, name, key, payload, _NEVER)


def mark(
    name: str, key: str, cause: Cause, spans: Iterable[Span], why: str = "", run: str = ""
) -> Row:
    """`why` is for the log. The tasks of `run` load the time even if it lies past their window."""
    more = {field: value for field, value in (("why", why), ("run", run)) if value}
    return table_row(Kind.MARK, name, key, cause=cause.value, spans=times.merge(spans), **more)


def spans_of(row: Row, key: str = "spans") -> list[Span]:
    return [(start, end) for start, end in row.payload[key]]


def marked(rows: Iterable[Row], *causes: Cause) -> list[Span]:
    own = (row for row in rows if row.kind is Kind.MARK and row.payload["cause"] in causes)
    return times.merge(span for row in own for span in spans_of(row))


def marked_by(rows: Iterable[Row], run: str, *causes: Cause) -> list[Span]:
    return marked((row for row in rows if row.payload.get("run") == run), *causes)


def add_marks(records: Records, new: list[Row]) -> None:
    """Also deletes the marks that the new ones cover, so that a table's marks do not pile up."""
    by_table = {(row.name, row.holder, row.payload["cause"]): spans_of(row) for row in new}
    old = records.read(Kind.MARK, names={row.name for row in new}) if new else []
    records.add(new)
    records.delete(
        row
        for row in old
        if not times.subtract(
            spans_of(row), by_table.get((row.name, row.holder, row.payload["cause"]), ())
        )
    )


def clear(records: Records, rows: Iterable[Row], loaded: list[Span]) -> list[Row]:
    """Takes the loaded time out of these rows, and returns those that still have some."""
    kept, ended = [], []
    for row in rows:
        left = times.subtract(spans_of(row), loaded)
        if not left:
            ended.append(row)
        elif left == spans_of(row):
            kept.append(row)
        else:
            kept.append(replace(row, payload={**row.payload, "spans": left}))
            records.update(kept[-1])
    records.delete(ended)
    return kept


def other_versions(state: Any, deployed: Iterable[Snapshot]) -> set[tuple[str, str]]:
    """Returns the name and version of each other table that state has for these models."""
    own = {(snapshot.name, snapshot.version) for snapshot in deployed}
    found = state.get_snapshots_by_names({name for name, _ in own}, exclude_expired=False)
    return {(each.name, each.version) for each in found} - own


def pending_time(
    snapshot: Snapshot, written: list[Span], rows: list[Row], native: Iterable[Span] = ()
) -> list[Span]:
    """What these marks, and SQLMesh's own, mean for a table that has the `written` time."""
    late = marked(rows, Cause.INPUT)
    if again := times.intersect(late, written):
        if (reload := reload_of(snapshot)) is Reload.NEVER:
            late = times.subtract(late, written)
        elif reload is Reload.REPLAY:
            late.append((again[0][0], written[-1][1]))
    asked = times.merge([*marked(rows, Cause.LOAD, Cause.RESTATE), *native])
    return times.merge([*_widened(snapshot, written, asked), *late])


def _widened(snapshot: Snapshot, written: list[Span], pending: list[Span]) -> list[Span]:
    """A model whose rows depend on order reloads all that follows, and some reload all history."""
    again = times.intersect(pending, written)
    if not again or is_rebuilt_whole(snapshot) or not snapshot.depends_on_past:
        return pending
    start = (written if snapshot.full_history_restatement_only else again)[0][0]
    return [*pending, (start, written[-1][1])]

"""Tables that are not deployed and may yet be: a preview's, and those that a deploy displaced.

New input marks every version of a deployed model. That misses a model which is not deployed, and
a version with other parents. So each such table has a row that says what it reads.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable

from sqlmesh.core.snapshot import Snapshot, SnapshotId

from sqlmesh_dag_generator.common import times
from sqlmesh_dag_generator.engine.records import Kind, Records, Row
from sqlmesh_dag_generator.engine.records.marks import Cause, mark, marked, table_row
from sqlmesh_dag_generator.engine.session.context import Session
from sqlmesh_dag_generator.graph.model import inverted, reach


def standby_row(snapshot: Snapshot, reads: Iterable[str], is_preview: bool) -> Row:
    """A preview's table was never deployed, so it has no history that could be lost."""
    return table_row(
        Kind.STANDBY,
        snapshot.name,
        snapshot.version or "",
        reads=sorted(reads),
        snapshot=snapshot.identifier,
        is_preview=is_preview,
    )


def reads_of(snapshot: Snapshot, find: Callable[[str], Snapshot | None]) -> set[str]:
    """Returns its parents, and what it reads through views and embedded models."""
    found, waiting = set[str](), [*snapshot.node.depends_on]
    while waiting:
        found.add(name := waiting.pop())
        if (parent := find(name)) and (parent.is_view or parent.is_embedded):
            waiting += parent.node.depends_on - found
    return found


def standby_marks(
    records: Records, changed: Collection[str], marked_anyway: Collection[str], since: int, why: str
) -> list[Row]:
    """Marks the tables that lie downstream of `changed`, unless their model is marked anyway."""
    rows, reads = records.read(Kind.STANDBY), dict[str, set[str]]()
    for row in rows:
        reads.setdefault(row.name, set()).update(row.payload["reads"])
    stale = reach(changed, inverted(reads)) - {*marked_anyway}
    spans = [(since, times.now())]
    return [mark(r.name, r.holder, Cause.INPUT, spans, why) for r in rows if r.name in stale]


def previewed_tables(records: Records) -> dict[tuple[str, str], Row]:
    """By the model's name and the table's version."""
    return {(r.name, r.holder): r for r in records.read(Kind.STANDBY) if r.payload["is_preview"]}


def forget_stale_previews(session: Session) -> None:
    """Takes outdated time out of the previews' tables, so that a plan loads it again."""
    state, records = session.state, session.table_records
    if not (previews := previewed_tables(records)):
        return
    stale: dict[tuple[str, str], list[Row]] = {}
    for row in records.read(Kind.MARK, names={name for name, _ in previews}):
        if (row.name, row.holder) in previews and row.payload["cause"] != Cause.LOAD:
            stale.setdefault((row.name, row.holder), []).append(row)
    ids = [SnapshotId(name=key[0], identifier=previews[key].payload["snapshot"]) for key in stale]
    # `sqlmesh plan` may have deployed one. Its marks are then for the model's own task.
    environment = state.get_environment(session.environment)
    entries = environment.snapshot_dicts() if environment else ()
    deployed = {(entry["name"], entry["version"]) for entry in entries}
    records.delete(previews[key] for key in deployed & previews.keys())
    for snapshot in state.get_snapshots(ids).values():
        if (key := (snapshot.name, snapshot.version)) not in deployed:
            since = marked(stale[key], Cause.INPUT, Cause.RESTATE)[0][0]
            span = snapshot.get_removal_interval(since, times.now(), strict=False)
            start = span[0] if snapshot.is_incremental_by_time_range else 0
            state.remove_intervals([(snapshot, (start, times.now()))], remove_shared_versions=True)
            records.delete(stale[key])

"""Tables that are not deployed and may yet be: a plan has built them, or displaced them.

New input marks every version of a deployed model. That misses a model which is not deployed, and
a version with other parents. So each such table has a row that says what it reads.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable

from sqlmesh.core.snapshot import Snapshot

from sqlmesh_dag_generator.common import times
from sqlmesh_dag_generator.engine.records import Kind, Records, Row
from sqlmesh_dag_generator.engine.records.marks import Cause, mark, table_row
from sqlmesh_dag_generator.graph.model import inverted, reach


def standby_row(snapshot: Snapshot, reads: Iterable[str], **more: int) -> Row:
    return table_row(
        Kind.STANDBY, snapshot.name, snapshot.version or "", reads=sorted(reads), **more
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

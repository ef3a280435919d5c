"""The time for which an append wrote no rows, which it can load again without doubling any."""

from __future__ import annotations

from collections.abc import Iterable

from sqlmesh.core.snapshot import Snapshot

from sqlmesh_dag_generator.common import times
from sqlmesh_dag_generator.common.times import Span
from sqlmesh_dag_generator.engine.records import Kind, Records, Row
from sqlmesh_dag_generator.engine.records.marks import spans_of, table_key, table_row

_MOST_SPANS = 200


class EmptyTime:
    """For the task that has the model's lock. `rows` are ours about the deployed table."""

    def __init__(self, records: Records, snapshot: Snapshot, rows: Iterable[Row]) -> None:
        self._records, self._snapshot = records, snapshot
        self._rows = [row for row in rows if row.kind is Kind.EMPTY]
        # After a load that was not ours, such as a native restatement, any time may have rows.
        known = (r for r in self._rows if r.payload["as_of"] >= (snapshot.last_altered_ts or 0))
        self.spans = times.merge(span for row in known for span in spans_of(row))

    def note(self, loaded: list[Span], is_empty: bool, as_of: int) -> None:
        """`as_of` is the timestamp of the table's last record in SQLMesh's state."""
        spans = (
            times.merge([*self.spans, *loaded]) if is_empty else times.subtract(self.spans, loaded)
        )
        name, key = self._snapshot.name, table_key(self._snapshot)
        rows = [table_row(Kind.EMPTY, name, key, spans=spans[-_MOST_SPANS:], as_of=as_of)] * bool(
            spans
        )
        self._records.delete(self._rows)
        self._records.add(rows)
        self._rows, self.spans = rows, spans

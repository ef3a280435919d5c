"""Keeps the rows that blocking audits rejected, since the batch that had them is rolled back.

They pass through this process as text, and go nowhere but back into the warehouse.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from sqlglot import exp
from sqlmesh.utils.errors import AuditError

from sqlmesh_dag_generator.engine.observe.scope import observer_scope
from sqlmesh_dag_generator.engine.writes.tables import Target

MAX_ROWS = 1000
_AUDIT = "rejected_by"
_CHUNK = 100


class RejectedRows:
    @observer_scope(None)
    def __init__(self, target: Target, audited: exp.Table, errors: Sequence[AuditError]) -> None:
        """Reads them. A column that the model has keeps its type, and any other is text."""
        self._target, adapter = target, target.adapter
        known, text = adapter.columns(audited), exp.DataType.build("TEXT")
        self._columns = {_AUDIT: text}
        self._rows: list[dict[str, str | None]] = []
        # The audit with the fewest rows comes first, and leaves the rest of its share to others.
        for place, error in enumerate(sorted(errors, key=lambda error: error.count)):
            query = _whole_rows(error).subquery("rejected")
            # SQLMesh has no way to ask for a query's columns.
            with adapter.transaction():
                adapter.fetchall(_select(["*"], query).where(exp.false()), quote_identifiers=True)
                names = [*dict.fromkeys(column[0] for column in adapter.cursor.description)]
            as_text = [exp.cast(exp.column(name, quoted=True), text) for name in names]
            share = (MAX_ROWS - len(self._rows)) // (len(errors) - place)
            found = adapter.fetchall(_select(as_text, query).limit(share), quote_identifiers=True)
            self._columns.update({name: known.get(name, text) for name in names})
            self._rows += [{**dict(zip(names, row)), _AUDIT: error.audit_name} for row in found]

    def __len__(self) -> int:
        return len(self._rows)

    @observer_scope(None)
    def store(self, table: exp.Table) -> None:
        self._target.create_private(table, self._columns)
        # MySQL converts by itself, and cannot cast to most of its types.
        converts = self._target.adapter.DIALECT == "mysql"

        def value(text: str | None, kind: exp.DataType) -> Any:
            return exp.convert(text) if converts else exp.cast(exp.convert(text), kind)

        values = [
            exp.Tuple(expressions=[value(row.get(n), kind) for n, kind in self._columns.items()])
            for row in self._rows
        ]
        for at in range(0, len(values), _CHUNK):
            # As VALUES, which SQLMesh leaves out of a statement that it logs.
            chunk = exp.Values(expressions=values[at : at + _CHUNK])
            self._target.adapter.execute(exp.insert(chunk, table))


def _select(columns: Sequence[str | exp.Expression], query: exp.Subquery) -> exp.Select:
    return exp.select(*columns).from_(query.copy())


def _whole_rows(error: AuditError) -> exp.Query:
    """SQLMesh's `unique_values` selects only a rank, which would not show what came twice."""
    query = error.query.copy()
    ranked = query.find(exp.Window) if error.audit_name == "unique_values" else None
    if ranked and (inner := ranked.parent_select) and inner is not query:
        inner.set("expressions", [exp.Star(), *inner.expressions])
        query.set("expressions", [exp.Star()])
    return query

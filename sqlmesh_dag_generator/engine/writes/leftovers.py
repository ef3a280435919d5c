"""Removes what we keep about tables that are gone: their marks, and the tables beside them."""

from __future__ import annotations

from sqlmesh_dag_generator.engine.records import Kind
from sqlmesh_dag_generator.engine.records.marks import TABLE_KINDS, table_key
from sqlmesh_dag_generator.engine.session.context import Session


def remove_leftovers(session: Session) -> None:
    rows = session.table_records.read(*TABLE_KINDS)
    stored = session.state.get_snapshots_by_names({r.name for r in rows}, exclude_expired=False)
    tables = {(s.name, table_key(s, deployable)) for s in stored for deployable in (True, False)}
    environments = {each.name for each in session.state.get_environments_summary()}
    gone = [
        row
        for row in rows
        if (row.name, row.holder) not in tables
        or (row.kind is Kind.REJECTED and row.payload["environment"] not in environments | {"prod"})
    ]
    for row in (row for row in gone if "table" in row.payload):
        session.lock_duckdb_files([row.payload["gateway"]])
        adapter = session.evaluator.get_adapter(row.payload["gateway"])
        for view in row.payload.get("views", ()):
            adapter.drop_view(view)
        adapter.drop_table(row.payload["table"])
    session.table_records.delete(gone)

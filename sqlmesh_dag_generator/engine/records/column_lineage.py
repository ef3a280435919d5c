"""The columns of each model version and their lineage, worked out once and kept in our table."""

from __future__ import annotations

import logging
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from sqlglot import exp

from sqlmesh_dag_generator.common import times
from sqlmesh_dag_generator.common.formatting import listed, unquoted
from sqlmesh_dag_generator.engine.internals.lineage import tracer_for
from sqlmesh_dag_generator.engine.intervals.deployment import Deployment
from sqlmesh_dag_generator.engine.records import Kind, Row
from sqlmesh_dag_generator.engine.session.context import Session
from sqlmesh_dag_generator.graph.files import digest
from sqlmesh_dag_generator.graph.model import reach
from sqlmesh_dag_generator.protocol.results import ColumnLineage, ModelColumns

log = logging.getLogger(__name__)

_PROD_DAYS, _OTHER_DAYS = 3650, 31


class ColumnStore:
    """All environments share the rows. Those that prod has written last until it replaces them."""

    def __init__(
        self, session: Session, deployment: Deployment, names: Collection[str] | None = None
    ) -> None:
        """With no `names`, it is for all models."""
        self._records, self._deployment = session.table_records, deployment
        self._is_prod = session.environment == "prod"
        rows = self._records.read(Kind.COLUMNS, names=names)
        self._rows = {row.name: row for row in rows if row.holder == self._version(row.name)}
        lasting = (row for row in rows if row.expires > times.now() + _OTHER_DAYS * times.DAY)
        self._replaced = [row for row in lasting if self._rows.get(row.name) is not row]
        self._new: list[Row] = []

    def has(self, name: str) -> bool:
        return name in self._rows

    def of(self, name: str) -> ModelColumns:
        if name not in self._rows:
            found = _trace(self._deployment[name].node, self._deployment)
            expires = times.now() + times.DAY * (_PROD_DAYS if self._is_prod else _OTHER_DAYS)
            self._rows[name] = Row(Kind.COLUMNS, name, self._version(name), vars(found), expires)
            self._new.append(self._rows[name])
        return ModelColumns(**self._rows[name].payload)

    def save(self) -> None:
        self._records.add(self._new)
        self._records.delete(self._replaced if self._is_prod else ())

    def _version(self, name: str) -> str:
        entry = self._deployment.entries.get(name)
        return digest(entry and {**entry["fingerprint"], "parent_metadata_hash": None})[:16]


def lineage_of_table(session: Session, deployment: Deployment, name: str) -> ColumnLineage:
    """An embedded model has no table, so the columns that it reads take the place of its own."""
    entries, parents = deployment.entries, deployment.parents

    def is_embedded(table: str) -> bool:
        return entries.get(table, {}).get("kind_name") == "EMBEDDED"

    steps = {n: [*filter(is_embedded, parents(n))] for n in (name, *deployment.inputs(name))}
    store = ColumnStore(session, deployment, reach([name], steps))

    def inputs(model: str, column: str) -> set[tuple[str, str]]:
        read = store.of(model).lineage.get(column, {})
        return {
            found
            for table, columns in read.items()
            for each in columns
            for found in (inputs(table, each) if is_embedded(table) else [(table, each)])
        }

    lineage: ColumnLineage = {}
    for column in store.of(name).lineage:
        for table, each in sorted(inputs(name, column)):
            lineage.setdefault(column, {}).setdefault(table, []).append(each)
    store.save()
    return lineage


def _trace(node: Any, deployment: Deployment) -> ModelColumns:
    if not node.is_model:
        return ModelColumns()
    try:
        types = {n: kind.sql(node.dialect) for n, kind in (node.columns_to_types or {}).items()}
        descriptions = dict(node.column_descriptions)
        query = node.render_query() if node.is_sql else None
    except Exception as error:
        log.info("The columns of %s are unknown: %s", unquoted(node.name), error)
        return ModelColumns(why_unknown="Its query cannot be rendered outside a run.")
    if node.is_python:
        return ModelColumns(types, descriptions, why_unknown="It is a Python model.")
    if not node.is_sql:
        return ModelColumns(types, descriptions, {column: {} for column in types})
    if not query:
        return ModelColumns(types, descriptions, {}, "Its query cannot be rendered outside a run.")

    named = [name for name in query.named_selects if name != "*"]
    names, lineage = [*types] or named, {}
    tables = {*node.depends_on, node.fqn}
    with tracer_for(node) as trace:
        for name in names:
            # SQLGlot raises many kinds of error, and the other columns may still be traced.
            with suppress(Exception):
                found = trace(exp.column(name, quoted=True))
                lineage[name] = {t: sorted(found[t]) for t in sorted(found) if t in tables}
    types, why = types or dict.fromkeys(named, "UNKNOWN"), None
    if query.is_star:
        undeclared = sorted(unquoted(n) for n in node.depends_on if n not in deployment)
        origin = listed(undeclared) if undeclared else "a table"
        why = f"It selects * from {origin}, whose columns are not declared."
    elif untraced := [name for name in names if name not in lineage]:
        why = f"Its query does not show where {listed(untraced)} comes from."
    return ModelColumns(types, descriptions, lineage, why)

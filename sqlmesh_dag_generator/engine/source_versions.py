"""Evidence of a source's content: a value that is another once the table has changed."""

from __future__ import annotations

from typing import Any

from sqlglot import exp, parse_one
from sqlglot.optimizer.normalize_identifiers import normalize_identifiers

#: Where reading whole rows costs little more than counting them. It shows an update in place.
_ROW_HASHES = {
    "duckdb": "SUM(HASH(sqlmesh_source_row))",
    "postgres": "SUM(HASHTEXTEXTENDED(CAST(sqlmesh_source_row AS TEXT), 0))",
}


def source_version(adapter: Any, name: str, loaded_at: str | None) -> list[Any] | None:
    """Returns None if there is no evidence."""
    table = exp.to_table(name)
    if modified := _modified_at(adapter, table):
        return [modified]
    if not loaded_at:
        return None
    identifier = exp.parse_identifier(loaded_at, adapter.dialect)
    column = exp.column(normalize_identifiers(identifier, dialect=adapter.dialect))
    # The newest arrival alone would miss a delete, and a row that commits late.
    measures: list[Any] = [
        exp.Max(this=column),
        exp.Count(this=exp.Star()),
        exp.Count(this=exp.Distinct(expressions=[column])),
    ]
    if row_hash := _ROW_HASHES.get(adapter.dialect):
        measures.append(parse_one(row_hash, read=adapter.dialect))
    query = exp.select(*measures).from_(exp.alias_(table, "sqlmesh_source_row", table=True))
    # The rows stay the same if two columns swap their names.
    return [*adapter.fetchall(query, quote_identifiers=True)[0], *adapter.columns(table)]


def _modified_at(adapter: Any, table: exp.Table) -> Any:
    """Only for a plain table. That of a view or an external table says nothing of its rows."""
    if adapter.dialect == "bigquery":
        found = adapter.client.get_table(".".join(part.name for part in table.parts))
        # Rows that are streamed in do not change the time until they leave the buffer.
        return found.table_type == "TABLE" and not found.streaming_buffer and found.modified
    if adapter.dialect != "snowflake":
        return None
    tables = exp.table_("TABLES", db="INFORMATION_SCHEMA", catalog=table.args.get("catalog"))
    wanted = {"TABLE_SCHEMA": table.db, "TABLE_NAME": table.name, "TABLE_TYPE": "BASE TABLE"}
    query = exp.select("LAST_ALTERED").from_(tables)
    query = query.where(*(exp.column(key).eq(exp.convert(v)) for key, v in wanted.items()))
    return next((row[0] for row in adapter.fetchall(query)), None)

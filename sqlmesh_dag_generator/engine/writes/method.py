"""Which way each kind of model is written on each engine. `docs/guarantees.md` shows the table."""

from __future__ import annotations

from enum import Enum

from sqlglot import exp
from sqlmesh.core.engine_adapter.base import MERGE_TARGET_ALIAS
from sqlmesh.core.snapshot import Snapshot


class Method(Enum):
    #: The write and its audits share a transaction.
    TRANSACTION = "transaction"
    #: The batch is audited in a staging table, and then published.
    STAGING = "staging"
    #: As in SQLMesh. A failure leaves the time pending.
    DIRECT = "direct"


class Shape(Enum):
    """The statements that SQLMesh sends for a batch."""

    TIME_RANGE = "time range"
    #: FULL, a seed, and the first batch of any kind below.
    REPLACE = "replace"
    MERGE = "merge"
    PARTITION = "partition"
    APPEND = "append"
    SCD = "scd"
    CUSTOM = "custom"
    #: A view or a managed table, whose rows the warehouse keeps. Or nothing to write.
    NONE = "none"


_ALL = frozenset(Shape) - {Shape.NONE}
#: By the adapter's dialect. MySQL and Snowflake commit at each CREATE or DROP.
TRANSACTIONS = {
    **dict.fromkeys(("duckdb", "postgres", "redshift", "tsql"), _ALL),
    "mysql": frozenset({Shape.TIME_RANGE, Shape.REPLACE, Shape.APPEND}),
    "snowflake": frozenset({Shape.TIME_RANGE, Shape.MERGE, Shape.APPEND}),
}


def shape_of(snapshot: Snapshot, is_first_insert: bool = False) -> Shape:
    if not snapshot.is_materialized or snapshot.is_managed:
        return Shape.NONE
    if snapshot.is_incremental_by_time_range:
        return Shape.TIME_RANGE
    if snapshot.is_custom or snapshot.is_dbt_custom:
        return Shape.CUSTOM
    if snapshot.is_scd_type_2:
        return Shape.SCD
    if snapshot.is_full or snapshot.is_seed or is_first_insert:
        return Shape.REPLACE
    if snapshot.is_incremental_by_unique_key:
        return Shape.MERGE
    overwrites = getattr(snapshot.model.kind, "insert_overwrite", True)
    return Shape.PARTITION if overwrites else Shape.APPEND


def method_for(snapshot: Snapshot, shape: Shape, dialect: str | None, exists: bool) -> Method:
    """`dialect` is None for a connection that commits each statement."""
    shapes = TRANSACTIONS.get(dialect or "", frozenset())
    if shape in shapes and (
        shapes == _ALL or (exists and not _needs_ddl(snapshot, shape, dialect))
    ):
        return Method.TRANSACTION
    # Nobody reads a table that does not exist yet, and the next try would replace it.
    return Method.STAGING if exists and accumulates(snapshot) else Method.DIRECT


def _needs_ddl(snapshot: Snapshot, shape: Shape, dialect: str | None) -> bool:
    """SQLMesh makes a temporary table for these."""
    if dialect == "snowflake" and snapshot.model.is_python:
        return True
    return shape is Shape.REPLACE and snapshot.depends_on_self


def accumulates(snapshot: Snapshot) -> bool:
    """Whether a second write of a batch would add to the first, instead of replacing it."""
    shape = shape_of(snapshot)
    if shape is Shape.MERGE and (clauses := snapshot.model.when_matched):
        values = (each.expression for u in clauses.find_all(exp.Update) for each in u.expressions)
        return any(
            column.table.lower() == MERGE_TARGET_ALIAS.lower()
            for value in values
            if value
            for column in value.find_all(exp.Column)
        )
    return shape in (Shape.APPEND, Shape.SCD) or (snapshot.is_full and snapshot.depends_on_self)


def is_idempotent(snapshot: Snapshot) -> bool:
    """Whether a second write of a batch is certain to do no harm.

    A merge is not, since a NULL key matches no row. Nor is a model's own code, which may consume
    what it reads.
    """
    shape = shape_of(snapshot)
    if shape is Shape.NONE or snapshot.is_seed:
        return True
    is_plain = not (has_own_code(snapshot) or snapshot.depends_on_self)
    return is_plain and shape in (Shape.TIME_RANGE, Shape.REPLACE)


def has_own_code(snapshot: Snapshot) -> bool:
    model = snapshot.model
    is_custom = shape_of(snapshot) is Shape.CUSTOM
    return bool(model.is_python or model.pre_statements or model.post_statements or is_custom)

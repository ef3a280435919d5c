"""Our one table beside SQLMesh's state, for the few facts that the state cannot hold.

Every row ends or expires, so the table stays small. `docs/guarantees.md` has its format.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, TypeVar

from sqlglot import exp
from sqlmesh.core.engine_adapter.base import EngineAdapter
from sqlmesh.utils.migration import blob_text_type, index_text_type

from sqlmesh_dag_generator.common import times
from sqlmesh_dag_generator.engine.internals.connections import in_transaction, transaction
from sqlmesh_dag_generator.errors import ProjectError, RunError, Stopped
from sqlmesh_dag_generator.protocol.messages import new_id

TABLE = "_airflow_records"
FORMAT = 1
_COLUMNS = (
    "id",
    "format_version",
    "environment",
    "kind",
    "name",
    "holder",
    "payload",
    "expires_ts",
)
#: The most rows in one INSERT or IN list. SQL Server takes no more than 1,000.
_CHUNK = 500

T = TypeVar("T")


class Kind(str, Enum):
    #: A DAG has a task for the model.
    CLAIM = "claim"
    #: In a DAG, the model or source comes after a task of the user's.
    GATE = "gate"
    #: A load that the model's owner is to announce.
    LOAD = "load"
    #: The execution time of a run, and of a model's last load.
    CLOCK = "clock"
    EXECUTION = "execution"
    #: A lock, for a state store that has none of its own.
    LOCK = "lock"
    #: Time of a table that is pending.
    MARK = "mark"
    #: A batch that must not be written twice, and may have landed.
    WRITE = "write"
    #: A statement that writes the table could not be cancelled, and may still be running.
    ABANDONED = "abandoned"
    #: A table in the warehouse holds rows that an audit rejected.
    REJECTED = "rejected"
    #: The model's own code does not fit in a transaction.
    NO_TRANSACTION = "no_transaction"
    #: The new input that a table has taken in, so that no retry takes it in again.
    INPUT = "input"
    #: Time for which an append wrote no rows.
    EMPTY = "empty"
    #: How many rows had lately arrived in a source when it was last searched for late ones.
    ARRIVALS = "arrivals"
    #: A deploy or a rollback that has ended, and one that has begun.
    DEPLOY = "deploy"
    DEPLOYING = "deploying"
    #: What a table reads that is not deployed and may yet be: a preview's, or a displaced one.
    STANDBY = "standby"
    #: What a table's inputs were when it was last built.
    BUILD = "build"
    #: The columns of one version of a model, and their lineage.
    COLUMNS = "columns"


@dataclass(frozen=True)
class Row:
    kind: Kind
    name: str
    holder: str
    payload: dict[str, Any]
    expires: int
    id: str = field(default_factory=new_id)


class Records:
    """The rows of one environment. Reading creates nothing, and the first write makes the table."""

    def __init__(self, adapter: EngineAdapter, schema: str | None, environment: str) -> None:
        self._adapter, self._schema, self._environment = adapter, schema, environment
        self._table = exp.table_(TABLE, db=schema)
        self._is_present = False

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """It covers SQLMesh's state too. Where there are none, the order of the writes counts."""
        if not (self._is_present or self._adapter.get_data_object(self._table)):
            self._create()
        with transaction(self._adapter):
            yield

    def read(
        self, *kinds: Kind, names: Collection[str] | None = None, holder: str | None = None
    ) -> list[Row]:
        conditions = [
            _one_of("environment", [self._environment]),
            _one_of("kind", [kind.value for kind in kinds]),
            exp.column("expires_ts") > times.now(),
        ]
        if holder is not None:
            conditions.append(_one_of("holder", [holder]))
        if names is not None and 0 < len(names) <= _CHUNK:
            conditions.append(_one_of("name", names))
        query = exp.Select(expressions=[*map(exp.column, _COLUMNS)]).from_(self._table, copy=False)
        query.where(*conditions, copy=False)
        sql = self._sql(query)
        found = self._if_present(lambda: self._adapter.fetchall(sql))
        rows = [self._row(*values) for values in found or ()]
        # MySQL and SQL Server ignore letter case when they compare.
        wanted = None if names is None else {*names}
        return [
            r for r in rows if (wanted is None or r.name in wanted) and holder in (None, r.holder)
        ]

    def add(self, rows: Iterable[Row]) -> None:
        values = [
            (r.id, FORMAT, self._environment, r.kind.value, r.name, r.holder, _json(r), r.expires)
            for r in rows
        ]
        for chunk in _chunks(values):
            insert = exp.insert(exp.values(chunk), self._table, columns=_COLUMNS)
            if not self._if_present(lambda: self._execute(insert)):  # noqa: B023
                self._create()
                self._execute(insert)

    def update(self, row: Row) -> None:
        changes = {"payload": _json(row), "expires_ts": row.expires}
        self._execute(exp.update(self._table, changes, where=_one_of("id", [row.id])))

    def delete(self, rows: Iterable[Row]) -> None:
        for chunk in _chunks([row.id for row in rows]):
            self._execute(exp.delete(self._table, where=_one_of("id", chunk)))

    def delete_expired(self) -> None:
        expired = exp.delete(self._table, where=exp.column("expires_ts") <= times.now())
        self._if_present(lambda: self._execute(expired))

    def _execute(self, statement: exp.Expression) -> bool:
        self._adapter.execute(self._sql(statement))
        return True

    def _sql(self, statement: exp.Expression) -> str:
        """The adapter would take several times as long, and each model sends a few of these."""
        return statement.sql(self._adapter.dialect, identify=True)

    def _if_present(self, work: Callable[[], T]) -> T | None:
        """Returns None if the table does not exist. Asking first would cost each task a query."""
        try:
            result = work()
            self._is_present = True
            return result
        except Stopped:
            raise
        except Exception:
            # The error has ended the transaction, and all that was written in it.
            if in_transaction(self._adapter):
                raise
            # Not `table_exists`, which on most engines takes any error for a missing table.
            if not self._adapter.get_data_object(self._table):
                return None
        # Another task may just have made the table. Any other error comes again.
        return work()

    def _create(self) -> None:
        dialect = self._adapter.dialect
        text, blob = index_text_type(dialect), blob_text_type(dialect)
        types = (text, "INT", text, text, text, text, blob, "BIGINT")
        columns = {name: exp.DataType.build(kind) for name, kind in zip(_COLUMNS, types)}
        try:
            if self._schema:
                self._adapter.create_schema(self._schema)
            self._adapter.create_state_table(self._table.sql(), columns, primary_key=("id",))
        except Exception as error:
            # Two tasks may have tried at once.
            if not self._adapter.table_exists(self._table):
                raise RunError(
                    f"Cannot create the table {self._table.sql()} in the state store: "
                    f"{str(error).strip()}\nAllow the state connection's user to create tables "
                    "in that schema."
                ) from None
        self._is_present = True

    def _row(self, key: str, version: int, _: str, *values: Any) -> Row:
        if version > FORMAT:
            raise ProjectError(
                f"A later release of this package has written to {self._table.sql()}. Install "
                "that release here too."
            )
        kind, name, holder, payload, expires = values
        return Row(Kind(kind), name, holder, json.loads(payload), expires, key)


def _json(row: Row) -> str:
    return json.dumps(row.payload, sort_keys=True)


def _one_of(column: str, values: Iterable[str]) -> exp.In:
    return exp.In(this=exp.column(column), expressions=[*map(exp.Literal.string, values)])


def _chunks(values: list[T]) -> list[list[T]]:
    return [values[at : at + _CHUNK] for at in range(0, len(values), _CHUNK)]

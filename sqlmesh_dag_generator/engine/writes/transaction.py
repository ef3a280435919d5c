"""Writes and audits a batch in one transaction of the warehouse."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from sqlglot import exp

from sqlmesh_dag_generator.engine.internals.connections import transaction
from sqlmesh_dag_generator.engine.observe.scope import observer_scope
from sqlmesh_dag_generator.engine.writes.direct import DeferredWrite, Intend, Statements
from sqlmesh_dag_generator.engine.writes.method import fits_transaction
from sqlmesh_dag_generator.engine.writes.tables import Target
from sqlmesh_dag_generator.errors import RunError, Stopped
from sqlmesh_dag_generator.protocol.messages import new_id


class CommitMarker:
    """A row in the warehouse that commits with a batch. State, elsewhere, cannot tell that."""

    def __init__(self, target: Target, key: str) -> None:
        self.key, self._adapter, self._table = key, target.adapter, target.beside("commit")
        self._is_mine = exp.column("id").eq(exp.Literal.string(key))

    def names(self) -> dict[str, Any]:
        return {"table": self._table.sql(identify=True)}

    @observer_scope(None)
    def prepare(self) -> None:
        self._create()
        self._adapter.execute(exp.insert(exp.values([(self.key, 0)]), self._table))

    @observer_scope(None)
    def set(self) -> None:
        """The last statement of the batch's transaction."""
        self._adapter.execute(exp.update(self._table, {"landed": 1}, where=self._is_mine))
        if not self._is_set():
            raise RunError("Another task has taken this model over, so the batch was rolled back.")

    @observer_scope(None)
    def has_landed(self) -> bool:
        """The answer is final: the DELETE waits for a commit on its way, or else prevents it."""
        self._create()
        self._adapter.delete_from(self._table, self._is_mine.and_(exp.column("landed").eq(0)))
        return self._is_set()

    @observer_scope(None)
    def drop(self) -> None:
        self._adapter.drop_table(self._table)

    def _create(self) -> None:
        columns = {"id": exp.DataType.build("VARCHAR(64)"), "landed": exp.DataType.build("INT")}
        self._adapter.create_table(self._table, columns)

    def _is_set(self) -> bool:
        query = exp.select("landed").from_(self._table).where(self._is_mine)
        return any(landed for (landed,) in self._adapter.fetchall(query, quote_identifiers=True))


class TransactionWrite(DeferredWrite):
    def __init__(self, target: Target, intend: Intend | None) -> None:
        """`intend` is for a batch that must not be written twice."""
        super().__init__(target)
        self._intend = intend
        self._marker = CommitMarker(target, new_id()) if intend else None
        self._transaction, self._has_begun = ExitStack(), False

    @contextmanager
    def running(self) -> Iterator[None]:
        if self._intend and self._marker:
            self._marker.prepare()
            self._intend({"marker": self._marker.key})
        try:
            with self._transaction:
                yield
        except Exception as error:
            if (first := _first_error(error)) is error:
                raise
            raise first from None

    def begin(self) -> None:
        if not self._has_begun:
            self._transaction.enter_context(transaction(self.adapter))
            self._has_begun = True

    def run_before(self, statements: Statements) -> None:
        statements, misfits = self._classified(statements)
        first_inside = misfits[-1] + 1 if misfits else 0
        if first_inside:
            self._end()
            self.adapter.execute(statements[:first_inside])
        if statements:
            self.begin()
            self.adapter.execute(statements[first_inside:])

    def run_after(self, render: Callable[[], Statements]) -> None:
        statements, misfits = self._classified(render())
        first_outside = misfits[0] if misfits else len(statements)
        self.adapter.execute(statements[:first_outside])
        if misfits:
            self.after_commit(partial(self.adapter.execute, statements[first_outside:]))

    def _classified(self, statements: Statements) -> tuple[Statements, list[int]]:
        """Returns the statements to run, and the places of those that must run outside."""
        # Users make a transaction of their own where SQLMesh has none. Ours replaces it.
        own = (exp.Transaction, *[exp.Commit] * (not self.adapter.SUPPORTS_TRANSACTIONS))
        kept = [statement for statement in statements if not isinstance(statement, own)]
        dialect = self.adapter.DIALECT
        return kept, [
            place
            for place, statement in enumerate(kept)
            if not fits_transaction(statement, dialect, self.target.table.catalog)
        ]

    def _publish(self) -> None:
        if self._marker:
            self._marker.set()
        self._end()

    def _end(self) -> None:
        self._has_begun = False
        self._transaction.close()


def _first_error(error: BaseException) -> BaseException:
    """SQLMesh drops its temporary table in a failed transaction, which hides the cause."""
    while (
        "transaction is aborted" in str(error)
        and error.__context__
        and not isinstance(error, Stopped)
    ):
        error = error.__context__
    return error

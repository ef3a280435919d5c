"""Writes and audits a batch in one transaction of the warehouse."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from sqlglot import exp
from sqlglot.helper import ensure_list

from sqlmesh_dag_generator.engine.internals.connections import transaction
from sqlmesh_dag_generator.engine.observe.scope import observer_scope
from sqlmesh_dag_generator.engine.writes.direct import DeferredWrite, Intend, Send
from sqlmesh_dag_generator.engine.writes.method import has_own_code
from sqlmesh_dag_generator.engine.writes.statements import Effect, effect_of, one_by_one, text_of
from sqlmesh_dag_generator.engine.writes.tables import Target
from sqlmesh_dag_generator.errors import RunError, Stopped
from sqlmesh_dag_generator.protocol.messages import new_id

_ABORTED = "transaction is aborted"


class CommitMarker:
    """A row in the warehouse that commits with a batch. State, elsewhere, cannot tell that."""

    def __init__(self, target: Target, key: str) -> None:
        self.key, self._adapter, self._table = key, target.adapter, target.beside("commit", key)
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


class NoTransaction(RunError):
    """The model's own code does what no transaction can hold."""

    def __init__(self, why: str, recurs: bool = True) -> None:
        super().__init__(why)
        self.recurs = recurs


class TransactionWrite(DeferredWrite):
    fate = "The table is as it was."

    def __init__(self, target: Target, intend: Intend | None) -> None:
        """`intend` is for a batch that must not be written twice."""
        super().__init__(target)
        self._intend, self._dialect = intend, target.adapter.DIALECT
        self._marker = CommitMarker(target, new_id()) if intend else None
        self._transaction = ExitStack()
        self._has_begun = self._has_changed_rows = False
        self._role: str | None = None
        #: Kept, since the model's code may catch it.
        self._obstacle: NoTransaction | None = None

    @contextmanager
    def running(self) -> Iterator[None]:
        if self._intend and self._marker:
            self._intend({"marker": self._marker.key})
            self._marker.prepare()
        try:
            with self._transaction:
                yield
        except Exception as error:
            if (first := _first_error(error)) is error:
                raise
            raise first from None

    def begin(self) -> None:
        if self._has_begun:
            return
        self._has_begun = True
        self._transaction.enter_context(transaction(self.adapter))
        if self._dialect == "postgres" and has_own_code(self.target.snapshot):
            with observer_scope(None):
                [(self._role,)] = self.adapter.fetchall("SELECT CURRENT_USER")

    def execute(self, statements: Any, send: Send) -> None:
        for statement in ensure_list(statements):
            for each in one_by_one(statement, self._dialect):
                self._execute(each, send)

    def _execute(self, statement: Any, send: Send) -> None:
        effect = effect_of(statement, self._dialect)
        if effect is Effect.CONTROL:
            return
        if effect is Effect.MAINTENANCE and self._has_begun:
            # The Postgres driver begins a transaction for every statement.
            first = ["COMMIT"] * (self._dialect in ("postgres", "redshift"))
            self._after_commit.append(partial(send, [*first, statement]))
            return
        if effect is Effect.ESCAPES or (effect is Effect.COMMITS and self._has_changed_rows):
            word = text_of(statement, self._dialect).split(None, 1)[0].upper()
            raise self._give_up(f"its {word} statement would end the transaction")
        if effect is Effect.CHANGES_ROWS:
            # A Python model may write to its own table before it gives any rows.
            if not self._has_begun and self.target.table.name in text_of(statement, self._dialect):
                self.begin()
            self._has_changed_rows = self._has_begun
        try:
            send(statement)
        except Exception as error:
            if "single attached database" in str(error):
                raise self._give_up("it writes to two databases") from None
            raise

    def obstacle_in(self, error: Exception) -> NoTransaction | None:
        """Returns why the write must be done with no transaction, if that is what has failed it."""
        # SQLMesh has none on DuckDB, so code that is written for it may catch an error there.
        if self._dialect == "duckdb" and _ABORTED in str(_first_error(error)):
            self._give_up("it went on after a failed statement", recurs=False)
        return self._obstacle

    def _give_up(self, why: str, recurs: bool = True) -> NoTransaction:
        self._obstacle = self._obstacle or NoTransaction(why, recurs)
        return self._obstacle

    @observer_scope(None)
    def check(self) -> None:
        if self._obstacle:
            raise self._obstacle
        if not has_own_code(self.target.snapshot):
            return
        # After an error that the code has caught, COMMIT would roll back and say nothing. And the
        # audits and the marker are not for a role that the code has taken.
        role = self._role and exp.to_identifier(self._role, quoted=True).sql(self._dialect)
        self.adapter.execute(f"SET LOCAL ROLE {role}" if role else "SELECT 1 AS alive")

    def _publish(self) -> None:
        if self._marker:
            self._marker.set()
        self._transaction.close()


def _first_error(error: BaseException) -> BaseException:
    """SQLMesh drops its temporary table in a failed transaction, which hides the cause."""
    while _ABORTED in str(error) and error.__context__ and not isinstance(error, Stopped):
        error = error.__context__
    return error

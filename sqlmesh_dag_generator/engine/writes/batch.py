"""One batch, in the order that survives a crash: mark, write, audit, commit, record."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar

from sqlmesh.utils.errors import AuditError, NodeAuditsErrors

from sqlmesh_dag_generator.common import times
from sqlmesh_dag_generator.common.formatting import counted, unquoted
from sqlmesh_dag_generator.common.times import Span
from sqlmesh_dag_generator.engine.internals.strategy import steered_by, writing_through
from sqlmesh_dag_generator.engine.kinds import is_append
from sqlmesh_dag_generator.engine.observe.scope import observer_scope
from sqlmesh_dag_generator.engine.queries import loads_only_new_rows
from sqlmesh_dag_generator.engine.records import Row
from sqlmesh_dag_generator.engine.session.stop import Stop, if_abandoned
from sqlmesh_dag_generator.engine.writes.direct import Write
from sqlmesh_dag_generator.engine.writes.emptiness import EmptinessGuard
from sqlmesh_dag_generator.engine.writes.ledger import Ledger
from sqlmesh_dag_generator.engine.writes.method import (
    Method,
    Shape,
    is_idempotent,
    method_for,
    shape_of,
)
from sqlmesh_dag_generator.engine.writes.rejected import RejectedRows
from sqlmesh_dag_generator.engine.writes.staging import StagedWrite
from sqlmesh_dag_generator.engine.writes.transaction import TransactionWrite

log = logging.getLogger(__name__)

T = TypeVar("T")


class Rejected(NodeAuditsErrors):
    def __init__(self, errors: list[AuditError], fate: str, table: str | None) -> None:
        """`table` holds the rejected rows."""
        super().__init__(errors)
        self.fate, self.table = fate, table


@dataclass(frozen=True)
class Reloading:
    """How a batch differs from a plain one, given what has become of its input."""

    #: The intervals that must keep their rows if the model gives none for them.
    guarded: list[Span] = field(default_factory=list)
    #: The batches of a replay, which are written in turn and published at once.
    steps: list[Span] = field(default_factory=list)
    #: It merges time again whose input has changed.
    is_replay: bool = False
    #: The table has the rows already, so the batch only audits and records them.
    is_needless: bool = False


class Batch:
    write: Write

    def __init__(
        self,
        ledger: Ledger,
        spans: list[Span],
        written: list[Span],
        dialect: str | None,
        exists: bool,
        is_first_insert: bool,
        reloading: Reloading,
        count_rows: Callable[[], int | None],
        is_deployed: bool,
        stop: Stop,
    ) -> None:
        """`written` is the time that the table has. `dialect` is as for `method_for`.

        `count_rows` tells how many rows SQLMesh has just written, if the engine says.
        """
        self._reloading, self._count_rows = reloading if exists else Reloading(), count_rows
        self._is_deployed, self._stop = is_deployed, stop
        #: The names that SQLMesh has taken for temporary tables of this batch.
        self.temporary_tables: list[Any] = []
        self.rows: int | None = None
        #: Whether it is known to have written no row.
        self.is_empty = False
        self._ledger, self._target, self._spans = ledger, ledger.target, spans
        snapshot = self._target.snapshot
        self._shape = shape_of(snapshot, is_first_insert or not exists)
        if self._reloading.is_needless:
            self._shape = Shape.NONE
        self._otherwise = method_for(snapshot, self._shape, None, exists)
        self.method = self._otherwise
        if ledger.may_use_transaction:
            self.method = method_for(snapshot, self._shape, dialect, exists)
        if self._reloading.steps:
            self._otherwise = Method.STAGING
            self.method = self.method if self.method is Method.TRANSACTION else Method.STAGING
        starts_over = is_first_insert and snapshot.is_incremental
        starts_over &= snapshot.full_history_restatement_only
        self._displaced = times.subtract(written, spans) if starts_over else []
        self._running = ExitStack()
        is_old_time = (
            snapshot.is_incremental_by_time_range and bool(written) and spans[0][0] < written[-1][1]
        ) or self._reloading.is_replay
        #: A dbt model that filters on its own newest row gives nothing for the time before that.
        #: Its query for a full refresh does.
        self.needs_full_query = is_old_time and loads_only_new_rows(snapshot)
        #: Its row in state, once it may land.
        self._intent: Row | None = None

    def run(self, evaluate: Callable[[], T]) -> T:
        """`evaluate` is SQLMesh's, which calls `write_rows`, audits, and `commit_and_record`."""
        rows = None
        if self._shape is not Shape.NONE:
            self._ledger.wait_for_earlier_tries()
        try:
            with self._running, steered_by(self):
                try:
                    return evaluate()
                except NodeAuditsErrors as error:
                    rows = self._read_rejected(error.errors)
                    raise
        except Exception as error:
            # If this fails too, the next load of the model settles it.
            with suppress(Exception):
                self._settle()
            with suppress(Exception):
                self._drop_temporary_tables()
            if not isinstance(error, NodeAuditsErrors):
                raise
            fate = "The interval is not recorded." if self._shape is Shape.NONE else self.write.fate
            if not self._is_deployed:
                fate = "The batch was for a new version of the model, which is not deployed."
            table = self._keep(rows) if rows else None
            if rows and table:
                fate += f" The table {table} has {counted(len(rows), 'rejected row')}."
            raise Rejected(error.errors, fate, table) from None

    def write_rows(self, call: Callable[..., T]) -> T:
        try:
            return self._try_writing(_write_nothing if self._reloading.is_needless else call)
        except Exception as error:
            write = self.write
            if not (isinstance(write, TransactionWrite) and (why := write.obstacle_in(error))):
                raise
            self._running.__exit__(type(error), error, error.__traceback__)
        self._settle()
        name = unquoted(self._target.snapshot.node.name)
        log.warning("%s is rolled back and written with no transaction, since %s.", name, why)
        if why.recurs:
            self._ledger.note_no_transaction()
        self.method = self._otherwise
        return self._try_writing(call)

    def commit_and_record(self) -> None:
        self.write.commit()
        self.is_empty = self._wrote_nothing()
        self._ledger.record(self._spans, self._displaced, self._intent, self.is_empty)

    def _wrote_nothing(self) -> bool:
        write, snapshot = self.write, self._target.snapshot
        if self.rows or write.rows:
            return False
        if is_append(snapshot) and self._shape is Shape.REPLACE and write.has_result:
            # Engines do not agree on the row count of a CREATE TABLE.
            with observer_scope(None):
                return self._target.is_empty()
        return 0 in (self.rows, write.rows) or (snapshot.is_incremental and not write.has_result)

    def _try_writing(self, call: Callable[..., T]) -> T:
        target = self._target
        if self.method is Method.TRANSACTION:
            intend = None if is_idempotent(target.snapshot) else self._intend
            self.write = TransactionWrite(target, intend)
        elif self.method is Method.STAGING:
            self.write = StagedWrite(target, self._intend, self._shape, self._stop)
        else:
            self.write = Write(target)
        rejected = self._ledger.rejected_in_table()
        if guarded := [s for s in self._reloading.guarded if times.subtract([s], rejected)]:
            self.write.guard = EmptinessGuard(target, guarded)
        # What is left running in a transaction is never committed.
        is_final = self.method is not Method.TRANSACTION and self._shape is not Shape.NONE
        self._running.enter_context(if_abandoned(self._ledger.note_abandoned if is_final else None))
        self._running.enter_context(self.write.running())
        counts = []
        with writing_through(self.write):
            for step in [{"start": s, "end": e} for s, e in self._reloading.steps] or [{}]:
                result = call(**step)
                counts.append(self._count_rows())
            self.write.check()
        self.rows = None if None in counts else sum(filter(None, counts))
        return result

    @observer_scope(None)
    def _drop_temporary_tables(self) -> None:
        """After a stop, SQLMesh's own attempts to drop them are refused."""
        adapter = self._target.adapter
        with self._stop.cleaning_up():
            # Half way through a swap, one of them has the table's rows.
            if self.temporary_tables and adapter.get_data_object(self._target.table):
                for table in self.temporary_tables:
                    adapter.drop_table(table)

    def _intend(self, facts: Mapping[str, Any]) -> None:
        self._intent = self._ledger.intend(self._spans, self._displaced, facts)

    def _settle(self) -> None:
        intent, self._intent = self._intent, None
        if intent:
            self._ledger.settle([intent])

    def _read_rejected(self, errors: Sequence[AuditError]) -> RejectedRows | None:
        if self._shape is Shape.NONE or not self._ledger.may_keep_rejected():
            return None
        try:
            audited = self.write.table_to_audit() or self._target.table
            return RejectedRows(self._target, audited, errors)
        except Exception as error:
            _say_not_kept(error)
            return None

    def _keep(self, rows: RejectedRows) -> str | None:
        table, guard = self._ledger.rejected_table(), self.write.guard
        written = self._spans if self.method is Method.DIRECT else []
        landed = times.subtract(written, guard.kept if guard else [])
        try:
            self._ledger.note_rejected(table, self._spans, landed)
            rows.store(table)
        except Exception as error:
            _say_not_kept(error)
            return None
        return self._target.shown(table)


def _write_nothing() -> Any:
    return None


def _say_not_kept(error: Exception) -> None:
    # Only its type, since the warehouse's message may quote a value.
    log.warning("The rejected rows could not be kept: %s.", type(error).__name__)

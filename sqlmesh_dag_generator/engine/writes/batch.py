"""One batch, in the order that survives a crash: mark, write, audit, commit, record."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import TypeVar

from sqlmesh.utils.errors import AuditError, NodeAuditsErrors

from sqlmesh_dag_generator.common import times
from sqlmesh_dag_generator.common.formatting import counted
from sqlmesh_dag_generator.common.times import Span
from sqlmesh_dag_generator.engine.internals.strategy import steered_by
from sqlmesh_dag_generator.engine.writes.direct import Write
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


class Batch:
    def __init__(
        self,
        ledger: Ledger,
        spans: list[Span],
        written: list[Span],
        dialect: str | None,
        exists: bool,
        is_first_insert: bool,
    ) -> None:
        """`written` is the time that the table has. `dialect` is as for `method_for`."""
        self._ledger, self._target, self._spans = ledger, ledger.target, spans
        snapshot = self._target.snapshot
        self._shape = shape_of(snapshot, is_first_insert or not exists)
        self.method = method_for(snapshot, self._shape, dialect, exists)
        starts_over = is_first_insert and snapshot.is_incremental
        starts_over &= snapshot.full_history_restatement_only
        self._displaced = times.subtract(written, spans) if starts_over else []

    def run(self, evaluate: Callable[[], T]) -> T:
        """`evaluate` is SQLMesh's, which writes and audits."""
        write, rows = self._write(), None

        def commit_and_record() -> None:
            write.commit()
            self._ledger.record(self._spans, self._displaced)

        try:
            with write.running(), steered_by(write, commit_and_record):
                try:
                    return evaluate()
                except NodeAuditsErrors as error:
                    rows = self._read_rejected(write, error.errors)
                    raise
        except Exception as error:
            # If this fails too, the next load of the model settles it.
            with suppress(Exception):
                self._ledger.settle()
            if isinstance(error, NodeAuditsErrors):
                fate = "The interval is not recorded." if self._shape is Shape.NONE else write.fate
                table = self._keep(rows) if rows else None
                if rows and table:
                    fate += f" The table {table} has {counted(len(rows), 'rejected row')}."
                raise Rejected(error.errors, fate, table) from None
            raise

    def _write(self) -> Write:
        target, intend = self._target, partial(self._ledger.intend, self._spans, self._displaced)
        if self.method is Method.TRANSACTION:
            return TransactionWrite(target, None if is_idempotent(target.snapshot) else intend)
        if self.method is Method.STAGING:
            return StagedWrite(target, intend, self._shape)
        return Write(target)

    def _read_rejected(self, write: Write, errors: Sequence[AuditError]) -> RejectedRows | None:
        if self._shape is Shape.NONE or not self._ledger.may_keep_rejected():
            return None
        try:
            return RejectedRows(self._target, write.table_to_audit() or self._target.table, errors)
        except Exception as error:
            _say_not_kept(error)
            return None

    def _keep(self, rows: RejectedRows) -> str | None:
        table = self._ledger.rejected_table()
        try:
            self._ledger.note_rejected(table, self._spans)
            rows.store(table)
        except Exception as error:
            _say_not_kept(error)
            return None
        return self._target.shown(table)


def _say_not_kept(error: Exception) -> None:
    # Only its type, since the warehouse's message may quote a value.
    log.warning("The rejected rows could not be kept: %s.", type(error).__name__)

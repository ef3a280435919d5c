"""What state holds about one table, kept by the task that has its model's lock."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from sqlglot import exp

from sqlmesh_dag_generator.common import times
from sqlmesh_dag_generator.common.times import Span
from sqlmesh_dag_generator.engine.kinds import is_append
from sqlmesh_dag_generator.engine.observe.scope import observer_scope
from sqlmesh_dag_generator.engine.records import Kind, Records, Row
from sqlmesh_dag_generator.engine.records.empty_time import EmptyTime
from sqlmesh_dag_generator.engine.records.marks import (
    Cause,
    clear,
    mark,
    marked,
    spans_of,
    table_key,
    table_row,
)
from sqlmesh_dag_generator.engine.running import LISTING_ENGINES
from sqlmesh_dag_generator.engine.writes.orphans import QUIET_MILLIS, end_orphans, refuse_to_race
from sqlmesh_dag_generator.engine.writes.staging import Staging
from sqlmesh_dag_generator.engine.writes.tables import Target
from sqlmesh_dag_generator.engine.writes.transaction import CommitMarker

#: Gets the loaded time, and returns what writes all that goes with its record, at that timestamp.
Companion = Callable[[list[Span]], Callable[[int], None]]


class Ledger:
    def __init__(
        self,
        records: Records,
        state: Any,
        target: Target,
        environment: str,
        rows: list[Row],
        companion: Companion,
    ) -> None:
        """`rows` are those about the model. A record clears only these marks, and its own."""
        self.target, self._records, self._state = target, records, state
        self._environment, self._companion = environment, companion
        self._name = target.snapshot.name
        self._key = table_key(target.snapshot, target.is_deployable)
        own = [row for row in rows if row.holder == self._key]
        self._marks = [row for row in own if row.kind is Kind.MARK]
        #: The batches whose outcome is open, by their rows' ids.
        self._writes = {row.id: row for row in own if row.kind is Kind.WRITE}
        self.may_use_transaction = not any(
            row.kind is Kind.NO_TRANSACTION
            and row.payload["snapshot"] == target.snapshot.identifier
            for row in own
        )
        # Those of an earlier version too, since a change to the model may be the fix.
        self._rejected = [
            r for r in rows if r.kind is Kind.REJECTED and r.payload["environment"] == environment
        ]
        snapshot = target.snapshot
        self._recorded = [*(snapshot.intervals if target.is_deployable else snapshot.dev_intervals)]
        notes_empty = target.is_deployable and is_append(snapshot)
        self._empty = EmptyTime(records, snapshot, own) if notes_empty else None
        self._abandoned = [row for row in own if row.kind is Kind.ABANDONED]
        self._may_have_orphans = bool(self._writes or marked(self._marks, Cause.LOAD))
        # Batches end on SQLMesh's worker threads.
        self._lock, self._keeping = threading.Lock(), threading.Lock()

    @property
    def lists_statements(self) -> bool:
        return self.target.adapter.dialect in LISTING_ENGINES

    def note_abandoned(self) -> None:
        """Called while a batch's thread is stuck, and so without the lock."""
        self._records.add([replace(self._row(Kind.ABANDONED), expires=times.now() + QUIET_MILLIS)])

    def wait_for_earlier_tries(self) -> None:
        with self._lock:
            if not self.lists_statements:
                refuse_to_race(self.target, self._abandoned)
            elif self._may_have_orphans or self._abandoned:
                end_orphans(self.target)
                self._records.delete(self._abandoned)
                self._may_have_orphans, self._abandoned = False, []

    def mark(self, spans: list[Span]) -> None:
        with self._lock:
            if new := times.subtract(spans, marked(self._marks, Cause.LOAD, Cause.RESTATE)):
                row = mark(self._name, self._key, Cause.LOAD, new)
                self._records.add([row])
                self._marks.append(row)

    def intend(self, spans: list[Span], displaced: list[Span], facts: Mapping[str, Any]) -> Row:
        row = self._row(
            Kind.WRITE,
            spans=spans,
            displaced=displaced,
            marks=[row.id for row in self._marks],
            facts=facts,
            **self._evidence(facts).names(),
        )
        with self._lock:
            self._writes[row.id] = row
            self._records.add([row])
        return row

    def record(
        self, spans: list[Span], displaced: list[Span], write: Row | None, is_empty: bool
    ) -> None:
        """`displaced` is the time that the table has lost, since the batch replaced all rows."""
        with self._lock:
            self._record(spans, displaced, self._marks, write, is_empty)

    def settle(self, only: list[Row] | None = None) -> list[Span]:
        """Finds out which batches that were cut off have landed, and records and returns those."""
        landed = []
        if self._writes and not only:
            self.wait_for_earlier_tries()
        with self._lock:
            ids = [row.id for row in only] if only else [*self._writes]
            for write in filter(None, map(self._writes.get, ids)):
                spans, displaced = spans_of(write), spans_of(write, "displaced")
                if spans and self._evidence(write.payload["facts"]).has_landed():
                    known = [row for row in self._marks if row.id in write.payload["marks"]]
                    self._record(spans, displaced, known, write, is_empty=False)
                    landed += spans
                else:
                    self._end_write(write)
        return landed

    def note_no_transaction(self) -> None:
        """Saves this snapshot's later batches a write that would be rolled back."""
        with self._lock:
            if self.may_use_transaction:
                self.may_use_transaction = False
                identifier = self.target.snapshot.identifier
                self._records.add([self._row(Kind.NO_TRANSACTION, snapshot=identifier)])

    def may_keep_rejected(self) -> bool:
        """Only the first batch that asks, since the model has one table for such rows."""
        return self._keeping.acquire(blocking=False)

    def rejected_table(self) -> exp.Table:
        return self.target.beside("rejected", self._environment)

    def rejected_in_table(self) -> list[Span]:
        """The time whose rows an audit rejected once they were written."""
        return times.merge(
            span
            for row in self._rejected
            if row.holder == self._key and "landed" in row.payload
            for span in times.intersect(spans_of(row), spans_of(row, "landed"))
        )

    def note_rejected(self, table: exp.Table, spans: list[Span], landed: list[Span]) -> None:
        """Called before that table is made, so that none is ever forgotten."""
        name = table.sql(identify=True)
        facts = {"spans": spans, "landed": landed, "environment": self._environment}
        row = self._row(Kind.REJECTED, table=name, **facts)
        with self._lock:
            replaced = [old for old in self._rejected if old.payload["table"] == name]
            self._records.add([row])
            self._records.delete(replaced)
            self._rejected = [row, *(old for old in self._rejected if old not in replaced)]

    def _record(
        self,
        spans: list[Span],
        displaced: list[Span],
        marks: list[Row],
        write: Row | None,
        is_empty: bool,
    ) -> None:
        snapshot, is_dev = self.target.snapshot, not self.target.is_deployable
        # With no time left, the row only says that the warehouse has a table to drop.
        write = write and replace(write, payload={**write.payload, "spans": []})
        write_companions, now = self._companion(spans), times.now()
        # In this order, a store with no transactions risks a needless reload and no more.
        with self._records.transaction():
            write_companions(now)
            if self._empty:
                self._empty.note(spans, is_empty, now)
            for start, end in spans:
                self._state.add_interval(snapshot, start, end, is_dev=is_dev, last_altered_ts=now)
            for span in () if is_dev else displaced:
                self._state.remove_intervals([(snapshot, span)], remove_shared_versions=True)
            kept = clear(self._records, marks, spans)
            if write:
                self._records.update(write)
        self._marks = [*kept, *(row for row in self._marks if row not in marks)]
        if write:
            self._writes[write.id] = write
            # The batch has loaded, so this must not fail it. The next load tries again.
            with suppress(Exception):
                self._end_write(write)
        self._drop_rejected([*spans, *self._recorded])

    def _end_write(self, write: Row) -> None:
        self._evidence(write.payload["facts"]).drop()
        self._records.delete([write])
        del self._writes[write.id]

    @observer_scope(None)
    def _drop_rejected(self, has: list[Span]) -> None:
        # The batch has loaded, so this must not fail it. The next batch tries again.
        with suppress(Exception):
            for row in self._rejected:
                if not times.subtract(spans_of(row), has):
                    self.target.adapter.drop_table(row.payload["table"])
            self._rejected = clear(self._records, self._rejected, has)

    def _evidence(self, facts: Mapping[str, Any]) -> CommitMarker | Staging:
        if "marker" in facts:
            return CommitMarker(self.target, facts["marker"])
        return Staging(self.target, facts)

    def _row(self, kind: Kind, **payload: Any) -> Row:
        gateway = self.target.snapshot.model_gateway
        return table_row(kind, self._name, self._key, gateway=gateway, **payload)

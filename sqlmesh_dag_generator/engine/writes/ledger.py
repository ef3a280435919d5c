"""What state holds about one table, kept by the task that has its model's lock."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from sqlglot import exp

from sqlmesh_dag_generator.common import times
from sqlmesh_dag_generator.common.times import Span
from sqlmesh_dag_generator.engine.observe.scope import observer_scope
from sqlmesh_dag_generator.engine.records import Kind, Records, Row
from sqlmesh_dag_generator.engine.records.marks import (
    Cause,
    clear,
    mark,
    marked,
    spans_of,
    table_key,
    table_row,
)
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
        self._write = next((row for row in own if row.kind is Kind.WRITE), None)
        # Those of an earlier version too, since a change to the model may be the fix.
        self._rejected = [
            r for r in rows if r.kind is Kind.REJECTED and r.payload["environment"] == environment
        ]
        snapshot = target.snapshot
        self._recorded = [*(snapshot.intervals if target.is_deployable else snapshot.dev_intervals)]
        # Batches end on SQLMesh's worker threads.
        self._lock, self._keeping = threading.Lock(), threading.Lock()

    def mark(self, spans: list[Span]) -> None:
        with self._lock:
            if new := times.subtract(spans, marked(self._marks, Cause.LOAD, Cause.RESTATE)):
                row = mark(self._name, self._key, Cause.LOAD, new)
                self._records.add([row])
                self._marks.append(row)

    def intend(self, spans: list[Span], displaced: list[Span], facts: Mapping[str, Any]) -> None:
        known = [row.id for row in self._marks]
        self._write = self._row(
            Kind.WRITE,
            spans=spans,
            displaced=displaced,
            marks=known,
            facts=facts,
            **self._evidence(facts).names(),
        )
        self._records.add([self._write])

    def record(self, spans: list[Span], displaced: list[Span]) -> None:
        """`displaced` is the time that the table has lost, since the batch replaced all rows."""
        with self._lock:
            self._record(spans, displaced, self._marks)

    def settle(self) -> list[Span]:
        """Finds out whether a batch that was cut off has landed. If so, records and returns it."""
        if not (write := self._write):
            return []
        spans, displaced = (
            [(start, end) for start, end in write.payload[key]] for key in ("spans", "displaced")
        )
        if not self._evidence(write.payload["facts"]).has_landed():
            self._records.delete([write])
            self._end_write(write)
            return []
        self._record(spans, displaced, [r for r in self._marks if r.id in write.payload["marks"]])
        return spans

    def may_keep_rejected(self) -> bool:
        """Only the first batch that asks, since the model has one table for such rows."""
        return self._keeping.acquire(blocking=False)

    def rejected_table(self) -> exp.Table:
        return self.target.beside("rejected", self._environment)

    def note_rejected(self, table: exp.Table, spans: list[Span]) -> None:
        """Called before that table is made, so that none is ever forgotten."""
        name = table.sql(identify=True)
        row = self._row(Kind.REJECTED, spans=spans, environment=self._environment, table=name)
        with self._lock:
            replaced = [old for old in self._rejected if old.payload["table"] == name]
            self._records.add([row])
            self._records.delete(replaced)
            self._rejected = [row, *(old for old in self._rejected if old not in replaced)]

    def _record(self, spans: list[Span], displaced: list[Span], marks: list[Row]) -> None:
        snapshot, is_dev, write = self.target.snapshot, not self.target.is_deployable, self._write
        write_companions, now = self._companion(spans), times.now()
        # In this order, a store with no transactions risks a needless reload and no more.
        with self._records.transaction():
            write_companions(now)
            for start, end in spans:
                self._state.add_interval(snapshot, start, end, is_dev=is_dev, last_altered_ts=now)
            for span in () if is_dev else displaced:
                self._state.remove_intervals([(snapshot, span)], remove_shared_versions=True)
            kept = clear(self._records, marks, spans)
            self._records.delete([write] if write else [])
        self._marks = [*kept, *(row for row in self._marks if row not in marks)]
        if write:
            self._end_write(write)
        self._drop_rejected([*spans, *self._recorded])

    def _end_write(self, write: Row) -> None:
        self._write = None
        # The model's next batch replaces what is left.
        with suppress(Exception):
            self._evidence(write.payload["facts"]).drop()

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

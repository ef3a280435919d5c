"""Marks time as pending with SQLMesh's own pending restatements, which no recovery bound limits."""

from __future__ import annotations

import logging
import threading
from collections.abc import Mapping
from typing import Any

from sqlmesh.core.snapshot import Snapshot, SnapshotIntervals

from sqlmesh_dag_generator.common import times
from sqlmesh_dag_generator.common.formatting import listed
from sqlmesh_dag_generator.common.times import Span
from sqlmesh_dag_generator.engine.intervals.calendar import is_rebuilt_whole, send_invalidated
from sqlmesh_dag_generator.engine.intervals.deployment import display_name
from sqlmesh_dag_generator.engine.intervals.planner import LoadPlanner
from sqlmesh_dag_generator.engine.intervals.policy import GapAction
from sqlmesh_dag_generator.engine.session.context import Session
from sqlmesh_dag_generator.graph.model import reach

log = logging.getLogger(__name__)


def mark_pending(state: Any, spans: Mapping[Snapshot, list[Span]]) -> None:
    state.add_snapshots_intervals(
        [
            SnapshotIntervals(
                name=snapshot.name,
                identifier=None,
                version=snapshot.version,
                dev_version=None,
                pending_restatement_intervals=pending,
            )
            for snapshot, pending in spans.items()
        ]
    )


class Invalidator:
    """Marks the downstream time that a late or a rejected batch has made stale."""

    def __init__(self, session: Session, planner: LoadPlanner) -> None:
        self._session = session
        self._planner = planner
        self._calendar = planner.calendar
        self._deployment = planner.deployment
        # Batches end on SQLMesh's worker threads.
        self._lock = threading.Lock()

    def after_loading(self, written: Snapshot, batch: Span) -> None:
        """A gap that is filled late is passed on to its readers."""
        with self._lock:
            if not (snapshot := self._live(written)):
                return
            recorded = self._calendar.recorded(snapshot)
            if not (filled := times.subtract([batch], recorded)):
                return
            span = filled[0][0], filled[-1][1]
            # What is due again here was made so for all that lies downstream at the same time.
            holes = times.subtract(filled, snapshot.pending_restatement_intervals)
            if holes and recorded and holes[0][0] < recorded[-1][1]:
                self._mark(snapshot, self._built_on(snapshot, span))
            elif self._is_late(snapshot, span):
                readers = self._deployment.read(self._deployment.readers(snapshot.name))
                self._deployment.refresh(readers)
                # The readers may also have missed what was loaded while this time was failing.
                has = times.subtract([*recorded, *filled], [(0, span[0])])
                left = {r: [s for part in has for s in self._would_leave(r, part)] for r in readers}
                self._mark(snapshot, left)

    def after_rejecting(self, written: Snapshot, batch: Span) -> None:
        """The rows are in the table, in time that state may hold as loaded and sound."""
        with self._lock:
            if not (snapshot := self._live(written)):
                return
            # Less the lookback, which the next try adds again.
            start = batch[0]
            for _ in range(snapshot.model.lookback if snapshot.is_model else 0):
                if (after := self._calendar.interval_at(snapshot, start)[1]) < batch[1]:
                    start = after
            span = start, batch[1]
            mark_pending(self._session.state, {snapshot: [span]})
            if any(start < end for _, end in self._calendar.recorded(snapshot)):
                self._mark(snapshot, self._built_on(snapshot, span))

    def _live(self, written: Snapshot) -> Snapshot | None:
        """The deployed snapshot, as it was before this load, if the batch went to its table."""
        if self._deployment.entries.get(written.name, {}).get("version") != written.version:
            return None
        snapshot = self._deployment[written.name]
        return snapshot if self._deployment.deployability.is_deployable(snapshot) else None

    def _is_late(self, snapshot: Snapshot, span: Span) -> bool:
        window = self._calendar.window
        if not window.bound:
            return bool(window.chosen_at)
        return span[0] < (self._calendar.opening(snapshot) or self._calendar.latest(snapshot))

    def _would_leave(self, reader: Snapshot, span: Span) -> list[Span]:
        """The part of `span` that the reader lacks, and that its scheduled runs may never load."""
        if reader.depends_on_past:
            return []
        lacking = times.subtract(
            [self._calendar.fitted(reader, span)], self._calendar.recorded(reader)
        )
        if not (self._calendar.window.bound and self._calendar.window.start):
            return lacking
        return times.intersect(lacking, self._planner.gaps_to(GapAction.LEAVE, reader))

    def _built_on(self, snapshot: Snapshot, span: Span) -> dict[Snapshot, list[Span]]:
        """Downstream: that time, and all after it, since a query may look back at any length."""
        below = reach([snapshot.name], self._deployment.children) - {snapshot.name}
        readers = [reader for reader in self._deployment.read(sorted(below)) if reader.evaluatable]
        self._deployment.refresh(readers)
        spans = {}
        for reader in readers:
            recorded = self._calendar.recorded(reader)
            repeatable = is_rebuilt_whole(reader) or not reader.depends_on_past
            if recorded and repeatable and reader.is_model and not reader.disable_restatement:
                onward = span[0], max(span[1], recorded[-1][1])
                spans[reader] = [self._calendar.fitted(reader, onward)]
            else:
                spans[reader] = self._would_leave(reader, span)
        return spans

    def _mark(self, cause: Snapshot, spans: Mapping[Snapshot, list[Span]]) -> None:
        new = {
            reader: fresh
            for reader, wanted in spans.items()
            if self._deployment.deployability.is_deployable(reader)
            and (
                fresh := times.subtract(
                    (span for span in wanted if span[0] < span[1]),
                    reader.pending_restatement_intervals,
                )
            )
        }
        if new:
            mark_pending(self._session.state, new)
            send_invalidated(self._session, self._calendar, new)
            log.info(
                "These read %s, and will load from %s on, in this run or the next: %s.",
                display_name(cause),
                times.describe_moment(min(fresh[0][0] for fresh in new.values())),
                listed(map(display_name, new)),
            )

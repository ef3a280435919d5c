"""Makes time due again: downstream of a batch that came late, and in a model's other versions."""

from __future__ import annotations

import logging
import threading
from collections.abc import Mapping
from typing import cast

from sqlmesh.core.plan.common import identify_restatement_intervals_across_snapshot_versions
from sqlmesh.core.snapshot import Snapshot

from sqlmesh_dag_generator.common import times
from sqlmesh_dag_generator.common.formatting import listed
from sqlmesh_dag_generator.common.times import Span
from sqlmesh_dag_generator.engine.intervals.calendar import Calendar, send_invalidated
from sqlmesh_dag_generator.engine.intervals.deployment import Deployment, display_name
from sqlmesh_dag_generator.engine.intervals.planner import LoadPlanner
from sqlmesh_dag_generator.engine.intervals.policy import GapAction
from sqlmesh_dag_generator.engine.kinds import (
    Reload,
    follows_input,
    has_rows,
    is_sliced,
    reload_of,
)
from sqlmesh_dag_generator.engine.records import Row
from sqlmesh_dag_generator.engine.records.claims import ClaimReader
from sqlmesh_dag_generator.engine.records.marks import (
    Cause,
    mark,
    marked,
    other_versions,
    table_key,
)
from sqlmesh_dag_generator.engine.records.standby import standby_marks
from sqlmesh_dag_generator.engine.session.context import Session
from sqlmesh_dag_generator.graph.model import reach

log = logging.getLogger(__name__)

Spans = Mapping[Snapshot, list[Span]]


def marks_for(
    session: Session, calendar: Calendar, spans: Spans, cause: Cause, why: str = "", run: str = ""
) -> list[Row]:
    """Also marks the other versions, or a deploy or a rollback would bring old rows back."""
    is_deployable = calendar.deployment.deployability.is_deployable
    tables = [(s.name, table_key(s, is_deployable(s))) for s in spans]
    if spans and session.environment == "prod":
        tables += sorted(other_versions(session.state, spans))
    by_name = {snapshot.name: own for snapshot, own in spans.items()}
    marks = [mark(name, key, cause, by_name[name], why, run) for name, key in tables]
    starts = [start for own in spans.values() for start, _ in own]
    if starts and session.environment == "prod":
        # New input for a model may have come through any of its sources.
        read = {n for s in spans for n in s.node.depends_on}
        entries = calendar.deployment.entries
        sources = {n for n in read if n not in entries or entries[n].get("kind_name") == "EXTERNAL"}
        changed = {*by_name, *sources}
        marks += standby_marks(session.table_records, changed, by_name, min(starts), why)
    return marks


def had(calendar: Calendar, snapshot: Snapshot) -> list[Span]:
    """With a batch that is in progress, which may have read its input before that changed."""
    in_progress = marked(calendar.deployment.marks(snapshot), Cause.LOAD)
    return times.merge([*calendar.written(snapshot), *in_progress])


def invalidate_other_versions(session: Session, prod: Deployment, spans: dict[str, Span]) -> None:
    """As SQLMesh does it, so that a plan loads that time before it deploys such a version."""
    if len(session.state.get_environments_summary()) < 2:
        return
    found = identify_restatement_intervals_across_snapshot_versions(
        session.state,
        spans,
        {each.name for each in prod.downstream(spans) if each.disable_restatement},
        # It asks them only for their versions.
        {each.snapshot_id: cast(Snapshot, each) for each in prod.environment.snapshots},
    )
    if found:
        removed = [(each.snapshot, each.interval) for each in found.values()]
        session.state.remove_intervals(removed, remove_shared_versions=True)


class Invalidator:
    """Finds the downstream time that a batch makes stale."""

    def __init__(self, session: Session, planner: LoadPlanner) -> None:
        self._session = session
        self._planner = planner
        self._calendar = planner.calendar
        self._deployment = planner.deployment
        # Batches end on SQLMesh's worker threads.
        self._lock = threading.Lock()

    def marks_after(self, written: Snapshot, loaded: list[Span]) -> list[Row]:
        """Asked after the commit, so that a task which finds these marks reads the new rows."""
        with self._lock:
            snapshot = self._live(written)
            found = self._made_stale(snapshot, loaded) if snapshot else {}
            spans = {
                reader: own
                for reader, wanted in found.items()
                if self._deployment.deployability.is_deployable(reader)
                and (own := [span for span in wanted if span[0] < span[1]])
            }
            self._tell(written, spans)
            why = f"its upstream {display_name(written)} was loaded after it"
            return marks_for(self._session, self._calendar, spans, Cause.INPUT, why)

    def _made_stale(self, snapshot: Snapshot, loaded: list[Span]) -> Spans:
        recorded, written = self._calendar.recorded(snapshot), self._calendar.written(snapshot)
        if not (filled := times.subtract(loaded, recorded)):
            return {}
        span = filled[0][0], filled[-1][1]
        # What is due again here was made so for all that lies downstream at the same time.
        passed_on = marked(self._deployment.marks(snapshot), Cause.INPUT, Cause.RESTATE)
        holes = times.subtract(filled, [*written, *passed_on])
        if holes and written and holes[0][0] < written[-1][1]:
            return self._built_on(snapshot, span)
        found = self._left_behind(snapshot, filled) if self._is_late(snapshot, span) else {}
        # A reader with a finer cron has loaded this time before the model had it.
        new = times.subtract(filled, written) if is_sliced(snapshot) else []
        if new and self._deployment.has_reader_past(snapshot.name, new[0][0]):
            claims = ClaimReader(self._session.records)
            for reader, own in self._built_on(snapshot, (new[0][0], new[-1][1])).items():
                if not claims.keeps(reader.name):
                    ahead = times.intersect(own, had(self._calendar, reader))
                    found[reader] = [*found.get(reader, ()), *ahead]
        return found

    def _left_behind(self, snapshot: Snapshot, filled: list[Span]) -> dict[Snapshot, list[Span]]:
        readers = self._deployment.read(self._deployment.readers(snapshot.name))
        self._deployment.refresh(readers)
        # The readers may also have missed what was loaded while this time was failing.
        has = times.subtract([*self._calendar.recorded(snapshot), *filled], [(0, filled[0][0])])
        return {r: [s for part in has for s in self._would_leave(r, part)] for r in readers}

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
            [self._calendar.fitted(reader, span)], self._calendar.written(reader)
        )
        if not (self._calendar.window.bound and self._calendar.window.start):
            return lacking
        return times.intersect(lacking, self._planner.gaps_to(GapAction.LEAVE, reader))

    def _built_on(self, snapshot: Snapshot, span: Span) -> Spans:
        """Downstream: that time, and all after it, since a query may look back at any length."""
        below = reach([snapshot.name], self._deployment.children) - {snapshot.name}
        readers = [reader for reader in self._deployment.read(sorted(below)) if reader.evaluatable]
        self._deployment.refresh(readers)
        spans = {}
        for reader in readers:
            if (has := had(self._calendar, reader)) and follows_input(reader):
                onward = span[0], max(span[1], has[-1][1])
                spans[reader] = [self._calendar.fitted(reader, onward)]
            else:
                # Its own task loads what it can of the time that it has, and warns of the rest.
                early = times.intersect([self._calendar.fitted(reader, span)], has)
                spans[reader] = [*self._would_leave(reader, span), *early * has_rows(reader)]
        return spans

    def _tell(self, cause: Snapshot, spans: Spans) -> None:
        new = {
            reader: fresh
            for reader, own in spans.items()
            if (fresh := times.subtract(own, reader.pending_restatement_intervals))
            and reload_of(reader) is not Reload.NEVER
        }
        if new:
            send_invalidated(self._session, self._calendar, new)
            log.info(
                "These read %s, and will load from %s on, in this run or the next: %s.",
                display_name(cause),
                times.describe_moment(min(fresh[0][0] for fresh in new.values())),
                listed(map(display_name, new)),
            )

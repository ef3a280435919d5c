"""Takes a run's new input in, by marking the time that it makes stale."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain

from sqlmesh.core.snapshot import Snapshot

from sqlmesh_dag_generator.common import times
from sqlmesh_dag_generator.common.times import Span
from sqlmesh_dag_generator.engine.intervals.calendar import Calendar
from sqlmesh_dag_generator.engine.intervals.deployment import display_name
from sqlmesh_dag_generator.engine.intervals.invalidation import (
    had,
)
from sqlmesh_dag_generator.engine.intervals.spread import (
    EXPLICIT,
    INSTEAD,
    Spread,
    cause_for,
    has_changed,
    overlap,
)
from sqlmesh_dag_generator.engine.kinds import (
    has_rows,
)
from sqlmesh_dag_generator.engine.records import Kind, Row
from sqlmesh_dag_generator.engine.records.claims import ClaimReader
from sqlmesh_dag_generator.engine.records.marks import (
    Cause,
    add_marks,
    marked_by,
    table_key,
    table_row,
)
from sqlmesh_dag_generator.engine.session.context import Session
from sqlmesh_dag_generator.errors import PermanentError
from sqlmesh_dag_generator.protocol.requests import Change, ChangeKind, NewInput

log = logging.getLogger(__name__)

#: A retry finds its key for as long as no more runs than this have loaded the model since.
_KEYS = 24


def take_in(session: Session, calendar: Calendar, snapshot: Snapshot, new: NewInput) -> bool:
    """For the task that has the model's lock. Returns whether it has marked any time."""
    row = next((r for r in calendar.deployment.marks(snapshot) if r.kind is Kind.INPUT), None)
    if not has_rows(snapshot) or (row and new.key in row.payload["keys"]):
        return False
    by_reason: dict[tuple[ChangeKind, str], list[Span]] = {}
    for change in new.changes:
        span = _changed_time(calendar, snapshot, change)
        if not span and change.kind is not ChangeKind.INGEST:
            log.info("No period of %s came due in this run.", display_name(snapshot))
        elif span and not times.covered(span, times.merge(chain(*by_reason.values()))):
            by_reason.setdefault((change.kind, change.why), []).append(span)
    marks = [
        mark
        for (kind, why), spans in by_reason.items()
        for mark in _marks_of(session, calendar, snapshot, times.merge(spans), kind, why)
    ]
    if session.environment != "prod":
        return False
    marks += _marks_of_other_readers(session, calendar, new)
    records, keys = session.table_records, [*(row.payload["keys"] if row else ()), new.key]
    # The marks first. A try that ends in between costs a needless reload, and loses none.
    add_marks(records, marks)
    if row:
        records.update(replace(row, payload={"keys": keys[-_KEYS:]}))
    else:
        records.add([table_row(Kind.INPUT, snapshot.name, table_key(snapshot), keys=keys)])
    return bool(marks)


def mark_arrived(
    session: Session, calendar: Calendar, arrived: Mapping[str, Sequence[Change]]
) -> None:
    """At a run's start, so that the next run reloads this time if a model's task never runs."""
    deployment, by_reason = calendar.deployment, dict[str, dict[Snapshot, list[Span]]]()
    for snapshot in deployment.read(name for name in arrived if name in deployment):
        for change in arrived[snapshot.name]:
            span = _changed_time(calendar, snapshot, change)
            if span and has_changed(calendar, snapshot, [span]):
                by_reason.setdefault(change.why, {}).setdefault(snapshot, []).append(span)
    for why, tops in by_reason.items():
        spread = Spread(session, calendar, ChangeKind.INGEST, why)
        add_marks(session.table_records, spread.marks(tops))


def _marks_of(
    session: Session,
    calendar: Calendar,
    top: Snapshot,
    spans: list[Span],
    kind: ChangeKind,
    why: str,
) -> list[Row]:
    # What this run has marked upstream was passed on to all that lie downstream.
    causes = {cause_for(top, kind), Cause.RESTATE}
    known = marked_by(calendar.deployment.marks(top), calendar.window.run, *causes)
    if not times.subtract(overlap(calendar, top, spans, calendar.written(top)), known):
        return []
    if session.environment == "prod":
        return Spread(session, calendar, kind, why).marks({top: spans})
    why = f"{session.environment} may share its tables with prod"
    if kind in EXPLICIT:
        raise PermanentError(
            f"Nothing was reloaded: {why}, so reloading works in prod only. Here, {INSTEAD}."
        )
    log.info("Nothing is reloaded, since %s. Here, %s.", why, INSTEAD)
    return []


def _marks_of_other_readers(session: Session, calendar: Calendar, new: NewInput) -> list[Row]:
    """No task of theirs waits for the ingest, so they may have loaded its time before it."""
    deployment, claims, tops = calendar.deployment, ClaimReader(session.records), {}
    change = next((each for each in new.changes if each.kind is ChangeKind.INGEST), None)
    for reader in deployment.read(n for n in new.other_readers if n in deployment):
        span = change and _changed_time(calendar, reader, change)
        known = marked_by(deployment.marks(reader), calendar.window.run, Cause.INPUT)
        if not (
            span and times.subtract(overlap(calendar, reader, [span], had(calendar, reader)), known)
        ):
            continue
        # A DAG that has it behind an ingest of its own sees to it.
        gated_in = {dag_id for dag_id, _ in claims.gates([reader.name])}
        if gated_in.isdisjoint(dict(claims.of(reader.name))) and not claims.keeps(reader.name):
            tops[reader] = [span]
    return Spread(session, calendar, change.kind, change.why).marks(tops) if tops and change else []


def _changed_time(calendar: Calendar, snapshot: Snapshot, change: Change) -> Span | None:
    window = change.window
    if change.kind is ChangeKind.INGEST and window.start is not None:
        start, end = window.start, window.end
    else:
        start, end = Calendar(calendar.deployment, window).came_due(snapshot)
    return (start, end) if start < end else None


def may_be_stale(calendar: Calendar, snapshot: Snapshot, new: NewInput) -> bool:
    """Whether the task must look under the model's lock, since another may have loaded the time."""
    spans = _spans(calendar, snapshot, new)
    if not spans or new.other_readers or has_changed(calendar, snapshot, spans):
        return True
    return _due_at(calendar, snapshot, spans[0][0]) <= times.now()


@dataclass
class Forecast:
    """What a run's start can tell of the new input that the models' tasks will take in."""

    reloads: set[str] = field(default_factory=set)
    #: For each other model that the input reaches: from when any run may load its time.
    loadable_at: dict[str, int] = field(default_factory=dict)


def forecast(
    calendar: Calendar, snapshots: list[Snapshot], new: Mapping[str, NewInput]
) -> Forecast:
    """`snapshots` has parents first."""
    found, since = Forecast(), dict[str, int]()
    for snapshot in snapshots:
        name, inputs = snapshot.name, calendar.deployment.inputs(snapshot.name)
        spans = _spans(calendar, snapshot, new[name]) if name in new else []
        starts = [
            *(start for start, _ in spans),
            *(since[each] for each in inputs if each in since),
        ]
        follows = snapshot.is_model and not found.reloads.isdisjoint(inputs)
        if follows or calendar.changed(snapshot) or has_changed(calendar, snapshot, spans):
            found.reloads.add(name)
        elif starts and has_rows(snapshot):
            since[name] = min(starts)
            found.loadable_at[name] = _due_at(calendar, snapshot, since[name])
            if name in new and new[name].other_readers:
                found.loadable_at[name] = 0
    return found


def _spans(calendar: Calendar, snapshot: Snapshot, new: NewInput) -> list[Span]:
    return times.merge(filter(None, (_changed_time(calendar, snapshot, c) for c in new.changes)))


def _due_at(calendar: Calendar, snapshot: Snapshot, moment: int) -> int:
    return calendar.due_at(snapshot, calendar.interval_at(snapshot, moment))

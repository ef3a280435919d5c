"""New input makes time due again, in the model that reads it and in all that lie downstream.

This only marks that time. The ordinary load path does the rest.
"""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import chain

from sqlmesh.core.snapshot import Snapshot

from sqlmesh_dag_generator.common import times
from sqlmesh_dag_generator.common.formatting import listed
from sqlmesh_dag_generator.common.times import Span
from sqlmesh_dag_generator.engine.intervals.calendar import Calendar, order_of, send_invalidated
from sqlmesh_dag_generator.engine.intervals.deployment import display_name
from sqlmesh_dag_generator.engine.intervals.invalidation import (
    Spans,
    had,
    invalidate_other_versions,
    marks_for,
)
from sqlmesh_dag_generator.engine.intervals.policy import Order
from sqlmesh_dag_generator.engine.kinds import (
    Reload,
    has_rows,
    is_rebuilt_whole,
    reload_of,
)
from sqlmesh_dag_generator.engine.queries import reads_earlier_time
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

_EXPLICIT = (ChangeKind.RELOAD, ChangeKind.RESTATE)
#: A retry finds its key for as long as no more runs than this have loaded the model since.
_KEYS = 24
_INSTEAD = "use a restate task (create_restate_task)"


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


def _marks_of(
    session: Session,
    calendar: Calendar,
    top: Snapshot,
    spans: list[Span],
    kind: ChangeKind,
    why: str,
) -> list[Row]:
    # What this run has marked upstream was passed on to all that lie downstream.
    causes = {_cause(top, kind), Cause.RESTATE}
    known = marked_by(calendar.deployment.marks(top), calendar.window.run, *causes)
    if not times.subtract(_overlap(calendar, top, spans, calendar.written(top)), known):
        return []
    if session.environment == "prod":
        return Spread(session, calendar, kind, why).marks({top: spans})
    why = f"{session.environment} may share its tables with prod"
    if kind in _EXPLICIT:
        raise PermanentError(
            f"Nothing was reloaded: {why}, so reloading works in prod only. Here, {_INSTEAD}."
        )
    log.info("Nothing is reloaded, since %s. Here, %s.", why, _INSTEAD)
    return []


def _marks_of_other_readers(session: Session, calendar: Calendar, new: NewInput) -> list[Row]:
    """No task of theirs waits for the ingest, so they may have loaded its time before it."""
    deployment, claims, tops = calendar.deployment, ClaimReader(session.records), {}
    change = next((each for each in new.changes if each.kind is ChangeKind.INGEST), None)
    for reader in deployment.read(n for n in new.other_readers if n in deployment):
        span = change and _changed_time(calendar, reader, change)
        known = marked_by(deployment.marks(reader), calendar.window.run, Cause.INPUT)
        if not (
            span
            and times.subtract(_overlap(calendar, reader, [span], had(calendar, reader)), known)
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


def _overlap(
    calendar: Calendar, snapshot: Snapshot, spans: list[Span], has: list[Span]
) -> list[Span]:
    """Returns the model's intervals that it has, and that overlap `spans`."""
    near = [span for span in spans if has and span[0] < has[-1][1]]
    found = times.intersect([calendar.fitted(snapshot, span) for span in near], has)
    if near and not found and is_rebuilt_whole(snapshot):
        # It reads that time too, although its own intervals begin later.
        return list(filter(None, [calendar.last_written(snapshot)]))
    return found


def _cause(snapshot: Snapshot, kind: ChangeKind) -> Cause:
    is_restated = kind in _EXPLICIT and not snapshot.disable_restatement
    return (
        Cause.RESTATE if is_restated and order_of(snapshot) is not Order.SEQUENTIAL else Cause.INPUT
    )


class Spread:
    """Finds the stale time of the models whose input has changed, and of those downstream."""

    def __init__(
        self,
        session: Session,
        calendar: Calendar,
        kind: ChangeKind,
        why: str,
        heeds_keep: bool = True,
    ) -> None:
        self._session, self._calendar, self._kind, self._why = session, calendar, kind, why
        self._claims = (
            ClaimReader(session.records) if heeds_keep and kind not in _EXPLICIT else None
        )

    def marks(self, tops: Spans) -> list[Row]:
        session, calendar = self._session, self._calendar
        stale = self._stale(tops)
        if self._kind is ChangeKind.RESTATE:
            _refuse_more_than_the_window(tops, stale)
        if self._kind in _EXPLICIT:
            restated = (s for s in tops if s in stale and _cause(s, self._kind) is Cause.RESTATE)
            if hulls := {s.name: (stale[s][0][0], stale[s][-1][1]) for s in restated}:
                invalidate_other_versions(session, calendar.deployment, hulls)
        rows = []
        for cause in (Cause.INPUT, Cause.RESTATE):
            own = {s: spans for s, spans in stale.items() if _cause(s, self._kind) is cause}
            names = listed(map(display_name, tops), 3)
            for is_top, why in (
                (True, self._why),
                (False, f"its upstream {names} is reloaded: {self._why}"),
            ):
                some = {s: spans for s, spans in own.items() if (s in tops) is is_top}
                rows += marks_for(session, calendar, some, cause, why, calendar.window.run)
        due = {s: spans for s, spans in stale.items() if self._passes_on(s)}
        send_invalidated(session, calendar, due)
        if following := [display_name(snapshot) for snapshot in due if snapshot not in tops]:
            log.info("These follow, in this run or their next: %s.", listed(following))
        return rows

    def _stale(self, tops: Spans) -> dict[Snapshot, list[Span]]:
        calendar, deployment = self._calendar, self._calendar.deployment
        models = deployment.downstream([top.name for top in tops])
        deployment.refresh([model for model in models if model not in tops])
        if self._claims:
            self._claims.read(model.name for model in models)
        stale, passed_on = {}, dict[str, list[Span]]()
        for model in models:
            above = (span for p in deployment.parents(model.name) for span in passed_on.get(p, ()))
            if not model.is_model or not (changed := times.merge([*tops.get(model, ()), *above])):
                continue
            changed = self._with_later_time(model, changed, is_top=model in tops)
            if model.is_view or model.is_embedded:
                passed_on[model.name] = changed
            if not has_rows(model) or (model not in tops and self._is_kept(model)):
                continue
            has = calendar.written(model) if self._kind in _EXPLICIT else had(calendar, model)
            if own := _overlap(calendar, model, changed, has):
                stale[model] = own
            if own and self._passes_on(model):
                passed_on[model.name] = changed if is_rebuilt_whole(model) else own
            if (
                own
                and self._passes_on(model)
                and model in tops
                and self._kind is not ChangeKind.INGEST
            ):
                # A person has corrected the source, maybe within the lookback that is loaded too.
                passed_on[model.name] = [
                    *passed_on[model.name],
                    (calendar.look_back(model, own[0][0]), own[0][1]),
                ]
        return stale

    def _with_later_time(self, model: Snapshot, changed: list[Span], is_top: bool) -> list[Span]:
        """Adds the time whose rows are built on the changed time."""
        if reads_earlier_time(model):
            return [(changed[0][0], max(changed[-1][1], times.now()))]
        for _ in range(0 if is_top else model.model.lookback):
            changed = [
                (
                    start,
                    self._calendar.interval_at(
                        model, self._calendar.fitted(model, (start, end))[1]
                    )[1],
                )
                for start, end in changed
            ]
        return times.merge(changed)

    def _is_kept(self, model: Snapshot) -> bool:
        if self._kind is ChangeKind.RESTATE:
            return model.disable_restatement
        return bool(self._claims and self._claims.keeps(model.name))

    def _passes_on(self, model: Snapshot) -> bool:
        if self._kind is ChangeKind.RESTATE:
            return not model.disable_restatement
        return _cause(model, self._kind) is Cause.RESTATE or reload_of(model) is not Reload.NEVER


def _refuse_more_than_the_window(tops: Spans, stale: Spans) -> None:
    in_order = (s for s in stale if order_of(s) is Order.SEQUENTIAL and not s.disable_restatement)
    if widened := listed(map(display_name, in_order)):
        raise PermanentError(
            f"Nothing was reloaded. Restating {listed(map(display_name, tops))} would reload more "
            f"than this run's window of {widened}, whose rows depend on the order in which they "
            f"were loaded. If you want that, {_INSTEAD}. If not, remove on_clear: restate, or mark "
            "this task as a success."
        )


def has_changed(calendar: Calendar, snapshot: Snapshot, spans: list[Span]) -> bool:
    """Whether the model has loaded, or is loading, any of this time."""
    return has_rows(snapshot) and bool(_overlap(calendar, snapshot, spans, had(calendar, snapshot)))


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

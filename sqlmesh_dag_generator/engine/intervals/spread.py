"""Follows a change of input downstream, and finds the time of each model that it makes stale."""

from __future__ import annotations

import logging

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
from sqlmesh_dag_generator.engine.queries import reads_earlier_time, sums_its_batch
from sqlmesh_dag_generator.engine.records import Row
from sqlmesh_dag_generator.engine.records.claims import ClaimReader
from sqlmesh_dag_generator.engine.records.marks import (
    Cause,
)
from sqlmesh_dag_generator.engine.session.context import Session
from sqlmesh_dag_generator.errors import PermanentError
from sqlmesh_dag_generator.protocol.requests import ChangeKind

log = logging.getLogger(__name__)

EXPLICIT = (ChangeKind.RELOAD, ChangeKind.RESTATE)
INSTEAD = "use a restate task (create_restate_task)"


def overlap(
    calendar: Calendar, snapshot: Snapshot, spans: list[Span], has: list[Span]
) -> list[Span]:
    """Returns the model's intervals that it has, and that overlap `spans`."""
    near = [span for span in spans if has and span[0] < has[-1][1]]
    found = times.intersect([calendar.fitted(snapshot, span) for span in near], has)
    if near and not found and is_rebuilt_whole(snapshot):
        # It reads that time too, although its own intervals begin later.
        return list(filter(None, [calendar.last_written(snapshot)]))
    return found


def built_on(calendar: Calendar, model: Snapshot, changed: list[Span], is_top: bool) -> list[Span]:
    """Adds the time whose rows are built on the changed time. `is_top` leaves the lookback out."""
    if reads_earlier_time(model):
        changed = [(changed[0][0], max(changed[-1][1], times.now()))]
    else:
        for _ in range(0 if is_top else model.model.lookback):
            ends = [calendar.interval_at(model, calendar.fitted(model, s)[1])[1] for s in changed]
            changed = [(start, end) for (start, _), end in zip(changed, ends)]
    if sums_periods(model):
        changed = [calendar.whole_periods(model, span) for span in changed]
    return times.merge(changed)


def sums_periods(model: Snapshot) -> bool:
    """A weekly model has daily intervals, and yet its query may sum the week that it is given."""
    return model.is_incremental_by_time_range and sums_its_batch(model)


def cause_for(snapshot: Snapshot, kind: ChangeKind) -> Cause:
    is_restated = kind in EXPLICIT and not snapshot.disable_restatement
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
        self._claims = ClaimReader(session.records) if heeds_keep and kind not in EXPLICIT else None

    def marks(self, tops: Spans) -> list[Row]:
        session, calendar = self._session, self._calendar
        stale = self._stale(tops)
        if self._kind is ChangeKind.RESTATE:
            _refuse_more_than_the_window(tops, stale)
        if self._kind in EXPLICIT:
            restated = (s for s in tops if s in stale and cause_for(s, self._kind) is Cause.RESTATE)
            if hulls := {s.name: (stale[s][0][0], stale[s][-1][1]) for s in restated}:
                invalidate_other_versions(session, calendar.deployment, hulls)
        rows = []
        for cause in (Cause.INPUT, Cause.RESTATE):
            own = {s: spans for s, spans in stale.items() if cause_for(s, self._kind) is cause}
            names = listed(map(display_name, tops), 3)
            for is_top, why in (
                (True, self._why),
                (False, f"its upstream {names} is reloaded: {self._why}"),
            ):
                some = {s: spans for s, spans in own.items() if (s in tops) is is_top}
                rows += marks_for(session, calendar, some, cause, why, calendar.window.run)
        due = {s: spans for s, spans in stale.items() if self._reloads(s)}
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
            above = [span for p in deployment.parents(model.name) for span in passed_on.get(p, ())]
            if not model.is_model or not (changed := times.merge([*tops.get(model, ()), *above])):
                continue
            changed = built_on(calendar, model, changed, is_top=not above)
            if model.is_view or model.is_embedded:
                passed_on[model.name] = changed
            if not has_rows(model) or (model not in tops and self._is_kept(model)):
                continue
            has = calendar.written(model) if self._kind in EXPLICIT else had(calendar, model)
            if own := overlap(calendar, model, changed, has):
                stale[model] = own
            # Also through a model that cannot reload, since a pending restatement may rebuild it.
            if not own or (self._kind is ChangeKind.RESTATE and model.disable_restatement):
                continue
            passed_on[model.name] = [*(changed if is_rebuilt_whole(model) else own)]
            if model in tops and self._kind is not ChangeKind.INGEST:
                # A person has corrected the source, maybe within the lookback that is loaded too.
                passed_on[model.name].append((calendar.look_back(model, own[0][0]), own[0][1]))
        return stale

    def _is_kept(self, model: Snapshot) -> bool:
        if self._kind is ChangeKind.RESTATE:
            return model.disable_restatement
        return bool(self._claims and self._claims.keeps(model.name))

    def _reloads(self, model: Snapshot) -> bool:
        if self._kind is ChangeKind.RESTATE:
            return not model.disable_restatement
        return cause_for(model, self._kind) is Cause.RESTATE or reload_of(model) is not Reload.NEVER


def _refuse_more_than_the_window(tops: Spans, stale: Spans) -> None:
    in_order = (s for s in stale if order_of(s) is Order.SEQUENTIAL and not s.disable_restatement)
    if widened := listed(map(display_name, in_order)):
        raise PermanentError(
            f"Nothing was reloaded. Restating {listed(map(display_name, tops))} would reload more "
            f"than this run's window of {widened}, whose rows depend on the order in which they "
            f"were loaded. If you want that, {INSTEAD}. If not, remove on_clear: restate, or mark "
            "this task as a success."
        )


def has_changed(calendar: Calendar, snapshot: Snapshot, spans: list[Span]) -> bool:
    """Whether the model has loaded, or is loading, any of this time."""
    return has_rows(snapshot) and bool(overlap(calendar, snapshot, spans, had(calendar, snapshot)))

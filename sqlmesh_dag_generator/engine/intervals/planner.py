"""Gathers what the interval policy needs to know of a model, from state and the warehouse."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from sqlglot import exp
from sqlmesh.core.model.definition import AuditResult
from sqlmesh.core.snapshot import Snapshot
from sqlmesh.utils.date import make_exclusive, make_inclusive, to_timestamp

from sqlmesh_dag_generator.common import times
from sqlmesh_dag_generator.common.times import Span
from sqlmesh_dag_generator.engine.intervals import policy
from sqlmesh_dag_generator.engine.intervals.calendar import Calendar, order_of
from sqlmesh_dag_generator.engine.intervals.deployment import Deployment, display_name
from sqlmesh_dag_generator.engine.intervals.policy import (
    Gap,
    GapAction,
    Order,
    ReadyIntervals,
    Upstream,
)
from sqlmesh_dag_generator.engine.kinds import (
    follows_input,
    is_sliced,
    must_wait_for_input,
    reads_only_own_time,
)
from sqlmesh_dag_generator.engine.observe.scope import observer_scope
from sqlmesh_dag_generator.engine.records.marks import Cause, marked
from sqlmesh_dag_generator.engine.session.context import Session
from sqlmesh_dag_generator.protocol.requests import Window


class LoadPlanner:
    """With `strict`, no model passes the time that its parents have, even if it can reload."""

    def __init__(
        self, session: Session, deployment: Deployment, window: Window, strict: bool = False
    ) -> None:
        self.deployment = deployment
        self.calendar = Calendar(deployment, window)
        self._session, self._window, self._strict = session, window, strict
        self._has_rows: dict[tuple[str, Span], bool] = {}

    def wanted(self, snapshot: Snapshot, needed: Sequence[Span] = ()) -> list[Span]:
        """Returns what `sqlmesh run` would load, without the gaps that are left alone."""
        missing = self.calendar.missing(snapshot)
        left = self.gaps_to(GapAction.LEAVE, snapshot) if missing else []
        recorded = self.calendar.recorded(snapshot)
        look_back = partial(self.calendar.look_back, snapshot)
        return policy.without_left_gaps(missing, recorded, left, needed, look_back)

    def recoverable(self, snapshot: Snapshot) -> list[Span]:
        """Returns the part of `wanted` that the recovery task takes on."""
        gaps = self.gaps_to(GapAction.RECOVER, snapshot)
        look_back = partial(self.calendar.look_back, snapshot)
        return gaps and policy.with_lookback(self.calendar.missing(snapshot), gaps, look_back)

    def needs(
        self, snapshot: Snapshot, wanted: list[Span], needed: Sequence[Span] = ()
    ) -> list[Span]:
        """Returns the time for which the model's parents must be filled, whatever their bound."""
        opening = self.calendar.opening(snapshot)
        if opening is None or order_of(snapshot) is Order.SEQUENTIAL:
            return times.merge(wanted)
        # Not the time that recovery fills, or a daily child would lift an hourly parent's bound.
        undeployed = [run for run in times.merge(wanted) if self._left_by_deploy(snapshot, run)]
        return times.merge([(opening, self._window.end), *undeployed, *needed])

    def older_gaps(self, snapshot: Snapshot) -> list[Gap]:
        """Returns the unbroken gaps before the window. A kind that depends on order skips none."""
        gaps = self.calendar.gaps(snapshot)
        opening = self.calendar.opening(snapshot) if gaps else None
        if opening is None:
            return []
        pending = [] if self._window.chosen_at else snapshot.pending_restatement_intervals
        # A batch that failed has left a gap like any other, except that no bound abandons it.
        pending = pending and times.subtract(pending, self._tried(snapshot))
        older = [gap for gap in gaps if gap[1] <= opening and not times.overlaps(gap, pending)]
        # Asked last, since SQLMesh renders the model's query to answer it.
        if not older or snapshot.depends_on_past:
            return []
        return [self._gap(snapshot, (run[0][0], run[-1][1]), len(run)) for run in times.runs(older)]

    def gaps_to(self, action: GapAction, snapshot: Snapshot) -> list[Span]:
        return [gap.span for gap in self.older_gaps(snapshot) if gap.action is action]

    def is_within_bound(self, snapshot: Snapshot, span: Span, intervals: int) -> bool:
        fits_periods = partial(self.calendar.fits_periods, snapshot, span)
        return policy.is_within_bound(span, intervals, self._window.bound, fits_periods)

    def abandoned(self, snapshot: Snapshot) -> list[Span]:
        """Returns the older gaps that this run leaves, in the model or in one of its ancestors."""
        older: dict[str, list[Span]] = {}
        found: dict[str, list[Span]] = {}
        waiting = [snapshot.name]
        while waiting:
            name = waiting[-1]
            [model] = self.deployment.read([name])
            if name not in older:
                opening = self.calendar.opening(model) or 0
                older[name] = [gap for gap in self.calendar.gaps(model) if gap[1] <= opening]
            inputs = self.deployment.inputs(name) if older[name] else []
            if unknown := [parent for parent in inputs if parent not in found]:
                waiting += unknown
                continue
            holes = [*self.gaps_to(GapAction.LEAVE, model), *(s for p in inputs for s in found[p])]
            found[waiting.pop()] = times.merge(g for g in older[name] if times.overlaps(g, holes))
        return found[snapshot.name]

    def split_by_upstream(self, snapshot: Snapshot, wanted: list[Span]) -> ReadyIntervals:
        upstreams = []
        for parent in self.deployment.read(self.deployment.inputs(snapshot.name) if wanted else ()):
            lacking = self.lacks(parent, must_wait_for_input(snapshot))
            abandoned = self.abandoned(parent) if lacking else []
            name, rejected = display_name(parent), self.rejected(parent)
            stale, is_outdated = self.stale(parent), self.is_only_outdated(parent)
            upstreams.append(Upstream(name, lacking, abandoned, rejected, stale, is_outdated))
        must_reach = self.calendar.must_reach(snapshot)
        is_known = any(each.is_only_outdated for each in upstreams) and reads_only_own_time(
            snapshot
        )
        affected = self.calendar.stale(snapshot) if is_known else None
        split = policy.split_by_upstream(
            wanted, upstreams, order_of(snapshot), must_reach, affected
        )
        split.can_wait &= bool(split.rejected or self.urgent(snapshot, split.held))
        return split

    def urgent(self, snapshot: Snapshot, intervals: list[Span]) -> list[Span]:
        """Leaves out the reloads of other runs' time, which are not worth a wait or a failure."""
        if not (changed := self.calendar.changed(snapshot)):
            return intervals
        older = times.subtract(changed, [self.calendar.own_time(snapshot)])
        return [interval for interval in intervals if not times.covered(interval, older)]

    def is_only_outdated(self, snapshot: Snapshot) -> bool:
        """Whether it is to load time again, and no restatement or failed batch has touched it."""
        if not self.calendar.changed(snapshot):
            return False
        touched = marked(self.deployment.marks(snapshot), Cause.LOAD, Cause.RESTATE)
        return not times.intersect(touched, self.calendar.written(snapshot))

    def stale(self, parent: Snapshot) -> list[Span]:
        """Returns the time that `parent` is due to load again, also past this run's window."""
        spans = self.calendar.stale(parent)
        return spans and times.intersect(spans, self._gaps_by_now(parent))

    def _gaps_by_now(self, snapshot: Snapshot) -> list[Span]:
        return Calendar(self.deployment, Window(times.now())).gaps(snapshot)

    def lacks(self, parent: Snapshot, for_good: bool = False) -> list[Span]:
        """Returns the time for which a child must wait, and longer if it loads it `for_good`."""
        spans, ends = times.merge(self.calendar.gaps(parent)), []
        if self._strict and parent.is_materialized and not parent.is_seed:
            ends.append(self._has_through(parent))
        if for_good and is_sliced(parent):
            ends += map(self._has_through, sliced_ancestors(parent, self._inputs))
        through = min(ends, default=sys.maxsize)
        return spans if through == sys.maxsize else [*spans, (through, sys.maxsize)]

    def not_yet_loadable(self, snapshot: Snapshot) -> list[Span]:
        """Returns the time that no run can give it before a coarser ancestor comes due."""
        ends, behind, seen = [], [snapshot], {snapshot.name}
        for model in behind:
            inputs = self._inputs(model)
            for each in awaited_ancestors(model, self._inputs, self._strict):
                ends.append(
                    max([self._has_through(each), *(e for _, e in self.calendar.gaps(each))])
                )
            behind += [p for p in inputs if p.name not in seen and self.calendar.gaps(p)]
            seen.update(parent.name for parent in inputs)
        return [(min(ends), sys.maxsize)] if ends else []

    def _inputs(self, snapshot: Snapshot) -> list[Snapshot]:
        return self.deployment.read(self.deployment.inputs(snapshot.name))

    def _has_through(self, snapshot: Snapshot) -> int:
        written = self.calendar.written(snapshot)
        through = written[-1][1] if written else self.calendar.first_moment(snapshot)
        return unless_ended(snapshot, through)

    def rejected(self, parent: Snapshot) -> list[Span]:
        """Returns the unrecorded time for which `parent` holds rows that fail a blocking audit."""
        if not has_blocking_audits(parent):
            return []
        suspects = self.calendar.gaps(parent)
        # A later run may have rejected rows past this one's end, and a child can read those too.
        if pending := parent.pending_restatement_intervals:
            suspects += [gap for gap in self._gaps_by_now(parent) if times.overlaps(gap, pending)]
        return [
            span
            for span in times.merge(suspects)
            if (not parent.model.time_column or self._holds_rows(parent, span))
            and fails_audits(self._session, self.deployment, parent, span)
        ]

    def _gap(self, snapshot: Snapshot, span: Span, intervals: int) -> Gap:
        action = policy.gap_action(
            self._window.bound,
            self._left_by_deploy(snapshot, span),
            self.is_within_bound(snapshot, span, intervals),
            lambda: times.overlaps(span, self._tried(snapshot)) or self._holds_rows(snapshot, span),
        )
        return Gap(span, intervals, action)

    def _tried(self, snapshot: Snapshot) -> list[Span]:
        """Returns the time that the table never had, and for which a batch has failed."""
        failed = marked(self.deployment.marks(snapshot), Cause.LOAD)
        return failed and times.subtract(failed, self.calendar.written(snapshot))

    def _left_by_deploy(self, snapshot: Snapshot, gap: Span) -> bool:
        """A gap that had begun when this version was deployed was not caused by an outage."""
        # Only prod unpauses snapshots.
        deployed_at = snapshot.unpaused_ts or snapshot.created_ts
        first = self.calendar.interval_at(snapshot, gap[0])
        return bool(self._window.bound) and self.calendar.due_at(snapshot, first) <= deployed_at

    def _holds_rows(self, snapshot: Snapshot, span: Span) -> bool:
        if (snapshot.name, span) not in self._has_rows:
            found = holds_rows(self._session, self.deployment, snapshot, span)
            self._has_rows[snapshot.name, span] = found
        return self._has_rows[snapshot.name, span]


def sliced_ancestors(
    parent: Snapshot, inputs: Callable[[Snapshot], Iterable[Snapshot]]
) -> list[Snapshot]:
    """Returns the parent, and the models above it whose next load makes it load time again."""
    found, seen = [parent], {parent.name}
    for model in found:
        above = [s for s in inputs(model) if s.name not in seen] if follows_input(model) else []
        seen.update(snapshot.name for snapshot in above)
        found += filter(is_sliced, above)
    return found


def awaited_ancestors(
    model: Snapshot, inputs: Callable[[Snapshot], Iterable[Snapshot]], strict: bool
) -> list[Snapshot]:
    """Returns the models past whose time this one must not load."""
    parents = [*inputs(model)]
    awaited = [p for p in parents if strict and p.is_materialized and not p.is_seed]
    for parent in filter(is_sliced, parents) if must_wait_for_input(model) else ():
        awaited += sliced_ancestors(parent, inputs)
    return awaited


def unless_ended(snapshot: Snapshot, through: int) -> int:
    """A model that has reached its `end` has all that it will ever have."""
    has_ended = snapshot.node.end and through >= to_timestamp(make_exclusive(snapshot.node.end))
    return sys.maxsize if has_ended else through


def holds_rows(session: Session, deployment: Deployment, snapshot: Snapshot, span: Span) -> bool:
    """Whether the model's table has a row in `span`. Without a time column, nothing shows it."""
    if not (snapshot.is_model and snapshot.is_materialized and snapshot.model.time_column):
        return False
    model, adapter = snapshot.model, session.evaluator.get_adapter(snapshot.model_gateway)
    table = snapshot.table_name(is_deployable=deployment.deployability.is_deployable(snapshot))
    with observer_scope(None):
        if not adapter.table_exists(table):
            return False
        columns = adapter.columns(table)
        low, high = (
            model.convert_to_time_column(moment, columns)
            for moment in make_inclusive(*span, adapter.dialect)
        )
        assert model.time_column
        query = _any_row(table).where(model.time_column.column.between(low, high))
        return bool(adapter.fetchall(query, quote_identifiers=True))


def is_empty(session: Session, table: str, gateway: str | None) -> bool:
    """Whether a source has no row, or does not exist yet."""
    adapter = session.evaluator.get_adapter(gateway)
    with observer_scope(None):
        return not (adapter.table_exists(table) and adapter.fetchall(_any_row(table)))


def is_blocking(audit: Any, arguments: Mapping[str, Any]) -> bool:
    """As SQLMesh decides it: the model's own word, or else the audit's."""
    return arguments["blocking"] == exp.true() if "blocking" in arguments else audit.blocking


def has_blocking_audits(snapshot: Snapshot) -> bool:
    return snapshot.is_model and any(is_blocking(*use) for use in snapshot.node.audits_with_args)


def fails_audits(session: Session, deployment: Deployment, snapshot: Snapshot, span: Span) -> bool:
    # Unobserved, since these are not the audits of the model that the task's log is about.
    with observer_scope(None):
        return any(r.blocking and r.count for r in audit(session, deployment, snapshot, span))


def audit(
    session: Session, deployment: Deployment, snapshot: Snapshot, span: Span
) -> list[AuditResult]:
    family = [snapshot, *deployment.read(deployment.parents(snapshot.name))]
    results = session.evaluator.audit(
        snapshot,
        snapshots={member.name: member for member in family},
        start=span[0],
        end=span[1],
        deployability_index=deployment.deployability,
    )
    return [result for result in results if not result.skipped]


def _any_row(table: str) -> exp.Select:
    return exp.select("1").from_(exp.to_table(table)).limit(1)

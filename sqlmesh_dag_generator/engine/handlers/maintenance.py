"""Maintenance: the janitor, expiring an environment, and marking time to be restated.

Time is marked as `sqlmesh plan --restate-model` would choose it, and also the time that is built on
that. The ordinary load path then reloads it, and if that fails, it stays pending for later runs.
"""

from __future__ import annotations

import inspect
import logging
from collections.abc import Collection, Mapping

from sqlmesh.core.snapshot import Snapshot

from sqlmesh_dag_generator.common import times
from sqlmesh_dag_generator.common.formatting import listed, unquoted
from sqlmesh_dag_generator.common.times import Span
from sqlmesh_dag_generator.engine.internals.context import never_expire
from sqlmesh_dag_generator.engine.intervals.calendar import (
    Calendar,
    send_invalidated,
)
from sqlmesh_dag_generator.engine.intervals.deployment import Deployment, display_name
from sqlmesh_dag_generator.engine.intervals.invalidation import invalidate_other_versions, marks_for
from sqlmesh_dag_generator.engine.intervals.spread import built_on
from sqlmesh_dag_generator.engine.kinds import is_rebuilt_whole, why_not_restated
from sqlmesh_dag_generator.engine.plans.apply import only_plan
from sqlmesh_dag_generator.engine.records.marks import Cause, add_marks
from sqlmesh_dag_generator.engine.session.context import Session
from sqlmesh_dag_generator.engine.writes.leftovers import remove_leftovers
from sqlmesh_dag_generator.errors import ConfigError, ProjectError
from sqlmesh_dag_generator.protocol.requests import (
    CleanUp,
    ExpireEnvironment,
    InvalidateRange,
)
from sqlmesh_dag_generator.protocol.results import InvalidateResult, Reason, Result

log = logging.getLogger(__name__)


def clean_up(session: Session, request: CleanUp) -> Result:
    run_janitor = session.context.run_janitor
    only = {"environment": request.environment} if request.environment else {}
    if only and "environment" not in inspect.signature(run_janitor).parameters:
        raise ConfigError(
            "This SQLMesh cannot clean up one environment alone. Upgrade it, or leave "
            "environment unset to clean up all that has expired."
        )
    if not session.state:
        return Result.skipped(Reason.NOT_DEPLOYED, "Nothing to clean up: no plan was ever applied.")
    _ = session.evaluator
    if not only:
        # This task's own DAG runs on that environment.
        never_expire(session.context.state_sync, session.environment)
    # Two janitors that compact at once would record intervals twice.
    with session.locks.hold("the janitor's lock", "janitor"):
        run_janitor(request.ignore_ttl, **only)  # type: ignore[arg-type]
        remove_leftovers(session)
    what = (
        f"the environment {request.environment}, if it had expired"
        if only
        else "all that had expired"
    )
    return Result(f"Cleaned up {what}.")


def expire_environment(session: Session, request: ExpireEnvironment) -> Result:
    name = session.environment
    # A plan that ended later would renew the environment.
    with only_plan(session):
        if not (session.state and session.state.get_environment(name)):
            return Result.skipped(Reason.NOT_DEPLOYED, f"There is no environment {name} to expire.")
        session.state.invalidate_environment(name)
    return Result(f"{name} has expired. The next janitor removes it.")


def invalidate_range(session: Session, request: InvalidateRange) -> InvalidateResult:
    """For the restate task."""
    deployment = Deployment.settled(session, request.policy.plan_wait_seconds)
    if absent := [name for name in request.models if name not in deployment]:
        raise ProjectError(
            f"Nothing was restated. Not deployed: {listed(map(unquoted, absent))}. "
            "Apply a plan first."
        )
    calendar, window = (
        Calendar(deployment, request.window),
        (request.window.start or 0, request.window.end),
    )
    spans: dict[str, Span] = {}
    # The time of each model whose rows may change. A table that is rebuilt whole loads more.
    changed: dict[str, Span] = {}
    marked: dict[Snapshot, list[Span]] = {}
    to_load = {}
    for snapshot in deployment.downstream(request.models):
        parents = [name for name in deployment.parents(snapshot.name) if name in spans]
        if not (parents or snapshot.name in request.models):
            continue
        if why := why_not_restated(snapshot, session.environment):
            if snapshot.name not in request.models:
                log.warning("%s", why)
            continue
        reached = [times.hull([window, *(changed[parent] for parent in parents)])]
        if snapshot.is_model:
            reached = built_on(calendar, snapshot, reached, is_top=not parents)
        own = snapshot.get_removal_interval(*map(times.to_datetime, window), strict=False)
        wider = [own, *reached]
        # What an earlier restatement left pending counts as time that the model has.
        pending = snapshot.pending_restatement_intervals
        had = times.merge([*calendar.written(snapshot), *calendar.stale(snapshot)])
        if snapshot.depends_on_past:
            # Its history is rebuilt in order, so no part of that may be left for later.
            wider += had if snapshot.full_history_restatement_only else pending
        span = spans[snapshot.name] = calendar.fitted(snapshot, times.hull(wider))
        changed[snapshot.name] = span if snapshot.is_incremental else times.hull(reached)
        if snapshot.evaluatable and (stale := times.intersect([span], had)):
            marked[snapshot] = stale
        if snapshot.evaluatable and had and not is_rebuilt_whole(snapshot):
            stale = times.intersect([span], [(0, had[-1][1])])
        if snapshot.evaluatable and stale:
            to_load[snapshot.name] = stale

    _require_named(session, deployment, request, to_load)
    if session.environment == "prod":
        invalidate_other_versions(session, deployment, spans)
    _mark(session, calendar, marked)
    return InvalidateResult(
        f"Restating {listed(display_name(deployment[name]) for name in to_load)}.",
        marked={snapshot.name: stale for snapshot, stale in marked.items()},
        to_load=to_load,
    )


def _require_named(
    session: Session, deployment: Deployment, request: InvalidateRange, restated: Collection[str]
) -> None:
    window = times.describe([(request.window.start or 0, request.window.end)])
    reasons = {
        snapshot.name: why_not_restated(snapshot, session.environment)
        or f"{display_name(snapshot)} does not run for {window}: it has "
        f"{times.describe(snapshot.intervals) or 'no data'}. Give a window within that."
        for snapshot in deployment.read(name for name in request.models if name not in restated)
        # Sources and embedded models have no rows of their own, and stand for their readers.
        if not snapshot.is_symbolic
    }
    fatal = [why for name, why in reasons.items() if name in request.named or not restated]
    if fatal or not restated:
        why = " ".join(fatal[:8]) or "No model has data in that window."
        raise ProjectError(f"Nothing was restated. {why}")
    for why in reasons.values():
        log.warning("%s", why)


def _mark(session: Session, calendar: Calendar, spans: Mapping[Snapshot, list[Span]]) -> None:
    with session.table_records.transaction():
        add_marks(
            session.table_records,
            marks_for(session, calendar, spans, Cause.RESTATE, "it is being restated"),
        )
    is_deployable = calendar.deployment.deployability.is_deployable
    send_invalidated(session, calendar, {s: own for s, own in spans.items() if is_deployable(s)})

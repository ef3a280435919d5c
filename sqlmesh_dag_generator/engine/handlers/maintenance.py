"""Maintenance: the janitor, expiring an environment, and marking time to be restated.

Time is marked as `sqlmesh plan --restate-model` would choose it. The ordinary load path then
reloads it, and if that fails, the time stays pending for later runs.
"""

from __future__ import annotations

import inspect
import logging
from collections.abc import Collection, Iterator, Mapping
from graphlib import TopologicalSorter
from typing import cast

from sqlmesh.core.plan.common import identify_restatement_intervals_across_snapshot_versions
from sqlmesh.core.snapshot import Snapshot

from sqlmesh_dag_generator.common import times
from sqlmesh_dag_generator.common.formatting import listed, unquoted
from sqlmesh_dag_generator.common.times import Span
from sqlmesh_dag_generator.engine.internals.context import never_expire
from sqlmesh_dag_generator.engine.intervals.calendar import (
    Calendar,
    order_of,
    send_invalidated,
)
from sqlmesh_dag_generator.engine.intervals.deployment import Deployment, display_name
from sqlmesh_dag_generator.engine.intervals.invalidation import marks_for
from sqlmesh_dag_generator.engine.intervals.policy import Order
from sqlmesh_dag_generator.engine.plans.apply import only_plan
from sqlmesh_dag_generator.engine.records import Kind, Row
from sqlmesh_dag_generator.engine.records.claims import expiry
from sqlmesh_dag_generator.engine.records.marks import Cause, add_marks, is_rebuilt_whole
from sqlmesh_dag_generator.engine.session.context import Session
from sqlmesh_dag_generator.engine.writes.leftovers import remove_leftovers
from sqlmesh_dag_generator.errors import ConfigError, PermanentError, ProjectError
from sqlmesh_dag_generator.graph.model import reach
from sqlmesh_dag_generator.protocol.requests import (
    CleanUp,
    ExpireEnvironment,
    InvalidateRange,
    InvalidateWindow,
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


_INSTEAD = "use a restate task (create_restate_task)"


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
    marked: dict[Snapshot, list[Span]] = {}
    to_load = {}
    for snapshot in _downstream(deployment, request.models):
        parents = [deployment[name] for name in deployment.parents(snapshot.name) if name in spans]
        if not (parents or snapshot.name in request.models):
            continue
        if why := _why_not_restated(session, snapshot):
            if snapshot.name not in request.models:
                log.warning("%s", why)
            continue
        # As in SQLMesh, only an incremental parent passes on more than the window.
        own = snapshot.get_removal_interval(*map(times.to_datetime, window), strict=False)
        wider = [own, *(spans[parent.name] for parent in parents if parent.is_incremental)]
        # What an earlier restatement left pending counts as time that the model has.
        pending = snapshot.pending_restatement_intervals
        had = times.merge([*calendar.written(snapshot), *calendar.stale(snapshot)])
        if snapshot.depends_on_past:
            # Its history is rebuilt in order, so no part of that may be left for later.
            wider += had if snapshot.full_history_restatement_only else pending
        span = spans[snapshot.name] = calendar.fitted(snapshot, _hull(wider))
        if snapshot.evaluatable and (stale := times.intersect([span], had)):
            marked[snapshot] = stale
        if snapshot.evaluatable and had and not is_rebuilt_whole(snapshot):
            stale = times.intersect([span], [(0, had[-1][1])])
        if snapshot.evaluatable and stale:
            to_load[snapshot.name] = stale

    _require_named(session, deployment, request, to_load)
    if session.environment == "prod":
        _invalidate_other_versions(session, deployment, spans)
    _mark(session, calendar, marked)
    return InvalidateResult(
        f"Restating {listed(display_name(deployment[name]) for name in to_load)}.",
        marked={snapshot.name: stale for snapshot, stale in marked.items()},
        to_load=to_load,
    )


def _why_not_restated(session: Session, snapshot: Snapshot) -> str | None:
    name = display_name(snapshot)
    if snapshot.is_seed:
        return f"{name} is a seed, which changes only when its file is deployed."
    if session.environment != "prod" and not snapshot.is_paused:
        return f"{name} has the version that prod has, and must be restated there."
    if session.environment == "prod" and snapshot.disable_restatement:
        return f"{name} has disable_restatement set."
    return None


def _require_named(
    session: Session, deployment: Deployment, request: InvalidateRange, restated: Collection[str]
) -> None:
    window = times.describe([(request.window.start or 0, request.window.end)])
    reasons = {
        snapshot.name: _why_not_restated(session, snapshot)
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


def invalidate_window(session: Session, request: InvalidateWindow) -> InvalidateResult:
    """For a cleared task with `on_clear: restate`. It never reloads more than the run's window."""
    deployment = Deployment.settled(session, request.policy.plan_wait_seconds)
    if session.records.read(Kind.CLEAR, names=[request.clear]):
        summary = "An earlier try has made this run's window due again."
        return InvalidateResult.skipped(Reason.UP_TO_DATE, summary)
    result = _invalidate_window(session, request, deployment)
    # After the marks. A try that ends in between costs a needless reload, and loses none.
    session.records.add([Row(Kind.CLEAR, request.clear, "", {}, expiry(None))])
    return result


def _invalidate_window(
    session: Session, request: InvalidateWindow, deployment: Deployment
) -> InvalidateResult:
    [name] = request.models
    if name not in deployment:
        return InvalidateResult.skipped(Reason.NOT_DEPLOYED, "There is nothing to reload.")
    snapshot, calendar = deployment[name], Calendar(deployment, request.window)
    start, end = calendar.came_due(snapshot)
    loaded = times.intersect([(start, end)], calendar.written(snapshot))
    if why := _why_not_reloaded(snapshot, start < end, bool(loaded)):
        return InvalidateResult.skipped(Reason.UP_TO_DATE, f"Nothing is reloaded: {why}.")
    if not loaded:
        summary = f"This run's window of {display_name(snapshot)} is due already."
        return InvalidateResult.skipped(Reason.UP_TO_DATE, summary)
    if session.environment != "prod":
        raise PermanentError(
            f"Nothing was reloaded: {session.environment} may share its tables with prod, so "
            f"on_clear: restate works in prod only. Here, {_INSTEAD}."
        )

    # The lookback is loaded with the window, so that time changes for the readers too.
    window = calendar.look_back(snapshot, loaded[0][0]), loaded[-1][1]
    readers = _stale_downstream(calendar, snapshot, window)
    if widened := [s for s in (snapshot, *readers) if order_of(s) is Order.SEQUENTIAL]:
        raise PermanentError(
            f"Nothing was reloaded. Restating {display_name(snapshot)} would reload more than "
            f"this run's window of {listed(map(display_name, widened))}, whose rows depend on the "
            f"order in which they were loaded. If you want that, {_INSTEAD}. If not, mark this "
            "task as a success."
        )
    _invalidate_other_versions(session, deployment, {name: window})
    _mark(session, calendar, {snapshot: loaded, **readers})
    summary = f"Reloading {times.describe(loaded)}, since on_clear is restate."
    if readers:
        summary += (
            f" These follow, in this run or their next: {listed(map(display_name, readers))}."
        )
    return InvalidateResult(summary)


def _why_not_reloaded(snapshot: Snapshot, came_due: bool, is_loaded: bool) -> str | None:
    name = display_name(snapshot)
    if snapshot.is_seed:
        return f"{name} is a seed, which changes only when its file is deployed"
    if not snapshot.is_model or snapshot.is_symbolic:
        return f"{name} has no rows of its own"
    if not came_due:
        return f"no period of {name} came due in this run. Clear the run in which one did"
    if is_loaded and snapshot.disable_restatement:
        return f"{name} has disable_restatement set"
    return None


def _stale_downstream(
    calendar: Calendar, top: Snapshot, window: Span
) -> dict[Snapshot, list[Span]]:
    passed_on, due = {top.name: window}, {}
    for reader in _downstream(calendar.deployment, [top.name]):
        spans = [passed_on[p] for p in calendar.deployment.parents(reader.name) if p in passed_on]
        if not spans or reader.disable_restatement:
            continue
        span = calendar.fitted(reader, _hull(spans))
        passed_on[reader.name] = span if reader.is_incremental and span[0] < span[1] else window
        written = calendar.written(reader) if reader.evaluatable else []
        if stale := times.intersect([span], written):
            due[reader] = stale
        elif is_rebuilt_whole(reader) and (latest := calendar.last_written(reader)):
            due[reader] = [latest]
    return due


def _downstream(deployment: Deployment, tops: Collection[str]) -> Iterator[Snapshot]:
    """Yields these models and all that lie downstream, parents first."""
    below = reach(tops, deployment.children)
    deployment.read(below)
    parents = {name: deployment.parents(name) for name in sorted(below)}
    return (deployment[name] for name in TopologicalSorter(parents).static_order() if name in below)


def _hull(spans: list[Span]) -> Span:
    return min(start for start, _ in spans), max(end for _, end in spans)


def _mark(session: Session, calendar: Calendar, spans: Mapping[Snapshot, list[Span]]) -> None:
    with session.table_records.transaction():
        add_marks(session.table_records, marks_for(session, calendar, spans, Cause.RESTATE))
    is_deployable = calendar.deployment.deployability.is_deployable
    send_invalidated(session, calendar, {s: own for s, own in spans.items() if is_deployable(s)})


def _invalidate_other_versions(session: Session, prod: Deployment, spans: dict[str, Span]) -> None:
    """As SQLMesh does it, so that a plan loads that time before it deploys such a version."""
    if len(session.state.get_environments_summary()) < 2:
        return
    found = identify_restatement_intervals_across_snapshot_versions(
        session.state,
        spans,
        {each.name for each in _downstream(prod, spans) if each.disable_restatement},
        # It asks them only for their versions.
        {each.snapshot_id: cast(Snapshot, each) for each in prod.environment.snapshots},
    )
    if found:
        removed = [(each.snapshot, each.interval) for each in found.values()]
        session.state.remove_intervals(removed, remove_shared_versions=True)

"""Loads a window again, for some deployed models and all that lie downstream."""

from __future__ import annotations

import logging
from collections.abc import Collection
from graphlib import TopologicalSorter
from typing import cast

from sqlmesh.core.plan.common import identify_restatement_intervals_across_snapshot_versions
from sqlmesh.core.snapshot import Snapshot

from sqlmesh_dag_generator.common import times
from sqlmesh_dag_generator.common.formatting import counted, listed, unquoted
from sqlmesh_dag_generator.common.times import Span
from sqlmesh_dag_generator.engine.internals.context import add_model
from sqlmesh_dag_generator.engine.intervals.calendar import Calendar, is_rebuilt_whole
from sqlmesh_dag_generator.engine.intervals.deployment import Deployment, display_name
from sqlmesh_dag_generator.engine.intervals.invalidation import mark_pending
from sqlmesh_dag_generator.engine.intervals.state_updates import (
    send_invalidated,
    sending_states_after,
)
from sqlmesh_dag_generator.engine.plans.apply import (
    apply,
    changes_of,
    explained,
    log_plan,
    only_plan,
)
from sqlmesh_dag_generator.engine.plans.policy import PlanPolicy
from sqlmesh_dag_generator.engine.session.context import Session
from sqlmesh_dag_generator.errors import PermanentError, ProjectError
from sqlmesh_dag_generator.graph.model import reach
from sqlmesh_dag_generator.protocol.requests import ReopenWindow, Restate
from sqlmesh_dag_generator.protocol.results import LoadResult, Reason

log = logging.getLogger(__name__)


def restate(session: Session, request: Restate) -> LoadResult:
    with only_plan(session):
        deployment = Deployment.settled(session, wait_seconds=0)
        if absent := [name for name in request.models if name not in deployment]:
            raise ProjectError(
                f"Nothing was restated. Not deployed: {listed(map(unquoted, absent))}. "
                "Apply a plan first."
            )
        with explained(session):
            context = session.load()
            # SQLMesh finds the models to restate among the files, which need not be here.
            for snapshot in deployment.read(deployment.entries.keys() - context.models.keys()):
                if snapshot.is_model:
                    add_model(context, snapshot.model)
            plan = context.plan_builder(
                session.environment,
                restate_models=request.models,
                start=times.to_datetime(request.start),
                end=times.to_datetime(request.end) if request.end else None,
                # What is restated is what is deployed, whatever state the files are in.
                skip_tests=True,
                skip_linter=True,
            ).build()
        allowance = PlanPolicy(plan)
        changes = changes_of(plan, allowance)
        _require(deployment, request, changes.backfill, "Nothing was restated.")
        log_plan(plan, changes, details=True)
        with sending_states_after(session, changes.backfill):
            loaded = apply(session, plan, allowance)
        summary = f"Restated {counted(len(loaded), 'model')}: {listed(map(unquoted, loaded))}."
        _require(deployment, request, loaded, summary if loaded else "Nothing was restated.")
    for snapshot in _left_out(deployment, request.models, loaded):
        log.warning("%s", _why_not(snapshot, request))
    return LoadResult(summary, models=loaded)


def _require(deployment: Deployment, request: Restate, running: Collection[str], done: str) -> None:
    left_out = _left_out(deployment, sorted(request.named) if running else request.models, running)
    if left_out or not running:
        reasons = [_why_not(snapshot, request) for snapshot in left_out[:8]]
        raise ProjectError(" ".join([done, *(reasons or ["No model has data in that window."])]))


def _left_out(
    deployment: Deployment, names: Collection[str], running: Collection[str]
) -> list[Snapshot]:
    """Sources and embedded models have no rows of their own, and stand for their readers."""
    snapshots = deployment.read(name for name in names if name not in running)
    return [snapshot for snapshot in snapshots if not snapshot.is_symbolic]


def _why_not(snapshot: Snapshot, request: Restate) -> str:
    name = display_name(snapshot)
    if snapshot.is_seed:
        return f"{name} is a seed, which changes only when its file is deployed."
    if snapshot.disable_restatement:
        return f"{name} has disable_restatement set."
    window = (request.start, request.end or times.now())
    has = times.describe(snapshot.intervals) or "no data"
    fix = (
        "A signal is not ready, or its version is prod's and must be restated there."
        if times.overlaps(window, snapshot.intervals)
        else "Give a window within that."
    )
    return f"{name} does not run for {times.describe([window])}: it has {has}. {fix}"


_INSTEAD = "use a restate task (create_restate_task)"


def reopen_window(session: Session, request: ReopenWindow) -> LoadResult:
    [name] = request.models
    deployment = Deployment.settled(session, request.policy.plan_wait_seconds)
    if name not in deployment:
        return LoadResult.skipped(Reason.NOT_DEPLOYED, "There is nothing to reload.")
    snapshot, calendar = deployment[name], Calendar(deployment, request.window)
    start, end = calendar.came_due(snapshot)
    loaded = times.intersect([(start, end)], calendar.recorded(snapshot))
    if why := _why_not_reloaded(snapshot, start < end, bool(loaded)):
        return LoadResult.skipped(Reason.UP_TO_DATE, f"Nothing is reloaded: {why}.")
    if not loaded:
        summary = f"This run's window of {display_name(snapshot)} is due already."
        return LoadResult.skipped(Reason.UP_TO_DATE, summary)
    if session.environment != "prod":
        raise PermanentError(
            f"Nothing was reloaded: {session.environment} may share its tables with prod, so "
            f"on_clear: restate works in prod only. Here, {_INSTEAD}."
        )
    # The lookback is loaded with the window, so that time changes for the readers too.
    window = calendar.look_back(snapshot, loaded[0][0]), loaded[-1][1]
    readers = _due_downstream(calendar, snapshot, window)
    if widened := [s for s in (snapshot, *readers) if _reloads_all_history(s)]:
        raise PermanentError(
            f"Nothing was reloaded. Restating {display_name(snapshot)} would reload more than "
            f"this run's window of {listed(map(display_name, widened))}, whose rows depend on the "
            f"order in which they were loaded. If you want that, {_INSTEAD}. If not, mark this "
            "task as a success."
        )
    _reopen_elsewhere(session, deployment, snapshot, window)
    mark_pending(session.state, {snapshot: loaded, **readers})
    send_invalidated(session, calendar, {snapshot: loaded, **readers})
    summary = f"Reloading {times.describe(loaded)}, since on_clear is restate."
    if readers:
        summary += (
            f" These follow, in this run or their next: {listed(map(display_name, readers))}."
        )
    return LoadResult(summary)


def _reopen_elsewhere(session: Session, prod: Deployment, top: Snapshot, window: Span) -> None:
    """Or deploying a version that another environment has built would bring the old rows back."""
    if len(session.state.get_environments_summary()) < 2:
        return
    below = prod.read(reach([top.name], prod.children))
    found = identify_restatement_intervals_across_snapshot_versions(
        session.state,
        {top.name: window},
        {snapshot.name for snapshot in below if snapshot.disable_restatement},
        # It asks them only for their versions.
        {each.snapshot_id: cast(Snapshot, each) for each in prod.environment.snapshots},
    )
    if found:
        removed = [(each.snapshot, each.interval) for each in found.values()]
        session.state.remove_intervals(removed, remove_shared_versions=True)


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


def _reloads_all_history(snapshot: Snapshot) -> bool:
    return snapshot.depends_on_past and not is_rebuilt_whole(snapshot)


def _due_downstream(calendar: Calendar, top: Snapshot, window: Span) -> dict[Snapshot, list[Span]]:
    """As in SQLMesh, only an incremental parent passes on more than the window."""
    deployment = calendar.deployment
    below = reach([top.name], deployment.children) - {top.name}
    deployment.read(below)
    passed_on, due = {top.name: window}, {}
    parents = {name: deployment.parents(name) for name in sorted(below)}
    for name in TopologicalSorter(parents).static_order():
        spans = [passed_on[parent] for parent in parents.get(name, ()) if parent in passed_on]
        if not spans or (reader := deployment[name]).disable_restatement:
            continue
        span = calendar.fitted(reader, (min(s[0] for s in spans), max(s[1] for s in spans)))
        passed_on[name] = span if reader.is_incremental and span[0] < span[1] else window
        recorded = calendar.recorded(reader) if reader.evaluatable else []
        if stale := times.intersect([span], recorded):
            due[reader] = stale
        elif recorded and is_rebuilt_whole(reader):
            due[reader] = [calendar.interval_at(reader, recorded[-1][1] - 1000)]
    return due

"""Loads a window again, for some deployed models and all that lie downstream."""

from __future__ import annotations

import logging
from collections.abc import Collection

from sqlmesh.core.snapshot import Snapshot

from sqlmesh_dag_generator import times
from sqlmesh_dag_generator.engine.intervals.deployment import Deployment, display_name
from sqlmesh_dag_generator.engine.intervals.sightings import telling_afterwards
from sqlmesh_dag_generator.engine.plans.allowance import PlanAllowance
from sqlmesh_dag_generator.engine.plans.applying import apply, explained, only_plan
from sqlmesh_dag_generator.engine.plans.log import changes_of, log_plan
from sqlmesh_dag_generator.engine.session.context import Session
from sqlmesh_dag_generator.errors import ProjectError
from sqlmesh_dag_generator.protocol.requests import Restate
from sqlmesh_dag_generator.protocol.results import LoadResult
from sqlmesh_dag_generator.words import counted, listed, unquoted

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
                    context._models[snapshot.name] = snapshot.model
            plan = context.plan_builder(
                session.environment,
                restate_models=request.models,
                start=times.to_datetime(request.start),
                end=times.to_datetime(request.end) if request.end else None,
                # What is restated is what is deployed, whatever state the files are in.
                skip_tests=True,
                skip_linter=True,
            ).build()
        allowance = PlanAllowance(plan)
        changes = changes_of(plan, allowance)
        _require(deployment, request, changes.backfill, "Nothing was restated.")
        log_plan(plan, changes, details=True)
        with telling_afterwards(session, changes.backfill):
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

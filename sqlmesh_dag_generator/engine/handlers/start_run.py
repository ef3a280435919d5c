"""What `sqlmesh run` does once before its models, and which of them are due."""

from __future__ import annotations

import logging
from typing import Any

from sqlmesh.core.macros import RuntimeStage
from sqlmesh.core.notification_target import NotificationEvent
from sqlmesh.core.snapshot.definition import apply_auto_restatements

from sqlmesh_dag_generator import times
from sqlmesh_dag_generator.engine.handlers.find_gaps import describe_gap
from sqlmesh_dag_generator.engine.intervals.allowance import Allowance, Fate
from sqlmesh_dag_generator.engine.intervals.deployment import Deployment
from sqlmesh_dag_generator.engine.intervals.sightings import tell_of_all
from sqlmesh_dag_generator.engine.intervals.statements import execute_statements
from sqlmesh_dag_generator.engine.session.context import Session
from sqlmesh_dag_generator.errors import ProjectError
from sqlmesh_dag_generator.protocol.messages import Concern
from sqlmesh_dag_generator.protocol.requests import RunOpening
from sqlmesh_dag_generator.protocol.results import StartResult
from sqlmesh_dag_generator.words import listed, so_many, unquoted

log = logging.getLogger(__name__)

_NO_FILE = "deployed, but not in the files"


def start_run(session: Session, request: RunOpening[Any]) -> StartResult:
    deployment = Deployment.settled(session, request.policy.plan_wait_seconds)
    drift = _drift(session, deployment, request)
    session.context.notification_target_manager.notify(
        NotificationEvent.RUN_START, environment=session.environment
    )
    snapshots = deployment.read(name for name in request.models if name in deployment)
    if session.environment == "prod":
        _auto_restate(session, deployment)
    tell_of_all(session, deployment, request.all_models)

    allowance = Allowance(session, deployment, request.window, request.policy)
    due = {s.name: wanted for s in snapshots if (wanted := allowance.wanted(s))}
    behind = [snapshot for snapshot in snapshots if allowance.calendar.gaps(snapshot)]
    older = {s.name: gaps for s in behind if (gaps := allowance.older_gaps(s))}
    if due or request.reloads:
        execute_statements(session, deployment, RuntimeStage.BEFORE_ALL)
    busy = {*due, *(snapshot.name for snapshot in behind)}
    idle = [] if request.reloads else [s.name for s in snapshots if s.name not in busy]
    summary = (
        f"Up to {times.describe_moment(request.window.end)} UTC, "
        f"{so_many(len(due), len(request.models), 'model')} due"
    )
    names = [unquoted(deployment[name].node.name) for name in due]
    return StartResult(
        f"{summary}: {listed(names)}." if due else f"{summary}.",
        boundary=times.to_datetime(request.window.end),
        due={name: times.merge(intervals) for name, intervals in due.items()},
        idle=idle,
        gaps={name: [describe_gap(gap) for gap in gaps] for name, gaps in older.items()},
        recoverable=[n for n, gaps in older.items() if Fate.RECOVERED in (g.fate for g in gaps)],
        drift=drift,
    )


def _drift(session: Session, deployment: Deployment, request: RunOpening[Any]) -> dict[str, str]:
    drift = {
        name: how for name in request.models if (how := deployment.drift(name, request.definitions))
    }
    if not request.knows_variables:
        drift = {name: how for name, how in drift.items() if name not in deployment}
    for snapshot in deployment.read(deployment.entries.keys() - request.definitions.keys()):
        if snapshot.node.project in request.projects:
            drift[snapshot.name] = _NO_FILE
    if drift and not request.has_files:
        log.info(
            "A plan has changed %s since the DAG was parsed. The DAG follows within two minutes.",
            listed(map(unquoted, sorted(drift))),
        )
    elif drift:
        _warn_of(session, drift, request.fail_on_drift)
    return drift


def _warn_of(session: Session, drift: dict[str, str], fails: bool) -> None:
    advice = "Tasks run what is deployed. Deploy with `sqlmesh plan` or the plan task."
    if _NO_FILE in drift.values():
        advice += " A model without a file has no task, unless you set graph_source: deployed."
    disagree = f"The project's files and {session.environment} disagree"
    found = {name: f"{unquoted(name)} ({how})" for name, how in sorted(drift.items())}
    message = f"{disagree}: {listed(found.values())}. {advice}"
    if fails:
        raise ProjectError(message)
    log.warning("%s", message)
    for name, words in found.items():
        session.warn(Concern.DRIFT, name, f"{disagree}: {words}.")


def _auto_restate(session: Session, deployment: Deployment) -> None:
    """For the whole environment at once, so that no child is left stale by its parent's."""
    if not deployment.has_auto_restatement():
        return
    with session.locks.hold("auto-restatement", "auto-restatement"):
        # Read under the lock: another DAG's start may just have done this round.
        fresh = Deployment(session)
        snapshots = fresh.read(fresh.entries)
        restated, _ = apply_auto_restatements(fresh.by_id(), times.now())
        session.state.add_snapshots_intervals(restated)
        session.state.update_auto_restatements(
            {snapshot.name_version: snapshot.next_auto_restatement_ts for snapshot in snapshots}
        )
    for model in restated:
        spans = times.describe(model.pending_restatement_intervals)
        log.info("Auto-restatement makes %s due again for %s.", unquoted(model.name), spans)
    deployment.refresh(list(deployment.by_id().values()))

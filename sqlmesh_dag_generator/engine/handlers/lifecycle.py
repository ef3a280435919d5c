"""The start and the end of a run: what `sqlmesh run` does once, and the report of older gaps."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from sqlmesh.core.environment import execute_environment_statements
from sqlmesh.core.macros import RuntimeStage
from sqlmesh.core.notification_target import NotificationEvent
from sqlmesh.core.snapshot import Snapshot
from sqlmesh.core.snapshot.definition import apply_auto_restatements

from sqlmesh_dag_generator.common import times
from sqlmesh_dag_generator.common.formatting import counted, lacks, listed, so_many, unquoted
from sqlmesh_dag_generator.engine.intervals.deployment import Deployment, display_name
from sqlmesh_dag_generator.engine.intervals.policy import Gap, GapAction, IntervalPolicy
from sqlmesh_dag_generator.engine.intervals.state_updates import send_all_states
from sqlmesh_dag_generator.engine.session.context import Session
from sqlmesh_dag_generator.errors import ProjectError
from sqlmesh_dag_generator.protocol.messages import WarningKind
from sqlmesh_dag_generator.protocol.requests import FindGaps, FinishRun, RunOpening
from sqlmesh_dag_generator.protocol.results import (
    FinishResult,
    GapReport,
    GapSpan,
    GapsResult,
    StartResult,
)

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
    send_all_states(session, deployment, request.all_models)

    allowance = IntervalPolicy(session, deployment, request.window, request.policy)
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
        recoverable=[
            n for n, gaps in older.items() if GapAction.RECOVERED in (g.fate for g in gaps)
        ],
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
        session.warn(WarningKind.DRIFT, name, f"{disagree}: {words}.")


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


def describe_gap(gap: Gap) -> GapSpan:
    start, end = map(times.to_datetime, gap.span)
    return GapSpan(start, end, gap.intervals)


def find_gaps(session: Session, request: FindGaps) -> GapsResult:
    deployment = Deployment.settled(session, request.policy.plan_wait_seconds)
    allowance = IntervalPolicy(session, deployment, request.window, request.policy)
    reports = [
        GapReport(
            snapshot.name,
            describe_gap(gap),
            _outlook(allowance, snapshot, gap),
            excess=gap.fate is GapAction.LEFT and allowance.exceeds_bound(snapshot, gap),
        )
        for snapshot in deployment.read(name for name in request.models if name in deployment)
        for gap in allowance.older_gaps(snapshot)
    ]
    for report in reports:
        if not report.outlook:
            name = display_name(deployment[report.model])
            session.warn(
                WarningKind.GAP,
                report.model,
                f"{lacks(name, **vars(report.gap))}. It is left alone.",
            )
    return GapsResult(f"{counted(len(reports), 'gap')}.", reports=reports)


def _outlook(allowance: IntervalPolicy, snapshot: Snapshot, gap: Gap) -> str | None:
    """What this run will do about a gap, promising no more than it can. None if it leaves it."""
    if gap.fate is GapAction.LEFT:
        return None
    deployment = allowance.deployment
    needs = allowance.needs(snapshot, allowance.wanted(snapshot))
    for parent in deployment.read(deployment.inputs(snapshot.name)):
        if times.overlaps(gap.span, times.subtract(allowance.stays_missing(parent), needs)):
            return f"This run cannot fill it, since {display_name(parent)} lacks that time too"
    if gap.fate is GapAction.TRIED:
        return "The table holds rows of an earlier try, so the model's task tries it again"
    if not allowance.may_write_for(snapshot):
        return "The model's task fills it, if the tasks above it succeed"
    # The model, and the ancestors that lack the same time.
    behind, seen = [snapshot], {snapshot.name}
    for model in behind:
        if model.is_model and model.model.signals:
            return f"It is filled once the signal of {display_name(model)} is ready"
        if times.overlaps(gap.span, allowance.rejected(model)):
            return f"It is filled once {display_name(model)} passes its audits"
        parents = deployment.read(sorted({*deployment.inputs(model.name)} - seen))
        seen.update(parent.name for parent in parents)
        behind += [p for p in parents if times.overlaps(gap.span, allowance.calendar.gaps(p))]
    return "This run fills it"


def finish_run(session: Session, request: FinishRun) -> FinishResult:
    notify = session.context.notification_target_manager.notify
    try:
        if request.had_work:
            execute_statements(session, Deployment(session), RuntimeStage.AFTER_ALL)
    except Exception:
        notify(
            NotificationEvent.RUN_FAILURE, "after_all failed. See the log of the task that ran it."
        )
        raise
    if request.failed_tasks:
        summary = f"The run failed in {listed(request.failed_tasks)}."
        notify(NotificationEvent.RUN_FAILURE, summary)
    elif request.had_work:
        summary = "The run is complete."
        notify(NotificationEvent.RUN_END, environment=session.environment)
    else:
        summary = "No model was due, so there is nothing to finish."
    return FinishResult(summary, failed_tasks=list(request.failed_tasks))


@contextmanager
def between_statements(session: Session, deployment: Deployment) -> Iterator[None]:
    """For a task that is a whole run by itself. As in SQLMesh, `after_all` follows a failure."""
    execute_statements(session, deployment, RuntimeStage.BEFORE_ALL)
    try:
        yield
    finally:
        if not session.stop.requested:
            execute_statements(session, deployment, RuntimeStage.AFTER_ALL)


def execute_statements(session: Session, deployment: Deployment, stage: RuntimeStage) -> None:
    statements = session.state.get_environment_statements(session.environment)
    if any(getattr(statement, stage.value) for statement in statements):
        log.info("Running %s.", stage.value)
        snapshots = dict(deployment)
        execute_environment_statements(
            adapter=session.evaluator.adapter,
            environment_statements=statements,
            runtime_stage=stage,
            environment_naming_info=deployment.environment.naming_info,
            default_catalog=session.context.default_catalog,
            snapshots=snapshots,
            execution_time=times.now(),
            selected_models={
                s.node.dbt_unique_id for s in snapshots.values() if s.node.dbt_unique_id
            },
        )

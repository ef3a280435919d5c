"""The start and the end of a run: what `sqlmesh run` does once, and the report of older gaps."""

from __future__ import annotations

import logging
from collections.abc import Iterable

from sqlmesh.core.environment import execute_environment_statements
from sqlmesh.core.macros import RuntimeStage
from sqlmesh.core.notification_target import NotificationEvent
from sqlmesh.core.snapshot import Snapshot
from sqlmesh.core.snapshot.definition import apply_auto_restatements

from sqlmesh_dag_generator.common import times
from sqlmesh_dag_generator.common.formatting import (
    counted,
    gap_left_alone,
    listed,
    so_many,
    unquoted,
)
from sqlmesh_dag_generator.common.times import Span
from sqlmesh_dag_generator.engine.intervals.calendar import Calendar, send_all_states
from sqlmesh_dag_generator.engine.intervals.deployment import Deployment, display_name
from sqlmesh_dag_generator.engine.intervals.new_input import forecast, mark_arrived
from sqlmesh_dag_generator.engine.intervals.planner import LoadPlanner
from sqlmesh_dag_generator.engine.intervals.policy import Gap, GapAction
from sqlmesh_dag_generator.engine.kinds import follows_input, is_sliced
from sqlmesh_dag_generator.engine.records.announcements import open_loads
from sqlmesh_dag_generator.engine.records.claims import record_claims
from sqlmesh_dag_generator.engine.records.execution_time import clock, loaded_in
from sqlmesh_dag_generator.engine.records.marks import Cause, add_marks, mark, table_key
from sqlmesh_dag_generator.engine.session.context import Session
from sqlmesh_dag_generator.errors import ProjectError
from sqlmesh_dag_generator.protocol.messages import WarningKind
from sqlmesh_dag_generator.protocol.requests import FindGaps, FinishRun, Policy, StartRun, Window
from sqlmesh_dag_generator.protocol.results import (
    FinishResult,
    GapReport,
    GapSpan,
    GapsResult,
    StartResult,
)

log = logging.getLogger(__name__)


_NO_FILE = "deployed, but not in the files"
#: About what a task costs before it gets to its model.
_SHORT_MILLIS = 4000


def start_run(session: Session, request: StartRun) -> StartResult:
    deployment = Deployment.settled(session, request.policy.plan_wait_seconds)
    policy, records = request.policy, session.records
    if request.claims:
        # First, so that the models are owned even if the start then fails.
        record_claims(records, policy.dag_id, request.claims, deployment)
    records.delete_expired()
    drift = _drift(session, deployment, request)
    session.context.notification_target_manager.notify(
        NotificationEvent.RUN_START, environment=session.environment
    )
    snapshots = deployment.read(name for name in request.models if name in deployment)
    if session.environment == "prod":
        _auto_restate(session, deployment)
    timings = send_all_states(session, deployment, request.all_models).timings

    planner = LoadPlanner(session, deployment, request.window, policy.strict)
    due = {s.name: wanted for s in snapshots if (wanted := planner.wanted(s))}
    behind = [snapshot for snapshot in snapshots if planner.calendar.gaps(snapshot)]
    gaps = _gaps_of(planner, behind, policy)
    now = clock(session, policy.run, restart=not request.is_retry)
    ahead = forecast(planner.calendar, snapshots, request.new_input)
    reloads = sorted(ahead.reloads.union(request.may_reload.intersection(request.models)) - {*due})
    if session.environment == "prod":
        mark_arrived(session, planner.calendar, request.arrived)
    if due or reloads:
        execute_statements(session, deployment, RuntimeStage.BEFORE_ALL, [*due, *reloads], now)

    own = {name: policy.channels[name] for name in request.models if name in policy.channels}
    unannounced, receipts = open_loads(records, own)
    busy = {*due, *(snapshot.name for snapshot in behind), *_ahead_of(due, planner, snapshots)}
    busy.update(reloads, (name for name, at in ahead.loadable_at.items() if at <= times.now()))
    idle = [snapshot.name for snapshot in snapshots if snapshot.name not in busy]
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
        idle_until=min(filter(None, map(ahead.loadable_at.get, idle)), default=None),
        reloads=reloads,
        short_models=sum(timings[n].latest_ms < _SHORT_MILLIS for n in due.keys() & timings.keys()),
        gaps=gaps.gaps,
        reports=gaps.reports,
        recoverable=list(dict.fromkeys(each.model for each in gaps.reports if each.recoverable)),
        unannounced=sorted(unannounced),
        receipts=receipts,
        drift=drift,
    )


def _ahead_of(
    due: dict[str, list[Span]], planner: LoadPlanner, snapshots: list[Snapshot]
) -> set[str]:
    """Returns the models that this run may make due again. `snapshots` has parents first."""
    deployment, calendar, ahead = planner.deployment, planner.calendar, set()
    # For each model, the earliest time that it or an ancestor is about to load for the first time.
    new_from: dict[str, int] = {}
    for snapshot in snapshots:
        written = calendar.written(snapshot)
        above = [new_from[name] for name in deployment.inputs(snapshot.name) if name in new_from]
        if above and written and min(above) < written[-1][1] and follows_input(snapshot):
            ahead.add(snapshot.name)
        own = times.subtract(due.get(snapshot.name, ()), written) if is_sliced(snapshot) else []
        if starts := [*above, *(start for start, _ in own)]:
            new_from[snapshot.name] = min(starts)
    return ahead


def _drift(session: Session, deployment: Deployment, request: StartRun) -> dict[str, str]:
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
        _warn_of_drift(session, drift, request.fail_on_drift)
    return drift


def _warn_of_drift(session: Session, drift: dict[str, str], fails: bool) -> None:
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
    """Covers the whole environment at once, so that no child is left stale by its parent."""
    if not deployment.has_auto_restatement():
        return
    with session.locks.hold("auto-restatement", "auto-restatement"):
        # Read under the lock: another DAG's start may just have done this round.
        fresh = Deployment(session)
        snapshots = fresh.read(fresh.entries)
        restated, _ = apply_auto_restatements(fresh.by_id(), times.now())
        calendar, spans = Calendar(fresh, Window(times.now())), {}
        for model in restated:
            written = calendar.written(fresh[model.name])
            if stale := times.intersect(model.pending_restatement_intervals, written):
                spans[model.name] = stale
        why = "its auto_restatement_cron has fired"
        marks = [mark(n, table_key(fresh[n]), Cause.RESTATE, own, why) for n, own in spans.items()]
        add_marks(session.table_records, marks)
        session.state.update_auto_restatements(
            {snapshot.name_version: snapshot.next_auto_restatement_ts for snapshot in snapshots}
        )
    for name, stale in spans.items():
        log.info(
            "Auto-restatement makes %s due again for %s.", unquoted(name), times.describe(stale)
        )
    deployment.refresh(list(deployment.by_id().values()))


def find_gaps(session: Session, request: FindGaps) -> GapsResult:
    deployment = Deployment.settled(session, request.policy.plan_wait_seconds)
    planner = LoadPlanner(session, deployment, request.window, request.policy.strict)
    snapshots = deployment.read(name for name in request.models if name in deployment)
    return _gaps_of(planner, snapshots, request.policy)


def warn_of_gaps(session: Session, deployment: Deployment, reports: list[GapReport]) -> None:
    for report in reports:
        if not report.outlook:
            text = gap_left_alone(display_name(deployment[report.model]), **vars(report.gap))
            session.warn(WarningKind.GAP, report.model, text)


def _gaps_of(planner: LoadPlanner, snapshots: list[Snapshot], policy: Policy) -> GapsResult:
    gaps: dict[str, list[GapSpan]] = {}
    reports = []
    for snapshot in snapshots:
        for gap in planner.older_gaps(snapshot):
            span = GapSpan(
                times.to_datetime(gap.span[0]), times.to_datetime(gap.span[1]), gap.intervals
            )
            gaps.setdefault(snapshot.name, []).append(span)
            is_left = gap.action is GapAction.LEAVE
            reports.append(
                GapReport(
                    snapshot.name,
                    span,
                    outlook=None if is_left else _outlook(planner, snapshot, gap, policy),
                    excess=is_left
                    and not planner.is_within_bound(snapshot, gap.span, gap.intervals),
                    recoverable=gap.action is GapAction.RECOVER,
                )
            )
    return GapsResult(f"{counted(len(reports), 'gap')}.", gaps=gaps, reports=reports)


def _outlook(planner: LoadPlanner, snapshot: Snapshot, gap: Gap, policy: Policy) -> str:
    """Says what this run will do about a gap that it does not leave alone."""
    deployment = planner.deployment
    needs = planner.needs(snapshot, planner.wanted(snapshot))
    for parent in deployment.read(deployment.inputs(snapshot.name)):
        if times.overlaps(gap.span, times.subtract(planner.abandoned(parent), needs)):
            return f"This run cannot fill it, since {display_name(parent)} lacks that time too"
    if gap.action is GapAction.RETRY:
        return "An earlier load of it failed, so the model's task tries it again"
    if snapshot.name in policy.off_limits:
        return "The model's task fills it, if the tasks above it succeed"
    # The model, and the ancestors that lack the same time.
    behind, seen = [snapshot], {snapshot.name}
    for model in behind:
        if model.is_model and model.model.signals:
            return f"It is filled once the signal of {display_name(model)} is ready"
        if times.overlaps(gap.span, planner.rejected(model)):
            return f"It is filled once {display_name(model)} passes its audits"
        parents = deployment.read(sorted({*deployment.inputs(model.name)} - seen))
        seen.update(parent.name for parent in parents)
        behind += [p for p in parents if times.overlaps(gap.span, planner.calendar.gaps(p))]
    return "This run fills it"


def finish_run(session: Session, request: FinishRun) -> FinishResult:
    notify = session.context.notification_target_manager.notify
    # A task that was cleared may have loaded a model that was not due at the start.
    ran = {
        *(request.due or ()),
        *(loaded_in(session.records, request.run) if session.state else ()),
    }
    had_work = bool(ran) or request.due is None
    try:
        if had_work:
            deployment, now = Deployment(session), clock(session, request.run)
            execute_statements(session, deployment, RuntimeStage.AFTER_ALL, ran, now)
    except Exception:
        notify(
            NotificationEvent.RUN_FAILURE, "after_all failed. See the log of the task that ran it."
        )
        raise
    if request.failed_tasks:
        summary = f"The run failed in {listed(request.failed_tasks)}."
        notify(NotificationEvent.RUN_FAILURE, summary)
    elif had_work:
        summary = "The run is complete."
        notify(NotificationEvent.RUN_END, environment=session.environment)
    else:
        summary = "No model was due, so there is nothing to finish."
    return FinishResult(summary, failed_tasks=list(request.failed_tasks))


def execute_statements(
    session: Session,
    deployment: Deployment,
    stage: RuntimeStage,
    running: Iterable[str],
    execution_time: int,
) -> None:
    """dbt's hooks see the `running` models as `selected_resources`."""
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
            execution_time=execution_time,
            selected_models={
                unique_id
                for name in running
                if name in snapshots and (unique_id := snapshots[name].node.dbt_unique_id)
            },
        )

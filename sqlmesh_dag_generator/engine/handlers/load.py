"""Loads models."""

from __future__ import annotations

import logging
import time
from contextlib import closing
from dataclasses import replace
from typing import Any

from sqlmesh_dag_generator.common import times
from sqlmesh_dag_generator.common.formatting import (
    counted,
    duration,
    listed,
    nothing_done,
    unquoted,
)
from sqlmesh_dag_generator.engine.failures import failure_of
from sqlmesh_dag_generator.engine.handlers.lifecycle import (
    between_statements,
    find_gaps,
    finish_run,
    start_run,
)
from sqlmesh_dag_generator.engine.intervals.deployment import (
    SharedDeployment,
    display_name,
    is_only_audited,
)
from sqlmesh_dag_generator.engine.intervals.executor import ParallelExecutor
from sqlmesh_dag_generator.engine.intervals.loader import Load, Loader, why_not_all
from sqlmesh_dag_generator.engine.intervals.outcomes import (
    as_a_run,
    load_each,
    loaded_by_model,
)
from sqlmesh_dag_generator.engine.intervals.policy import IntervalPolicy
from sqlmesh_dag_generator.engine.observe.recorder import attributing, for_model
from sqlmesh_dag_generator.engine.session.context import Session
from sqlmesh_dag_generator.errors import ConfigError, RunError
from sqlmesh_dag_generator.protocol.requests import (
    Backfill,
    FindGaps,
    FinishRun,
    IntervalRequest,
    LoadModels,
    Recover,
    RunAll,
    RunModel,
)
from sqlmesh_dag_generator.protocol.results import LoadResult, ModelResult, Outcome, Reason, Result

log = logging.getLogger(__name__)


def run_model(session: Session, request: RunModel) -> ModelResult:
    began = time.monotonic()
    [name] = request.models
    shared = SharedDeployment(session, request.policy.plan_wait_seconds)
    return load_model(session, request, Loader(session, request, shared), name, began)


def load_model(
    session: Session, request: IntervalRequest[Any], loader: Loader, name: str, began: float
) -> ModelResult:
    with as_a_run(session, request):
        load = loader.load(name)
    if not load:
        return ModelResult.skipped(
            Reason.NOT_DEPLOYED,
            f"Nothing loaded: {unquoted(name)} is in the project's files but not in "
            f"{session.environment}. Deploy it with `sqlmesh plan` or the plan task.",
            model=name,
        )
    snapshot, calendar = load.snapshot, loader.allowance.calendar
    rest = why_not_all(load)
    if load.tally.intervals:
        result = _success(load, time.monotonic() - began)
        if rest:
            result = replace(result, summary=f"{result.summary} The rest must wait: {rest[1]}.")
    else:
        reason, why = rest or (Reason.UP_TO_DATE, "it has all that is due in this run")
        summary = nothing_done(display_name(snapshot), is_only_audited(snapshot), why)
        result = ModelResult.skipped(reason, summary, model=name, cron=snapshot.node.cron)
    if rest and (
        rest[0] is Reason.WAITING_ON_SIGNAL or loader.allowance.may_come(snapshot, load.verdict)
    ):
        result = replace(result, waits=rest[1])
    if not (gaps := calendar.gaps(snapshot)):
        return result
    older = [gap for gap in gaps if not times.overlaps(gap, load.verdict.wanted)]
    left = f" An older gap is left alone: {times.describe(older)}." if older else ""
    overdue = (times.now() - calendar.due_at(snapshot, gaps[0])) / 1000
    return replace(
        result, summary=result.summary + left, missing=times.merge(gaps), overdue_seconds=overdue
    )


def _success(load: Load, seconds: float) -> ModelResult:
    tally, audits = load.tally, load.tally.audit_summary()
    verb = "Audited" if is_only_audited(load.snapshot) else "Loaded"
    rows = f", {counted(sum(tally.rows), 'row')}" if tally.rows else ""
    summary = (
        f"{verb} {display_name(load.snapshot)}: {times.describe(tally.intervals)}{rows}, "
        f"in {duration(seconds)}."
    )
    if warned := [name for name, audit in audits.items() if audit.failing_rows]:
        summary += f" Audits that warn: {listed(warned)}."
    return ModelResult(
        summary,
        model=load.snapshot.name,
        intervals=times.merge(tally.intervals),
        audits=audits,
        duration_ms=round(seconds * 1000),
        rows=sum(tally.rows) if tally.rows else None,
    )


def load_models(session: Session, request: LoadModels) -> Result:
    shared = SharedDeployment(session, request.policy.plan_wait_seconds)
    executor: ParallelExecutor[ModelResult] = ParallelExecutor(
        session, request, shared, request.models, request.after, request.timeout_seconds
    )

    def load(loader: Loader, name: str) -> ModelResult:
        with for_model(name):
            return load_model(session, request, loader, name, time.monotonic())

    with attributing(session.recorder), closing(executor.each(load)) as ends:
        for name, end in ends:
            if error := end.exception():
                with for_model(name):
                    outcome = Outcome(name, failure=failure_of(error, session.project, request))
            else:
                outcome = Outcome(name, end.result())
            session.recorder.send(outcome)
            late_minutes, is_patient = request.late_minutes.get(name), name in request.patient
            if not (outcome.result and outcome.result.lets_children_go(late_minutes, is_patient)):
                for descendant in executor.hold_back(name):
                    session.recorder.send(Outcome(descendant))
    return Result(f"Went through {counted(len(request.models), 'model')}.")


def run_all(session: Session, request: RunAll) -> LoadResult:
    found = start_run(session, request)
    if found.gaps:
        # For its warnings.
        find_gaps(session, FindGaps(list(found.gaps), request.window, request.policy))
    if not found.due:
        return LoadResult.skipped(Reason.NOT_DUE, f"Nothing loaded. {found.summary}")
    shared = SharedDeployment(session, request.policy.plan_wait_seconds)
    # All of them, since a gap that is filled late makes its readers due again.
    names = [name for name in request.models if name in shared.current]
    failed = ["SQLMesh"]
    try:
        loads, failures = load_each(session, request, shared, names, stops_descendants=True)
        failed = [unquoted(name) for name in failures]
    finally:
        if not session.stop.requested:
            finish_run(session, FinishRun(had_work=True, failed_tasks=failed))
    loaded = loaded_by_model(loads)
    summary = f"Loaded {counted(len(loaded), 'model')}."
    if failures:
        raise RunError("\n".join([*failures.values(), summary]))
    waiting = {load.snapshot.name: rest[0] for load in loads if (rest := why_not_all(load))}
    if waiting:
        summary += f" These must wait, as the lines above say: {listed(map(unquoted, waiting))}."
    if not loaded:
        return LoadResult.skipped(next(iter(waiting.values()), Reason.UP_TO_DATE), summary)
    return LoadResult(summary, models=loaded)


def recover(session: Session, request: Recover) -> LoadResult:
    """A model that fails here is left to its own task, which tries the same gap and turns red.

    Were this task to fail instead, one broken model would stop every other on the next tick.
    """
    shared = SharedDeployment(session, request.policy.plan_wait_seconds)
    snapshots = shared.current.read(name for name in request.models if name in shared.current)
    allowance = IntervalPolicy(session, shared.current, request.window, request.policy)
    mine = [snapshot.name for snapshot in snapshots if allowance.may_write_for(snapshot)]
    loads, failures = load_each(session, request, shared, mine, older_gaps_only=True)
    for cause in failures.values():
        log.error("%s", cause)
    loaded = loaded_by_model(loads)
    left = [*failures, *(load.snapshot.name for load in loads if why_not_all(load))]
    left += [
        s.name for s in snapshots if not allowance.may_write_for(s) and allowance.recoverable(s)
    ]
    summary = (
        f"Filled the gaps of {counted(len(loaded), 'model')}." if loaded else "No gap was filled."
    )
    if left:
        summary += f" Left to their own tasks: {listed(map(unquoted, left))}."
    if not loaded:
        return LoadResult.skipped(
            Reason.LEFT_TO_MODEL_TASKS if left else Reason.NO_GAPS, summary, left=left
        )
    return LoadResult(summary, models=loaded, left=left)


def backfill(session: Session, request: Backfill) -> LoadResult:
    shared = SharedDeployment(session, request.policy.plan_wait_seconds)
    deployment = shared.current
    allowance = IntervalPolicy(session, deployment, request.window, request.policy)
    if absent := [name for name in request.models if name not in deployment]:
        raise ConfigError(
            f"Not deployed: {listed(map(unquoted, absent))}. Apply a plan, then backfill."
        )
    snapshots = deployment.read(request.models)
    if not any(allowance.wanted(snapshot) for snapshot in snapshots):
        return LoadResult.skipped(
            Reason.UP_TO_DATE,
            "Nothing loaded: these models already have every whole interval of that window. To "
            "load it again, restate it: create_restate_task, or `sqlmesh plan --restate-model`.",
        )
    with between_statements(session, deployment):
        loads, failures = load_each(session, request, shared, list(request.models))
    waiting = [
        f"{display_name(load.snapshot)}: {rest[1]}" for load in loads if (rest := why_not_all(load))
    ]
    if failures or waiting:
        problems = [*dict.fromkeys(failures.values()), *waiting]
        raise RunError("The backfill is not complete.\n" + "\n".join(problems))
    loaded = loaded_by_model(loads)
    return LoadResult(f"Backfilled {counted(len(loaded), 'model')}.", models=loaded)

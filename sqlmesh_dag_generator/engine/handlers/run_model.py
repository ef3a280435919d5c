"""Loads one model, and says what came of it."""

from __future__ import annotations

import time
from dataclasses import replace
from typing import Any

from sqlmesh_dag_generator import times
from sqlmesh_dag_generator.engine.intervals.attempt import Load, why_not_all
from sqlmesh_dag_generator.engine.intervals.deployment import (
    SharedDeployment,
    display_name,
    is_only_audited,
)
from sqlmesh_dag_generator.engine.intervals.loader import Loader
from sqlmesh_dag_generator.engine.intervals.outcomes import (
    as_a_run,
)
from sqlmesh_dag_generator.engine.session.context import Session
from sqlmesh_dag_generator.protocol.requests import IntervalRequest, RunModel
from sqlmesh_dag_generator.protocol.results import ModelResult, Reason
from sqlmesh_dag_generator.words import counted, duration, listed, nothing_done, unquoted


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

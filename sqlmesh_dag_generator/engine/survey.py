"""The requests that only read state: gaps, coverage for a sensor, and status."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from sqlmesh.core.snapshot import Snapshot

from sqlmesh_dag_generator import times
from sqlmesh_dag_generator.engine.deployment import Deployment
from sqlmesh_dag_generator.engine.intervals import Calendar
from sqlmesh_dag_generator.engine.loader import display_name
from sqlmesh_dag_generator.engine.requests import CheckCoverage, FindGaps, ReadStatus
from sqlmesh_dag_generator.engine.results import Result
from sqlmesh_dag_generator.engine.session import Session
from sqlmesh_dag_generator.words import counted, listed, unquoted


def describe_older_gaps(calendar: Calendar, snapshots: Iterable[Snapshot]) -> dict[str, Any]:
    return {
        snapshot.name: [
            {"start": times.iso(run[0][0]), "end": times.iso(run[-1][1]), "intervals": len(run)}
            for run in runs
        ]
        for snapshot in snapshots
        if (runs := calendar.older_gaps(snapshot))
    }


def find_gaps(session: Session, request: FindGaps) -> Result:
    deployment = Deployment.settled(session, request.policy.plan_wait_seconds)
    snapshots = deployment.read(name for name in request.models if name in deployment)
    gaps = describe_older_gaps(Calendar(deployment, request.window), snapshots)
    return Result(f"{counted(len(gaps), 'model')} with gaps.", {"gaps": gaps})


def check_coverage(session: Session, request: CheckCoverage) -> Result:
    [name] = request.models
    deployment = Deployment(session)
    if name not in deployment or not deployment.environment.finalized_ts:
        return Result(f"Waiting: {unquoted(name)} is not deployed yet.", {"covered": False})
    calendar = Calendar(deployment, request.window)
    [parent] = deployment.read([name])
    if request.readers:
        readers = deployment.read(reader for reader in request.readers if reader in deployment)
        lacking = [
            span
            for reader in readers
            for span in calendar.obstacles(reader, parent, request.policy.strict)
            if times.overlaps(span, calendar.wanted(reader))
        ]
    else:
        lacking = sorted({*calendar.gaps(parent)} & {*calendar.wanted(parent)})
    if lacking:
        spans = times.describe((start, min(end, request.window.end)) for start, end in lacking)
        return Result(f"Waiting: {display_name(parent)} lacks {spans}.", {"covered": False})
    return Result(f"{display_name(parent)} has what this run needs.", {"covered": True})


def read_status(session: Session, request: ReadStatus) -> Result:
    deployment = Deployment(session)
    deployed = [name for name in request.models if name in deployment]
    deployment.read({*deployed, *(p for name in deployed for p in deployment.inputs(name))})
    calendar = Calendar(deployment, request.window)
    models = {
        name: {
            "drift": deployment.drift(name, request.definitions),
            **(_status(calendar, deployment[name]) if name in deployment else _NOT_DEPLOYED),
        }
        for name in request.models
    }
    values = {"finalized": bool(deployment.environment.finalized_ts), "models": models}
    return Result(f"The status of {counted(len(models), 'model')}.", values)


_NOT_DEPLOYED: dict[str, Any] = {
    "status": "not_deployed",
    "start": None,
    "loaded_through": None,
    "gaps": [],
    "missing_intervals": 0,
    "overdue_since": None,
    "why": "apply a plan to deploy it",
}


def _status(calendar: Calendar, snapshot: Snapshot) -> dict[str, Any]:
    recorded, gaps = calendar.recorded(snapshot), calendar.gaps(snapshot)
    inputs = calendar.deployment.read(calendar.deployment.inputs(snapshot.name)) if gaps else []
    missing = times.merge(gaps)
    blamed = [p for p in inputs if any(times.overlaps(gap, missing) for gap in calendar.gaps(p))]
    if not gaps:
        why = None
    elif blamed:
        why = f"it reads {listed(map(display_name, blamed), 3)}, which lacks the same time"
    elif snapshot.pending_restatement_intervals:
        why = "it waits for auto-restatement"
    elif snapshot.is_model and snapshot.model.signals:
        why = f"its signal {listed(n for n, _ in snapshot.model.signals)} may not be ready"
    else:
        why = "its parents have the data, so its own task failed or has not run"
    return {
        "status": "behind" if gaps else "up_to_date",
        "start": times.iso(min([calendar.first_moment(snapshot), *(s for s, _ in recorded[:1])])),
        "loaded_through": times.iso(recorded[-1][1]) if recorded else None,
        "gaps": times.iso_spans(gaps),
        "missing_intervals": len(gaps),
        "overdue_since": times.iso(calendar.due_at(snapshot, gaps[0])) if gaps else None,
        "why": why,
    }

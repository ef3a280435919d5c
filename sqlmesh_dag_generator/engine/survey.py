"""The requests that only read state: gaps, coverage for a sensor, and status."""

from __future__ import annotations

from typing import Any

from sqlmesh.core.snapshot import Snapshot

from sqlmesh_dag_generator import times
from sqlmesh_dag_generator.engine.allowance import Allowance, Fate, Gap
from sqlmesh_dag_generator.engine.deployment import Deployment, display_name
from sqlmesh_dag_generator.engine.intervals import Calendar
from sqlmesh_dag_generator.engine.requests import CheckCoverage, FindGaps, ReadStatus
from sqlmesh_dag_generator.engine.results import GapReport, Result
from sqlmesh_dag_generator.engine.session import Session
from sqlmesh_dag_generator.words import counted, listed, unquoted


def describe_gap(gap: Gap) -> dict[str, Any]:
    return {
        "start": times.iso(gap.span[0]),
        "end": times.iso(gap.span[1]),
        "intervals": gap.intervals,
    }


def find_gaps(session: Session, request: FindGaps) -> Result:
    deployment = Deployment.settled(session, request.policy.plan_wait_seconds)
    allowance = Allowance(session, deployment, request.window, request.policy)
    reports = [
        GapReport(
            snapshot.name,
            describe_gap(gap),
            _outlook(allowance, snapshot, gap),
            excess=gap.fate is Fate.LEFT and allowance.exceeds_bound(snapshot, gap),
        )
        for snapshot in deployment.read(name for name in request.models if name in deployment)
        for gap in allowance.older_gaps(snapshot)
    ]
    return Result(f"{counted(len(reports), 'gap')}.", {"reports": reports})


def _outlook(allowance: Allowance, snapshot: Snapshot, gap: Gap) -> str | None:
    """What this run will do about a gap, promising no more than it can. None if it leaves it."""
    if gap.fate is Fate.LEFT:
        return None
    deployment = allowance.deployment
    needs = allowance.needs(snapshot, allowance.wanted(snapshot))
    for parent in deployment.read(deployment.inputs(snapshot.name)):
        if times.overlaps(gap.span, times.subtract(allowance.stays_missing(parent), needs)):
            return f"This run cannot fill it, since {display_name(parent)} lacks that time too"
    if gap.fate is Fate.TRIED:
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


def check_coverage(session: Session, request: CheckCoverage) -> Result:
    [name] = request.models
    deployment = Deployment(session)
    if name not in deployment or not deployment.environment.finalized_ts:
        return Result(f"Waiting: {unquoted(name)} is not deployed yet.", {"covered": False})
    allowance = Allowance(session, deployment, request.window, request.policy)
    [parent] = deployment.read([name])
    lacking = []
    for reader in deployment.read(reader for reader in request.readers if reader in deployment):
        wanted = allowance.wanted(reader)
        # No run of the parent's DAG will fill these, and the reader goes on without them.
        left = times.subtract(allowance.stays_missing(parent), allowance.needs(reader, wanted))
        spans = times.subtract(allowance.lacks(parent), left)
        lacking += [span for span in spans if times.overlaps(span, wanted)]
    if not request.readers:
        lacking = sorted({*allowance.calendar.gaps(parent)} & {*allowance.wanted(parent)})
    if lacking:
        time = times.describe((start, min(end, request.window.end)) for start, end in lacking)
        return Result(f"Waiting: {display_name(parent)} lacks {time}.", {"covered": False})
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
    elif any(times.overlaps(gap, snapshot.pending_restatement_intervals) for gap in missing):
        why = "it is due again, after auto-restatement, a failed audit or a parent's late data"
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

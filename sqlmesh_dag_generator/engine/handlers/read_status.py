"""How far each model is loaded, and why it is behind."""

from __future__ import annotations

from typing import Any

from sqlmesh.core.snapshot import Snapshot

from sqlmesh_dag_generator import times
from sqlmesh_dag_generator.engine.intervals.calendar import Calendar
from sqlmesh_dag_generator.engine.intervals.deployment import Deployment, display_name
from sqlmesh_dag_generator.engine.session.context import Session
from sqlmesh_dag_generator.protocol.requests import ReadStatus
from sqlmesh_dag_generator.protocol.results import Result
from sqlmesh_dag_generator.words import counted, listed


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

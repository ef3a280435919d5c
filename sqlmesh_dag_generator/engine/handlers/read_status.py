"""How far each model is loaded, and why it is behind."""

from __future__ import annotations

from sqlmesh.core.snapshot import Snapshot

from sqlmesh_dag_generator import times
from sqlmesh_dag_generator.engine.intervals.calendar import Calendar
from sqlmesh_dag_generator.engine.intervals.deployment import Deployment, display_name
from sqlmesh_dag_generator.engine.session.context import Session
from sqlmesh_dag_generator.protocol.requests import ReadStatus
from sqlmesh_dag_generator.protocol.results import ModelStatus, Standing, StatusResult
from sqlmesh_dag_generator.words import counted, listed


def read_status(session: Session, request: ReadStatus) -> StatusResult:
    deployment = Deployment(session)
    deployed = [name for name in request.models if name in deployment]
    deployment.read({*deployed, *(p for name in deployed for p in deployment.inputs(name))})
    calendar = Calendar(deployment, request.window)
    models = {}
    for name in request.models:
        drift = deployment.drift(name, request.definitions)
        models[name] = (
            _status(calendar, deployment[name], drift)
            if name in deployment
            else ModelStatus(drift, Standing.NOT_DEPLOYED, why="apply a plan to deploy it")
        )
    finalized = bool(deployment.environment.finalized_ts)
    summary = f"The status of {counted(len(models), 'model')}."
    return StatusResult(summary, finalized=finalized, models=models)


def _status(calendar: Calendar, snapshot: Snapshot, drift: str | None) -> ModelStatus:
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
    start = min([calendar.first_moment(snapshot), *(s for s, _ in recorded[:1])])
    return ModelStatus(
        drift,
        Standing.BEHIND if gaps else Standing.UP_TO_DATE,
        start=times.to_datetime(start),
        loaded_through=times.to_datetime(recorded[-1][1]) if recorded else None,
        gaps=missing,
        missing_intervals=len(gaps),
        overdue_since=times.to_datetime(calendar.due_at(snapshot, gaps[0])) if gaps else None,
        why=why,
    )

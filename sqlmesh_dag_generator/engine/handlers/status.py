"""How far each model is loaded, and why it is behind."""

from __future__ import annotations

from functools import cache

from sqlmesh.core.snapshot import Snapshot

from sqlmesh_dag_generator.common import times
from sqlmesh_dag_generator.common.formatting import counted, listed
from sqlmesh_dag_generator.engine.intervals.calendar import Calendar
from sqlmesh_dag_generator.engine.intervals.deployment import Deployment, display_name
from sqlmesh_dag_generator.engine.intervals.state_updates import send_all_states
from sqlmesh_dag_generator.engine.session.context import Session
from sqlmesh_dag_generator.protocol.requests import ReadStatus
from sqlmesh_dag_generator.protocol.results import ModelStatus, Standing, StatusResult


def read_status(session: Session, request: ReadStatus) -> StatusResult:
    deployment = Deployment(session)
    deployed = [name for name in request.models if name in deployment]
    deployment.read({*deployed, *(p for name in deployed for p in deployment.inputs(name))})
    send_all_states(session, deployment, request.models)
    calendar = Calendar(deployment, request.window)
    reasons, models = _Reasons(calendar), {}
    for name in request.models:
        drift = deployment.drift(name, request.definitions)
        models[name] = (
            _status(calendar, reasons, deployment[name], drift)
            if name in deployment
            else ModelStatus(drift, Standing.NOT_DEPLOYED, why="apply a plan to deploy it")
        )
    finalized = bool(deployment.environment.finalized_ts)
    summary = f"The status of {counted(len(models), 'model')}."
    return StatusResult(summary, finalized=finalized, models=models)


class _Reasons:
    def __init__(self, calendar: Calendar) -> None:
        self._deployment = calendar.deployment
        self._missing = cache(lambda snapshot: times.merge(calendar.gaps(snapshot)))
        self._blamed = cache(self._parent_that_lacks_the_same)

    def of(self, snapshot: Snapshot) -> str:
        root = snapshot
        while parent := self._blamed(root):
            root = parent
        if root is snapshot:
            return f"its {self._own(root)}"
        return f"it waits for {display_name(root)}, whose {self._own(root)}"

    def _parent_that_lacks_the_same(self, snapshot: Snapshot) -> Snapshot | None:
        parents = self._deployment.read(self._deployment.inputs(snapshot.name))
        missing = self._missing(snapshot)
        return next((p for p in parents if times.intersect(self._missing(p), missing)), None)

    def _own(self, snapshot: Snapshot) -> str:
        if times.intersect(self._missing(snapshot), snapshot.pending_restatement_intervals):
            return (
                "rows failed an audit (see the task's log), or are due again after a restatement "
                "or a parent's late data"
            )
        if snapshot.is_model and snapshot.model.signals:
            return f"signal {listed(name for name, _ in snapshot.model.signals)} may not be ready"
        return "own task failed or has not run"


def _status(
    calendar: Calendar, reasons: _Reasons, snapshot: Snapshot, drift: str | None
) -> ModelStatus:
    recorded, gaps = calendar.recorded(snapshot), calendar.gaps(snapshot)
    start = min([calendar.first_moment(snapshot), *(s for s, _ in recorded[:1])])
    return ModelStatus(
        drift,
        Standing.BEHIND if gaps else Standing.UP_TO_DATE,
        start=times.to_datetime(start),
        loaded_through=times.to_datetime(recorded[-1][1]) if recorded else None,
        gaps=times.merge(gaps),
        missing_intervals=len(gaps),
        overdue_since=times.to_datetime(calendar.due_at(snapshot, gaps[0])) if gaps else None,
        why=reasons.of(snapshot) if gaps else None,
    )

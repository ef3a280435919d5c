"""Sends the task what state holds of models, so that the status page needs no SQLMesh."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

from sqlmesh.core.snapshot import Snapshot

from sqlmesh_dag_generator.common import times
from sqlmesh_dag_generator.common.times import Span
from sqlmesh_dag_generator.engine.intervals.calendar import Calendar
from sqlmesh_dag_generator.engine.intervals.deployment import Deployment
from sqlmesh_dag_generator.engine.session.context import Session
from sqlmesh_dag_generator.protocol.messages import ModelState, StateUpdate
from sqlmesh_dag_generator.protocol.requests import Window


def model_state(
    calendar: Calendar, snapshot: Snapshot, invalidated: Sequence[Span] = ()
) -> ModelState:
    """`invalidated` has been marked as pending since the snapshot's intervals were read."""
    node = snapshot.node
    return ModelState(
        node.cron,
        str(node.cron_tz or "UTC"),
        node.interval_unit.value,
        *calendar.lifetime(snapshot),
        recorded=times.subtract(calendar.recorded(snapshot), invalidated),
        due_again=bool(invalidated or snapshot.pending_restatement_intervals),
    )


def send_all_states(session: Session, deployment: Deployment, names: Sequence[str]) -> None:
    inputs = {name: deployment.inputs(name) if name in deployment else [] for name in names}
    session.recorder.send(StateUpdate(_states(deployment, names), inputs=inputs))


def send_invalidated(
    session: Session, calendar: Calendar, spans: Mapping[Snapshot, list[Span]]
) -> None:
    session.recorder.send(
        StateUpdate({s.name: model_state(calendar, s, own) for s, own in spans.items()})
    )


@contextmanager
def sending_states_after(session: Session, names: Iterable[str]) -> Iterator[None]:
    """For a plan, which may have changed these models even if it fails."""
    try:
        yield
    finally:
        # The plan's own outcome is what the task must report.
        with suppress(Exception):
            session.stop.raise_if_requested()
            session.recorder.send(StateUpdate(_states(Deployment(session), names)))


def _states(deployment: Deployment, names: Iterable[str]) -> dict[str, ModelState]:
    calendar = Calendar(deployment, Window(times.now()))
    snapshots = deployment.read(name for name in names if name in deployment)
    return {snapshot.name: model_state(calendar, snapshot) for snapshot in snapshots}

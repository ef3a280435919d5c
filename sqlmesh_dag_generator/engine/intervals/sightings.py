"""Tells the task what state holds of models, so that the status page needs no SQLMesh."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

from sqlmesh.core.snapshot import Snapshot

from sqlmesh_dag_generator import times
from sqlmesh_dag_generator.engine.intervals.calendar import Calendar
from sqlmesh_dag_generator.engine.intervals.deployment import Deployment
from sqlmesh_dag_generator.engine.session.context import Session
from sqlmesh_dag_generator.protocol.messages import Seen, Sighting
from sqlmesh_dag_generator.protocol.requests import Window
from sqlmesh_dag_generator.times import Span


def sighting(calendar: Calendar, snapshot: Snapshot, reopened: Sequence[Span] = ()) -> Sighting:
    """`reopened` has been made due again since the snapshot's intervals were read."""
    node = snapshot.node
    return Sighting(
        node.cron,
        str(node.cron_tz or "UTC"),
        node.interval_unit.value,
        *calendar.lifetime(snapshot),
        recorded=times.subtract(calendar.recorded(snapshot), reopened),
        due_again=bool(reopened or snapshot.pending_restatement_intervals),
    )


def tell_of_all(session: Session, deployment: Deployment, names: Sequence[str]) -> None:
    inputs = {name: deployment.inputs(name) if name in deployment else [] for name in names}
    session.recorder.send(Seen(_states(deployment, names), inputs=inputs))


def tell_of_reopened(
    session: Session, calendar: Calendar, spans: Mapping[Snapshot, list[Span]]
) -> None:
    session.recorder.send(Seen({s.name: sighting(calendar, s, own) for s, own in spans.items()}))


@contextmanager
def telling_afterwards(session: Session, names: Iterable[str]) -> Iterator[None]:
    """For a plan, which may have changed these models even if it fails."""
    try:
        yield
    finally:
        # The plan's own outcome is what the task must report.
        with suppress(Exception):
            session.stop.raise_if_requested()
            session.recorder.send(Seen(_states(Deployment(session), names)))


def _states(deployment: Deployment, names: Iterable[str]) -> dict[str, Sighting]:
    calendar = Calendar(deployment, Window(times.now()))
    snapshots = deployment.read(name for name in names if name in deployment)
    return {snapshot.name: sighting(calendar, snapshot) for snapshot in snapshots}

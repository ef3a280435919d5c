"""Checks that the warehouse and state can be used."""

from __future__ import annotations

from sqlmesh_dag_generator.engine.intervals.deployment import Deployment
from sqlmesh_dag_generator.engine.session.context import Session
from sqlmesh_dag_generator.errors import NotDeployed
from sqlmesh_dag_generator.protocol.requests import CheckHealth
from sqlmesh_dag_generator.protocol.results import HealthResult
from sqlmesh_dag_generator.words import counted


def check_health(session: Session, request: CheckHealth) -> HealthResult:
    _ = session.evaluator
    try:
        deployment = Deployment(session)
    except NotDeployed:
        if request.require_deployed:
            raise
        summary = f"Warehouse and state are reachable. The plan will deploy {session.environment}."
        return HealthResult(summary)
    summary = (
        "Warehouse and state are reachable, state fits this SQLMesh, and "
        f"{session.environment} has {counted(len(deployment), 'model')}."
    )
    return HealthResult(summary, models=len(deployment))

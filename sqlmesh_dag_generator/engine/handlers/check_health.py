"""Checks that the warehouse and state can be used."""

from __future__ import annotations

from sqlmesh_dag_generator.engine.intervals.deployment import Deployment, NotDeployed
from sqlmesh_dag_generator.engine.session.context import Session
from sqlmesh_dag_generator.protocol.requests import CheckHealth
from sqlmesh_dag_generator.protocol.results import Result
from sqlmesh_dag_generator.words import counted


def check_health(session: Session, request: CheckHealth) -> Result:
    _ = session.evaluator
    try:
        deployment = Deployment(session)
    except NotDeployed:
        if request.require_deployed:
            raise
        summary = f"Warehouse and state are reachable. The plan will deploy {session.environment}."
        return Result(summary, {"status": "success", "models": 0})
    summary = (
        "Warehouse and state are reachable, state fits this SQLMesh, and "
        f"{session.environment} has {counted(len(deployment), 'model')}."
    )
    return Result(summary, {"status": "success", "models": len(deployment)})

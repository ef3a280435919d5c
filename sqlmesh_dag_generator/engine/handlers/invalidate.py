"""Expires a virtual environment, which the next janitor then removes."""

from __future__ import annotations

from sqlmesh_dag_generator.engine.plans.applying import only_plan
from sqlmesh_dag_generator.engine.session.context import Session
from sqlmesh_dag_generator.protocol.requests import Invalidate
from sqlmesh_dag_generator.protocol.results import Reason, Result


def invalidate(session: Session, request: Invalidate) -> Result:
    name = session.environment
    # A plan that ended later would renew the environment.
    with only_plan(session):
        if not (session.state and session.state.get_environment(name)):
            return Result.skipped(Reason.NOT_DEPLOYED, f"There is no environment {name} to expire.")
        session.state.invalidate_environment(name)
    return Result(f"{name} has expired. The next janitor removes it.")

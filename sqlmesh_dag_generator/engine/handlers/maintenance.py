"""The janitor, and expiring an environment."""

from __future__ import annotations

import inspect

from sqlmesh_dag_generator.engine.internals.state import never_expire
from sqlmesh_dag_generator.engine.plans.apply import only_plan
from sqlmesh_dag_generator.engine.session.context import Session
from sqlmesh_dag_generator.errors import ConfigError
from sqlmesh_dag_generator.protocol.requests import CleanUp, ExpireEnvironment
from sqlmesh_dag_generator.protocol.results import Reason, Result


def clean_up(session: Session, request: CleanUp) -> Result:
    run_janitor = session.context.run_janitor
    only = {"environment": request.environment} if request.environment else {}
    if only and "environment" not in inspect.signature(run_janitor).parameters:
        raise ConfigError(
            "This SQLMesh cannot clean up one environment alone. Upgrade it, or leave "
            "environment unset to clean up all that has expired."
        )
    if not session.state:
        return Result.skipped(Reason.NOT_DEPLOYED, "Nothing to clean up: no plan was ever applied.")
    _ = session.evaluator
    if not only:
        # This task's own DAG runs on that environment.
        never_expire(session.context.state_sync, session.environment)
    # Two janitors that compact at once would record intervals twice.
    with session.locks.hold("the janitor's lock", "janitor"):
        run_janitor(request.ignore_ttl, **only)  # type: ignore[arg-type]
    what = (
        f"the environment {request.environment}, if it had expired"
        if only
        else "all that had expired"
    )
    return Result(f"Cleaned up {what}.")


def expire_environment(session: Session, request: ExpireEnvironment) -> Result:
    name = session.environment
    # A plan that ended later would renew the environment.
    with only_plan(session):
        if not (session.state and session.state.get_environment(name)):
            return Result.skipped(Reason.NOT_DEPLOYED, f"There is no environment {name} to expire.")
        session.state.invalidate_environment(name)
    return Result(f"{name} has expired. The next janitor removes it.")

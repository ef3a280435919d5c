"""Runs the project's `before_all` and `after_all`."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from sqlmesh.core.environment import execute_environment_statements
from sqlmesh.core.macros import RuntimeStage

from sqlmesh_dag_generator import times
from sqlmesh_dag_generator.engine.intervals.deployment import Deployment
from sqlmesh_dag_generator.engine.session.context import Session

log = logging.getLogger(__name__)


@contextmanager
def between_statements(session: Session, deployment: Deployment) -> Iterator[None]:
    """For a task that is a whole run by itself. As in SQLMesh, `after_all` follows a failure."""
    execute_statements(session, deployment, RuntimeStage.BEFORE_ALL)
    try:
        yield
    finally:
        if not session.stop.requested:
            execute_statements(session, deployment, RuntimeStage.AFTER_ALL)


def execute_statements(session: Session, deployment: Deployment, stage: RuntimeStage) -> None:
    statements = session.state.get_environment_statements(session.environment)
    if any(getattr(statement, stage.value) for statement in statements):
        log.info("Running %s.", stage.value)
        snapshots = dict(deployment)
        execute_environment_statements(
            adapter=session.evaluator.adapter,
            environment_statements=statements,
            runtime_stage=stage,
            environment_naming_info=deployment.environment.naming_info,
            default_catalog=session.context.default_catalog,
            snapshots=snapshots,
            execution_time=times.now(),
            selected_models={
                s.node.dbt_unique_id for s in snapshots.values() if s.node.dbt_unique_id
            },
        )

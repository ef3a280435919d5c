"""What `sqlmesh run` does once after its models."""

from __future__ import annotations

from sqlmesh.core.macros import RuntimeStage
from sqlmesh.core.notification_target import NotificationEvent

from sqlmesh_dag_generator.engine.intervals.deployment import Deployment
from sqlmesh_dag_generator.engine.intervals.statements import execute_statements
from sqlmesh_dag_generator.engine.session.context import Session
from sqlmesh_dag_generator.protocol.requests import FinishRun
from sqlmesh_dag_generator.protocol.results import FinishResult
from sqlmesh_dag_generator.words import listed


def finish_run(session: Session, request: FinishRun) -> FinishResult:
    notify = session.context.notification_target_manager.notify
    try:
        if request.had_work:
            execute_statements(session, Deployment(session), RuntimeStage.AFTER_ALL)
    except Exception:
        notify(
            NotificationEvent.RUN_FAILURE, "after_all failed. See the log of the task that ran it."
        )
        raise
    if request.failed_tasks:
        summary = f"The run failed in {listed(request.failed_tasks)}."
        notify(NotificationEvent.RUN_FAILURE, summary)
    elif request.had_work:
        summary = "The run is complete."
        notify(NotificationEvent.RUN_END, environment=session.environment)
    else:
        summary = "No model was due, so there is nothing to finish."
    return FinishResult(summary, failed_tasks=list(request.failed_tasks))

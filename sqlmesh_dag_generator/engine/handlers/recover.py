"""Fills the gaps that lie before a run's window."""

from __future__ import annotations

import logging

from sqlmesh_dag_generator.engine.intervals.allowance import Allowance
from sqlmesh_dag_generator.engine.intervals.attempt import why_not_all
from sqlmesh_dag_generator.engine.intervals.deployment import SharedDeployment
from sqlmesh_dag_generator.engine.intervals.outcomes import (
    load_each,
    loaded_by_model,
)
from sqlmesh_dag_generator.engine.session.context import Session
from sqlmesh_dag_generator.protocol.requests import Recover
from sqlmesh_dag_generator.protocol.results import LoadResult, Reason
from sqlmesh_dag_generator.words import counted, listed, unquoted

log = logging.getLogger(__name__)


def recover(session: Session, request: Recover) -> LoadResult:
    """A model that fails here is left to its own task, which tries the same gap and turns red.

    Were this task to fail instead, one broken model would stop every other on the next tick.
    """
    shared = SharedDeployment(session, request.policy.plan_wait_seconds)
    snapshots = shared.current.read(name for name in request.models if name in shared.current)
    allowance = Allowance(session, shared.current, request.window, request.policy)
    mine = [snapshot.name for snapshot in snapshots if allowance.may_write_for(snapshot)]
    loads, failures = load_each(session, request, shared, mine, older_gaps_only=True)
    for cause in failures.values():
        log.error("%s", cause)
    loaded = loaded_by_model(loads)
    left = [*failures, *(load.snapshot.name for load in loads if why_not_all(load))]
    left += [
        s.name for s in snapshots if not allowance.may_write_for(s) and allowance.recoverable(s)
    ]
    summary = (
        f"Filled the gaps of {counted(len(loaded), 'model')}." if loaded else "No gap was filled."
    )
    if left:
        summary += f" Left to their own tasks: {listed(map(unquoted, left))}."
    if not loaded:
        return LoadResult.skipped(
            Reason.LEFT_TO_MODEL_TASKS if left else Reason.NO_GAPS, summary, left=left
        )
    return LoadResult(summary, models=loaded, left=left)

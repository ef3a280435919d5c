"""Loads what is missing in a window that a person chose."""

from __future__ import annotations

from sqlmesh_dag_generator.engine.intervals.allowance import Allowance
from sqlmesh_dag_generator.engine.intervals.attempt import why_not_all
from sqlmesh_dag_generator.engine.intervals.deployment import SharedDeployment, display_name
from sqlmesh_dag_generator.engine.intervals.outcomes import (
    load_each,
    loaded_by_model,
)
from sqlmesh_dag_generator.engine.intervals.statements import between_statements
from sqlmesh_dag_generator.engine.session.context import Session
from sqlmesh_dag_generator.errors import ConfigError, RunError
from sqlmesh_dag_generator.protocol.requests import Backfill
from sqlmesh_dag_generator.protocol.results import LoadResult, Reason
from sqlmesh_dag_generator.words import counted, listed, unquoted


def backfill(session: Session, request: Backfill) -> LoadResult:
    shared = SharedDeployment(session, request.policy.plan_wait_seconds)
    deployment = shared.current
    allowance = Allowance(session, deployment, request.window, request.policy)
    if absent := [name for name in request.models if name not in deployment]:
        raise ConfigError(
            f"Not deployed: {listed(map(unquoted, absent))}. Apply a plan, then backfill."
        )
    snapshots = deployment.read(request.models)
    if not any(allowance.wanted(snapshot) for snapshot in snapshots):
        return LoadResult.skipped(
            Reason.UP_TO_DATE,
            "Nothing loaded: these models already have every whole interval of that window. To "
            "load it again, restate it: create_restate_task, or `sqlmesh plan --restate-model`.",
        )
    with between_statements(session, deployment):
        loads, failures = load_each(session, request, shared, list(request.models))
    waiting = [
        f"{display_name(load.snapshot)}: {rest[1]}" for load in loads if (rest := why_not_all(load))
    ]
    if failures or waiting:
        problems = [*dict.fromkeys(failures.values()), *waiting]
        raise RunError("The backfill is not complete.\n" + "\n".join(problems))
    loaded = loaded_by_model(loads)
    return LoadResult(f"Backfilled {counted(len(loaded), 'model')}.", models=loaded)

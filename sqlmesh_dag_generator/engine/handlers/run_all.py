"""A whole run in one request, for a task that stands for all its models."""

from __future__ import annotations

from sqlmesh_dag_generator.engine.handlers.find_gaps import find_gaps
from sqlmesh_dag_generator.engine.handlers.finish_run import finish_run
from sqlmesh_dag_generator.engine.handlers.start_run import start_run
from sqlmesh_dag_generator.engine.intervals.attempt import why_not_all
from sqlmesh_dag_generator.engine.intervals.deployment import SharedDeployment
from sqlmesh_dag_generator.engine.intervals.outcomes import load_each, loaded_by_model
from sqlmesh_dag_generator.engine.session.context import Session
from sqlmesh_dag_generator.errors import RunError
from sqlmesh_dag_generator.protocol.requests import FindGaps, FinishRun, RunAll
from sqlmesh_dag_generator.protocol.results import LoadResult, Reason
from sqlmesh_dag_generator.words import counted, listed, unquoted


def run_all(session: Session, request: RunAll) -> LoadResult:
    found = start_run(session, request)
    if found.gaps:
        # For its warnings.
        find_gaps(session, FindGaps(list(found.gaps), request.window, request.policy))
    if not found.due:
        return LoadResult.skipped(Reason.NOT_DUE, f"Nothing loaded. {found.summary}")
    shared = SharedDeployment(session, request.policy.plan_wait_seconds)
    # All of them, since a gap that is filled late makes its readers due again.
    names = [name for name in request.models if name in shared.current]
    failed = ["SQLMesh"]
    try:
        loads, failures = load_each(session, request, shared, names, stops_descendants=True)
        failed = [unquoted(name) for name in failures]
    finally:
        if not session.stop.requested:
            finish_run(session, FinishRun(had_work=True, failed_tasks=failed))
    loaded = loaded_by_model(loads)
    summary = f"Loaded {counted(len(loaded), 'model')}."
    if failures:
        raise RunError("\n".join([*failures.values(), summary]))
    waiting = {load.snapshot.name: rest[0] for load in loads if (rest := why_not_all(load))}
    if waiting:
        summary += f" These must wait, as the lines above say: {listed(map(unquoted, waiting))}."
    if not loaded:
        return LoadResult.skipped(next(iter(waiting.values()), Reason.UP_TO_DATE), summary)
    return LoadResult(summary, models=loaded)

"""The one load path: loads each model as its own task would, and tells of each as it ends."""

from __future__ import annotations

import logging
import time
from contextlib import closing, nullcontext
from dataclasses import replace

from sqlmesh.core.macros import RuntimeStage

from sqlmesh_dag_generator.common.formatting import counted, listed, other_dags, unquoted
from sqlmesh_dag_generator.engine.failures import failure_of
from sqlmesh_dag_generator.engine.handlers import lifecycle
from sqlmesh_dag_generator.engine.internals.scheduler import cache_existing_tables
from sqlmesh_dag_generator.engine.intervals.executor import Job, ParallelExecutor
from sqlmesh_dag_generator.engine.intervals.loader import LoadContext, Loader
from sqlmesh_dag_generator.engine.intervals.planner import LoadPlanner
from sqlmesh_dag_generator.engine.observe.recorder import attributing, for_model
from sqlmesh_dag_generator.engine.records.announcements import open_loads, take_loads
from sqlmesh_dag_generator.engine.records.claims import record_claims
from sqlmesh_dag_generator.engine.records.column_lineage import lineage_of_table
from sqlmesh_dag_generator.engine.session.context import Session
from sqlmesh_dag_generator.errors import ConfigError
from sqlmesh_dag_generator.protocol.messages import StateUpdate
from sqlmesh_dag_generator.protocol.requests import FinishRun, Load, TakeLoads
from sqlmesh_dag_generator.protocol.results import LoadResult, ModelResult, Outcome, Reason

log = logging.getLogger(__name__)


def load(session: Session, request: Load) -> LoadResult:
    shared = LoadContext(session, request)
    if request.claims:
        deployment = shared.deployments.current
        record_claims(session.records, request.policy.dag_id, request.claims, deployment)
    if request.logs_by_model:
        session.recorder.send(StateUpdate(plan_id=shared.deployments.current.environment.plan_id))
    if not request.is_whole_run:
        outcomes = _load_each(shared)
        succeeded = all(_succeeds(request, each.result) for each in outcomes)
        return (
            _with_receipts(session, request, _summary(outcomes))
            if succeeded
            else _summary(outcomes)
        )
    if request.waits_for_other_dags and (dag_ids := _awaited_dags(shared)):
        summary = f"Waiting for {other_dags(dag_ids)}, without holding a worker."
        return LoadResult.skipped(Reason.WAITING_ON_UPSTREAM, summary, awaited_dags=dag_ids)

    if request.start:
        found = lifecycle.start_run(session, request.start)
        lifecycle.warn_of_gaps(session, shared.deployments.current, found.reports)
        if running := [*found.due, *found.reloads]:
            result = _summary(outcomes := _until_finished(shared, running))
        else:
            result = LoadResult.skipped(Reason.NOT_DUE, f"Nothing loaded. {found.summary}")
            absent = (name for name in request.models if name not in shared.deployments.current)
            outcomes = [Outcome(name, _not_deployed(session, name)) for name in absent]
            for outcome in outcomes:
                session.recorder.send(outcome)
    else:
        result = _summary(outcomes := _between_statements(shared))
    # A task that is about to fail emits nothing, so it leaves the loads to its next try.
    if any(not each.result or each.result.must_wait(False) for each in outcomes):
        return result
    result = replace(result, new_data=take_loads(session, request.receipts, ()))
    return _with_receipts(session, request, result)


def take(session: Session, request: TakeLoads) -> LoadResult:
    new_data = take_loads(session, request.receipts, request.void_receipts)
    return LoadResult(f"Loads to announce: {counted(len(new_data), 'model')}.", new_data=new_data)


def _with_receipts(session: Session, request: Load, result: LoadResult) -> LoadResult:
    if not request.claims:
        return result
    own = {receipt for each in request.receipts.values() for receipt in each.values()}
    return replace(
        result, receipts=sorted(open_loads(session.records, request.receipts)[1].keys() - own)
    )


def _awaited_dags(shared: LoadContext) -> list[str]:
    deployment, names = shared.deployments.current, {*shared.request.models}
    at_the_edge = (n for n in names if n in deployment and {*deployment.inputs(n)} - names)
    return sorted({dag_id for n in at_the_edge for dag_id in Loader(shared, n).awaited_dags()})


def _until_finished(shared: LoadContext, due: list[str]) -> list[Outcome]:
    session, request = shared.session, shared.request
    failed = ["SQLMesh"]
    try:
        outcomes = _load_each(shared)
        failed = [unquoted(each.model) for each in outcomes if each.failure]
    finally:
        if not session.stop.requested:
            lifecycle.finish_run(session, FinishRun(request.policy.run, due, failed))
    return outcomes


def _between_statements(shared: LoadContext) -> list[Outcome]:
    """As in SQLMesh, the statements run only if there is work, and `after_all` after a failure."""
    session, request, deployment = shared.session, shared.request, shared.deployments.current
    if absent := [name for name in request.models if name not in deployment]:
        raise ConfigError(f"Not deployed: {listed(map(unquoted, absent))}. Apply a plan first.")
    planner, snapshots = (
        LoadPlanner(session, deployment, request.window),
        deployment.read(request.models),
    )
    if not (due := [s.name for s in snapshots if request.exactly or planner.wanted(s)]):
        return _load_each(shared)
    now = shared.earliest_time(due[0])
    lifecycle.execute_statements(session, deployment, RuntimeStage.BEFORE_ALL, due, now)
    try:
        return _load_each(shared)
    finally:
        if not session.stop.requested:
            lifecycle.execute_statements(session, deployment, RuntimeStage.AFTER_ALL, due, now)


def _load_each(shared: LoadContext) -> list[Outcome]:
    session, request, deployment = shared.session, shared.request, shared.deployments.current
    if len(request.models) > 1:
        snapshots = deployment.read(name for name in request.models if name in deployment)
        cache_existing_tables(session.evaluator, snapshots, deployment.deployability)
        shared.claims.read(request.models)
    after = deployment.all_parents if request.after is None else request.after
    executor: ParallelExecutor[ModelResult] = ParallelExecutor(
        session, request.models, after, request.policy.concurrency
    )
    outcomes = []
    with (
        attributing(session.recorder) if request.logs_by_model else nullcontext(),
        closing(executor.each(lambda job: _load_one(shared, job))) as ends,
    ):
        for name, end in ends:
            if error := end.exception():
                with for_model(name):
                    ended = [Outcome(name, failure=failure_of(error, session.project, request))]
            else:
                ended = [Outcome(name, end.result())]
            if request.stops_downstream and not _succeeds(request, ended[0].result):
                ended += [Outcome(each, stopped_by=name) for each in executor.drop_downstream(name)]
            for outcome in ended:
                session.recorder.send(outcome)
            outcomes += ended
    return outcomes


def _load_one(shared: LoadContext, job: Job) -> ModelResult:
    session, request, name, began = shared.session, shared.request, job.name, time.monotonic()
    with for_model(name), job.time_limit(name, request.policy.timeouts.get(name)):
        loader = Loader(shared, name)
        with session.recorder.run(session.environment, request.window.start, request.window.end):
            done = loader.load(job)
    if not done:
        return _not_deployed(session, name)
    result = done.result(loader.planner.calendar, time.monotonic() - began)
    if request.traces_columns and result.intervals:
        result = _with_column_lineage(session, loader, result)
    if request.is_whole_run or name not in request.receipts or not _succeeds(request, result):
        return result
    taken = take_loads(session, {name: request.receipts[name]}, request.void_receipts)
    return replace(result, new_data=taken.get(name, {}))


def _with_column_lineage(session: Session, loader: Loader, result: ModelResult) -> ModelResult:
    try:
        lineage = lineage_of_table(session, loader.deployment, result.model)
    except Exception as error:
        log.warning("OpenLineage gets no column lineage of %s: %s", unquoted(result.model), error)
        return result
    return replace(result, column_lineage=lineage)


def _not_deployed(session: Session, name: str) -> ModelResult:
    why = f"it is in the project's files but not in {session.environment}"
    return ModelResult.skipped(
        Reason.NOT_DEPLOYED,
        f"Nothing loaded: {unquoted(name)} is in the project's files but not in "
        f"{session.environment}. Deploy it with `sqlmesh plan` or the plan task.",
        model=name,
        why_held=why,
        is_held=True,
        lacks_window=True,
    )


def _succeeds(request: Load, result: ModelResult | None) -> bool:
    """Whether the model's own task ends in success on this result."""
    return result is not None and result.lets_children_go(
        request.late_minutes.get(result.model), result.model in request.patient
    )


def _summary(outcomes: list[Outcome]) -> LoadResult:
    loaded = {o.model: o.result.intervals for o in outcomes if o.result and o.result.intervals}
    return LoadResult(f"Loaded {counted(len(loaded), 'model')}.", models=loaded)

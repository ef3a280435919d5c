"""Describes the deployed models for the pages, whose server has neither SQLMesh nor state."""

from __future__ import annotations

import time

from sqlmesh_dag_generator.common import times
from sqlmesh_dag_generator.engine.intervals.calendar import Calendar, model_state
from sqlmesh_dag_generator.engine.intervals.deployment import Deployment, display_name
from sqlmesh_dag_generator.engine.intervals.spread import sums_periods
from sqlmesh_dag_generator.engine.kinds import follows_input, is_rebuilt_whole
from sqlmesh_dag_generator.engine.plans.journal import history_of
from sqlmesh_dag_generator.engine.queries import reads_earlier_time
from sqlmesh_dag_generator.engine.records.column_lineage import ColumnStore
from sqlmesh_dag_generator.engine.session.context import Session
from sqlmesh_dag_generator.protocol.requests import ReadDetails, Window
from sqlmesh_dag_generator.protocol.results import DetailsResult, ModelColumns, ModelDetails

#: The run's models wait meanwhile, so a large project is traced over several runs.
TRACING_SECONDS = 10
_NOT_YET = ModelColumns(why_unknown="It is not worked out yet. The next runs go on with that.")


def read_details(session: Session, request: ReadDetails) -> DetailsResult:
    deployment = Deployment(session)
    calendar, store = Calendar(deployment, Window(times.now())), ColumnStore(session, deployment)
    snapshots, models = deployment.read(deployment.entries), {}
    deadline = time.monotonic() + TRACING_SECONDS
    for snapshot in snapshots:
        session.stop.raise_if_requested()
        is_traced = store.has(snapshot.name) or time.monotonic() < deadline
        models[snapshot.name] = ModelDetails(
            display_name(snapshot),
            snapshot.model_kind_name.name if snapshot.model_kind_name else "AUDIT",
            sorted(snapshot.node.depends_on),
            model_state(calendar, snapshot),
            store.of(snapshot.name) if is_traced else _NOT_YET,
            is_incremental=snapshot.is_incremental,
            is_rebuilt_whole=is_rebuilt_whole(snapshot),
            depends_on_past=snapshot.depends_on_past,
            restates_all_history=snapshot.full_history_restatement_only,
            follows_input=follows_input(snapshot),
            lookback=snapshot.model.lookback if snapshot.is_model else 0,
            reads_earlier_time=snapshot.is_model and reads_earlier_time(snapshot),
            sums_periods=sums_periods(snapshot),
        )
    store.save()
    return DetailsResult(
        f"Read the details of {session.environment}.",
        entries=history_of(session).shown(),
        plan_id=deployment.environment.plan_id,
        models=models,
        is_complete=all(map(store.has, models)),
    )

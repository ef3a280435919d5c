"""Loads several models at once, each as its own task would, and tells of each as it ends."""

from __future__ import annotations

import time
from contextlib import closing

from sqlmesh_dag_generator.engine.failures import failure_of
from sqlmesh_dag_generator.engine.handlers.run_model import load_model
from sqlmesh_dag_generator.engine.intervals.crew import Crew
from sqlmesh_dag_generator.engine.intervals.deployment import SharedDeployment
from sqlmesh_dag_generator.engine.intervals.loader import Loader
from sqlmesh_dag_generator.engine.observe.attribution import attributing, for_model
from sqlmesh_dag_generator.engine.session.context import Session
from sqlmesh_dag_generator.protocol.requests import LoadModels
from sqlmesh_dag_generator.protocol.results import ModelResult, Outcome, Result
from sqlmesh_dag_generator.words import counted


def load_models(session: Session, request: LoadModels) -> Result:
    shared = SharedDeployment(session, request.policy.plan_wait_seconds)
    crew: Crew[ModelResult] = Crew(
        session, request, shared, request.models, request.after, request.timeout_seconds
    )

    def load(loader: Loader, name: str) -> ModelResult:
        with for_model(name):
            return load_model(session, request, loader, name, time.monotonic())

    with attributing(session.recorder), closing(crew.each(load)) as ends:
        for name, end in ends:
            if error := end.exception():
                with for_model(name):
                    outcome = Outcome(name, failure=failure_of(error, session.project, request))
            else:
                outcome = Outcome(name, end.result())
            session.recorder.send(outcome)
            late_minutes, is_patient = request.late_minutes.get(name), name in request.patient
            if not (outcome.result and outcome.result.lets_children_go(late_minutes, is_patient)):
                for descendant in crew.hold_back(name):
                    session.recorder.send(Outcome(descendant))
    return Result(f"Went through {counted(len(request.models), 'model')}.")

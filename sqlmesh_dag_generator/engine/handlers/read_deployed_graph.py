"""Reads a graph from state. Only the snapshots that the last reading lacks are fetched."""

from __future__ import annotations

import time
from dataclasses import replace

from sqlmesh_dag_generator.engine.describing import describe_models, describe_project, extras_hash
from sqlmesh_dag_generator.engine.intervals.deployment import Deployment
from sqlmesh_dag_generator.engine.session.context import Session
from sqlmesh_dag_generator.graph.model import ModelGraph
from sqlmesh_dag_generator.graph.project import digest
from sqlmesh_dag_generator.protocol.requests import ReadDeployedGraph
from sqlmesh_dag_generator.protocol.results import GraphResult
from sqlmesh_dag_generator.words import counted


def read_deployed_graph(session: Session, request: ReadDeployedGraph) -> GraphResult:
    began = time.time()
    known = ModelGraph.from_json(request.known) if request.known else None
    if known and not _has_new_plan(session, known):
        return GraphResult("No new plan.", graph=replace(known, loaded_at=began).to_json())

    deployment = Deployment(session)
    environment, entries = deployment.environment, deployment.entries
    # With the parents' hashes, since a model's columns may come from them.
    marks = {name: digest(entries[name]["fingerprint"])[:12] for name in sorted(entries)}
    models = {
        name: model
        for name, model in (known.models if known else {}).items()
        if known and known.fingerprints.get(name) == marks.get(name) and not model.shared_name
    }
    changed = deployment.read(marks.keys() - models.keys())
    models.update(describe_models((snapshot.node for snapshot in changed), session.context))
    statements = session.state.get_environment_statements(environment.name)
    graph = ModelGraph(
        models={name: models[name] for name in marks},
        key=request.key,
        loaded_at=began,
        opened_hash=digest({}),
        # The names are state's own, so no connection can make them wrong.
        catalog=None,
        extras_hash=extras_hash(environment.requirements, statements, environment.gateway_managed),
        plan_id=environment.plan_id,
        fingerprints=marks,
        **describe_project(session, statements),
    )
    return GraphResult(f"Read {counted(len(changed), 'model')}.", graph=graph.to_json())


def _has_new_plan(session: Session, known: ModelGraph) -> bool:
    """One that is half way does not count yet. An environment that is gone is for others to say."""
    found = session.state.get_environments_summary() if session.state else []
    return not any(
        each.name == session.environment
        and (each.plan_id == known.plan_id or not each.finalized_ts)
        for each in found
    )

"""Reads a project's files, with no connection, into a graph."""

from __future__ import annotations

import time
from types import SimpleNamespace
from typing import Any

from sqlmesh.core import constants
from sqlmesh.core.context import Context
from sqlmesh.core.context_diff import _build_requirements

from sqlmesh_dag_generator.engine.describing import describe_models, describe_project, extras_hash
from sqlmesh_dag_generator.engine.opened_files import OpenedFiles
from sqlmesh_dag_generator.engine.session.context import Session
from sqlmesh_dag_generator.engine.session.drivers import keep_offline
from sqlmesh_dag_generator.errors import ProjectError
from sqlmesh_dag_generator.graph.model import ModelGraph
from sqlmesh_dag_generator.graph.project import digest
from sqlmesh_dag_generator.protocol.requests import ReadGraph
from sqlmesh_dag_generator.protocol.results import GraphResult
from sqlmesh_dag_generator.words import counted


def read_graph(session: Session, request: ReadGraph, files: OpenedFiles) -> GraphResult:
    context = session.context
    # With project names, SQLMesh would read the other projects' models from state.
    context._projects = set()
    for gateway, connection in session.gateways().items():
        keep_offline(connection, gateway)
    caches = [
        (path / (config.cache_dir or constants.CACHE)).expanduser()
        for path, config in context.configs.items()
    ]
    try:
        # It opens the files that earlier reads did, which so count for this one too.
        session.model_cache.read_project()
    finally:
        session.model_cache.remember(files.hashes(caches))
    nodes: list[Any] = [*context.models.values(), *context.standalone_audits.values()]
    if not nodes:
        raise ProjectError(
            f"The SQLMesh project at {session.project.root} has no models. "
            "Add one under models/, or point project_path at another project."
        )
    statements, models = context._environment_statements, describe_models(nodes, context)
    opened = files.hashes(caches)
    graph = ModelGraph(
        models=models,
        key=request.key,
        opened_files=list(opened),
        opened_hash=digest(opened),
        loaded_at=time.time(),
        catalog=context.default_catalog,
        **describe_project(session, statements),
        extras_hash=extras_hash(
            _requirements(context), statements, context.config.gateway_managed_virtual_layer
        ),
    )
    return GraphResult(f"Read {counted(len(models), 'model')}.", graph=graph.to_json())


def _requirements(context: Context) -> dict[str, str]:
    importing: list[Any] = [
        SimpleNamespace(is_model=True, model=model)
        for model in context.models.values()
        if any(executable.is_import for executable in model.python_env.values())
    ]
    # Inferring reads the metadata of every installed package, which takes a second.
    infer = context.config.infer_python_dependencies and bool(importing)
    return _build_requirements(
        context._requirements, context._excluded_requirements, importing, infer
    )

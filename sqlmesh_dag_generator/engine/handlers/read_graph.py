"""Reads a project's files, with no connection, into a graph."""

from __future__ import annotations

import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from sqlglot import exp
from sqlmesh.core import constants
from sqlmesh.core.context import Context
from sqlmesh.core.context_diff import _build_requirements
from sqlmesh.core.engine_adapter.mixins import LogicalMergeMixin
from sqlmesh.core.notification_target import NotificationEvent

from sqlmesh_dag_generator.engine.opened_files import OpenedFiles
from sqlmesh_dag_generator.engine.session.context import Session
from sqlmesh_dag_generator.engine.session.drivers import keep_offline
from sqlmesh_dag_generator.engine.session.locks import duckdb_files
from sqlmesh_dag_generator.errors import ProjectError
from sqlmesh_dag_generator.graph.model import IntervalUnit, Model, ModelGraph
from sqlmesh_dag_generator.graph.project import digest
from sqlmesh_dag_generator.protocol.requests import ReadGraph
from sqlmesh_dag_generator.protocol.results import GraphResult
from sqlmesh_dag_generator.words import counted, unquoted

_RUN_ENDS = (NotificationEvent.RUN_END, NotificationEvent.RUN_FAILURE)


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
    types: dict[tuple[exp.DataType, str], str] = {}
    statements = context._environment_statements
    targets = [
        *context.notification_targets,
        *(t for u in context.users for t in u.notification_targets),
    ]
    state = session.state_connection
    models = {n.fqn: _describe(n, context, types) for n in sorted(nodes, key=lambda n: n.fqn)}
    opened = files.hashes(caches)
    graph = ModelGraph(
        models=models,
        key=request.key,
        opened_files=list(opened),
        opened_hash=digest(opened),
        loaded_at=time.time(),
        gateway=context.selected_gateway,
        catalog=context.default_catalog,
        warehouse_type=context.connection_config.type_,
        state_type=state.type_,
        state_in_memory=state.type_ == "duckdb" and not duckdb_files(state),
        has_run_end=any(statement.after_all for statement in statements)
        or any(event in target.notify_on for target in targets for event in _RUN_ENDS),
        extras_hash=extras_hash(
            _requirements(context), statements, context.config.gateway_managed_virtual_layer
        ),
    )
    return GraphResult(f"Read {counted(len(models), 'model')}.", graph=graph.to_json())


def extras_hash(requirements: Mapping[str, str], statements: Iterable[Any], managed: bool) -> str:
    """Covers all that makes a plan have changes, beside models."""
    return digest([requirements, sorted(s.json(sort_keys=True) for s in statements), managed])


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


def _describe(node: Any, context: Context, types: dict[tuple[exp.DataType, str], str]) -> Model:
    shared: dict[str, Any] = {
        "name": node.fqn,
        "display_name": unquoted(node.name),
        "dependencies": frozenset(node.depends_on),
        "cron": node.cron,
        "cron_tz": node.cron_tz and str(node.cron_tz),
        "interval_unit": IntervalUnit(node.interval_unit.value),
        "start": node.start and str(node.start),
        "owner": node.owner,
        "tags": list(node.tags),
        "description": node.description,
        "path": _relative(node._path, context.configs),
        "project": node.project or None,
        "data_hash": node.data_hash,
        "metadata_hash": node.metadata_hash,
    }
    if not node.is_model:
        return Model(kind="AUDIT", **shared)

    def type_name(kind: exp.DataType) -> str:
        if (kind, node.dialect) not in types:
            types[kind, node.dialect] = kind.sql(node.dialect)
        return types[kind, node.dialect]

    gateway = node.gateway or context.selected_gateway
    merges = node.when_matched or node.merge_filter
    return Model(
        kind=node.kind.name.name,
        gateway=gateway or None,
        audits=list(dict.fromkeys(audit.name for audit, _ in node.audits_with_args)),
        columns={name: type_name(kind) for name, kind in (node.columns_to_types or {}).items()},
        column_descriptions=dict(node.column_descriptions),
        time_column=node.time_column and node.time_column.column.name,
        grains=[grain.sql(node.dialect) for grain in node.grains],
        needs_missing_merge=bool(merges) and not _can_merge(context.config.get_connection(gateway)),
        **shared,
    )


def _can_merge(connection: Any) -> bool:
    if connection.type_ == "redshift":
        return bool(connection.enable_merge)
    return not issubclass(connection._engine_adapter, LogicalMergeMixin)


def _relative(path: Path | None, roots: Iterable[Path]) -> str | None:
    for root in roots:
        for base in (root, root.resolve()):
            if path and path.is_relative_to(base):
                return path.relative_to(base).as_posix()
    return path.name if path else None

"""Reads a project's graph, from its files or from state."""

from __future__ import annotations

import time
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from sqlglot import exp
from sqlmesh.core import constants
from sqlmesh.core.context import Context
from sqlmesh.core.engine_adapter.mixins import LogicalMergeMixin
from sqlmesh.core.notification_target import NotificationEvent

from sqlmesh_dag_generator.common.formatting import counted, unquoted
from sqlmesh_dag_generator.engine.columns import missing_columns
from sqlmesh_dag_generator.engine.internals.connections import adapter_class, keep_offline
from sqlmesh_dag_generator.engine.internals.context import (
    environment_statements,
    file_of,
    ignore_other_projects,
    requirements,
)
from sqlmesh_dag_generator.engine.intervals.deployment import Deployment
from sqlmesh_dag_generator.engine.intervals.planner import is_blocking
from sqlmesh_dag_generator.engine.session.context import Session
from sqlmesh_dag_generator.engine.session.opened_files import OpenedFiles
from sqlmesh_dag_generator.errors import ProjectError
from sqlmesh_dag_generator.graph.files import digest
from sqlmesh_dag_generator.graph.model import IntervalUnit, Model, ModelGraph
from sqlmesh_dag_generator.protocol.requests import ReadDeployedGraph, ReadGraph
from sqlmesh_dag_generator.protocol.results import GraphResult


def read_graph(session: Session, request: ReadGraph, files: OpenedFiles) -> GraphResult:
    context = session.context
    ignore_other_projects(context)
    for gateway, connection in session.gateways.items():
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
    statements, models = environment_statements(context), describe_models(nodes, context)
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
            requirements(context), statements, context.config.gateway_managed_virtual_layer
        ),
    )
    return GraphResult(f"Read {counted(len(models), 'model')}.", graph=graph.to_json())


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
        opened_files=[],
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


_RUN_ENDS = (NotificationEvent.RUN_END, NotificationEvent.RUN_FAILURE)


def describe_project(session: Session, statements: Iterable[Any]) -> dict[str, Any]:
    """The fields of a graph that the config decides, with its `before_all` and `after_all`."""
    context, state = session.context, session.state_connection
    targets = [
        *context.notification_targets,
        *(t for u in context.users for t in u.notification_targets),
    ]
    return {
        "gateway": context.selected_gateway,
        "warehouse_type": context.connection_config.type_,
        "state_type": state.type_,
        "state_in_memory": session.is_state_in_memory,
        "has_run_end": any(statement.after_all for statement in statements)
        or any(event in target.notify_on for target in targets for event in _RUN_ENDS),
    }


def extras_hash(requirements: Mapping[str, str], statements: Iterable[Any], managed: bool) -> str:
    """Covers all that makes a plan have changes, beside models."""
    return digest([requirements, sorted(s.json(sort_keys=True) for s in statements), managed])


def describe_models(nodes: Iterable[Any], context: Context) -> dict[str, Model]:
    types: dict[tuple[exp.DataType, str], str] = {}
    return {n.fqn: _describe(n, context, types) for n in sorted(nodes, key=lambda n: n.fqn)}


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
        "path": _relative(file_of(node), context.configs),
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
        audit_uses=[_audit_use(a, given, node.dialect) for a, given in node.audits_with_args],
        columns={name: type_name(kind) for name, kind in (node.columns_to_types or {}).items()},
        column_descriptions=dict(node.column_descriptions),
        time_column=node.time_column and node.time_column.column.name,
        grains=[grain.sql(node.dialect) for grain in node.grains],
        # Of models that are read from state, the context has no parent.
        missing_columns=missing_columns(node, context.models),
        needs_missing_merge=bool(merges) and not _can_merge(context.config.get_connection(gateway)),
        **shared,
    )


def _audit_use(audit: Any, arguments: Mapping[str, exp.Expression], dialect: str) -> str:
    given = {name: value for name, value in arguments.items() if name != "blocking"}
    blocks = "blocking" if is_blocking(audit, arguments) else "not blocking"
    effect = "skipped" if audit.skip else blocks
    written = ", ".join(f"{name} := {value.sql(dialect)}" for name, value in given.items())
    return f"{audit.name}({written}), {effect}" if written else f"{audit.name}, {effect}"


def _can_merge(connection: Any) -> bool:
    if connection.type_ == "redshift":
        return bool(connection.enable_merge)
    return not issubclass(adapter_class(connection), LogicalMergeMixin)


def _relative(path: Path | None, roots: Iterable[Path]) -> str | None:
    for root in roots:
        for base in (root, root.resolve()):
            if path and path.is_relative_to(base):
                return path.relative_to(base).as_posix()
    return path.name if path else None

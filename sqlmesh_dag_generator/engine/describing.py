"""SQLMesh's models as a graph has them, whether they come from files or from state."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from sqlglot import exp
from sqlmesh.core.context import Context
from sqlmesh.core.engine_adapter.mixins import LogicalMergeMixin
from sqlmesh.core.notification_target import NotificationEvent

from sqlmesh_dag_generator.engine.intervals.tables import is_blocking
from sqlmesh_dag_generator.engine.session.context import Session
from sqlmesh_dag_generator.graph.model import IntervalUnit, Model
from sqlmesh_dag_generator.graph.project import digest
from sqlmesh_dag_generator.words import unquoted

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
        audit_uses=[_audit_use(a, given, node.dialect) for a, given in node.audits_with_args],
        columns={name: type_name(kind) for name, kind in (node.columns_to_types or {}).items()},
        column_descriptions=dict(node.column_descriptions),
        time_column=node.time_column and node.time_column.column.name,
        grains=[grain.sql(node.dialect) for grain in node.grains],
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
    return not issubclass(connection._engine_adapter, LogicalMergeMixin)


def _relative(path: Path | None, roots: Iterable[Path]) -> str | None:
    for root in roots:
        for base in (root, root.resolve()):
            if path and path.is_relative_to(base):
                return path.relative_to(base).as_posix()
    return path.name if path else None

"""Questions about a model's rows, which SQLMesh's state cannot answer."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from sqlglot import exp
from sqlmesh.core.model.definition import AuditResult
from sqlmesh.core.snapshot import Snapshot
from sqlmesh.utils.date import make_inclusive

from sqlmesh_dag_generator.common.times import Span
from sqlmesh_dag_generator.engine.intervals.deployment import Deployment
from sqlmesh_dag_generator.engine.observe.scope import observer_scope
from sqlmesh_dag_generator.engine.session.context import Session


def holds_rows(session: Session, deployment: Deployment, snapshot: Snapshot, span: Span) -> bool:
    """Whether the model's table has a row in `span`. Without a time column, nothing shows it."""
    if not (snapshot.is_model and snapshot.is_materialized and snapshot.model.time_column):
        return False
    model, adapter = snapshot.model, session.evaluator.get_adapter(snapshot.model_gateway)
    table = snapshot.table_name(is_deployable=deployment.deployability.is_deployable(snapshot))
    with observer_scope(None):
        if not adapter.table_exists(table):
            return False
        columns = adapter.columns(table)
        low, high = (
            model.convert_to_time_column(moment, columns)
            for moment in make_inclusive(*span, adapter.dialect)
        )
        assert model.time_column
        query = _any_row(table).where(model.time_column.column.between(low, high))
        return bool(adapter.fetchone(query, quote_identifiers=True))


def is_empty(session: Session, table: str, gateway: str | None) -> bool:
    """Whether a source has no row, or does not exist yet."""
    adapter = session.evaluator.get_adapter(gateway)
    with observer_scope(None):
        return not (adapter.table_exists(table) and adapter.fetchone(_any_row(table)))


def is_blocking(audit: Any, arguments: Mapping[str, Any]) -> bool:
    """As SQLMesh decides it: the model's own word, or else the audit's."""
    return arguments["blocking"] == exp.true() if "blocking" in arguments else audit.blocking


def has_blocking_audits(snapshot: Snapshot) -> bool:
    return snapshot.is_model and any(is_blocking(*use) for use in snapshot.node.audits_with_args)


def fails_audits(session: Session, deployment: Deployment, snapshot: Snapshot, span: Span) -> bool:
    # Unobserved, since these are not the audits of the model that the task's log is about.
    with observer_scope(None):
        return any(r.blocking and r.count for r in audit(session, deployment, snapshot, span))


def audit(
    session: Session, deployment: Deployment, snapshot: Snapshot, span: Span
) -> list[AuditResult]:
    family = [snapshot, *deployment.read(deployment.parents(snapshot.name))]
    results = session.evaluator.audit(
        snapshot,
        snapshots={member.name: member for member in family},
        start=span[0],
        end=span[1],
        deployability_index=deployment.deployability,
    )
    return [result for result in results if not result.skipped]


def _any_row(table: str) -> exp.Select:
    return exp.select("1").from_(exp.to_table(table)).limit(1)

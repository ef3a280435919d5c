"""The private parts of SQLMesh's state store."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from sqlglot import exp
from sqlmesh.core.snapshot import Snapshot, SnapshotId
from sqlmesh.core.state_sync.db.environment import EnvironmentState
from sqlmesh.core.state_sync.db.snapshot import SnapshotState, parse_snapshot
from sqlmesh.core.state_sync.db.utils import fetchall

from sqlmesh_dag_generator.engine.internals import relies_on

relies_on(SnapshotState, "_get_snapshots_expressions")
relies_on(EnvironmentState, "_create_expiration_filter_expr")


def fetch_snapshots(state: Any, ids: list[SnapshotId]) -> Iterator[Snapshot]:
    """Bypasses SQLMesh's `get_snapshots`, which forks and optimizes each query to cache it."""
    store = state.snapshot_state
    for query in store._get_snapshots_expressions(ids):
        for payload, _, _, _, *changing in fetchall(store.engine_adapter, query):
            yield parse_snapshot(payload, *changing)


def never_expire(state_sync: Any, environment: str) -> None:
    """Makes this session's janitor keep an environment, even if it has expired."""
    environments = state_sync.state_sync.environment_state
    expired = environments._create_expiration_filter_expr
    environments._create_expiration_filter_expr = lambda *args, **kwargs: exp.and_(
        expired(*args, **kwargs), exp.column("name").neq(environment)
    )

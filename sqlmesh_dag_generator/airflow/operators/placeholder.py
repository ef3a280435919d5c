"""A node that shows lineage and runs nothing, so that Airflow spends no worker on it."""

from __future__ import annotations

from typing import Any

from sqlmesh_dag_generator import airflow_compat as compat

EmptyOperator: Any = compat.EmptyOperator


class SQLMeshPlaceholderOperator(EmptyOperator):
    """A source, a parent outside the selection, a seed or an embedded model."""

    #: The quoted name of what it stands for.
    model: str | None = None
    pipeline: Any = None

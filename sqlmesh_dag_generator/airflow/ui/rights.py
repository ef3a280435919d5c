"""What the user of a request may do with each DAG. Airflow guards none of a plugin's routes."""

from __future__ import annotations

from functools import cache
from typing import Any

from airflow.api_fastapi.auth.managers.models.resource_details import DagAccessEntity
from airflow.api_fastapi.core_api.security import requires_access_dag
from fastapi import HTTPException, Request

#: The pages show what these hold.
_SHOWN = (None, DagAccessEntity.TASK_INSTANCE, DagAccessEntity.XCOM)


class Rights:
    def __init__(self, request: Request, user: Any) -> None:
        @cache
        def allows(dag_id: str, method: Any, entity: DagAccessEntity | None) -> bool:
            about_it = Request({**request.scope, "path_params": {"dag_id": dag_id}})
            try:
                requires_access_dag(method, entity)(about_it, user)
            except HTTPException:
                return False
            return True

        self._allows = allows

    def may_read(self, dag_id: str) -> bool:
        return all(self._allows(dag_id, "GET", entity) for entity in _SHOWN)

    def may_trigger(self, dag_id: str) -> bool:
        return self._allows(dag_id, "POST", DagAccessEntity.RUN)

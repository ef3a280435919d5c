"""The base of the tasks that load several models in place of the models' own tasks."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from sqlmesh_dag_generator import airflow_compat as compat
from sqlmesh_dag_generator.airflow.operators.base import SQLMeshOperator
from sqlmesh_dag_generator.airflow.operators.model import NEW_DATA
from sqlmesh_dag_generator.airflow.run.xcom import storable
from sqlmesh_dag_generator.common import times
from sqlmesh_dag_generator.protocol.results import LoadResult, Result


class AnnouncingOperator(SQLMeshOperator):
    """Announces the new data that it makes, as the models' own tasks do."""

    outlets: list[Any]
    #: Whether trigger tasks follow it.
    has_triggers = False
    _assets: Mapping[str, Any] = {}

    def emit(self, uris: Mapping[str, str]) -> None:
        """Declares an asset for each of these models."""
        self._assets = {name: compat.make_dataset(uri) for name, uri in uris.items()}
        self.outlets = [*self.outlets, *self._assets.values()]

    def announced(self, result: LoadResult, context: Any) -> Result:
        loaded = result.models or {}
        if self.has_triggers:
            new_data = storable({"models": sorted(loaded)}, context, NEW_DATA)
            context["ti"].xcom_push(key=NEW_DATA, value=new_data)
        for name in self._assets.keys() & loaded.keys():
            extra = {"model": name, "intervals": times.iso_spans(loaded[name])}
            compat.describe_event(context, self._assets[name], extra)
        # Airflow emits for whatever outlets the task has when it succeeds.
        silent = {id(asset) for name, asset in self._assets.items() if name not in loaded}
        self.outlets = [outlet for outlet in self.outlets if id(outlet) not in silent]
        return result

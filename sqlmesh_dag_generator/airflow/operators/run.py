"""One task for a whole selection."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from sqlmesh_dag_generator.airflow.operators.announcing import AnnouncingOperator
from sqlmesh_dag_generator.airflow.operators.base import SQLMeshOperator, Try
from sqlmesh_dag_generator.errors import SelectionError
from sqlmesh_dag_generator.protocol.requests import RunAll
from sqlmesh_dag_generator.protocol.results import Result


class SQLMeshRunOperator(AnnouncingOperator):
    """Loads what is due of these models, and is red if any of them failed."""

    command = "run_all"
    template_fields: Sequence[str] = (*SQLMeshOperator.template_fields, "select", "exclude")
    ui_color = "#dcedc8"

    def __init__(
        self,
        *,
        select: str | Sequence[str] | None = None,
        exclude: str | Sequence[str] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.select = select
        self.exclude = exclude
        self._is_narrowed = bool(select)

    def work(self, this: Try) -> Result:
        models = self._models()
        policy = replace(self.pipeline.policy_of(self, this.context), scheduled=frozenset(models))
        request = replace(self.pipeline.opening(RunAll, models, this.context), policy=policy)
        return self.announced(this.perform(request), this.context)

    def _models(self) -> list[str]:
        workspace = self.pipeline.workspace
        if self._is_narrowed and not "".join(self.select or ()).strip():
            raise SelectionError(
                "select renders as nothing in this run. To mean all models, have it render as *."
            )
        selector, among = workspace.inventory.selector, workspace.models
        chosen = selector.select(self.select or "*", self.exclude or None, among=among)
        if not chosen:
            # Raises with a suggestion, if a name is misspelt.
            selector.select(self.select or "*", self.exclude or None)
            raise SelectionError(
                f"{self.task_id} has no model to load: select and exclude leave none of the "
                "generator's selection."
            )
        return [name for name, model in among.items() if name in chosen and model.has_intervals]

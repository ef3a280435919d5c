"""A run whose conf has `select` or `exclude`, and so loads only some of the DAG's models."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING

from sqlmesh_dag_generator.airflow.run.conf import Conf, Field
from sqlmesh_dag_generator.airflow_compat import Context
from sqlmesh_dag_generator.errors import SelectionError
from sqlmesh_dag_generator.project.workspace import Workspace
from sqlmesh_dag_generator.selection import Selector

if TYPE_CHECKING:
    from sqlmesh_dag_generator.airflow.run.pipeline import Pipeline

_HOW = "Names or selectors, one per line. A run that has any does not deploy."
FORM = {
    "select": Field("array", f"Load only these models. {_HOW}"),
    "exclude": Field("array", f"Leave these models out. {_HOW}"),
}


@dataclass(frozen=True)
class Narrowing:
    #: None for all.
    selected: Collection[str] | None = None
    excluded: Collection[str] = ()

    def keeps(self, name: str) -> bool:
        return (self.selected is None or name in self.selected) and name not in self.excluded


def is_narrowed(context: Context) -> bool:
    return any(_asked(context))


def narrowing_of(workspace: Workspace, context: Context) -> Narrowing:
    select, exclude = _asked(context)
    if not (select or exclude):
        return Narrowing()
    search = workspace.inventory.selector.search
    return Narrowing(search(select)[0] if select else None, search(exclude)[0])


def require_matches(pipelines: list[Pipeline], context: Context) -> None:
    """Among several projects in one DAG, a selector need only match in one."""
    select, exclude = _asked(context)
    if not (select or exclude):
        return
    selectors: list[Selector] = [each.workspace.inventory.selector for each in pipelines]
    complaints = [selector.search([*select, *exclude])[1] for selector in selectors]
    for term in complaints[0]:
        if all(term in others for others in complaints):
            # The one with a suggestion, if any has one.
            raise SelectionError(max((others[term] for others in complaints), key=len))
    for pipeline in pipelines:
        narrowing = narrowing_of(pipeline.workspace, context)
        if any(map(narrowing.keeps, pipeline.model_tasks or pipeline.workspace.models)):
            return
    raise SelectionError(
        "This run's select and exclude leave no model that this DAG loads. Trigger it with others; "
        "to select the readers of a source, put + after it."
    )


def _asked(context: Context) -> tuple[list[str], list[str]]:
    """A param of the user's that has one of these names keeps its own meaning."""
    conf = Conf(context)
    select, exclude = (conf.names(key, None) if conf.is_in_form(key) else [] for key in FORM)
    return select, exclude

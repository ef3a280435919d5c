"""Which models lie behind a task of the user's that a task of ours has not waited for."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from sqlmesh_dag_generator import airflow_compat as compat
from sqlmesh_dag_generator.errors import SelectionError
from sqlmesh_dag_generator.graph.model import reach

#: From a task that is not ours to one that is, by their ids.
Edge = tuple[str, str]


def gated_models(task: Any, context: Any, states: Any = None) -> frozenset[str]:
    """The models and sources that `task` must leave to their own tasks, in this run.

    With the `states` of all tasks, those that have succeeded count wherever they stand.
    """
    workspace = task.pipeline.workspace
    here = _Gates(task.dag, workspace)
    gated = here.behind(here.shut_for(task, context, states))
    for dag_id, dag in workspace.dags.items():
        if dag_id != task.dag_id:
            # Nothing tells how far another DAG's run has come.
            there = _Gates(dag, workspace)
            if behind := there.behind(there.edges):
                gated |= behind - here.loaded()
    if sources := task.pipeline.sources:
        # Only a task that has waited for a source may write what lies behind it.
        lineage = workspace.inventory.lineage
        behind = reach(sources, lineage.children) - here.loaded()
        gated |= {name for name in behind if not lineage.nodes[name].is_see_through}
    return frozenset(gated.union(task.pipeline.narrowing(context).excluded))


class _Gates:
    def __init__(self, dag: Any, workspace: Any) -> None:
        self._tasks = dag.task_dict
        self._workspace = workspace
        self.ours = {key for key, task in self._tasks.items() if self._is_ours(task)}
        self.edges: list[Edge] = [
            (above, key)
            for key in self.ours
            for above in self._tasks[key].upstream_task_ids - self.ours
        ]

    def shut_for(self, task: Any, context: Any, states: Any) -> list[Edge]:
        """The edges of which it is not certain that Airflow has let the run through."""
        if not self.edges:
            return []
        upstream = {key: other.upstream_task_ids for key, other in self._tasks.items()}
        before = reach([task.task_id], upstream)
        # Whatever stands above this task, or above a helper that it follows, has had its say.
        passed = {task.task_id} | {k for k in before if not getattr(self._tasks[k], "model", None)}
        edges = [edge for edge in self.edges if edge[1] not in passed]
        # A task can run after one that failed or chose another branch, if its trigger rule says so.
        ended = [edge for edge in edges if states or edge[0] in before]
        if ended and not states:
            states = compat.task_states(context, {key for edge in ended for key in edge})
        through = {
            (above, below)
            for above, below in ended
            if states.get(above) == {"success"} and "skipped" not in states.get(below, ())
        }
        return [edge for edge in edges if edge not in through]

    def behind(self, edges: list[Edge]) -> set[str]:
        if not edges:
            return set()
        downstream = {key: task.downstream_task_ids for key, task in self._tasks.items()}
        gated = self.models(reach((below for _, below in edges), downstream) & self.ours)
        lineage = self._workspace.inventory.lineage
        # The node of a parent outside the selection stands for all that comes before that parent.
        outside = self.models(below for above, below in edges if self._command(above) != "sense")
        before = reach(outside - self.loaded(), lineage.parents) - self.models(self.ours)
        return gated | (reach(gated | before, lineage.children) - self.models(self.ours))

    def loaded(self) -> set[str]:
        return self.models(key for key in self.ours if self._command(key) == "run")

    def models(self, task_ids: Iterable[str]) -> set[str]:
        inventory, names = self._workspace.inventory, set()
        for name in filter(None, (getattr(self._tasks[key], "model", None) for key in task_ids)):
            # An operator that is used by hand has the name as it was typed.
            with suppress(SelectionError):
                known = name in inventory.lineage.nodes
                names.add(name if known else inventory.selector.one(name).name)
        return names

    def _command(self, task_id: str) -> str | None:
        return getattr(self._tasks[task_id], "command", None)

    def _is_ours(self, task: Any) -> bool:
        """Sensors, audits, triggers and other projects' tasks hold models up as the user's do."""
        workspace = getattr(getattr(task, "pipeline", None), "workspace", None)
        return (
            workspace is not None
            and workspace.config.sqlmesh.paths == self._workspace.config.sqlmesh.paths
            and self._command(task.task_id) not in ("sense", "audit")
            and not hasattr(task, "trigger_dag_id")
        )

"""Which group each task is drawn in, by its model's schema or folder."""

from __future__ import annotations

import graphlib
import re
from collections import Counter
from collections.abc import Mapping

from sqlmesh_dag_generator.blueprint import ids
from sqlmesh_dag_generator.blueprint.layout import Task
from sqlmesh_dag_generator.config import GenerationConfig
from sqlmesh_dag_generator.graph.model import Model


def group_ids(tasks: Mapping[str, Task], settings: GenerationConfig) -> dict[str, str]:
    """By task key. Groups that read each other are split, since Airflow 3 cannot show a cycle."""
    if not settings.task_groups:
        return {}
    names = {key: _name(task.model, settings) for key, task in tasks.items() if task.model}
    parents = {key: [p for p in tasks[key].upstream if p in names] for key in names}
    back = _back_edges(Counter((names[p], names[key]) for key in names for p in parents[key]))
    laps: dict[str, int] = {}
    for key, name in names.items():
        laps[key] = max((laps[p] + ((names[p], name) in back) for p in parents[key]), default=0)

    found: dict[tuple[str, int], str] = {}
    parts: Counter[str] = Counter()
    for name, lap in sorted({(names[key], laps[key]) for key in names}):
        parts[name] += 1
        found[name, lap] = name if parts[name] == 1 else f"{name}--{parts[name]}"
    return {key: found[name, laps[key]] for key, name in names.items()}


def _name(model: Model, settings: GenerationConfig) -> str:
    if settings.task_groups == "schema":
        name = model.parts[-2] if len(model.parts) > 1 else "audits"
    else:
        folder = (model.path or "").rpartition("/")[0]
        name = "sources" if model.is_source else folder.removeprefix("models/")
    return re.sub(r"[^\w-]", "_", ids.prefixed(name or "models", settings.task_id_prefix))[:150]


def _back_edges(edges: Counter[tuple[str, str]]) -> set[tuple[str, str]]:
    """The edges between groups without which there is no cycle. The least used go first."""
    back: set[tuple[str, str]] = set()
    while True:
        sorter: graphlib.TopologicalSorter[str] = graphlib.TopologicalSorter()
        for parent, child in edges:
            if parent != child and (parent, child) not in back:
                sorter.add(child, parent)
        try:
            sorter.prepare()
        except graphlib.CycleError as error:
            cycle = error.args[1]
            order = list(edges)
            back.add(min(zip(cycle, cycle[1:]), key=lambda edge: (edges[edge], -order.index(edge))))
        else:
            return back

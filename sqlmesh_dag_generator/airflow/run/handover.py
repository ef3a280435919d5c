"""Which models the loader may load now, which it waits for, and which it leaves to their tasks."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from graphlib import TopologicalSorter
from typing import Any

from sqlmesh_dag_generator.airflow_compat import ENDED
from sqlmesh_dag_generator.blueprint.layout import AFTER_SKIPS
from sqlmesh_dag_generator.graph.model import reach

States = Mapping[str, "set[str | None]"]

#: Where a task runs, which the loader can honour only by having the same.
_PLACES = ("queue", "pool", "executor", "executor_config", "run_as_user")
#: Whether a task runs at all, which only Airflow can decide.
_CONDITIONS = ("depends_on_past", "wait_for_downstream", "_pre_execute_hook")


def own_setting(task: Any, loader: Any) -> str | None:
    """What keeps a model in its own task, if anything does."""
    places = (key for key in _PLACES if getattr(task, key, None) != getattr(loader, key, None))
    return _own_condition(task, loader) or next(places, None)


def _own_condition(task: Any, loader: Any) -> str | None:
    ours = AFTER_SKIPS if loader.pipeline.config.generation.mark_skipped else loader.trigger_rule
    if task.trigger_rule not in ("all_success", ours):
        return "trigger_rule"
    found = next((key for key in _CONDITIONS if getattr(task, key, None)), None)
    return found and found.strip("_").removesuffix("_hook")


@dataclass(frozen=True)
class _Way:
    """What stands between the loader and the tasks below some task."""

    #: Models that the loader loads first.
    after: frozenset[str] = frozenset()
    #: Tasks that have yet to end.
    awaited: frozenset[str] = frozenset()
    #: Why the loader cannot go on below.
    shut: str | None = None


def _joined(ways: Iterable[_Way]) -> _Way:
    ways = list(ways)
    return _Way(
        frozenset().union(*(way.after for way in ways)),
        frozenset().union(*(way.awaited for way in ways)),
        min((way.shut for way in ways if way.shut), default=None),
    )


class Handover:
    """`dealt_with` has the models that have a report, and whether their tasks will succeed."""

    def __init__(
        self,
        loader: Any,
        states: States,
        idle: Collection[str],
        skipped: Collection[str],
        dealt_with: Mapping[str, bool],
    ) -> None:
        #: Parents first, each with those of them that come before it.
        self.ready: dict[str, list[str]] = {}
        self.idle: list[str] = []
        #: With the reason.
        self.left: dict[str, str] = {}
        self.awaited: set[str] = set()
        self._loader, self._states, self._dealt_with = loader, states, dealt_with
        self._idle, self._skipped = {*idle}, {*skipped}
        self._tasks = loader.dag.task_dict
        # A deferrable task may be running only to give its worker up.
        self._begun = {"up_for_retry"} if loader.deferrable else {"up_for_retry", "running"}
        self._models = {task_id: name for name, task_id in loader.pipeline.model_tasks.items()}
        self._behind_loader = self._tasks_behind_loader()

        upstream = {key: task.upstream_task_ids for key, task in self._tasks.items()}
        above = {key: sorted(upstream[key]) for key in sorted(reach(self._models, upstream))}
        ways: dict[str, _Way] = {}
        for task_id in TopologicalSorter(above).static_order():
            ways[task_id] = self._way_past(task_id, _joined(ways[key] for key in above[task_id]))

    def _way_past(self, task_id: str, above: _Way) -> _Way:
        task, loader = self._tasks[task_id], self._loader
        if task_id == loader.task_id:
            return _Way()
        if task_id in self._skipped:
            return above
        if not self._states.get(task_id, set()) - ENDED:
            return self._by_state(task_id)
        if task_id in self._models:
            return self._way_past_model(task, self._models[task_id], above)
        is_ours = getattr(task, "pipeline", None) is loader.pipeline
        if is_ours and loader.task_id in task.upstream_task_ids:
            return _Way()
        is_node = is_ours and task.inherits_from_empty_operator and not _own_condition(task, loader)
        return above if is_node else self._by_state(task_id)

    def _way_past_model(self, task: Any, name: str, above: _Way) -> _Way:
        if name in self._idle and not _own_condition(task, self._loader):
            if name not in self._dealt_with:
                self.idle.append(name)
            return above
        if name in self._dealt_with:
            return _Way() if self._dealt_with[name] else self._by_state(task.task_id)
        if setting := own_setting(task, self._loader):
            self.left[name] = f"it has its own {setting}"
        elif self._states[task.task_id] & self._begun:
            self.left[name] = "its task has begun"
        elif above.shut:
            self.left[name] = above.shut
            return above
        elif above.awaited:
            self.awaited |= above.awaited
            return _Way(awaited=above.awaited)
        else:
            self.ready[name] = sorted(above.after)
            return _Way(after=frozenset([name]))
        return self._by_state(task.task_id)

    def _by_state(self, task_id: str) -> _Way:
        states = self._states.get(task_id, set())
        if states == {"success"}:
            return _Way()
        if not states - ENDED:
            return _Way(shut=f"it comes after {task_id}, which did not succeed")
        if task_id in self._behind_loader:
            return _Way(shut=f"it comes after {task_id}, which runs after the loader")
        return _Way(awaited=frozenset([task_id]))

    def _tasks_behind_loader(self) -> set[str]:
        """To wait for one would never end. Another project's loader may be waiting for ours."""
        downstream = {key: {*task.downstream_task_ids} for key, task in self._tasks.items()}
        for task in self._tasks.values():
            other = getattr(task, "pipeline", None)
            if other and other.load_task == task.task_id and other is not self._loader.pipeline:
                for model_task in other.model_tasks.values():
                    downstream[model_task].add(task.task_id)
        return reach([self._loader.task_id], downstream)

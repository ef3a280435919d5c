"""May this task load that model on its owner's behalf? The answer comes from plain data.

A model's owner is its own task. Another task may load the model only as the owner would have:
after the user's tasks above it have succeeded, and under the same settings.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from graphlib import TopologicalSorter
from typing import Any, Optional

from sqlmesh_dag_generator.airflow_compat import ENDED
from sqlmesh_dag_generator.graph.model import inverted, reach

#: Each task's states in one run. A mapped task can have several.
States = Mapping[str, set[Optional[str]]]


class Kind(Enum):
    #: A task of the user's. An audit, a trigger or another project's task holds models up alike.
    USER = auto()
    #: A task of ours that waits for a source, or for a model of another DAG.
    SENSOR = auto()
    #: A task of ours around the models, such as the start or the loader.
    HELPER = auto()
    #: A node that stands for a source, or for a model that has no task.
    PLACEHOLDER = auto()
    OWNER = auto()


@dataclass(frozen=True)
class Settings:
    #: Where and how the task runs: its pool, queue, executor, user and params.
    placement: Mapping[str, Any] = field(default_factory=dict)
    trigger_rule: str = "all_success"
    #: A setting by which Airflow decides whether the task runs at all, such as `depends_on_past`.
    condition: str | None = None
    #: Whichever task loads the model applies this limit to it.
    timeout: float | None = None


@dataclass(frozen=True)
class TaskFacts:
    kind: Kind
    upstream: Collection[str] = ()
    models: Collection[str] = ()
    settings: Settings = field(default_factory=Settings)


@dataclass(frozen=True)
class Asker:
    #: None for a task of another DAG.
    task_id: str | None = None
    #: None for a plan, which heeds the user's tasks and no setting.
    settings: Settings | None = None
    #: Tasks that have nothing to load in this run, and so hold nothing up.
    idle: Collection[str] = ()
    #: Tasks of ours that the asker does not stand in for, and so must wait for.
    released: Collection[str] = ()
    #: Tasks that cannot end before the asker does.
    followers: Collection[str] = ()


@dataclass(frozen=True)
class Permission:
    #: The models that the asker must load first.
    after: frozenset[str] = frozenset()
    #: The tasks that must end first.
    awaited: frozenset[str] = frozenset()
    #: Why the model is left to its owner.
    refusal: str | None = None
    #: Whether a task of the user's, or a sensor, is what stands in the way.
    gated: bool = False
    timeout: float | None = None

    @property
    def granted(self) -> bool:
        return not (self.awaited or self.refusal)


_CLEAR = Permission()


def may_load(
    tasks: Mapping[str, TaskFacts],
    parents: Mapping[str, Collection[str]],
    asker: Asker,
    states: States,
) -> dict[str, Permission]:
    """Answers by model. `parents` is the lineage. A model that is not listed may be loaded."""
    upstream = {key: sorted(task.upstream) for key, task in sorted(tasks.items())}
    before_asker = reach([asker.task_id] if asker.task_id else [], upstream)
    below: dict[str, Permission] = {}
    answers: dict[str, Permission] = {}
    for key in TopologicalSorter(upstream).static_order():
        task, state = tasks[key], states.get(key, set())
        above = _joined(below[parent] for parent in upstream[key])
        if key == asker.task_id or (task.kind is Kind.HELPER and key in before_asker):
            # Airflow has let it run, so the tasks above it no longer hold anything up.
            below[key] = _CLEAR
        elif task.kind in (Kind.USER, Kind.SENSOR):
            below[key] = _by_state(key, state, asker, gated=True)
        else:
            answer, below[key] = _through(key, task, above, state, asker)
            for model in task.models:
                answers[model] = _joined([answers[model], answer]) if model in answers else answer

    # The node of a parent outside the selection stands for all that comes before that parent.
    outside = {
        model
        for task in tasks.values()
        if task.kind is Kind.PLACEHOLDER
        and any(tasks[key].kind is Kind.USER and below[key].gated for key in task.upstream)
        for model in task.models
        if answers[model].gated
    }
    if gated := {model for model, answer in answers.items() if answer.gated}:
        known = {model for task in tasks.values() for model in task.models}
        unowned = reach(gated | (reach(outside, parents) - known), inverted(parents)) - known
        refusal = Permission(refusal="it reads what comes after a task of yours", gated=True)
        answers.update(dict.fromkeys(unowned, refusal))
    return answers


def own_setting(owner: Settings, asker: Settings) -> str | None:
    """Names a setting of the owner's that the asker would not honour, if there is one."""
    return own_condition(owner, asker) or _own_placement(owner, asker)


def own_condition(owner: Settings, asker: Settings) -> str | None:
    is_usual = owner.trigger_rule in ("all_success", asker.trigger_rule)
    return owner.condition if is_usual else "trigger_rule"


def ingests_above(
    tasks: Mapping[str, TaskFacts], start: str | None, source_readers: Collection[str]
) -> dict[str, list[str]]:
    """By model: the user's tasks and the sensors above it that may bring new rows.

    Left out are those above the start task, which end before the run's models begin, and checks
    between two models, of which the second reads no source.
    """
    upstream = {key: task.upstream for key, task in tasks.items()}
    owners = (key for key, task in tasks.items() if task.kind is Kind.OWNER)
    fed = (
        t
        for t in tasks.values()
        if t.kind is Kind.SENSOR or any(m in source_readers for m in t.models)
    )
    checks = reach(owners, inverted(upstream)) - {key for task in fed for key in task.upstream}
    left_out = checks | reach([start] if start else [], upstream)
    above: dict[str, frozenset[str]] = {}
    for key in TopologicalSorter(upstream).static_order():
        is_ingest = tasks[key].kind in (Kind.USER, Kind.SENSOR) and key not in left_out
        above[key] = frozenset([key] * is_ingest).union(*(above[each] for each in upstream[key]))
    return {model: sorted(above[key]) for key, task in tasks.items() for model in task.models}


def _through(
    key: str, task: TaskFacts, above: Permission, state: set[str | None], asker: Asker
) -> tuple[Permission, Permission]:
    """Returns the answer for a task's own models, and what the tasks below it must heed."""
    has_ended, is_idle = bool(state) and state <= ENDED, key in asker.idle
    if state == {"success"}:
        above = _CLEAR
    elif has_ended and not is_idle and (task.kind is not Kind.OWNER or state == {"skipped"}):
        above = _by_state(key, state, asker, gated=True)

    condition = setting = None
    if asker.settings and task.models:
        # A task that has succeeded met its conditions, and one that we skipped will not be asked.
        if not (state == {"success"} or (is_idle and has_ended)):
            condition = own_condition(task.settings, asker.settings)
        is_owner = task.kind is Kind.OWNER
        setting = condition or (_own_placement(task.settings, asker.settings) if is_owner else None)
    answer = replace(above, timeout=task.settings.timeout)
    if setting and task.kind is Kind.OWNER:
        answer = replace(answer, refusal=f"it has its own {setting}")

    if is_idle and not condition:
        return answer, above
    if setting or key in asker.released:
        return answer, _by_state(key, state, asker, above.gated)
    if task.kind is Kind.OWNER and above.granted:
        return answer, Permission(after=frozenset(task.models))
    return answer, above


def _by_state(key: str, state: set[str | None], asker: Asker, gated: bool) -> Permission:
    if state == {"success"}:
        return _CLEAR
    if state and state <= ENDED:
        return Permission(refusal=f"it comes after {key}, which did not succeed", gated=gated)
    if key in asker.followers:
        return Permission(refusal=f"it comes after {key}, which runs after the loader", gated=gated)
    return Permission(awaited=frozenset([key]), gated=gated)


def _own_placement(owner: Settings, asker: Settings) -> str | None:
    return next(
        (k for k, value in owner.placement.items() if value != asker.placement.get(k)), None
    )


def _joined(permissions: Iterable[Permission]) -> Permission:
    each = list(permissions)
    if len(each) == 1:
        return each[0]
    return Permission(
        frozenset().union(*(one.after for one in each)),
        frozenset().union(*(one.awaited for one in each)),
        min((one.refusal for one in each if one.refusal), default=None),
        any(one.gated for one in each),
        min((one.timeout for one in each if one.timeout), default=None),
    )

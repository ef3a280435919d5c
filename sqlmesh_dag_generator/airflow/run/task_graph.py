"""Reads a DAG's tasks for the ownership rules, and turns their answers into requests."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

from sqlmesh_dag_generator import airflow_compat as compat
from sqlmesh_dag_generator.airflow.run.assets import Announcement
from sqlmesh_dag_generator.airflow.run.conf import asks_for_reload, is_ours
from sqlmesh_dag_generator.airflow.run.ownership import (
    Asker,
    Kind,
    Permission,
    Settings,
    States,
    TaskFacts,
    ingests_above,
    may_load,
    own_condition,
)
from sqlmesh_dag_generator.airflow.run.pipeline import SQLMeshTask, is_repeat, our_tasks
from sqlmesh_dag_generator.airflow_compat import DAG, Context
from sqlmesh_dag_generator.blueprint.layout import AFTER_SKIPS
from sqlmesh_dag_generator.errors import SelectionError
from sqlmesh_dag_generator.graph.files import digest
from sqlmesh_dag_generator.graph.model import reach
from sqlmesh_dag_generator.protocol.requests import Claim, Claims, Policy, Skipping

_PLACEMENT = ("queue", "pool", "pool_slots", "executor", "executor_config", "run_as_user")
_CONDITIONS = {
    "depends_on_past": "depends_on_past",
    "wait_for_downstream": "wait_for_downstream",
    "_pre_execute_hook": "pre_execute",
}
#: By command. Any other task of ours is a helper.
_KINDS = {
    "run": Kind.OWNER,
    "run_all": Kind.OWNER,
    "placeholder": Kind.PLACEHOLDER,
    "sense": Kind.SENSOR,
    "audit": Kind.USER,
    "trigger": Kind.USER,
}


def settings_of(task: SQLMeshTask) -> Settings:
    placement = {key: getattr(task, key, None) for key in _PLACEMENT}
    rule = getattr(task.trigger_rule, "value", task.trigger_rule)
    is_for_skips = rule == AFTER_SKIPS and task.pipeline.config.generation.mark_skipped
    limit = task.time_limit
    return Settings(
        {**placement, "params": _own_params(task)},
        "all_success" if is_for_skips else rule,
        next((name for key, name in _CONDITIONS.items() if getattr(task, key, None)), None),
        limit.total_seconds() if limit else None,
    )


def _own_params(task: SQLMeshTask) -> dict[str, Any]:
    """A task has a copy of the DAG's params too. Reading them as usual would validate each."""

    def value(params: Any, key: str) -> Any:
        param = params.get_param(key)
        return param.value if param.has_value else None

    shared, own = task.dag.params, task.params
    differing = (k for k in own if k not in shared or value(shared, k) != value(own, k))
    return {key: value(own, key) for key in differing if not is_ours(task.dag, key)}


class TaskGraph:
    """The tasks of one DAG, and of the other DAGs in its file, as one task of ours sees them."""

    def __init__(self, task: SQLMeshTask, context: Context) -> None:
        # As the DAG file made it. Airflow has changed the running copy's params.
        made = task.dag.task_dict[task.task_id]
        self._task = made if isinstance(made, SQLMeshTask) else task
        self._context, self._pipeline, self._dag = context, task.pipeline, task.dag
        self._workspace = task.pipeline.workspace
        self._lineage = self._workspace.inventory.lineage
        self._elsewhere = [d for key, d in self._workspace.dags.items() if key != task.dag_id]
        self.settings = settings_of(self._task)

    @cached_property
    def facts(self) -> dict[str, TaskFacts]:
        return self._facts_of(self._dag)

    def ask(self, asker: Asker, states: States) -> dict[str, Permission]:
        """Adds to this DAG's answers what its sources, its conf and the other DAGs forbid."""
        answers, nodes = (
            may_load(self.facts, self._lineage.parents, asker, states),
            self._lineage.nodes,
        )
        owned = {
            model
            for task in self._own_tasks(self._dag)
            if task.command == "run"
            for model in self._models(task)
        }
        for dag in self._elsewhere:
            # Nothing tells how far another DAG's run has come.
            there = may_load(
                self._facts_of(dag), self._lineage.parents, Asker(None, asker.settings), {}
            )
            for name in there.keys() - owned:
                if answers.get(name, Permission()).granted:
                    answers[name] = there[name]
        # Only a task that has waited for a source may write what lies behind it.
        for name in reach(self._pipeline.sources, self._lineage.children) - owned:
            if not nodes[name].is_see_through:
                answers[name] = Permission(
                    refusal="it reads a source that is waited for", gated=True
                )
        for name in self._pipeline.narrowing(self._context).excluded:
            answers[name] = Permission(refusal="this run excludes it", gated=True)
        return answers

    def permissions(self, asker: Asker, models: Collection[str]) -> dict[str, Permission]:
        """For a task that waits for no other. Only the tasks above it can have let a model by."""
        answers = self.ask(asker, {})
        if all(answers[name].granted for name in answers.keys() & models):
            return answers
        before = reach([asker.task_id], {key: task.upstream for key, task in self.facts.items()})
        states = compat.task_states(self._context, self.facts)
        known = {key: s for key, s in states.items() if key in before or s == {"skipped"}}
        skipped = self._pipeline.at_start(self._context).get("skipped", ())
        return self.ask(replace(asker, idle={*skipped}), known)

    def gated(self) -> frozenset[str]:
        """Returns what a plan must leave to the models' own tasks."""
        answers = self.permissions(Asker(self._task.task_id), self._lineage.nodes)
        return frozenset(name for name, answer in answers.items() if answer.gated)

    def policy(
        self, models: Collection[str], answers: Mapping[str, Permission] | None = None
    ) -> Policy:
        """For loading these models, and filling their parents."""
        related = reach(models, self._lineage.parents)
        if answers is None:
            answers = self.permissions(Asker(self._task.task_id, self.settings), related)
        answers = {name: answers[name] for name in related & answers.keys()}
        fills_claimed = self._pipeline.fills_claimed
        return replace(
            self._pipeline.policy,
            dag_id=self._dag.dag_id,
            run=self._pipeline.run_key(self._task, self._context),
            off_limits=frozenset(
                name
                for name, answer in answers.items()
                # Making a view again takes nothing that a pool or a queue is there to limit.
                if not answer.granted
                and (answer.gated or not self._lineage.nodes[name].is_see_through)
            ),
            placement=digest(self.settings.placement) if fills_claimed else None,
            timeouts={name: answer.timeout for name, answer in answers.items() if answer.timeout},
            channels={name: own for name, own in self.channels().items() if name in related},
            skipping=self._skipping(models, related),
        )

    def _skipping(self, models: Collection[str], related: set[str]) -> Skipping | None:
        owners = (task for task in self._own_tasks(self._dag) if task.skip_unchanged)
        names = {name for task in owners for name in self._models(task)} & related
        if not (names := names.union(models if self._task.skip_unchanged else ())):
            return None
        rebuilds = is_repeat(self._context) or asks_for_reload(self._context)
        return Skipping(frozenset(names), self._pipeline.loaded_at, rebuilds)

    def clocks(self, models: Collection[str]) -> dict[str, list[str]]:
        above = ingests_above(self.facts, self._pipeline.start_task, self._lineage.source_readers)
        return {name: above.get(name, []) for name in models}

    def channels(self) -> dict[str, list[str]]:
        """Returns where each model's loads are announced, by its owners or by this task."""
        found: dict[str, set[str]] = {}
        owners = (t for dag in (self._dag, *self._elsewhere) for t in self._own_tasks(dag))
        for task in {self._task, *(task for task in owners if task.command == "run")}:
            for name, announcement in self._announcements(task).items():
                found.setdefault(name, set()).update(announcement.channels)
        return {name: sorted(channels) for name, channels in found.items() if channels}

    def claims(self, owners: Mapping[str, SQLMeshTask]) -> Claims:
        """`owners` has the task of each model that is claimed."""
        answers = may_load(self.facts, self._lineage.parents, Asker(), {})
        gated = {name for name, answer in answers.items() if answer.gated}
        gated |= reach(self._pipeline.sources, self._lineage.children) & owners.keys()
        if owners.keys() <= gated:
            # What waits for an ingest as a whole, as a run task does, waits with its sources.
            gated |= {
                n for n in reach(owners, self._lineage.parents) if self._lineage.nodes[n].is_source
            }
        models = {}
        for name, task in owners.items():
            settings, announcement = (
                self.facts[task.task_id].settings,
                self._announcements(task).get(name),
            )
            is_exclusive = name in gated or own_condition(settings, Settings())
            models[name] = Claim(
                None if is_exclusive else digest(settings.placement),
                settings.timeout,
                announcement.channels if announcement else (),
                task.on_clear == "keep",
            )
        claiming = (task.task_id for task in our_tasks(self._dag) if task.makes_claims)
        tick = self._pipeline.tick(self._context)
        length = tick.end - (tick.start or tick.end)
        passing = {n: below for n, below in self._lineage.children.items() if n not in owners}
        readers = {name: sorted(reach([name], passing) & owners.keys()) for name in sorted(gated)}
        return Claims(self._task.task_id, models, readers, frozenset(claiming), length)

    def owned(self) -> frozenset[str]:
        """Returns the models that have a task in any DAG of this file."""
        tasks = (task for dag in (self._dag, *self._elsewhere) for task in self._own_tasks(dag))
        owners = (task for task in tasks if _KINDS.get(task.command) is Kind.OWNER)
        return frozenset(name for task in owners for name in self._models(task))

    def _own_tasks(self, dag: DAG) -> list[SQLMeshTask]:
        paths = self._workspace.config.sqlmesh.paths
        return [task for task in our_tasks(dag) if task.pipeline.config.sqlmesh.paths == paths]

    def _facts_of(self, dag: DAG) -> dict[str, TaskFacts]:
        facts = {
            key: TaskFacts(Kind.USER, task.upstream_task_ids) for key, task in dag.task_dict.items()
        }
        for task in self._own_tasks(dag):
            kind = _KINDS.get(task.command, Kind.HELPER)
            models = self._models(task) if kind in (Kind.OWNER, Kind.PLACEHOLDER) else []
            if kind is Kind.PLACEHOLDER and not models:
                kind = Kind.HELPER
            facts[task.task_id] = TaskFacts(kind, task.upstream_task_ids, models, settings_of(task))
        return facts

    def _models(self, task: SQLMeshTask) -> list[str]:
        # An operator that is used by hand has the name as it was typed.
        with suppress(SelectionError):
            nodes, selector = self._lineage.nodes, self._workspace.inventory.selector
            return [
                name if name in nodes else selector.one(name).name for name in task.own_models()
            ]
        return []

    def _announcements(self, task: SQLMeshTask) -> Mapping[str, Announcement]:
        if task.model and task.model in task.announcements:
            return dict.fromkeys(self._models(task), task.announcements[task.model])
        return task.announcements

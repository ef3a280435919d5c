"""One task of a blueprint."""

from __future__ import annotations

import graphlib
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from sqlmesh_dag_generator.blueprint import ids
from sqlmesh_dag_generator.blueprint.arguments import (
    arguments_by_model,
    asset_uri,
    partitions_uri,
    triggers_by_model,
    whole_dag_trigger,
    without_model_arguments,
)
from sqlmesh_dag_generator.blueprint.inventory import Inventory, readers_of, watched_sources
from sqlmesh_dag_generator.config import DAGGeneratorConfig, GenerationConfig
from sqlmesh_dag_generator.errors import ConfigError
from sqlmesh_dag_generator.graph.model import Model, inverted, reach

#: Runs after a skipped parent, but not when the whole pipeline was branched away.
AFTER_SKIPS = "none_failed_min_one_success"


class Role(Enum):
    HEALTH_CHECK = auto()
    PLAN_APPLY = auto()
    START = auto()
    GUARD = auto()
    RECOVERY = auto()
    #: Has recovery's id where the loader fills the gaps, so that both modes have the same tasks.
    RECOVERY_BY_LOADER = auto()
    LOAD = auto()
    #: Follows the loader however that ends, so that its failure does not spread.
    LOADED = auto()
    #: A source, a parent outside the selection, or a model with nothing to run.
    PLACEHOLDER = auto()
    #: A source that is waited for.
    SOURCE = auto()
    SENSOR = auto()
    MODEL = auto()
    AUDIT = auto()
    TRIGGER = auto()
    FINISH = auto()
    JANITOR = auto()


@dataclass
class Task:
    #: Its key in what `create_tasks_in_dag` returns: a quoted model name, or else the task id.
    key: str
    task_id: str
    role: Role
    label: str | None = None
    model: Model | None = None
    #: The keys of the tasks that it waits for.
    upstream: list[str] = field(default_factory=list)
    #: Operator arguments that the settings ask for.
    arguments: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Neighbours:
    """How a DAG group relates to the other groups of its project."""

    #: This DAG deploys and runs the janitor.
    leads: bool = True
    #: Its models whose asset events start other DAGs.
    announced: frozenset[str] = frozenset()
    #: The DAG of each model that another one loads.
    owners: dict[str, str] = field(default_factory=dict)
    #: Other DAGs' models that it waits for with a sensor, and the sensors' arguments.
    sensed: frozenset[str] = frozenset()
    sensor_arguments: dict[str, Any] = field(default_factory=dict)
    #: Whether it waits for a parent that another DAG owns, instead of filling it.
    waits: bool = True


def _audit_key(name: str) -> str:
    return f"{name}__audit"


def _audit_label(model: Model) -> str:
    return f"{model.display_name} (audits)"


class Blueprint:
    """`tasks` holds every task by key, each after those that it waits for."""

    def __init__(
        self,
        inventory: Inventory,
        config: DAGGeneratorConfig,
        models: dict[str, Model],
        dag_id: str,
        has_run_end: bool,
        neighbours: Neighbours | None = None,
    ) -> None:
        self.inventory = inventory
        self.config = config
        self.models = models
        self.dag_id = dag_id
        self.tasks: dict[str, Task] = {}
        self._settings = config.generation
        self._neighbours = neighbours or Neighbours()
        self._watched = watched_sources(inventory, self._settings)
        self._arguments = arguments_by_model(models, self._watched, self._settings, inventory)
        #: The sources that a model reads through a view.
        self._watched_behind = inverted(
            {name: readers_of(name, inventory.lineage) - {name} for name in self._watched}
        )
        self._triggers = triggers_by_model(models, self._settings, inventory.selector)

        outside = {p for m in models.values() for p in m.dependencies if p not in models}
        self._own_above = inventory.nearest(outside, models)
        self._sensed_above = inventory.nearest(
            [*outside, *models] if self._neighbours.sensed else [],
            [*self._neighbours.sensed, *(n for n, m in models.items() if m.has_intervals)],
        )
        self._gate = self._add_opening()
        if config.execution.mode == "together":
            # Only a guard that may stop the run is worth waiting for.
            is_guarded = config.airflow.recovery.fail_on_excess_gap
            before = [self._gate] if is_guarded else self.keys(Role.START)
            self._add(Role.LOADED, ids.LOADED, [self._add(Role.LOAD, ids.LOAD, before)])
        for model in models.values():
            self._add_model(model)
        self._add_closing(has_run_end)

    def keys(self, *roles: Role) -> list[str]:
        return [key for key, task in self.tasks.items() if task.role in roles]

    @property
    def waits(self) -> bool:
        return self._neighbours.waits

    def readers_of_unselected(self) -> set[str]:
        """Returns the models with a task that lie downstream of a model outside the selection."""
        lineage = self.inventory.lineage
        read = {parent for model in self.models.values() for parent in model.dependencies}
        outside = {name for name in read - self.models.keys() if not lineage.nodes[name].is_source}
        loaded = (self.tasks[key].model for key in self.keys(Role.MODEL))
        return reach(outside, lineage.children) & {model.name for model in loaded if model}

    def loaded_in(self, model: Model) -> str | None:
        """The id of the other DAG that has its task, if any is known to."""
        return self._neighbours.owners.get(model.name)

    def _add(
        self,
        role: Role,
        task_id: str,
        upstream: Iterable[str],
        key: str | None = None,
        label: str | None = None,
        model: Model | None = None,
        /,
        **arguments: Any,
    ) -> str:
        prefix = self._settings.task_id_prefix
        task_id = ids.prefixed(task_id, prefix)
        label = f"[{prefix}] {label}" if prefix and label else label
        task = Task(key or task_id, task_id, role, label, model, sorted({*upstream}), arguments)
        self.tasks[task.key] = task
        return task.key

    def _add_opening(self) -> str:
        """The chain of helpers before the models. Returns its last link."""
        settings, recovery = self._settings, self.config.airflow.recovery.mode
        windowed = settings.interval_window == "airflow"
        deploys = settings.auto_replan_on_change and not settings.follows_state
        recovers = (
            Role.RECOVERY_BY_LOADER if self.config.execution.mode == "together" else Role.RECOVERY
        )
        last: list[str] = []
        for wanted, role, task_id in (
            (settings.enable_health_check, Role.HEALTH_CHECK, ids.HEALTH_CHECK),
            (deploys and self._neighbours.leads, Role.PLAN_APPLY, ids.PLAN_APPLY),
            (True, Role.START, ids.START),
            (windowed and recovery != "disabled", Role.GUARD, ids.GUARD),
            (windowed and recovery == "bounded_auto", recovers, ids.RECOVERY),
        ):
            if wanted:
                last = [self._add(role, task_id, last)]
        return last[0]

    def _add_model(self, model: Model) -> None:
        name, settings = model.name, self._settings
        task_id = self.inventory.ids.of(name)
        # A seed has no work here, but a plan may give it new data, which a task must announce.
        loadable = model.has_intervals or model.kind == "SEED"
        emits = loadable and not model.is_source and settings.emit_datasets
        emits = emits or name in self._neighbours.announced
        triggers = self._triggers.get(name, [])
        if triggers and not loadable:
            raise ConfigError(
                f"{model.display_name} is {model.kind} and never has new data, so it cannot "
                "trigger a DAG. Move the trigger to a model that reads it."
            )
        upstream = [key for parent in sorted(model.dependencies) for key in self._stand_in(parent)]
        # A skipped parent is done at once, and no longer holds its children behind the helpers.
        if not upstream or settings.mark_skipped:
            upstream.append(self._gate)
        label = f"{model.display_name} (source)" if model.is_source else model.display_name

        key = name
        if name in self._watched:
            # The wait takes the source's id, so the source's own audits need another.
            upstream = [self._add_source(model)]
            key, task_id, label = _audit_key(name), f"{task_id}__audit", _audit_label(model)
        if not (model.has_intervals or emits or triggers):
            if key == name and (settings.include_source_tables or not model.is_source):
                self._add(Role.PLACEHOLDER, task_id, upstream, name, label, model)
            return
        arguments = self._arguments[name]
        if name in self._neighbours.announced:
            # Without its event, the other DAG would not run, and its models would fall behind.
            arguments = {**arguments, "skip_unchanged": False}
        asset = {"asset_uri": asset_uri(model, settings)} if emits else {}
        if uri := partitions_uri(model, settings):
            asset["partitions_uri"] = uri
        last = self._add(Role.MODEL, task_id, upstream, key, label, model, **arguments, **asset)
        if settings.audit_tasks and model.audits and model.kind != "AUDIT" and key == name:
            own, label = without_model_arguments(arguments), _audit_label(model)
            last = self._add(
                Role.AUDIT, f"{task_id}__audit", [name], _audit_key(name), label, model, **own
            )
        for trigger in triggers:
            self._add_trigger([last], model, **trigger)

    def _stand_in(self, parent: str) -> list[str]:
        """The tasks that a reader of `parent` waits for. They are added on first need."""
        if parent in self._watched and _audit_key(parent) in self.tasks:
            return [_audit_key(parent)]
        if parent in self.tasks:
            return [parent]
        if parent in self.models:
            return []
        model = self.inventory.lineage.nodes[parent]
        if parent in self._watched and parent not in self._neighbours.sensed:
            return [self._add_source(model)]
        # What is selected further up still comes first: a → b → c keeps its order without b.
        upstream = [name for name in self._own_above[parent] if name in self.tasks]
        for name in self._watched_behind.get(parent, ()) if model.is_see_through else ():
            upstream += self._stand_in(name)
        if parent in self._neighbours.sensed:
            return [self._add_sensor(model, upstream)]
        for name in sorted(self._sensed_above.get(parent, frozenset()) & self._neighbours.sensed):
            upstream += self._stand_in(name)
        if not self._settings.include_source_tables:
            return upstream
        where = "source" if model.is_source else self.loaded_in(model) or "not in this DAG"
        task_id, label = self.inventory.ids.outside(parent), f"{model.display_name} ({where})"
        return [
            self._add(Role.PLACEHOLDER, task_id, upstream or [self._gate], parent, label, model)
        ]

    def _add_source(self, model: Model) -> str:
        name, label = model.name, f"{model.display_name} (source)"
        own = without_model_arguments(self._arguments[name])
        task_id = self.inventory.ids.of(name)
        return self._add(Role.SOURCE, task_id, [self._gate], name, label, model, **own)

    def _add_sensor(self, model: Model, upstream: list[str]) -> str:
        readers = [
            name
            for name, reader in self.models.items()
            if reader.has_intervals
            and any(model.name in self._sensed_above[parent] for parent in reader.dependencies)
        ]
        return self._add(
            Role.SENSOR,
            self.inventory.ids.sensor(model.name),
            upstream or [self._gate],
            model.name,
            f"wait for {model.display_name}",
            model,
            needed_by=readers,
            loaded_in=self.loaded_in(model),
            **self._neighbours.sensor_arguments,
        )

    def _add_trigger(self, upstream: list[str], model: Model | None, **arguments: Any) -> None:
        target = arguments["trigger_dag_id"]
        if target == self.dag_id:
            who = model.display_name if model else "trigger_dag_id"
            raise ConfigError(
                f"{who} would make the DAG {target} trigger itself. Name another DAG, or move "
                "the trigger to the DAG that should start this one."
            )
        task_id = ids.trigger_id(target, self.inventory.ids.of(model.name) if model else None)
        self._add(Role.TRIGGER, task_id, upstream, None, f"trigger {target}", model, **arguments)

    def _add_closing(self, has_run_end: bool) -> None:
        work = self.keys(Role.MODEL, Role.AUDIT, Role.PLACEHOLDER, Role.SOURCE, Role.SENSOR)
        if not self._settings.mark_skipped:
            # Otherwise all of them: a failure does not pass through a child that was skipped.
            awaited = {key for name in work for key in self.tasks[name].upstream}
            work = [key for key in work if key not in awaited]
        if not work or self._settings.mark_skipped:
            work.append(self._gate)
        finish = [self._add(Role.FINISH, ids.FINISH, work)] if has_run_end else []
        # The finish task runs after failures too, so it must never be all that the run's
        # state is read from. A DAG without the janitor gets a plain end for that.
        if self._neighbours.leads:
            # The models run after a plan that failed, so its failure must get here by itself.
            self._add(Role.JANITOR, ids.JANITOR, [*work, *finish, *self.keys(Role.PLAN_APPLY)])
        elif finish or self._settings.mark_skipped:
            self._add(Role.PLACEHOLDER, ids.END, [*work, *finish])
        if self._settings.trigger_dag_id:
            arguments = whole_dag_trigger(self._settings, self.dag_id)
            self._add_trigger([*work, *finish], None, **arguments)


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

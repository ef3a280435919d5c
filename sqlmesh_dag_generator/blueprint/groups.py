"""Splits a project into DAGs: who owns each model, and who waits for whom."""

from __future__ import annotations

import graphlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from croniter import croniter

from sqlmesh_dag_generator.blueprint.inventory import Inventory
from sqlmesh_dag_generator.blueprint.layout import Neighbours
from sqlmesh_dag_generator.blueprint.schedule import cron_of, due_after, recommended
from sqlmesh_dag_generator.common.formatting import listed, unquoted
from sqlmesh_dag_generator.common.ticks import Ticks, plain_cron
from sqlmesh_dag_generator.config import DAGGeneratorConfig, DAGGroupConfig, GenerationConfig
from sqlmesh_dag_generator.config.section import lower_keys
from sqlmesh_dag_generator.errors import ConfigError, SelectionError
from sqlmesh_dag_generator.graph.model import Lineage, Model


@dataclass(frozen=True)
class GroupPlan:
    group: DAGGroupConfig
    #: The whole config as it applies to this DAG.
    config: DAGGeneratorConfig
    models: dict[str, Model]
    #: The models of other groups that it reads, each with the DAG that owns it.
    external_upstreams: dict[str, str]

    @property
    def starts_on_assets(self) -> bool:
        waits = self.group.wait_for_upstream == "dataset" and bool(self.external_upstreams)
        return waits and self.group.schedule is None

    def describe(self) -> dict[str, Any]:
        schedule = None if self.starts_on_assets else schedule_of(self.config, self.models)
        return {
            "dag_id": self.group.dag_id,
            "select": self.group.select,
            "exclude": self.group.exclude,
            "schedule": None if schedule is None else str(schedule),
            "models": sorted(map(unquoted, self.models)),
            "external_upstreams": {unquoted(k): v for k, v in self.external_upstreams.items()},
            "wait_for_upstream": self.group.wait_for_upstream,
        }


def schedule_of(config: DAGGeneratorConfig, models: Mapping[str, Model]) -> Any:
    """The schedule that the user set, else the recommended one, unless that is turned off."""
    settings = config.airflow
    if settings.schedule_interval is not None or not settings.auto_schedule:
        return settings.schedule_interval
    return recommended(models.values())


class Split:
    """A model that several groups select belongs to the first of them."""

    def __init__(self, inventory: Inventory, config: DAGGeneratorConfig) -> None:
        if not config.dag_groups:
            raise ConfigError("The config has no dag_groups. Add some, or use build_dag().")
        self._nodes = inventory.lineage.nodes
        everything = inventory.selection(config.generation)
        configs = [_config_for(config, group) for group in config.dag_groups]
        chosen = [_choose(inventory, g, c) for g, c in zip(config.dag_groups, configs)]
        #: Each model with work to do, and the groups that select it.
        self.selected_by: dict[str, list[str]] = {}
        for group, names in zip(config.dag_groups, chosen):
            for name in names & everything.keys():
                if everything[name].has_intervals:
                    self.selected_by.setdefault(name, []).append(group.dag_id)
        self.unclaimed = [
            m for n, m in everything.items() if m.has_intervals and n not in self.selected_by
        ]

        self.plans = []
        for group, own_config, names in zip(config.dag_groups, configs, chosen):
            own = {n for n in names & everything.keys() if self.owner(n) in (None, group.dag_id)}
            if not own:
                raise SelectionError(
                    f"The DAG group {group.dag_id} is empty: the groups before it, or the "
                    "generation section, leave it no model. Reorder the groups, or remove it."
                )
            models = inventory.in_order(own)
            read = {parent for model in models.values() for parent in model.dependencies}
            above = inventory.nearest(read, self.selected_by)
            foreign = {name for parent in read for name in above[parent]} - own
            upstreams = {name: self.selected_by[name][0] for name in sorted(foreign)}
            self.plans.append(GroupPlan(group, own_config, models, upstreams))
        self._refuse_cycles()

    def owner(self, name: str) -> str | None:
        return self.selected_by[name][0] if name in self.selected_by else None

    def overlaps(self) -> list[str]:
        shared: dict[tuple[str, ...], list[str]] = {}
        for name, dag_ids in sorted(self.selected_by.items()):
            if len(dag_ids) > 1:
                shared.setdefault(tuple(dag_ids), []).append(unquoted(name))
        return [
            f"{' and '.join(dag_ids)} select the same models, which only {dag_ids[0]} runs: "
            f"{listed(names)}."
            for dag_ids, names in shared.items()
        ]

    def later_ticks(self, plan: GroupPlan) -> Ticks | None:
        """For a group that starts on assets: when it must start too, since no event comes then."""
        schedules = {
            each.group.dag_id: each.config.airflow.schedule_interval for each in self.plans
        }
        parents = [
            (str(own), "UTC") if _is_cron(own := schedules[dag_id]) else cron_of(self._nodes[name])
            for name, dag_id in plan.external_upstreams.items()
        ]
        later = due_after(plan.models.values(), parents) if plan.starts_on_assets else []
        return Ticks(tuple(later)) if later else None

    def neighbours(self, plan: GroupPlan) -> Neighbours:
        on_the_clock = (other for other in self.plans if _is_on_the_clock(other))
        group = plan.group
        return Neighbours(
            leads=plan is next(on_the_clock, self.plans[0]),
            announced=frozenset(
                name
                for other in self.plans
                if other.starts_on_assets
                for name in other.external_upstreams
                if name in plan.models
            ),
            owners={n: ids[0] for n, ids in self.selected_by.items() if ids[0] != group.dag_id},
            sensed=frozenset(
                plan.external_upstreams if group.wait_for_upstream == "sensor" else ()
            ),
            waits=group.wait_for_upstream != "none",
            sensor_arguments={
                "timeout": 60 * group.sensor_timeout_minutes,
                "poke_interval": group.sensor_poke_interval_seconds,
            },
        )

    def _refuse_cycles(self) -> None:
        waits_for = {
            plan.group.dag_id: sorted({*plan.external_upstreams.values()})
            for plan in self.plans
            if plan.group.wait_for_upstream != "none"
        }
        try:
            graphlib.TopologicalSorter(waits_for).prepare()
        except graphlib.CycleError as error:
            raise ConfigError(
                f"DAG groups wait for each other in a cycle: {' → '.join(error.args[1])}. Move "
                "models so that data flows one way, or give one of them wait_for_upstream: none."
            ) from None


def _is_cron(schedule: Any) -> bool:
    return isinstance(schedule, str) and croniter.is_valid(plain_cron(schedule))


def _is_on_the_clock(plan: GroupPlan) -> bool:
    schedule = schedule_of(plan.config, plan.models)
    return not plan.starts_on_assets and schedule is not None and not isinstance(schedule, list)


def _choose(inventory: Inventory, group: DAGGroupConfig, config: DAGGeneratorConfig) -> set[str]:
    try:
        names = inventory.selector.select(group.select, group.exclude)
        return (
            names & {*inventory.selection(config.generation)}
            if group.generation_overrides
            else names
        )
    except SelectionError as error:
        raise SelectionError(f"The DAG group {group.dag_id}: {error}") from None


def _config_for(config: DAGGeneratorConfig, group: DAGGroupConfig) -> DAGGeneratorConfig:
    own = {
        "dag_id": group.dag_id,
        "schedule_interval": group.schedule,
        "default_args": {**config.airflow.default_args, **(group.default_args or {})},
        **{
            key: getattr(group, key)
            for key in ("description", "tags", "catchup", "max_active_runs", "start_date")
        },
    }
    where = f"dag_groups.{group.dag_id}: "
    airflow = {**dict(config.airflow), **{k: v for k, v in own.items() if v is not None}}
    generation = {**dict(config.generation), **lower_keys(group.generation_overrides)}
    return config.model_copy(
        update={
            "airflow": type(config.airflow).checked(airflow, where),
            "generation": GenerationConfig.checked(generation, where),
            "execution": group.execution or config.execution,
        }
    )


def plan_dag_groups(config: DAGGeneratorConfig, models: Mapping[str, Model]) -> list[GroupPlan]:
    """Each group's models, and the models of other groups that it reads."""
    return Split(Inventory(Lineage(models), config), config).plans


def describe_dag_groups(
    config: DAGGeneratorConfig, models: Mapping[str, Model]
) -> list[dict[str, Any]]:
    """`plan_dag_groups` as JSON values."""
    return [plan.describe() for plan in plan_dag_groups(config, models)]

"""Graphs made by hand, for the tests that need neither SQLMesh nor Airflow."""

from sqlmesh_dag_generator import DAGGeneratorConfig
from sqlmesh_dag_generator.blueprint.inventory import Inventory
from sqlmesh_dag_generator.blueprint.layout import Blueprint
from sqlmesh_dag_generator.graph.model import IntervalUnit, Lineage, Model


def fqn(name):
    parts = name.split(".")
    return ".".join(f'"{part}"' for part in ["db", "m"][: 3 - len(parts)] + parts)


def model(name, parents="", kind="FULL", cron="@daily", unit="day", **more):
    return Model(
        name=fqn(name),
        display_name=name if "." in name else f"m.{name}",
        kind=kind,
        dependencies=frozenset(map(fqn, parents.split())),
        cron=cron,
        interval_unit=IntervalUnit(unit),
        **more,
    )


def graph(*models):
    return {m.name: m for m in models}


def tables(names):
    return {name.split(".")[-1].strip('"') for name in names}


def configured(**settings):
    return DAGGeneratorConfig.from_settings({"project_path": ".", **settings})


def blueprint(models, has_run_end=False, **settings):
    config = configured(**settings)
    inventory = Inventory(Lineage(models), config)
    return Blueprint(inventory, config, inventory.selection(config.generation), "dag", has_run_end)


def edges(found):
    """Each task's id, with the ids of those that it waits for."""
    return {t.task_id: {found.tasks[k].task_id for k in t.upstream} for t in found.tasks.values()}

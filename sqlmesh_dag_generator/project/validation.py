"""Every problem that can be found before a deploy, each with its fix."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path

from sqlmesh_dag_generator.blueprint.arguments import default_arguments
from sqlmesh_dag_generator.blueprint.groups import Split
from sqlmesh_dag_generator.blueprint.ids import TaskIds, describe_clash
from sqlmesh_dag_generator.blueprint.inventory import Inventory
from sqlmesh_dag_generator.blueprint.layout import Blueprint, Neighbours
from sqlmesh_dag_generator.blueprint.schedule import complaint
from sqlmesh_dag_generator.common.formatting import listed
from sqlmesh_dag_generator.common.ticks import Cron
from sqlmesh_dag_generator.config import DAGGeneratorConfig
from sqlmesh_dag_generator.config.generation import ModelChecks
from sqlmesh_dag_generator.config.section import airflow_id
from sqlmesh_dag_generator.errors import ProjectError, SQLMeshDagError
from sqlmesh_dag_generator.graph.files import LOCKING_STORES, absolute, project_files
from sqlmesh_dag_generator.graph.model import IntervalUnit, Model
from sqlmesh_dag_generator.project.workspace import Workspace, is_parsing_strictly, project_of
from sqlmesh_dag_generator.runners.base import check_runner


@dataclass
class Report:
    #: Each problem with its fix, which is empty where the problem's own words say it.
    problems: list[tuple[str, str]] = field(default_factory=list)
    #: Worth knowing, but nothing to fix.
    notes: list[str] = field(default_factory=list)

    @contextmanager
    def catching(self) -> Iterator[None]:
        try:
            yield
        except SQLMeshDagError as error:
            # Reading the project repeats what is wrong with its runner, in more words.
            if not any(str(error).endswith(known) for known, _ in self.problems):
                self.problems.append((str(error), ""))


def examine(workspace: Workspace) -> Report:
    report, config = Report(), workspace.config
    with report.catching():
        airflow_id(config.airflow.dag_id)
    report.problems += stray_external_models(config.sqlmesh.paths)
    groups = (group.execution for group in config.dag_groups if group.execution)
    for execution in (config.execution, *groups):
        with report.catching():
            check_runner(execution, project_of(config))
        if execution.pod:
            report.notes.append("The pod's image was not tried. --status starts a pod.")
    report.notes = list(dict.fromkeys(report.notes))
    with report.catching():
        _examine_project(workspace, report)
    report.problems = list(dict.fromkeys(report.problems))
    return report


def _examine_project(workspace: Workspace, report: Report) -> None:
    graph, config, settings = workspace.graph, workspace.config, workspace.config.generation
    _state_store(workspace, report)
    if settings.graph_cache == "frozen":
        with report.catching():
            if workspace.cache.frozen().models != graph.models:
                report.problems.append(
                    ("The compiled graph is older than the project.", "Run --compile.")
                )
    # If the selection is wrong, the other checks still have every model to look at.
    models = graph.models
    with report.catching():
        workspace.inventory.selector.check_named()
    with report.catching():
        models = workspace.models
    report.problems += broken_rules(models.values(), settings.model_checks)
    report.problems += missing_merges(models.values())
    # A plan deploys the whole project, whatever is selected.
    report.problems += missing_columns(graph.models.values())

    inventory = workspace.inventory
    fix = "Rename one of them, so that each task's id is its model's name."
    report.problems += [(clash, fix) for clash in id_clashes(inventory.ids, models.values())]
    if not config.dag_groups:
        _lay_out(inventory, config, inventory.in_order(models), None, report)
    else:
        with report.catching():
            split = Split(inventory, config)
            report.notes += split.overlaps()
            if unclaimed := listed(model.display_name for model in split.unclaimed):
                report.notes.append(f"In no DAG group: {unclaimed}.")
            for plan in split.plans:
                _lay_out(inventory, plan.config, plan.models, split.neighbours(plan), report)
    report.problems += [(complaint, "") for complaint in inventory.selector.complaints]


def _lay_out(
    inventory: Inventory,
    config: DAGGeneratorConfig,
    models: dict[str, Model],
    neighbours: Neighbours | None,
    report: Report,
) -> None:
    with report.catching():
        default_arguments(config.airflow.default_args)
    with report.catching():
        Blueprint(inventory, config, models, config.airflow.dag_id, False, neighbours)
    schedule = config.airflow.schedule_interval
    if isinstance(schedule, str) and schedule not in ("@once", "@continuous"):
        report.notes += too_coarse(models.values(), [(schedule, "UTC")])


def _state_store(workspace: Workspace, report: Report) -> None:
    graph, settings = workspace.graph, workspace.config.sqlmesh
    injected = settings.state_connection_config
    if injected is not None and not isinstance(injected, dict):
        report.notes.append("The state connection is looked up by tasks, so it was not checked.")
        return
    state_type = injected.get("type") if injected else graph.state_type
    if graph.state_in_memory and not injected and settings.connection_config is None:
        report.problems.append(
            (
                "State is in an in-memory DuckDB, which no task can share with the next.",
                "Give the connection a `database` file.",
            )
        )
    elif "duckdb" in (state_type, graph.warehouse_type):
        report.notes.append(
            "A DuckDB file admits one writer, so tasks take turns, and must share a disk."
        )
    elif state_type not in LOCKING_STORES:
        report.notes.append(
            f"State is in {state_type}, which has no locks, so tasks lock through a table there. "
            "A Postgres or MySQL state_connection is quicker."
        )


def stray_external_models(roots: Iterable[str]) -> list[tuple[str, str]]:
    strays = []
    for root in map(absolute, roots):
        for file in (f for f in project_files(root) if f.lower().endswith((".yaml", ".yml"))):
            path = Path(file).relative_to(root)
            in_folder = path.parts[0] == "external_models"
            meant = in_folder or path.name.lower().startswith("external_models")
            read = str(path) == "external_models.yaml" or (in_folder and path.suffix == ".yaml")
            if meant and not read:
                strays.append(
                    (
                        f"SQLMesh does not read {path}, so the tables in it are undeclared.",
                        "Move it to external_models.yaml, or to external_models/<name>.yaml.",
                    )
                )
    return strays


def broken_rules(models: Iterable[Model], checks: ModelChecks) -> list[tuple[str, str]]:
    finest = checks.full_min_interval and IntervalUnit(checks.full_min_interval)
    problems = []
    for model in models:
        unit = model.interval_unit
        if checks.require_explicit_start and model.is_incremental and not model.start:
            problems.append(
                (
                    f"{model.display_name} has no start (model_checks.require_explicit_start).",
                    f"Add `start '<date>'` to {model.home}, or to model_defaults.",
                )
            )
        if finest and unit and model.kind == "FULL" and unit.minutes < finest.minutes:
            problems.append(
                (
                    f"{model.display_name} is rebuilt in full every {unit.name}, more often than "
                    f"every {finest.name} (model_checks.full_min_interval).",
                    f"Give it a coarser cron or an incremental kind in {model.home}.",
                )
            )
    return problems


def missing_merges(models: Iterable[Model]) -> list[tuple[str, str]]:
    return [
        (
            f"{model.display_name} has when_matched or merge_filter, and its engine cannot MERGE, "
            "so its task will fail.",
            f"Remove the clause from {model.home}; on Redshift, set enable_merge: true.",
        )
        for model in models
        if model.needs_missing_merge
    ]


def missing_columns(models: Iterable[Model]) -> list[tuple[str, str]]:
    return [
        (
            f"{model.display_name} reads what does not exist: {listed(model.missing_columns)}.",
            f"Change {model.home}, or give that model the column.",
        )
        for model in models
        if model.missing_columns
    ]


def id_clashes(ids: TaskIds, models: Iterable[Model]) -> list[str]:
    shown = {name for model in models for name in (model.name, *model.dependencies)}
    return [
        describe_clash(task_id, names)
        for task_id, names in sorted(ids.clashes.items())
        if shown.intersection(names)
    ]


def too_coarse(models: Iterable[Model], cadence: list[Cron] | timedelta | None) -> list[str]:
    # Several crons are a timetable that was made to fit.
    if not cadence or (isinstance(cadence, list) and len(cadence) > 1):
        return []
    found = complaint(cadence[0] if isinstance(cadence, list) else cadence, models)
    return [found] if found else []


def warnings_about(blueprint: Blueprint, cadence: list[Cron] | timedelta | None) -> list[str]:
    """What a parse warns of. A broken rule of `model_checks` is an error."""
    models = blueprint.models.values()
    if broken := broken_rules(models, blueprint.config.generation.model_checks):
        raise ProjectError("\n".join(" ".join(problem) for problem in broken))
    failing = [" ".join(problem) for problem in (*missing_merges(models), *missing_columns(models))]
    if failing and is_parsing_strictly():
        raise ProjectError("\n".join(failing))
    return [*id_clashes(blueprint.inventory.ids, models), *failing, *too_coarse(models, cadence)]

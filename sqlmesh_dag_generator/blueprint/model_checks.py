"""What can be seen to be wrong with a blueprint on every parse. Problems come with their fixes."""

from __future__ import annotations

from collections.abc import Iterable
from datetime import timedelta

from sqlmesh_dag_generator.blueprint.ids import TaskIds, describe_clash
from sqlmesh_dag_generator.blueprint.layout import Blueprint
from sqlmesh_dag_generator.blueprint.schedule import complaint
from sqlmesh_dag_generator.common.ticks import Cron
from sqlmesh_dag_generator.config.generation import ModelChecks
from sqlmesh_dag_generator.errors import ProjectError
from sqlmesh_dag_generator.graph.model import IntervalUnit, Model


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
    merges = [" ".join(problem) for problem in missing_merges(models)]
    return [*id_clashes(blueprint.inventory.ids, models), *merges, *too_coarse(models, cadence)]

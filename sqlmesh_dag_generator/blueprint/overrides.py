"""Operator arguments by model, from `pool`, `pool_slots` and `task_overrides`."""

from __future__ import annotations

from collections.abc import Iterable
from datetime import timedelta
from typing import Any

from sqlmesh_dag_generator.config import GenerationConfig, TaskOverride
from sqlmesh_dag_generator.selection import Selector

_DURATIONS = {
    "retry_delay_minutes": "retry_delay",
    "execution_timeout_minutes": "execution_timeout",
    "sla_minutes": "sla",
}


def arguments_by_model(
    names: Iterable[str], settings: GenerationConfig, selector: Selector
) -> dict[str, dict[str, Any]]:
    shared: dict[str, Any] = {"pool": settings.pool} if settings.pool else {}
    if settings.pool_slots != 1:
        shared["pool_slots"] = settings.pool_slots
    arguments = {name: dict(shared) for name in names}
    for override in settings.task_overrides:
        values = _arguments(override)
        for name in selector.select(override.select or "*", override.exclude, among=arguments):
            arguments[name].update(values)
    return arguments


def _arguments(override: TaskOverride) -> dict[str, Any]:
    return {
        _DURATIONS.get(key, key): timedelta(minutes=value) if key in _DURATIONS else value
        for key, value in override
        if value is not None and key not in ("select", "exclude")
    }

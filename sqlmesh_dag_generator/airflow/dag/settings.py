"""The `airflow` section as arguments for a DAG and for its tasks."""

from __future__ import annotations

import logging
import pkgutil
from collections.abc import Mapping
from datetime import datetime, timezone
from typing import Any

from sqlmesh_dag_generator import airflow_compat as compat
from sqlmesh_dag_generator.blueprint.overrides import default_arguments
from sqlmesh_dag_generator.common.ticks import Ticks
from sqlmesh_dag_generator.config import AirflowConfig
from sqlmesh_dag_generator.config.section import airflow_id, is_callback
from sqlmesh_dag_generator.errors import ConfigError

log = logging.getLogger(__name__)

#: Fixed, since a start that moved would make a new DAG version on every parse.
_DEFAULT_START = datetime(2024, 1, 1, tzinfo=timezone.utc)


def as_schedule(schedule: Any) -> Any:
    if not isinstance(schedule, Ticks):
        return schedule
    from sqlmesh_dag_generator.airflow.timetable import SQLMeshTimetable

    return SQLMeshTimetable(schedule.crons)


def new_dag(settings: AirflowConfig, schedule: Any, card: str | None) -> Any:
    default_args = with_callbacks(default_arguments(settings.default_args))
    on_miss = with_callbacks({"sla_miss_callback": settings.sla_miss_callback})
    return compat.DAG(
        dag_id=airflow_id(settings.dag_id),
        description=settings.description,
        schedule=as_schedule(schedule),
        start_date=settings.start_date or default_args.get("start_date") or _DEFAULT_START,
        catchup=settings.catchup,
        max_active_runs=settings.max_active_runs,
        default_args=supported(default_args),
        tags=list(settings.tags),
        doc_md=card,
        **supported(on_miss if settings.sla_miss_callback else {}),
    )


def task_defaults(settings: AirflowConfig) -> dict[str, Any]:
    """For the tasks that do work. A callback would cost a placeholder a worker."""
    arguments = {
        "on_failure_callback": settings.on_failure_callback,
        "on_success_callback": settings.on_success_callback,
        "sla": settings.sla,
    }
    return supported(with_callbacks({key: value for key, value in arguments.items() if value}))


def supported(arguments: dict[str, Any]) -> dict[str, Any]:
    gone = arguments.keys() & {"sla", "sla_miss_callback"}
    if not gone or not compat.is_airflow_3():
        return arguments
    log.warning("Airflow 3 has no SLAs, so %s does nothing. Use fail_if_late_minutes.", min(gone))
    return {key: value for key, value in arguments.items() if key not in gone}


def with_callbacks(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """With functions in place of import paths, which Airflow would take and never call."""
    return {key: _imported(v) if is_callback(key) else v for key, v in arguments.items()}


def _imported(callback: Any) -> Any:
    if isinstance(callback, (list, tuple)):
        return [_imported(each) for each in callback]
    if not isinstance(callback, str):
        return callback
    try:
        function = pkgutil.resolve_name(callback)
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigError(
            f"The callback {callback} cannot be imported: {error}. Check its path."
        ) from None
    if not callable(function):
        raise ConfigError(f"The callback {callback} is no function. Check its path.")
    return function

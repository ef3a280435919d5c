"""The `airflow` section as arguments for a DAG and for its tasks."""

from __future__ import annotations

import logging
import pkgutil
from datetime import date, datetime, timedelta, timezone
from typing import Any

from sqlmesh_dag_generator import airflow_compat as compat
from sqlmesh_dag_generator.config import AirflowConfig
from sqlmesh_dag_generator.config.section import airflow_id
from sqlmesh_dag_generator.errors import ConfigError
from sqlmesh_dag_generator.ticks import Ticks

log = logging.getLogger(__name__)

#: Fixed, since a start that moved would make a new DAG version on every parse.
_DEFAULT_START = datetime(2024, 1, 1, tzinfo=timezone.utc)
_DURATIONS = ("retry_delay", "max_retry_delay", "execution_timeout", "sla")


def as_schedule(schedule: Any) -> Any:
    if not isinstance(schedule, Ticks):
        return schedule
    from sqlmesh_dag_generator.airflow.timetable import SQLMeshTimetable

    return SQLMeshTimetable(schedule.crons)


def new_dag(settings: AirflowConfig, schedule: Any, card: str | None) -> Any:
    default_args = {key: _default(key, value) for key, value in settings.default_args.items()}
    on_miss = (
        {"sla_miss_callback": _imported(settings.sla_miss_callback)}
        if settings.sla_miss_callback
        else {}
    )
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
        **supported(on_miss),
    )


def task_defaults(settings: AirflowConfig) -> dict[str, Any]:
    """For the tasks that do work. A callback would cost a placeholder a worker."""
    arguments = {
        "on_failure_callback": _imported(settings.on_failure_callback),
        "on_success_callback": _imported(settings.on_success_callback),
        "sla": settings.sla,
    }
    return supported({key: value for key, value in arguments.items() if value})


def supported(arguments: dict[str, Any]) -> dict[str, Any]:
    gone = arguments.keys() & {"sla", "sla_miss_callback"}
    if not gone or not compat.is_airflow_3():
        return arguments
    log.warning("Airflow 3 has no SLAs, so %s does nothing. Use fail_if_late_minutes.", min(gone))
    return {key: value for key, value in arguments.items() if key not in gone}


def _default(key: str, value: Any) -> Any:
    """What YAML can say, as what Airflow wants."""
    try:
        if key in _DURATIONS and isinstance(value, (int, float, str)):
            return timedelta(seconds=float(value))
        if key in ("start_date", "end_date") and isinstance(value, (str, date)):
            return AirflowConfig.checked({"start_date": value}).start_date
    except ValueError:
        wanted = "a number of seconds" if key in _DURATIONS else "a date such as 2026-01-01"
        raise ConfigError(f"default_args.{key} should be {wanted}.") from None
    return _imported(value) if key.endswith("_callback") and isinstance(value, str) else value


def _imported(path: str | None) -> Any:
    try:
        return path and pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigError(
            f"The callback {path} cannot be imported: {error}. Check its path."
        ) from None

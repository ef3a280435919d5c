"""The one place that knows how Airflow's versions differ. It imports Airflow only when asked."""

# ruff: noqa: F401
from __future__ import annotations

import hashlib
import inspect
import math
import os
from datetime import timedelta
from functools import cache
from typing import TYPE_CHECKING, Any

from sqlmesh_dag_generator.airflow_compat.assets import (
    AssetEvent,
    any_of,
    assets_or_time,
    describe_event,
    emitting_window,
    events_emitted,
    make_dataset,
    supports_partitions,
    triggering_events,
)
from sqlmesh_dag_generator.airflow_compat.names import HOMES, find, is_airflow_3, version
from sqlmesh_dag_generator.airflow_compat.private import require_private_parts
from sqlmesh_dag_generator.airflow_compat.runs import (
    ENDED,
    FEW_TASKS,
    bundle_version,
    can_push_xcom,
    first_rescheduled_at,
    has_xcom_in_database,
    is_backfill,
    is_task_test,
    knows_triggering_user,
    off_the_loop,
    run_exists,
    run_times,
    runs_alone,
    set_failure_callbacks,
    set_xcom_in,
    set_xcom_in_database,
    skip_children,
    skip_tasks,
    states_in,
    task_states,
    triggering_user,
    was_cleared,
    xcom_in,
)

if TYPE_CHECKING:
    # Type checkers see the newest Airflow. At run time, `__getattr__` finds the installed one's.
    from airflow.providers.standard.operators.bash import BashOperator as BashOperator
    from airflow.providers.standard.operators.empty import EmptyOperator as EmptyOperator
    from airflow.providers.standard.operators.python import PythonOperator as PythonOperator
    from airflow.providers.standard.operators.trigger_dagrun import (
        TriggerDagRunOperator as TriggerDagRunOperator,
    )
    from airflow.providers.standard.sensors.external_task import (
        ExternalTaskSensor as ExternalTaskSensor,
    )
    from airflow.sdk import DAG as DAG
    from airflow.sdk import Asset
    from airflow.sdk import BaseHook as BaseHook
    from airflow.sdk import BaseOperator as BaseOperator
    from airflow.sdk import BaseSensorOperator as BaseSensorOperator
    from airflow.sdk import Context as Context
    from airflow.sdk import Param as Param
    from airflow.sdk import TaskGroup as TaskGroup
    from airflow.sdk import Variable as Variable

    Dataset = Asset


def __getattr__(name: str) -> Any:
    if name not in HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return find(name)


def supports_datasets() -> bool:
    return version() >= (2, 4)


def supports_display_names() -> bool:
    return version() >= (2, 9)


def has_plugin_tabs() -> bool:
    return version() >= (3, 1)


def has_approvals() -> bool:
    """Whether it has tasks that wait for a person's answer."""
    return version() >= (3, 1)


def infers_a_fields_type() -> bool:
    """Whether the trigger form shows a param with no type by the type of its default."""
    return is_airflow_3()


def triggers_can_end_tasks() -> bool:
    return version() >= (2, 10)


def tasks_can_start_in_triggerer() -> bool:
    """3.1 and 3.2 ignore it. Such a trigger has no queue, so no triggerer with one would run it."""
    from airflow.configuration import conf

    has_queues = conf.getboolean("triggerer", "queues_enabled", fallback=False)
    return triggers_can_end_tasks() and not has_queues


def defers_by_default() -> bool:
    from airflow.configuration import conf

    return conf.getboolean("operators", "default_deferrable", fallback=False)


def dag_schedule_kwargs(schedule: Any) -> dict[str, Any]:
    return {"schedule": schedule}


@cache
def operator_arguments() -> dict[str, str]:
    """What every operator takes, each with its declared type as text."""
    parameters = inspect.signature(find("BaseOperator").__init__).parameters
    return {
        name: str(parameter.annotation)
        for name, parameter in parameters.items()
        if name not in ("self", "kwargs")
    }


def retry_delay(task: Any, context: Context) -> timedelta:
    """How long the scheduler will wait after this try, with its backoff and its jitter."""
    factor = task.retry_exponential_backoff
    # Before 3.2 it is a flag. Later ones store True as 2.
    factor = 2 if factor is True else factor
    if not factor or factor == 1:
        return task.retry_delay
    from airflow.configuration import conf

    run, number = context["dag_run"], context["ti"].try_number
    longest = conf.getint("core", "max_task_retry_delay", fallback=24 * 3600)
    least = max(math.ceil(task.retry_delay.total_seconds() * factor ** min(number - 1, 64)), 1)
    seed = f"{task.dag_id}#{task.task_id}#{run.logical_date}#{number}".encode()
    jitter = int(hashlib.sha1(seed, usedforsecurity=False).hexdigest(), 16) % least
    delay = timedelta(seconds=min(least + jitter, longest))
    return min(delay, task.max_retry_delay or delay)


def current_task_group(dag: DAG) -> TaskGroup:
    groups = find("_TaskGroupContext")
    return groups.get_current(dag) if is_airflow_3() else groups.get_current_task_group(dag)


def is_mapped(group: Any) -> bool:
    """Whether a task group is expanded at run time, or lies within one that is."""
    return bool(group) and (
        hasattr(group, "iter_mapped_dependencies") or is_mapped(group.parent_group)
    )


def task_being_parsed() -> str | None:
    """The task that this parse is for, if it is a worker's. Asking Airflow would import it."""
    return os.environ.get("_AIRFLOW_PARSING_CONTEXT_TASK_ID")


#: What Airflow must store of a task to know that it may be rescheduled.
RESCHEDULING_FIELDS = frozenset({"reschedule", "_is_sensor"})


def allow_rescheduling(task: Any) -> None:
    """Without this, Airflow ignores the reschedule date of a task that is not a sensor."""
    task.reschedule = True
    if is_airflow_3():
        task._is_sensor = True
    else:
        task.deps = find("BaseSensorOperator").deps


def may_be_rescheduled(task: BaseOperator) -> bool:
    return bool(getattr(task, "reschedule", False))


def cadence(timetable: Any) -> list[tuple[str, str]] | timedelta | None:
    """A timetable's crons with their zones, or its fixed step. None if it shows neither."""

    def field(name: str) -> Any:
        return getattr(timetable, name, None) or getattr(timetable, f"_{name}", None)

    if inner := field("timetables") or (field("timetable") and [field("timetable")]):
        cadences = [cadence(part) for part in inner]
        crons = [cron for found in cadences if isinstance(found, list) for cron in found]
        return crons or cadences[0]
    if isinstance(field("expression"), str):
        zone = getattr(field("timezone"), "name", field("timezone"))
        # A fixed offset has a name like +02:00, which no time zone database knows.
        return (
            [(field("expression"), zone)] if isinstance(zone, str) and zone[0].isalpha() else None
        )
    return field("crons") or (field("delta") if isinstance(field("delta"), timedelta) else None)


def does_work(task: Any) -> bool:
    """False for a sensor and for an empty operator, also if it is mapped."""
    kind = getattr(task, "operator_class", type(task))
    is_sensor = isinstance(kind, type) and issubclass(kind, find("BaseSensorOperator"))
    return not (is_sensor or task.inherits_from_empty_operator)

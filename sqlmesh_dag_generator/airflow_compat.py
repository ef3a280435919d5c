"""The one place that knows how Airflow's versions differ. It imports Airflow only when asked."""

from __future__ import annotations

import hashlib
import importlib
import inspect
import math
import os
import re
from collections.abc import Callable, Collection, Sequence
from datetime import datetime, timedelta
from functools import cache, reduce
from importlib import metadata
from operator import or_
from typing import TYPE_CHECKING, Any

_STANDARD = "airflow.providers.standard"
FEW_TASKS = 20
#: The states of a task that will not go on unless someone clears it.
ENDED = frozenset({"success", "failed", "skipped", "upstream_failed", "removed"})

#: Each name's homes, newest first, with the version that each begins in.
_HOMES: dict[str, list[tuple[tuple[int, int], str]]] = {
    "AirflowFailException": [((3, 2), "airflow.sdk.exceptions"), ((2, 0), "airflow.exceptions")],
    "AirflowNotFoundException": [
        ((3, 2), "airflow.sdk.exceptions"),
        ((2, 0), "airflow.exceptions"),
    ],
    "AirflowRescheduleException": [
        ((3, 2), "airflow.sdk.exceptions"),
        ((2, 0), "airflow.exceptions"),
    ],
    "AirflowSkipException": [((3, 2), "airflow.sdk.exceptions"), ((2, 0), "airflow.exceptions")],
    "DagRunAlreadyExists": [((2, 0), "airflow.exceptions")],
    "DownstreamTasksSkipped": [((3, 2), "airflow.sdk.exceptions"), ((3, 0), "airflow.exceptions")],
    "BaseHook": [((3, 1), "airflow.sdk"), ((2, 0), "airflow.hooks.base")],
    "BaseOperator": [((3, 0), "airflow.sdk"), ((2, 0), "airflow.models.baseoperator")],
    "BaseSensorOperator": [((3, 0), "airflow.sdk"), ((2, 0), "airflow.sensors.base")],
    "BashOperator": [((3, 0), f"{_STANDARD}.operators.bash"), ((2, 0), "airflow.operators.bash")],
    "Context": [((3, 0), "airflow.sdk"), ((2, 0), "airflow.utils.context")],
    "DAG": [((3, 0), "airflow.sdk"), ((2, 0), "airflow.models.dag")],
    "Dataset": [((3, 0), "airflow.sdk:Asset"), ((2, 4), "airflow.datasets")],
    "EmptyOperator": [
        ((3, 0), f"{_STANDARD}.operators.empty"),
        ((2, 0), "airflow.operators.empty"),
    ],
    "ExternalTaskSensor": [
        ((3, 0), f"{_STANDARD}.sensors.external_task"),
        ((2, 0), "airflow.sensors.external_task"),
    ],
    "KubernetesHook": [((2, 0), "airflow.providers.cncf.kubernetes.hooks.kubernetes")],
    "Param": [((3, 0), "airflow.sdk"), ((2, 0), "airflow.models.param")],
    "PythonOperator": [
        ((3, 0), f"{_STANDARD}.operators.python"),
        ((2, 0), "airflow.operators.python"),
    ],
    "StartTriggerArgs": [((2, 10), "airflow.triggers.base")],
    "TaskSuccessEvent": [((2, 10), "airflow.triggers.base")],
    "Stats": [((3, 2), "airflow.sdk.observability.stats"), ((2, 0), "airflow.stats")],
    "TaskGroup": [((3, 0), "airflow.sdk"), ((2, 0), "airflow.utils.task_group")],
    "TriggerDagRunOperator": [
        ((3, 0), f"{_STANDARD}.operators.trigger_dagrun"),
        ((2, 0), "airflow.operators.trigger_dagrun"),
    ],
    "Variable": [((3, 0), "airflow.sdk"), ((2, 0), "airflow.models.variable")],
    "get_listener_manager": [
        ((3, 2), "airflow.sdk.listener"),
        ((2, 3), "airflow.listeners.listener"),
    ],
    "get_parsing_context": [((3, 0), "airflow.sdk"), ((2, 4), "airflow.utils.dag_parsing_context")],
    "mask_secret": [
        ((3, 1), "airflow.sdk.log"),
        ((3, 0), "airflow.sdk.execution_time.secrets_masker"),
        ((2, 0), "airflow.utils.log.secrets_masker"),
    ],
    "redact": [
        ((3, 1), "airflow.sdk._shared.secrets_masker"),
        ((3, 0), "airflow.sdk.execution_time.secrets_masker"),
        ((2, 0), "airflow.utils.log.secrets_masker"),
    ],
    "_TaskGroupContext": [
        ((3, 0), "airflow.sdk.definitions._internal.contextmanager:TaskGroupContext"),
        ((2, 0), "airflow.utils.task_group:TaskGroupContext"),
    ],
}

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


@cache
def _version() -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", metadata.version("apache-airflow"))[:2]))


@cache
def _find(name: str) -> Any:
    home = next(home for since, home in _HOMES[name] if _version() >= since)
    module, _, renamed = home.partition(":")
    return getattr(importlib.import_module(module), renamed or name)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _find(name)


def is_airflow_3() -> bool:
    return _version() >= (3, 0)


def supports_datasets() -> bool:
    return _version() >= (2, 4)


def supports_display_names() -> bool:
    return _version() >= (2, 9)


def has_plugin_tabs() -> bool:
    return _version() >= (3, 1)


def infers_a_fields_type() -> bool:
    """Whether the trigger form shows a param with no type by the type of its default."""
    return is_airflow_3()


def triggers_can_end_tasks() -> bool:
    """Tasks can start in the triggerer too, although 3.1 and 3.2 ignore that setting."""
    return _version() >= (2, 10)


def defers_by_default() -> bool:
    from airflow.configuration import conf

    return conf.getboolean("operators", "default_deferrable", fallback=False)


def make_dataset(uri: str) -> Dataset:
    """A Dataset on Airflow 2, an Asset on 3."""
    return _find("Dataset")(uri)


def dag_schedule_kwargs(schedule: Any) -> dict[str, Any]:
    return {"schedule": schedule}


def any_of(uris: Sequence[str]) -> Any:
    """A schedule that starts on an event for any of the assets; before 2.9, for all of them."""
    assets = [make_dataset(uri) for uri in uris]
    return reduce(or_, assets) if len(assets) > 1 and _version() >= (2, 9) else assets


@cache
def operator_arguments() -> dict[str, str]:
    """What every operator takes, each with its declared type as text."""
    parameters = inspect.signature(_find("BaseOperator").__init__).parameters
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


def describe_event(context: Context, asset: Dataset, extra: dict[str, Any]) -> None:
    if _version() >= (2, 10):
        context["outlet_events"][asset].extra = extra


def events_emitted(uri: str, dag_id: str, run_id: str, task_id: str) -> int:
    """Counts the events that one task has emitted for an asset in one run, over all its tries."""
    source = {"source_dag_id": dag_id, "source_run_id": run_id, "source_task_id": task_id}
    if is_airflow_3():
        from airflow.sdk.execution_time.context import InletEventsAccessors

        asset = make_dataset(uri)
        events = InletEventsAccessors([asset])[asset]
    else:
        from airflow.utils.session import create_session

        table = importlib.import_module("airflow.models.dataset").DatasetEvent
        with create_session() as session:
            return sum(event.uri == uri for event in session.query(table).filter_by(**source))
    return sum(
        all(getattr(event, key) == value for key, value in source.items()) for event in events
    )


def run_exists(dag_id: str, run_id: str) -> bool:
    if is_airflow_3():
        from airflow.sdk.execution_time.task_runner import RuntimeTaskInstance

        return bool(RuntimeTaskInstance.get_dr_count(dag_id, run_ids=[run_id]))
    return bool(importlib.import_module("airflow.models").DagRun.find(dag_id=dag_id, run_id=run_id))


def current_task_group(dag: DAG) -> TaskGroup:
    groups = _find("_TaskGroupContext")
    return groups.get_current(dag) if is_airflow_3() else groups.get_current_task_group(dag)


def is_mapped(group: Any) -> bool:
    """Whether a task group is expanded at run time, or lies within one that is."""
    return bool(group) and (
        hasattr(group, "iter_mapped_dependencies") or is_mapped(group.parent_group)
    )


def is_task_test(context: Context) -> bool:
    """Whether `airflow tasks test` is running the task, apart from any run."""
    return bool(context.get("test_mode") or os.environ.get("AIRFLOW_TEST_MODE"))


def task_being_parsed() -> str | None:
    """The task that this parse is for, if it is a worker's. Asking Airflow would import it."""
    return os.environ.get("_AIRFLOW_PARSING_CONTEXT_TASK_ID")


def _run_type(context: Context) -> str:
    run_type = context["dag_run"].run_type
    return getattr(run_type, "value", run_type)


def is_backfill(context: Context) -> bool:
    return _run_type(context) == "backfill"


#: What Airflow must store of a task to know that it may be rescheduled.
RESCHEDULING_FIELDS = frozenset({"reschedule", "_is_sensor"})


def allow_rescheduling(task: Any) -> None:
    """Without this, Airflow ignores the reschedule date of a task that is not a sensor."""
    task.reschedule = True
    if is_airflow_3():
        task._is_sensor = True
    else:
        task.deps = _find("BaseSensorOperator").deps


def may_be_rescheduled(task: BaseOperator) -> bool:
    return bool(getattr(task, "reschedule", False))


def first_rescheduled_at(context: Context) -> datetime | None:
    """When this try first ran, if it has been rescheduled since."""
    instance = context["ti"]
    if is_airflow_3():
        return instance.get_first_reschedule_date(context)
    from airflow.models import TaskReschedule
    from airflow.utils.session import create_session

    table: Any = TaskReschedule
    keys = ("dag_id", "run_id", "task_id", "map_index", "try_number")
    with create_session() as session:
        query = session.query(table.start_date).filter_by(**{k: getattr(instance, k) for k in keys})
        return query.order_by(table.id).limit(1).scalar()


def can_push_xcom(context: Context) -> bool:
    """Under `airflow dags test`, Airflow 3 fails a task whose id is not ASCII if it pushes any."""
    return not is_airflow_3() or context["ti"].task_id.isascii() or not runs_alone(context)


def runs_alone(context: Context) -> bool:
    """As under `airflow dags test`, where no other task can go on while this one is deferred."""
    if not is_airflow_3():
        return getattr(context["ti"], "job_id", None) is None
    from airflow.sdk.execution_time import task_runner

    return "InProcess" in type(task_runner.SUPERVISOR_COMMS).__name__


def run_times(context: Context) -> tuple[datetime | None, datetime]:
    """A scheduled or backfilled run's data interval. Any other run has only an end."""
    run: Any = context["dag_run"]
    start, end = run.data_interval_start, run.data_interval_end
    if _run_type(context) in ("scheduled", "backfill") and end:
        return start, end
    moment = run.logical_date or run.run_after
    # Airflow makes up a manual run's data interval: from the tick before its logical date or, on
    # 3's command line, from the clock. Only one that holds the logical date was asked for.
    return None, end if end and start <= moment < end else moment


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


def task_states(context: Context, task_ids: Collection[str]) -> dict[str, set[str | None]]:
    """The states of these tasks in this run. A mapped task can have several."""
    run = context["dag_run"]
    return states_in(run.dag_id, run.run_id, task_ids, context["dag"].task_dict)


def states_in(
    dag_id: str, run_id: str, task_ids: Collection[str], all_ids: Collection[str] = ()
) -> dict[str, set[str | None]]:
    """Also for a trigger. For more than a few tasks, it needs all the DAG's ids."""
    # The ids travel in a URL, so a long list is better left out.
    few = sorted(task_ids) if len(task_ids) <= FEW_TASKS else None
    if is_airflow_3():
        from airflow.sdk.execution_time.task_runner import RuntimeTaskInstance

        answer = RuntimeTaskInstance.get_task_states(dag_id, task_ids=few, run_ids=[run_id])
        found = [
            (key if key in (all_ids or task_ids) else key.rpartition("_")[0], state)
            for key, state in answer.get(run_id, {}).items()
        ]
    else:
        from airflow.models import TaskInstance
        from airflow.utils.session import create_session

        table: Any = TaskInstance
        with create_session() as session:
            query = session.query(table.task_id, table.state)
            query = query.filter(table.dag_id == dag_id, table.run_id == run_id)
            found = (query.filter(table.task_id.in_(few)) if few else query).all()
    states: dict[str, set[str | None]] = {}
    for task_id, state in found:
        if task_id in task_ids:
            states.setdefault(task_id, set()).add(getattr(state, "value", state))
    return states


def xcom_in(dag_id: str, run_id: str, task_id: str, key: str) -> Any:
    """For a trigger, which has no task to pull with."""
    return _xcom().get_one(dag_id=dag_id, run_id=run_id, task_id=task_id, key=key)


def set_xcom_in(dag_id: str, run_id: str, task_id: str, key: str, value: Any) -> None:
    """For another task, or for a trigger, whose event's XCom Airflow 3 would store as text."""
    _xcom().set(key=key, value=value, dag_id=dag_id, run_id=run_id, task_id=task_id)


def set_xcom_in_database(context: Context, key: str, value: Any) -> None:
    """Past a custom backend, which the API server may not reach. For Airflow 3."""
    owner = {k: getattr(context["ti"], k) for k in ("dag_id", "run_id", "task_id", "map_index")}
    importlib.import_module("airflow.sdk.bases.xcom").BaseXCom.set(key=key, value=value, **owner)


def _xcom() -> Any:
    module = "airflow.sdk.execution_time.xcom" if is_airflow_3() else "airflow.models.xcom"
    return importlib.import_module(module).XCom


async def off_the_loop(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls what blocks. Airflow 3's requests must find their way back to the trigger's loop."""
    if is_airflow_3():
        return await importlib.import_module("asgiref.sync").sync_to_async(function)(*arguments)
    return await importlib.import_module("asyncio").to_thread(function, *arguments)


def skip_tasks(context: Context, task_ids: Collection[str]) -> None:
    """Marks tasks of this run as skipped. On Airflow 3 that ends the calling task, in success."""
    if is_airflow_3():
        raise _find("DownstreamTasksSkipped")(tasks=sorted(task_ids))
    from airflow.utils.session import create_session

    run: Any = context["dag_run"]
    with create_session() as session:
        for instance in run.get_task_instances(session=session):
            if instance.task_id in task_ids and instance.state is None:
                instance.set_state("skipped", session=session)

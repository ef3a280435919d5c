"""What a task can learn of runs and of other tasks, and do to them."""

from __future__ import annotations

import importlib
import logging
import os
from collections.abc import Callable, Collection, Sequence
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sqlmesh_dag_generator.airflow_compat.names import is_airflow_3, version

if TYPE_CHECKING:
    from airflow.sdk import Context

FEW_TASKS = 20
#: The states of a task that will not go on unless someone clears it.
ENDED = frozenset({"success", "failed", "skipped", "upstream_failed", "removed"})


def run_type_of(run: Any) -> str:
    return getattr(run.run_type, "value", run.run_type)


def send(request: Any) -> Any:
    """Asks Airflow 3's API server."""
    return importlib.import_module("airflow.sdk.execution_time.task_runner").SUPERVISOR_COMMS.send(
        request
    )


def run_exists(dag_id: str, run_id: str) -> bool:
    if is_airflow_3():
        from airflow.sdk.execution_time.task_runner import RuntimeTaskInstance

        return bool(RuntimeTaskInstance.get_dr_count(dag_id, run_ids=[run_id]))
    return bool(importlib.import_module("airflow.models").DagRun.find(dag_id=dag_id, run_id=run_id))


def is_task_test(context: Context) -> bool:
    """Whether `airflow tasks test` is running the task, apart from any run."""
    return bool(context.get("test_mode") or os.environ.get("AIRFLOW_TEST_MODE"))


def is_backfill(context: Context) -> bool:
    return run_type_of(context["dag_run"]) == "backfill"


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
    if run_type_of(run) in ("scheduled", "backfill"):
        # A partitioned timetable gives its runs no interval.
        return (start, end) if end else (run.run_after, run.run_after)
    moment = run.logical_date or run.run_after
    # Airflow makes up a manual run's data interval: from the tick before its logical date or, on
    # 3's command line, from the clock. Only one that holds the logical date was asked for.
    return None, end if end and start <= moment < end else moment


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


def has_xcom_in_database(context: Context, key: str) -> bool:
    """Whether this task has set the key in this run or an earlier one. For Airflow 3."""
    owner = {k: getattr(context["ti"], k) for k in ("dag_id", "run_id", "task_id", "map_index")}
    xcom = importlib.import_module("airflow.sdk.bases.xcom").BaseXCom
    return xcom.get_one(key=key, include_prior_dates=True, **owner) is not None


def _xcom() -> Any:
    module = "airflow.sdk.execution_time.xcom" if is_airflow_3() else "airflow.models.xcom"
    return importlib.import_module(module).XCom


async def off_the_loop(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls what blocks. Airflow 3's requests must find their way back to the trigger's loop."""
    if is_airflow_3():
        return await importlib.import_module("asgiref.sync").sync_to_async(function)(*arguments)
    return await importlib.import_module("asyncio").to_thread(function, *arguments)


def skip_tasks(context: Context, task_ids: Collection[str]) -> None:
    """Marks tasks of this run as skipped, if they have not begun."""
    if is_airflow_3():
        from airflow.sdk.execution_time.comms import SkipDownstreamTasks

        send(SkipDownstreamTasks(tasks=sorted(task_ids)))
        return
    from airflow.utils.session import create_session

    run: Any = context["dag_run"]
    with create_session() as session:
        for instance in run.get_task_instances(session=session):
            if instance.task_id in task_ids and instance.state is None:
                instance.set_state("skipped", session=session)


def skip_children(context: Context, task_ids: Collection[str]) -> None:
    """As a ShortCircuitOperator does. On Airflow 3, only its XCom reaches a mapped task."""
    if is_airflow_3():
        set_xcom_in_database(context, "skipmixin_key", {"skipped": sorted(task_ids)})
    skip_tasks(context, task_ids)


def was_cleared(context: Context) -> bool:
    """Whether the run was cleared after it had ended. Airflow counts that since 2.8."""
    return bool(getattr(context["dag_run"], "clear_number", 0))


def bundle_version(context: Context, path: str) -> str | None:
    """The version of the run's DAG bundle, if it has versions and holds this path."""
    bundle = getattr(context["ti"], "bundle_instance", None)
    holds_it = bundle and Path(path).resolve().is_relative_to(Path(bundle.path).resolve())
    return bundle.version if bundle and holds_it else None


def knows_triggering_user() -> bool:
    return version() != (3, 0)


def triggering_user(context: Context, mentioning: str | None) -> str | None:
    """Airflow 2 has that only in its audit log, where a value of the run's conf must find it."""
    run: Any = context["dag_run"]
    if is_airflow_3() or not mentioning:
        return getattr(run, "triggering_user_name", None)
    from airflow.utils.session import create_session

    table = importlib.import_module("airflow.models.log").Log
    with create_session() as session:
        query = session.query(table.owner).filter(
            table.dag_id == run.dag_id,
            table.event.like("%trigger") | table.event.like("%post_dag_run"),
            table.extra.contains(mentioning, autoescape=True),
            table.dttm <= (run.queued_at or run.start_date),
        )
        return query.order_by(table.dttm.desc()).limit(1).scalar()


def set_failure_callbacks(task: Any, callbacks: Sequence[Callable[[Context], Any]]) -> None:
    """For the try that is running."""

    def call_each(context: Context) -> None:
        for callback in callbacks:
            try:
                callback(context)
            except Exception:
                logging.getLogger(__name__).exception("on_failure_callback failed.")

    # Airflow takes a list only since 2.6.
    task.on_failure_callback = [*callbacks] if version() >= (2, 6) else call_each

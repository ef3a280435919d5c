"""Runs a DAG as the scheduler would, one task at a time and in this process.

`dag.test()` can only make a fresh manual run. These tests also need scheduled and backfilled
runs, and tasks that are cleared.
"""

import itertools
import logging
import subprocess
import sys
import uuid
from datetime import datetime, timezone

import pendulum

from sqlmesh_dag_generator.airflow_compat import is_airflow_3
from tests.support.projects import moment

_numbers = itertools.count()


def _time(when):
    return pendulum.instance(moment(when))


class Airflow:
    def __init__(self):
        import airflow

        command = "init" if airflow.__version__.startswith("2.4") else "migrate"
        subprocess.run(
            [sys.executable, "-m", "airflow", "db", command], check=True, capture_output=True
        )
        if is_airflow_3():
            from airflow.dag_processing.bundles.manager import DagBundlesManager

            DagBundlesManager().sync_bundles_to_db()

    def register(self, dag):
        """Stores the DAG as the DAG processor does, and returns it as the scheduler sees it."""
        from airflow.models.serialized_dag import SerializedDagModel

        if not is_airflow_3():
            dag.sync_to_db()
            SerializedDagModel.write_dag(dag)
            return dag
        from airflow.serialization.definitions.dag import SerializedDAG
        from airflow.serialization.serialized_objects import DagSerialization, LazyDeserializedDAG

        dag.relative_fileloc = "tests.py"
        stored = LazyDeserializedDAG.from_dag(dag)
        SerializedDAG.bulk_write_to_db("dags-folder", None, [stored])
        SerializedDagModel.write_dag(stored, bundle_name="dags-folder")
        self.activate_assets()
        return DagSerialization.from_dict(stored.data)

    def activate_assets(self):
        from airflow.models.asset import AssetActive, AssetModel
        from airflow.utils.session import create_session

        with create_session() as session:
            for asset in session.query(AssetModel).all():
                if not asset.active:
                    session.add(AssetActive.for_asset(asset))

    def tick(self, dag, at, run_type="scheduled"):
        """The run that the DAG's own timetable makes at this tick."""
        stored = self.register(dag)
        interval = stored.timetable.infer_manual_data_interval(run_after=_time(at))
        assert interval.end == _time(at), f"the DAG does not tick at {at}"
        return self._run(dag, stored, run_type, interval.start, interval, _time(at), None)

    def trigger(self, dag, conf=None, run_type="manual", as_of=None):
        """A run with no tick, asked for now. On Airflow 3 only `as_of` gives it a logical date."""
        stored, now = self.register(dag), _time(datetime.now(timezone.utc))
        if as_of:
            # As `airflow dags trigger` does it.
            moment = now if is_airflow_3() else _time(as_of)
            interval = stored.timetable.infer_manual_data_interval(run_after=moment)
            return self._run(dag, stored, run_type, _time(as_of), interval, now, conf)
        if is_airflow_3():
            return self._run(dag, stored, run_type, None, None, now, conf)
        interval = dag.timetable.infer_manual_data_interval(run_after=now)
        return self._run(
            dag, stored, run_type.replace("asset", "dataset"), now, interval, now, conf
        )

    def on_events(self, dag, *producers):
        """The run that the asset events of these runs start."""
        stored, now = self.register(dag), _time(datetime.now(timezone.utc))
        if is_airflow_3():
            return self._run(dag, stored, "asset_triggered", None, None, now, None, producers)
        return self._run(dag, stored, "dataset_triggered", now, (now, now), now, None, producers)

    def _run(self, dag, stored, run_type, logical_date, interval, run_after, conf, producers=()):
        from airflow.models import DagRun
        from airflow.utils.session import create_session
        from airflow.utils.state import DagRunState
        from airflow.utils.types import DagRunType

        date_field = "logical_date" if is_airflow_3() else "execution_date"
        options = {
            "run_id": f"{run_type}__{uuid.uuid4().hex}",
            "run_type": DagRunType(run_type),
            "data_interval": interval,
            "conf": conf,
            "state": DagRunState.RUNNING,
            "start_date": pendulum.now("UTC"),
            date_field: logical_date,
        }
        if is_airflow_3():
            from airflow.utils.types import DagRunTriggeredByType

            options.update(run_after=run_after, triggered_by=DagRunTriggeredByType.TEST)
        with create_session() as session:
            # Tests share DAG ids and dates, and Airflow allows one run for each pair.
            if logical_date:
                same = {"dag_id": dag.dag_id, date_field: logical_date}
                session.query(DagRun).filter_by(**same).delete()
        stored.create_dagrun(**options)
        run = Run(dag, stored, options["run_id"])
        with create_session() as session:
            consumed = "consumed_asset_events" if is_airflow_3() else "consumed_dataset_events"
            for producer in producers:
                row = run._row(session)
                getattr(row, consumed).extend(producer._events(session))
        return run.finish()

    def runs_of(self, dag_id):
        from airflow.models import DagRun

        return DagRun.find(dag_id=dag_id)


class Run:
    def __init__(self, dag, stored, run_id):
        self.dag, self._stored, self.run_id = dag, stored, run_id
        #: The exception of each task's last try, and all that our loggers said during it.
        self.errors, self.logs = {}, {}
        #: The tasks that took a worker, in order.
        self.executed = []

    def _row(self, session):
        from airflow.models import DagRun

        run = session.query(DagRun).filter_by(dag_id=self.dag.dag_id, run_id=self.run_id).one()
        run.dag = self._stored
        return run

    def finish(self):
        """Runs tasks until none can run. A sensor is left waiting, as is a late retry."""
        from airflow.utils.session import create_session

        poked, seen_by_loaders = set(), None
        for _ in range(10_000):
            with create_session() as session:
                run = self._row(session)
                before = {ti.task_id: ti.state for ti in run.get_task_instances(session=session)}
                ready, _ = run.update_state(session=session, execute_callbacks=False)
                ready = [
                    ti
                    for ti in ready
                    if not (ti.state == "up_for_reschedule" and ti.task_id in poked)
                ]
                run.schedule_tis(ready, session=session)
                session.commit()
                session.expire_all()
                instances = sorted(
                    run.get_task_instances(session=session), key=lambda ti: ti.task_id
                )
                self.states = {
                    ti.task_id: ti.state and str(getattr(ti.state, "value", ti.state))
                    for ti in instances
                }
                self.tries = {ti.task_id: ti.try_number for ti in instances}
                self.state = getattr(run.state, "value", run.state)
            scheduled = [task_id for task_id, state in self.states.items() if state == "scheduled"]
            # A task whose id says that it is slow ends only when no other can go on.
            quick = [task_id for task_id in scheduled if not task_id.startswith("slow_")]
            for task_id in quick or (scheduled if before == self.states else ()):
                self._execute(task_id)
                poked.add(task_id)
            # The loader looks again whenever something else has happened.
            waiting = {
                task_id
                for task_id, state in self.states.items()
                if task_id.endswith("sqlmesh_load") and state == "up_for_reschedule"
            }
            if waiting and not scheduled and self.states != seen_by_loaders:
                seen_by_loaders, poked = self.states, poked - waiting
                _end_pauses(waiting)
                continue
            waits_to_retry = any(
                state == "up_for_retry" and self.dag.get_task(task_id).retry_delay.seconds < 600
                for task_id, state in self.states.items()
            )
            if self.state != "running" or not (
                scheduled or waits_to_retry or before != self.states
            ):
                return self
        raise AssertionError(f"the run does not end: {self.states}")

    def _execute(self, task_id):
        from airflow.utils.session import create_session

        task = self.dag.get_task(task_id)
        with create_session() as session:
            instance = self._row(session).get_task_instance(task_id, session=session)
        lines = self.logs[task_id] = []
        handler = logging.Handler()
        handler.emit = lambda record: lines.append(record.getMessage())
        loggers = [logging.getLogger(name) for name in ("sqlmesh_dag_generator", "sqlmesh")]
        for logger in loggers:
            logger.addHandler(handler)
        loggers[0].setLevel(logging.INFO)
        self.executed.append(task_id)
        try:
            self.errors[task_id] = _run_task(instance, task, self._stored)
            # It opens a group for Airflow's own lines, which are not among these.
            lines[:] = [line for line in lines if line != "::group::Airflow's traceback"]
        finally:
            for logger in loggers:
                logger.removeHandler(handler)

    def clear(self, *task_ids):
        """As the UI's Clear does, for these tasks or for all."""
        from airflow.models.taskinstance import clear_task_instances
        from airflow.utils.session import create_session
        from airflow.utils.state import DagRunState

        with create_session() as session:
            run = self._row(session)
            chosen = [
                ti
                for ti in run.get_task_instances(session=session)
                if not task_ids or ti.task_id in task_ids
            ]
            clear_task_instances(chosen, session, **({} if is_airflow_3() else {"dag": self.dag}))
            run.state = DagRunState.RUNNING
        return self.finish()

    def answer(self, option, user="ann"):
        """As the API server takes a person's answer to the run's approval."""
        from airflow.models.trigger import handle_event_submit
        from airflow.triggers.base import TriggerEvent
        from airflow.utils.session import create_session

        with create_session() as session:
            instance, request = self._request(session)
            request.responded_by, request.responded_at = {"id": user, "name": user}, pendulum.now()
            request.chosen_options, request.params_input = [option], {}
            event = TriggerEvent(request.as_resume_event_payload())
            handle_event_submit(event, task_instance=instance, session=session)
        return self.finish()

    def shown_to_approver(self):
        from airflow.utils.session import create_session

        with create_session() as session:
            return self._request(session)[1].body

    def _request(self, session):
        from airflow.models.hitl import HITLDetail

        instance = self._row(session).get_task_instance(self.id("approve"), session=session)
        return instance, session.get(HITLDetail, instance.id)

    def xcom(self, task_id, key="return_value"):
        from airflow.models import xcom
        from airflow.utils.session import create_session

        table = xcom.XComModel if is_airflow_3() else xcom.XCom
        with create_session() as session:
            row = (
                session.query(table)
                .filter_by(run_id=self.run_id, task_id=self.id(task_id), key=key)
                .first()
            )
            return row and (table.deserialize_value(row) if is_airflow_3() else row.value)

    def asset_events(self):
        """The extra of each event that the run emitted, by URI."""
        from airflow.utils.session import create_session

        with create_session() as session:
            return {event.uri: event.extra for event in self._events(session)}

    def partitions(self):
        """The keys of the events that the run emitted, by URI."""
        from airflow.utils.session import create_session

        found = {}
        with create_session() as session:
            for event in sorted(self._events(session), key=lambda e: e.partition_key or ""):
                found.setdefault(event.uri, []).append(event.partition_key)
        return found

    def _events(self, session):
        if is_airflow_3():
            from airflow.models.asset import AssetEvent as Event
        else:
            from airflow.models.dataset import DatasetEvent as Event
        return session.query(Event).filter_by(source_run_id=self.run_id).all()

    def id(self, ending):
        """The one task whose id is, or ends with, these words."""
        endings = f"_{ending}", f"_{ending.upper()}"
        [task_id] = (
            [ending]
            if ending in self.states
            else [t for t in self.states if t.endswith(endings) and "trigger" not in t]
        )
        return task_id

    def state_of(self, ending):
        return self.states[self.id(ending)]

    def outcome(self, ending):
        """A task's reason for skipping, or its status, or its state if it returned nothing."""
        result = self.xcom(ending)
        return result.get("reason", result["status"]) if result else self.state_of(ending)

    def error(self, ending):
        return str(self.errors[self.id(ending)])

    def log(self, ending):
        return "\n".join(self.logs[self.id(ending)])

    def succeeded(self):
        assert self.state == "success", str(
            {k: e for k, e in self.errors.items() if e} or self.states
        )
        return self


def _end_pauses(task_ids):
    from airflow.models import TaskInstance
    from airflow.models.taskreschedule import TaskReschedule
    from airflow.utils.session import create_session

    with create_session() as session:
        pauses = session.query(TaskReschedule).join(TaskInstance)
        for pause in pauses.filter(TaskInstance.task_id.in_(task_ids)):
            pause.reschedule_date = pause.start_date


def _run_task(instance, task, stored):
    """Returns the exception that the task ended with, if any."""
    if is_airflow_3():
        from airflow.sdk.definitions.dag import _run_task

        instance.task = stored.get_task(task.task_id)
        result = _run_task(ti=instance, task=task)
        assert result, "Airflow's task runner itself failed"
        return result.error
    instance.refresh_from_task(task)
    try:
        instance.run(ignore_all_deps=True)
    except BaseException as error:
        return error
    return None

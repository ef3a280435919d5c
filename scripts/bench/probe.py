"""probe.py RESULT DAG_FILE [TASK_ID]: what a parse, and then a task, add to Airflow."""

import importlib
import json
import resource
import runpy
import sys
import time
from contextlib import contextmanager, nullcontext
from pathlib import Path

from airflow import __version__
from airflow.models import DagRun
from airflow.models.serialized_dag import SerializedDagModel
from airflow.utils.session import create_session
from airflow.utils.state import DagRunState
from airflow.utils.types import DagRunType

ON_2 = __version__.startswith("2.")
cost = {"cpu": 0.0, "wall": 0.0}


@contextmanager
def counted():
    def cpu():
        used = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
        return sum(part.ru_utime + part.ru_stime for part in used)

    began, before = time.perf_counter(), cpu()
    yield
    cost["cpu"] += cpu() - before
    cost["wall"] += time.perf_counter() - began


def first_try_on_2(dag, task_id):
    day = (dag.start_date, dag.start_date.add(days=1))
    [run] = DagRun.find(dag.dag_id) or [
        dag.create_dagrun("running", day[0], run_type=DagRunType.SCHEDULED, data_interval=day)
    ]
    with create_session() as session:
        instance = run.get_task_instance(task_id, session=session)
        instance.state, instance.try_number = "running", 1
    instance.refresh_from_task(dag.get_task(task_id))
    with counted():
        instance._run_raw_task()
    return instance.state


def first_try_on_3(dag, task_id):
    """With Airflow's API in this process. A task that does nothing has started it."""
    from airflow.dag_processing.bundles.manager import DagBundlesManager
    from airflow.providers.standard.operators.python import PythonOperator
    from airflow.sdk.definitions.dag import _run_task
    from airflow.serialization.definitions.dag import SerializedDAG
    from airflow.serialization.serialized_objects import DagSerialization, LazyDeserializedDAG
    from airflow.utils.types import DagRunTriggeredByType

    PythonOperator(task_id="nothing", python_callable=lambda: None, dag=dag)
    dag.relative_fileloc = "bench.py"
    lazy, when = LazyDeserializedDAG.from_dag(dag), dag.start_date
    DagBundlesManager().sync_bundles_to_db()
    SerializedDAG.bulk_write_to_db("dags-folder", None, [lazy])
    SerializedDagModel.write_dag(lazy, bundle_name="dags-folder")
    stored = DagSerialization.from_dict(lazy.data)
    with create_session() as session:
        session.query(DagRun).delete()
    run = stored.create_dagrun(
        run_id="scheduled__bench",
        run_type=DagRunType.SCHEDULED,
        triggered_by=DagRunTriggeredByType.TEST,
        state=DagRunState.RUNNING,
        data_interval=(when, when),
        **dict.fromkeys(["logical_date", "run_after", "start_date"], when),
    )
    for name, clock in (("nothing", nullcontext), (task_id, counted)):
        instance = run.get_task_instance(name)
        instance.task, instance.try_number = stored.get_task(name), 1
        with clock():
            _run_task(ti=instance, task=dag.get_task(name))
    return instance.state


def parsing_for(task_id):
    home = "utils" if ON_2 else "sdk.definitions._internal"
    module = importlib.import_module(f"airflow.{home}.dag_parsing_context")
    return module._airflow_parsing_context_manager("bench", task_id)


def main(result, dag_file, task_id=None):
    # A process that parses a DAG file or runs a task has these already.
    for module in (
        "cli.commands.task_command",
        "operators.empty" if ON_2 else "sdk.bases.operator",
    ):
        importlib.import_module(f"airflow.{module}")
    with counted(), parsing_for(task_id) if task_id else nullcontext():
        names = runpy.run_path(dag_file)
    if task_id:
        assert (first_try_on_2 if ON_2 else first_try_on_3)(names["dag"], task_id) == "success"
    peak = Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
    Path(result).write_text(json.dumps({**cost, "megabytes": int(peak) / 1024}))


if __name__ == "__main__":
    main(*sys.argv[1:])

"""The mode `together` under a real scheduler and triggerer, with one worker for all tasks."""

import json
import os
import signal
import time
from contextlib import closing, contextmanager

import psycopg2
import pytest

from scripts import local_airflow, workbench
from sqlmesh_dag_generator import is_airflow_3
from tests.airflow.test_scheduler import Cluster
from tests.support.projects import BY_TIME, HOURS, IN_WINDOW, Project, reads, ticks
from tests.support.servers import url_of, wait_until

pytestmark = [pytest.mark.system, pytest.mark.xdist_group("together")]

APPEND = "kind INCREMENTAL_UNMANAGED"
GATE = "(SELECT PG_ADVISORY_XACT_LOCK_SHARED(1)) AS gate"
MODELS = {
    "m.quick": ticks(),
    "m.held": (APPEND, f"SELECT ts::TIMESTAMP AS ts FROM m.quick, {GATE} {IN_WINDOW}"),
    "m.last": reads("m.held", kind=APPEND),
    "m.waits": reads("m.quick"),
}
FED = {
    "m.fed": reads("raw.feed"),
    "m.bad": (BY_TIME, f"{reads('m.fed')[1]} AND 1 / (EXTRACT(DAY FROM ts) - 2) < 9"),
    "m.below": reads("m.bad"),
    "m.free": ticks(),
}
FEED = HOURS.replace("@start_ts", "'2026-03-0%d'").replace("@end_ts", "'2026-03-0%d 23:00'")
DAG_FILE = """# An Airflow DAG file.
import atexit
import os
import time
from datetime import datetime
from pathlib import Path

import psycopg2

from sqlmesh_dag_generator import PythonOperator, SQLMeshDAGGenerator, is_airflow_3
from sqlmesh_dag_generator.airflow_compat import DAG

name, project, url, deferrable = %r


def ingest():
    with psycopg2.connect(url) as connection:
        connection.cursor().execute(%r)


day = datetime(2026, 3, 2 + is_airflow_3())
defaults = {"pool": "one"} if "fed" in name else {"retries": 1}
last = None if name == "tested" else day
once = {"schedule": "@daily", "start_date": day, "end_date": last, "catchup": True}
with DAG(name, default_args=defaults, **once) as dag:
    execution = {"mode": "together", "deferrable": deferrable, "concurrency": 1}
    limits = [{"select": "m.waits", "execution_timeout": 5}] * (name == "early")
    generator = SQLMeshDAGGenerator(
        project, execution=execution, auto_replan_on_change=False, task_overrides=limits
    )
    tasks = generator.create_tasks_in_dag(dag)
    tasks["sqlmesh_load"].on_execute_callback = [
        lambda _: Path(project, ".pid").write_text(str(os.getpid()))
    ]
    if name == "early" and is_airflow_3():
        from airflow.providers.standard.sensors.date_time import DateTimeSensorAsync

        in_triggerer = {"start_from_trigger": True, "end_from_trigger": True}
        DateTimeSensorAsync(task_id="their_wait", target_time=f"{day}+00:00", **in_triggerer)
    if name == "fed_plain":
        # A worker can be this slow to tell the scheduler that it is free.
        tasks["sqlmesh_load"].on_execute_callback = [lambda _: atexit.register(time.sleep, 8)]
    if name == "on_workers":
        # As on the versions of Airflow that cannot start a task in the triggerer.
        for task in tasks.values():
            task.start_from_trigger = False
        tasks["sqlmesh_load"].priority_weight = -100
    if "fed" in name:
        # So that the loader gets the worker first.
        late = PythonOperator(task_id="ingest", python_callable=ingest, weight_rule="absolute")
        tasks["sqlmesh_recovery_backfill"] >> late >> generator.select_tasks("source:raw.feed")
"""
DAGS = {
    "early": True,
    "killed": True,
    "on_workers": True,
    "tested": True,
    "fed_deferred": True,
    "fed_plain": False,
}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, postgres):
    cluster = Cluster(tmp_path_factory.mktemp("together") / "work", postgres, on_postgres=True)
    del cluster.environment["AIRFLOW__OPENLINEAGE__TRANSPORT"]
    cluster.environment["AIRFLOW__CORE__PARALLELISM"] = "1"
    if not is_airflow_3():
        # With a key, Airflow 2 and the newest `cryptography` cannot store any trigger.
        cluster.environment["AIRFLOW__CORE__FERNET_KEY"] = ""
    for name, deferrable in DAGS.items():
        models = FED if "fed" in name else MODELS
        project = Project(cluster.folder / name, models, postgres.new_database(name))
        project.sql(f"CREATE SCHEMA raw; CREATE TABLE raw.feed AS SELECT * FROM {FEED % (1, 1)}")
        cluster.projects[name] = project.plan(execution_time="2026-03-02")
        project.generator()
        given = (name, str(project.path), url_of(project.connection), deferrable)
        text = DAG_FILE % (given, f"INSERT INTO raw.feed SELECT * FROM {FEED % (2, 2)}")
        (cluster.folder / f"dags/{name}.py").write_text(text)
    with (
        workbench.preloading(cluster.folder),
        local_airflow.started(cluster.folder, cluster.environment, cluster.port, triggerer=True),
    ):
        cluster.sql(
            "INSERT INTO slot_pool (pool, slots, include_deferred) VALUES ('one', 1, FALSE)"
        )
        yield cluster


@contextmanager
def gate_closed(project):
    with closing(psycopg2.connect(url_of(project.connection))) as connection:
        connection.cursor().execute("SELECT PG_ADVISORY_LOCK(1)")
        yield


def model_states(cluster, dag_id):
    states = cluster.states(dag_id).items()
    return {task.rpartition("_m_")[2]: state for task, state in states if "_m_" in task}


def log_of(cluster, dag_id, model):
    files = cluster.folder.glob(f"airflow/logs/dag_id={dag_id}/*/*_m_{model}/*")
    return "".join(file.read_text() for file in files)


def tries(cluster, dag_id):
    found = cluster.sql(f"SELECT try_number FROM task_instance WHERE dag_id = '{dag_id}'")
    return max(number for (number,) in found)


def test_a_task_turns_green_with_no_worker_while_the_loader_is_at_work(cluster):
    project = cluster.projects["early"]
    if is_airflow_3():
        # The DAG processor deletes each request for a callback when it takes it.
        cluster.sql(
            "CREATE TABLE sent (request TEXT); CREATE RULE keep AS ON INSERT TO callback "
            "DO ALSO INSERT INTO sent VALUES (NEW.data::TEXT)"
        )
    with gate_closed(project):
        cluster.unpause("early")
        expected = {"quick": "success", "held": "deferred", "last": None, "waits": "deferred"}
        wait_until(lambda: model_states(cluster, "early") == expected, 200, 0.5)
        assert cluster.states("early")["sqlmesh_load"] == "running"
        assert [project.count(name) for name in MODELS] == [48, 24, 24, 24]
        # Longer than the timeout of m.waits, which is for its load and not for its wait.
        time.sleep(6)

    assert cluster.first_run("early") == "success"
    assert [project.count(name) for name in MODELS] == [48] * 4
    assert not cluster.sql(
        "SELECT 1 FROM task_instance WHERE task_id LIKE '%early_m_%' AND pid > 0"
    )
    assert "Loaded m.held: 2026-03-02 00:00" in log_of(cluster, "early", "held")
    assert "INSERT INTO" in log_of(cluster, "early", "held")
    assert tries(cluster, "early") == 1
    [(value,)] = cluster.sql("SELECT value FROM xcom WHERE task_id = 'sqlmesh_early_m_held'")
    assert (value if is_airflow_3() else json.loads(bytes(value)))["rows"] == 24
    if is_airflow_3():
        # Only the task of another package costs a copy of the DAG, and a parse for its callbacks.
        lines = (cluster.folder / "triggerer.log").read_text().splitlines()
        copies = [line for line in lines if "Start from trigger enabled" in line]
        callbacks = [request for (request,) in cluster.sql("SELECT * FROM sent")]
        assert ["their_wait" in text for text in (*copies, *callbacks)] == [True, True]


def test_after_kill_9_of_the_loader_each_task_loads_its_own_model(cluster):
    project = cluster.projects["killed"]
    with gate_closed(project):
        cluster.unpause("killed")
        wait_until(lambda: model_states(cluster, "killed").get("held") == "deferred", 200, 0.5)
        os.kill(int((project.path / ".pid").read_text()), signal.SIGKILL)
        wait_until(lambda: cluster.states("killed")["sqlmesh_load"] == "failed", 100, 0.5)
        assert model_states(cluster, "killed")["held"] != "success"

    assert cluster.first_run("killed") == "success"
    assert [project.count(name) for name in MODELS] == [48] * 4
    assert "has no report on this model" in log_of(cluster, "killed", "held")
    assert tries(cluster, "killed") == 1


def test_a_task_that_begins_on_a_worker_gives_it_up_for_the_loader(cluster):
    cluster.unpause("on_workers")

    assert cluster.first_run("on_workers") == "success"
    assert [cluster.projects["on_workers"].count(name) for name in MODELS] == [48] * 4
    assert "sqlmesh_load took this model up" in log_of(cluster, "on_workers", "quick")
    assert tries(cluster, "on_workers") == 1


def test_airflow_dags_test_needs_no_triggerer(cluster):
    cluster.airflow("dags", "test", "tested", "2026-03-03")

    assert {*cluster.states("tested").values()} == {"success"}
    assert [cluster.projects["tested"].count(name) for name in MODELS] == [48] * 4


@pytest.mark.parametrize("dag_id", ["fed_deferred", "fed_plain"])
def test_the_loader_waits_for_an_ingest_in_a_pool_of_one_slot(cluster, dag_id):
    cluster.unpause(dag_id)

    assert cluster.first_run(dag_id) == "failed"
    expected = {"fed": "success", "bad": "failed", "below": "upstream_failed", "free": "success"}
    assert model_states(cluster, dag_id) == expected
    assert [cluster.projects[dag_id].count(name) for name in FED] == [48, 24, 24, 48]
    assert "sqlmesh_load took this model up" in log_of(cluster, dag_id, "fed")
    assert "division by zero" in log_of(cluster, dag_id, "bad")
    [loader] = cluster.folder.glob(f"airflow/logs/dag_id={dag_id}/*/*sqlmesh_load/attempt=1.log")
    assert "Waiting for ingest" in loader.read_text()
    assert tries(cluster, dag_id) == 1

"""Waiting, reloading, skipping, narrowing, following state and warning, under a real scheduler."""

import json

import pytest

from scripts import local_airflow, workbench
from sqlmesh_dag_generator.airflow_compat import is_airflow_3, supports_partitions
from tests.airflow.test_scheduler import Cluster
from tests.airflow.test_waiting import SIGNAL
from tests.support.projects import IN_WINDOW, Project, carries, feed, reads, ticks
from tests.support.servers import url_of, wait_until

pytestmark = [pytest.mark.system, pytest.mark.xdist_group("steering")]

DAG_FILE = """# An Airflow DAG file.
import json
from datetime import datetime
from pathlib import Path

from sqlmesh_dag_generator import SQLMeshDAGGenerator, is_airflow_3
from sqlmesh_dag_generator.airflow_compat import DAG, PythonOperator, make_dataset

name, project, settings = %r


def note(context):
    error = context.get("exception")
    fields = error and [error.model, error.audit, str(error.interval[0].date())]
    with Path(project, ".heard").open("a") as file:
        print(json.dumps(fields or context["sqlmesh_warnings"]), file=file)


generator = SQLMeshDAGGenerator(
    project, on_warning_callback=note, on_failure_callback=note, **settings
)
day = datetime(2026, 3, 2 + is_airflow_3())
once = {"schedule": "@daily", "end_date": day, "catchup": True, "max_active_runs": 1}
twice = {**once, "end_date": day.replace(day=day.day + 1)}
asset = make_dataset("s3://raw/feed")
timing = {"asked": {"schedule": None}, "ingested": twice, "on_asset": {"schedule": [asset]}}


def ingest(data_interval_end):
    import psycopg2

    copied = data_interval_end.day - 1
    assert not Path(project, f".fails_{copied}").exists()
    with psycopg2.connect(Path(project, ".dsn").read_text()) as connection:
        connection.cursor().execute(
            f"INSERT INTO raw.feed SELECT ts, 1 FROM GENERATE_SERIES(TIMESTAMP '2026-03-0{copied}',"
            f" '2026-03-0{copied} 23:00', '1 hour') AS g(ts)"
        )


with DAG(name, start_date=day, **timing.get(name, once)) as dag:
    generator.create_tasks_in_dag(dag)
    if name == "ingested":
        copy = PythonOperator(task_id="ingest", python_callable=ingest)
        copy >> generator.select_tasks("source:raw.feed")
    if name == "held":
        generator.select_tasks("m.b") >> PythonOperator(task_id="export", python_callable=dict)
if name == "on_asset":
    with DAG("producer", start_date=day, **twice) as producer:
        PythonOperator(task_id="ingest", python_callable=ingest, outlets=[asset])
if settings.get("emit_partitions"):
    from airflow.sdk import PartitionedAssetTimetable
    from sqlmesh_dag_generator.airflow_compat import EmptyOperator

    days = PartitionedAssetTimetable(assets=make_dataset("sqlmesh://models/m.b/partitions"))
    with DAG("per_day", schedule=days) as per_day:
        EmptyOperator(task_id="publish")
if name == "asked":
    with DAG("pr", schedule=None, start_date=day) as pr:
        own = {"environment": "pr_{{ dag_run.conf.pr }}"}
        generator.create_plan_apply_task(pr, **own) >> generator.create_audit_task(pr, **own)
        pr.tasks[-1] >> generator.create_invalidate_task(pr, **own)
"""
TOGETHER = {"execution": {"mode": "together", "deferrable": True}, "auto_replan_on_change": False}
SIGNALLED = (f"{reads('x')[0]} signals (landed())", f"SELECT ts, v FROM raw.feed {IN_WINDOW}")
WARNS = "audits forall(criteria := (EXTRACT(HOUR FROM ts) > 0), blocking := false)"
ENDS = "end '2026-03-02'"
CHAIN = {"m.a": carries("raw.feed"), "m.b": carries("m.a")}
DAGS = {
    "source": (
        {"m.a": carries("raw.feed")},
        {"sources": {"select": "raw.feed", "column": "ts"}, **TOGETHER},
    ),
    "signal": ({"m.a": SIGNALLED, "m.b": carries("m.a")}, {"wait_minutes": 20, **TOGETHER}),
    "held": ({"m.a": SIGNALLED, "m.b": carries("m.a")}, TOGETHER),
    "cleared": (CHAIN, TOGETHER),
    "ingested": (CHAIN, {"auto_replan_on_change": False}),
    "on_asset": (
        {name: (f"{kind} end '2026-03-03'", query) for name, (kind, query) in CHAIN.items()},
        {"auto_replan_on_change": False, "emit_partitions": supports_partitions()},
    ),
    "asked": ({"m.a": ticks(f"{ENDS}, tags finance"), "m.b": ticks(ENDS)}, {}),
    "follows": (
        {
            "m.a": ticks(WARNS),
            "m.bad": ticks("audits forall(criteria := (EXTRACT(DAY FROM ts) < 2))"),
        },
        {"graph_source": "deployed", **TOGETHER},
    ),
}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, postgres):
    cluster = Cluster(tmp_path_factory.mktemp("steering") / "work", postgres, on_postgres=True)
    del cluster.environment["AIRFLOW__OPENLINEAGE__TRANSPORT"]
    if not is_airflow_3():
        # With a key, Airflow 2 and the newest `cryptography` cannot store any trigger.
        cluster.environment["AIRFLOW__CORE__FERNET_KEY"] = ""
    for name, (models, settings) in DAGS.items():
        defaults = {"dialect": "duckdb", "start": "2026-03-01"}
        database = postgres.new_database(name)
        project = Project(cluster.folder / name, models, database, model_defaults=defaults)
        project.write("signals/__init__.py", SIGNAL)
        through = {"cleared": "03-03", "ingested": "03-01 23:00", "on_asset": "03-01 23:00"}
        feed(project, f"2026-{through.get(name, '03-02')}")
        project.write(".dsn", url_of(database))
        project.write(f".fails_{2 + (name == 'on_asset')}", "")
        cluster.projects[name] = project.plan(execution_time="2026-03-02")
        project.generator(graph_source=settings.get("graph_source"))
        text = DAG_FILE % ((name, str(project.path), settings),)
        (cluster.folder / f"dags/{name}.py").write_text(text)
    with (
        workbench.preloading(cluster.folder),
        local_airflow.started(cluster.folder, cluster.environment, cluster.port, triggerer=True),
    ):
        for name in (*DAGS, "pr", *["per_day"] * supports_partitions(), "producer"):
            cluster.unpause(name)
        yield cluster


def test_a_source_and_a_signal_are_waited_for_with_no_worker(cluster):
    waiting = {"source": "source__source_raw_feed", "signal": "sqlmesh_signal_m_a"}
    for name, task in waiting.items():
        wait_until(lambda: cluster.states(name).get(task) == "up_for_reschedule", 200, 0.5)  # noqa: B023
        assert cluster.projects[name].count("m.a") == 24
        feed(cluster.projects[name], "2026-03-03")

    assert [cluster.first_run(name) for name in waiting] == ["success"] * 2
    assert cluster.projects["source"].count("m.a") == cluster.projects["signal"].count("m.b") == 48
    tries = "SELECT MAX(try_number) FROM task_instance WHERE dag_id IN ('source', 'signal')"
    assert cluster.sql(tries) == [(1,)]


def test_the_dag_follows_a_deploy_and_its_callbacks_get_fields(cluster):
    project = cluster.projects["follows"]
    assert cluster.first_run("follows") == "failed"
    heard = map(json.loads, (project.path / ".heard").read_text().splitlines())
    assert sorted(heard, key=len) == [
        [{"kind": "audit", "model": "m.a", "message": "The audit forall found 1 row in m.a."}],
        ["m.bad", "forall", "2026-03-02"],
    ]

    elsewhere = Project.copy_of(project.path, cluster.folder / "in_ci")
    elsewhere.model("m.new", *ticks())
    elsewhere.plan(execution_time="2026-03-02")
    stored = "SELECT 1 FROM serialized_dag WHERE data::TEXT LIKE '%sqlmesh_follows_m_new%'"
    assert wait_until(lambda: cluster.sql(stored), 240, 1)


def test_a_clear_and_a_backfill_load_the_day_again(cluster):
    project = cluster.projects["cleared"]
    assert cluster.first_run("cleared") == "success"
    day = f"2026-03-0{2 + is_airflow_3()}"
    backfill = (
        f"backfill create --dag-id cleared --from-date {day} --to-date {day} "
        "--reprocess-behavior completed"
        if is_airflow_3()
        else f"dags backfill cleared -s {day} -e {day} --reset-dagruns -y"
    )

    def versions():
        rows = "SELECT v FROM m.%s GROUP BY EXTRACT(DAY FROM ts), v ORDER BY MIN(ts)"
        return [v for name in "ab" for (v,) in project.sql(rows % name)]

    for version, command, expected in (
        (2, "tasks clear cleared -y -t m_a", [1, 2, 1, 1]),
        (3, backfill, [1, 3, 1, 3]),
    ):
        feed(project, "2026-03-03", version)
        cluster.airflow(*command.split())
        wait_until(lambda: versions() == expected, 200, 1)  # noqa: B023
        assert (cluster.first_run("cleared"), versions()) == ("success", expected)


def test_an_ingest_that_is_run_again_brings_its_day(cluster):
    project = cluster.projects["ingested"]
    wait_until(lambda: cluster.runs("ingested") == ["failed", "success"], 400, 1)
    assert project.count("m.b") == 48
    (project.path / ".fails_2").unlink()
    day = f"2026-03-0{2 + is_airflow_3()}"

    cluster.airflow(*f"tasks clear ingested -y -d -t ingest -s {day} -e {day}".split())

    wait_until(lambda: cluster.runs("ingested") == ["success"] * 2, 200, 1)
    assert project.count("m.b") == 72


def test_each_event_brings_its_day_and_a_partitioned_consumer_gets_it(cluster):
    project = cluster.projects["on_asset"]
    assert (cluster.first_run("on_asset"), project.count("m.b")) == ("success", 48)
    wait_until(lambda: cluster.runs("producer") == ["success", "failed"], 200, 1)
    (project.path / ".fails_3").unlink()

    cluster.airflow("tasks", "clear", "producer", "-y", "--only-failed")

    wait_until(lambda: cluster.runs("on_asset") == ["success"] * 2, 200, 1)
    assert project.count("m.b") == 72
    if supports_partitions():
        wait_until(lambda: cluster.runs("per_day") == ["success"] * 3, 100, 1)
        keys = cluster.sql("SELECT partition_key FROM dag_run WHERE dag_id = 'per_day' ORDER BY 1")
        assert [key for (key,) in keys] == [f"2026-03-0{day}T00:00:00" for day in (2, 3, 3)]


def test_the_export_after_a_held_model_is_skipped_in_a_green_run(cluster):
    assert (cluster.first_run("held"), cluster.states("held")["export"]) == ("success", "skipped")
    heard = map(json.loads, (cluster.projects["held"].path / ".heard").read_text().splitlines())
    assert sorted((w["kind"], w["model"]) for [w] in heard) == [("held", "m.a"), ("held", "m.b")]


def test_a_narrowed_run_and_a_pull_request_leave_the_rest_of_prod_alone(cluster):
    project = cluster.projects["asked"]
    project.model("m.b", f"{ticks()[0]} {ENDS}", f"{ticks()[1]} WHERE EXTRACT(HOUR FROM ts) < 12")

    for dag_id, conf in (("asked", {"select": ["tag:finance"]}), ("pr", {"pr": 12})):
        cluster.airflow("dags", "trigger", dag_id, "--conf", json.dumps(conf))
        assert cluster.first_run(dag_id) == "success"

    assert [project.count(name) for name in ("m.a", "m.b", "m__pr_12.b")] == [48, 24, 12]
    expired = "name = 'pr_12' AND expiration_ts <= 1000 * EXTRACT(EPOCH FROM NOW())"
    assert project.count(f"sqlmesh._environments WHERE {expired}") == 1

"""Overlaps, kills, timeouts and deploys in mid-run change no row."""

import json
import threading
from datetime import timedelta

import pytest

from sqlmesh_dag_generator.cli import main
from sqlmesh_dag_generator.protocol.requests import CleanUp, Deploy
from tests.support.projects import BY_TIME, HOURS, IN_WINDOW, Project, events_in, ticks
from tests.support.servers import wait_until
from tests.support.workers import Workers, load, perform

APPEND = "kind INCREMENTAL_UNMANAGED"
DEPLOYED = {"execution_time": "2026-03-02 00:10"}
#: Appends, and takes as long as raw.pace says.
SLOW = (
    APPEND,
    f"SELECT ts::TIMESTAMP AS ts FROM {HOURS}, (SELECT PG_SLEEP(seconds) FROM raw.pace) AS nap",
)


@pytest.fixture
def slow(pg):
    def make(seconds, **more):
        project = pg({"m.slow": SLOW, **more})
        project.sql("CREATE SCHEMA raw; CREATE TABLE raw.pace AS SELECT 0.0::FLOAT AS seconds")
        project.plan(**DEPLOYED).sql(f"UPDATE raw.pace SET seconds = {seconds}")
        return project

    return make


def sleepers(project):
    return project.count(
        "pg_stat_activity WHERE wait_event = 'PgSleep' AND datname = CURRENT_DATABASE()"
    )


def locks(project):
    mine = "database = (SELECT oid FROM pg_database WHERE datname = CURRENT_DATABASE())"
    return project.count(f"pg_locks WHERE locktype = 'advisory' AND {mine}")


@pytest.mark.slow
def test_eight_processes_on_one_model_load_it_once(slow):
    project = slow(1)
    workers = Workers(project, [load(project, "m.slow", "2026-03-03")] * 8)
    assert workers.outcomes() == ["success"] + ["up_to_date"] * 7
    assert project.count("m.slow") == 48


@pytest.mark.slow
def test_eight_siblings_fill_their_lagging_parents_once_without_deadlock(slow):
    def child(first, second):
        return (
            APPEND,
            f"SELECT ts::TIMESTAMP AS ts FROM {first} JOIN {second} USING (ts) {IN_WINDOW}",
        )

    children = {f"m.c{n}": child(*["m.slow", "m.other"][:: 1 if n % 2 else -1]) for n in range(8)}
    project = slow(1, **{"m.other": SLOW}, **children)

    workers = Workers(project, [load(project, name, "2026-03-03") for name in children])

    assert workers.outcomes() == ["success"] * 8
    assert {project.count(name) for name in ["m.slow", "m.other", *children]} == {48}


def test_tasks_on_a_duckdb_file_take_turns(duck):
    project = duck({f"m.t{n}": ticks(kind=APPEND) for n in range(3)}).plan(**DEPLOYED)
    workers = Workers(project, [load(project, f"m.t{n % 3}", "2026-03-03") for n in range(6)])
    assert workers.outcomes() == ["success"] * 3 + ["up_to_date"] * 3
    assert {project.count(f"m.t{n}") for n in range(3)} == {48}


@pytest.mark.slow
def test_mysql_state_locks_too(mariadb, tmp_path):
    model = (APPEND, "SELECT CAST(@start_ds AS DATE) AS day, CAST(SLEEP(0.5) AS SIGNED) AS nap")
    project = Project(tmp_path / "dwh", {"m.days": model}, mariadb.new_database()).plan(**DEPLOYED)
    workers = Workers(project, [load(project, "m.days", "2026-03-03")] * 4)
    assert workers.outcomes() == ["success"] + ["up_to_date"] * 3
    assert project.count("m.days") == 2


@pytest.mark.slow
def test_a_kill_in_mid_write_shows_as_unknown_and_a_retry_gives_the_right_rows(
    slow, tmp_path, capsys
):
    project, events = slow(3), tmp_path / "events.jsonl"
    request = load(project, "m.slow", "2026-03-03")
    doomed = Workers(project, [request], observer={"sinks": [{"type": "jsonl", "path": events}]})
    wait_until(
        lambda: sleepers(project) and events_in(events)[-1]["event_type"] == "statement_started"
    )

    doomed.kill()
    project.sql("UPDATE raw.pace SET seconds = 0")

    assert Workers(project, [request]).outcomes() == ["success"]
    wait_until(lambda: not sleepers(project))
    assert project.count("m.slow") == 48
    capsys.readouterr()
    assert main(["--events", str(events), "--format", "json"]) == 0
    [timeline] = json.loads(capsys.readouterr().out)
    unknown = [step["kind"] for step in timeline["steps"] if step["outcome"] == "unknown"]
    assert unknown == [
        "invocation",
        "run",
        "resource_attempt",
        "microbatch",
        "operation",
        "statement",
    ]


@pytest.mark.slow
@pytest.mark.parametrize("how", ["timeout", "kill"])
def test_stopping_a_task_cancels_its_postgres_query_frees_the_lock_and_records_nothing(
    airflow, slow, how, monkeypatch
):
    from sqlmesh_dag_generator import SQLMeshModelOperator

    project = slow(600)
    limit = [{"execution_timeout": timedelta(seconds=3)}] if how == "timeout" else []
    dag = project.dag(auto_replan_on_change=False, task_overrides=limit)
    if how == "kill":
        work = SQLMeshModelOperator.work

        def killed_meanwhile(self, this):
            threading.Thread(
                target=lambda: wait_until(lambda: sleepers(project)) and self.on_kill()
            ).start()
            return work(self, this)

        monkeypatch.setattr(SQLMeshModelOperator, "work", killed_meanwhile)

    run = airflow.tick(dag, "2026-03-03")

    assert run.state_of("slow") == "failed"
    assert "canceling" in run.log("slow") or "FAILED" in run.log("slow")
    assert sleepers(project) == 0
    wait_until(lambda: locks(project) == 0, seconds=5)
    assert (project.count("m.slow"), project.recorded()["m.slow"]) == (
        24,
        ["03-01 00:00/03-02 00:00"],
    )


def end_the_lock_connection(project):
    mine = "database = (SELECT oid FROM pg_database WHERE datname = CURRENT_DATABASE())"
    ended = f"SELECT PG_TERMINATE_BACKEND(pid) FROM pg_locks WHERE locktype = 'advisory' AND {mine}"
    assert project.sql(ended) == [(True,)]


def test_a_task_that_loses_its_lock_is_cancelled_and_the_rows_come_once(slow):
    project = slow(600)
    request = load(project, "m.slow", "2026-03-03")
    first = Workers(project, [request])
    wait_until(lambda: sleepers(project))

    end_the_lock_connection(project)
    project.sql("UPDATE raw.pace SET seconds = 0")

    assert Workers(project, [request]).outcomes() == ["success"]
    assert "The connection that held the lock on m.slow was lost" in first.outcomes()[0]
    assert (sleepers(project), project.count("m.slow")) == (0, 48)


def test_a_lock_that_is_lost_between_two_pulses_is_noticed_before_the_commit(slow, monkeypatch):
    project = slow(2)
    monkeypatch.setattr("sqlmesh_dag_generator.engine.session.locks._PULSE_SECONDS", 600)
    target = project.generator()._workspace.project_for_work()
    threading.Thread(
        target=lambda: wait_until(lambda: sleepers(project)) and end_the_lock_connection(project)
    ).start()

    with pytest.raises(Exception, match=r"lock on m\.slow was lost"):
        perform(target, load(project, "m.slow", "2026-03-03"))

    assert project.count("m.slow") == 24


@pytest.mark.slow
def test_a_lock_outlives_the_servers_idle_timeout(slow):
    project = slow(4)
    project.sql(f"ALTER DATABASE {project.connection['database']} SET idle_session_timeout = '1s'")
    workers = Workers(project, [load(project, "m.slow", "2026-03-03")] * 2)
    assert workers.outcomes() == ["success", "up_to_date"]
    assert project.count("m.slow") == 48


@pytest.mark.slow
def test_a_timeout_cancels_a_mysql_query(airflow, mariadb, tmp_path):
    nap = "SLEEP(CASE WHEN @end_ds > '2026-03-01' THEN 600 ELSE 0 END)"
    model = (APPEND, f"SELECT CAST(@start_ds AS DATE) AS day, CAST({nap} AS SIGNED) AS nap")
    project = Project(tmp_path / "dwh", {"m.naps": model}, mariadb.new_database()).plan(**DEPLOYED)
    limit = [{"execution_timeout": timedelta(seconds=4)}]

    run = airflow.tick(project.dag(auto_replan_on_change=False, task_overrides=limit), "2026-03-03")

    assert run.state_of("naps") == "failed"
    assert project.count("information_schema.processlist WHERE state = 'User sleep'") == 0
    assert project.count("m.naps") == 1


@pytest.mark.parametrize("engine", ["snowflake", "bigquery"])
def test_a_stop_cancels_a_cloud_warehouses_query_in_its_drivers_way(engine):
    """SQLMesh's real adapter, on a stand-in for the driver."""
    from unittest.mock import Mock

    from sqlmesh.core.engine_adapter import create_engine_adapter

    from sqlmesh_dag_generator.engine.session.stop import Stop

    connection, job, stop = Mock(session_id=42), Mock(state="RUNNING"), Stop()
    connection.cursor().connection = connection
    adapter = create_engine_adapter(lambda: connection, engine, multithreaded=True)
    stop.guard(adapter, None, before_commit=lambda: None)
    # Each statement asks for the connection, and on Snowflake for a cursor too.
    _ = adapter.cursor if engine == "snowflake" else adapter.connection
    adapter._query_job = job

    stop.cancel_queries()

    if engine == "bigquery":
        wait_until(lambda: job.cancel.called, seconds=10)
    else:
        sent = wait_until(lambda: connection.cursor().execute.call_args, seconds=10)
        assert sent.args == ("SELECT SYSTEM$CANCEL_ALL_QUERIES(42)",)


@pytest.mark.slow
def test_a_timeout_interrupts_duckdb_and_frees_the_file(airflow, duck):
    endless = (
        "(SELECT COUNT(*) FROM RANGE(CASE WHEN @end_ds > '2026-03-01' THEN "
        "10000000000000 ELSE 1 END) AS r(n) WHERE HASH(n) = 1)"
    )
    project = duck({"m.a": (APPEND, f"SELECT {endless}::INT AS n"), "m.b": ticks()}).plan(
        **DEPLOYED
    )
    overrides = [{"select": "a", "execution_timeout_minutes": 0.04}]

    run = airflow.tick(
        project.dag(auto_replan_on_change=False, task_overrides=overrides), "2026-03-03"
    )

    assert (run.state_of("m_a"), run.outcome("m_b")) == ("failed", "success")
    assert project.recorded()["m.a"] == ["03-01 00:00/03-02 00:00"]


@pytest.mark.slow
def test_a_deploy_in_mid_run_sends_the_task_to_the_new_table(slow):
    project = slow(6, **{"m.slow": (BY_TIME, SLOW[1])})
    worker = Workers(project, [load(project, "m.slow", "2026-03-03")])
    wait_until(lambda: sleepers(project))

    project.model("m.slow", BY_TIME, f"{ticks()[1]} WHERE EXTRACT(HOUR FROM ts) < 10")
    project.plan()
    assert (sleepers(project), project.count("m.slow")) == (1, 10)

    assert worker.outcomes() == ["success"]
    assert project.count("m.slow") == 20


def test_a_task_waits_for_a_plan_in_progress_but_not_for_ever(pg):
    project = pg({"m.a": ticks()}).plan(**DEPLOYED)
    finalize = "UPDATE sqlmesh._environments SET finalized_ts = {}".format
    project.sql(finalize("NULL"))
    target = project.generator()._workspace.project_for_work()

    with pytest.raises(Exception, match=r"has not finished with .prod."):
        perform(target, load(project, "m.a", "2026-03-03", plan_wait_seconds=0))
    threading.Timer(1, project.sql, [finalize(1)]).start()

    assert perform(target, load(project, "m.a", "2026-03-03"))["status"] == "success"


@pytest.mark.slow
def test_plans_and_janitors_never_run_at_once(pg):
    project = pg({"m.a": ticks("start '2026-03-01', end '2026-03-02'", APPEND)})

    assert Workers(project, [Deploy()] * 3).outcomes() == ["applied", "no_changes", "no_changes"]
    assert Workers(project, [CleanUp(None, False)] * 4).outcomes() == ["success"] * 4
    assert (project.count("m.a"), project.count("sqlmesh._intervals")) == (48, 1)


@pytest.mark.slow
def test_a_plan_killed_half_way_is_completed_by_its_retry(slow, clock):
    project = slow(3)
    # Forward-only models are backfilled after prod has been switched to them.
    project.model("m.late", f"{APPEND} (forward_only true)", SLOW[1])
    doomed = Workers(project, [Deploy()])
    wait_until(lambda: sleepers(project))
    doomed.kill()
    project.sql("UPDATE raw.pace SET seconds = 0")

    assert Workers(project, [Deploy()]).outcomes() == ["applied"]
    assert project.count("m.late") == project.count("m.slow") == 24
    assert project.count("sqlmesh._environments WHERE finalized_ts IS NULL") == 0


@pytest.mark.slow
def test_a_tasks_state_queries_and_snapshots_do_not_grow_with_the_project(duck, monkeypatch):
    from sqlmesh.core.engine_adapter.base import EngineAdapter

    from sqlmesh_dag_generator.engine.internals import context as state
    from tests.support.projects import reads

    def cost(length):
        chain = {f"m.t{n}": reads(f"m.t{n - 1}") if n else ticks() for n in range(length)}
        project = duck(chain, name=f"chain{length}").plan(**DEPLOYED)
        project.run(end="2026-03-02", select_models=[f"m.t{length - 2}"])
        target, calls = project.generator()._workspace.project_for_work(), []
        with monkeypatch.context() as patch:
            for owner, name in ((EngineAdapter, "_execute"), (state, "parse_snapshot")):
                real = getattr(owner, name)
                patch.setattr(
                    owner,
                    name,
                    lambda *a, real=real, name=name, **k: calls.append(name) or real(*a, **k),
                )
            assert (
                perform(target, load(project, f"m.t{length - 1}", "2026-03-03"))["status"]
                == "success"
            )
        return calls.count("_execute"), calls.count("parse_snapshot")

    small = cost(3)
    assert small == cost(15)
    assert small[1] == 2

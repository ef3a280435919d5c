"""A run has one execution time, as `sqlmesh run` has, and no model gets an outdated one."""

from datetime import datetime, timezone

import pytest

from sqlmesh_dag_generator.airflow_compat import PythonOperator
from tests.support.projects import BY_TIME, FAILS_AT_2, HOURS, feed

NOW = "@execution_ts::TIMESTAMP"
STAMPS = {
    "m.parent": (BY_TIME, f"SELECT ts::TIMESTAMP AS ts, {NOW} AS stamp FROM {HOURS}"),
    "m.other": ("kind FULL", f"SELECT {NOW} AS stamp"),
    "m.child": (
        "kind FULL",
        f"SELECT p.ts::TIMESTAMP AS ts FROM m.parent AS p JOIN m.other USING (stamp) "
        f"WHERE p.stamp = {NOW} AND {FAILS_AT_2}",
    ),
}


@pytest.mark.parametrize(
    "days", [1, pytest.param(3, marks=pytest.mark.slow)], ids=["tick", "recovered"]
)
def test_a_child_sees_the_rows_that_its_parent_stamped(airflow, duck, clock, mode, days):
    clock("2026-03-02 00:10")
    project = feed(duck(STAMPS), "2026-03-01").plan()
    twin, day = project.twin(), f"2026-03-0{2 + days}"
    clock(f"{day} 00:10")

    airflow.tick(project.dag(**mode), day).succeeded()
    twin.run()

    assert project.count("m.child") == twin.count("m.child") == 24 * days


@pytest.mark.slow
def test_a_retry_keeps_the_runs_time(airflow, duck, clock, mode):
    clock("2026-03-02 00:10")
    project = feed(feed(duck(STAMPS), "2026-03-01").plan(), "2026-03-01", version=2)
    dag = project.dag(default_args={"retries": 1, "retry_delay": 0}, **mode)
    dag.get_task("sqlmesh_wh_m_child").on_retry_callback = [lambda _: feed(project, "2026-03-01")]
    clock("2026-03-03 00:10")

    run = airflow.tick(dag, "2026-03-03").succeeded()

    assert (run.executed.count("sqlmesh_wh_m_child"), project.count("m.child")) == (2, 24)


@pytest.mark.slow
@pytest.mark.parametrize("ingest_is", ["first", "after_a_model", "cleared"])
def test_models_behind_an_ingest_get_a_time_that_is_after_it(airflow, duck, clock, mode, ingest_is):
    clock("2026-03-02 00:10")
    landed = "kind FULL", f"SELECT {NOW} AS stamp FROM raw.landed WHERE arrived <= {NOW}"
    both = "kind FULL", f"SELECT 1 AS n FROM m.a JOIN m.b USING (stamp) WHERE stamp = {NOW}"
    models = {
        "m.a": landed,
        "m.b": landed,
        "m.both": both,
        "m.first": ("kind FULL", "SELECT 1 AS n"),
    }
    if ingest_is == "cleared":
        models = {
            "m.view": (
                "kind VIEW, cron '@monthly', start '2026-02-01'",
                "SELECT arrived FROM raw.landed",
            ),
            "m.both": (
                "kind FULL",
                f"SELECT 1 AS n FROM m.view WHERE arrived <= {NOW} AND {FAILS_AT_2}",
            ),
        }
    project = feed(duck(models), "2026-03-01")
    project.sql("CREATE TABLE raw.landed (arrived TIMESTAMP)")
    generator = project.plan().generator(**mode)

    def ingest():
        now = datetime.now(timezone.utc).replace(tzinfo=None)
        project.sql(f"INSERT INTO raw.landed VALUES ('{now}')")

    dag = generator.build_dag()
    task = PythonOperator(task_id="slow_ingest", python_callable=ingest, dag=dag)
    task >> generator.select_tasks("source:raw.landed")
    clock("2026-03-03 00:10")
    if ingest_is == "after_a_model":
        generator.select_tasks("m.first") >> task
    if ingest_is == "cleared":
        feed(project, "2026-03-01", version=2)
        run = airflow.tick(dag, "2026-03-03")
        feed(project, "2026-03-01")
        run.clear("slow_ingest", *task.get_flat_relative_ids(upstream=False)).succeeded()
    else:
        airflow.tick(dag, "2026-03-03").succeeded()

    assert project.count("m.both") == 1 + (ingest_is == "cleared")


@pytest.mark.slow
def test_a_run_that_was_overtaken_does_not_take_history_back(airflow, duck, clock):
    clock("2026-03-02 00:10")
    kind = "kind SCD_TYPE_2_BY_COLUMN (unique_key id, columns [v])"
    project = feed(
        duck({"m.a": (kind, "SELECT 1::INT AS id, v::INT AS v FROM raw.feed")}), "2026-03-01"
    )
    dag = project.plan().dag(interval_window="sqlmesh")

    def overtake(_):
        clock("2026-03-04 00:30")
        feed(project, "2026-03-01", version=2).run(end="2026-03-02")
        feed(project, "2026-03-01", version=3)

    dag.get_task("sqlmesh_wh_m_a").on_execute_callback = [overtake]
    clock("2026-03-04 00:10")
    airflow.tick(dag, "2026-03-04").succeeded()

    assert project.sql("SELECT v FROM m.a ORDER BY valid_from, v") == [(1,), (2,), (3,)]
    assert project.count("m.a WHERE valid_to < valid_from") == 0

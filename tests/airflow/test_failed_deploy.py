"""A deploy that fails or is held back is red, and stops only what it must."""

import pytest

from sqlmesh_dag_generator import PythonOperator, airflow_compat
from tests.support.projects import BY_TIME, IN_WINDOW, feed, ticks
from tests.support.reviews import SHOP, Team, priced


@pytest.fixture
def project(duck, clock):
    clock("2026-03-03 00:10")
    project = feed(duck({**SHOP, "m.other": ticks()}), "2026-03-09").plan()
    clock("2026-03-04 00:10")
    return project


@pytest.mark.parametrize("fault", ["audit", pytest.param("syntax", marks=pytest.mark.slow)])
def test_the_deployed_models_run_and_the_broken_models_owner_hears_of_it(airflow, project, fault):
    heard = []

    def tell(who):
        return lambda context: heard.append((who, context["exception"].model))

    overrides = [{"select": name, "on_failure_callback": tell(name)} for name in SHOP]
    dag = project.dag(on_failure_callback=tell("all"), task_overrides=overrides)
    properties, query = priced("NULL" if fault == "audit" else "(((")
    project.model("m.orders", f"{properties}, audits not_null(columns := price)", query)

    run = airflow.tick(dag, "2026-03-04")

    assert (run.state, run.state_of("plan_apply")) == ("failed", "failed")
    assert (project.count("m.other"), project.count("m.orders")) == (72, 72)
    assert heard == [("all", "m.orders"), ("m.orders", "m.orders")]
    assert "rows were written" not in run.error("plan_apply")


@pytest.mark.parametrize("ending", ["failed", "skipped"])
def test_nothing_loads_behind_an_ingest_that_did_not_succeed(airflow, project, ending):
    def ingest():
        raise (ValueError if ending == "failed" else airflow_compat.AirflowSkipException)("No")

    heard = []
    dag = project.dag(on_failure_callback=heard.append)
    PythonOperator(task_id="ingest", python_callable=ingest, dag=dag) >> dag.get_task(
        "sqlmesh_plan_apply"
    )

    run = airflow.tick(dag, "2026-03-04")

    assert run.state == ("failed" if ending == "failed" else "success")
    assert run.state_of("other") == ("upstream_failed" if ending == "failed" else "skipped")
    assert (project.count("m.other"), heard) == (48, [])


@pytest.mark.slow
def test_nothing_loads_after_a_plan_that_stopped_half_way(airflow, project, monkeypatch):
    project.model("m.orders", *priced(2))
    monkeypatch.setattr("sqlmesh.core.state_sync.db.facade.EngineAdapterStateSync.finalize", None)

    run = airflow.tick(project.dag(), "2026-03-04")

    assert (run.state_of("other"), project.count("m.other")) == ("upstream_failed", 48)


def test_a_deploy_dag_whose_plan_is_held_back_is_red(airflow, project, no_wait):
    project.write("models/m.other.sql", "")

    run = Team(airflow, project).deploy()

    assert "these files are empty" in run.error("plan_apply")
    assert "older" not in run.dag.params.get_param("force_deploy").description


@pytest.mark.slow
def test_going_back_names_each_change_for_what_it_is_and_a_cleared_run_never_does(airflow, project):
    team = Team(airflow, project)
    project.model("m.other", *ticks("owner finance"))
    run = team.deploy().succeeded()
    project.model("m.other", *ticks())

    assert "a cleared or backfilled run never does" in run.clear().error("plan_apply")
    assert "m.other (metadata)" in team.deploy().succeeded().log("plan_apply")


@pytest.mark.slow
def test_concurrency_limits_the_backfill(airflow, pg, clock):
    clock("2026-03-03 00:10")
    busy = (
        "SELECT COUNT(*)::INT AS n FROM (SELECT PG_SLEEP(0.3)) AS s, pg_catalog.pg_stat_activity "
        "WHERE state = 'active' AND query LIKE '%PG_SLEEP%' AND datname = CURRENT_DATABASE()"
    )
    project = pg({f"m.t{number}": ("kind FULL", busy) for number in range(4)})

    Team(airflow, project, execution={"concurrency": 1}).deploy().succeeded()

    assert [project.sql(f"SELECT n FROM m.t{number}") for number in range(4)] == [[(1,)]] * 4


@pytest.mark.slow
def test_a_table_that_a_failed_plan_built_is_not_deployed_stale(airflow, project):
    copy = f"SELECT ts::TIMESTAMP AS ts, %s::INT AS v FROM %s {IN_WINDOW}"
    project.model("m.new", BY_TIME, copy % ("price", "m.orders"))
    project.model("m.raw", BY_TIME, copy % ("NULLIF(v, 0)", "raw.other"))
    project.model("m.checked", f"{BY_TIME}, audits not_null(columns := v)", copy % ("v", "m.raw"))
    project.sql("CREATE TABLE raw.other AS SELECT ts, 0 AS v FROM raw.feed")
    assert airflow.tick(project.dag(), "2026-03-04").state == "failed"
    project.sql("UPDATE raw.other SET v = 1; UPDATE raw.feed SET v = 7")
    Team(airflow, project).restate("m.orders", "2026-03-01")

    airflow.tick(project.dag(), "2026-03-04").succeeded()

    assert project.sql("SELECT SUM(v) FROM m.new") == [(7 * 72,)]
    assert project.count("m.checked") == 72

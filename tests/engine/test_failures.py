"""A task loaded data, or says why there was none to load, or is red."""

import pytest

from tests.support.projects import BY_TIME, IN_WINDOW, reads, ticks

PYTHON_MODEL = """
from sqlmesh import model
from sqlmesh.core.model.kind import ModelKindName as Kind

@model("m.python", kind={"name": Kind.INCREMENTAL_BY_TIME_RANGE, "time_column": "ts"},
       columns={"ts": "timestamp"})
def execute(context, start, end, **kwargs):
    rows = context.fetchdf(f"SELECT ts, word FROM raw.feed WHERE ts BETWEEN '{start}' AND '{end}'")
    if "oops" in list(rows.word):
        raise ValueError("the feed said oops")
    return rows[["ts"]]
"""
FEED = f"SELECT ts::TIMESTAMP AS ts, %s FROM raw.feed {IN_WINDOW}"
CAUSES = {
    "sql": "Could not convert string 'oops'",
    "python": "the feed said oops",
    "audit": "not_null",
}


@pytest.fixture
def project(duck, clock):
    project = duck(
        {
            "m.sql": (BY_TIME, FEED % "word::INT AS n"),
            "m.audit": (
                f"{BY_TIME}, audits not_null(columns := n)",
                FEED % "TRY_CAST(word AS INT) AS n",
            ),
            "m.warned": (
                f"{BY_TIME}, audits not_null(columns := n, blocking := false)",
                FEED % "TRY_CAST(word AS INT) AS n",
            ),
            **{f"m.after_{name}": reads(f"m.{name}") for name in CAUSES},
            "m.appended": ticks(kind="kind INCREMENTAL_UNMANAGED"),
        }
    )
    project.write("models/python.py", PYTHON_MODEL)
    project.sql(
        "CREATE SCHEMA raw; CREATE TABLE raw.feed AS SELECT TIMESTAMP '2026-03-01' AS "
        "ts, '1' AS word"
    )
    clock("2026-03-02 00:10")
    project.plan()
    project.sql("INSERT INTO raw.feed VALUES ('2026-03-02 05:00', 'oops')")
    clock("2026-03-03 00:10")
    return project


def test_bad_data_fails_its_model_with_the_cause_and_a_rerun_loads_the_rest_once(airflow, project):
    run = airflow.tick(project.dag(), "2026-03-03")

    assert run.state == "failed"
    for name, cause in CAUSES.items():
        assert run.state_of(f"m_{name}") == "failed"
        assert cause in run.error(f"m_{name}")
        assert "2026-03-02 00:00 → 2026-03-03 00:00" in run.error(f"m_{name}")
        assert run.state_of(f"after_{name}") == "upstream_failed"
    assert project.count("m.appended") == 48
    assert run.outcome("warned") == "success"
    assert run.xcom("warned")["audits"] == {"not_null": {"status": "warned", "failing_rows": 1}}
    assert "audit not_null found 1 row; it does not block" in run.log("warned")
    assert "The statement that failed:\nINSERT INTO" in run.log("m_sql")
    assert "The query of the audit not_null:\nSELECT" in run.log("m_audit")
    assert CAUSES["sql"] in run.logs[run.id("m_sql")][-1]

    project.sql("UPDATE raw.feed SET word = '2' WHERE word = 'oops'")
    run.clear().succeeded()

    assert run.outcome("appended") == "up_to_date"
    assert project.count("m.appended") == 48
    assert [project.count(f"m.after_{name}") for name in CAUSES] == [2, 2, 2]


def test_a_model_that_stays_broken_stops_no_other_on_the_next_tick(airflow, project, clock):
    dag = project.dag(select="m.sql+ m.appended")
    airflow.tick(dag, "2026-03-03")
    clock("2026-03-04 00:10")

    run = airflow.tick(dag, "2026-03-04")

    assert (run.state, run.state_of("m_sql")) == ("failed", "failed")
    assert run.xcom("recovery_backfill")["left"] == ['"wh"."m"."sql"', '"wh"."m"."after_sql"']
    assert project.count("m.appended") == 72
    assert project.recorded()["m.after_sql"] == ["03-01 00:00/03-02 00:00"]


def test_an_environment_that_was_never_deployed_says_how_to_deploy_and_uses_no_retry(
    airflow, duck, clock
):
    dag = duck({"m.a": ticks()}).dag(auto_replan_on_change=False, default_args={"retries": 3})

    run = airflow.trigger(dag)

    assert run.executed == ["sqlmesh_start"]
    assert run.state == "failed"
    assert '"prod" was never deployed. Run `sqlmesh plan prod`' in run.error("start")


def test_a_model_that_is_only_in_the_files_says_so_or_fails_the_run_on_request(
    airflow, duck, clock
):
    clock("2026-03-02 00:10")
    project = duck({"m.a": ticks(), "m.gone": ticks()}).plan()
    project.model("m.new", *ticks())
    project.model("m.a", *ticks("owner someone"))
    (project.path / "models/m.gone.sql").unlink()

    run = airflow.trigger(project.dag(auto_replan_on_change=False)).succeeded()
    strict = airflow.trigger(project.dag(auto_replan_on_change=False, on_drift="fail"))

    assert run.xcom("m_new") == {
        "status": "skipped", "reason": "not_deployed", "model": '"wh"."m"."new"', "cron": "@daily",
    }  # fmt: skip
    told = "wh.m.a (changed), wh.m.gone (deployed, but not in the files), wh.m.new (not deployed)"
    assert told in run.log("start")
    assert strict.state == "failed"
    assert told in strict.error("start")


@pytest.mark.slow
def test_odd_names_run_and_colliding_ones_get_a_task_each(airflow, duck, clock):
    names = [
        '"My Schema"."Order Items"',
        '"a-b"."x[1] (y)+#"',
        '"склад"."заказы"',
        "a_b.c",
        "a.b_c",
    ]
    project = duck({name: ticks() for name in names})
    project.model("m.reader", *reads(names[1]))
    clock("2026-03-02 00:10")
    generator = project.generator(emit_datasets=True)
    dag = generator.build_dag()
    airflow.tick(dag, "2026-03-02").succeeded()
    clock("2026-03-03 00:10")

    run = airflow.tick(dag, "2026-03-03").succeeded()

    ids = [generator.task_id_for(name) for name in names]
    assert ids[:3] == [
        "sqlmesh_wh_my_schema_order_items",
        "sqlmesh_wh_a_b_x_1_y",
        "sqlmesh_wh_склад_заказы",
    ]
    assert len(set(ids)) == 5
    assert {run.outcome(task_id) for task_id in ids} == {"success"}
    assert [project.count(name) for name in [*names, "m.reader"]] == [48] * 6
    assert "sqlmesh://models/a-b.x%5B1%5D%20%28y%29%2B%23" in run.asset_events()


def test_audits_of_sources_and_embedded_models_run_and_block(airflow, duck, clock):
    project = duck(
        {
            "m.inline": ("kind EMBEDDED", "SELECT ts FROM raw.feed"),
            "m.child": reads("m.inline"),
        }
    )
    project.write(
        "external_models.yaml",
        "- {name: raw.feed, columns: {ts: timestamp}, audits: [{name: not_null, columns: '[ts]'}]}",
    )
    project.write("audits/a.sql", "AUDIT (name alone, standalone true); SELECT * FROM m.child")
    project.sql("CREATE SCHEMA raw; CREATE TABLE raw.feed AS SELECT TIMESTAMP '2026-03-01' AS ts")
    clock("2026-03-02 00:10")
    dag = project.plan().dag()
    clock("2026-03-03 00:10")

    run = airflow.tick(dag, "2026-03-03").succeeded()
    project.sql("INSERT INTO raw.feed VALUES (NULL)")
    clock("2026-03-04 00:10")
    later = airflow.tick(dag, "2026-03-04")

    assert run.xcom("sqlmesh_alone")["audits"] == {"alone": {"status": "warned", "failing_rows": 1}}
    assert run.state_of("inline") == "success"
    assert run.id("inline") not in run.executed
    assert later.states["source__wh_raw_feed"] == "failed"
    assert later.state_of("child") == "upstream_failed"


def test_an_environment_other_than_prod_runs_its_own_tables(airflow, duck, clock):
    clock("2026-03-02 00:10")
    project = duck({"m.a": ticks()}).plan()
    project.model("m.b", *reads("m.a"))
    dag = project.dag(environment="dev")
    airflow.trigger(dag).succeeded()
    clock("2026-03-03 00:10")

    run = airflow.trigger(dag).succeeded()

    assert (run.outcome("plan_apply"), run.outcome("m_b")) == ("no_changes", "success")
    assert project.count("m__dev.b") == 48
    assert "m.b" not in project.recorded()

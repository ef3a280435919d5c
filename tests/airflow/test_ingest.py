"""No task of ours writes a model before the user's tasks above it have let it through."""

import subprocess
import sys
from datetime import timedelta

import pytest

from sqlmesh_dag_generator import build_dag_groups
from sqlmesh_dag_generator.airflow_compat import DAG, PythonOperator
from tests.support.projects import BY_TIME, IN_WINDOW, moment, reads, ticks

MODELS = {
    "m.orders": reads("raw.o"),
    "m.copy": reads("m.orders"),
    "m.total": ("kind FULL", "SELECT COUNT(*)::INT AS n FROM m.copy"),
    "m.other": ticks(),
}


class Shop:
    """Its source gets one row for each day that has ended, when the ingest runs."""

    def __init__(self, project, airflow, clock):
        self.project, self._airflow, self._clock = project, airflow, clock
        self.fails = False
        project.sql("CREATE SCHEMA raw; CREATE TABLE raw.o (ts TIMESTAMP)")

    def ingest(self, table="raw.o"):
        if self.fails:
            raise RuntimeError("the ingest failed")
        self.project.sql(
            f"CREATE OR REPLACE TABLE {table} AS SELECT ts FROM "
            f"RANGE(TIMESTAMP '2026-03-01', TIMESTAMP '{self.today}', INTERVAL 1 DAY) AS r(ts)"
        )

    def ingest_task(self, dag, table="raw.o"):
        return PythonOperator(
            task_id=f"slow_{table[4:]}", python_callable=lambda: self.ingest(table), dag=dag
        )

    def dag(self, above="source:raw.o", **settings):
        self.generator = self.project.generator(**settings)
        dag = self.generator.build_dag()
        self.ingest_task(dag) >> self.generator.select_tasks(above)
        return dag

    def on(self, day):
        self.today = day
        self._clock(moment(day) + timedelta(minutes=1))
        return self

    def deploy(self):
        self.ingest()
        self.project.plan()
        return self

    def tick(self, dag, day):
        self.on(day)
        return self._airflow.tick(dag, day)

    def rows(self):
        [(total,)] = self.project.sql("FROM m.total")
        return [self.project.count("m.orders"), self.project.count("m.copy"), total]


@pytest.fixture
def shop(duck, airflow, clock):
    return Shop(duck(MODELS), airflow, clock)


@pytest.mark.parametrize("above", ["source:raw.o", "m.orders"])
def test_recovery_does_not_load_before_the_ingest(shop, above):
    shop.on("2026-03-18").deploy()

    run = shop.tick(shop.dag(above), "2026-03-21").succeeded()

    assert shop.rows() == [20] * 3
    assert list(run.xcom("recovery_backfill")["models"]) == ['"wh"."m"."other"']
    assert "m.orders lacks 2026-03-18 00:00 → 2026-03-20 00:00 (2 intervals). The model's task" in (
        run.log("guard")
    )


@pytest.mark.parametrize(
    "settings",
    [{}, {"recovery_mode": "disabled", "backfill_scope": "all"}, {"select": "m.copy+ m.other"}],
    ids=["default", "no_recovery", "parent_outside"],
)
def test_the_first_plan_leaves_history_to_the_models_own_task(shop, settings):
    dag = shop.on("2026-03-21").dag("m.orders" if "select" in settings else "raw.o", **settings)

    run = shop.tick(dag, "2026-03-21").succeeded()

    assert shop.rows() == [20] * 3
    assert list(run.xcom("plan_apply")["backfill"]) == ['"wh"."m"."other"']


@pytest.mark.slow
def test_a_failed_ingest_records_nothing_stops_no_other_model_and_loses_no_history(shop):
    dag, shop.fails = shop.on("2026-04-20").dag(), True

    first, second = shop.tick(dag, "2026-04-20"), shop.tick(dag, "2026-04-23")
    assert {run.state_of("orders") for run in (first, second)} == {"upstream_failed"}
    assert shop.project.recorded() == {
        **{name: [] for name in MODELS},
        "m.other": ["03-01 00:00/04-23 00:00"],
    }

    shop.fails = False
    shop.tick(dag, "2026-04-25").succeeded()
    assert shop.rows() == [55] * 3


def test_a_child_that_runs_anyway_does_not_fill_a_parent_whose_ingest_failed(shop):
    shop.on("2026-03-20").deploy().fails = True
    dag = shop.dag(task_overrides=[{"select": "m.copy", "trigger_rule": "all_done"}])

    run = shop.tick(dag, "2026-03-21")

    assert run.outcome("copy") == "waiting_on_upstream"
    assert shop.project.recorded()["m.orders"] == ["03-01 00:00/03-20 00:00"]


@pytest.mark.slow
def test_after_the_ingest_a_child_fills_its_parents_gap_as_ever(shop):
    shop.project.model("m.log", *reads("m.orders", kind="kind INCREMENTAL_UNMANAGED"))
    shop.on("2026-03-10").deploy()

    shop.tick(shop.dag(recovery_max_intervals=2), "2026-03-21").succeeded()

    assert shop.project.count("m.log") == 20


@pytest.mark.slow
def test_a_task_between_two_models_or_above_the_start_holds_the_plan_too(shop):
    dag = shop.on("2026-03-21").project.dag()
    shop.ingest_task(dag) >> dag.get_task("sqlmesh_start")
    shop.tick(dag, "2026-03-21").succeeded()
    assert shop.rows() == [20] * 3

    shop.project.model("m.late", *reads("raw.late"))
    shop.project.sql("CREATE TABLE raw.late (ts TIMESTAMP)")
    dag = shop.dag()
    between = shop.ingest_task(dag, "raw.late")
    dag.get_task("sqlmesh_wh_m_other") >> between >> dag.get_task("sqlmesh_wh_m_late")
    shop.tick(dag, "2026-03-22").succeeded()
    assert shop.project.count("m.late") == 21


def test_an_ingest_above_everything_lets_the_plan_load(shop):
    dag = shop.on("2026-03-21").project.dag()
    shop.ingest_task(dag) >> dag.get_task("sqlmesh_plan_apply")

    run = shop.tick(dag, "2026-03-21").succeeded()

    assert (len(run.xcom("plan_apply")["backfill"]), shop.rows()) == (4, [20] * 3)


@pytest.mark.slow
def test_a_changed_model_is_as_full_as_it_was_even_if_the_ingest_fails(shop):
    shop.on("2026-03-18").deploy().fails = True
    shop.project.model("m.staged", *reads("raw.o"))
    shop.project.model("m.orders", *reads("m.staged"))
    dag = shop.dag(backfill_scope="all")

    assert shop.tick(dag, "2026-03-21").outcome("plan_apply") == "applied"
    assert shop.rows() == [17] * 3
    assert shop.project.recorded()["m.staged"] == ["03-01 00:00/03-18 00:00"]

    shop.fails = False
    shop.tick(dag, "2026-03-22").succeeded()
    assert shop.rows() == [21] * 3


@pytest.mark.slow
def test_a_changed_model_is_not_rebuilt_from_a_new_source_until_that_has_its_rows(shop):
    shop.on("2026-03-18").deploy()
    shop.project.sql("CREATE TABLE raw.new (ts TIMESTAMP)")
    joined = f"SELECT ts::TIMESTAMP AS ts FROM raw.o JOIN raw.new USING (ts) {IN_WINDOW}"
    shop.project.model("m.orders", BY_TIME, joined)
    dag = shop.dag()
    shop.ingest_task(dag, "raw.new") >> shop.generator.select_tasks("source:raw.new")

    held = shop.tick(dag, "2026-03-19").succeeded()
    assert (held.outcome("plan_apply"), shop.rows()) == ("waiting_on_upstream", [18] * 3)

    # As if the plan met the source's first ingest half way.
    shop.project.sql("DELETE FROM raw.new WHERE ts > '2026-03-05'")
    assert shop.tick(dag, "2026-03-20").succeeded().outcome("plan_apply") == "applied"
    assert shop.rows() == [19] * 3


@pytest.mark.slow
def test_a_plan_or_a_child_in_one_dag_heeds_the_ingest_of_another(shop):
    groups = [
        {"dag_id": "lead", "select": "m.other m.copy+", "wait_for_upstream": "none"},
        {"dag_id": "orders", "select": "m.orders"},
    ]
    generator = shop.on("2026-03-21").project.generator(dag_groups=groups)
    dags = build_dag_groups(generator.config, generator)
    shop.ingest_task(dags["orders"]) >> dags["orders"].get_task("source__wh_raw_o")

    assert shop.tick(dags["lead"], "2026-03-21").outcome("copy") == "waiting_on_upstream"
    shop.tick(dags["orders"], "2026-03-21").succeeded()
    shop.tick(dags["lead"], "2026-03-21").succeeded()

    assert shop.rows() == [20] * 3


@pytest.mark.slow
def test_a_deploy_dag_heeds_the_ingest_of_the_models_dag(shop, airflow):
    dag = shop.on("2026-03-21").dag(auto_replan_on_change=False)
    with DAG("deploy", schedule=None, start_date=moment("2026-01-01")) as deploy:
        shop.generator.create_plan_apply_task(deploy)

    airflow.trigger(deploy).succeeded()
    shop.tick(dag, "2026-03-21").succeeded()

    assert shop.rows() == [20] * 3


def test_a_sensor_of_ours_keeps_the_plan_from_its_readers(duck, airflow, clock):
    clock("2026-03-05 00:10")
    project = duck({"m.a": ticks(), "m.b": reads("m.a")})
    groups = [
        {"dag_id": "reader", "select": "m.b", "wait_for_upstream": "sensor"},
        {"dag_id": "writer", "select": "m.a"},
    ]
    generator = project.generator(dag_groups=groups)

    run = airflow.tick(build_dag_groups(generator.config, generator)["reader"], "2026-03-05")

    assert list(run.succeeded().xcom("plan_apply")["backfill"]) == ['"wh"."m"."a"']
    assert (run.outcome("m_b"), project.count("m.b")) == ("success", 96)


def test_a_first_plan_that_lacks_its_source_says_where_the_ingest_belongs(shop):
    shop.project.sql("DROP TABLE raw.o")
    dag = shop.dag()

    assert "run that task first" in shop.tick(dag, "2026-03-03").error("plan_apply")

    shop.project.sql("DROP TABLE raw.o")
    dag.get_task("slow_o") >> dag.get_task("sqlmesh_plan_apply")
    shop.tick(dag, "2026-03-04").succeeded()
    assert shop.rows() == [3, 3, 3]


def test_a_duckdb_file_that_an_ingest_holds_is_named_with_the_fix(shop):
    hold = "import duckdb, sys; held = duckdb.connect(sys.argv[1]); print(flush=True); input()"
    dag, [file] = shop.dag(), shop.project.path.glob("*.duckdb")
    shop.fails = True
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}

    with subprocess.Popen([sys.executable, "-c", hold, file], **pipes) as ingest:
        ingest.stdout.readline()
        error = shop.tick(dag, "2026-03-03").error("plan_apply")

    assert "DuckDB lets one program open the file at a time" in error

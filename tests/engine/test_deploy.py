"""Deploying and maintenance as tasks."""

import json
import re

import pytest

from sqlmesh_dag_generator.airflow_compat import DAG
from tests.support.projects import BY_TIME, HOURS, IN_WINDOW, Project, moment, reads, ticks

ROOT_QUERY = f"SELECT ts::TIMESTAMP AS ts, %s FROM {HOURS}"
FAMILY = {
    "m.root": (BY_TIME, ROOT_QUERY % "1::INT AS n"),
    "m.child": (BY_TIME, f"SELECT ts::TIMESTAMP AS ts, n::INT AS n FROM m.root {IN_WINDOW}"),
    "m.grandchild": ("kind FULL", "SELECT SUM(n)::INT AS total FROM m.child"),
    "m.spare": ticks(),
}


def dag_of(make):
    with DAG("ops", schedule=None, start_date=moment("2026-01-01")) as dag:
        make(dag)
    return dag


def as_airflow_connection(settings):
    fields = {
        "conn_type": "type",
        "host": "host",
        "port": "port",
        "login": "user",
        "password": "password",
        "schema": "database",
    }
    return json.dumps({theirs: settings[ours] for theirs, ours in fields.items()})


@pytest.mark.slow
def test_each_kind_of_change_deploys_as_sqlmesh_does_with_airflows_connections(
    airflow, pg, postgres, tmp_path, clock, monkeypatch, no_wait
):
    warehouse, state, twin = postgres.new_database(), postgres.new_database(), pg(FAMILY, "twin")
    monkeypatch.setenv("AIRFLOW_CONN_DWH", as_airflow_connection(warehouse))
    monkeypatch.setenv("AIRFLOW_CONN_STATE", as_airflow_connection(state))
    ours = Project(
        tmp_path / "ours", FAMILY, {**warehouse, "database": "elsewhere"}, {"state_schema": "kept"}
    )
    ours.connection = warehouse

    def root(columns):
        return lambda project: project.model("m.root", BY_TIME, ROOT_QUERY % columns)

    steps = [
        (lambda project: None, {}, "applied", "4 added"),
        (lambda project: None, {}, "no_changes", "matches the project"),
        (root("1::INT AS n, 2::INT AS extra"), {}, "applied", "m.root (non breaking)"),
        (root("5::INT AS n, 2::INT AS extra"), {}, "applied", "m.grandchild (indirect breaking)"),
        (root("7::INT AS n, 2::INT AS extra"), {"forward_only": True}, "applied", "forward-only)"),
        (
            lambda project: (project.path / "models/m.spare.sql").unlink(),
            {},
            "applied",
            "  removed   ",
        ),
    ]
    for day, (change, conf, outcome, logged) in enumerate(steps, start=2):
        clock(f"2026-03-0{day} 00:10")
        change(ours), change(twin)
        run = airflow.trigger(
            ours.dag(connection="dwh", state_connection="state"), conf
        ).succeeded()
        twin.plan(**conf).run()

        assert run.outcome("plan_apply") == outcome
        assert logged in run.log("plan_apply")
        assert ours.tables() == twin.tables()
    assert ours.sql("SELECT total FROM m.grandchild") == [(24 * (5 * 4 + 7 * 2),)]
    assert Project(tmp_path, connection=state).count("kept._environments") == 1


@pytest.fixture
def project(duck, clock):
    clock("2026-03-03 00:10")
    return duck(FAMILY, linter={"enabled": True, "rules": ["noselectstar"]}).plan()


UNIT_TEST = """
sums:
  model: m.grandchild
  inputs: {m.child: [{n: 1}, {n: 2}]}
  outputs: {query: [{total: %d}]}
"""


def test_a_failing_test_or_lint_rule_keeps_prod_untouched(airflow, project):
    before = project.tables()
    project.model("m.star", "kind FULL", "SELECT * FROM m.root")
    project.write("tests/test_sums.yaml", UNIT_TEST % 99)

    def deploy(dag, generator):
        checks = [generator.create_unit_test_task(dag), generator.create_lint_task(dag)]
        checks >> generator.create_plan_apply_task(dag)

    run = airflow.trigger(dag_of(lambda dag: deploy(dag, project.generator())))
    alone = airflow.trigger(dag_of(project.generator().create_plan_apply_task))

    assert re.search(r"(?s)unit test sums .*test_sums.yaml.*99.*3", run.error("unit_tests"))
    assert re.search(r"m\.star\.sql: noselectstar", run.error("lint"))
    assert "noselectstar" in alone.error("plan_apply")
    assert (run.state_of("plan_apply"), project.tables()) == ("upstream_failed", before)

    project.model("m.star", "kind FULL", "SELECT ts FROM m.root")
    project.write("tests/test_sums.yaml", UNIT_TEST % 3)
    airflow.trigger(dag_of(lambda dag: deploy(dag, project.generator()))).succeeded()
    assert project.count("m.star") == 48


def test_plan_only_and_skip_backfill_apply_nothing_and_false_as_text_is_false(airflow, project):
    project.model("m.new", *ticks())
    dag = dag_of(lambda dag: project.generator().create_plan_apply_task(dag, plan_only=True))

    assert airflow.trigger(dag).outcome("plan_apply") == "plan_only"
    assert (
        airflow.trigger(dag, {"plan_only": "false", "skip_backfill": "true"}).outcome("plan_apply")
        == "backfill_skipped"
    )
    assert "m.new" not in project.tables()
    assert airflow.trigger(dag, {"plan_only": "False"}).outcome("plan_apply") == "applied"
    assert project.count("m.new") == 48


@pytest.mark.parametrize(("scope", "rows"), [("changed", 48), ("all", 96)])
def test_backfill_scope(airflow, project, clock, scope, rows):
    project.model("m.new", *ticks())
    clock("2026-03-05 00:10")
    airflow.trigger(
        dag_of(project.generator(backfill_scope=scope).create_plan_apply_task)
    ).succeeded()
    assert project.count("m.new") == project.count("m.spare") == rows


def test_a_change_that_needs_a_decision_fails_with_what_to_do_and_uses_no_retry(
    airflow, duck, clock
):
    clock("2026-03-03 00:10")
    project = duck(FAMILY, plan={"auto_categorize_changes": {"sql": "off"}}).plan()
    project.model("m.spare", BY_TIME, ROOT_QUERY % "1::INT AS n")
    dag = dag_of(lambda dag: project.generator().create_plan_apply_task(dag, retries=3))

    undecided = airflow.trigger(dag)
    assert '{"forward_only": true}' in undecided.error("plan_apply")
    assert len(undecided.executed) == 1
    airflow.trigger(dag, {"forward_only": True}).succeeded()

    project.model("m.spare", *ticks("owner me"))
    dag = dag_of(project.generator().create_plan_apply_task)
    assert re.search(
        "(?s)drops column 'n'.*allow_destructive_models",
        airflow.trigger(dag, {"forward_only": True}).error("plan_apply"),
    )
    airflow.trigger(dag, {"forward_only": True, "allow_destructive_models": "spare"}).succeeded()
    assert len(project.sql("FROM m.spare")[0]) == 1


def test_the_replan_loads_the_project_only_if_something_may_have_changed(airflow, project):
    def loads(generator):
        run = airflow.trigger(dag_of(generator.create_plan_apply_task)).succeeded()
        return "Planning the whole project" in run.log("plan_apply")

    assert not loads(project.generator())
    project.sql("UPDATE sqlmesh._environments SET finalized_ts = NULL")
    assert loads(project.generator())
    project.write("sqlmesh-requirements.lock", "pandas==2.0\n")
    assert loads(project.generator())
    assert loads(project.generator(config_overrides={"after_all": ["SELECT 1"]}))
    outdated = project.generator(config_overrides={"after_all": ["SELECT 1"]})
    assert not loads(outdated)
    project.model("m.new", *ticks())
    assert loads(outdated)
    assert project.count("m.new") == 48


def test_restating_reloads_a_window_downstream_and_needs_models_and_a_start(airflow, duck, clock):
    clock("2026-03-04 00:10")
    project = duck(
        {**FAMILY, "m.root": (BY_TIME, ROOT_QUERY % "(SELECT n FROM raw.price)::INT AS n")}
    )
    project.sql("CREATE SCHEMA raw; CREATE TABLE raw.price AS SELECT 1 AS n")
    dag = dag_of(project.plan().generator().create_restate_task)
    project.sql("UPDATE raw.price SET n = 10")

    assert "needs both models and a start" in airflow.trigger(dag, {"models": "root"}).error(
        "restate"
    )
    run = airflow.trigger(
        dag, {"models": ["root"], "start": "2026-03-02", "end": "2026-03-02"}
    ).succeeded()

    assert project.sql("FROM m.grandchild") == [(24 * 12,)]
    assert len(run.xcom("restate")["models"]) == 3


def test_a_restatement_fails_if_a_named_model_does_not_run_and_reports_what_did(
    airflow, duck, clock
):
    clock("2026-03-06 00:10")
    project = duck({**FAMILY, "m.root": (f"{BY_TIME}, start '2026-03-04'", FAMILY["m.root"][1])})
    dag = dag_of(project.plan().generator().create_restate_task)
    early = {"start": "2026-03-01", "end": "2026-03-02"}

    for models in (["m.root"], ["m.root+", "m.spare"]):
        assert airflow.trigger(dag, {"models": models, **early}).error("restate") == (
            "Nothing was restated. m.root does not run for 2026-03-01 00:00 → 2026-03-03 00:00: "
            "it has 2026-03-04 00:00 → 2026-03-06 00:00. Give a window within that."
        )
    wide = airflow.trigger(dag, {"models": "m.*", **early}).succeeded()

    assert sorted(wide.xcom("restate")["models"]) == [
        f'"wh"."m"."{name}"' for name in ("child", "grandchild", "spare")
    ]
    assert "m.root does not run for" in wide.log("restate")


@pytest.mark.parametrize("order", [1, -1])
def test_a_plan_only_task_stays_so_beside_one_that_deploys(airflow, project, order):
    project.model("m.new", *ticks())
    generator = project.generator()
    with DAG("ops", schedule=None, start_date=moment("2026-01-01")) as dag:
        for name, plan_only in [("preview", True), ("apply", False)][::order]:
            generator.create_plan_apply_task(dag, name, plan_only=plan_only)
    dag.get_task("preview") >> dag.get_task("apply")

    # As Airflow's form sends it.
    run = airflow.trigger(dag, {key: dag.params[key] for key in dag.params})

    assert (run.outcome("preview"), run.outcome("apply")) == ("plan_only", "applied")


@pytest.mark.slow
def test_a_dag_on_a_virtual_environment_does_not_clean_that_environment_away(
    airflow, project, clock
):
    project.model("m.draft", *ticks())
    project.plan("mine", include_unmodified=True).plan("other")
    dag = project.dag(environment="mine", auto_replan_on_change=False, select="m.draft")

    for day in ("2026-03-20", "2026-03-21"):
        clock(f"{day} 00:10")
        assert airflow.tick(dag, day).succeeded().outcome("janitor") == "success"

    assert project.sql("SELECT name FROM sqlmesh._environments ORDER BY 1") == [
        ("mine",),
        ("prod",),
    ]
    assert project.count("m__mine.draft") == 20 * 24


@pytest.mark.slow
def test_audits_on_demand_and_as_tasks_fail_when_they_should(airflow, duck, clock):
    clock("2026-03-04 00:10")
    audit = "audits forall(criteria := (ts NOT IN (SELECT ts FROM raw.bad)))"
    project = duck({"m.a": ticks(audit), "m.b": reads("m.a")})
    project.sql("CREATE SCHEMA raw; CREATE TABLE raw.bad (ts TIMESTAMP)")
    generator = project.plan().generator(audit_tasks=True)
    project.sql("INSERT INTO raw.bad VALUES ('2026-03-01 05:00')")
    dag = dag_of(generator.create_audit_task)

    assert "forall on m.a (1 row)" in airflow.trigger(dag).error("audit")
    assert airflow.trigger(dag, {"start": "2026-03-02"}).outcome("audit") == "success"
    assert (
        airflow.trigger(dag_of(lambda d: generator.create_audit_task(d, blocking=False))).outcome(
            "audit"
        )
        == "warned"
    )
    assert airflow.tick(generator.build_dag(), "2026-03-04").outcome("_audit") == "success"
    project.sql("INSERT INTO raw.bad VALUES ('2026-03-03 05:00')")
    assert airflow.tick(generator.build_dag(), "2026-03-04").state == "failed"


@pytest.mark.slow
def test_the_janitor_works_in_the_run_that_crosses_midnight_and_its_failure_is_red(
    airflow, project, clock
):
    project.model("m.draft", *ticks())
    project.plan("dev")
    (project.path / "models/m.draft.sql").unlink()
    dag = project.dag(schedule_interval="@hourly", select="spare", interval_window="sqlmesh")
    clock("2026-03-20 02:00")

    assert airflow.tick(dag, "2026-03-19 23:00").outcome("janitor") == "not_due"
    assert project.count("sqlmesh._environments") == 2
    assert airflow.tick(dag, "2026-03-20 00:00").outcome("janitor") == "success"
    assert project.count("sqlmesh._environments") == 1

    project.sql("DROP TABLE sqlmesh._snapshots")
    assert airflow.trigger(dag_of(project.generator().create_janitor_task)).state == "failed"


def test_ignore_ttl_removes_the_tables_that_no_environment_uses_at_once(airflow, project, clock):
    project.model("m.spare", *reads("m.root"))
    project.plan()
    janitor = project.generator().create_janitor_task
    tables = "information_schema.tables WHERE table_name LIKE 'm__spare__%'"

    airflow.trigger(dag_of(janitor)).succeeded()
    assert project.count(tables) == 2
    airflow.trigger(dag_of(lambda dag: janitor(dag, ignore_ttl=True))).succeeded()
    assert project.count(tables) == 1


def test_the_health_check_lets_a_first_deploy_through_and_finds_what_is_wrong(airflow, duck, clock):
    clock("2026-03-02 00:10")
    project = duck({"m.a": ticks()})
    without_plan = project.dag(enable_health_check=True, auto_replan_on_change=False)

    assert "never deployed" in airflow.trigger(without_plan).error("health_check")
    airflow.trigger(project.dag(enable_health_check=True)).succeeded()
    project.sql("UPDATE sqlmesh._versions SET schema_version = schema_version - 1")
    assert "`sqlmesh migrate`" in airflow.trigger(without_plan).error("health_check")


@pytest.mark.slow
@pytest.mark.parametrize("start", ["2026-03-01", "2026-04-01"])
def test_a_plan_deploys_a_model_that_has_nothing_due_yet(airflow, duck, clock, start):
    own = f"cron '@monthly', start '{start}'"
    project = duck({"m.a": ticks(), "m.month": ticks(own)})
    clock("2026-03-02 00:10")
    airflow.trigger(project.dag()).succeeded()
    project.model("m.later", *ticks("start '2026-04-01'"))
    project.model("m.b", *reads("m.a"))
    airflow.trigger(project.dag()).succeeded()
    assert [project.count(f"m.{name}") for name in ("a", "b", "month", "later")] == [24, 24, 0, 0]
    clock("2026-04-02 00:10")
    airflow.trigger(project.dag()).succeeded()
    assert project.count("m.later") == 24
    assert project.count("m.month") == (0 if start == "2026-04-01" else 31 * 24)


@pytest.mark.slow
def test_a_backfill_that_was_stopped_resumes_with_the_missing_batches(airflow, duck, clock):
    kind = BY_TIME.replace(")", ", batch_size 1, batch_concurrency 1)")
    project = duck(
        {"m.a": (kind, f"SELECT ts::TIMESTAMP AS ts, v::INT AS v FROM raw.feed {IN_WINDOW}")}
    )
    project.sql("CREATE SCHEMA raw; CREATE TABLE raw.feed (ts TIMESTAMP, v TEXT)")
    clock("2026-03-02 00:10")
    project.plan().sql("INSERT INTO raw.feed VALUES ('2026-03-02', 1), ('2026-03-03', 'stop')")
    clock("2026-03-05 00:10")
    run = airflow.trigger(dag_of(project.generator().create_manual_backfill_task))
    assert run.state == "failed"
    project.sql("UPDATE raw.feed SET v = 2")

    run.clear().succeeded()

    assert project.sql("SELECT DAY(ts), v FROM m.a ORDER BY 1") == [(2, 1), (3, 2)]


@pytest.mark.slow
def test_a_plan_deploys_an_append_that_starts_later_beside_a_model_that_loads(airflow, duck, clock):
    clock("2026-03-02 00:10")
    project = duck({"m.a": ticks()}).plan()
    project.model("m.later", *reads("m.a", "start '2026-03-03'", "kind INCREMENTAL_UNMANAGED"))
    project.model("m.b", *reads("m.a"))
    airflow.trigger(project.dag()).succeeded()
    clock("2026-03-04 00:10")

    airflow.trigger(project.dag()).succeeded()

    assert (project.count("m.b"), project.count("m.later")) == (72, 24)


@pytest.mark.slow
def test_a_plan_that_fails_while_it_switches_views_gives_the_warehouses_error(airflow, duck, clock):
    properties, query = ticks()
    failing = "ON_VIRTUAL_UPDATE_BEGIN; SELECT ERROR('planted'); ON_VIRTUAL_UPDATE_END;"
    clock("2026-03-02 00:10")

    run = airflow.trigger(duck({"m.a": (properties, f"{query}; {failing}")}).dag())

    assert "planted" in run.error("plan_apply")

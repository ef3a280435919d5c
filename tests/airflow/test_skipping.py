"""The user's tasks after a model that lacks time of this run are skipped, and the run is green."""

import pytest

from sqlmesh_dag_generator import build_dag_groups
from sqlmesh_dag_generator.airflow_compat import DAG, EmptyOperator, PythonOperator
from tests.airflow.test_waiting import SIGNAL
from tests.support.projects import BY_TIME, carries, feed, millis, moment, reads, ticks
from tests.support.trouble import deploy

MODELS = {
    "m.a": carries("raw.feed", "signals (landed())"),
    "m.child": carries("m.a", "audits not_null(columns := ts)"),
    "m.view": carries("m.a", "cron '0 0 * * 1'", kind="kind VIEW"),
    "m.fine": ticks(),
}


@pytest.fixture
def late(duck, clock):
    """The signal of m.a is ready through March 1, and March 2 is due."""

    def make(models=MODELS, **settings):
        project, heard = duck(models), []
        project.write("signals/__init__.py", SIGNAL)
        clock("2026-03-02 00:10")
        feed(project, "2026-03-02").plan()
        clock("2026-03-03 00:10")
        settings.update(auto_replan_on_change=False, schedule="@daily")
        settings["on_warning_callback"] = lambda context: heard.extend(context["sqlmesh_warnings"])
        return project, settings, heard

    return make


def after(dag, task_id, *upstream, **arguments):
    task = PythonOperator(task_id=task_id, python_callable=lambda: None, dag=dag, **arguments)
    task.set_upstream([dag.get_task(each.replace("m.", "sqlmesh_wh_m_")) for each in upstream])
    return task


def states(run):
    return {key[4:]: state for key, state in run.states.items() if key.startswith("own_")}


def test_an_export_is_skipped_as_its_trigger_rule_says(airflow, late, mode):
    project, settings, heard = late()
    dag = project.dag(audit_tasks=True, **settings, **mode)
    skipped = {
        "export": ["m.a"],
        "child": ["m.child", "m.fine"],
        "audited": ["m.child__audit"],
        "view": ["m.view"],
        "all": ["sqlmesh_janitor"],
    }
    for name, upstream in skipped.items():
        after(dag, f"own_{name}", *upstream)
    mapped = PythonOperator.partial(task_id="own_mapped", python_callable=print, dag=dag)
    dag.get_task("sqlmesh_wh_m_a") >> mapped.expand(op_args=[[1], [2]])
    after(dag, "own_none_left", "m.a", "m.child", trigger_rule="none_failed_min_one_success")
    after(dag, "own_one_left", "m.a", "m.fine", trigger_rule="none_failed_min_one_success")
    after(dag, "own_anyway", "m.a", trigger_rule="none_failed")
    after(dag, "own_fine", "m.fine")

    run = airflow.tick(dag, "2026-03-03").succeeded()

    assert states(run) == {
        **dict.fromkeys([*skipped, "mapped", "none_left"], "skipped"),
        **dict.fromkeys(["one_left", "anyway", "fine"], "success"),
    }
    assert sorted((w["kind"], w["model"]) for w in heard) == [("held", "m.a"), ("held", "m.child")]
    assert "its signal landed is not ready" in heard[0]["message"]
    assert (run.state_of("m_a"), project.count("m.fine")) == ("success", 48)


@pytest.mark.slow
def test_clearing_the_model_once_it_is_ready_runs_the_export(airflow, late, mode):
    project, settings, _ = late()
    dag = project.dag(**settings, **mode)
    after(dag, "own_export", "m.child")
    after(dag, "own_all", "sqlmesh_janitor")
    run = airflow.tick(dag, "2026-03-03").succeeded()
    feed(project, "2026-03-03")

    run.clear(run.id("m_a"), *dag.get_task(run.id("m_a")).get_flat_relative_ids()).succeeded()

    assert (states(run), project.count("m.child")) == ({"export": "success", "all": "success"}, 48)


@pytest.mark.slow
@pytest.mark.parametrize("mark_skipped", [False, True])
def test_a_model_behind_a_skipped_task_records_nothing(airflow, late, mode, mark_skipped):
    project, settings, _ = late({**MODELS, "m.last": reads("m.fine")})
    dag = project.dag(mark_skipped=mark_skipped, **settings, **mode)
    after(dag, "own_transform", "m.a") >> dag.get_task("sqlmesh_wh_m_fine")

    airflow.tick(dag, "2026-03-03").succeeded()

    assert project.count("m.fine") == project.count("m.last") == 24


@pytest.mark.slow
def test_a_failure_after_the_skip_still_fails_the_run(airflow, late):
    query = f"{ticks()[1]} WHERE CASE WHEN DAY(ts) = 2 THEN ERROR('planted') ELSE TRUE END"
    project, settings, _ = late({**MODELS, "m.broken": (BY_TIME, query)})
    dag = project.dag(default_args={"retries": 0}, **settings)
    dag.get_task("sqlmesh_wh_m_child") >> dag.get_task("sqlmesh_wh_m_broken")
    after(dag, "own_export", "m.a", "sqlmesh_janitor")
    assert airflow.tick(dag, "2026-03-03").state == "failed"


@pytest.mark.slow
@pytest.mark.parametrize("fails", [False, True])
def test_in_a_group_with_no_janitor_the_last_model_before_a_task_skips_it(airflow, late, fails):
    project, settings, _ = late()
    groups = [
        {"dag_id": "first", "select": "m.child"},
        {"dag_id": "second", "select": "m.a m.fine"},
    ]
    groups[0]["schedule"], groups[1]["default_args"] = "@daily", {"retries": 0}
    dag = build_dag_groups(project.generator(dag_groups=groups, **settings).config)["second"]
    dag.get_task("sqlmesh_wh_m_fine")._pre_execute_hook = lambda context: 1 / (not fails)
    after(dag, "own_export", "m.a", "m.fine")

    run = airflow.tick(dag, "2026-03-03")

    expected = ("failed", "upstream_failed") if fails else ("success", "skipped")
    assert (run.state, run.states["own_export"]) == expected


@pytest.mark.slow
def test_the_run_task_skips_for_a_signal_and_for_a_model_that_is_not_deployed(airflow, late):
    project, settings, heard = late()
    project.model("m.new", *ticks())
    with DAG("whole", schedule="@daily", start_date=moment("2026-03-01")) as dag:
        for name in ("a", "new", "fine"):
            task = project.generator(**settings).create_run_task(
                dag, task_id=name, select=f"m.{name}"
            )
            task >> EmptyOperator(task_id=f"own_{name}")

    run = airflow.tick(dag, "2026-03-03").succeeded()

    assert states(run) == {"a": "skipped", "new": "skipped", "fine": "success"}
    assert sorted(w["model"] for w in heard if w["kind"] == "held") == ["m.a", "m.new"]


@pytest.mark.slow
def test_an_older_gap_and_an_unselected_model_skip_nothing(airflow, duck, clock):
    clock("2026-03-05 00:10")
    models = {"m.holed": ticks(), "m.child": reads("m.holed"), "m.a": MODELS["m.a"]}
    project = duck(models)
    project.write("signals/__init__.py", SIGNAL)
    deploy(project, "2026-03-05", (millis("2026-03-02"), millis("2026-03-03")))
    dag = project.dag(recovery={"mode": "warn"}, auto_replan_on_change=False, schedule="@daily")
    after(dag, "own_holed", "m.holed", "m.child")
    after(dag, "own_a", "m.a")
    clock("2026-03-06 00:10")

    assert states(airflow.tick(dag, "2026-03-06").succeeded()) == {
        "holed": "success",
        "a": "skipped",
    }
    assert {*states(airflow.trigger(dag, {"exclude": "m.a"}).succeeded()).values()} == {"success"}

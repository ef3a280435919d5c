"""`select` and `exclude` in a run's conf."""

import pytest

from sqlmesh_dag_generator.airflow_compat import DAG
from tests.support.projects import moment, reads, ticks

MODELS = {
    "m.base": ticks(),
    "m.money": reads("m.base", "tags finance, audits not_null(columns := ts)"),
    "m.ads": ticks("audits not_null(columns := ts)"),
}
START = moment("2026-01-01")


@pytest.fixture
def project(duck, clock):
    clock("2026-03-02 00:10")
    project = duck(MODELS).plan()
    clock("2026-03-03 00:10")
    return project


def counts(project):
    return [project.count(name) for name in MODELS]


@pytest.mark.slow
def test_a_narrowed_run_loads_its_selection_and_does_not_deploy(airflow, project, mode):
    project.model("m.new", *ticks("tags finance"))
    dag = project.dag(audit_tasks=True, **mode)

    run = airflow.trigger(dag, {"select": ["+tag:finance"], "exclude": "m.new"}).succeeded()

    assert {"select", "exclude"} <= {*dag.params}
    assert (counts(project), "m.new" in project.recorded()) == ([48, 48, 24], False)
    left_out = ("m_ads", "m_ads__audit", "m_new", "plan_apply")
    assert [run.outcome(task) for task in left_out] == ["not_selected"] * 4
    assert run.clear(run.id("m_ads")).outcome("m_ads") == "not_selected"
    airflow.trigger(dag, {"select": None, "exclude": [""]}).succeeded()
    assert (counts(project), project.count("m.new")) == ([48] * 3, 48)


@pytest.mark.slow
def test_a_parent_that_is_behind_is_filled_unless_it_is_excluded(airflow, project, mode):
    dag = project.dag(mark_skipped=True, **mode)

    run = airflow.trigger(dag, {"exclude": "m.base m.ads"}).succeeded()
    assert (run.outcome("m_money"), run.state_of("m_ads")) == ("waiting_on_upstream", "skipped")
    assert counts(project) == [24] * 3
    airflow.trigger(dag, {"select": "m.money"}).succeeded()
    assert counts(project) == [48, 48, 24]


@pytest.mark.parametrize("deploys", [True, False])
def test_a_selector_that_matches_nothing_fails_the_run_at_its_start(airflow, project, deploys):
    dag, first = project.dag(auto_replan_on_change=deploys), "plan_apply" if deploys else "start"
    wrong = {
        "Did you mean tag:finance?": {"select": "m.ads tag:finanse"},
        "Did you mean m.ads?": {"exclude": ["m.adds"]},
        "leave no model": {"select": "m.ads", "exclude": "m.*"},
        "should be a list": {"select": [1]},
        **({"does not deploy": {"select": "m.ads", "force_deploy": True}} if deploys else {}),
    }
    for words, conf in wrong.items():
        run = airflow.trigger(dag, conf)
        assert (run.state, run.executed[-1]) == ("failed", "sqlmesh_start")
        assert words in run.error(first)
    assert counts(project) == [24] * 3


def test_among_several_tasks_and_projects_a_selector_need_match_in_only_one(airflow, project, duck):
    other = duck({"o.x": ticks()}, "other").plan(execution_time="2026-03-02")
    with DAG("both", schedule=None, start_date=START) as dag:
        other.generator(task_id_prefix="other").create_tasks_in_dag(dag)
        for name in ("ads", "base"):
            project.generator().create_run_task(dag, name, select=f"m.{name}")

    run = airflow.trigger(dag, {"select": "m.ads"}).succeeded()

    assert (run.outcome("o_x"), run.outcome("base")) == ("not_selected", "not_selected")
    assert (counts(project), other.count("o.x")) == ([24, 24, 48], 24)


def test_a_param_of_the_users_that_is_called_select_keeps_its_meaning(airflow, project):
    with DAG("own", schedule=None, start_date=START, params={"select": "SELECT 1"}) as dag:
        project.generator().create_tasks_in_dag(dag)

    airflow.trigger(dag, {"select": "SELECT 2"}).succeeded()

    assert counts(project) == [48] * 3

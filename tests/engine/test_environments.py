"""Tasks that work in an environment of their own, as for a pull request."""

import pytest

from sqlmesh_dag_generator import ConfigError
from sqlmesh_dag_generator.airflow_compat import DAG
from tests.support.projects import carries, feed, moment

AUDITED = "audits forall(criteria := (v > 0))"
MODELS = {
    "m.a": carries("raw.feed"),
    "m.b": carries("m.a", AUDITED),
    "m.other": carries("raw.feed", "audits forall(criteria := (v > 5), blocking := false)"),
}
PR = "pr_{{ dag_run.conf.pr }}"


@pytest.fixture
def project(duck, clock):
    clock("2026-03-03 00:10")
    return feed(duck(MODELS), "2026-03-09").plan()


def change(project, name, value):
    properties, query = MODELS[name]
    project.model(name, properties, query.replace("v::INT", f"({value})::INT"))


def dag_of(*makers, dag_id="pr", **arguments):
    with DAG(dag_id, schedule=None, start_date=moment("2026-01-01"), **arguments) as dag:
        tasks = [make(dag) for make in makers]
    for before, after in zip(tasks, tasks[1:]):
        before >> after
    return dag


def building(generator, environment=PR):
    return dag_of(
        lambda dag: generator.create_plan_apply_task(dag, environment=environment),
        lambda dag: generator.create_audit_task(dag, environment=environment),
    )


def views(project, schema):
    return sorted(name for name in project.tables() if name.startswith(f"{schema}."))


def test_a_pull_request_is_built_audited_and_expired_apart_from_prod(airflow, project):
    prod = project.tables()
    run = airflow.trigger(building(project.generator()), {"pr": 11}).succeeded()
    assert (run.outcome("audit"), project.tables()) == ("no_audits", prod)

    change(project, "m.a", "v + 1")
    generator = project.generator()
    run = airflow.trigger(building(generator), {"pr": 12}).succeeded()
    assert views(project, "m__pr_12") == ["m__pr_12.a", "m__pr_12.b"]
    assert project.sql("SELECT DISTINCT v FROM m__pr_12.b") == [(2,)]
    assert list(run.xcom("audit")["audits"]) == ['"wh"."m"."b"']

    change(project, "m.a", "-v")
    run = airflow.trigger(building(project.generator()), {"pr": 12})
    assert (run.state, "audit forall found" in run.error("plan_apply")) == ("failed", True)

    closing = dag_of(
        lambda dag: generator.create_invalidate_task(dag, environment=PR),
        generator.create_janitor_task,
    )
    airflow.trigger(closing, {"pr": 12}).succeeded()
    assert project.tables() == prod
    assert airflow.trigger(closing, {"pr": 12}).outcome("invalidate") == "not_deployed"


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["plan_apply", "audit", "run", "invalidate"])
def test_a_template_that_renders_empty_or_as_prod_touches_nothing(airflow, project, clock, kind):
    change(project, "m.a", "v + 1")
    before, create = project.tables(), getattr(project.generator(), f"create_{kind}_task")
    dag = dag_of(lambda dag: create(dag, environment="{{ dag_run.conf.get('env') }}"))
    clock("2026-03-04 00:10")

    for name, words in ((None, "nothing"), (" ", "nothing"), (" PROD", "prod")):
        assert f"which renders as {words}" in airflow.trigger(dag, {"env": name}).error(kind)
    assert project.tables() == before


@pytest.mark.slow
def test_prod_is_never_expired_and_default_args_choose_no_environment(airflow, project):
    generator = project.generator()
    for environment in (None, "Prod"):
        with pytest.raises(ConfigError, match="never expires prod"):
            dag_of(lambda dag: generator.create_invalidate_task(dag, environment=environment))  # noqa: B023
    change(project, "m.a", "v + 1")
    plan = project.generator().create_plan_apply_task

    airflow.trigger(dag_of(plan, default_args={"environment": "production"})).succeeded()

    assert project.sql("SELECT DISTINCT v FROM m.b") == [(2,)]


def test_a_plan_with_a_selection_deploys_those_changes_and_all_that_they_reach(airflow, project):
    change(project, "m.a", "v + 1")
    change(project, "m.other", "v + 1")
    create = project.generator().create_plan_apply_task
    dag = dag_of(lambda dag: create(dag, select="{{ dag_run.conf.only }}"))

    assert "renders as nothing" in airflow.trigger(dag, {"only": ""}).error("plan_apply")
    airflow.trigger(dag, {"only": "m.a"}).succeeded()

    assert [project.sql(f"SELECT MAX(v), COUNT(*) FROM {name}") for name in MODELS] == [
        [(2, 48)],
        [(2, 48)],
        [(1, 48)],
    ]


def test_a_run_task_loads_its_own_environment_and_announces_nothing(airflow, project, clock):
    change(project, "m.b", "v + 1")
    project.plan("pr_1")
    generator = project.generator(emit_datasets=True)
    clock("2026-03-04 00:10")

    run = airflow.trigger(
        dag_of(lambda dag: generator.create_run_task(dag, select="m.b", environment=PR)), {"pr": 1}
    )

    assert run.succeeded().asset_events() == {}
    assert (project.count("m__pr_1.b"), project.count("m.b")) == (72, 48)


def test_a_model_that_prod_lacks_is_audited_with_a_graph_from_state(airflow, project):
    generator = project.generator(graph_source="deployed")
    project.model("m.new", *carries("m.a", "audits forall(criteria := (v > 5), blocking := false)"))

    run = airflow.trigger(building(generator), {"pr": 12}).succeeded()

    assert list(run.xcom("audit")["audits"]) == ['"wh"."m"."new"']

"""`create_run_task`: one task that is a whole run."""

from sqlmesh_dag_generator.airflow_compat import DAG
from tests.airflow.test_together import FRAGILE, TICK, deployed
from tests.support.projects import moment, reads, ticks

MODELS = {"m.a": ticks(), "m.b": reads("m.a"), "m.bad": FRAGILE, "m.below": reads("m.bad")}


def dag_of(project, settings=None, **arguments):
    with DAG("whole", schedule="@daily", start_date=moment("2026-01-01")) as dag:
        project.generator(**(settings or {})).create_run_task(dag, **arguments)
    return dag


def test_it_loads_what_sqlmesh_run_would_between_the_projects_statements(airflow, duck):
    statements = {
        f"{when}_all": [f"INSERT INTO raw.done VALUES ({n})"]
        for n, when in enumerate(["before", "after"])
    }
    project = deployed(duck, MODELS, **statements)
    project.sql("DELETE FROM raw.done")
    twin = project.twin()
    twin.run(end="2026-03-04")
    dag = dag_of(project, {"emit_datasets": True})

    run = airflow.tick(dag, "2026-03-05").succeeded()

    assert (project.tables(), project.recorded()) == (twin.tables(), twin.recorded())
    assert len(run.xcom("sqlmesh_run")["models"]) == len(run.asset_events()) == 4
    assert airflow.tick(dag, "2026-03-04").succeeded().outcome("sqlmesh_run") == "not_due"
    assert project.sql("SELECT n FROM raw.done") == [(0,), (1,)]
    assert "since sqlmesh_run was cleared" in run.clear().succeeded().log("sqlmesh_run")
    assert project.sql("SELECT n FROM raw.done") == [(0,), (1,)] * 2


def test_it_is_red_if_a_model_fails_and_loads_all_that_is_not_below_that(airflow, duck):
    project = deployed(duck, MODELS)
    project.sql("INSERT INTO raw.faults VALUES (1)")

    run = airflow.tick(dag_of(project), TICK)

    assert run.state == "failed"
    assert "m.bad failed in 2026-03-02" in run.error("sqlmesh_run")
    assert "Not tried because of that: wh.m.below" in run.error("sqlmesh_run")
    assert [project.count(name) for name in MODELS] == [48, 48, 24, 24]


def test_a_signal_that_raises_stops_no_other_model(airflow, duck):
    project = duck({"m.a": ticks("signals (broken())"), "m.b": ticks(), "m.c": ticks()})
    signal = "@signal()\ndef broken(batch):\n    return bool(1 / (batch[-1][0].day - 2))\n"
    project.write("signals/__init__.py", f"from sqlmesh import signal\n{signal}")

    run = airflow.tick(dag_of(project.plan(execution_time="2026-03-02")), TICK)

    assert "division by zero" in run.error("sqlmesh_run")
    assert [project.count(f"m.{name}") for name in "abc"] == [24, 48, 48]


def test_select_and_exclude_are_templates_that_narrow_it(airflow, duck):
    project = deployed(duck, MODELS)

    airflow.tick(dag_of(project, select="{{ 'm.' ~ '*' }}", exclude="m.bad+"), TICK).succeeded()
    assert [project.count(name) for name in MODELS] == [48, 48, 24, 24]

    for select, words in {"m.belwo": "Did you mean", "{{ '' }}": "renders as nothing"}.items():
        assert words in airflow.tick(dag_of(project, select=select), TICK).error("sqlmesh_run")
    assert project.count("m.bad") == 24

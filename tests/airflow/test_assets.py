"""Each load of a model is announced once, whichever task did the loading."""

import uuid

import pytest

from sqlmesh_dag_generator import SQLMeshModelOperator, build_dag_groups, is_airflow_3
from sqlmesh_dag_generator.airflow_compat import DAG, EmptyOperator, PythonOperator
from tests.support.projects import moment, reads, ticks

DAY = "2026-03-03"
SECOND_DAY = [["2026-03-02T00:00:00+00:00", "2026-03-03T00:00:00+00:00"]]


class Events:
    """Those of m.a, under a URI that no other test has."""

    def __init__(self):
        self.settings = {"dataset_uri_prefix": f"sqlmesh://{uuid.uuid4().hex}/"}

    def intervals(self):
        from airflow.utils.session import create_session

        if is_airflow_3():
            from airflow.models.asset import AssetEvent as Event
        else:
            from airflow.models.dataset import DatasetEvent as Event
        uri = self.settings["dataset_uri_prefix"] + "m.a"
        with create_session() as session:
            found = session.query(Event).order_by(Event.id)
            return [event.extra["intervals"] for event in found if event.uri == uri]


@pytest.fixture
def project(duck, clock):
    clock("2026-03-02 00:10")
    project = duck({"m.a": ticks(), "m.b": reads("m.a"), "m.c": reads("m.a")}).plan()
    clock(f"{DAY} 00:10")
    return project


@pytest.fixture
def events():
    return Events()


@pytest.mark.slow
def test_the_owner_announces_what_a_none_group_loaded_for_it(airflow, project, events, mode):
    groups = [
        {"dag_id": "owner", "select": "m.a"},
        {"dag_id": "eager", "select": "m.b", "wait_for_upstream": "none"},
        {"dag_id": "follower", "select": "m.c", "wait_for_upstream": "dataset"},
    ]
    generator = project.generator(dag_groups=groups, **events.settings, **mode)
    dags = build_dag_groups(generator.config, generator)

    airflow.tick(dags["eager"], DAY).succeeded()
    assert (project.count("m.a"), events.intervals()) == (48, [])
    airflow.tick(dags["owner"], DAY).succeeded()
    airflow.trigger(dags["owner"]).succeeded()

    assert events.intervals() == [SECOND_DAY]


def test_a_cleared_task_that_loads_nothing_announces_nothing(airflow, project, events, mode):
    dag = project.dag(select="m.a", emit_datasets=True, on_clear="keep", **events.settings, **mode)

    run = airflow.tick(dag, DAY).succeeded()
    run.clear(run.id("m_a")).succeeded().clear().succeeded()

    assert events.intervals() == [SECOND_DAY]


@pytest.mark.slow
@pytest.mark.parametrize("retries", [0, 1])
def test_a_task_that_fails_after_its_load_leaves_the_event_to_a_retry_or_the_next_run(
    airflow, project, events, mode, retries
):
    tries = iter([0])
    overrides = [{"post_execute": lambda *_: 1 / next(tries, 1)}]
    settings = {"default_args": {"retries": retries, "retry_delay": 0}, **events.settings, **mode}
    dag = project.dag(select="m.a", emit_datasets=True, task_overrides=overrides, **settings)

    run = airflow.tick(dag, DAY)
    assert (run.state, len(events.intervals())) == (["failed", "success"][retries], retries)
    for _ in range(2):
        # Parsed again, as in each task's process.
        dag = project.dag(select="m.a", emit_datasets=True, mark_skipped=True, **settings)
        airflow.trigger(dag).succeeded()

    assert events.intervals() == [SECOND_DAY]


@pytest.mark.slow
def test_the_owner_announces_a_deploy_and_a_backfill_from_another_file(airflow, project, events):
    target = uuid.uuid4().hex
    with DAG(target, schedule=None, start_date=moment("2026-01-01")) as export:
        EmptyOperator(task_id="nothing")
    airflow.register(export)
    settings = {"emit_datasets": True, "model_triggers": {"m.a": {"dag_id": target}}}

    def run_the_owner():
        dag = project.dag(select="m.a", auto_replan_on_change=False, **settings, **events.settings)
        airflow.trigger(dag, as_of="2026-03-02").succeeded()
        return len(events.intervals()), len(airflow.runs_of(target))

    def elsewhere(kind):
        with DAG(kind, schedule=None, start_date=moment("2026-01-01")) as dag:
            getattr(project.generator(), f"create_{kind}_task")(dag)
        airflow.trigger(dag).succeeded()

    assert run_the_owner() == (0, 0)
    elsewhere("manual_backfill")
    assert run_the_owner() == run_the_owner() == (1, 1)
    project.model("m.a", ticks()[0], f"{ticks()[1]} WHERE HOUR(ts) < 12")
    elsewhere("plan_apply")
    assert run_the_owner() == run_the_owner() == (2, 2)


def new_dag(name, schedule=None):
    return DAG(name, schedule=schedule, start_date=moment("2026-01-01"))


def failing_on(*calls):
    """Returns a function that raises on these calls, counted from 1."""
    numbers = iter(range(1, 100))
    return lambda *_: 1 / (next(numbers) not in calls)


@pytest.mark.slow
def test_a_clear_announces_what_the_failed_task_had_loaded(airflow, project, events, mode):
    overrides = [{"post_execute": failing_on(1)}]
    dag = project.dag(
        select="m.a", emit_datasets=True, task_overrides=overrides, **events.settings, **mode
    )
    run = airflow.tick(dag, DAY)
    assert (run.state, events.intervals()) == ("failed", [])

    run.clear(*(task for task, state in run.states.items() if state != "success")).succeeded()

    assert events.intervals() == [SECOND_DAY]


@pytest.mark.slow
def test_a_green_run_that_is_cleared_and_then_fails_is_not_announced_again(
    airflow, project, events
):
    # Otherwise the ingest of the last run would reload the day, which is announced too.
    generator = project.generator(
        select="m.a", emit_datasets=True, on_clear="keep", **events.settings
    )
    dag = generator.build_dag()
    ingest = PythonOperator(task_id="ingest", python_callable=failing_on(2), dag=dag)
    ingest >> generator.select_tasks("m.a")

    assert airflow.tick(dag, DAY).succeeded().clear().state_of("m_a") == "upstream_failed"
    airflow.trigger(dag).succeeded()

    assert events.intervals() == [SECOND_DAY]


@pytest.mark.slow
@pytest.mark.parametrize("owner", ["run_task", "by_hand"])
def test_without_a_start_task_the_next_run_announces_too(airflow, project, events, owner):
    hook = {"post_execute": failing_on(1)}
    with new_dag("alone") as dag:
        if owner == "run_task":
            generator = project.generator(emit_datasets=True, **events.settings)
            generator.create_run_task(dag, select="m.a", **hook)
        else:
            uri = events.settings["dataset_uri_prefix"] + "m.a"
            SQLMeshModelOperator(
                task_id="a", model="m.a", project_path=project.path, asset_uri=uri, **hook
            )

    states = [airflow.trigger(dag).state for _ in range(3)]

    assert (states, events.intervals()) == (["failed", "success", "success"], [SECOND_DAY])


@pytest.mark.slow
def test_a_new_model_that_another_dag_deployed_is_announced_by_its_owner(
    airflow, duck, events, clock
):
    clock(f"{DAY} 00:10")
    project = duck({"m.a": ticks(), "m.b": ticks()})
    airflow.tick(project.dag(dag_id="marts", select="m.b"), DAY).succeeded()

    core = project.dag(dag_id="core", select="m.a", emit_datasets=True, **events.settings)
    airflow.tick(core, DAY).succeeded()

    assert events.intervals() == [[["2026-03-01T00:00:00+00:00", SECOND_DAY[0][1]]]]


@pytest.mark.slow
def test_a_load_after_the_runs_trigger_has_fired_is_left_to_the_next_run(airflow, project):
    target = uuid.uuid4().hex
    with new_dag(target) as export:
        EmptyOperator(task_id="nothing")
    airflow.register(export)
    dag = project.dag(select="m.a", on_clear="restate", model_triggers={"m.a": target})

    airflow.tick(dag, DAY).succeeded().clear().succeeded()
    counts = [len(airflow.runs_of(target))]
    for _ in range(2):
        airflow.trigger(dag).succeeded()
        counts.append(len(airflow.runs_of(target)))

    assert counts == [1, 2, 2]

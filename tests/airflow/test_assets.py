"""Each load of a model is announced once, whichever task did the loading."""

import uuid

import pytest

from sqlmesh_dag_generator import build_dag_groups, is_airflow_3
from sqlmesh_dag_generator.airflow_compat import DAG, EmptyOperator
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
    dag = project.dag(select="m.a", emit_datasets=True, **events.settings, **mode)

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

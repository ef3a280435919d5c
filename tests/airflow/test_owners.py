"""A model has one owner, its task. Other tasks and other DAGs load it only as that one would."""

import uuid
from datetime import timedelta

import pytest

from sqlmesh_dag_generator import SQLMeshModelOperator, build_dag_groups
from sqlmesh_dag_generator.airflow_compat import DAG, PythonOperator
from tests.engine.test_concurrency import DEPLOYED, SLOW, sleepers
from tests.support.projects import BY_TIME, FAILS_AT_2, HOURS, IN_WINDOW, feed, moment, reads, ticks
from tests.support.workers import Workers, load

DAY = "2026-03-03"
REGION = """
import os
from sqlglot import exp
from sqlmesh import macro

@macro()
def region(evaluator):
    return exp.Literal.string(os.environ.get("REGION", "none"))
"""


def new_dag(name="mine", schedule="@daily"):
    return DAG(name, schedule=schedule, start_date=moment("2026-01-01"))


class TwoDags:
    """`core` ingests raw.feed and loads m.a. `marts` comes from another generator."""

    def __init__(self, duck, airflow, clock, mode, more=None):
        self.airflow, self.clock, self.mode = airflow, clock, mode
        models = {"m.a": reads("raw.feed"), "m.b": reads("m.a"), **(more or {})}
        clock("2026-03-02 00:10")
        self.project = feed(duck(models), "2026-03-01 23:00").plan()
        self.through = "2026-03-01 23:00"

    def core(self, select="m.a", **settings):
        generator = self.project.generator(dag_id="core", select=select, **self.mode, **settings)
        dag = generator.build_dag()
        ingest = PythonOperator(task_id="slow_ingest", python_callable=self.ingest, dag=dag)
        ingest >> generator.select_tasks("source:raw.feed")
        return dag

    def ingest(self):
        feed(self.project, self.through)

    def marts(self, select="m.b", **settings):
        return self.project.dag(dag_id="marts", select=select, **self.mode, **settings)

    def tick(self, dag, day):
        self.through = f"{moment(day) - timedelta(hours=1):%Y-%m-%d %H:%M}"
        self.clock(moment(day) + timedelta(minutes=10))
        return self.airflow.tick(dag, day)

    def rows(self):
        return self.project.count("m.a"), self.project.count("m.b")


@pytest.fixture
def two(duck, airflow, clock, mode):
    return TwoDags(duck, airflow, clock, mode)


def test_a_child_waits_for_the_dag_that_owns_its_parent(two, clock):
    two.tick(two.core(), "2026-03-02").succeeded()

    early = two.tick(two.marts(), DAY)
    assert (early.state_of("m_b"), two.rows()) == ("up_for_reschedule", (24, 24))
    assert "Waiting for the DAG core, without holding a worker" in early.log("m_b")
    two.tick(two.core(), DAY).succeeded()
    clock(f"{DAY} 00:20")

    assert (early.finish().succeeded().outcome("m_b"), two.rows()) == ("success", (48, 48))


@pytest.mark.slow
def test_a_child_whose_parent_never_comes_is_red_with_the_fix(two, clock):
    two.tick(two.core(), "2026-03-02").succeeded()
    run = two.tick(two.marts(default_args={"retries": 2}), DAY)
    clock(f"{DAY} 01:05")
    assert run.finish().state_of("m_b") == "up_for_reschedule"
    clock(f"{DAY} 01:15")

    assert (run.finish().state, two.rows()) == ("failed", (24, 24))
    assert "gave up waiting after 60 min for the DAG core: m.a lacks" in run.error("m_b")
    assert "select it in this DAG too" in run.error("m_b")


@pytest.mark.slow
@pytest.mark.parametrize("how", ["never_claimed", "deselected", "lapsed", "selected_too"])
def test_a_parent_that_no_other_dag_owns_is_filled(duck, airflow, clock, how):
    two = TwoDags(duck, airflow, clock, {}, {"m.other": ticks()})
    if how != "never_claimed":
        two.tick(two.core(), "2026-03-02").succeeded()
    if how == "deselected":
        two.tick(two.core("m.other"), "2026-03-02").succeeded()
    day, days = ("2026-04-04", 34) if how == "lapsed" else (DAY, 2)
    feed(two.project, "2026-04-30")
    marts = two.marts("+m.b" if how == "selected_too" else "m.b", interval_window="sqlmesh")

    two.tick(marts, day).succeeded()

    assert two.rows() == (24 * days, 24 * days)


@pytest.mark.slow
def test_the_wait_goes_through_unowned_models_and_views_but_not_for_a_view_of_models(
    duck, airflow, clock
):
    view = "kind VIEW"
    more = {
        "m.below": reads("m.b"),
        "m.raw_view": reads("raw.feed", kind=view),
        "m.from_raw_view": reads("m.raw_view"),
        "m.free": ticks(),
        "m.free_view": reads("m.free", kind=view),
        "m.from_free_view": reads("m.free_view"),
    }
    two = TwoDags(duck, airflow, clock, {}, more)
    two.tick(two.core("m.a m.raw_view m.free_view"), "2026-03-02").succeeded()

    run = two.tick(two.marts("m.below m.from_*"), DAY)

    assert {run.state_of(name) for name in ("below", "from_raw_view")} == {"up_for_reschedule"}
    assert (two.rows(), two.project.count("m.from_free_view")) == ((24, 24), 48)


@pytest.mark.slow
@pytest.mark.parametrize("owner", ["run_task", "by_hand"])
def test_a_run_task_and_an_operator_by_hand_own_their_models_and_wait_for_others(
    duck, airflow, clock, owner
):
    two = TwoDags(duck, airflow, clock, {})

    def dag_of(name, model):
        with new_dag(name) as dag:
            if owner == "run_task":
                two.project.generator().create_run_task(dag, "work", select=model)
            else:
                SQLMeshModelOperator(task_id="work", model=model, project_path=two.project.path)
        return dag

    core, marts = dag_of("core", "m.a"), dag_of("marts", "m.b")
    PythonOperator(task_id="in", python_callable=two.ingest, dag=core) >> core.get_task("work")
    two.tick(core, "2026-03-02").succeeded()

    early = two.tick(marts, DAY)
    assert (early.state_of("work"), two.rows()) == ("up_for_reschedule", (24, 24))
    two.tick(core, DAY).succeeded()
    clock(f"{DAY} 00:20")
    early.finish().succeeded()
    assert two.rows() == (48, 48)

    late = two.tick(marts, "2026-03-04")
    clock("2026-03-04 01:15")
    assert "after 60 min for the DAG core" in late.finish().error("work")


@pytest.mark.slow
def test_no_plan_backfill_or_none_group_gets_ahead_of_another_files_ingest(duck, airflow, clock):
    two = TwoDags(duck, airflow, clock, {})
    two.tick(two.core(), "2026-03-02").succeeded()
    group = {"dag_id": "eager", "select": "m.b", "wait_for_upstream": "none"}
    generator = two.project.generator(dag_groups=[group], backfill_scope="all")
    with new_dag("fill", None) as backfill:
        two.project.generator().create_manual_backfill_task(backfill)

    eager = two.tick(build_dag_groups(generator.config, generator)["eager"], DAY)
    asked = airflow.trigger(backfill, {"models": "m.b"})

    assert "must wait: m.a lacks 2026-03-02 00:00 → 2026-03-03 00:00" in eager.log("m_b")
    assert "name it in models too" in asked.error("manual_backfill")
    assert two.project.recorded()["m.a"] == ["03-01 00:00/03-02 00:00"]


@pytest.mark.slow
def test_a_new_parent_behind_another_dags_ingest_is_waited_for_before_it_is_claimed(two, clock):
    two.tick(two.core("m.a*"), "2026-03-02").succeeded()
    two.project.model("m.a2", *reads("raw.feed"))
    two.project.model("m.b2", *reads("m.a2"))

    early = two.tick(two.marts("m.b2"), DAY)
    assert "Waiting for the DAG core" in early.log("m_b2")
    two.tick(two.core("m.a*"), DAY).succeeded()
    clock(f"{DAY} 00:20")

    assert (early.finish().state, two.project.count("m.b2")) == ("success", 48)


@pytest.mark.slow
def test_an_unowned_parent_is_filled_once_the_other_dag_has_run_its_ingest(duck, airflow, clock):
    two = TwoDags(duck, airflow, clock, {}, {"m.own": reads("raw.feed")})
    two.tick(two.core("m.own"), "2026-03-02").succeeded()

    early = two.tick(two.marts(), DAY)
    assert (early.state_of("m_b"), two.rows()) == ("up_for_reschedule", (24, 24))
    two.tick(two.core("m.own"), DAY).succeeded()
    clock(f"{DAY} 00:20")

    assert (early.finish().state, two.rows()) == ("success", (48, 48))


@pytest.mark.slow
def test_another_dags_plan_leaves_a_new_model_whose_source_is_empty(duck, airflow, clock):
    two = TwoDags(duck, airflow, clock, {}, {"m.own": ticks()})
    two.tick(two.core(), "2026-03-02").succeeded()
    two.project.sql("CREATE TABLE raw.new (ts TIMESTAMP)")
    two.project.model("m.new", *reads("raw.new"))

    two.tick(two.marts("m.own"), DAY).succeeded()

    assert two.project.recorded()["m.new"] == []


@pytest.mark.slow
def test_a_backfill_with_no_conf_does_not_get_ahead_of_an_ingest(duck, airflow, clock):
    two = TwoDags(duck, airflow, clock, {}, {"m.own": ticks()})
    two.tick(two.core("m.a m.b"), "2026-03-02").succeeded()
    with new_dag("fill", None) as backfill:
        two.project.generator().create_manual_backfill_task(backfill)
    clock(f"{DAY} 00:05")

    airflow.trigger(backfill).succeeded()
    two.tick(two.core("m.a m.b"), DAY).succeeded()

    assert (two.rows(), two.project.count("m.own")) == ((48, 48), 48)


def test_recovery_runs_in_the_models_pool_and_leaves_a_model_with_other_settings(
    airflow, duck, clock, mode
):
    clock("2026-03-02 00:10")
    own = {"pool": "big", "queue": "big", "pool_slots": 3, "depends_on_past": True}
    project = duck({f"m.{name}": ticks() for name in ["plain", *own]}).plan()
    overrides = [{"select": f"m.{key}", key: value} for key, value in own.items()]
    dag = project.dag(dag_id=uuid.uuid4().hex, pool="dwh", task_overrides=overrides, **mode)
    clock("2026-03-05 00:10")

    run = airflow.tick(dag, "2026-03-05").succeeded()

    if "sqlmesh_load" in dag.task_ids:
        assert dag.get_task("sqlmesh_load").pool == "dwh"
        assert [name for name in own if "took this model up" in run.log(f"m_{name}")] == []
        assert "took this model up" in run.log("m_plain")
    else:
        assert dag.get_task("sqlmesh_recovery_backfill").pool == "dwh"
        assert list(run.xcom("recovery_backfill")["models"]) == ['"wh"."m"."plain"']
    assert {project.count(f"m.{name}") for name in ["plain", *own]} == {96}


@pytest.mark.slow
@pytest.mark.parametrize("asker", ["recovery", "child"])
def test_whichever_task_loads_a_model_applies_its_timeout(airflow, pg, asker, mode):
    project = pg({"m.slow": (BY_TIME, SLOW[1]), "m.child": reads("m.slow")})
    project.sql("CREATE SCHEMA raw; CREATE TABLE raw.pace AS SELECT 0.0::FLOAT AS seconds")
    project.plan(**DEPLOYED).sql("UPDATE raw.pace SET seconds = 12")
    limit = [{"select": "m.slow", "execution_timeout": timedelta(seconds=2)}]
    dag = project.dag(auto_replan_on_change=False, task_overrides=limit, **mode)

    if asker == "recovery":
        filler = "sqlmesh_load" if "sqlmesh_load" in dag.task_ids else "recovery_backfill"
        said = airflow.tick(dag, "2026-03-05").log(filler)
    else:
        said = airflow.trigger(dag, {"select": "m.child"}, as_of="2026-03-05").error("child")

    assert "m.slow was stopped: it took longer than its execution_timeout of 2.0 s" in said
    assert (sleepers(project), project.count("m.slow")) == (0, 24)


def test_a_model_is_loaded_with_its_own_params(airflow, duck, clock, mode):
    clock("2026-03-02 00:10")
    model = BY_TIME, f"SELECT ts::TIMESTAMP AS ts, @region()::TEXT AS region FROM {HOURS}"
    project = duck({"m.eu": model, "m.us": model})
    project.write("macros/region.py", REGION)
    dag = project.plan().dag(
        auto_replan_on_change=False,
        task_env_vars={"REGION": "{{ params.get('region', 'us') }}"},
        task_overrides=[{"select": "m.eu", "params": {"region": "eu"}}],
        **mode,
    )
    clock("2026-03-05 00:10")

    airflow.tick(dag, "2026-03-05").succeeded()

    for name in ("eu", "us"):
        found = project.sql(
            f"SELECT region, COUNT(*) FROM m.{name} WHERE ts >= '2026-03-02' GROUP BY 1"
        )
        assert found == [(name, 72)]


def test_a_restatement_loads_nothing_upstream(airflow, duck, clock, mode):
    clock("2026-03-02 00:10")
    total = (
        "kind FULL",
        "SELECT COUNT(*)::INT AS n, (SELECT MAX(v) FROM raw.feed)::INT AS v FROM m.a",
    )
    project = feed(
        duck({"m.a": reads("raw.feed"), "m.total": total, "m.other": ticks()}), "2026-03-01 23:00"
    )
    watch = {"select": "raw.feed", "column": "ts", "lag_minutes": 60}
    generator = project.plan().generator(sources=watch, **mode)
    with new_dag("restate", None) as restate:
        generator.create_restate_task(restate)
    clock(f"{DAY} 00:10")
    assert airflow.tick(generator.build_dag(), DAY).state_of("raw_feed") == "up_for_reschedule"
    feed(project, "2026-03-01 23:00", version=2)

    conf = {"models": "m.total", "start": "2026-03-01", "end": "2026-03-02"}
    airflow.trigger(restate, conf).succeeded()

    assert project.recorded()["m.a"] == ["03-01 00:00/03-02 00:00"]
    assert project.sql("FROM m.total") == [(24, 2)]


@pytest.mark.slow
def test_a_restatement_that_fails_leaves_its_time_pending_for_the_next_run(airflow, duck, clock):
    clock("2026-03-04 00:10")
    kind, query = reads("m.a")
    child = kind, f"{query} AND {FAILS_AT_2}"
    project = feed(duck({"m.a": ticks(), "m.b": child}), DAY).plan()
    with new_dag("restate", None) as restate:
        project.generator().create_restate_task(restate)
    feed(project, DAY, version=2)
    conf = {"models": "m.a", "start": "2026-03-02", "end": "2026-03-02"}
    assert "stays pending" in airflow.trigger(restate, conf).error("restate")

    feed(project, DAY)
    clock("2026-03-05 00:10")
    airflow.tick(project.dag(), "2026-03-05").succeeded()

    assert project.count("m.b") == 96


@pytest.mark.slow
def test_a_restatement_that_is_tried_again_rebuilds_ordered_kinds_whole(airflow, duck, clock):
    clock("2026-03-05 00:10")
    kind, query = ticks()
    latest = f"SELECT 1::INT AS id, MAX(ts)::TIMESTAMP AS ts FROM m.a {IN_WINDOW}"
    models = {
        "m.a": (kind, f"{query} WHERE {FAILS_AT_2}"),
        "m.latest": ("kind INCREMENTAL_BY_UNIQUE_KEY (unique_key id)", latest),
        "m.log": reads("m.a", kind="kind INCREMENTAL_UNMANAGED (disable_restatement false)"),
    }
    project = feed(duck(models), DAY).plan()
    with new_dag("restate", None) as restate:
        project.generator().create_restate_task(restate)
    conf = {"models": "m.a", "start": DAY, "end": DAY}
    feed(project, DAY, version=2)
    assert airflow.trigger(restate, conf).state == "failed"
    feed(project, DAY)

    airflow.trigger(restate, conf).succeeded()

    assert project.count("m.log") == 96
    assert {*map(tuple, project.recorded().values())} == {("03-01 00:00/03-05 00:00",)}


class Lookalike(PythonOperator):
    """As operators for machine learning and for containers have them."""

    def __init__(self, *, attributes, **kwargs):
        super().__init__(python_callable=lambda: None, **kwargs)
        vars(self).update(attributes)


@pytest.mark.parametrize("settings", [{}, {"mark_skipped": True}], ids=["default", "skips"])
def test_a_users_task_may_have_attributes_named_like_ours(airflow, duck, clock, mode, settings):
    clock("2026-03-02 00:10")
    project = duck({"m.a": ticks(), "m.b": reads("m.a")}).plan()
    generator = project.generator(**mode, **settings)
    dag = generator.build_dag()
    for command in ("start", "load", "run"):
        attributes = {"command": command, "pipeline": "nightly", "model": {"layers": 3}}
        task = Lookalike(attributes=attributes, task_id=f"theirs_{command}", dag=dag)
        task >> generator.select_tasks("m.a")
    clock(f"{DAY} 00:10")

    run = airflow.trigger(dag, {"select": "+m.b"}).succeeded()

    assert project.count("m.b") == 48
    assert "The status page will lack" not in run.log("sqlmesh_start")


#: SQLMesh imports this folder in each task, which so takes its Postgres for a store without locks.
WITHOUT_LOCKS = """
from sqlmesh_dag_generator.engine.session import locks
locks.LOCKING_STORES.pop("postgres", None)
locks.LEASE_SECONDS = 4
"""


@pytest.fixture
def lockless(pg):
    project = pg({"m.slow": SLOW, **{f"m.c{number}": reads("m.slow") for number in range(4)}})
    project.sql("CREATE SCHEMA raw; CREATE TABLE raw.pace AS SELECT 0.0::FLOAT AS seconds")
    project.plan(**DEPLOYED).write("materializations/without_locks.py", WITHOUT_LOCKS)
    return project


@pytest.mark.slow
def test_without_state_locks_siblings_fill_their_parent_once(lockless):
    # Longer than a lease, which its holder must renew.
    lockless.sql("UPDATE raw.pace SET seconds = 6")
    children = [f"m.c{number}" for number in range(4)]

    workers = Workers(lockless, [load(lockless, name, DAY) for name in children])

    assert workers.outcomes() == ["success"] * 4
    assert {lockless.count(name) for name in ["m.slow", *children]} == {48}


@pytest.mark.slow
def test_the_lease_of_a_task_that_was_killed_runs_out(lockless):
    from tests.support.servers import wait_until

    lockless.sql("UPDATE raw.pace SET seconds = 3")
    request = load(lockless, "m.slow", DAY)
    doomed = Workers(lockless, [request])
    wait_until(lambda: sleepers(lockless))
    doomed.kill()
    assert lockless.count("sqlmesh._airflow_records WHERE kind = 'lock'") == 1
    lockless.sql("UPDATE raw.pace SET seconds = 0")

    assert Workers(lockless, [request]).outcomes() == ["success"]
    assert lockless.count("m.slow") == 48
    assert lockless.count("sqlmesh._airflow_records WHERE kind = 'lock'") == 0

"""`on_clear: restate`: a clear loads its run's window again, as `sqlmesh plan` would restate it."""

import pytest

from tests.support.faults import Faults
from tests.support.projects import IN_WINDOW, carries, feed, moment

DAY = {"start": "2026-03-02", "end": "2026-03-02"}
KEYED = "kind INCREMENTAL_BY_UNIQUE_KEY (unique_key ts)"
FIXED = "kind INCREMENTAL_BY_TIME_RANGE (time_column ts, disable_restatement true)"
CHAIN = {"m.a": carries("raw.feed"), "m.b": carries("m.a")}


@pytest.fixture
def ran(airflow, duck, clock):
    """A project loaded through March 3, and its run for March 2. The source has since changed."""

    def make(models=CHAIN, config=None, **settings):
        clock("2026-03-02 00:10")
        project = feed(duck(models, **config or {}), "2026-03-09").plan()
        dag = project.dag(auto_replan_on_change=False, schedule="@daily", **settings)
        runs = []
        for tick in ("2026-03-03", "2026-03-04"):
            clock(f"{tick} 00:10")
            runs.append(airflow.tick(dag, tick).succeeded())
        return feed(project, "2026-03-09", version=2), runs[0]

    return make


def new_days(project, table):
    days = project.sql(f"SELECT DISTINCT DAY(ts) FROM {table} WHERE v = 2 ORDER BY 1")
    return [day for (day,) in days]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cleared", "mode"),
    [(["m_a"], {}), ([], {"execution": {"mode": "together"}})],
    ids=["one_task", "whole_run_together"],
)
def test_a_clear_ends_as_a_native_restatement(airflow, ran, clock, mode, cleared):
    models = {
        **CHAIN,
        "m.view": carries("m.b", kind="kind VIEW"),
        "m.hourly": carries("m.view", "cron '@hourly'"),
        "m.full": (
            "kind FULL",
            "SELECT ts, v FROM m.a WHERE ts < @execution_date::DATE",
        ),
        "m.fixed": carries("m.a", kind=FIXED),
        "m.behind_fixed": carries("m.fixed"),
    }
    project, run = ran(models, on_clear="restate", mark_skipped=True, **mode)
    twin = project.twin().plan(restate_models=["m.a"], **DAY)

    run.clear(*map(run.id, cleared)).succeeded()

    assert "Reloading 2026-03-02 00:00 → 2026-03-03 00:00" in run.log("m_a")
    assert new_days(project, "m.a") == [2]
    assert new_days(project, "m.hourly") == ([] if cleared else [2])
    assert cleared or "Nothing is reloaded" not in run.log("m_b")
    assert cleared or "m.fixed has disable_restatement set" in run.log("m_fixed")
    clock("2026-03-05 00:10")
    airflow.tick(run.dag, "2026-03-05").succeeded()
    twin.run()
    assert new_days(project, "m.hourly") == [2, 4]
    assert (project.tables(), project.recorded()) == (twin.tables(), twin.recorded())


@pytest.mark.slow
def test_a_backfill_reloads_and_announces_between_the_projects_statements(airflow, ran, mode):
    note = "CREATE OR REPLACE TABLE raw.%s AS SELECT MAX(v) AS v FROM raw.feed"
    statements = {when: [note % when] for when in ("before_all", "after_all")}
    project, run = ran(config=statements, on_clear="restate", emit_datasets=True, **mode)

    again = airflow.tick(run.dag, "2026-03-03", run_type="backfill").succeeded()

    assert new_days(project, "m.a") == new_days(project, "m.b") == [2]
    assert len(again.asset_events()) == 2
    assert project.sql("SELECT * FROM raw.before_all, raw.after_all") == [(2, 2)]


def test_a_retry_never_reloads(airflow, ran):
    failures = ["first"]

    def fail_once(*_):
        if failures:
            feed(project, "2026-03-09", version=2)
            raise RuntimeError(failures.pop())

    project, run = ran(on_clear="restate", default_args={"retries": 1, "retry_delay": 0})
    feed(project, "2026-03-09", version=3)
    run.dag.get_task(run.id("m_a"))._post_execute_hook = fail_once

    run.clear(run.id("m_a")).succeeded()

    assert not failures
    assert project.sql("SELECT DISTINCT v FROM m.a WHERE DAY(ts) = 2") == [(3,)]


def test_a_retry_reloads_if_the_cleared_try_ended_before_it_marked_its_window(ran, monkeypatch):
    project, run = ran(on_clear="restate", default_args={"retries": 1, "retry_delay": 0})
    faults = Faults(monkeypatch)
    faults.arm("kill")

    run.clear(run.id("m_a")).succeeded()

    assert (faults.kills, new_days(project, "m.a")) == (1, [2])


@pytest.mark.slow
def test_a_cleared_child_that_never_ran_follows_its_parent(airflow, duck, clock, mode):
    clock("2026-03-02 00:10")
    project = feed(duck(CHAIN), "2026-03-09").plan()
    dag = project.dag(on_clear="restate", auto_replan_on_change=False, **mode)
    parent = dag.get_task("sqlmesh_wh_m_a")
    parent._post_execute_hook, parent.retries = lambda *_: 1 / 0, 0
    clock("2026-03-03 00:10")
    run = airflow.tick(dag, "2026-03-03")
    assert run.state_of("m_b") == "upstream_failed"
    parent._post_execute_hook = None
    feed(project, "2026-03-09", version=2)

    run.clear(parent.task_id, *parent.get_flat_relative_ids()).succeeded()

    assert new_days(project, "m.a") == new_days(project, "m.b") == [2]


@pytest.mark.slow
def test_a_clear_never_reloads_all_history(ran):
    own_past = "ts::TIMESTAMP AS ts, (v + 0 * (SELECT COUNT(*) FROM m.own))::INT AS v"
    models = {
        **CHAIN,
        "m.keyed": carries("m.b", kind=KEYED),
        "m.own": (carries("x")[0], f"SELECT {own_past} FROM raw.feed {IN_WINDOW}"),
        "m.append": carries("raw.feed", kind="kind INCREMENTAL_UNMANAGED"),
    }
    project, run = ran(models, on_clear="restate")
    before = project.tables(), project.recorded()

    for model, widened in (("m_keyed", "m.keyed"), ("m_a", "m.keyed"), ("m_own", "m.own")):
        assert run.clear(run.id(model)).state_of(model) == "failed"
        assert f"window of {widened}, " in run.error(model)
        assert "create_restate_task" in run.error(model)
    assert run.clear(run.id("m_append")).state_of("m_append") == "success"
    assert (project.tables(), project.recorded()) == before


@pytest.mark.slow
def test_a_clear_reloads_only_what_came_due_in_that_run(airflow, duck, clock):
    clock("2026-03-03 00:10")
    models = {"m.daily": carries("raw.feed"), "m.hourly": carries("raw.feed", "cron '@hourly'")}
    project = feed(duck(models), "2026-03-09").plan()
    dag = project.dag(on_clear="restate", auto_replan_on_change=False)
    clock("2026-03-03 05:10")
    scheduled, by_hand = airflow.tick(dag, "2026-03-03 05:00"), airflow.trigger(dag)
    feed(project, "2026-03-09", version=2)

    assert "No period of m.daily came due" in scheduled.clear().succeeded().log("m_daily")
    assert project.sql("SELECT ts FROM m.hourly WHERE v = 2") == [
        (moment("2026-03-03 04:00").replace(tzinfo=None),)
    ]
    assert new_days(project, "m.daily") == []
    by_hand.clear(by_hand.id("m_daily")).succeeded()
    assert new_days(project, "m.daily") == [2], "a run with no window has its latest period"


def test_with_keep_the_log_says_how_to_reload(ran, mode):
    overrides = {"select": "m.b", "on_clear": "restate"}
    project, run = ran(on_clear="keep", task_overrides=overrides, **mode)

    run.clear().succeeded()

    assert run.outcome("m_a") == "up_to_date"
    assert "does not reload data. To do that, remove the setting" in run.log("m_a")
    assert (new_days(project, "m.a"), run.outcome("m_b")) == ([], "success")


def test_a_clear_outside_prod_leaves_the_tables_that_it_shares_with_prod(airflow, duck, clock):
    clock("2026-03-03 00:10")
    project = feed(duck(CHAIN), "2026-03-09").plan().plan("dev", include_unmodified=True)
    dag = project.dag(on_clear="restate", environment="dev", auto_replan_on_change=False)
    run = airflow.tick(dag, "2026-03-03").succeeded()
    feed(project, "2026-03-09", version=2)

    assert "works in prod only" in run.clear(run.id("m_a")).error("m_a")
    assert new_days(project, "m.a") == []


@pytest.mark.slow
def test_a_version_in_another_environment_does_not_bring_the_old_rows_back(ran):
    project, run = ran(on_clear="restate")
    feed(project, "2026-03-09").model("m.b", CHAIN["m.b"][0], f"{CHAIN['m.b'][1]} AND v > 0")
    feed(project.plan("pr_12"), "2026-03-09", version=2)
    twin = project.twin().plan(restate_models=["m.a"], **DAY)

    run.clear().succeeded()

    assert new_days(project.plan(), "m.b") == new_days(twin.plan(), "m.b") == [2]


@pytest.mark.slow
def test_a_cleared_run_waits_for_the_source_of_what_it_reloads(ran):
    watch = {"select": "raw.feed", "column": "ts", "lag_minutes": 60, "timeout_minutes": 0}
    project, run = ran(on_clear="restate", sources=watch)
    project.sql("DELETE FROM raw.feed WHERE ts >= '2026-03-02'")

    assert run.clear().state_of("raw_feed") == "failed"
    assert project.count("m.a") == 72

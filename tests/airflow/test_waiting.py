"""Waiting for a source, a signal or a parent, with no worker held and nothing recorded too soon."""

import pytest

from sqlmesh_dag_generator import ConfigError, SelectionError, SQLMeshDAGGenerator
from sqlmesh_dag_generator.airflow_compat import DAG
from tests.support.projects import IN_WINDOW, carries, feed, moment, reads, ticks

TICK, SOURCE = "2026-03-03", "source__wh_raw_feed"
MODELS = {"m.a": carries("raw.feed"), "m.b": carries("m.a"), "m.free": ticks()}
WATCH = {"select": "raw.feed", "column": "ts", "lag_minutes": 60}
SIGNAL = """
from sqlmesh import signal

@signal()
def landed(batch, context):
    (newest,) = context.engine_adapter.fetchone("SELECT MAX(ts) FROM raw.feed")
    return [i for i in batch if i[1].replace(tzinfo=None) <= newest]
"""


@pytest.fixture
def deployed(duck, clock):
    """Loaded for March 1, which is all that the source has, when March 2 comes due."""

    def make(models=MODELS, files=None):
        clock("2026-03-02 00:10")
        project = feed(duck(models), "2026-03-02")
        for name, text in {"signals/__init__.py": SIGNAL, **(files or {})}.items():
            project.write(name, text)
        project.plan()
        clock("2026-03-03 00:01")
        return project

    return make


def counts(project, names=MODELS):
    return [project.count(name) for name in names]


def test_a_source_holds_its_readers_until_it_is_fresh_enough(airflow, deployed, clock, mode):
    project = deployed()
    sources = [{"select": "raw.feed", "column": "ts", "lag_minutes": 60}]
    run = airflow.tick(project.dag(sources=sources, **mode), TICK)

    assert (run.state, run.states[SOURCE]) == ("running", "up_for_reschedule")
    assert "has 2026-03-02 00:00:00 as its newest value" in run.log(SOURCE)
    looks = run.executed.count(SOURCE)
    assert run.finish().executed.count(SOURCE) == looks, "it is left alone for its pause"
    feed(project, "2026-03-02 22:00")
    clock("2026-03-03 00:05")
    assert run.finish().states[SOURCE] == "up_for_reschedule"
    assert counts(project)[:2] == [24, 24]

    feed(project, "2026-03-02 23:00")
    clock("2026-03-03 00:10")
    run.finish().succeeded()
    assert counts(project) == [48, 48, 48]
    assert run.tries[SOURCE] == run.tries["sqlmesh_start"]


def test_a_source_that_stays_stale_is_red_and_no_day_is_lost(airflow, deployed, clock, mode):
    project = deployed()
    project.model("m.new", *carries("raw.feed"))
    dag = project.dag(sources={**WATCH, "timeout_minutes": 30}, default_args={"retries": 2}, **mode)
    clock("2026-03-04 00:01")
    run = airflow.tick(dag, "2026-03-04")
    clock("2026-03-04 00:29")
    assert run.finish().state == "running"
    clock("2026-03-04 00:32")

    assert (run.finish().state, run.states[SOURCE]) == ("failed", "failed")
    assert "after 30 min: wh.raw.feed has 2026-03-02 00:00:00 as its newest" in run.error(SOURCE)
    day = ["03-01 00:00/03-02 00:00"]
    assert project.recorded() == {
        "m.a": day,
        "m.b": day,
        "m.new": [],
        "m.free": ["03-01 00:00/03-04 00:00"],
    }
    feed(project, "2026-03-05")
    clock("2026-03-05 00:01")
    airflow.tick(dag, "2026-03-05").succeeded()
    assert counts(project, [*MODELS, "m.new"]) == [96] * 4


def test_a_source_passes_at_once_when_its_readers_have_nothing_to_load(airflow, deployed, clock):
    project = deployed()
    dag = project.dag(sources=WATCH, schedule="@hourly", auto_replan_on_change=False)
    project.sql("DROP TABLE raw.feed")
    clock("2026-03-02 05:01")

    run = airflow.tick(dag, "2026-03-02 05:00").succeeded()
    assert "No model that reads it is due" in run.log(SOURCE)
    assert "has anything to load" in run.clear(SOURCE).succeeded().log(SOURCE)
    clock("2026-03-03 00:01")
    assert "wh.raw.feed has no rows" in airflow.tick(dag, TICK).log(SOURCE)


@pytest.mark.slow
def test_a_date_covers_its_whole_day_and_what_is_no_time_is_refused(airflow, deployed):
    project = deployed()

    def state(value):
        watch = {"select": "raw.feed", "sql": f"SELECT {value}", "timeout_minutes": 0}
        return airflow.tick(project.dag(sources=watch, select="m.a"), TICK)

    for stale in ("DATE '2026-03-01'", "TIMESTAMPTZ '2026-03-03 00:30:00+01'", "NULL"):
        assert "Gave up waiting after 0 min" in state(stale).error(SOURCE)
    assert "'soon?', which is not a date" in state("'soon?'").error(SOURCE)
    assert "Check its sql under sources" in state("nothing").error(SOURCE)
    assert project.count("m.a") == 24
    assert state("20260302").states[SOURCE] == "success"
    assert project.recorded()["m.a"] == ["03-01 00:00/03-03 00:00"]


def test_a_source_is_waited_for_behind_a_view_and_before_its_own_audits(airflow, deployed, clock):
    models = {"m.view": carries("raw.feed", kind="kind VIEW"), "m.a": carries("m.view")}
    declared = "- name: raw.feed\n  columns: {ts: TIMESTAMP, v: INT}\n"
    audited = f"{declared}  audits: [{{name: not_null, columns: '[ts]'}}]\n"
    project = deployed(models, {"external_models.yaml": audited})
    settings = {"sources": WATCH, "include_source_tables": False, "auto_replan_on_change": False}

    runs = [
        airflow.tick(project.dag(dag_id=name, select=select, **settings), TICK)
        for name, select in (("whole", "*"), ("part", "m.a"))
    ]
    assert [run.states[SOURCE] for run in runs] == ["up_for_reschedule"] * 2
    assert (runs[0].states[f"{SOURCE}__audit"], project.count("m.a")) == (None, 24)
    feed(project, TICK)
    clock("2026-03-03 00:05")
    assert runs[0].finish().succeeded().xcom(f"{SOURCE}__audit")["audits"]["not_null"]
    assert project.count("m.a") == 48


def test_no_child_fills_a_reader_of_a_source_that_nobody_waited_for(airflow, deployed):
    project = deployed()

    run = airflow.tick(project.dag(sources=WATCH, select="m.b"), TICK).succeeded()

    assert run.outcome("m_b") == "waiting_on_upstream"
    assert project.recorded()["m.a"] == ["03-01 00:00/03-02 00:00"]


def test_the_run_task_waits_too_and_then_loads_what_it_can(airflow, deployed, clock):
    project = deployed()
    with DAG("one_task", schedule=None, start_date=moment("2026-01-01")) as dag:
        project.generator(sources=WATCH).create_run_task(dag)

    run = airflow.trigger(dag)
    assert run.states["sqlmesh_run"] == "up_for_reschedule"
    clock("2026-03-03 01:02")
    assert "Gave up waiting after 60 min" in run.finish().error("sqlmesh_run")
    assert counts(project) == [24, 24, 48]
    feed(project, TICK)
    run.clear().succeeded()
    assert counts(project) == [48, 48, 48]


def test_wrong_sources_are_refused(duck):
    project = duck(MODELS)
    for wrong in ({"select": "raw.feed"}, {**WATCH, "sql": "SELECT 1"}):
        with pytest.raises(ConfigError, match=r"sources\[0\]: needs either a column or sql"):
            SQLMeshDAGGenerator(project.path, sources=[wrong])
    for select, words in (("raw.fed", r"Did you mean raw\.feed"), ("m.a", "It selects models")):
        with pytest.raises(SelectionError, match=words):
            project.dag(sources={**WATCH, "select": select})
    with pytest.raises(ConfigError, match="wait_minutes does nothing for"):
        project.dag(task_overrides={"select": "raw.feed", "wait_minutes": 5})


SIGNALLED = {
    "m.a": (f"{reads('x')[0]} signals (landed())", f"SELECT ts, v FROM raw.feed {IN_WINDOW}"),
    "m.b": carries("m.a"),
    "m.free": ticks(),
}


@pytest.mark.slow
def test_a_model_waits_for_its_signal_and_so_does_all_behind_it(airflow, deployed, clock, mode):
    project = feed(deployed(SIGNALLED), TICK)
    clock("2026-03-04 00:01")
    settings = {"interval_window": "sqlmesh", "trigger_dag_id": "export", **mode}
    run = airflow.tick(project.dag(wait_minutes=60, emit_datasets=True, **settings), "2026-03-04")

    assert [run.state_of(n) for n in ("m_a", "m_b", "m_free")] == [
        "up_for_reschedule",
        None,
        "success",
    ]
    assert "its signal landed is not ready for 2026-03-03" in run.log("m_a")
    assert (counts(project), list(run.asset_events())) == (
        [48, 24, 72],
        ["sqlmesh://models/m.free"],
    )
    assert run.states["trigger_export"] is None
    feed(project, "2026-03-04")
    clock("2026-03-04 00:05")
    run.finish()
    assert (counts(project), run.state_of("m_b")) == ([72, 72, 72], "success")
    assert run.tries[run.id("m_a")] == run.tries["sqlmesh_start"]


@pytest.mark.slow
def test_a_model_that_waits_too_long_for_a_parent_is_red(airflow, deployed, clock, mode):
    project = deployed(SIGNALLED)
    overrides = [{"select": "m.b", "wait_minutes": 10, "retries": 3}]
    run = airflow.tick(project.dag(task_overrides=overrides, **mode), TICK)
    assert (run.outcome("m_a"), run.state_of("m_b")) == ("waiting_on_signal", "up_for_reschedule")

    clock("2026-03-03 00:12")
    assert (run.finish().state, run.state_of("m_b")) == ("failed", "failed")
    assert "gave up waiting after 10 min (wait_minutes): m.a lacks 2026-03-02" in run.error("m_b")
    assert counts(project) == [24, 24, 48]


@pytest.mark.slow
def test_a_narrowed_run_waits_for_the_source_of_a_parent_that_it_would_fill(
    airflow, deployed, mode
):
    project = deployed()
    dag = project.dag(sources={**WATCH, "timeout_minutes": 0}, **mode)

    assert airflow.trigger(dag, {"select": "m.b"}).states[SOURCE] == "failed"
    assert airflow.trigger(dag, {"select": "m.free"}).state == "success"

    feed(project, TICK)
    airflow.tick(dag, TICK).succeeded()
    assert counts(project) == [48] * 3


def test_a_gap_that_is_left_alone_is_not_waited_for(airflow, deployed, clock):
    project = deployed({"m.a": ticks(), "m.full": reads("m.a", kind="kind FULL")})
    clock("2026-04-20 00:10")

    airflow.tick(project.dag(wait_minutes=0), "2026-04-20").succeeded()

    assert project.count("m.full") == project.count("m.a") == 48


def test_the_run_task_says_that_it_does_not_wait_for_signals(deployed, caplog):
    with DAG("one", schedule=None, start_date=moment("2026-01-01")) as dag:
        deployed().generator(wait_minutes=5).create_run_task(dag)

    assert "wait_minutes does nothing for sqlmesh_run" in caplog.text

"""With scheduled runs, no gap is abandoned that no outage made, and none spoils its readers."""

from datetime import timedelta

import pytest

from sqlmesh_dag_generator.airflow_compat import DAG
from tests.support.projects import BY_TIME, HOURS, IN_WINDOW, moment, reads, ticks

HOURLY = "cron '@hourly'"
TIGHT = {"recovery_max_intervals": 2}
UP_TO_END = """
from sqlmesh import model

@model("m.total", kind="FULL", columns={"n": "INT"}, depends_on=["m.a"])
def execute(context, end, **kwargs):
    table = context.resolve_table("m.a")
    return context.fetchdf(f"SELECT COUNT(*) AS n FROM {table} WHERE ts <= '{end:%F %T}'")
"""


@pytest.fixture
def tick(airflow, clock):
    def run(dag, at):
        clock(moment(at) + timedelta(minutes=1))
        return airflow.tick(dag, at)

    return run


def backfill(airflow, project, **conf):
    with DAG("backfill", schedule=None, start_date=moment("2026-01-01")) as dag:
        project.generator().create_manual_backfill_task(dag)
    return airflow.trigger(dag, conf)


# The bound.


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, TIGHT], ids=["default", "tight"])
@pytest.mark.parametrize(
    ("cron", "back", "days"),
    [("cron '@weekly'", "2026-03-22", 21), ("interval_unit 'hour'", "2026-03-10", 9)],
)
def test_one_missed_tick_is_made_up_however_many_intervals_it_has(
    tick, duck, clock, cron, back, days, settings
):
    clock("2026-03-08 00:10")
    project = duck({"m.a": ticks(cron)}).plan()

    tick(project.dag(**settings), back).succeeded()

    assert project.count("m.a") == 24 * days


def test_a_missed_tick_of_an_uneven_schedule_is_within_any_bound(tick, duck, clock):
    clock("2026-03-06 00:10")
    project = duck({"m.a": ticks(HOURLY)}).plan()

    # Monday's tick, which holds the weekend, is the one that is missed.
    tick(project.dag(schedule_interval="0 0 * * 1-5", **TIGHT), "2026-03-10").succeeded()

    assert project.count("m.a") == 24 * 9


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cron", "back", "is_filled"),
    [
        ("@daily", "2026-04-09", True),
        ("@daily", "2026-04-10", False),
        ("@weekly", "2026-04-26", True),
        ("@weekly", "2026-05-03", False),
    ],
)
def test_by_default_a_gap_is_left_only_past_both_31_days_and_six_periods(
    tick, duck, clock, cron, back, is_filled
):
    clock("2026-03-08 00:10")
    project = duck({"m.a": ticks(f"cron '{cron}'")}).plan()

    run = tick(project.dag(), back).succeeded()

    assert (len(project.recorded()["m.a"]) == 1) == is_filled
    assert ("This run fills it" if is_filled else "it is left alone") in run.log("guard")


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [{}, {**TIGHT, "recovery_fail_on_excess_gap": True}, {"recovery_mode": "disabled"}],
    ids=["default", "tight", "disabled"],
)
def test_a_gap_that_our_plan_leaves_is_filled_in_that_run(tick, duck, clock, settings):
    clock("2026-03-10 00:10")
    project = duck({"m.finer": ticks(), "m.ended": ticks(f"{HOURLY}, end '2026-03-02'")}).plan()
    project.model("m.new", *ticks(HOURLY))
    project.model("m.finer", *ticks(HOURLY))
    project.model("m.ended", *ticks(HOURLY))

    tick(project.dag(**settings), "2026-03-10 15:00").succeeded()

    assert {project.count(f"m.{name}") for name in ("new", "finer", "ended")} == {9 * 24 + 15}


@pytest.mark.slow
@pytest.mark.parametrize("hourly_through", ["2026-03-03 23:10", "2026-03-02 05:10"])
def test_our_plan_takes_no_new_model_past_its_parents(tick, duck, clock, hourly_through):
    clock(hourly_through)
    project = duck({"m.hourly": ticks(HOURLY), "m.other": ticks(HOURLY)}).plan()
    clock("2026-03-03 23:10")
    project.run(select_models=["m.other"])
    project.model("m.daily", *reads("m.hourly"))

    tick(project.dag(), "2026-03-04").succeeded()

    assert project.count("m.daily") == 72


def test_a_gap_that_a_deploy_dag_leaves_is_filled_by_the_next_run(airflow, tick, duck, clock):
    clock("2026-03-03 00:10")
    project = duck({"m.daily": ticks()}).plan()
    project.model("m.new", *ticks(HOURLY))
    generator = project.generator(auto_replan_on_change=False, **TIGHT)
    with DAG("deploy", schedule=None, start_date=moment("2026-01-01")) as deploy:
        generator.create_plan_apply_task(deploy)
    clock("2026-03-03 14:30")
    airflow.trigger(deploy).succeeded()

    tick(generator.build_dag(), "2026-03-03 15:00").succeeded()

    assert project.count("m.new") == 2 * 24 + 15


@pytest.mark.slow
def test_hours_that_a_signal_held_for_many_ticks_are_loaded(tick, duck, clock):
    project = duck({"m.a": ticks(f"{HOURLY}, signals (is_open())"), "m.b": reads("m.a", HOURLY)})
    project.write(
        "signals/__init__.py",
        "from sqlmesh import signal\n\n@signal()\ndef is_open(batch, context):\n"
        "    return context.engine_adapter.fetchone('SELECT open FROM raw.gate')[0]\n",
    )
    project.sql("CREATE SCHEMA raw; CREATE TABLE raw.gate AS SELECT TRUE AS open")
    clock("2026-03-01 02:10")
    dag = project.plan().dag()
    project.sql("UPDATE raw.gate SET open = FALSE")

    waiting = tick(dag, "2026-03-01 10:00").succeeded()
    project.sql("UPDATE raw.gate SET open = TRUE")
    tick(dag, "2026-03-01 11:00").succeeded()

    assert waiting.log("guard").count("It is filled once the signal of m.a is ready") == 2
    assert project.count("m.a") == project.count("m.b") == 11


# Rejected rows.

CHECKED = (
    f"SELECT ts::TIMESTAMP AS ts, CASE WHEN ts NOT IN (SELECT ts FROM raw.bad) THEN 1 END::INT "
    f"AS v FROM {HOURS}"
)


@pytest.fixture
def audited(duck, clock):
    def make(kind=BY_TIME):
        project = duck(
            {
                "m.a": (f"{kind}, {HOURLY}, audits not_null(columns := v)", CHECKED),
                "m.full": (f"kind FULL, {HOURLY}", "SELECT ts::TIMESTAMP AS ts, v FROM m.a"),
                "m.hours": reads("m.a", HOURLY),
            }
        )
        project.sql("CREATE SCHEMA raw; CREATE TABLE raw.bad (ts TIMESTAMP)")
        clock("2026-03-01 05:10")
        return project.plan()

    return make


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "tried_by"),
    [
        ({}, "a task"),
        (TIGHT, "sqlmesh run"),
        ({"recovery_mode": "warn"}, "sqlmesh run"),
        ({"recovery_mode": "disabled"}, "a task"),
    ],
    ids=["default", "tight", "warn", "disabled"],
)
def test_a_failed_audit_stays_red_and_unread_until_its_rows_are_mended(
    tick, clock, audited, settings, tried_by
):
    project = audited()
    dag = project.dag(**settings)
    project.sql("INSERT INTO raw.bad VALUES ('2026-03-01 05:00')")
    if tried_by == "a task":
        assert tick(dag, "2026-03-01 06:00").state_of("m_a") == "failed"
    else:
        clock("2026-03-01 06:10")
        with project.native() as context:
            assert context.run().is_failure

    later = tick(dag, "2026-03-01 15:00")
    assert (later.state_of("m_a"), later.state_of("full")) == ("failed", "upstream_failed")
    assert project.count("m.full") == 5

    project.sql("DELETE FROM raw.bad")
    tick(dag, "2026-03-01 16:00").succeeded()
    tick(dag, "2026-03-01 17:00").succeeded()
    assert project.count("m.full WHERE v IS NULL") == 0
    assert project.count("m.hours WHERE ts = '2026-03-01 05:00'") == 1
    assert project.count("m.hours") == project.count("m.full") == project.count("m.a")


@pytest.mark.slow
def test_a_reader_in_another_dag_does_not_run_over_rows_that_a_later_run_rejected(
    airflow, tick, audited, no_transactions
):
    project = audited()
    parent, readers = project.dag(select="a"), project.dag(exclude="a", dag_id="readers")
    tick(parent, "2026-03-01 06:00").succeeded()
    project.sql("INSERT INTO raw.bad VALUES ('2026-03-01 06:00')")
    assert tick(parent, "2026-03-01 07:00").state == "failed"

    late = airflow.tick(readers, "2026-03-01 06:00")

    assert late.outcome("full") == "waiting_on_upstream"
    assert "m.a holds rows that fail a blocking audit" in late.log("full")
    assert project.count("m.full") == 5


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "outcome", "rows"), [("m.new", "applied", 0), ("m.full", "waiting_on_upstream", 5)]
)
def test_our_plan_builds_no_model_over_rejected_rows(
    tick, audited, no_transactions, name, outcome, rows
):
    project = audited()
    project.sql("INSERT INTO raw.bad VALUES ('2026-03-01 05:00')")
    assert tick(project.dag(), "2026-03-01 06:00").state == "failed"
    project.model(name, f"kind FULL, {HOURLY}", "SELECT v * 2 AS v FROM m.a")
    dag = project.dag()

    assert tick(dag, "2026-03-01 07:00").outcome("plan_apply") == outcome
    assert project.count(name) == rows

    project.sql("DELETE FROM raw.bad")
    for hour in (8, 9):
        tick(dag, f"2026-03-01 0{hour}:00").succeeded()
    assert project.count(f"{name} WHERE v = 2") == 9


@pytest.mark.slow
def test_rows_that_are_rejected_in_a_lookback_keep_the_task_red(tick, audited):
    project = audited("kind INCREMENTAL_BY_TIME_RANGE (time_column ts, lookback 1, batch_size 1)")
    dag = project.dag()
    project.sql("INSERT INTO raw.bad VALUES ('2026-03-01 04:00')")

    states = [tick(dag, f"2026-03-01 0{hour}:00").state_of("m_a") for hour in (6, 7)]
    assert (states, project.count("m.full WHERE v IS NULL")) == (["failed"] * 2, 0)

    project.sql("DELETE FROM raw.bad")
    tick(dag, "2026-03-01 08:00").succeeded()
    assert project.count("m.full WHERE v = 1") == 8


def test_rows_that_are_rejected_in_a_restatement_make_the_next_run_red(airflow, tick, audited):
    project = audited()
    project.sql("INSERT INTO raw.bad VALUES ('2026-03-01 01:00')")
    with DAG("restate", schedule=None, start_date=moment("2026-01-01")) as restate:
        project.generator().create_restate_task(restate)
    window = {"start": "2026-03-01T01:00", "end": "2026-03-01T02:00"}
    assert airflow.trigger(restate, {"models": "m.a", **window}).state == "failed"

    assert tick(project.dag(), "2026-03-01 06:00").state_of("m_a") == "failed"
    assert project.count("m.full WHERE v IS NULL") == 0


# Readers of a hole.

ROLLING = (
    "SELECT ts::TIMESTAMP AS ts, (SELECT COUNT(*) FROM m.a AS p WHERE p.ts <= a.ts)::INT AS n "
    f"FROM m.a AS a {IN_WINDOW}"
)
READERS = {
    "m.a": ticks(),
    "m.copy": reads("m.a"),
    "m.total": ("kind FULL", "SELECT COUNT(*)::INT AS n FROM m.a"),
    "m.all": reads("m.copy", kind="kind FULL"),
    "m.through_all": reads("m.all"),
    "m.rolling": (BY_TIME, ROLLING),
    "m.rolling_sum": ("kind FULL", "SELECT SUM(n)::INT AS n FROM m.rolling"),
}


@pytest.mark.slow
@pytest.mark.parametrize("filled_by", ["backfill", "manual run", "plan"])
def test_once_a_gap_is_filled_the_next_run_mends_all_that_was_built_on_it(
    airflow, tick, duck, clock, filled_by
):
    clock("2026-03-02 00:10")
    project = duck(READERS).plan()
    twin, dag = project.twin(), project.dag()

    tick(dag, "2026-04-10").succeeded()
    assert project.sql("FROM m.total") == [(48,)]
    if filled_by == "backfill":
        backfill(airflow, project, models="m.a", end="2026-04-08").succeeded()
    elif filled_by == "manual run":
        airflow.trigger(project.dag(select="m.a", dag_id="other")).succeeded()
    else:
        for each in (project, twin):
            each.model("m.new", *reads("m.a"))
        dag = project.dag()
    airflow.tick(dag, "2026-04-10").succeeded()

    twin.plan().run()
    assert project.tables() == twin.tables()
    assert project.recorded() == twin.recorded()


def test_a_backfill_before_any_run_is_passed_on_and_fills_no_more_than_was_asked(
    airflow, tick, duck, clock
):
    clock("2026-03-02 00:10")
    project = duck({"m.a": ticks(), "m.b": reads("m.a"), "m.c": reads("m.b")}).plan()
    clock("2026-05-19 20:00")
    backfill(airflow, project, models="m.a", end="2026-03-05").succeeded()

    tick(project.dag(), "2026-05-20").succeeded()

    spans = ["03-01 00:00/03-06 00:00", "05-19 00:00/05-20 00:00"]
    assert project.recorded() == {"m.a": spans, "m.b": spans, "m.c": spans}


def test_a_full_model_is_not_taken_back_in_time_by_a_gap_that_sqlmesh_filled(
    airflow, tick, duck, clock
):
    clock("2026-03-02 00:10")
    project = duck({"m.a": ticks()})
    project.write("models/total.py", UP_TO_END)
    dag = project.plan().dag(**TIGHT)
    tick(dag, "2026-03-10").succeeded()
    project.run(select_models=["m.a"])

    airflow.tick(dag, "2026-03-10").succeeded()

    assert project.sql("FROM m.total") == [(9 * 24,)]


def test_the_guard_does_not_promise_a_gap_that_a_parent_keeps_open(tick, duck, clock):
    clock("2026-03-02 00:10")
    project = duck({"m.hourly": ticks(HOURLY), "m.daily": reads("m.hourly")}).plan()

    run = tick(project.dag(recovery_max_intervals=6), "2026-03-05").succeeded()

    assert "This run fills it" not in run.log("guard")
    assert "This run cannot fill it, since m.hourly lacks that time too" in run.log("guard")
    assert project.count("m.daily") == 48

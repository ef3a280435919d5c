"""Which intervals a run loads: windows, mixed cadences, outages, the guard and recovery."""

import shlex
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import pytest

from sqlmesh_dag_generator.airflow_compat import DAG, has_plugin_tabs
from tests.support.projects import moment, reads, ticks

HOURLY = "cron '@hourly'"
QUICK = {"auto_replan_on_change": False}


def spans(run, model):
    return ["/".join(at[5:16] for at in pair) for pair in run.xcom(model)["intervals"]]


def test_an_hourly_model_in_a_daily_dag_gets_all_24_hours(airflow, duck, clock, caplog):
    clock("2026-03-02 00:10")
    project = duck(
        {"m.hourly": ticks(HOURLY), "m.late": ticks("cron '30 6 * * *', start '2026-02-27'")}
    ).plan()
    dag = project.dag(schedule_interval="@daily", recovery_mode="disabled", **QUICK)
    clock("2026-03-03 07:10")

    run = airflow.tick(dag, "2026-03-03").succeeded()

    assert "too coarse" in caplog.text
    assert spans(run, "hourly") == ["03-02T00:00/03-03T00:00"]
    assert spans(run, "late") == ["03-01T00:00/03-02T00:00"]
    assert project.count("m.hourly") == 48


def test_in_an_hourly_dag_each_cadence_runs_when_due_and_a_missed_tick_is_made_up(
    airflow, duck, clock
):
    clock("2026-03-07 23:10")
    models = {
        "m.hourly": ticks(HOURLY),
        "m.offset": ticks("cron '30 6 * * *'"),
        "m.weekly": ticks("cron '@weekly', start '2026-02-22'"),
    }
    dag = duck(models).plan().dag(schedule_interval="@hourly", recovery_mode="disabled", **QUICK)
    clock("2026-03-08 08:10")

    night, morning = (airflow.tick(dag, f"2026-03-08 {hour}:00") for hour in ("06", "07"))

    assert spans(night, "weekly") == ["03-01T00:00/03-08T00:00"]
    assert night.xcom("offset") == {
        "status": "skipped",
        "reason": "not_due",
        "model": '"wh"."m"."offset"',
        "cron": "30 6 * * *",
    }
    assert spans(morning, "offset") == ["03-07T00:00/03-08T00:00"]
    assert morning.outcome("weekly") == "not_due"
    assert (night.outcome("janitor"), morning.outcome("janitor")) == ("not_due", "not_due")


def test_an_idle_model_never_reaches_the_engine(airflow, duck, clock, monkeypatch):
    from sqlmesh_dag_generator.engine import perform

    clock("2026-03-02 00:10")
    project = duck({"m.a": ticks()}).plan()
    dag, asked, real = project.dag(**QUICK), [], perform.perform
    monkeypatch.setattr(
        perform, "perform", lambda *given: asked.append(type(given[1]).__name__) or real(*given)
    )

    idle = airflow.tick(dag, "2026-03-02")
    details = ["ReadDetails"] * has_plugin_tabs()
    assert (idle.outcome("m_a"), asked) == ("not_due", ["StartRun", *details, "CleanUp"])
    asked.clear()
    airflow.trigger(dag).succeeded()
    assert "ReadDetails" not in asked
    assert (
        airflow.tick(project.dag(skip_if_not_due=False, **QUICK), "2026-03-02").outcome("m_a")
        == "up_to_date"
    )


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["airflow", "sqlmesh"])
def test_a_cleared_old_run_takes_no_work_from_a_later_one(airflow, duck, clock, mode):
    clock("2026-03-02 11:10")
    project = duck({"m.hourly": ticks(HOURLY), "m.daily": reads("m.hourly")}).plan()
    clock("2026-03-02 12:10")
    noon = airflow.tick(project.dag(interval_window=mode, **QUICK), "2026-03-02 12:00")
    clock("2026-03-04 12:10")

    noon.clear().succeeded()

    assert project.recorded() == {
        "m.hourly": ["03-01 00:00/03-02 12:00"],
        "m.daily": ["03-01 00:00/03-02 00:00"],
    }
    assert spans(noon, "hourly") == ["03-02T11:00/03-02T12:00"]


def test_a_task_cleared_after_a_restatement_does_the_work(airflow, duck, clock):
    clock("2026-03-03 00:10")
    project = duck({"m.a": ticks()}).plan()
    run = airflow.tick(project.dag(**QUICK), "2026-03-03")
    assert run.outcome("m_a") == "not_due"
    # What a restatement leaves in state until its backfill has run.
    with project.native() as context:
        span = (moment("2026-03-02").timestamp() * 1000, moment("2026-03-03").timestamp() * 1000)
        context.state_sync.remove_intervals([(context.get_snapshot("m.a"), tuple(map(int, span)))])

    run.clear("sqlmesh_wh_m_a").succeeded()

    assert spans(run, "m_a") == ["03-02T00:00/03-03T00:00"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("run_type", "loaded"),
    [
        ("backfill", "03-04T00:00/03-05T00:00"),
        ("manual", "03-02T00:00/03-20T00:00"),
        ("asset_triggered", "03-02T00:00/03-20T00:00"),
    ],
)
def test_a_backfilled_run_has_its_window_and_a_run_with_no_tick_loads_all(
    airflow, duck, clock, run_type, loaded
):
    clock("2026-03-02 00:10")
    dag = duck({"m.a": ticks()}).plan().dag(recovery_mode="warn", **QUICK)
    clock("2026-03-20 09:00")
    run = (
        airflow.tick(dag, "2026-03-05", run_type)
        if run_type == "backfill"
        else airflow.trigger(dag, run_type=run_type)
    )
    assert spans(run, "m_a") == [loaded]


def test_a_manual_run_with_a_past_logical_date_stops_there(airflow, duck, clock):
    clock("2026-03-02 00:10")
    dag = duck({"m.a": ticks()}).plan().dag(**QUICK)
    clock("2026-03-20 09:00")

    assert spans(airflow.trigger(dag, as_of="2026-03-05"), "m_a") == ["03-02T00:00/03-05T00:00"]


def test_a_timetable_that_shows_no_tick_takes_it_from_dag_tick_minutes(airflow, duck, clock):
    import pendulum
    from airflow.timetables.events import EventsTimetable

    clock("2026-03-01 01:10")
    project = duck({"m.a": ticks(HOURLY)}).plan()
    clock("2026-03-01 12:10")

    def loaded(hour, **settings):
        timetable = EventsTimetable([pendulum.datetime(2026, 3, 1, hour)])
        dag = project.dag(
            schedule_interval=timetable, recovery_mode="disabled", **QUICK, **settings
        )
        return spans(airflow.tick(dag, f"2026-03-01 {hour:02}:00"), "m_a")

    assert loaded(6, dag_tick_minutes=120) == ["03-01T04:00/03-01T06:00"]
    assert loaded(8) == ["03-01T01:00/03-01T04:00", "03-01T06:00/03-01T08:00"]


@pytest.fixture(scope="module")
def deployed(tmp_path_factory):
    from tests.support.projects import Project

    models = {
        "m.a": ticks(HOURLY),
        "m.ordered": ticks(HOURLY, "kind INCREMENTAL_BY_UNIQUE_KEY (unique_key ts)"),
    }
    return Project(tmp_path_factory.mktemp("outage") / "dwh", models).plan(
        execution_time="2026-03-01 05:10"
    )


@pytest.mark.parametrize(
    ("missed", "settings", "gap_is_left", "guard"),
    [
        (3, {"interval_window": "sqlmesh"}, False, None),
        (30, {"interval_window": "sqlmesh"}, False, None),
        (3, {"recovery_mode": "disabled"}, True, None),
        (30, {"recovery_mode": "disabled"}, True, None),
        (3, {"recovery_mode": "warn", "recovery_fail_on_excess_gap": True}, True, "success"),
        (30, {"recovery_mode": "warn"}, True, "success"),
        (3, {}, False, "success"),
        (30, {}, False, "success"),
        (30, {"recovery_max_intervals": 29}, True, "success"),
        (30, {"recovery_fail_on_excess_gap": True}, True, "failed"),
    ],
)
def test_after_an_outage(airflow, deployed, tmp_path, clock, missed, settings, gap_is_left, guard):
    project = deployed.copy_of(deployed.path, tmp_path / "dwh")
    back = moment("2026-03-01 06:00") + timedelta(hours=missed)
    clock(back + timedelta(minutes=1))

    run = airflow.tick(project.dag(**QUICK, **settings), back)

    assert run.states.get("sqlmesh_integrity_guard") == guard
    if guard:
        assert run.xcom("start")["gaps"] == {
            '"wh"."m"."a"': [
                {
                    "start": "2026-03-01T05:00:00+00:00",
                    "end": (back - timedelta(hours=1)).isoformat(),
                    "intervals": missed,
                }
            ]
        }
    if guard == "failed":
        assert "m.a lacks 2026-03-01 05:00 → 2026-03-02 11:00 (30 intervals)" in run.error("guard")
        assert (run.state, project.count("m.a")) == ("failed", 5)
    else:
        assert project.count("m.a") == 6 + (0 if gap_is_left else missed)
        assert project.count("m.ordered") == 6 + missed
    if guard and not gap_is_left:
        assert run.outcome("recovery_backfill") == "success"


@pytest.mark.slow
def test_a_gap_past_the_bound_is_reported_on_every_run_with_a_command_that_fills_it(
    airflow, deployed, tmp_path, clock
):
    project = deployed.copy_of(deployed.path, tmp_path / "dwh")
    dag = project.dag(recovery_max_intervals=6, **QUICK)
    clock("2026-03-02 14:10")
    airflow.tick(dag, "2026-03-02 12:00")
    run = airflow.tick(dag, "2026-03-02 14:00").succeeded()

    assert project.recorded()["m.a"] == ["03-01 00:00/03-01 05:00", "03-02 11:00/03-02 14:00"]
    assert "An older gap is left alone: 2026-03-01 05:00 → 2026-03-02 11:00" in run.log("m_a")
    command = shlex.split(run.log("guard").partition("or run: ")[2].splitlines()[0])
    subprocess.run(
        [Path(sys.executable).with_name(command[0]), *command[1:]], cwd=project.path, check=True
    )
    assert project.count("m.a") == 38


def test_lookback_batches_partials_and_a_models_end(airflow, duck, clock):
    def kind(more):
        return f"kind INCREMENTAL_BY_TIME_RANGE (time_column ts, {more})"

    clock("2026-03-05 00:10")
    project = duck(
        {
            "m.lookback": ticks(kind=kind("lookback 2")),
            "m.batched": ticks(HOURLY, kind("batch_size 10")),
            "m.partial": ticks(f"{HOURLY}, interval_unit 'day', allow_partials true"),
            "m.after_partial": reads("m.partial", HOURLY),
            "m.ended": ticks("start '2026-03-01', end '2026-03-04'"),
        }
    ).plan()
    clock("2026-03-06 09:10")

    run = airflow.tick(
        project.dag(schedule_interval="0 3 * * *", **QUICK), "2026-03-06 03:00"
    ).succeeded()

    assert spans(run, "lookback") == ["03-03T00:00/03-06T00:00"]
    assert "batch 3/3 · 2026-03-05 23:00 → 2026-03-06 03:00" in run.log("batched")
    assert spans(run, "m_partial") == ["03-05T00:00/03-06T03:00"]
    assert project.count("m.after_partial") == 5 * 24 + 3
    assert run.outcome("ended") == "not_due"


def test_a_missed_interval_within_the_lookback_brings_its_own_lookback(airflow, duck, clock):
    clock("2026-03-05 00:10")
    late_rows = ticks(kind="kind INCREMENTAL_BY_TIME_RANGE (time_column ts, lookback 2)")
    project = duck({"m.a": late_rows}).plan()
    clock("2026-03-07 00:10")

    run = airflow.tick(project.dag(**QUICK), "2026-03-07").succeeded()

    assert spans(run, "m_a") == ["03-03T00:00/03-07T00:00"]


def test_auto_restatement_reaches_past_the_window_and_the_bound_and_down_to_children(
    airflow, duck, clock
):
    kind = (
        "kind INCREMENTAL_BY_TIME_RANGE (time_column ts, "
        "auto_restatement_cron '@daily', auto_restatement_intervals 9)"
    )
    clock("2026-03-15 00:10")
    dag = duck({"m.a": ticks(kind=kind), "m.b": reads("m.a")}).plan().dag(**QUICK)
    clock("2026-03-16 00:10")

    run = airflow.tick(dag, "2026-03-16").succeeded()

    assert spans(run, "m_a") == spans(run, "m_b") == ["03-07T00:00/03-16T00:00"]
    assert spans(run.clear(), "m_a") == ["03-15T00:00/03-16T00:00"], "only the run's own window"


def test_a_manual_backfill_fills_a_window_with_its_parents_and_refuses_nonsense(
    airflow, duck, clock
):
    clock("2026-03-02 00:10")
    project = duck({"m.a": ticks(HOURLY), "m.b": reads("m.a"), "m.other": ticks()}).plan()
    with DAG("backfill", schedule=None, start_date=moment("2026-01-01")) as dag:
        project.generator().create_manual_backfill_task(dag, default_models="M.B", retries=2)
    clock("2026-03-10 12:00")
    before = project.recorded()

    for conf, message in [
        ({"start": "2026-03-05", "end": "2026-03-03"}, "reversed"),
        ({"start": "03/05/2026"}, 'start is "03/05/2026", which is not a date'),
        ({"end": "2026-04-01"}, "end is 2026-04-01, which is in the future"),
        ({"models": ["m.othre"]}, "Did you mean m.other?"),
    ]:
        run = airflow.trigger(dag, conf)
        assert message in run.error("backfill")
        assert (run.state, len(run.executed)) == ("failed", 1)
    assert project.recorded() == before

    airflow.trigger(dag, {"start": "6 days ago", "end": "2026-03-05", "models": None}).succeeded()
    again = airflow.trigger(dag, {"start": "2026-03-04", "end": "5 days ago"}).succeeded()

    filled = ["03-01 00:00/03-02 00:00", "03-04 00:00/03-06 00:00"]
    assert project.recorded() == {**before, "m.a": filled, "m.b": filled}
    assert project.count("m.b") == 72
    assert again.outcome("backfill") == "up_to_date"
    assert "restate" in again.log("backfill")
    assert set(dag.params) == {"models", "start", "end"}


def test_a_manual_backfill_that_ends_in_mid_interval_loads_nothing_past_its_end(
    airflow, duck, clock
):
    clock("2026-03-02 00:10")
    project = duck({"m.hourly": ticks(HOURLY), "m.daily": ticks()}).plan()
    with DAG("backfill", schedule=None, start_date=moment("2026-01-01")) as dag:
        project.generator().create_manual_backfill_task(dag)
    clock("2026-03-10 12:00")

    window = {"start": "2026-03-02", "end": "2026-03-03 12:30", "models": ["m.hourly", "m.daily"]}
    airflow.trigger(dag, window).succeeded()

    assert project.recorded() == {
        "m.hourly": ["03-01 00:00/03-03 12:00"],
        "m.daily": ["03-01 00:00/03-03 00:00"],
    }
    assert (project.count("m.hourly"), project.count("m.daily")) == (60, 48)

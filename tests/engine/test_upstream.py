"""What a model does about its parents, and what is done once per run."""

import pytest

from sqlmesh_dag_generator.airflow_compat import DAG
from tests.support.projects import moment, reads, ticks

HOURLY = "cron '@hourly'"
QUICK = {"auto_replan_on_change": False, "interval_window": "sqlmesh"}
STAGES = ["before", "after"]

SIGNAL = """
from sqlmesh import signal

@signal()
def landed(batch, context):
    context.resolve_table("m.unrelated")
    (until,) = context.engine_adapter.fetchone("SELECT until FROM raw.landed")
    return [interval for interval in batch if interval[1].replace(tzinfo=None) <= until]

@signal()
def parent_has_news(batch, context, snapshot):
    return bool(context.parent_intervals) or not snapshot.intervals
"""


@pytest.fixture
def signalled(duck, clock):
    project = duck(
        {
            "m.gated": ticks("signals (landed())"),
            "m.view": reads("m.gated", "cron '@monthly', start '2026-01-01'", "kind VIEW"),
            "m.child": reads("m.view"),
            "m.fresh": reads("m.gated", "signals (parent_has_news())"),
            "m.unrelated": ticks(),
        }
    )
    project.write("signals/__init__.py", SIGNAL)
    project.sql(
        "CREATE SCHEMA raw; CREATE TABLE raw.landed AS SELECT TIMESTAMP '2026-03-03' AS until"
    )
    clock("2026-03-02 00:10")
    project.plan()
    clock("2026-03-04 01:00")
    return project


@pytest.mark.slow
def test_a_signal_holds_its_model_and_those_that_read_it_and_they_say_so(airflow, signalled):
    dag = signalled.dag(**QUICK)

    first, second = airflow.trigger(dag).succeeded(), airflow.trigger(dag).succeeded()
    signalled.sql("UPDATE raw.landed SET until = '2027-01-01'")
    airflow.trigger(dag).succeeded()

    assert [first.outcome(name) for name in ("gated", "child", "fresh")] == ["success"] * 3
    assert (second.outcome("gated"), second.outcome("child")) == (
        "waiting_on_signal",
        "waiting_on_upstream",
    )
    assert second.logs[second.id("gated")][-1].endswith(
        "its signal landed is not ready for 2026-03-03 00:00 → 2026-03-04 00:00."
    )
    assert second.logs[second.id("child")][-1].endswith(
        "m.gated lacks 2026-03-03 00:00 → 2026-03-04 00:00."
    )
    assert [signalled.count(f"m.{name}") for name in ("child", "fresh")] == [72, 72]


def test_a_model_that_is_too_late_fails_whatever_the_reason(airflow, signalled):
    overrides = [{"select": "fresh child", "fail_if_late_minutes": 90}]

    patient = airflow.trigger(signalled.dag(task_overrides=overrides, **QUICK))
    strict = airflow.trigger(signalled.dag(fail_if_late_minutes=30, **QUICK))

    assert patient.state == "success"
    assert strict.state_of("gated") == "failed"
    assert "m.gated is 60 min late" in strict.error("gated")
    assert strict.outcome("unrelated") == "not_due"


@pytest.mark.parametrize("no_auto_upstream", [False, True])
def test_lagging_parents_outside_the_dag_are_filled(airflow, duck, clock, no_auto_upstream):
    clock("2026-03-02 00:10")
    project = duck(
        {"m.a": ticks(HOURLY), "m.b": reads("m.a"), "m.c": reads("m.b"), "m.other": ticks()}
    ).plan()
    clock("2026-03-04 00:10")

    airflow.trigger(project.dag(select="c", no_auto_upstream=no_auto_upstream, **QUICK)).succeeded()

    assert [project.count(f"m.{name}") for name in ("a", "b", "c", "other")] == [72, 72, 72, 24]


@pytest.mark.parametrize(
    ("no_auto_upstream", "outcome", "rows"),
    [(False, "success", 48), (True, "waiting_on_upstream", 24)],
)
def test_a_parent_in_the_dag_that_did_not_load_is_filled_unless_told_not_to(
    airflow, duck, clock, no_auto_upstream, outcome, rows
):
    clock("2026-03-02 00:10")
    project = duck({"m.a": ticks(), "m.b": reads("m.a")}).plan()
    dag = project.dag(no_auto_upstream=no_auto_upstream, **QUICK)
    # As if someone had marked the parent's task a success.
    dag.get_task("sqlmesh_wh_m_a").execute = lambda context: None
    clock("2026-03-03 00:10")

    assert airflow.trigger(dag).outcome("m_b") == outcome
    assert project.count("m.a") == project.count("m.b") == rows


@pytest.mark.slow
@pytest.mark.parametrize("coverage", ["native", "strict"])
def test_an_hourly_child_of_a_daily_parent_gets_the_parents_rows(airflow, duck, clock, coverage):
    clock("2026-03-02 00:10")
    project = duck({"m.daily": ticks(), "m.hourly": reads("m.daily", HOURLY)}).plan()
    dag = project.dag(upstream_coverage=coverage, **QUICK)
    clock("2026-03-03 00:10")

    morning = airflow.tick(dag, "2026-03-02 06:00").succeeded()
    airflow.tick(dag, "2026-03-03 00:00").succeeded()

    assert (
        morning.outcome("hourly")
        == {"native": "success", "strict": "waiting_on_upstream"}[coverage]
    )
    assert project.count("m.hourly") == 48


@pytest.mark.slow
def test_a_model_that_cannot_reload_waits_for_a_coarser_ancestor_also_in_a_plan(
    airflow, duck, clock, mode
):
    appends = reads("m.hourly", HOURLY, kind="kind INCREMENTAL_UNMANAGED")
    project = duck({"m.daily": ticks(), "m.hourly": reads("m.daily", HOURLY), "m.log": appends})
    dag = project.dag(**mode)

    for tick in ("2026-03-02 06:00", "2026-03-02 07:00"):
        clock(tick)
        run = airflow.tick(dag, tick).succeeded()
    assert "m.hourly has nothing after 2026-03-02 00:00" in run.log("m_log")
    clock("2026-03-03 00:00")
    airflow.tick(dag, "2026-03-03 00:00").succeeded()

    assert project.count("m.hourly") == project.count("m.log") == 48


@pytest.mark.slow
def test_a_child_that_is_due_before_its_parent_follows_in_the_parents_run(
    airflow, duck, clock, mode
):
    clock("2026-03-02 07:00")
    project = duck({"m.late": ticks("cron '30 6 * * *'"), "m.early": reads("m.late")}).plan()
    dag = project.dag(**QUICK, **mode)

    for tick in ("2026-03-03 00:00", "2026-03-03 06:30"):
        clock(tick)
        airflow.tick(dag, tick).succeeded()

    assert project.count("m.early") == 48


@pytest.mark.slow
def test_another_dag_does_not_wait_for_a_model_that_waits_for_a_coarser_parent(
    airflow, duck, clock
):
    clock("2026-03-02 06:00")
    appends = reads("m.daily", HOURLY, kind="kind INCREMENTAL_UNMANAGED")
    project = duck({"m.daily": ticks(), "m.log": appends, "m.mart": reads("m.log", HOURLY)})
    core, marts = project.dag(exclude="m.mart"), project.dag(select="m.mart", dag_id="marts")

    runs = [airflow.tick(dag, "2026-03-02 06:00").succeeded() for dag in (core, marts)]

    assert (runs[1].outcome("mart"), project.count("m.mart")) == ("waiting_on_upstream", 24)


@pytest.mark.slow
def test_a_plan_keeps_to_strict_coverage(airflow, duck, clock):
    clock("2026-03-02 06:00")
    project = duck({"m.daily": ticks(), "m.hourly": reads("m.daily", HOURLY)})
    airflow.tick(project.dag(upstream_coverage="strict"), "2026-03-02 06:00").succeeded()
    assert project.recorded()["m.hourly"] == ["03-01 00:00/03-02 00:00"]


NOTIFYING_CONFIG = """
from sqlmesh.core.config import Config, DuckDBConnectionConfig, ModelDefaultsConfig
from sqlmesh.core.notification_target import ConsoleNotificationTarget

class ToFile(ConsoleNotificationTarget):
    def send(self, notification_status, msg, **kwargs):
        with open("sent.log", "a") as file:
            print(notification_status.value, file=file)

config = Config(
    default_connection=DuckDBConnectionConfig(database="wh.duckdb"),
    model_defaults=ModelDefaultsConfig(dialect="duckdb", start="2026-03-01"),
    default_target_environment="dev",
    notification_targets=[ToFile(notify_on=["run_start", "run_end", "run_failure"])],
    before_all=["INSERT INTO raw.calls VALUES ('before')"],
    after_all=["INSERT INTO raw.calls VALUES ('after')"],
)
"""


def test_statements_and_notifications_happen_once_per_run_and_hide_no_failure(airflow, duck, clock):
    kind, query = ticks()
    project = duck(
        {"m.a": ticks(), "m.b": (kind, f"{query} WHERE ts < '2026-03-03' OR ERROR('no')")}
    )
    (project.path / "config.yaml").unlink()
    project.write("config.py", NOTIFYING_CONFIG)
    project.sql("CREATE SCHEMA raw; CREATE TABLE raw.calls (stage TEXT)")
    clock("2026-03-02 00:10")
    dag = project.plan("prod").dag(**QUICK)

    def run_at(now):
        project.sql("DELETE FROM raw.calls")
        sent = project.write("sent.log", "")
        clock(now)
        state = airflow.trigger(dag).state
        return (
            state,
            [stage for (stage,) in project.sql("FROM raw.calls")],
            sent.read_text().split(),
        )

    assert run_at("2026-03-02 01:00") == ("success", [], ["info"])
    assert run_at("2026-03-03 01:00") == ("success", ["before", "after"], ["info", "success"])
    assert run_at("2026-03-04 01:00") == ("failed", ["before", "after"], ["info", "failure"])


@pytest.fixture
def counting(duck, clock):
    """A project whose `before_all` and `after_all` leave a trace. It fails from March 5 on."""
    kind, query = ticks()
    project = duck(
        {"m.a": (kind, f"{query} WHERE ts < '2026-03-05' OR ERROR('no')")},
        **{f"{when}_all": [f"INSERT INTO raw.calls VALUES ('{when}')"] for when in STAGES},
    )
    project.sql("CREATE SCHEMA raw; CREATE TABLE raw.calls (stage TEXT)")
    clock("2026-03-02 00:10")
    project.plan().sql("DELETE FROM raw.calls")
    return project


def test_after_all_runs_although_the_dags_defaults_push_no_xcom(airflow, counting, clock):
    clock("2026-03-03 00:10")

    airflow.tick(counting.dag(default_args={"do_xcom_push": False}), "2026-03-03").succeeded()

    assert [stage for (stage,) in counting.sql("FROM raw.calls")] == STAGES


def test_a_manual_backfill_runs_both_statements_if_it_has_work(airflow, counting, clock):
    with DAG("backfill", schedule=None, start_date=moment("2026-01-01")) as dag:
        counting.generator().create_manual_backfill_task(dag)
    clock("2026-03-07 00:10")

    ends = ["2026-03-03", "2026-03-03", "2026-03-06"]
    states = [airflow.trigger(dag, {"end": end}).state for end in ends]

    assert states == ["success", "success", "failed"]
    assert [stage for (stage,) in counting.sql("FROM raw.calls")] == STAGES * 2

"""What callbacks get: warnings, and the facts of a failure."""

import pytest

from sqlmesh_dag_generator.airflow_compat import DAG
from tests.support.projects import BY_TIME, carries, feed, moment, reads, ticks

TICK = "2026-03-03"
WARNS = "audits forall(criteria := (HOUR(ts) > 1), blocking := false)"
STANDALONE = "AUDIT (name late_rows, standalone true); SELECT * FROM m.a WHERE HOUR(ts) = 23"


def listener():
    """A list of each warning's task, kind, model and message, and the callback that fills it."""
    heard = []

    def callback(context):
        task = context["ti"].task_id.rpartition("_")[2]
        heard.extend(
            (task, w["kind"], w["model"], w["message"]) for w in context["sqlmesh_warnings"]
        )

    return heard, callback


@pytest.fixture
def deployed(duck, clock):
    def make(models, audits=None):
        clock("2026-03-02 00:10")
        project = feed(duck(models), "2026-03-02")
        if audits:
            project.write("audits/own.sql", audits)
        project.plan()
        clock("2026-03-03 00:10")
        return project

    return make


@pytest.mark.slow
def test_audits_that_do_not_block_reach_their_models_callback(airflow, deployed, clock, mode):
    batched = f"{BY_TIME[:-1]}, batch_size 1)"
    project = deployed({"m.a": ticks(WARNS), "m.b": reads("m.a", WARNS, batched)}, STANDALONE)
    (everyone, for_all), (owner, for_b) = listener(), listener()
    dag = project.dag(
        on_warning_callback=[lambda context: 1 / 0, for_all],
        task_overrides={"select": "m.b", "on_warning_callback": for_b},
        **mode,
    )

    airflow.tick(dag, TICK).succeeded()
    assert sorted(everyone) == [
        ("a", "audit", "m.a", "The audit forall found 2 rows in m.a."),
        ("rows", "audit", "late_rows", "The audit late_rows found 2 rows in late_rows."),
    ]
    assert owner == [("b", "audit", "m.b", "The audit forall found 2 rows in m.b.")]

    owner.clear()
    clock("2026-03-06 00:10")
    airflow.tick(dag, "2026-03-06").succeeded()
    found = {"b": 6} if "sqlmesh_load" in dag.task_ids else {"backfill": 4, "b": 2}
    assert owner == [
        (task, "audit", "m.b", f"The audit forall found {rows} rows in m.b.")
        for task, rows in found.items()
    ]


def test_gaps_drift_and_a_plan_that_was_held_back_are_told(airflow, deployed, clock, no_wait):
    project = deployed({"m.a": ticks(), "m.gone": ticks()})
    project.write("models/m.gone.sql", "")
    heard, callback = listener()
    clock("2026-03-05 00:10")
    settings = {"on_warning_callback": callback, "recovery_mode": "warn"}

    run = airflow.tick(project.dag(**settings), "2026-03-05").succeeded()

    assert [warning[:3] for warning in heard] == [
        ("apply", "plan_held", None),
        ("start", "drift", "wh.m.gone"),
        ("guard", "gap", "m.a"),
    ]
    assert "m.a lacks 2026-03-02 00:00 → 2026-03-04 00:00 (2 intervals)" in heard[2][3]
    assert "m.gone (deployed, but not in the files)" in run.log("start")
    assert "A model without a file has no task" in run.log("start")


@pytest.mark.slow
def test_a_stale_source_can_warn_and_let_its_readers_go_on(airflow, deployed, mode):
    project, (heard, callback) = deployed({"m.a": carries("raw.feed")}), listener()
    source = {"select": "raw.feed", "column": "ts", "timeout_minutes": 0, "on_timeout": "warn"}

    run = airflow.tick(project.dag(sources=source, on_warning_callback=callback, **mode), TICK)

    assert (run.succeeded().outcome("feed"), project.count("m.a")) == ("warned", 25)
    [(_, kind, model, message)] = heard
    assert (kind, model) == ("stale_source", "wh.raw.feed")
    assert "has 2026-03-02 00:00:00 as its newest value" in message


def test_the_audit_task_and_the_run_task_warn_too(airflow, deployed):
    project, (heard, callback) = deployed({"m.a": ticks(WARNS)}), listener()
    generator = project.generator()
    defaults = {"on_warning_callback": callback}
    with DAG("own", schedule=None, start_date=moment("2026-01-01"), default_args=defaults) as dag:
        generator.create_run_task(dag) >> generator.create_audit_task(dag)

    airflow.trigger(dag).succeeded()

    assert heard == [
        ("run", "audit", "m.a", "The audit forall found 2 rows in m.a."),
        ("audit", "audit", "m.a", "The audit forall found 4 rows in m.a."),
    ]


def test_a_failure_callback_gets_the_model_interval_statement_and_audit(airflow, deployed, mode):
    models = {
        "m.broken": (BY_TIME, carries("raw.feed")[1]),
        "m.rejected": ticks("audits forall(criteria := (ts < '2026-03-02'))"),
    }
    project, errors = deployed(models), {}
    project.sql("ALTER TABLE raw.feed DROP COLUMN v")

    def note(context):
        errors[context["exception"].model] = context["exception"]

    dag = project.dag(on_failure_callback=note, auto_replan_on_change=False, **mode)
    airflow.tick(dag, TICK)

    broken, rejected = errors.pop("m.broken"), errors.pop("m.rejected")
    assert not errors
    assert broken.interval == rejected.interval == (moment("2026-03-02"), moment(TICK))
    assert (broken.audit, rejected.audit) == (None, "forall")
    assert '"raw"."feed"' in broken.statement
    assert len(project.sql(rejected.statement)) == 24

"""What the status page says, from what real runs have left in Airflow's database."""

import json
import random
import subprocess
import sys
import uuid
from datetime import timedelta
from types import SimpleNamespace

import pytest
from airflow.models import DagRun
from airflow.utils.session import create_session

from sqlmesh_dag_generator import airflow_compat as compat
from sqlmesh_dag_generator.cli import main
from sqlmesh_dag_generator.common import times
from tests.airflow.test_waiting import SIGNAL
from tests.support import trouble
from tests.support.projects import BY_TIME, feed, millis, moment, reads, ticks
from tests.support.servers import PASSWORD

pytestmark = pytest.mark.skipif(not compat.has_plugin_tabs(), reason="needs Airflow 3.1")

TICK = "2026-03-06"
HOLE = millis("2026-03-02"), millis("2026-03-04")
TROUBLED = {"sources": trouble.WATCH, "recovery": {"max_intervals": 1}}


def new_dag(schedule="@daily"):
    """Runs of other tests are in the same database."""
    return compat.DAG(f"d{uuid.uuid4().hex}", schedule=schedule, start_date=moment("2026-01-01"))


def dag_of(project, **settings):
    generator = project.generator(**{"auto_replan_on_change": False, **settings})
    with new_dag() as dag:
        generator.create_tasks_in_dag(dag)
    return dag, generator


def gaps_by_sqlmesh(project):
    """The page and `--status` work gaps out without SQLMesh, so both are held against it."""
    from sqlmesh_dag_generator.engine.intervals.calendar import Calendar
    from sqlmesh_dag_generator.engine.intervals.deployment import Deployment
    from sqlmesh_dag_generator.engine.perform import opened
    from sqlmesh_dag_generator.protocol.messages import Project
    from sqlmesh_dag_generator.protocol.requests import Window

    found = {}
    with opened(Project((str(project.path),))) as session:
        calendar = Calendar(Deployment(session), Window(times.now()))
        for each in calendar.deployment.values():
            gaps = calendar.gaps(each)
            since = times.iso(calendar.due_at(each, gaps[0])) if gaps else None
            found[each.node.name] = times.iso_spans(gaps), since, len(gaps)
    return found


def ask(route, dag=None, may_read=lambda _: True, may_trigger=lambda _: True, **query):
    """A route's answer. The tests in a browser have the real logins."""
    from sqlmesh_dag_generator.airflow.ui import routes

    rights = SimpleNamespace(may_read=may_read, may_trigger=may_trigger)
    return json.loads(getattr(routes, route)(*[dag.dag_id] if dag else [], rights, **query).body)


class Page:
    def __init__(self, dag, **rights):
        vars(self).update(ask("models", dag, **rights))
        loads = ask("loads", dag, row=[row["id"] for row in self.rows], **rights)
        self.by_name = {row["name"]: {**row, "loads": loads[row["id"]]} for row in self.rows}

    def says(self, name):
        row = self.by_name[name]
        return row["state"], row["why"], row["log"] and row["log"]["task"]

    def agrees_with_status(self, capsys, *projects):
        def seen(spans, since):
            return times.iso_spans(map(tuple, spans)), since and times.iso(since)

        entries = []
        for project in projects:
            capsys.readouterr()
            main(["-p", str(project.path), "--status", "--format", "json"])
            entries += json.loads(capsys.readouterr().out)
        assert {row["name"]: seen(row["gaps"], row["overdue_since"]) for row in self.rows} == {
            entry["name"]: (entry["gaps"], entry["overdue_since"]) for entry in entries
        }
        deployed = (entry for entry in entries if entry["status"] != "not_deployed")
        assert {
            e["name"]: (e["gaps"], e["overdue_since"], e["missing_intervals"]) for e in deployed
        } == {
            name: found
            for project in projects
            for name, found in gaps_by_sqlmesh(project).items()
            if name in self.by_name
        }
        return self


@pytest.fixture
def troubled(duck, clock):
    clock("2026-03-05 00:10")
    project = trouble.deploy(duck(trouble.models("2026-03-05")), "2026-03-05", HOLE)
    clock("2026-03-06 03:10")
    return project


@pytest.fixture
def chain(duck, clock):
    clock("2026-03-05 00:10")
    project = duck({"m.a": ticks(), "m.b": reads("m.a")}).plan()
    clock("2026-03-06 03:10")
    return project


def test_each_reason_is_traced_to_its_root(airflow, troubled, mode, capsys):
    dag, generator = dag_of(troubled, return_value=False, **TROUBLED, **mode)

    assert airflow.tick(dag, TICK).state == "failed"

    page = Page(dag).agrees_with_status(capsys, troubled)
    spoilt, holed = map(generator.task_id_for, ("m.spoilt", "m.holed"))
    held = "held", "Waits for m.spoilt, whose audit not_null failed at 03:10.", spoilt
    assert page.headline == "5 of 6 models are behind as of 2026-03-06 03:10 UTC."
    assert [row["state"] for row in page.rows] == ["failed", *["held"] * 3, "late", "current"]
    assert page.says("m.spoilt") == ("failed", "Its audit not_null failed at 03:10.", spoilt)
    assert page.by_name["m.spoilt"]["failed"] == [[millis("2026-03-05"), millis(TICK)]]
    assert page.says("m.child") == page.says("m.grandchild") == held
    assert page.says("m.fed") == (
        "held",
        "Waits for a late source: wh.raw.feed has 2026-03-05 00:00:00 as its newest value, and "
        "m.fed is about to load up to 2026-03-06 00:00 UTC, with a lag of 60 min allowed.",
        "source__wh_raw_feed",
    )
    assert page.says("m.holed") == (
        "late",
        "Its gap is too long or too old for scheduled runs to fill.",
        holed,
    )
    assert [load["rows"] for load in page.by_name["m.fine"]["loads"]] == [24]

    airflow.trigger(dag, {"select": "m.holed"}).succeeded()

    page = Page(dag).agrees_with_status(capsys, troubled)
    assert (page.says("m.holed")[0], page.says("m.grandchild")) == ("current", held)
    assert [load["rows"] for load in page.by_name["m.holed"]["loads"]] == [24, 48]


def test_one_task_for_all_models_gives_the_same_reasons(airflow, troubled, capsys):
    with new_dag() as dag:
        troubled.generator(**TROUBLED).create_run_task(dag)

    airflow.tick(dag, TICK)

    page = Page(dag).agrees_with_status(capsys, troubled)
    assert page.says("m.grandchild") == (
        "held",
        "Waits for m.spoilt, whose audit not_null failed at 03:10.",
        "sqlmesh_run",
    )
    assert "a late source" in page.says("m.fed")[1]
    assert "too long or too old" in page.says("m.holed")[1]


@pytest.mark.slow
def test_green_tasks_do_not_hide_a_signal_that_holds_models_back(airflow, duck, clock, mode):
    clock("2026-03-05 00:10")
    project = feed(duck({"m.a": ticks("signals (landed())"), "m.b": reads("m.a")}), "2026-03-05")
    project.write("signals/__init__.py", SIGNAL)
    dag, generator = dag_of(project.plan(), **mode)
    clock("2026-03-06 03:10")

    airflow.tick(dag, TICK).succeeded()

    words = "signal landed is not ready for 2026-03-05 00:00 → 2026-03-06 00:00."
    assert Page(dag).says("m.a")[:2] == ("held", f"Its {words}")
    assert Page(dag).says("m.b") == (
        "held",
        f"Waits for m.a, whose {words}",
        generator.task_id_for("m.a"),
    )


@pytest.mark.slow
@pytest.mark.parametrize("above", ["sqlmesh_start", "sqlmesh_wh_m_a"])
def test_a_task_of_the_users_that_failed_is_named(airflow, chain, clock, above, mode):
    dag, _ = dag_of(chain, **mode)
    ingest = compat.BashOperator(task_id="ingest", bash_command="exit 0", dag=dag)
    ingest >> dag.get_task(above)
    airflow.tick(dag, TICK).succeeded()
    assert Page(dag).headline == "All is current as of 2026-03-06 03:10 UTC."

    clock("2026-03-07 00:01")
    assert Page(dag).says("m.b")[:2] == ("late", "It came due at 00:00. The DAG is paused.")
    ingest.bash_command = "exit 1"
    airflow.tick(dag, "2026-03-07")

    why = "Waits for the task ingest, which failed at 00:01."
    assert Page(dag).says("m.a") == Page(dag).says("m.b") == ("held", why, "ingest")


def test_a_task_that_failed_before_it_could_say_why_is_the_root(airflow, chain):
    dag, _ = dag_of(chain, task_overrides=[{"select": "m.a", "pre_execute": lambda _: 1 / 0}])

    airflow.tick(dag, TICK)

    assert Page(dag).says("m.a") == ("failed", "Its task failed at 03:10.", "sqlmesh_wh_m_a")
    assert Page(dag).says("m.b")[1] == "Waits for m.a, whose task failed at 03:10."


def test_a_mistyped_selection_is_not_the_cause(airflow, chain, clock):
    dag, _ = dag_of(chain)
    airflow.tick(dag, TICK).succeeded()
    clock("2026-03-07 00:10")

    assert airflow.trigger(dag, {"select": "m.typo"}).state == "failed"
    assert Page(dag).says("m.b")[:2] == ("late", "It came due at 00:00. The DAG is paused.")

    airflow.trigger(dag, {"select": "m.a"}).succeeded()
    assert Page(dag).says("m.b")[:2] == ("late", "It came due at 00:00. The DAG is paused.")


@pytest.mark.slow
def test_narrowed_runs_hide_no_failure(airflow, troubled):
    with new_dag() as dag:
        troubled.generator(auto_replan_on_change=False, **TROUBLED).create_tasks_in_dag(dag)
    airflow.tick(dag, TICK)
    before = {name: Page(dag).says(name) for name in trouble.models("")}

    assert airflow.trigger(dag, {"select": "m.fien"}).state == "failed"
    assert {name: Page(dag).says(name) for name in before} == before

    narrowed = airflow.trigger(dag, {"select": "m.fine"}).succeeded()
    with create_session() as session:
        for number in range(12):
            run = DagRun(dag.dag_id, f"r{number}", conf={"select": "m.fine"}, run_type="manual")
            run.state, run.start_date = "success", narrowed._row(session).start_date
            session.add(run)
    assert {name: Page(dag).says(name) for name in before} == before


def test_a_run_that_is_at_work_is_no_alarm(airflow, chain):
    dag, _ = dag_of(chain)
    seen = []
    dag.get_task("sqlmesh_wh_m_a").on_execute_callback = [lambda _: seen.append(Page(dag))]

    airflow.tick(dag, TICK).succeeded()

    assert seen[0].headline.endswith("UTC, and a run is loading 2 of them.")
    assert seen[0].says("m.b")[:2] == ("loading", "Its turn comes after the task sqlmesh_wh_m_a.")


def test_a_failure_in_recovery_is_not_blamed_for_models_that_only_come_after_it(
    airflow, troubled, clock
):
    dag, _ = dag_of(troubled)
    seen = []
    dag.get_task("sqlmesh_recovery_backfill")._post_execute_hook = lambda *_: seen.append(Page(dag))
    clock("2026-03-07 03:10")

    airflow.tick(dag, "2026-03-07")

    assert seen[0].says("m.child")[1:] == (
        "Waits for m.spoilt, whose audit not_null failed at 03:10.",
        "sqlmesh_recovery_backfill",
    )
    assert seen[0].says("m.fine")[0] == "loading"


def test_a_backfill_in_another_dag_shows_at_once_to_those_who_may_read_that(airflow, troubled):
    dag, generator = dag_of(troubled, **TROUBLED)
    with new_dag(None) as mending:
        generator.create_manual_backfill_task(mending)
    airflow.tick(dag, TICK)

    airflow.trigger(mending, {"models": "m.holed"}).succeeded()

    assert Page(dag).says("m.holed")[0] == "current"
    assert Page(dag, may_read=lambda other: False).says("m.holed")[0] == "late"


def test_what_a_clear_makes_due_again_shows_until_a_restatement_loads_it(airflow, chain, capsys):
    dag, generator = dag_of(chain, on_clear="restate")
    with new_dag(None) as mending:
        generator.create_restate_task(mending)
    run = airflow.tick(dag, TICK).succeeded()

    run.clear("sqlmesh_wh_m_a").succeeded()

    page = Page(dag).agrees_with_status(capsys, chain)
    assert page.says("m.b")[1].startswith("It is pending, after a restatement")

    airflow.trigger(mending, {"models": "m.b", "start": "2026-03-02"}).succeeded()
    assert Page(dag).agrees_with_status(capsys, chain).says("m.b")[0] == "current"


@pytest.mark.slow
def test_two_projects_in_one_dag_are_one_list(airflow, duck, clock, capsys):
    clock("2026-03-05 00:10")
    shared = {"type": "duckdb", "database": "../wh.duckdb"}
    first = duck(
        {"m.spoilt": trouble.models("2026-03-05")["m.spoilt"]},
        "first",
        connection=shared,
        project="first",
    )
    second = duck({"n.reader": reads("m.spoilt")}, "second", connection=shared, project="second")
    with new_dag() as dag:
        for project in (first.plan(), second.plan()):
            settings = {"task_id_prefix": project.path.name, "auto_replan_on_change": False}
            project.generator(**settings).create_tasks_in_dag(dag)
    clock("2026-03-06 03:10")

    airflow.tick(dag, TICK)

    page = Page(dag).agrees_with_status(capsys, first, second)
    assert page.says("n.reader")[1] == "Waits for m.spoilt, whose audit not_null failed at 03:10."
    assert dag.doc_md.count("SQLMesh project") == 2


@pytest.mark.slow
def test_between_runs_the_page_follows_the_clock_as_status_does(airflow, duck, clock, capsys):
    crons = [
        "cron '*/5 * * * *', start '2026-03-04 22:00'",
        "cron '@hourly', end '2026-03-09'",
        "cron '30 6 * * *'",
        "cron '@weekly', start '2026-02-22'",
        "cron '@monthly', start '2026-01-01'",
        "cron '0 9 * * 1,4', interval_unit 'hour'",
        "cron '@daily', cron_tz 'America/New_York'",
        "cron '@hourly', allow_partials true, interval_unit 'day'",
        "end '2026-03-07 12:00'",
    ]
    now = moment("2026-03-05 00:10")
    clock(now)
    project = duck({f"m.m{number}": ticks(cron) for number, cron in enumerate(crons)}).plan()
    project.model("m.undeployed", *ticks())
    dag, _ = dag_of(project)
    airflow.trigger(dag).succeeded()

    rng = random.Random(0)
    for minutes in [*rng.choices([7, 55, 390, 1440, 3000], k=11), 40_000]:
        now += timedelta(minutes=minutes)
        clock(now)
        page = Page(dag).agrees_with_status(capsys, project)
    assert page.says("m.undeployed")[0] == "not deployed"
    assert all(page.by_name[f"m.m{number}"]["gaps"] for number in range(len(crons)))


def test_a_project_of_the_same_name_with_other_state_is_kept_apart(airflow, duck, clock):
    clock("2026-03-05 00:10")
    eu, us = (duck({"m.a": ticks()}, f"{region}/dwh").plan() for region in ("eu", "us"))
    dag, _ = dag_of(eu)
    airflow.tick(dag, "2026-03-05").succeeded()
    clock("2026-03-06 03:10")
    with new_dag() as other:
        us.generator().create_run_task(other)

    airflow.tick(other, TICK).succeeded()

    assert (Page(dag).says("m.a")[0], Page(other).says("m.a")[0]) == ("late", "current")


def test_clearing_the_loader_forgets_no_load(airflow, chain):
    dag, _ = dag_of(chain, execution={"mode": "together"})

    airflow.tick(dag, TICK).succeeded().clear("sqlmesh_load").succeeded()

    assert Page(dag).headline.startswith("All is current")


def test_a_backfill_of_part_of_a_gap_does_not_call_the_rest_too_old(airflow, chain, clock):
    dag, generator = dag_of(chain)
    with new_dag(None) as mending:
        generator.create_manual_backfill_task(mending)
    airflow.tick(dag, TICK).succeeded()
    clock("2026-03-08 03:10")

    airflow.trigger(mending, {"models": "m.a", "start": "2026-03-07"}).succeeded()

    assert Page(dag).says("m.a")[1].startswith("It came due at 2026-03-07 00:00.")


def test_a_wait_that_is_over_is_not_shown(airflow, duck, clock):
    clock("2026-03-05 00:10")
    models = {"m.a": ticks("signals (landed())"), "m.b": reads("m.a"), "m.fed": reads("raw.feed")}
    project = feed(duck(models), "2026-03-05")
    project.write("signals/__init__.py", SIGNAL)
    dies = [{"select": "m.fed", "pre_execute": lambda _: 1 / 0}]
    warns = {**trouble.WATCH, "on_timeout": "warn"}
    dag, _ = dag_of(project.plan(), sources=warns, task_overrides=dies)
    clock("2026-03-06 03:10")
    airflow.tick(dag, TICK)
    assert Page(dag).says("m.fed")[1] == "Its task failed at 03:10."

    feed(project, TICK)
    airflow.trigger(dag, {"select": "m.a"})

    assert Page(dag).says("m.b")[1].startswith("It came due at 00:00.")


def test_a_status_task_speaks_for_its_own_time_and_names_its_environment(airflow, chain, clock):
    chain.plan("dev", include_unmodified=True).run()
    with new_dag() as dag:
        chain.generator(environment="dev").create_status_task(dag)
    airflow.trigger(dag).succeeded()

    clock("2026-03-07 05:00")

    assert Page(dag).headline == "All is current in dev as of 2026-03-06 03:10 UTC."


def test_an_error_is_shown_without_its_secrets(airflow, pg, clock):
    clock("2026-03-05 00:10")
    leak = f"'{PASSWORD} masked-by-airflow'"
    failing = f"{ticks()[1]} WHERE ts < '2026-03-05' OR ({leak} || ts)::INT > 0"
    dag, _ = dag_of(pg({"m.a": (BY_TIME, failing)}).plan())
    masks = [lambda _: compat.mask_secret("masked-by-airflow")]
    dag.get_task(next(t for t in dag.task_ids if t.endswith("m_a"))).on_execute_callback = masks
    clock("2026-03-06 03:10")

    airflow.tick(dag, TICK)

    assert (
        Page(dag)
        .says("m.a")[1]
        .startswith(
            "Its load failed at 03:10: InvalidTextRepresentation: invalid input syntax for type "
            'integer: "*** ***2026'
        )
    )


def test_a_note_that_cannot_be_stored_fails_no_task(airflow, chain, monkeypatch):
    monkeypatch.setattr(compat, "set_xcom_in_database", lambda *_: 1 / 0)
    dag, _ = dag_of(chain)

    run = airflow.tick(dag, TICK).succeeded()

    assert chain.count("m.b") == 5 * 24
    assert "The status page will lack what this task did" in run.log("m_a")
    assert Page(dag).headline.startswith("No run of this DAG has read the state")


@pytest.mark.slow
def test_tasks_do_not_import_the_page_and_the_page_does_not_import_sqlmesh():
    code = """
import sys, sqlmesh_dag_generator.airflow.plugin
assert "sqlmesh_dag_generator.airflow.ui" not in sys.modules
import sqlmesh_dag_generator.airflow.ui.routes
assert not {"sqlmesh", "sqlglot"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", code], check=True)

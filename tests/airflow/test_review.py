"""A reviewed deploy ships exactly what was approved, and its tables are correct."""

import sys

import pytest

from sqlmesh_dag_generator import ConfigError, airflow_compat
from sqlmesh_dag_generator.airflow_compat import DAG
from tests.support.projects import BY_TIME, IN_WINDOW, feed, ticks
from tests.support.reviews import ON_REQUEST, SHOP, Team, priced


@pytest.fixture
def team(airflow, duck, clock):
    clock("2026-03-03 00:10")
    return Team(airflow, feed(duck(SHOP), "2026-03-09").plan())


def test_an_approved_change_is_deployed_from_its_preview_and_is_announced_once(team):
    team.settings["emit_datasets"] = True
    team.project.model("m.orders", *priced(2))

    run = team.preview()

    digest = run.xcom("preview")["digest"]
    assert "48 changed, 0 added, 0 removed, 0 unchanged" in run.log("preview")
    assert team.project.sql(f"SELECT total FROM m__preview_{digest[:8]}.total") == [(96,)]
    assert (team.prices(), run.asset_events()) == ([1], {})
    if airflow_compat.has_approvals():
        assert "| m.orders | breaking | price | 48 → 48 | 100.0% |" in run.shown_to_approver()

    run = team.approve(run).succeeded()

    assert (team.prices(), run.xcom("deploy")["backfill"]) == ([2], {})
    assert sorted(run.asset_events()) == ["sqlmesh://models/m.orders", "sqlmesh://models/m.total"]
    # Before that, an event has no extra.
    if airflow_compat.version() >= (2, 10):
        named = sorted(event["model"] for event in run.asset_events().values())
        assert named == ['"wh"."m"."orders"', '"wh"."m"."total"']
    assert team.tick("2026-03-03").asset_events() == {}
    [entry] = team.history()
    assert (entry["digest"], entry["models"]["m.total"]) == (digest, "indirect breaking")
    assert entry["approved_by"] == ("ann" if airflow_compat.has_approvals() else None)
    assert run.clear("sqlmesh_deploy").succeeded().outcome("deploy") == "no_changes"

    team.roll_back().succeeded()
    assert "have changed since its preview" in run.clear("sqlmesh_deploy").error("deploy")
    assert team.prices() == [1]


@pytest.mark.parametrize("what", ["files", pytest.param("prod", marks=pytest.mark.slow)])
def test_a_change_during_the_wait_fails_the_deploy_also_after_a_clear(team, what):
    project = team.project
    project.model("m.orders", *priced(2))
    run = team.preview()
    project.model("m.orders", *priced(100))
    if what == "prod":
        project.plan().model("m.orders", *priced(2))

    run = team.approve(run)

    assert "have changed since its preview" in run.error("deploy")
    run.clear()
    # Airflow 3.4 shows the new plan, and waits for a new answer.
    state = "running" if airflow_compat.version() >= (3, 4) else "failed"
    assert (run.state, team.prices()) == (state, [1] if what == "files" else [100])


@pytest.mark.slow
def test_with_no_approval_nothing_is_deployed_whatever_the_trigger_rule(team):
    team.project.model("m.orders", *priced(2))
    run = team.preview(trigger_rule="all_done")

    if airflow_compat.has_approvals():
        run.answer("Reject")

    assert (run.state_of("approve"), run.state_of("deploy")) == ("skipped", "skipped")
    assert (team.prices(), team.history()) == ([1], [])


@pytest.mark.slow
@pytest.mark.parametrize("conf", [None, {"forward_only": True}], ids=["breaking", "forward_only"])
def test_a_preview_that_fails_its_audit_asks_nobody(team, conf):
    properties, query = priced("NULL")
    team.project.model("m.orders", f"{properties}, audits not_null(columns := price)", query)

    run = team.preview(conf)

    assert f"not_null failed with {24 if conf else 48} rows" in run.log("preview")
    assert (run.state_of("approve"), team.prices()) == ("upstream_failed", [1])


@pytest.mark.slow
def test_time_that_prod_reloads_during_the_wait_is_not_taken_from_the_preview(team):
    project, copies = team.project, f"SELECT ts::TIMESTAMP AS ts, %s FROM %s {IN_WINDOW}"
    project.model("m.new", BY_TIME, copies % ("price::INT AS v", "m.orders"))
    project.model("m.log", "kind INCREMENTAL_UNMANAGED", copies % ("v::INT AS v", "m.new"))
    project.model("m.sibling", BY_TIME, copies % ("v::INT AS v", "raw.feed"))
    run = team.preview()
    project.sql("UPDATE raw.feed SET v = 7 WHERE ts >= '2026-03-02'")
    team.airflow.trigger(project.dag(**team.settings), {"reload": True}).succeeded()

    team.approve(run).succeeded()

    for table in ("m.new", "m.log", "m.sibling"):
        assert project.sql(f"SELECT SUM(v), COUNT(*) FROM {table}") == [(24 + 7 * 24, 48)], table


@pytest.mark.slow
def test_a_preview_ahead_of_a_coarser_parent_is_loaded_again_and_writes_nothing_of_prods(
    airflow, duck, clock
):
    clock("2026-03-03 06:10")
    team = Team(airflow, feed(duck({**SHOP, "m.clock": ticks("cron '@hourly'")}), "2026-03-09"))
    project = team.project.plan()
    query = f"SELECT ts::TIMESTAMP AS ts FROM m.orders JOIN m.clock USING (ts) {IN_WINDOW}"
    project.model("m.hourly", f"{BY_TIME}, cron '@hourly'", query)
    before = project.recorded()
    run = team.preview()
    assert project.recorded() == before
    clock("2026-03-04 00:10")
    airflow.trigger(project.dag(**team.settings)).succeeded()

    team.approve(run).succeeded()

    assert project.count("m.hourly") == 72


@pytest.mark.slow
def test_a_forward_only_change_is_previewed_apart_and_in_another_process(team):
    team.settings["execution"] = {"python": sys.executable}
    team.project.model("m.orders", *priced(2, ", 1::INT AS extra"))

    run = team.preview({"forward_only": True})

    assert "m.orders (breaking, forward-only)\n" in run.log("preview")
    assert "Columns added: extra INT." in run.log("preview")
    assert "It reads wh.m.orders, whose preview lacks some history." in run.log("preview")
    assert team.prices() == [1]


@pytest.mark.slow
def test_a_new_preview_reads_the_sources_again_and_runs_no_after_all(team):
    project = team.project
    config = (project.path / "config.yaml").read_text()
    project.write("config.yaml", f"{config}after_all: [DELETE FROM raw.feed]\n")
    project.model("m.orders", *priced(2))
    team.preview()
    project.sql("UPDATE raw.feed SET v = 5")

    run = team.preview()

    assert "+after_all: DELETE FROM raw.feed" in run.log("preview")
    team.approve(run).succeeded()
    assert (team.prices(), project.sql("SELECT total FROM m.total")) == ([10], [(480,)])


@pytest.mark.slow
def test_a_deploy_that_died_half_way_is_completed_under_its_digest(team, monkeypatch):
    team.project.model("m.orders", *priced(2))
    run = team.preview()
    with monkeypatch.context() as patch:
        patch.setattr("sqlmesh.core.state_sync.db.facade.EngineAdapterStateSync.finalize", None)
        run = team.approve(run)
    assert (run.state, team.history()) == ("failed", [])

    run.clear("sqlmesh_deploy").succeeded()

    assert [entry["models"]["m.orders"] for entry in team.history()] == ["breaking"]
    team.roll_back().succeeded()
    assert team.prices() == [1]


@pytest.mark.parametrize(
    ("settings", "arguments", "complaint"),
    [
        ({"auto_replan_on_change": True}, {}, "would deploy a change while it waits"),
        ({"environment": "dev"}, {}, "a deploy to prod"),
        ({}, {"approvers": []}, "approvers should list users"),
    ],
)
def test_a_review_that_could_not_hold_is_refused(duck, settings, arguments, complaint):
    generator = duck(SHOP).generator(**{"auto_replan_on_change": False, **settings})

    with pytest.raises(ConfigError, match=complaint):
        generator.create_review_tasks(DAG("review", **ON_REQUEST), **arguments)

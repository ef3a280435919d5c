"""A rollback restores the last deploy from state, once, and the DAG does not undo it."""

import shutil

import pytest

from tests.support.projects import BY_TIME, IN_WINDOW, feed
from tests.support.reviews import SHOP, Team, priced


@pytest.fixture
def team(airflow, duck, clock):
    clock("2026-03-03 00:10")
    return Team(airflow, feed(duck(SHOP), "2026-03-20").plan())


def test_it_restores_once_and_the_dag_catches_up_and_holds_the_bad_version(team, clock):
    team.settings["auto_replan_on_change"] = True
    team.project.model("m.orders", *priced(2))
    team.tick("2026-03-03")
    clock("2026-03-09 00:10")
    team.airflow.trigger(team.project.dag()).succeeded()
    assert (team.roll_back({"plan_only": True}).outcome("rollback"), team.prices()) == (
        "plan_only",
        [2],
    )

    undo = team.roll_back().succeeded()

    assert (team.prices(), team.project.count("m.orders")) == ([1], 48)
    assert team.roll_back().succeeded().outcome("rollback") == "no_changes"
    clock("2026-03-13 00:10")
    assert team.tick("2026-03-13").outcome("plan_apply") == "rolled_back"
    assert team.project.sql("SELECT total, n FROM m.total") == [(12 * 24, 12 * 24)]

    team.airflow.trigger(team.project.dag(), {"force_deploy": True}).succeeded()
    assert undo.clear().succeeded().outcome("rollback") == "no_changes"
    assert team.prices() == [2]
    assert [entry["action"] for entry in team.history()] == ["deploy", "rollback", "deploy"]


@pytest.mark.slow
def test_it_needs_no_files_and_undoes_a_deploy_by_sqlmesh_itself(team):
    assert "state has no earlier version of prod" in team.roll_back().error("rollback")
    team.project.model("m.orders", *priced(2))
    team.project.model("m.new", *priced(3))
    team.project.plan()
    dag = team.dag("undo", "create_rollback_task")
    shutil.rmtree(team.project.path / "models")

    run = team.airflow.trigger(dag).succeeded()

    assert (team.prices(), sorted(team.project.tables())) == ([1], ["m.orders", "m.total"])
    assert "was not made by a task" in run.log("rollback")


@pytest.mark.slow
def test_a_deploy_and_its_rollback_tell_openlineage_which_tables_they_changed(team):
    team.project.model("m.orders", *priced(2))
    told = []

    def tell(context):
        outputs = context["task"].get_openlineage_facets_on_complete(None).outputs
        told.append(sorted(dataset.name for dataset in outputs))

    for method in ("create_plan_apply_task", "create_rollback_task"):
        dag = team.dag(method, method)
        dag.tasks[0].on_success_callback = [tell]
        team.airflow.trigger(dag).succeeded()

    assert told == [["wh.m.orders", "wh.m.total"]] * 2


@pytest.mark.slow
def test_a_forward_only_change_keeps_its_rows_and_the_rollback_says_so(team, clock):
    team.project.model("m.orders", *priced(2, ", 1::INT AS extra"))
    team.deploy({"forward_only": True}).succeeded()
    clock("2026-03-04 00:10")
    team.tick("2026-03-04")
    team.project.sql("DELETE FROM raw.feed WHERE ts < '2026-03-04'")

    [said, *_] = team.roll_back().succeeded().xcom("rollback")["irreversible"]

    assert "stay as they are" in said
    assert "It loses the columns extra." in said
    team.project.model("m.orders", *priced(1))
    assert team.deploy().succeeded().outcome("plan_apply") == "no_changes"
    clock("2026-03-05 00:10")
    team.tick("2026-03-05")
    assert team.project.sql("SELECT total, n FROM m.total") == [(24 * 5, 24 * 4)]


@pytest.mark.slow
@pytest.mark.parametrize("how", ["rollback", "revert"])
def test_a_view_reads_the_table_that_came_back(airflow, pg, clock, how):
    clock("2026-03-03 00:10")
    view = ("kind VIEW", "SELECT ts::TIMESTAMP AS ts, price::INT AS price FROM m.orders")
    team = Team(airflow, feed(pg({**SHOP, "m.seen": view}), "2026-03-20").plan())
    clock("2026-03-03 01:10")
    team.project.model("m.orders", *priced(1, ", 1::INT AS extra"))
    team.deploy().succeeded()
    team.project.model("m.orders", *priced(1))

    (team.roll_back() if how == "rollback" else team.deploy()).succeeded()

    clock("2026-03-04 00:10")
    team.tick("2026-03-04")
    assert team.project.count("m.seen") == 72


@pytest.mark.slow
def test_a_removed_model_comes_back_with_the_input_that_changed_meanwhile(team, no_wait):
    query = f"SELECT ts::TIMESTAMP AS ts, price::INT AS price FROM m.orders {IN_WINDOW}"
    team.project.model("m.copy", BY_TIME, query)
    team.deploy().succeeded()
    (team.project.path / "models/m.copy.sql").unlink()
    team.deploy().succeeded()
    team.project.sql("UPDATE raw.feed SET v = 7 WHERE ts >= '2026-03-02'")
    team.airflow.trigger(team.project.dag(**team.settings), {"reload": True}).succeeded()

    team.roll_back().succeeded()

    team.project.model("m.copy", BY_TIME, query)
    team.tick("2026-03-03")
    assert team.project.sql("SELECT SUM(price) FROM m.copy") == [(24 + 7 * 24,)]


@pytest.mark.slow
def test_tables_that_the_janitor_has_removed_are_named_and_nothing_changes(team, clock):
    team.project.model("m.orders", *priced(2))
    team.deploy().succeeded()
    clock("2026-03-15 00:10")
    team.tick("2026-03-15")

    assert "earlier tables of wh.m.orders, wh.m.total are gone" in team.roll_back().error(
        "rollback"
    )
    assert team.prices() == [2]
